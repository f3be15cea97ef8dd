"""`cur` with indices to keep or avoid, and with padding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO
from jax.test_util import check_grads
from reference import (
    SELECTORS,
    as_entries,
    as_function,
    assert_distinct,
    column_error,
    decaying,
    error,
    gaussian,
    hilbert,
    key_for,
    low_rank,
    optimal_cur,
    relative_error,
    temporary_bytes,
)

import jaxcur
from jaxcur import Status, cur
from jaxcur.operators import Blocks

M, N, K = 40, 30, 6
A = decaying(M, N)
KINDS = {
    "dense": np.asarray,
    "scipy": scipy.sparse.csr_array,
    "bcoo": lambda A: BCOO.fromdense(A),
    "function": lambda A: as_function(jnp.nan_to_num(A)),
    "entries": lambda A: as_entries(jnp.asarray(A)),
    "disk": lambda A: Blocks(A, 16),
    "factors": lambda A: jaxcur.Factors(np.nan_to_num(A), *2 * [np.eye(A.shape[1], dtype="f4")]),
}


def mask(size, indices):
    return np.isin(np.arange(size), indices)


def chosen(d):
    return np.asarray(d.rows)[np.asarray(d.row_mask)], np.asarray(d.cols)[np.asarray(d.col_mask)]


@jax.jit
def steered(A, keep_rows, avoid_cols):
    return cur(A, K, keep_rows=keep_rows, keep_cols=[7, 3], avoid_cols=avoid_cols)


def test_kept_indices_come_first_and_the_rest_complete_them():
    copies = np.tile(gaussian(M, K) * np.float32([100, 1, 1, 100, 1, 1]), 5)
    for B, most in (A, 1.1 * error(A, cur(A, K))), (copies, 1e-6), (1e30 * copies, 1e-6):
        d = steered(B, mask(M, [5, 9]), mask(N, range(10, 20)))
        assert (d.rows[:2].tolist(), d.cols[:2].tolist()) == ([5, 9], [7, 3])
        assert_distinct(d.rows, M)
        assert_distinct(d.cols, N)
        assert not mask(N, range(10, 20))[d.cols].any()
        assert error(B, d) < most
        assert error(optimal_cur(B, d.rows, d.cols), d) < 1e-5


def test_impossible_masks_give_a_status():
    none = mask(N, [])
    for keep_rows, avoid_cols, status, message in [
        (mask(M, range(K + 1)), none, Status.TOO_MANY_KEPT, "keep_rows"),
        (mask(M, []), ~mask(N, [3, 7]), Status.TOO_FEW_ALLOWED, "avoid_cols"),
        (mask(M, []), mask(N, [3]), Status.BAD_GUIDANCE, "none of them in both"),
    ]:
        d = steered(A, keep_rows, avoid_cols)
        assert d.status == status
        assert np.isnan(d.to_dense()).all()
        with pytest.raises(ValueError, match=message):
            d.check()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_rows": range(K + 1)}, "keep_rows holds 7 indices, but only 6"),
        ({"avoid_cols": np.arange(N)}, "avoid_cols holds 30 of the 30"),
        ({"keep_cols": ["age"]}, "keep_cols holds labels, but A has none"),
        ({"keep_cols": [0.5]}, "keep_cols must hold integer indices"),
        ({"avoid_rows": np.ones(N, bool)}, r"avoid_rows must be a mask of shape \(40,\)"),
        ({"valid_rows": np.ones(M)}, "valid_rows must be a boolean mask"),
    ],
)
def test_impossible_requests_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cur(A, K, **options)


@pytest.mark.parametrize(
    ("method", "core"),
    [(name, None) for name in SELECTORS] + [("auto", "skeleton"), ("fast", "skeleton")],
)
@pytest.mark.exhaustive
def test_every_method_obeys(method, core):
    options = {"keep_rows": [5], "keep_cols": mask(N, [3, 7]), "avoid_rows": mask(M, range(20, 30))}
    for B in decaying(M, N, dtype=np.complex64), np.zeros((M, N), np.complex64):
        d = cur(B, K, key_for(method), method=method, core=core, avoid_cols=[0, 1], **options)
        rows, cols = chosen(d)
        assert (rows[0], *cols[:2]) == (5, 3, 7)
        assert_distinct(rows, M)
        assert_distinct(cols, N)
        assert not options["avoid_rows"][rows].any()
        assert cols.min() > 1
        assert np.linalg.norm(B - d.to_dense()) <= np.linalg.norm(B)


@pytest.mark.parametrize("method", ["auto", "best", "fast"])
@pytest.mark.exhaustive
def test_steering_costs_little_accuracy(method):
    for B in decaying(200, 200), hilbert(200), low_rank(200, 200, 12):
        d = cur(B, 20, method=method, keep_rows=[100, 101], avoid_cols=np.arange(5, 200, 7))
        assert error(B, d) < 1.15 * error(B, cur(B, 20, method=method)) + 2e-6


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.exhaustive
def test_every_kind_of_input_is_steered_and_padded(kind):
    B = np.pad(low_rank(M - 5, N - 4, 4), ((5, 0), (0, 4)), constant_values=np.nan)
    rows, cols = np.arange(M) >= 5, np.arange(N) < N - 4
    d = cur(KINDS[kind](B), K, valid_rows=rows, valid_cols=cols, keep_cols=[2], avoid_rows=[5, 6])
    assert (d.cols[0], d.rows.min() > 6, d.cols.max() < N - 4) == (2, True, True)
    assert error(np.nan_to_num(B), d) < 1e-5
    assert relative_error(np.nan_to_num(B), d.C @ d.U @ d.R if kind != "bcoo" else d) < 1e-3


def ragged(shapes, filler):
    members = [decaying(*shape) for shape in shapes]
    padded = [
        np.pad(B, ((0, M - len(B)), (0, N - B.shape[1])), constant_values=filler) for B in members
    ]
    heights, widths = np.array(shapes).T[..., None]
    return members, np.stack(padded), np.arange(M) < heights, np.arange(N) < widths


@pytest.mark.parametrize("method", ["auto", "fast", "best", "uniform"])
@pytest.mark.exhaustive(but="fast")
def test_padding_is_absent(method):
    @jax.jit
    @jax.vmap
    def run(A, rows, cols):
        return cur(A, K, key_for(method), method=method, valid_rows=rows, valid_cols=cols)

    shapes = [(M, N), (25, 12), (9, 20), (3, 4)]
    members, *arguments = ragged(shapes, np.nan)
    d = run(*arguments).check()
    np.testing.assert_array_equal(d.to_dense(), run(*ragged(shapes, 1e38)[1:]).to_dense())
    for i, B in enumerate(members):
        own = jax.tree.map(lambda x, i=i: x[i], d)
        (m, n), (rows, cols) = B.shape, chosen(own)
        assert (len(set(rows)), len(set(cols))) == (min(m, K), min(n, K))
        expected = optimal_cur(B, rows, cols)
        assert error(np.pad(expected, ((0, M - m), (0, N - n))), own) < 1e-5
        assert own.info.rel_error == pytest.approx(relative_error(B, expected), abs=1e-4)
    empty = run(arguments[0], arguments[1] & (np.arange(4) > 0)[:, None], arguments[2])
    assert empty.status.tolist() == [Status.TOO_FEW_ALLOWED, 0, 0, 0]


@pytest.mark.exhaustive
def test_a_padded_matrix_has_the_error_that_it_has_alone():
    members = np.stack([decaying(25, 20, seed) for seed in range(32)])
    padded = np.pad(np.float64(members), ((0, 0), (0, M - 25), (0, N - 20)), constant_values=1e300)
    d = cur(padded, K, valid_rows=np.arange(M) < 25, valid_cols=np.arange(N) < 20)
    assert np.mean(d.info.rel_error / cur(members, K).info.rel_error) == pytest.approx(1, abs=0.02)


@pytest.mark.exhaustive
def test_a_large_padded_array_is_read_in_strips():
    B = low_rank(1501, 1000, 8) + 0.01 * gaussian(1501, 1000)
    rows = np.arange(1501) % 7 > 0
    for center in False, True:
        d = cur(np.where(rows[:, None], B, np.nan), 8, valid_rows=rows, center=center)
        expected = (B - center * B[rows].mean(0)) * rows[:, None]
        assert d.info.rel_error == pytest.approx(error(expected, d), rel=0.01)
        assert d.info.rel_error < 1.1 * cur(expected[rows], 8).info.rel_error
    shapes = jax.ShapeDtypeStruct((9001, 7001), np.float32), jax.ShapeDtypeStruct((9001,), bool)
    used = temporary_bytes(lambda A, rows: cur(A, 20, valid_rows=rows, center=True), *shapes)
    assert used < 0.15 * 4 * 9001 * 7001


@pytest.mark.exhaustive
def test_gradients_ignore_padding(x64):
    _, padded, rows, cols = ragged([(25, 12)], np.nan)

    @jax.jit
    def run(A):
        return cur(A, 3, valid_rows=rows[0], valid_cols=cols[0], keep_cols=mask(N, [1])).to_dense()

    gradient = jax.grad(lambda A: run(A).sum())(np.float64(padded[0]))
    assert np.isfinite(gradient).all()
    assert not gradient[np.isnan(padded[0])].any()
    check_grads(run, (np.float64(padded[0]),), 1, eps=1e-7)


@pytest.mark.exhaustive
def test_select_columns_takes_the_same_masks():
    lists = jaxcur.select_columns(A, K, keep=[3, 7], avoid=np.arange(10, 20)).indices
    masks = jax.jit(lambda keep, avoid: jaxcur.select_columns(A, K, keep=keep, avoid=avoid))
    found = masks(mask(N, [3, 7]), mask(N, range(10, 20))).indices
    assert found[:2].tolist() == [3, 7]
    assert not mask(N, range(10, 20))[found].any()
    assert column_error(A, found) < 1.05 * column_error(A, lists)
    members, padded, rows, cols = ragged([(25, 12), (3, 4), (3, 20)], np.nan)
    for options in {}, {"keep": mask(N, [1]), "costs": np.where(cols, 1, np.nan)}:
        found = jaxcur.select_columns(padded, K, valid_rows=rows, valid_cols=cols, **options)
        for B, indices, used in zip(members, found.indices, found.mask, strict=True):
            assert_distinct(indices[used], B.shape[1])
            assert used.sum() == min(K, B.shape[1])
            alone = jaxcur.select_columns(B, int(used.sum())).indices
            assert column_error(B, indices) < 1.15 * column_error(B, alone) + 1e-6
