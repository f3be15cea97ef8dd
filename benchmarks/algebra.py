"""Time the algebra, the kernels and the options of `cur`, beside what a user would write in NumPy.

The NumPy code starts from the same factors or the same matrix. Where it must choose indices, it
pivots on a Gaussian sketch. Arguments, such as `algebra warm`, name the parts to run.
"""

import functools
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.sparse
from scipy.spatial.distance import cdist

import jaxcur

rng = np.random.default_rng(0)


def milliseconds(function):
    """The median of a fifth of a second's calls, after one that compiles."""
    jax.block_until_ready(function())
    times = []
    while sum(times) < 0.2:
        start = time.perf_counter()
        jax.block_until_ready(function())
        times.append(time.perf_counter() - start)
    return 1e3 * np.median(times)


def report(size, pairs):
    """All of jaxcur's calls go first, since OpenBLAS's threads keep spinning after NumPy's."""
    time.sleep(0.2)
    ours = [milliseconds(pair[0]) for pair in pairs.values()]
    for (name, pair), own in zip(pairs.items(), ours, strict=True):
        other = milliseconds(pair[1])
        print(f"| {name} | {size} | {own:.3g} | {other:.3g} | {other / own:.2g} |", flush=True)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def numpy_svd(left, core, right):
    (Ql, Tl), (Qr, Tr) = np.linalg.qr(left), np.linalg.qr(right.T)
    U, s, Vh = np.linalg.svd(Tl @ core @ Tr.T)
    return Ql @ U, s, Vh @ Qr.T


def algebra(n, k):
    left, core, right = parts = normal(n, k), normal(k, k), normal(k, n)
    d, b = jaxcur.Factors(*map(jnp.asarray, parts)), normal(n)
    (i, j), scalar = rng.integers(0, n, (2, n)), jnp.float32(0.1)
    result = jaxcur.CUR(
        d.left, d.right, *2 * [jnp.arange(k)], None, None, d, jaxcur.Info(*4 * [scalar])
    )

    def lstsq():
        U, s, Vh = numpy_svd(*parts)
        return Vh.T @ (U.T @ b / s)

    def truncated_sum():
        both = scipy.linalg.block_diag(core, 2 * core)
        U, s, Vh = numpy_svd(
            np.hstack([left, left[::-1]]), both, np.vstack([right, right[:, ::-1]])
        )
        return U[:, :k], s[:k], Vh[:k]

    def small_core():
        return np.linalg.qr(left, "r") @ core @ np.linalg.qr(right.T, "r").T

    e = jaxcur.Factors(d.left[::-1], d.core, d.right[:, ::-1])
    report(
        f"{n}², k = {k}",
        {
            "`svd`": (d.svd, lambda: numpy_svd(*parts)),
            "`(d + 2 * e).truncate`": (lambda: (d + 2 * e).truncate(k), truncated_sum),
            "`lstsq`": (lambda: d.lstsq(b), lstsq),
            "`norm`": (d.norm, lambda: np.linalg.norm(small_core())),
            "`entries`": (lambda: d.entries(i, j), lambda: np.sum(left[i] @ core * right.T[j], 1)),
            "`d @ e`": (lambda: d @ e, lambda: core @ (right @ left) @ core),
            "`error_curve`": (result.error_curve, lambda: (small_core() ** 2).cumsum(0).cumsum(1)),
        },
    )


def gaussian_entry(x, i, j):
    return jnp.exp(-jnp.sum((x[i] - x[j]) ** 2))


def kernels(n, k):
    x, b, landmarks = normal(n, 3), normal(n), np.arange(k)
    K = jaxcur.operators.Entries(gaussian_entry, (n, n), np.float32, jnp.asarray(x))

    def factor():
        C = np.exp(2 * x @ x[:k].T - np.sum(x**2, 1)[:, None] - np.sum(x[:k] ** 2, 1))
        L = np.linalg.cholesky(C[:k] + 1e-4 * np.eye(k, dtype="f4"))
        return scipy.linalg.solve_triangular(L, C.T, lower=True).T

    def inner():
        return F.T @ F + np.eye(k, dtype="f4")

    def likelihood():
        F = factor()
        G = F.T @ F + np.eye(k, dtype="f4")
        return b @ (b - F @ np.linalg.solve(G, F.T @ b)) + np.linalg.slogdet(G)[1]

    @jax.jit
    def own_likelihood(K):
        d = jaxcur.nystrom(K, landmarks=landmarks)
        return b @ d.solve(b, 1.0) + d.logdet(1.0)

    d, F = jaxcur.nystrom(K, landmarks=landmarks), factor()
    report(
        f"{n}², k = {k}",
        {
            "`nystrom(landmarks=)`": (lambda: jaxcur.nystrom(K, landmarks=landmarks), factor),
            "`solve`": (lambda: d.solve(b, 1.0), lambda: b - F @ np.linalg.solve(inner(), F.T @ b)),
            "`logdet`": (lambda: d.logdet(1.0), lambda: np.linalg.slogdet(inner())),
            "all three, jitted": (lambda: own_likelihood(K), likelihood),
        },
    )


def numpy_cur(A, k, keep=0):
    """Pivoted QR of a sketch, in which the first `keep` columns win, and the optimal core."""
    sketch = normal(k + 10, A.shape[0]) @ A
    sketch[:, :keep] *= 1e4
    C = A[:, scipy.linalg.qr(sketch, mode="r", pivoting=True)[1][:k]]
    R = A[scipy.linalg.qr(C.T, mode="r", pivoting=True)[1][:k]]
    return np.linalg.qr(C)[0].T @ A @ np.linalg.qr(R.T)[0]


def numpy_completion(A, observed, k):
    """Twenty sweeps of plain subspace iteration on the refilled matrix."""
    filled, V = np.where(observed, A, 0), normal(k, A.shape[1])
    for _ in range(20):
        Q = np.linalg.qr(filled @ V.T)[0]
        V = Q.T @ filled
        filled = np.where(observed, A, Q @ V)
    return numpy_cur(filled, k)


def decaying(left, right):
    return left / np.arange(1, len(right) + 1, dtype="f4") @ right


def options(n, k):
    A, valid = decaying(normal(n, 200), normal(200, n)), np.arange(n) < 0.9 * n
    observed, S = rng.random((n, n)) < 0.7, scipy.sparse.csr_array(A * (rng.random((n, n)) < 0.02))
    X, seen = jnp.asarray(A), jnp.asarray(observed)

    def cur(**options):
        return lambda: jaxcur.cur(X, k, **options)

    def dense_and_centred():
        dense = S.toarray()
        return numpy_cur(dense - dense.mean(0), k)

    report(
        f"{n}², k = {k}",
        {
            "`keep_cols`": (cur(keep_cols=[0, 1]), lambda: numpy_cur(A, k, 2)),
            "`valid_rows`": (cur(valid_rows=valid), lambda: numpy_cur(A[valid], k)),
            "`center`, sparse": (lambda: jaxcur.cur(S, k, center=True), dense_and_centred),
            "`observed`": (cur(observed=seen), lambda: numpy_completion(A, observed, k)),
        },
    )


def warm(n, k):
    """Forty steps, in each of which A moves by about 1%. Here the baseline is a fresh `cur`."""
    walk = normal(2, n, 200) + np.cumsum(normal(41, 2, n, 200), 0) / 100
    walking = [jnp.asarray(decaying(left, right.T)) for left, right in walk]
    x, y, velocity = normal(3, n, 3)
    moving = [jnp.exp(-np.float32(cdist(x, y + t / 100 * velocity))) for t in range(41)]

    def along(matrices):
        start = jaxcur.cur(matrices[0], k)
        return (
            lambda: functools.reduce(lambda d, A: jaxcur.cur(A, k, start=d), matrices[1:], start),
            lambda: [jaxcur.cur(A, k) for A in matrices[1:]],
        )

    def from_that_of(other):
        A, start = walking[0], jaxcur.cur(other, k)
        return lambda: jaxcur.cur(A, k, start=start), lambda: jaxcur.cur(A, k)

    report(
        f"{n}², k = {k}",
        {
            "`start`, 40 steps of a random walk": along(walking),
            "`start`, 40 steps of a moving kernel": along(moving),
            "`start`, reviewed and kept": from_that_of(2 * walking[0]),
            "`start`, after an abrupt change": from_that_of(moving[0]),
        },
    )


PARTS = {
    algebra: [(300, 10), (40_000, 64)],
    kernels: [(500, 20), (50_000, 100)],
    options: [(300, 10), (2000, 40)],
    warm: [(300, 10), (2000, 40)],
}

if __name__ == "__main__":
    print("| call | size | jaxcur, ms | baseline, ms | speed-up |\n|---|---|---|---|---|")
    for part, sizes in PARTS.items():
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            for size in sizes:
                part(*size)
