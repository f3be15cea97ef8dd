site_name: jaxcur
theme: readthedocs
strict: true
validation:
  anchors: warn
  omitted_files: warn
nav:
  - Quick start: index.md
  - Guide: guide.md
  - Computing with a result: algebra.md
  - Steering the choice: steering.md
  - Choosing a method: methods.md
  - Transformations and gradients: transformations.md
  - Inputs: inputs.md
  - Tables, scikit-learn and saving: tables.md
  - Models: models.md
  - GPUs and TPUs: accelerators.md
  - Companion methods: companions.md
  - Benchmarks: benchmarks.md
  - From SciPy or skmatter: migrating.md
  - Adding a selector: extending.md
  - Design: design.md
  - API reference: api.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: { warnings: false } # a docstring may describe two arguments at once
            show_root_heading: true
            show_source: false
            filters: ["!^_"]
