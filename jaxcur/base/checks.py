"""Argument checks. Each names the argument, and runs before anything is compiled."""

import math
import operator
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcur.base.numerics import jax_dtype, working_dtype

T = TypeVar("T")
LARGEST_SIZE = 2**31 - 1  # of a side, since indices are int32


def as_array(x: Any, name: str) -> Array:
    """The one conversion for every array of numbers that a user passes.

    Unlike `jnp.asarray`, it never wraps 64-bit integers, flushes tiny floats or drops a mask. The
    result shares no memory with x, so the caller may reuse a buffer at once.
    """
    if isinstance(x, Array):
        check_numeric(x, x.dtype, name)
        return x
    if isinstance(x, list | tuple) and any(isinstance(v, Array) for v in jax.tree.leaves(x)):
        return jnp.stack([as_array(item, name) for item in x])  # they may be traced
    return jax.device_put(np.array(as_host_array(x, name)))


def as_host_array(x: Any, name: str) -> np.ndarray:
    """A NumPy array with x's values, in a dtype that JAX holds as it is."""
    host = np.ma.asanyarray(x) if isinstance(x, list | tuple) else np.asanyarray(x)
    check_numeric(x, host.dtype, name)
    check_unmasked(host, name)
    return _in_jax_dtype(np.asarray(host), name)


def as_matrix(A: Any, name: str = "A") -> Array:
    """`as_array` for a non-empty matrix or a batch of them.

    A NumPy array may be used in place, so wait for the result before handing control back.
    """
    if isinstance(A, np.ndarray):
        check_numeric(A, A.dtype, name)
        _check_sides(A.shape, name)
        return jax.device_put(as_host_array(A, name))
    array = as_array(A, name)
    _check_sides(array.shape, name)
    return array


def _check_sides(shape: tuple[int, ...], name: str) -> None:
    if len(shape) < 2 or not all(1 <= size <= LARGEST_SIZE for size in shape[-2:]):
        raise ValueError(f"{name} must have shape (..., m, n) with 1 <= m, n < 2^31, got {shape}.")


def as_shape(shape: Any, name: str = "shape") -> tuple[int, int]:
    """(m, n), within what int32 can index."""
    if np.ndim(shape) != 1 or len(shape) != 2:
        raise ValueError(f"{name} must be (m, n), got {shape!r}.")
    m, n = (as_count(size, f"Each side of {name}", LARGEST_SIZE) for size in shape)
    return m, n


def check_numeric(A: Any, dtype: np.dtype, name: str) -> None:
    """Refuse text and objects."""
    if not (jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_):
        raise TypeError(
            f"{name} must be an array of numbers, got {type(A).__name__} "
            f"with dtype {getattr(A, 'dtype', dtype)}."
        )


def check_unmasked(x: Any, name: str) -> None:
    """Refuse a masked array that hides any entry, whose fill value would pass for data."""
    if np.ma.is_masked(x):
        raise ValueError(f"{name} has masked entries: impute them, or drop their rows or columns.")


def check_fits(block: Array, most_rows: int, row: Array, name: str = "block") -> None:
    """Refuse rows that a stream, which holds rows like `row`, would have to cut or round."""
    if block.shape[1:] != row.shape or len(block) > most_rows:
        raise ValueError(
            f"{name} must have shape (at most {most_rows}, {len(row)}), got {block.shape}."
        )
    if (
        jnp.issubdtype(block.dtype, jnp.inexact)
        and np.promote_types(working_dtype(block.dtype), row.dtype) != row.dtype
    ):
        raise TypeError(f"{name} has dtype {block.dtype}: pass that dtype to init.")


def check_alike(state: Any, other: Any) -> None:
    """Refuse to merge two streams unless `init` gave them the same sizes."""

    def layout(tree: Any) -> Any:
        return jax.tree.structure(tree), [(x.shape, x.dtype) for x in jax.tree.leaves(tree)]

    if layout(state) != layout(other):
        raise ValueError("other must have the same shape, rank, options and dtype.")


def check_range(peak: float, dtype: np.dtype, name: str) -> None:
    """Refuse finite data that narrowing to `dtype` would flush to zero or overflow."""
    limits = jnp.finfo(dtype)
    if 0 < peak < math.inf and not float(limits.tiny) <= peak <= float(limits.max):
        raise ValueError(
            f"{name}'s largest entry, {peak:.3g}, is outside the range of {dtype}. Rescale "
            f"{name}, or call jax.config.update('jax_enable_x64', True)."
        )


def _in_jax_dtype(host: np.ndarray, name: str) -> np.ndarray:
    """Unless x64 is on, JAX narrows 64-bit data: it would wrap integers and flush tiny floats."""
    native = host.dtype if host.dtype.isnative else host.dtype.newbyteorder()
    if native.char not in "gG" and jax.dtypes.canonicalize_dtype(native) == native:
        return host.astype(native, copy=False)
    with np.errstate(over="ignore"):
        narrowed = host.astype(jax_dtype(native))
    parts, limits = narrowed.ravel("K").view(narrowed.real.dtype), np.finfo(narrowed.dtype)
    if not limits.tiny <= max(parts.max(initial=0), -parts.min(initial=0)) <= limits.max:
        check_range(float(abs(host).max(initial=0)), narrowed.dtype, name)
    return narrowed


def as_count(value: Any, name: str, most: float = math.inf, least: int = 1) -> int:
    """A static integer in [least, most]."""
    wanted = f"{name} must be an integer " + (
        f"of at least {least}" if most == math.inf else f"from {least} to {most}"
    )
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{wanted}, got a traced value. It sets shapes: make it static under jit.")
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{wanted}, got {value!r}.")
    if not least <= operator.index(value) <= most:
        raise ValueError(f"{wanted}, got {value}.")
    return operator.index(value)


def as_axis(axis: Any) -> int:
    """0 for rows or 1 for columns. They may be counted from the end."""
    return as_count(axis, "axis", 1, least=-2) % 2


def check_nse(nse: Any) -> None:
    """None, or the number of entries that a sparse result has room for."""
    if nse is not None:
        as_count(nse, "nse", LARGEST_SIZE)


def as_indices(indices: Any, name: str, shape: tuple[int, ...] = ()) -> Array:
    """Indices as int32, one list for each matrix in a batch of this shape.

    Values that int32 cannot hold are clipped, so that they stay out of range and do not wrap.
    """
    check_unmasked(indices, name)
    xp: Any = jnp if any(isinstance(x, Array) for x in jax.tree.leaves(indices)) else np
    array, batch_shape = xp.asarray(indices), shape[:-2]
    if array.ndim == 0 or array.shape[-1] == 0 or array.shape[:-1] not in ((), batch_shape):
        shapes = "(count,)" + (f" or {batch_shape} + (count,)" if batch_shape else "")
        raise ValueError(f"{name} must have shape {shapes} with count >= 1, got {array.shape}.")
    if array.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integer indices, got dtype {array.dtype}.")
    limits = np.iinfo(array.dtype)
    array = array.clip(max(limits.min, -1), min(limits.max, LARGEST_SIZE)).astype(np.int32)
    return jnp.broadcast_to(array, (*batch_shape, array.shape[-1]))


def as_positions(indices: Any, name: str, size: int) -> Array:
    """int32 indices of any shape, by NumPy's rules. Traced ones may be out of range."""
    check_unmasked(indices, name)
    traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(indices))
    array: Any = jnp.asarray(indices) if traced else np.asarray(indices)
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"{name} must hold integer indices, got dtype {array.dtype}.")
    if traced:
        limits = np.iinfo(array.dtype)
        array = array.clip(max(limits.min, -size - 1), min(limits.max, size))
    elif array.size and not -size <= int(array.min()) <= int(array.max()) < size:
        raise IndexError(f"{name} holds an index out of range for a side of {size}.")
    return array.astype(np.int32)


def as_key(key: Any) -> Array | None:
    """One typed or raw PRNG key, or None for the fixed one."""
    if key is None:
        return None
    if isinstance(key, Array | np.ndarray):
        typed = jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
        if key.ndim == 0 if typed else key.ndim == 1 and key.dtype == np.uint32:
            return jnp.asarray(key) if typed else jax.random.wrap_key_data(jnp.asarray(key))
    raise TypeError(f"key must be one JAX PRNG key, such as jax.random.key(0), got {key!r}.")


def drawing_key(key: Any, reason: str = "the result is a random draw") -> Array:
    """A key that must be given."""
    if (checked := as_key(key)) is None:
        raise TypeError(f"key is required, because {reason}.")
    return checked


def or_fixed(key: Array | None) -> Array:
    """A checked key, or the fixed one."""
    return jax.random.key(0) if key is None else key


def as_strategy(value: Any, name: str, kind: type[T], table: Mapping[str, T]) -> T:
    """An instance of `kind`, given as such or by its name in `table`."""
    if isinstance(value, kind):
        return value
    if isinstance(value, str) and value in table:
        return table[value]
    names = ", ".join(map(repr, table))
    raise ValueError(f"{name} must be one of {names}, or a {kind.__name__} object, got {value!r}.")


def as_choice(value: Any, name: str, choices: tuple[str, ...]) -> str:
    """One of some names."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}.")
    return value


def check_non_negative(value: Any, name: str) -> None:
    """None or a real scalar that, unless it is traced, is finite and at least zero."""
    if value is None:
        return
    traced = isinstance(value, jax.core.Tracer)
    scalar = value if traced else np.asarray(value)
    if scalar.ndim or scalar.dtype.kind not in "fiu" or not (traced or 0 <= scalar < math.inf):
        raise ValueError(f"{name} must be a finite real scalar of at least 0, got {value!r}.")


def as_setting(value: Any, name: str, *_: Any) -> Any:
    """A ridge or a tolerance, after `check_non_negative`."""
    check_non_negative(value, name)
    return value if isinstance(value, jax.core.Tracer) else float(value)
