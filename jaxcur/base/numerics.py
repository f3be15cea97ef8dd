"""The precision and dtypes that the library computes in."""

import contextlib
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

P = ParamSpec("P")
T = TypeVar("T")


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


def compiled(*static: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """`jit` for a step between reads of A, which runs on its own if Python does the reading."""
    return lambda step: jax.jit(step, static_argnames=static)


def working_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype to compute in: at least single precision, and double for 64-bit integers."""
    given = jnp.dtype(dtype)
    if jnp.issubdtype(given, jnp.complexfloating):
        return given
    return jnp.dtype(jnp.float64 if given.itemsize == 8 else jnp.float32)


def jax_dtype(dtype: DTypeLike) -> np.dtype:
    """The floating dtype in which JAX will hold data of this one."""
    native = jnp.dtype(dtype) if jnp.dtype(dtype).isnative else jnp.dtype(dtype).newbyteorder()
    floating = native if jnp.issubdtype(native, jnp.inexact) else working_dtype(native)
    return np.dtype(jax.dtypes.canonicalize_dtype(floating))


def epsilon(x: Array) -> float:
    """The machine epsilon of x's dtype."""
    return float(jnp.finfo(x.dtype).eps)
