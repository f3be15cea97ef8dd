"""One judge for each driver. It runs a case, and yields what NumPy's float64 finds wrong."""

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.sparse
from reference import PIVOTING, PRESETS, as_entries, double, optimal_cur

import jaxcur
from jaxcur import ErrorKind, Status
from jaxcur.operators import Blocks

MOST_OVER_PIVOTED_QR = {"fast": 1.3, "auto": 1.05, "best": 1.0}


class Program(NamedTuple):
    """What is static in a case. `variant` picks among a driver's own options."""

    method: str
    core: str | None
    dtype: str
    shape: tuple[int, int]
    rank: int
    kind: Callable
    variant: int
    ratios: list  # of its errors to those of pivoted QR, which `cur` collects

    @property
    def rounding(self):
        return 200 * np.finfo("f8" if self.dtype == "float64" else "f4").eps


def scaled(A, *others):
    unit = abs(double(A)).max() or 1
    return [double(X) / unit for X in (A, *others)]


def error_of(A, approximation):
    A, approximation = scaled(A, approximation)
    return np.linalg.norm(A - approximation) / (np.linalg.norm(A) or 1)


def tail(A, rank):
    s = np.linalg.svd(scaled(A)[0], compute_uv=False)
    return np.linalg.norm(s[rank:]) / (np.linalg.norm(s) or 1)


def decomposition(p, A, d, *, distinct, sound):
    """What every result owes. A `sound` one is never worse than zero."""
    error, reported = error_of(A, d.to_dense()), float(d.info.rel_error)
    if not np.isfinite(error + reported):
        yield "not finite"
        return
    chosen = [x.tolist() for x in (d.rows, d.cols) if x is not None]
    if distinct and any(len(set(x)) < len(x) for x in chosen):
        yield "an index repeats"
    if sound and error > 1 + p.rounding:
        yield f"worse than zero: {error:.5g}"
    trusted = {
        ErrorKind.EXACT: abs(reported - error) <= 0.1 * error + p.rounding,
        ErrorKind.ESTIMATE: error / 2 - p.rounding <= reported <= 2 * error + p.rounding,
        ErrorKind.UNVERIFIED: True,
    }
    if not trusted[kind := int(d.info.error_kind)]:
        yield f"{ErrorKind(kind).name} error {reported:.3g} for {error:.3g}"


def near_best(p, A, error):
    """A choice by volume has at most k + 1 times the SVD's error, so a preset must come close."""
    if error > 4 * (p.rank + 1) * tail(A, p.rank) + p.rounding:
        yield f"error {error:.3g}, where the SVD has {tail(A, p.rank):.3g}"


def compare_with_pivoted_qr(p, A, error):
    """Only where the choice matters: the error is above rounding, and well below that of zero."""
    X = scaled(A)[0]
    cols = scipy.linalg.qr(X, pivoting=True, mode="r")[1][: p.rank]
    rows = scipy.linalg.qr(X[:, cols].T, pivoting=True, mode="r")[1][: p.rank]
    if 4 * p.rounding < tail(A, p.rank) < 0.7:
        p.ratios.append(error / error_of(X, optimal_cur(X, rows, cols)))


def on_average(p):
    """One case can be unlucky, but over a program a preset must keep level with pivoted QR."""
    if len(p.ratios) >= 5:
        mean = np.exp(np.log(p.ratios).mean())
        if mean > MOST_OVER_PIVOTED_QR[p.method] + 0.3 / len(p.ratios):
            yield f"{mean:.3f} times the error of pivoted QR, over {len(p.ratios)} cases"


def cur(p, A, key):
    d = jaxcur.cur(p.kind(A), p.rank, key, method=p.method, core=p.core)
    yield from decomposition(p, A, d, distinct=p.method in PIVOTING, sound=p.method in PRESETS)
    error, loss = error_of(A, d.to_dense()), float(jaxcur.reconstruction_loss(p.kind(A), d))
    if not np.isfinite(d.U).all():
        yield "U is not finite"
    if abs(loss - error**2) > 0.1 * error**2 and max(loss**0.5, error) > p.rounding:
        yield f"loss {loss:.3g} for {error**2:.3g}"
    if p.method in PRESETS and p.core is None:
        yield from near_best(p, A, error)
        compare_with_pivoted_qr(p, A, error)


def interpolative(p, A, key):
    axis = [0, 1, None][p.variant % 3]
    d = jaxcur.interpolative(p.kind(A), p.rank, key, axis=axis, method=p.method)
    yield from decomposition(p, A, d, distinct=p.method in PIVOTING, sound=True)
    if p.method in PRESETS:
        yield from near_best(p, A, error_of(A, d.to_dense()))


@functools.partial(jax.jit, static_argnums=(3, 4))
def _padded(A, rtol, key, rank, method):
    return jaxcur.cur_to_tolerance(A, rtol, key, max_rank=rank, method=method)


def to_tolerance(p, A, key):
    rtol = [0.5, 1e-2, 1e-4][int(jax.random.key_data(key)[1]) % 3]
    d = _padded(A, rtol, key, p.rank, p.method)
    error = error_of(A, d.to_dense())
    yield from decomposition(p, A, d, distinct=False, sound=True)
    if d.info.status == Status.OK and error > rtol:
        yield f"error {error:.3g} for rtol {rtol}"
    if d.info.status != Status.OK and p.method in PRESETS:
        yield from near_best(p, A, error)


def selection(p, A, key):
    """With the first column kept and the last avoided; then with costs."""
    n = p.shape[1]
    if n > p.rank:
        options = {"method": p.method, "keep": [0], "avoid": [n - 1]}
        found = jaxcur.select_columns(jnp.asarray(A), p.rank, key, **options)
        indices = np.asarray(found.indices)[np.asarray(found.mask)].tolist()
        if indices[0] != 0 or n - 1 in indices or len(set(indices)) < len(indices):
            yield f"indices {indices}"
        if not np.isfinite(found.weights).all():
            yield "not finite"
    cols = jaxcur.select_columns(jnp.asarray(A), p.rank, key, costs=np.ones(n)).indices
    X = scaled(A)[0]
    Q = np.linalg.qr(X[:, cols])[0]
    yield from near_best(p, A, error_of(X, Q @ (Q.conj().T @ X)))


def nystrom(p, A, key):
    X = scaled(A[:400])[0]
    K = np.asarray(X @ X.conj().T * abs(double(A)).max(), A.dtype)
    d = jaxcur.nystrom(K, p.rank, key)
    yield from decomposition(p, K, d, distinct=True, sound=True)


def spectrum(p, A, key):
    U, s, Vh = map(double, jaxcur.sketch.randomized_svd(p.kind(A), p.rank, key))
    if not error_of(A, (U * s) @ Vh) <= 1.2 * tail(A, p.rank) + p.rounding:
        yield f"SVD error {error_of(A, (U * s) @ Vh):.3g} for {tail(A, p.rank):.3g}"
    if not max(abs(X @ X.conj().T - np.eye(p.rank)).max() for X in (U.T, Vh)) < p.rounding:
        yield "singular vectors are not orthonormal"
    scores = double(jaxcur.leverage_scores(p.kind(A), p.rank, key, axis=p.variant % 2))
    if not (scores.min() >= 0 and scores.max() < 1.001 and scores.sum() < p.rank + 0.01):
        yield f"leverage scores up to {scores.max():.4g}, with a sum of {scores.sum():.4g}"


def stream(p, A, key):
    state = jaxcur.Stream.init(p.shape, p.rank, key, dtype=A.dtype)
    for block in np.array_split(A, min(len(A), 3)):
        state = state.update(block)
    d = state.finalize()
    yield from decomposition(p, A, d, distinct=False, sound=True)
    yield from near_best(p, A, error_of(A, d.to_dense()))


def entries(p, A, key):
    d = jaxcur.cur(as_entries(jnp.asarray(A)), p.rank, key)
    yield from decomposition(p, A, d, distinct=True, sound=True)


_gradient = jax.jit(jax.grad(jaxcur.cur_loss), static_argnums=1, static_argnames=("method", "core"))


def gradient(p, A, key):
    """Finite, and where C and R are well conditioned, equal to a central difference."""
    G = double(_gradient(A, p.rank, key, method=p.method, core=p.core))
    if not np.isfinite(G).all():
        yield "not finite"
    if p.core is not None or p.method not in PRESETS or p.dtype == "bfloat16" or not A.any():
        return
    d, X, peak = jaxcur.cur(A, p.rank, key, method=p.method), scaled(A)[0], abs(double(A)).max()
    rows, cols = np.asarray(d.rows), np.asarray(d.cols)
    condition = max(np.linalg.cond(X[rows]), np.linalg.cond(X[:, cols]))
    if condition < 100 and G.any():
        size = np.linalg.norm(X)
        step = 1e-6 * size * G.conj() / np.linalg.norm(G)
        ahead, behind = (error_of(Y, optimal_cur(Y, rows, cols)) ** 2 for Y in (X + step, X - step))
        slope, claimed = (ahead - behind) / 2e-6, np.linalg.norm(G) * peak * size
        if abs(slope - claimed) > 0.01 * claimed + condition * p.rounding + 1e-8:
            yield f"slope {claimed:.4g} for {slope:.4g}"


class ReusedBuffer:
    """A source of rows that overwrites what it returned last, as some loaders do."""

    def __init__(self, array):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype
        self.buffer = np.empty_like(array)

    def __getitem__(self, rows):
        self.buffer[: rows.stop - rows.start] = self.array[rows]
        return self.buffer[: rows.stop - rows.start]


def containers(p, A, key):
    """Large integers, masks and reused buffers give the result of clean data, or are refused."""
    counts = np.rint(scaled(A)[0].real * 2.0**45).astype(np.int64)
    hidden = np.ma.masked_array(counts, np.arange(counts.size).reshape(p.shape) == counts.argmax())
    for wrap in np.asanyarray, scipy.sparse.csr_array, lambda X: Blocks(ReusedBuffer(X), 150):
        d = jaxcur.cur(wrap(counts), p.rank, key, method="fast")
        yield from decomposition(p._replace(dtype="float32"), counts, d, distinct=True, sound=True)
        R = d.R.toarray() if scipy.sparse.issparse(d.R) else d.R
        if error_of(counts[np.asarray(d.rows)], R) > 1e-6:
            yield "R is not A[rows]"
    for given in hidden, Blocks(hidden, 150):
        with contextlib.suppress(ValueError):
            jaxcur.interpolative(given, p.rank, key, method="fast")
            yield "a masked entry was read"


def row_order(p, A, key):
    """The columns chosen from a few rows are as good in any order of those rows."""
    X = A[:200]
    errors = []
    for ordered in X, X[::-1]:
        cols = jaxcur.select_columns(ordered, min(p.rank, len(X)), key).indices
        Y = scaled(X)[0]
        errors.append(error_of(Y, Y[:, cols] @ np.linalg.lstsq(Y[:, cols], Y)[0]))
    if abs(errors[0] - errors[1]) > 1e-3 * errors[0] + p.rounding:
        yield f"error {errors[0]:.4g}, but {errors[1]:.4g} with the rows reversed"


JUDGES = [cur, interpolative, to_tolerance, selection, nystrom, spectrum, stream, entries, gradient]
JUDGES += [containers, row_order]
