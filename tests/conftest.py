import os

import jax
import pytest

# Most of the time goes to compiling, and this halves it. To opt out, set XLA_FLAGS, even empty.
QUICK = "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", QUICK if jax.__version_info__ < (0, 11) else "")

# Users may run with these, so the library must work under them.
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture(autouse=True)
def exact_products():
    """On an accelerator, the tests' own products would be rounded. Those of precision opt out."""
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture
def x64():
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", before)


@pytest.fixture(autouse=True, scope="module")
def forget_compiled_programs():
    """Thousands of live kernels would exhaust the process's memory mappings."""
    yield
    jax.clear_caches()
