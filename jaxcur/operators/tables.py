"""The tables of pandas, Polars and xarray: their numbers, and their labels."""

import numbers
import warnings
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxcur.operators.formats import is_instance

Labels = tuple[Any, ...] | None


def is_pandas(x: Any) -> bool:
    return is_instance(x, "pandas", "DataFrame")


def is_table(x: Any) -> bool:
    return is_pandas(x) or is_instance(x, "polars", "DataFrame")


def has_labels(x: Any) -> bool:
    return is_table(x) or (is_instance(x, "xarray", "DataArray") and x.ndim == 2)


def table_values(table: Any, name: str, gaps: bool = False) -> Any:
    """A plain array, or a sparse one; or an error that names the first column at fault.

    With `gaps`, values need not be finite, and missing ones become NaN.
    """
    dtypes = list(table.dtypes)
    if dtypes and all(getattr(dtype, "fill_value", None) == 0 for dtype in dtypes):
        return table.sparse.to_coo()
    if not dtypes:
        return np.zeros(table.shape)
    if all(isinstance(dtype, np.dtype) and dtype.kind in "iufc" for dtype in dtypes):
        values = table.to_numpy()
        if gaps or np.isfinite(values).all():
            return values
    pairs = table.items() if is_pandas(table) else zip(table.columns, table, strict=True)
    return np.stack([_column_values(x, f"{name}'s column {label!r}", gaps) for label, x in pairs]).T


def _column_values(column: Any, who: str, gaps: bool) -> np.ndarray:
    from_pandas = hasattr(column, "isna")
    missing = np.asarray(column.isna() if from_pandas else column.is_null())
    values = np.asarray(column)
    missing = missing | np.isnan(values) if values.dtype.kind in "fc" else missing
    if missing.any() and not gaps:
        raise ValueError(
            f"{who} has missing values: fill them in, drop the column, or give cur `observed`."
        )
    if values.dtype == object:
        known = np.where(missing, np.nan, values)
        if all(isinstance(x, numbers.Number | np.bool_) for x in known):
            values = np.array([x if isinstance(x, numbers.Complex) else float(x) for x in known])
    if values.dtype.kind not in "biufc" or values.ndim != 1 or str(column.dtype) == "category":
        raise TypeError(f"{who} holds {column.dtype}, not numbers: encode it, or drop it.")
    if not (gaps or np.isfinite(values).all()):
        raise ValueError(f"{who} is not finite: it holds Inf.")
    return values


def _axis_labels(A: Any, axis: int) -> Any:
    """A pandas Index, a list of Polars's column names, or None."""
    if is_pandas(A):
        return A.axes[axis]
    if is_instance(A, "xarray", "DataArray") and A.ndim >= 2:
        return A.indexes.get(A.dims[axis % 2 - 2])
    return A.columns if is_table(A) and axis % 2 else None


def labels_at(A: Any, axis: int, indices: Array | None) -> Labels:
    """The names of these rows or columns, if A has names and the indices are known."""
    labels = _axis_labels(A, axis) if has_labels(A) else None
    if labels is None or indices is None or isinstance(indices, jax.core.Tracer):
        return None
    if isinstance(labels, list):
        return tuple(labels[i] for i in indices.tolist())
    return tuple(labels[np.asarray(indices)].tolist())


def positions_of(A: Any, axis: int, given: Any, name: str) -> Any:
    """Some rows or columns of A, with any labels replaced by positions. A mask stays a mask.

    Integers are positions, unless they come in a pandas Index or only make sense as labels.
    """
    if given is None or any(isinstance(x, Array) for x in jax.tree.leaves([given])):
        return given
    labels, explicit = _axis_labels(A, axis), is_instance(given, "pandas", "Index")
    if is_instance(given, "pandas", "Series") and given.dtype.kind == "b":
        return aligned(given, name, labels)
    if isinstance(given, set | frozenset):
        given = sorted(given, key=lambda x: (str(type(x)), x))
    elif isinstance(given, str | bytes) or not np.iterable(given):
        given = [given]
    items = given if hasattr(given, "dtype") else list(given)
    plain = hasattr(items, "dtype") or not any(isinstance(x, tuple) for x in items)
    kind = np.asarray(items).dtype.kind if plain or labels is None else "O"
    if not len(items) or kind == "b" or (labels is None and kind in "iuf"):
        return items
    if labels is None:
        raise TypeError(f"{name} holds labels, but A has none on that axis: give positions.")
    if kind in "iu" and not explicit:
        return _integer_positions(labels, items, name)
    return _located(labels, items, name)


def _integer_positions(labels: Any, items: Any, name: str) -> Any:
    array = np.asarray(items)
    if isinstance(labels, list) or labels.dtype.kind not in "iu" or array.ndim != 1:
        return items
    if array.min() < 0 or array.max() >= len(labels):
        return _located(labels, items, name)
    ambiguous = np.isin(array, labels).all() and (labels[array] != array).any()
    if ambiguous and not isinstance(items, np.ndarray):
        warnings.warn(
            f"{name} is read as positions, though it could be labels. Pass a pandas.Index for "
            "labels, or a NumPy array for positions.",
            stacklevel=5,
        )
    return items


def _located(labels: Any, items: Any, name: str) -> np.ndarray:
    """Every position that bears one of these labels."""
    every, found = np.arange(len(labels)), []
    for item in items:
        try:
            where = labels.index(item) if isinstance(labels, list) else labels.get_loc(item)
        except (KeyError, ValueError, TypeError):
            raise ValueError(f"{name} holds {item!r}, which is not one of A's labels.") from None
        found.append(np.atleast_1d(every[where]))
    return np.concatenate(found)


def aligned(mask: Any, name: str, *labels: Any) -> np.ndarray:
    """The values of a pandas Series or DataFrame, in the order of these labels on each axis."""
    for axis, own in enumerate(labels):
        if own is not None and list(mask.axes[axis]) != list(own):
            if not mask.axes[axis].is_unique or set(mask.axes[axis]) != set(own):
                raise ValueError(f"{name} has other labels than A. To ignore them, pass an array.")
            mask = mask.take(mask.axes[axis].get_indexer(own), axis=axis)
    if np.asarray(mask.isna()).any():
        raise ValueError(f"{name} has missing values.")
    return mask.to_numpy(bool)


def mask_values(A: Any, mask: Any, name: str) -> Any:
    """A mask of A's entries without its container, in the order of A's labels."""
    if is_pandas(mask) and all(dtype.kind == "b" for dtype in mask.dtypes):
        return aligned(mask, name, _axis_labels(A, 0), _axis_labels(A, 1))
    if is_instance(mask, "xarray", "DataArray") and is_instance(A, "xarray", "DataArray"):
        return mask.broadcast_like(A).reindex_like(A).transpose(*A.dims).data
    return mask.to_numpy() if is_table(mask) else mask
