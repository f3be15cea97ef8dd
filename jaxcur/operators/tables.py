"""pandas DataFrames: their numbers, and their labels."""

import numbers
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxcur.operators.formats import is_instance

Labels = tuple[Any, ...] | None


def is_table(x: Any) -> bool:
    return is_instance(x, "pandas", "DataFrame")


def table_values(table: Any, name: str) -> Any:
    """A plain array, or a sparse one; or an error that names the first column at fault."""
    dtypes = list(table.dtypes)
    if dtypes and all(getattr(dtype, "fill_value", None) == 0 for dtype in dtypes):
        return table.sparse.to_coo()
    if all(isinstance(dtype, np.dtype) and dtype.kind in "iufc" for dtype in dtypes):
        values = table.to_numpy()
        if np.isfinite(values).all():
            return values
    columns = [
        _column_values(column, f"{name}'s column {label!r}") for label, column in table.items()
    ]
    return np.stack(columns).T


def _column_values(column: Any, who: str) -> np.ndarray:
    if column.isna().any():
        raise ValueError(f"{who} has missing values: fill them in, or drop the column.")
    values = np.asarray(column)
    if values.dtype == object and all(isinstance(x, numbers.Complex | np.bool_) for x in values):
        values = np.array(values.tolist())
    if values.dtype.kind not in "biufc" or column.dtype == "category":
        raise TypeError(f"{who} holds {column.dtype}, not numbers: encode it, or drop it.")
    if not np.isfinite(values).all():
        raise ValueError(f"{who} is not finite: it holds Inf.")
    return values


def labels_at(A: Any, axis: int, indices: Array | None) -> Labels:
    """The names of these rows or columns, if A has names and the indices are known."""
    if not is_table(A) or indices is None or isinstance(indices, jax.core.Tracer):
        return None
    return tuple(A.axes[axis][np.asarray(indices)].tolist())
