"""The report that `compress` returns."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True, eq=False)
class LayerReport:
    """What `compress` did to one layer.

    Attributes:
        name: the name of its weight. For a hidden layer, this is the weight that reads the units.
            A part of a fused or stacked weight has its position added, as in "kernel[2]".
        route: "narrowed" (still dense), "factored" (now a `CURMatrix`) or "kept".
        size_before, size_after: the parameters of that weight and, in a hidden layer, of those that
            produce the units. A weight between two hidden layers counts in both.
        rel_error: the relative error that it adds to its output on the calibration data or, without
            any, that of the weight itself. For queries and keys it is estimated.
        indices: the units, channels or heads that were kept; where heads choose dimensions, the
            inputs of the product; or the outputs whose weights span the factors.
        note: what was dropped, and why anything else was kept.
    """

    name: str
    route: str
    size_before: int
    size_after: int
    rel_error: float = 0.0
    indices: np.ndarray | None = None
    note: str = ""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report:
    """What `compress` did to a model. It prints as a table.

    Attributes:
        layers: the report of each layer, by name.
        size_before, size_after: the parameters that the budget counts. A tied matrix counts once.
        output_error: the relative change in the model's output, measured by running the result on
            calibration examples that were held back from the fit. It is None without calibration.
    """

    layers: dict[str, LayerReport]
    size_before: int
    size_after: int
    output_error: float | None

    def __repr__(self) -> str:
        width = max(map(len, [*self.layers, "layer"]))
        row = f"{{:{width}}}  {{:8}}  {{:>11}}  {{:>11}}  {{:>6}}  {{:>8}}  {{}}".format
        lines = [row("layer", "route", "before", "after", "kept", "error", "")]
        for layer in self.layers.values():
            sizes = f"{layer.size_before:,}", f"{layer.size_after:,}"
            kept = "" if layer.indices is None else len(layer.indices)
            lines.append(
                row(layer.name, layer.route, *sizes, kept, f"{layer.rel_error:.2g}", layer.note)
            )
        error = "" if self.output_error is None else f"{self.output_error:.2g}"
        lines.append(
            row("model", "", f"{self.size_before:,}", f"{self.size_after:,}", "", error, "")
        )
        return "\n".join(map(str.rstrip, lines))
