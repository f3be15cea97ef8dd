"""The precision and dtypes that the library computes in."""

import contextlib
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Trace with unrounded products and NumPy's promotion rules, whatever the caller has set.

    Entry points are decorated with this, and so are the rules for jvp and vmap, traced later.
    """
    with (
        jax.default_matmul_precision("highest"),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


def working_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype to compute in: at least single precision, and double for 64-bit integers."""
    given = jnp.dtype(dtype)
    if jnp.issubdtype(given, jnp.complexfloating):
        return given
    return jnp.dtype(jnp.float64 if given.itemsize == 8 else jnp.float32)


def epsilon(x: Array) -> float:
    """The machine epsilon of x's dtype."""
    return float(jnp.finfo(x.dtype).eps)
