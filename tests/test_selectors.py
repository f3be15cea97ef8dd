"""Selectors and their kernels against SciPy, brute force and their theorems."""

import itertools

import jax
import numpy as np
import pytest
import scipy.linalg
from reference import (
    assert_distinct,
    column_error,
    double,
    error,
    gaussian,
    optimal_cur,
    relative_error,
    svd_error,
    with_spectrum,
)

import jaxcur
from jaxcur.base.xla import argmax, full_precision
from jaxcur.linalg.greedy import greedy_pivots
from jaxcur.linalg.lu import lu_pivots
from jaxcur.linalg.orthonormal import orthonormalize
from jaxcur.select import DEIM, Greedy, Osinsky, RidgeGreedy
from jaxcur.select.projected import Projection


@pytest.mark.parametrize("count", [12, 75], ids=["one panel", "blocked"])
@full_precision()
@pytest.mark.quick
def test_lu_pivots_are_lapacks(x64, count):
    X = gaussian(count, 200, dtype=np.float64)
    expected = np.argsort(scipy.linalg.lu(X.T, p_indices=True)[0])[:count]
    np.testing.assert_array_equal(jax.jit(lu_pivots)(X), expected)


@pytest.mark.parametrize("count", [12, 150], ids=["one block", "blocked"])
@full_precision()
@pytest.mark.quick
def test_orthonormalize_at_any_conditioning(count):
    for seed, condition in enumerate([1, 1e2, 1e4, 1e6, 1e10]):
        X = with_spectrum(count, 400, np.geomspace(1, 1 / condition, count), seed, np.complex64)
        Q, W, _ = map(double, jax.jit(orthonormalize)(X))
        kept = np.diag(W) != 0
        np.testing.assert_allclose(Q @ Q.conj().T, np.diag(kept), atol=5e-6)
        assert relative_error(X, X @ Q.conj().T @ Q) < 3e-6
        assert not np.triu(W, 1).any()


def test_argmax_of_scores_that_are_computed_twice(x64):
    X = gaussian(300, 60, dtype=np.complex128)
    found = jax.jit(lambda X: jax.lax.map(lambda x: argmax(abs(x * x[0])), X))(X)
    np.testing.assert_array_equal(found, abs(X).argmax(1))


def test_qr_takes_scipys_pivots(x64):
    A = gaussian(16, 40, dtype=np.complex128)
    expected = scipy.linalg.qr(A, pivoting=True)[2][:10]
    np.testing.assert_array_equal(jaxcur.select_columns(A, 10, method="qr").indices, expected)


def test_greedy_takes_the_best_column_at_each_step(x64):
    A, expected = gaussian(8, 20, dtype=np.complex128), []
    for _ in range(5):
        expected.append(min(range(20), key=lambda j: column_error(A, [*expected, j])))
    assert jaxcur.select_columns(A, 5, method="greedy").indices.tolist() == expected


def test_osinsky_meets_its_bound():
    for seed, ratio in enumerate(np.linspace(0.3, 0.95, 20)):
        A = with_spectrum(8, 50, ratio ** np.arange(8), seed)
        cols = jaxcur.select_columns(A, 2, method=Osinsky()).indices
        assert column_error(A, cols) <= np.sqrt(2 + 1) * svd_error(A, 2)


@full_precision()
def test_ridge_greedy_lowers_the_trace_of_the_ridge_projector_most(x64, monkeypatch):
    X = gaussian(9, 25, dtype=np.complex128)
    monkeypatch.setattr(jaxcur.select.ridge_greedy, "_ridge", lambda *_: np.float64(20))
    K = X.conj().T @ X
    P, expected = K @ np.linalg.inv(K + 20 * np.eye(25)), []
    for _ in range(6):
        j = np.argmax((abs(P) ** 2).sum(0) / (np.diag(P).real + 1e-9))
        P = P - np.outer(P[:, j], P[j]) / P[j, j]
        expected.append(j)
    assert (
        RidgeGreedy().pick(Projection(X, np.zeros(25), (abs(X) ** 2).sum(1)), 6).tolist()
        == expected
    )


def test_swaps_end_where_no_exchange_helps(x64):
    improved = 0
    for seed in range(8):
        A = gaussian(8, 14, seed=seed, dtype=np.complex128)
        start = jaxcur.select_columns(A, 4, method=Greedy()).indices
        cols = jaxcur.select_columns(A, 4, method=Greedy(swap_sweeps=3)).indices.tolist()
        improved += column_error(A, cols) < 0.999 * column_error(A, start)
        for i, j in itertools.product(range(4), range(14)):
            neighbour = [*cols[:i], j, *cols[i + 1 :]]
            assert column_error(A, neighbour) > 0.999 * column_error(A, cols)
    assert improved


@pytest.mark.exhaustive
def test_presets_are_ordered_and_auto_beats_pivoted_qr():
    errors = []
    for seed, power in itertools.product(range(2), (0.5, 1, 1.5)):
        A = with_spectrum(3300, 150, np.arange(1.0, 151) ** -power, seed)
        cols = scipy.linalg.qr(A, pivoting=True, mode="r")[1][:12]
        rows = scipy.linalg.qr(A[:, cols].T, pivoting=True, mode="r")[1][:12]
        ours = [error(A, jaxcur.cur(A, 12, method=m)) for m in ("fast", "auto", "best")]
        errors.append([relative_error(A, optimal_cur(A, rows, cols)), *ours])
    qr, fast, auto, best = np.log(errors).mean(0)
    assert best < auto < min(qr, fast)


@full_precision()
def test_pivots_in_blocks_are_nearly_as_good_as_single_ones(monkeypatch):
    V = np.linalg.qr(gaussian(400, 90))[0].T * np.linspace(1, 0.3, 90, dtype="f4")[:, None]
    F, p = jax.device_put((V, np.full(400, 0.01, "f4")))
    P = double(V.T @ V) + 0.01 * np.eye(400)

    def trace_left(J):
        return np.trace(P - P[:, J] @ np.linalg.solve(P[np.ix_(J, J)], P[J]))

    in_blocks = np.asarray(greedy_pivots(F, p, 72))
    monkeypatch.setattr(jaxcur.linalg.greedy, "_SINGLY", 72)
    assert_distinct(in_blocks, 400)
    assert trace_left(in_blocks) < 1.02 * trace_left(np.asarray(greedy_pivots(F, p, 72)))


@pytest.mark.parametrize("n", [9, 70])
@full_precision()
def test_greedy_pivots_can_take_every_column(n):
    F = np.linalg.qr(gaussian(n, 5))[0].T
    pivots = jax.jit(greedy_pivots, static_argnums=2)(F, np.zeros(n, "f4"), n)
    assert sorted(pivots.tolist()) == list(range(n))


def test_a_block_admits_no_dependent_or_repeated_columns():
    """Copies are alike, but no two of the columns that share a plane are."""
    rng, run = np.random.default_rng(0), jax.jit(lambda A: jaxcur.select_columns(A, 72).indices)
    basis, angles = gaussian(80, 72), rng.uniform(0, np.pi, 720)
    planes = np.arange(720) % 36
    for A, rank in [
        (basis[:, np.arange(720) % 72], 72),
        (basis[:, np.arange(720) // 10], 72),
        (basis[:, planes] * np.cos(angles) + basis[:, planes + 36] * np.sin(angles), 72),
        (basis[:, np.arange(720) % 5], 5),
        (np.zeros((80, 720)), 0),
    ]:
        cols = run(A.astype("f4"))
        assert_distinct(cols, 720)
        assert np.linalg.matrix_rank(A[:, np.asarray(cols)], rtol=1e-4) == rank


def test_a_batch_in_chunks_gives_each_matrix_its_own_result(monkeypatch):
    monkeypatch.setattr(jaxcur.base.xla, "_BATCH", 2 * 70 * 50)
    batch = np.stack([with_spectrum(70, 50, q ** np.arange(50)) for q in np.linspace(0.8, 1, 7)])
    batch[3] = 0
    d = jaxcur.cur(batch, 12)
    for A, together in zip(batch, np.asarray(d.to_dense()), strict=True):
        alone = np.linalg.norm(A - jaxcur.cur(A, 12).to_dense())
        assert np.linalg.norm(A - together) == pytest.approx(alone, rel=0.2)
    again = jaxcur.cur(batch[::-1], 12)
    np.testing.assert_array_equal(again.cols[::-1], d.cols)
    np.testing.assert_array_equal(again.rows[::-1], d.rows)


@full_precision()
def test_greedy_pivots_explain_most_of_a_target(x64):
    F, target = gaussian(9, 25, dtype=np.complex128), gaussian(9, 4, dtype=np.complex128)
    noise, expected = np.linspace(0, 4, 25), []
    X, Y = np.vstack([F, np.diag(noise**0.5)]), np.pad(target, ((0, 25), (0, 0)))

    def missed(cols):
        return np.linalg.norm(Y - X[:, cols] @ np.linalg.lstsq(X[:, cols], Y)[0])

    for _ in range(5):
        expected.append(min(range(25), key=lambda j: missed([*expected, j])))
    assert jax.jit(greedy_pivots, static_argnums=2)(F, noise, 5, target).tolist() == expected


@pytest.mark.parametrize("samples", [25, 150])
def test_features_do_not_depend_on_the_order_of_a_few_samples(samples):
    A = with_spectrum(samples, 3000, np.arange(1.0, samples + 1) ** -0.5)
    expected = jaxcur.select_columns(A, 8).indices
    for seed in range(3):
        shuffled = np.random.default_rng(seed).permutation(A)
        np.testing.assert_array_equal(jaxcur.select_columns(shuffled, 8).indices, expected)


@pytest.mark.parametrize("count", [5, 9])
def test_deim_takes_an_orthonormal_basis_in_the_order_given(count):
    basis = np.linalg.qr(gaussian(80, 9, dtype=np.complex64))[0]
    expected = []
    for j in range(count):
        fitted = basis[:, :j] @ np.linalg.solve(basis[expected, :j], basis[expected, j])
        expected.append(abs(basis[:, j] - fitted).argmax())
    assert jaxcur.select_rows(basis, count, method="deim").indices.tolist() == expected
    assert jaxcur.cur(basis, count, method=DEIM(exact=True)).rows.tolist() == expected
