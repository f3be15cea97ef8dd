"""Centring, missing entries, labels from other libraries, and absolute tolerances."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import xarray
from jax.experimental.sparse import BCOO
from jax.test_util import check_grads
from reference import (
    as_entries,
    as_function,
    decaying,
    double,
    error,
    gaussian,
    low_rank,
    optimal_cur,
    relative_error,
    temporary_bytes,
)
from sklearn.datasets import load_digits

import jaxcur
from jaxcur import Status, cur, cur_to_tolerance
from jaxcur.operators import Blocks
from jaxcur.operators.tables import positions_of

A = decaying(12, 8)
NAMES, DAYS = list("abcdefgh"), pd.date_range("2020-01-01", periods=12)
TABLES = {
    "pandas": pd.DataFrame(A, DAYS, NAMES),
    "polars": pl.DataFrame(A, NAMES),
    "xarray": xarray.DataArray(A, {"day": DAYS, "name": NAMES}),
}
KINDS = {
    "dense": np.asarray,
    "scipy": scipy.sparse.csr_array,
    "bcoo": BCOO.fromdense,
    "function": as_function,
    "disk": lambda A: Blocks(A, 16),
    "factors": lambda A: jaxcur.Factors(A, *2 * [np.eye(A.shape[1], dtype=A.dtype)]),
}


def hidden(shape, share=0.3):
    return np.random.default_rng(0).random(shape) < share


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("center", [True, "rows"])
@pytest.mark.exhaustive(but="True-scipy")
def test_centring_is_subtracting_the_means(kind, center):
    B = (decaying(50, 30, dtype=np.complex64) + 0.05) * hidden((50, 30), 0.6)
    B[:, 0] += 30 * (center is True)  # its norm would cancel
    mean = double(B).mean(int(center == "rows"), keepdims=True)
    d = cur(KINDS[kind](B), 5, method="fast", center=center)
    assert relative_error(mean, d.mean) < 1e-6
    assert relative_error((B - mean)[:, d.cols], d.C) < 1e-3
    assert error(optimal_cur(B - mean, d.rows, d.cols), d) < 1e-3
    assert d.info.rel_error == pytest.approx(error(B - mean, d), rel=1e-3)
    np.testing.assert_array_equal(d.H.mean, d.mean.conj().T)


@pytest.mark.exhaustive
def test_centring_keeps_a_sparse_matrix_sparse_and_has_derivatives(x64):
    size, indices = 30_000, np.random.default_rng(0).integers(0, 30_000, (100_000, 2))
    S = BCOO((gaussian(len(indices)), indices), shape=(size, size))
    assert temporary_bytes(lambda S: cur(S, 10, center=True), S) < size * size / 10
    small = BCOO.fromdense(double(A) * hidden(A.shape, 0.7))

    @jax.jit
    def run(data):
        S = BCOO((data, small.indices), shape=A.shape)
        results = (cur(X, 3, method="fast", center=True) for X in (S, S.todense()))
        return [(d.to_dense(), d.mean, d.info.rel_error) for d in results]

    check_grads(run, (small.data,), 1, eps=1e-7)


@pytest.mark.parametrize(
    ("rank", "dtype"), [(10, np.float32), (15, np.float32), (10, np.complex64)]
)
@pytest.mark.exhaustive(but="10-float32")
def test_a_matrix_of_low_rank_is_recovered(rank, dtype):
    gaps = hidden((150, 100))
    for scale in 1, 1e-25, 1e25:
        B = low_rank(150, 100, 10, dtype=dtype) * np.float32(scale)
        d = cur(np.where(gaps, np.nan, B), rank, method="fast", observed=~gaps)
        assert relative_error(B[gaps], d.to_dense()[gaps]) < 1e-3
    masked = cur(np.ma.MaskedArray(np.where(gaps, 999, B), gaps), rank, method="fast")
    np.testing.assert_array_equal(masked.to_dense(), d.to_dense())
    with pytest.raises(ValueError, match="no entry of A is observed"):
        cur(B, rank, method="fast", observed=gaps & False)
    with pytest.raises(ValueError, match="not finite"):
        cur(np.where(gaps, np.nan, B), rank, method="fast", observed=gaps)


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.exhaustive
def test_real_data_beat_the_means_and_report_the_observed_error(center):
    B = np.float32(load_digits().data)
    gaps = hidden(B.shape)
    table = pd.DataFrame(B).mask(gaps)
    d = cur(table, 15, observed=table.notna()[::-1], center=center)
    mean = np.asarray(d.mean) if center else 0
    found, means = np.asarray(d.to_dense()), table.fillna(table.mean()).to_numpy()
    assert d.info.rel_error == pytest.approx(
        relative_error((B - mean)[~gaps], found[~gaps]), rel=1e-4
    )
    assert relative_error(B[gaps], (found + mean)[gaps]) < 0.8 * relative_error(
        B[gaps], means[gaps]
    )
    assert d.col_labels == tuple(d.cols.tolist())


@pytest.mark.exhaustive
def test_missing_entries_in_strips_and_in_a_ragged_batch():
    B, gaps = low_rank(1501, 1000, 5), hidden((1501, 1000))
    assert error(B, cur(np.where(gaps, np.inf, B), 5, method="fast", observed=~gaps)) < 1e-3
    batch, valid = (
        np.stack([B[:60, :50], 0 * B[:60, :50], B[-60:, :50]]),
        np.arange(60) < [[60], [60], [45]],
    )
    seen = ~gaps[:60, :50]
    d = cur(np.where(seen & valid[..., None], batch, np.nan), 5, observed=seen, valid_rows=valid)
    assert relative_error(batch * valid[..., None], d.to_dense()) < 1e-3


@pytest.mark.exhaustive
def test_derivatives_include_the_estimates_of_missing_entries(x64):
    B, gaps = low_rank(20, 15, 2, dtype=float) + 0.1 * gaussian(20, 15), hidden((20, 15))

    @jax.jit
    def run(B):
        d = cur(jnp.where(gaps, np.nan, B), 2, method="fast", observed=~gaps)
        return d.to_dense(), d.info.rel_error

    check_grads(run, (B,), 1, eps=1e-7)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cur(A, 2, center=1), "center, unless a bool, must be"),
        (lambda: cur(as_entries(A), 2, center=True), "center needs a pass over all of A"),
        (lambda: cur(A, 2, observed=A), "observed must be a boolean mask"),
        (lambda: cur(A, 2, observed=A.T > 0), r"observed must be a mask of shape \(12, 8\)"),
        (lambda: cur(scipy.sparse.csr_array(A), 2, observed=A > 0), "needs A as a dense array"),
        (lambda: cur(TABLES["polars"].with_columns(e=pl.lit("x")), 2), "column 'e' holds String"),
        (lambda: cur(pl.DataFrame({"a": [1, None]}), 1), "column 'a' has missing values"),
        (lambda: cur(TABLES["polars"], 2, keep_rows=["a"]), "A has none on that axis"),
        (lambda: cur_to_tolerance(A), "unless atol is given"),
        (lambda: cur_to_tolerance(A, atol=-1), "atol must be"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("library", TABLES)
def test_labels_go_in_and_come_out(library):
    table = TABLES[library]
    d = cur(table, 3, method="fast")
    assert d.col_labels == tuple(NAMES[j] for j in d.cols)
    assert d.row_labels == (None if library == "polars" else tuple(DAYS[np.asarray(d.rows)]))
    np.testing.assert_array_equal(d.C, A[:, d.cols])
    assert positions_of(table, -1, ["g", "b"], "keep").tolist() == [6, 1]
    with pytest.raises(ValueError, match="avoid_cols holds 'z', which is not one of A's labels"):
        cur(table, 3, avoid_cols=["a", "z"])


@pytest.mark.parametrize("library", TABLES)
@pytest.mark.exhaustive
def test_steering_by_label(library):
    table, day = TABLES[library], [4] if library == "polars" else ["2020-01-05"]
    d = cur(table, 3, keep_cols="g", avoid_cols={"a", "b"}, keep_rows=day, method="fast")
    assert (d.col_labels[0], d.rows[0], d.cols.min() > 1) == ("g", 4, True)
    assert jaxcur.select_columns(table, 2, keep=["h"], method="fast").labels[0] == "h"


def test_labels_of_every_kind_become_positions():
    def positions(index, given):
        return np.asarray(positions_of(pd.DataFrame(A[:3], index), 0, given, "keep")).tolist()

    assert positions([101, 102, 103], [103, 101]) == [2, 0]
    assert positions([101, 102, 103], [1]) == [1]
    assert positions([2, 0, 1], pd.Index([0])) == [1]
    assert positions([2, 0, 1], np.array([0])) == [0]
    with pytest.warns(UserWarning, match="read as positions"):
        assert positions([2, 0, 1], [0]) == [0]
    assert positions(["x", "y", "x"], "x") == [0, 2]
    assert positions([0.5, 1.5, 2.5], [1.5]) == [1]
    assert positions(pd.MultiIndex.from_tuples([("x", 1), ("y", 1), ("y", 2)]), [("y", 2)]) == [2]
    assert positions(list("xyz"), pd.Series([True, False, False], list("zyx"))) == [
        False,
        False,
        True,
    ]
    with pytest.raises(ValueError, match="other labels than A"):
        positions(list("xyz"), pd.Series([True, False, False]))


@pytest.mark.exhaustive
def test_an_absolute_tolerance():
    B = decaying(60, 50)
    batch = np.stack([B, 4 * B, 0 * B]) * np.float32(1e20)
    for given, options in (batch, {}), (batch, {"rtol": 0.5}), (batch[1], {}):
        d = cur_to_tolerance(given, atol=1e20, **options)
        norms = np.linalg.norm(double(given), axis=(-2, -1))
        allowed = np.maximum(1e20, options.get("rtol", 0) * norms)
        assert (np.linalg.norm(given - double(d.to_dense()), axis=(-2, -1)) <= allowed).all()
    assert d.error_curve()[-2] * norms > 0.99e20  # one index fewer would not do
    traced = jax.jit(lambda atol: cur_to_tolerance(B, atol=atol, max_rank=16).status)
    assert (traced(0.6), traced(1e-3)) == (Status.OK, Status.UNREACHED)
    with pytest.raises(ValueError, match=r"atol=0\.001 cannot be met, because of max_rank=16"):
        cur_to_tolerance(B, atol=1e-3, max_rank=16)
