"""The random methods: their distributions, their weights and the textbook's example."""

import itertools

import jax
import numpy as np
import pytest
from reference import column_error, decaying, double, error, gaussian, relative_error, svd_error

import jaxcur
from jaxcur import Status
from jaxcur.cores import LinearTime
from jaxcur.select import Leverage, Norm, Uniform

DRAWS = 4000
KEYS = jax.random.split(jax.random.key(0), DRAWS)
A = gaussian(5, 6) * np.float32([3, 2, 1, 1, 1, 0.5])
V = np.linalg.svd(double(A))[2][:2]
NORMS = (double(A) ** 2).sum(0)


def draws(method, count, rank=2, matrix=A):
    return jax.vmap(
        lambda key: jaxcur.select_columns(matrix, count, key, rank=rank, method=method)
    )(KEYS)


def assert_frequencies(outcomes, probabilities):
    for outcome, p in probabilities.items():
        assert abs(np.mean([x == outcome for x in outcomes]) - p) < 4 * np.sqrt(p / DRAWS) + 1e-3


def ridge_scores(ridge):
    return np.diag(A.T @ np.linalg.solve(double(A @ A.T) + ridge * np.eye(5), A))


@pytest.mark.parametrize(
    ("method", "scores"),
    [
        (Uniform(), np.ones(6)),
        (Uniform(replace=True), np.ones(6)),
        (Norm(), NORMS),
        (Norm(replace=True), NORMS),
        (Leverage(), (V**2).sum(0)),
        (Leverage(replace=True, ridge=4.0), ridge_scores(4)),
    ],
)
def test_draws_follow_the_scores_and_weights_undo_the_bias(method, scores):
    chosen = draws(method, 3)
    assert_frequencies(chosen.indices[:, 0].tolist(), dict(enumerate(scores / scores.sum())))
    assert chosen.mask.all() != method.replace
    np.testing.assert_array_equal(chosen.mask, chosen.weights > 0)
    totals = np.bincount(chosen.indices.ravel(), double(chosen.weights).ravel() ** 2) / DRAWS
    assert abs(totals - 1) @ scores < 0.04 * scores.sum()


def test_independent_leverage_sampling():
    chosen = draws(Leverage(expected=3), 6)
    included = np.bincount(np.asarray(chosen.indices)[np.asarray(chosen.mask)]) / DRAWS
    np.testing.assert_allclose(included, np.minimum(1.5 * (V**2).sum(0), 1), atol=0.03)
    tight = draws(Leverage(expected=3), 2)
    np.testing.assert_array_equal(tight.status == Status.OVER_CAPACITY, chosen.mask.sum(1) > 2)


def test_columns_of_weight_zero_are_padding():
    B = np.zeros((5, 8), np.float32)
    B[:, 5:7] = gaussian(5, 2)
    chosen = jaxcur.select_columns(B, 4, KEYS[0], method="norm")
    assert sorted(chosen.indices[:2].tolist()) == [5, 6]
    assert chosen.mask.tolist() == [True, True, False, False]


def test_arp_is_volume_sampling():
    pairs = list(itertools.combinations(range(6), 2))
    outcomes = [tuple(sorted(x)) for x in draws("arp", 2).indices.tolist()]
    assert_frequencies(outcomes, {J: np.linalg.det(V[:, J]) ** 2 for J in pairs})


def pivoting_law(K):
    """The chance of each ordered triple, for pivots drawn singly by the residual diagonal."""
    law = {}
    for J in itertools.permutations(range(len(K)), 3):
        residual, law[J] = K, 1
        for j in J:
            law[J] *= residual[j, j] / np.trace(residual)
            residual = residual - np.outer(residual[j], residual[j]) / residual[j, j]
    return law


def test_blocked_pivots_have_the_law_of_single_ones():
    K = A.T @ A
    landmarks = jax.vmap(lambda key: jaxcur.nystrom(K, 3, key).cols)(KEYS)
    for indices in (draws("rpqr", 3).indices, landmarks):
        assert_frequencies(list(map(tuple, indices.tolist())), pivoting_law(double(K)))


def test_the_textbooks_example():
    """Leskovec, Rajaraman and Ullman, Mining of Massive Datasets, section 11.4."""
    M = np.zeros((7, 5), np.float32)
    M[:4, :3], M[4:, 3:] = np.c_[[1, 3, 4, 5]], np.c_[[4, 5, 2]]
    chosen = draws("linear_time", 2, matrix=M)
    i = chosen.indices.tolist().index([1, 3])
    scaled = M[:, [1, 3]] * np.asarray(chosen.weights[i])
    np.testing.assert_allclose(
        scaled.sum(1), [1.54, 4.63, 6.17, 7.72, 6.57, 8.22, 3.29], atol=0.005
    )
    d = jaxcur.from_indices(M, [5, 3], [1, 3], core=LinearTime())
    assert error(M, d) == pytest.approx(0.2684, abs=1e-4)
    assert error(M, jaxcur.from_indices(M, [5, 3], [1, 3], core="skeleton")) < 1e-6


def test_linear_time_cur_is_the_papers_with_repeats_merged():
    B = decaying(12, 10, dtype=np.complex64)
    d = jaxcur.cur(B, 2, KEYS[0], method="linear_time", n_rows=9, n_cols=8)
    assert not d.col_mask.all()
    p, q = ((abs(B) ** 2).sum(axis) / (abs(B) ** 2).sum() for axis in (1, 0))
    C = double(B)[:, d.cols] / np.sqrt(8 * q[d.cols])
    R, psi = (X[d.rows] / np.sqrt(9 * p[d.rows])[:, None] for X in (double(B), C))
    _, s, Yh = np.linalg.svd(C)
    expected = C @ (Yh[:2].conj().T / s[:2] ** 2) @ Yh[:2] @ psi.conj().T @ R
    for result in (d.to_dense(), d.trim().to_dense(), d.C @ d.U @ d.R):
        assert relative_error(expected, result) < 1e-5
    assert d.info.rel_error == pytest.approx(error(B, d), rel=1e-4)
    assert d.trim().col_mask.all()


def test_two_stage_beats_its_first_stage():
    B = decaying(20, 300) * np.exp(gaussian(300))
    errors = {
        method: np.mean([column_error(B, J) for J in draws(method, 4, 4, B).indices[:30]])
        for method in ("two_stage", "leverage")
    }
    assert errors["two_stage"] < min(1.3 * svd_error(B, 4), errors["leverage"])


@pytest.mark.parametrize("method", ["uniform", "arp", "rpqr", "two_stage", "optimal_cur"])
def test_a_random_draw_needs_a_key(method):
    with pytest.raises(TypeError, match="key is required"):
        jaxcur.cur(A, 2, method=method)
