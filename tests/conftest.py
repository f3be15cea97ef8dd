import jax
import pytest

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
