"""Choosing features, and choosing samples."""

from typing import Any, Self

import numpy as np
import scipy.sparse
from sklearn.base import ClassNamePrefixFeaturesOutMixin
from sklearn.feature_selection import SelectorMixin
from sklearn.utils import _safe_indexing
from sklearn.utils.validation import check_is_fitted

from jaxcur.decompose.selection import select_columns
from jaxcur.sklearn.fitting import Estimator, as_dense, centred, pseudoinverse


def _columns(*args: Any, **kwargs: Any) -> Any:
    chosen = select_columns(*args, **kwargs)
    return (chosen.indices, chosen.mask), chosen.status


class CURSelector(SelectorMixin, Estimator):
    """Keep the features that best explain all the others, or if `supervised` the target.

    Args:
        n_features_to_select: a number, a share in (0, 1], or None for half.
        method: as in `jaxcur.cur`. A sampling method that draws a feature twice gives fewer.
        random_state: None repeats exactly, unless the method draws at random.
        supervised: choose by forward regression on y, with an intercept. Strings, booleans and
            integers of up to 20 values are taken for classes.
        center: subtract each feature's mean first, so that they explain variance.

    Attributes:
        selected_idx_: the features, in the order chosen. `transform` keeps their original order.

    Examples:
        >>> X = np.array([[1.0, 0, 2], [2, 0, 4], [0, 1, 0]])
        >>> CURSelector(2).fit(X).get_support().tolist()[1]
        True
    """

    def __init__(
        self,
        n_features_to_select: float | None = None,
        method: Any = "auto",
        random_state: Any = None,
        *,
        supervised: bool = False,
        center: bool = False,
    ):
        self.n_features_to_select = n_features_to_select
        self.method = method
        self.random_state = random_state
        self.supervised = supervised
        self.center = center

    def fit(self, X: Any, y: Any = None) -> Self:
        """Choose the features."""
        guidance = {}
        if self.supervised:
            X, y = self._validated(X, y, multi_output=True)
            guidance["target"] = _as_target(as_dense(y)).astype(X.dtype)
        else:
            X = self._validated(X)
        if self.center or (self.supervised and not scipy.sparse.issparse(X)):
            X = centred(X)
        count = self._count("n_features_to_select", X.shape[1])
        indices, mask = self._run(_columns, X, count, **guidance)
        self.selected_idx_ = indices[mask]
        return self

    def _get_support_mask(self) -> np.ndarray:
        check_is_fitted(self)
        return np.isin(np.arange(self.n_features_in_), self.selected_idx_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = bool(self.supervised)
        return tags


def _as_target(y: np.ndarray) -> np.ndarray:
    """Centred columns of about unit size, with one for each class."""
    if y.ndim == 1 and y.dtype.kind != "f":
        classes, codes = np.unique(y, return_inverse=True)
        if y.dtype.kind not in "iu" or len(classes) <= 20:
            y = codes[:, None] == np.arange(len(classes))
    y = centred(y.astype(np.float64))
    return y / (abs(y).max() or 1)


class CURSampleSelector(ClassNamePrefixFeaturesOutMixin, Estimator):
    """Find the samples that best explain all the others. The arguments are as for `CURSelector`.

    `fit_resample` keeps those samples. A step of a pipeline cannot drop any, so `transform` writes
    each sample as a combination of them.

    Attributes:
        selected_idx_: the samples, in the order chosen.
        components_: those rows of X.

    Examples:
        >>> X = np.array([[1.0, 0], [2, 0], [0, 1]])
        >>> CURSampleSelector(2).fit_resample(X, ["a", "a", "b"])[1][-1]
        'b'
    """

    def __init__(
        self,
        n_samples_to_select: float | None = None,
        method: Any = "auto",
        random_state: Any = None,
    ):
        self.n_samples_to_select = n_samples_to_select
        self.method = method
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Choose the samples."""
        X = self._validated(X)
        indices, mask = self._run(_columns, X.T, self._count("n_samples_to_select", X.shape[0]))
        self.selected_idx_ = indices[mask]
        self.components_ = X[self.selected_idx_]
        self._dual = pseudoinverse(as_dense(self.components_).T, X.dtype).T
        self._n_features_out = len(self.selected_idx_)
        return self

    def fit_resample(self, X: Any, y: Any = None) -> Any:
        """The chosen rows of X, in their original order and form; and of y, if it is given."""
        rows = np.sort(self.fit(X).selected_idx_)
        kept = _safe_indexing(X.tocsr() if scipy.sparse.issparse(X) else X, rows)
        return kept if y is None else (kept, _safe_indexing(y, rows))

    def transform(self, X: Any) -> np.ndarray:
        """The least-squares weights W in X ~ W @ components_."""
        check_is_fitted(self)
        X = self._validated(X, reset=False)
        return (X @ self._dual).astype(X.dtype)
