"""The arguments that mark rows, columns or entries: indices, labels and boolean masks."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcur.base.checks import as_array, as_indices
from jaxcur.operators.entry import Conversion
from jaxcur.operators.formats import is_instance, is_sparse
from jaxcur.operators.tables import is_table, mask_values, positions_of, table_values

Subset = Any
"""Some rows or columns: indices, labels or a boolean mask. Indices and masks may be traced, and may
have A's batch axes."""


def without_containers(A: Any, arguments: dict[str, Any], subsets: dict[str, int]) -> Any:
    """Turn labels into positions and a masked array's mask into `observed`. Returns A's numbers.

    Args:
        subsets: the axis of each argument that is a `Subset`.
    """
    for name, axis in subsets.items():
        arguments[name] = positions_of(A, axis, arguments[name], name)
    for name, axis in ("valid_rows", -2), ("valid_cols", -1):
        if is_instance(arguments[name], "pandas", "Series") and arguments[name].dtype.kind == "b":
            arguments[name] = positions_of(A, axis, arguments[name], name)
    if arguments.get("observed") is not None:
        arguments["observed"] = mask_values(A, arguments["observed"], "observed")
    if "observed" in arguments and isinstance(A, np.ma.MaskedArray) and np.ma.is_masked(A):
        given, present = arguments["observed"], ~np.ma.getmaskarray(A)
        arguments["observed"] = (
            present if given is None else as_observed(given, "observed", A.shape) & present
        )
        A = A.filled(0)
    has_gaps = any(arguments.get(x) is not None for x in ("valid_rows", "valid_cols", "observed"))
    if has_gaps and is_table(A):
        A = table_values(A, "A", gaps=True)
    if has_gaps and type(A) is np.ndarray and A.ndim >= 2 and A.dtype.char in "dDgG":
        A = _blanked(A, arguments)
    return A


def _blanked(A: np.ndarray, arguments: dict[str, Any]) -> np.ndarray:
    """Zeros in the gaps, so that what they hold cannot fail the check that A fits float32."""
    if jax.config.jax_enable_x64:  # type: ignore[attr-defined]
        return A
    for name, convert, spread in (
        ("valid_rows", mask_of(-2), np.s_[..., None]),
        ("valid_cols", mask_of(-1), np.s_[..., None, :]),
        ("observed", as_observed, np.s_[...]),
    ):
        if arguments.get(name) is not None:
            mask = convert(arguments[name], name, A.shape)
            if not isinstance(mask, jax.core.Tracer):
                A = np.where(np.asarray(mask)[spread], A, 0)
    return A


def _as_mask(given: Any, name: str, own: tuple[int, ...], batch: tuple[int, ...]) -> Array:
    if is_sparse(given):
        raise TypeError(f"{name} must be a dense boolean mask, got {type(given).__name__}.")
    mask = as_array(given, name)
    if mask.dtype != bool:
        raise TypeError(f"{name} must be a boolean mask, got dtype {mask.dtype}.")
    if mask.shape not in (own, batch + own):
        shapes = f"{own}" + (f" or {batch + own}" if batch else "")
        raise ValueError(f"{name} must be a mask of shape {shapes}, got {mask.shape}.")
    return jnp.broadcast_to(mask, batch + own)


def as_observed(given: Any, name: str, shape: tuple[int, ...]) -> Array:
    """A mask of A's entries."""
    return _as_mask(given, name, shape[-2:], shape[:-2])


def mask_of(axis: int) -> Conversion:
    """The conversion for a mask along this axis, counted from the end."""
    return lambda given, name, shape: _as_mask(given, name, (shape[axis],), shape[:-2])


def subset_of(axis: int) -> Conversion:
    """The conversion for a `Subset` without labels. It gives indices, a mask, or None if empty."""

    def convert(given: Any, name: str, shape: tuple[int, ...]) -> Array | None:
        xp: Any = jnp if any(isinstance(x, Array) for x in jax.tree.leaves([given])) else np
        array = xp.asarray(given)
        if array.size == 0:
            return None
        if array.dtype == bool:
            return mask_of(axis)(given, name, shape)
        return as_indices(array[None] if array.ndim == 0 else given, name, shape)

    return convert
