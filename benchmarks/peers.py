"""Other libraries' routes to a CUR with the optimal core, as their users would write them.

Each takes (A, k) and returns the factors of its approximation, from left to right.
"""

import librla
import numpy as np
import scipy.linalg as sla
from scipy.linalg.interpolative import interp_decomp
from sklearn.utils.extmath import randomized_svd
from skmatter import feature_selection, sample_selection


def _with_optimal_core(A, rows, cols):
    C, R = A[:, cols], A[rows]
    return C, np.linalg.pinv(C) @ A @ np.linalg.pinv(R), R


def _qr_pivots(X, k):
    return sla.qr(X, mode="r", pivoting=True, check_finite=False)[1][:k]


def _lu_pivots(X):
    order = np.arange(len(X))
    for i, j in enumerate(sla.lu_factor(X, check_finite=False)[1]):
        order[[i, j]] = order[[j, i]]
    return order[: X.shape[1]]


def _from_interpolation(A, rows, order, T):
    """U = X R+, for the column ID A ~ C X with X = [I T] in the given order."""
    C, X = _columns_alone(A, len(rows), order, T)
    R = A[rows]
    Q, upper = sla.qr(R.T, mode="economic", check_finite=False)  # quicker than pinv(R)
    return C, sla.solve_triangular(upper, (X @ Q).T, check_finite=False).T, R


def librla_cur(A, k):
    _, order, T = librla.id_sketch(A, k, rng=np.random.default_rng(0))
    rows = librla.id_qrpiv(A[:, order[:k]].T, k)[1][:k]
    return _from_interpolation(A, rows, order, T)


def scipy_cur(A, k):
    A = A.astype(np.float64)  # interp_decomp takes nothing narrower
    order, T = interp_decomp(A, k, rng=np.random.default_rng(0))
    return _from_interpolation(A, _qr_pivots(A[:, order[:k]].T, k), order, T)


def pivoted_qr_cur(A, k):
    cols = _qr_pivots(A, k)
    return _with_optimal_core(A, _qr_pivots(A[:, cols].T, k), cols)


def qdeim_cur(A, k):
    U, _, Vh = sla.svd(A, full_matrices=False, check_finite=False)
    return _with_optimal_core(A, _qr_pivots(U[:, :k].T, k), _qr_pivots(Vh[:k], k))


def skmatter_cur(A, k):
    cols = feature_selection.CUR(n_to_select=k).fit(A).selected_idx_
    rows = sample_selection.CUR(n_to_select=k).fit(A).selected_idx_
    return _with_optimal_core(A, rows, cols)


def numpy_lu_cur(A, k):
    sketch = np.random.default_rng(0).standard_normal((k, len(A)), A.dtype) @ A
    cols = _lu_pivots(sketch.T)
    return _with_optimal_core(A, _lu_pivots(A[:, cols]), cols)


def pymor_cur(A, k):
    from pymor.algorithms.ei import deim
    from pymor.core.logger import set_log_levels
    from pymor.vectorarrays.numpy import NumpyVectorSpace

    set_log_levels({"pymor": "ERROR"})
    rows, cols = (deim(NumpyVectorSpace.from_numpy(X), modes=k)[0] for X in (A, A.T))
    return _with_optimal_core(A, rows, cols)


def teneva_cur(A, k):
    import teneva

    U, _, Vh = randomized_svd(A, k, random_state=0)
    return _with_optimal_core(A, teneva.maxvol(U)[0], teneva.maxvol(Vh.T)[0])


def skmatter_leverage_cur(A, k):
    cols, rows = (
        side.CUR(n_to_select=k, k=k, recompute_every=0).fit(A).selected_idx_
        for side in (feature_selection, sample_selection)
    )
    return _with_optimal_core(A, rows, cols)


def _columns_alone(A, k, order, T):
    X = np.empty((k, A.shape[1]), A.dtype)
    X[:, order[:k]], X[:, order[k:]] = np.eye(k), T
    return A[:, order[:k]], X


def sklearn_svd(A, k):
    U, s, Vh = randomized_svd(A, k, random_state=0)
    return U, np.diag(s), Vh


PEERS = {
    "librla": librla_cur,
    "SciPy interp_decomp": scipy_cur,
    "pivoted QR": pivoted_qr_cur,
    "Q-DEIM": qdeim_cur,
    "skmatter": skmatter_cur,
    "NumPy sketch + LU": numpy_lu_cur,
    "randomized_svd (no CUR)": sklearn_svd,
}
COUNTERPARTS = {
    "pyMOR deim": pymor_cur,
    "teneva maxvol": teneva_cur,
    "skmatter, scored once": skmatter_leverage_cur,
    "librla id_sketch": lambda A, k: _columns_alone(
        A, k, *librla.id_sketch(A, k, rng=np.random.default_rng(0))[1:]
    ),
    "SciPy's ID": lambda A, k: _columns_alone(
        A, k, *interp_decomp(A.astype(float), k, rng=np.random.default_rng(0))
    ),
}
