"""`cur` from an earlier result."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.test_util import check_grads
from reference import (
    as_entries,
    as_function,
    assert_distinct,
    decaying,
    error,
    gaussian,
    key_for,
    low_rank,
    optimal_cur,
    temporary_bytes,
)
from scipy.spatial.distance import cdist

import jaxcur
from jaxcur import Status, cur
from jaxcur.operators import Blocks

M, N, K = 80, 60, 8
A = decaying(M, N)
jitted_cur = jax.jit(cur, static_argnums=1)


def moving_kernels(steps=60):
    x, y, velocity = gaussian(M, 2), gaussian(N, 2), gaussian(N, 2, seed=1)
    return np.float32([np.exp(-cdist(x, y + t * velocity)) for t in np.linspace(0, 0.5, steps)])


def changes(d):
    pairs = (pair for x in (d.rows, d.cols) for pair in itertools.pairwise(np.asarray(x)))
    return sum(len(np.setdiff1d(after, before)) for before, after in pairs)


@jax.jit
def scanned(first, matrices):
    """Warm results along a sequence."""

    def step(d, A):
        return 2 * (cur(A, K, start=d),)

    return jax.lax.scan(step, first, matrices)[1]


def both_ways(matrices):
    fresh = [jitted_cur(A, K) for A in matrices]
    return scanned(fresh[0], matrices), jax.tree.map(lambda *x: np.stack(x), *fresh)


def test_indices_last_along_a_sequence_and_an_abrupt_change_is_noticed():
    matrices = moving_kernels()
    warm, fresh = both_ways(matrices)
    ratios = warm.info.rel_error / fresh.info.rel_error
    assert ratios.mean() < 1.02
    assert changes(warm) <= changes(fresh) / 5
    last = jax.tree.map(lambda x: x[-1], warm)
    assert error(optimal_cur(matrices[-1], last.rows, last.cols), last) < 1e-5

    # The jump leaves the old rows and columns as they were.
    rows, cols = (np.setdiff1d(np.arange(20), x[29]) for x in (warm.rows, warm.cols))
    matrices[30:, rows[:, None], cols] += 3 * low_rank(len(rows), len(cols), 3)
    matrices[45:] = 1e20 * low_rank(M, N, K)
    matrices[50, 0, 0] = np.nan
    warm, fresh = both_ways(matrices)
    assert warm.info.rel_error[30] < 1.05 * fresh.info.rel_error[30]
    assert np.nonzero(warm.status)[0].tolist() == [50]
    assert warm.info.rel_error[np.array([45, 51])].max() < 1e-5


@pytest.mark.exhaustive
def test_good_indices_stay_and_poor_ones_go():
    d = cur(A, K)
    for start in d, (d.rows, d.cols):
        again = cur(A, K, start=start)
        assert (again.rows.tolist(), again.cols.tolist()) == (d.rows.tolist(), d.cols.tolist())
    smooth = np.float32(np.exp(-abs(np.arange(M)[:, None] - np.arange(N)) / 50))
    neighbours = jaxcur.from_indices(smooth, np.arange(K), np.arange(K))
    for start in neighbours, (np.zeros(K, int), np.zeros(K, int)):
        found = cur(smooth, K, start=start)
        assert_distinct(found.cols, N)
        assert error(smooth, found) < 1.05 * error(smooth, cur(smooth, K))
    with pytest.raises(ValueError, match="start holds an index out of range"):
        cur(A, K, start=(d.rows + M, d.cols))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (np.complex64, {"method": "best"}),
        (np.asarray, {"method": "fast", "core": "skeleton"}),
        (np.asarray, {"method": "norm", "key": key_for("norm")}),
        (np.asarray, {"method": "fast", "center": True}),
        (scipy.sparse.csr_array, {"method": "fast"}),
        (as_function, {"method": "fast"}),
        (as_entries, {"method": "fast"}),
        (lambda A: Blocks(A, 32), {"method": "fast"}),
    ],
)
@pytest.mark.exhaustive
def test_other_inputs_and_methods(kind, options):
    B = decaying(M, N, seed=5) * np.float32(0.9) ** np.arange(N, dtype="f4")[::-1]
    fresh = cur(kind(B), K, **options)
    warm = cur(kind(B), K, start=cur(kind(A), K, **options), **options)
    B = B - B.mean(0) * options.get("center", 0)
    assert error(B, warm) < 1.05 * error(B, fresh)
    assert cur(kind(A), K, start=warm, **options).status == Status.OK


@pytest.mark.exhaustive
def test_a_batch_with_limits():
    d = cur(A, K)
    keep, avoid = np.setdiff1d(np.arange(N), d.cols)[:1], d.rows[:2]
    batch = np.stack([A, decaying(M, N, seed=3)])
    found, fresh = (cur(batch, K, start=x, keep_cols=keep, avoid_rows=avoid) for x in (d, None))
    assert (found.cols[:, 0] == keep).all()
    assert not np.isin(found.rows, avoid).any()
    assert (found.info.rel_error < 1.05 * fresh.info.rel_error).all()


@pytest.mark.exhaustive
def test_derivatives_pass_through_a_scan(x64):
    @jax.jit
    def run(A):
        def step(d, _):
            return cur(jnp.tanh(d.to_dense()) + A / 10, 3, method="fast", start=d), None

        return jax.lax.scan(step, cur(A, 3, method="fast"), length=3)[0].to_dense()

    check_grads(run, (decaying(12, 9, dtype=float),), 1, eps=1e-7)


@pytest.mark.exhaustive
def test_no_copy_of_the_matrix():
    A = jax.ShapeDtypeStruct((9001, 7001), np.float32)
    d = jax.eval_shape(lambda A: cur(A, 20), A)
    assert temporary_bytes(lambda A, d: cur(A, 20, start=d), A, d) < 0.1 * 4 * A.size


def test_a_start_that_does_not_fit_is_named():
    d = jax.tree.map(
        lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(lambda: cur(A, K, method="fast"))
    )
    for B, rank, start, message in [
        (A.T, K, d, r"start is for a matrix of shape \(80, 60\)"),
        (A, K + 1, d, "start has 8 rows and 8 columns, but this call chooses 9 and 9"),
        (A, K, d.factors, "start must be a CUR"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            cur(B, rank, start=start)
