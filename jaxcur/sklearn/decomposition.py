"""CUR as a transformer that can be undone."""

from typing import Any, Self

import numpy as np
import scipy.sparse
from sklearn.base import OneToOneFeatureMixin
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted

from jaxcur.decompose.cur import cur
from jaxcur.sklearn.fitting import Estimator, as_dense, centred, pseudoinverse


def _both_sides(X: Any, rank: int, key: Any, method: Any) -> Any:
    d = cur(X, rank, key, method=method, n_cols=rank, n_rows=rank)
    return (d.rows, d.row_mask, d.cols, d.col_mask), d.info.status


class CURDecomposition(OneToOneFeatureMixin, Estimator):
    """Like PCA, but the codes are `n_components` of the features themselves.

    The other arguments are as for `CURSelector`.

    Attributes:
        cols_, rows_: the features and the samples of the CUR decomposition.
        components_, intercept_: the least-squares fit X ~ X[:, cols_] @ components_ + intercept_.

    Examples:
        >>> X = np.outer([1.0, 2, 3], [1, 5, 2]) + 100
        >>> model = CURDecomposition(1).fit(X)
        >>> np.allclose(model.inverse_transform(model.transform(X)), X)
        True
    """

    def __init__(
        self,
        n_components: float | None = None,
        method: Any = "auto",
        random_state: Any = None,
        *,
        center: bool = False,
    ):
        self.n_components = n_components
        self.method = method
        self.random_state = random_state
        self.center = center

    def fit(self, X: Any, y: Any = None) -> Self:
        """Choose the features and samples, and regress X on those features."""
        X = self._validated(X)
        count = self._count("n_components", min(X.shape))
        rows, row_mask, cols, col_mask = self._run(
            _both_sides, centred(X) if self.center else X, count
        )
        self.rows_, self.cols_ = rows[row_mask], cols[col_mask]
        C, mean = as_dense(X[:, self.cols_]), np.asarray(X.mean(0, dtype=np.float64)).ravel()
        inverse = pseudoinverse(C - mean[self.cols_], X.dtype)
        if scipy.sparse.issparse(X):
            self.components_ = inverse @ X - np.outer(inverse.sum(1), mean)
        else:
            self.components_ = inverse @ (X - mean)
        self.intercept_ = mean - mean[self.cols_] @ self.components_
        return self

    def transform(self, X: Any) -> Any:
        """X[:, cols_]."""
        check_is_fitted(self)
        return self._validated(X, reset=False)[:, self.cols_]

    def inverse_transform(self, X: Any) -> np.ndarray:
        """All the features, from those."""
        check_is_fitted(self)
        X = check_array(X, accept_sparse="csr", dtype=[np.float64, np.float32])
        if X.shape[1] != len(self.cols_):
            raise ValueError(f"X must have {len(self.cols_)} columns, got {X.shape[1]}.")
        return (X @ self.components_ + self.intercept_).astype(X.dtype)

    def score(self, X: Any, y: Any = None) -> float:
        """The share of X's variance that its reconstruction explains."""
        check_is_fitted(self)
        X, mean = (X := self._validated(X, reset=False)), np.asarray(X.mean(0, dtype=np.float64))
        unit, step, missed, total = abs(X).max() or 1, max(2**22 // X.shape[1], 1), 0.0, 0.0
        for start in range(0, X.shape[0], step):
            rows = as_dense(X[start : start + step])
            missed += np.square((rows - self.inverse_transform(rows[:, self.cols_])) / unit).sum()
            total += np.square((rows - mean) / unit).sum()
        return float(1 - missed / total) if total else float(missed == 0)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The names of `cols_`."""
        return super().get_feature_names_out(input_features)[self.cols_]
