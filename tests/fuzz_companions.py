"""The fuzzer's judges for `jaxcur.apps` and for pruning. Responses are A's own columns."""

import numpy as np
from fuzz_judges import error_of, scaled, tail
from reference import double

import jaxcur
from jaxcur import apps


def lost(X, columns):
    """The share of X's energy outside the span of some columns."""
    columns = columns[:, columns.any(0)]
    U, s, _ = np.linalg.svd(columns / abs(columns).max(0, initial=0), full_matrices=False)
    Q = U[:, s > 1e-14]
    return error_of(X, Q @ (Q.conj().T @ X)) ** 2


def landmarks(p, A, key):
    found, X = apps.landmark_features(A, p.rank, key, center=False, method=p.method), scaled(A)[0]
    if not abs(found.variance[-1] - X.any() + lost(X, X[:, found.indices])) < 0.01:
        yield f"variance {found.variance[-1]:.4g} for {1 - lost(X, X[:, found.indices]):.4g}"


def encoder(p, A, key):
    rank = (p.rank + 1) // 2
    found = apps.sparse_encoder(A, rank, p.rank, key, center=False)
    missed = error_of(A, double(A) @ double(found.encoder) @ double(found.decoder)) ** 2
    if not abs(found.loss - missed) < 1e-3 + 0.01 * missed:
        yield f"loss {found.loss:.3g} for {missed:.3g}"


def least_squares(p, A, key):
    b, s = double(A)[:, 0], np.linalg.svd(scaled(A)[0], compute_uv=False)
    if 0.95 * s[p.rank - 1] < s[min(2 * p.rank + 10, len(s) - 1)] > 1e-6 * s[0]:
        return  # without a gap the iteration may not settle, which it reports
    x = double(apps.truncated_lstsq(A, A[:, 0], p.rank, key))
    missed, length = scaled(A, b - double(A) @ x)[1], np.linalg.norm(scaled(A)[0])
    if not np.linalg.norm(missed) <= length * (1.01 * tail(A, p.rank) + p.rounding):
        yield f"residual {np.linalg.norm(missed) / length:.3g} for {tail(A, p.rank):.3g}"


def coreset(p, A, key):
    columns = min(p.rank, 5)
    found = apps.regression_coreset(A[:, :columns], A[:, -1], min(9 * columns + 9, len(A)))
    if not (np.isfinite(found.weights).all() and 0.999 < found.bound <= 4.01):
        yield f"bound {found.bound:.3g}"


def correlations(p, A, key):
    found = apps.cca(A[:, : p.rank], A[:, -p.rank :], key)
    if not all(np.isfinite(x).all() for x in (found.a_weights, found.b_weights)):
        yield "not finite"
    if not 0 <= found.correlations.min() <= found.correlations.max() <= 1:
        yield f"correlations {found.correlations}"


def clusters(p, A, key):
    found = apps.kmeans(A, p.rank, key)
    if not error_of(A, double(found.centres)[found.labels]) <= 1 + p.rounding:
        yield "worse than one centre at zero"


def components(p, A, key):
    state = apps.PCASketch.init(p.shape, p.rank, key, dtype=A.dtype).update(A, 0)
    V = double(state.finalize(center=False).components)
    error = error_of(A, double(A) @ V.conj().T @ V)
    if not error <= 1.2 * tail(A, p.rank) + p.rounding:
        yield f"error {error:.3g}, where the SVD has {tail(A, p.rank):.3g}"


def pruning(p, A, key):
    if len(A) > p.rank and p.dtype != "complex64":
        weight = np.random.default_rng(0).standard_normal((p.shape[1], 3))
        found = jaxcur.nn.prune_neurons(A, weight, p.rank)
        output = double(A)[:, found.indices] @ double(found.weight) + double(found.bias)
        error = error_of(double(A) @ weight, output)
        if not abs(found.rel_error - error) <= 0.1 * error + p.rounding**0.5:
            yield f"error {found.rel_error:.3g} for {error:.3g}"


JUDGES = [landmarks, encoder, least_squares, coreset, correlations, clusters, components, pruning]
