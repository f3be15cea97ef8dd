"""Checking, centring and encoding X and y, in NumPy."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import scipy.sparse

from jaxcur.operators.tables import is_pandas

_MOST_CLASSES = 20  # an integer target with more distinct values is a quantity


def check_unmasked(x: Any, name: str) -> None:
    """Refuse masked entries, because scikit-learn would read the values under the mask as data."""
    parts = x if isinstance(x, list | tuple) else [x]
    if any(isinstance(part, np.ma.MaskedArray) and np.ma.is_masked(part) for part in parts):
        raise ValueError(f"{name} has masked entries: impute them, or drop their rows or columns.")


def check_centrable(X: Any) -> None:
    """Refuse an integer feature whose variation would keep fewer than 12 bits in float64."""
    features: Iterable[np.ndarray]
    if is_pandas(X):
        features = [np.asarray(column) for _, column in X.select_dtypes("integer").items()]
    elif scipy.sparse.issparse(X):  # a feature that holds a zero varies as much as it is large
        X = X.tocsc()
        features = X[:, np.diff(X.indptr) >= X.shape[0]].toarray().T
    else:
        features = np.asarray(X).T
    for feature in features:
        if feature.dtype.kind in "iu":
            low, high = int(feature.min()), int(feature.max())
            if (size := max(-low, high)) > 2**53 and 0 < high - low < size >> 40:
                raise ValueError(
                    f"A feature of X holds integers from {low} to {high}, which are too large for "
                    "float64 to resolve their differences. Subtract an offset from it."
                )


def as_target(y: Any) -> np.ndarray:
    """The centred (m, t) matrix that a regression on y should explain, with entries in [-1, 1]."""
    if is_pandas(y):
        columns = [np.asarray(column) for _, column in y.items()]
    else:
        y = np.asarray(as_dense(y))
        columns = list(y.reshape(len(y), -1).T)
    target = np.column_stack([_encoded(column) for column in columns]).astype(np.float64)
    if not np.isfinite(target).all():
        raise ValueError("y is not finite: it holds NaN or Inf.")
    target = centred(target)
    return target / (abs(target).max() or 1)


def _encoded(column: np.ndarray) -> np.ndarray:
    """One indicator column for each class or, if `column` is a quantity, the column itself."""
    if column.dtype == object:
        column = np.array(column.tolist())
    if column.dtype.kind == "f":
        return column
    classes, codes = np.unique(column, return_inverse=True)
    if column.dtype.kind in "iu" and len(classes) > _MOST_CLASSES:
        return (column - classes[0]).astype(f"u{column.itemsize}")  # exact, even past 2^53
    return codes[:, None] == np.arange(len(classes))


def centred(X: Any) -> np.ndarray:
    """X minus its column means, which are summed in double precision."""
    if scipy.sparse.issparse(X):
        raise TypeError("Centring would make X dense: pass center=False, or X as an array.")
    return (X - X.mean(0, dtype=np.float64)).astype(X.dtype, copy=False)


def pseudoinverse(M: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """D (M D)^+ in double precision, where the diagonal D equilibrates the columns of M.

    Singular values at the rounding level of `dtype` are taken for zero.
    """
    scales = np.where(M.any(0), abs(M).max(0), 1).astype(np.float64)
    return np.linalg.pinv(M / scales, 16 * np.finfo(dtype).eps) / scales[:, None]


def as_dense(X: Any) -> np.ndarray:
    """X as an array, if it is a sparse matrix."""
    return X.toarray() if scipy.sparse.issparse(X) else X
