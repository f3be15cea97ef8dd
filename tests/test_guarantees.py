"""The deterministic methods against independent implementations, and the papers' inequalities."""

import jax
import numpy as np
import pytest
import scipy.linalg
from reference import (
    assert_distinct,
    column_error,
    decaying,
    double,
    error,
    gaussian,
    key_for,
    svd_error,
    with_spectrum,
)

import jaxcur
from jaxcur.base.xla import full_precision
from jaxcur.linalg.barrier import dual_set
from jaxcur.operators.dense import as_operator
from jaxcur.select import (
    BSS,
    DEIM,
    LU,
    QDEIM,
    QR,
    Clustered,
    Maxvol,
    OptimalCUR,
    Osinsky,
    TopLeverage,
)
from jaxcur.select.adaptive import herd_residual

M, N, RANK = 60, 90, 4
CASES = [
    with_spectrum(M, N, np.arange(1.0, M + 1) ** -power, seed, np.complex128)
    * np.exp(gaussian(N, seed=seed))
    for seed, power in enumerate([0.5, 1, 1.5, 2, 3])
]
pytestmark = pytest.mark.usefixtures("x64")


def vectors(A, rank=RANK):
    return np.linalg.svd(A, full_matrices=False)[2][:rank]


def deim(A):
    V, chosen = vectors(A), []
    for t, v in enumerate(V):
        residual = v - np.linalg.solve(V[:t, chosen].T, v[chosen]) @ V[:t]
        chosen.append(abs(residual).argmax())
    return chosen


def complete_pivoting(A):
    for _ in range(RANK):
        i, j = np.unravel_index(abs(A).argmax(), A.shape)
        A = A - np.outer(A[:, j], A[i]) / A[i, j]
        yield j


def osinsky(A):
    X = vectors(A)
    E, free = A - A @ X.conj().T @ X, np.ones(N, bool)
    for _ in range(RANK):
        j = np.where(free, (abs(E) ** 2).sum(0) / ((abs(X) ** 2).sum(0) + 1e-300), np.inf).argmin()
        z = X[:, j].conj() @ X / (abs(X[:, j]) ** 2).sum()
        E, X, free[j] = E - np.outer(E[:, j], z), X - np.outer(X[:, j], z), False
        yield j


def qr_pivots(X):
    return scipy.linalg.qr(X, pivoting=True)[2][:RANK]


@pytest.mark.parametrize(
    ("method", "reference"),
    [
        (DEIM(exact=True), deim),
        (QDEIM(exact=True), lambda A: qr_pivots(vectors(A))),
        (QR(exact=True), qr_pivots),
        (LU(exact=True), complete_pivoting),
        (Osinsky(exact=True), osinsky),
        (TopLeverage(exact=True), lambda A: np.argsort(-(abs(vectors(A)) ** 2).sum(0))[:RANK]),
    ],
)
def test_indices_are_an_independent_implementations(method, reference):
    for A in CASES:
        assert jaxcur.select_columns(A, RANK, method=method).indices.tolist() == list(reference(A))


@pytest.mark.parametrize("method", ["deim", "qdeim"])
def test_the_interpolation_bound(method):
    for A in CASES:
        d, (U, s, Vh) = jaxcur.cur(A, RANK, method=method), np.linalg.svd(A)
        growth = sum(
            np.linalg.norm(np.linalg.inv(X), 2) for X in (U[d.rows, :RANK], Vh[:RANK, d.cols])
        )
        assert np.linalg.norm(A - np.asarray(d.to_dense()), 2) <= growth * s[RANK]


def test_maxvol_is_dominant_and_extends_by_volume():
    for A in CASES:
        method = Maxvol(exact=True, tolerance=0.001)
        V, J = vectors(A), jaxcur.select_columns(A, 9, rank=RANK, method=method).indices.tolist()
        assert abs(np.linalg.solve(V[:, J[:RANK]], V)).max() <= 1.001
        for t in range(RANK, 9):
            norms = np.linalg.norm(np.linalg.pinv(V[:, J[:t]]) @ V, axis=0)
            assert J[t] == np.where(np.isin(range(N), J[:t]), 0, norms).argmax()


def test_top_leverage_by_threshold():
    for A in CASES:
        method = TopLeverage(exact=True, epsilon=0.3)
        chosen = jaxcur.select_columns(A, N, rank=RANK, method=method)
        sums = np.cumsum(np.sort((abs(vectors(A)) ** 2).sum(0))[::-1])
        assert chosen.mask.sum() == max(np.argmax(sums > RANK - 0.3) + 1, RANK)
        assert column_error(A, chosen.indices) ** 2 < svd_error(A, RANK) ** 2 / 0.7
    with pytest.raises(ValueError, match="raise count"):
        jaxcur.select_columns(gaussian(M, N, dtype=complex), N // 2, rank=RANK, method=method)


@full_precision()
def test_dual_set_on_a_worked_example():
    V = jax.numpy.array([[0.8, 0.6, 0, 0], [0, 0, 0.6, 0.8]])
    chosen, weights = dual_set(V, np.arange(1.0, 5), 3, prefer_new=False)
    np.testing.assert_allclose(np.bincount(chosen, weights), [1.0404192308, 0, 0, 0.3521532756])


@pytest.mark.parametrize("norm", ["frobenius", "spectral"])
def test_bss_meets_both_barriers(norm):
    r = 10
    g = 1 - np.sqrt(RANK / r)
    for A in CASES:
        chosen = jaxcur.select_columns(A, r, rank=RANK, method=BSS(exact=True, norm=norm))
        _, s, Vh = np.linalg.svd(A, full_matrices=False)
        sampled = Vh[:, chosen.indices] * np.asarray(chosen.weights)
        assert np.linalg.svd(sampled[:RANK], compute_uv=False)[-1] >= g
        if norm == "spectral":
            assert np.linalg.norm(sampled[RANK:], 2) <= 1 + np.sqrt((M - RANK) / r)
        else:
            assert np.linalg.norm(s[RANK:, None] * sampled[RANK:]) <= np.linalg.norm(s[RANK:])
            assert column_error(A, chosen.indices) ** 2 <= (1 + g**-2) * svd_error(A, RANK) ** 2


def test_adaptive_columns_reach_near_optimal_error():
    for seed, A in enumerate(CASES):
        chosen = jaxcur.select_columns(
            A, 16, jax.random.key(seed), rank=RANK, method=BSS(adaptive=8)
        )
        Q = scipy.linalg.orth(A[:, chosen.indices])
        explained = (np.linalg.svd(Q.conj().T @ A, compute_uv=False)[:RANK] ** 2).sum()
        assert 1 - explained / np.linalg.norm(A) ** 2 < 1.25 * svd_error(A, RANK) ** 2


@full_precision()
def test_herding_meets_the_bound_that_sampling_meets_on_average():
    first, count = np.arange(3), 8
    for A in CASES:
        V = vectors(A)
        more = jax.jit(herd_residual, static_argnums=2)(
            as_operator(jax.numpy.asarray(A)), first, count, V
        )
        E = A - A[:, first] @ np.linalg.lstsq(A[:, first], A)[0]
        p = (abs(E[:, more]) ** 2).sum(0) / np.linalg.norm(E) ** 2
        miss = E @ V.conj().T - (E[:, more] / p) @ V[:, more].conj().T / count
        assert np.linalg.norm(miss) ** 2 <= RANK / count * np.linalg.norm(E) ** 2 / 4


@pytest.mark.parametrize("variant", ["randomized", "deterministic", "input_sparsity"])
@pytest.mark.exhaustive
def test_optimal_cur_has_rank_k_and_relative_error(variant):
    for seed, power in enumerate([0.5, 1, 2]):
        A = with_spectrum(500, 400, np.arange(1.0, 301) ** -power, seed)
        d = jaxcur.cur(A, 3, jax.random.key(seed), method=OptimalCUR(variant, epsilon=0.5))
        assert d.C.shape[1] == len(d.R) == 18
        assert np.linalg.matrix_rank(double(d.to_dense()), rtol=1e-5) == d.info.rank == 3
        assert error(A, d) ** 2 < 1.5 * svd_error(A, 3) ** 2


@pytest.mark.parametrize("clusters", ["rank_one", "kmeans"])
@pytest.mark.parametrize("representative", ["rank_one", "qr"])
def test_clustered_takes_one_column_from_each_cluster(clusters, representative):
    labels = np.arange(N) % 5
    signs = np.sign(gaussian(N)) if clusters == "rank_one" else 1
    A = gaussian(M, 5)[:, labels] * signs + gaussian(M, N) * np.where(np.arange(N) < 5, 0.01, 0.2)
    J = jaxcur.select_columns(A, 5, method=Clustered(False, clusters, representative)).indices
    assert sorted(labels[J]) == list(range(5))
    assert representative == "qr" or sorted(J.tolist()) == list(range(5))


@pytest.mark.parametrize(
    "method", ["deim", "maxvol", "arp", "rpqr", "two_stage", "clustered", "bss"]
)
@pytest.mark.exhaustive(but="maxvol")
def test_counts_above_the_rank_and_above_the_smaller_side(method):
    A = decaying(12, 50)
    few, many, more = (
        jaxcur.select_columns(A, count, key_for(method), rank=3, method=method)
        for count in (4, 9, 20)
    )
    assert column_error(A, many.indices) < 0.7 * column_error(A, few.indices)
    assert_distinct(more.indices[more.mask], 50)
    assert column_error(A, more.indices) < 1e-5
