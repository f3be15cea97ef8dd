"""Check jaxcur on this machine's default device, then time it beside SVDs. Prints Markdown.

    python benchmarks/device.py

It needs only jax, numpy and scipy, and skips what it cannot start within its five minutes.
"""

import importlib.util
import math
import os
import sys
import time
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch needs room too
sys.path.insert(0, str(Path(__file__).parents[1]))

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

import jaxcur

LAST_START = time.monotonic() + 255
ON_CPU = jax.default_backend() == "cpu"
RNG = np.random.default_rng(0)


def check(method):
    """Against NumPy in double precision. All cases share one shape, to compile once."""
    n, rank = 200, 30
    low = RNG.normal(size=(n, 4)) @ RNG.normal(size=(4, n))
    isolated = scipy.linalg.block_diag(np.ones((n - 1, n - 1)), 50)
    exact = [low, low * 1e-30, low * 1e30, isolated, scipy.linalg.hilbert(n)]
    slow = (RNG.normal(size=(n, n)) / np.arange(1, n + 1)) @ RNG.normal(size=(n, n))

    @jax.jit
    def run(A):
        d = jaxcur.cur(A, rank, method=method)
        return d.to_dense(), d.rows, d.cols, d.info.status

    for A in [*exact, slow]:
        approximation, rows, cols, status = jax.device_get(run(A.astype("f4")))
        error = np.linalg.norm(A - approximation)
        assert status == 0
        assert len(set(rows)) == len(set(cols)) == rank
        assert A is slow or error < 1e-5 * np.linalg.norm(A), error / np.linalg.norm(A)
    C, R = slow[:, cols], slow[rows]
    best = np.linalg.norm(slow - C @ np.linalg.pinv(C) @ slow @ np.linalg.pinv(R) @ R)
    assert abs(error / best - 1) < 1e-4
    assert error < 2.5 * np.linalg.norm(scipy.linalg.svdvals(slow)[rank:])
    assert not run(np.zeros((n, n), "f4"))[0].any()
    assert run(np.where(slow == slow.max(), np.inf, slow).astype("f4"))[3] != 0
    print(
        f'- "{method}" passes: exact and extreme inputs, the optimal core, zeros, Inf', flush=True
    )


def decaying(*shape):
    """Singular values near 1 / i."""
    *batch, m, n = shape
    inner = min(m, n, 1024)
    left = RNG.standard_normal((*batch, m, inner), "f4") / np.arange(1, inner + 1, dtype="f4")
    return jnp.matmul(left, RNG.standard_normal((*batch, inner, n), "f4"), precision="highest")


def by_cur(rank, **options):
    def run(A):
        factors = jaxcur.cur(A, rank, **options).factors
        return factors.left, factors.core, factors.right

    return run


def svd(A, rank):
    U, s, Vh = jnp.linalg.svd(A, full_matrices=False)
    return U[..., :rank], s[..., :rank, None] * jnp.eye(rank), Vh[..., :rank, :]


def randomized_svd(A, rank, power_steps):
    """Halko, Martinsson and Tropp's, as one would write it: at JAX's default precision."""
    Q = jnp.linalg.qr(A @ jax.random.normal(jax.random.key(0), (A.shape[-1], rank + 10)))[0]
    for _ in range(power_steps):
        Q = jnp.linalg.qr(A @ jnp.linalg.qr((Q.mT @ A).mT)[0])[0]
    V, R = jnp.linalg.qr((Q.mT @ A).mT)
    U, S, Vh = svd(R.mT, rank)
    return Q @ U, S, Vh @ V.mT


def with_torch(A, rank):
    import torch

    tensor = torch.from_numpy(np.array(A)).to("cpu" if ON_CPU else "cuda")

    def run():
        U, s, V = torch.svd_lowrank(tensor, q=rank + 10)
        s.sum().item()  # waits for the device
        return U[:, :rank], torch.diag(s[:rank]), V[:, :rank].T

    return run


@jax.jit
def relative_error(A, left, core, right):
    with jax.default_matmul_precision("highest"):
        return jnp.linalg.norm((A - left @ (core @ right)).ravel()) / jnp.linalg.norm(A.ravel())


def report(name, run, A):
    """One row: the median of warm calls, and the first call, which compiles."""
    if time.monotonic() > LAST_START:
        return print(f"| {name} | skipped: out of time | | |")
    times = []
    while len(times) < 2 or (sum(times[1:]) < 0.5 and len(times) < 200):
        start = time.perf_counter()
        result = jax.block_until_ready(run())
        times.append(time.perf_counter() - start)
    error = ""
    if isinstance(result, tuple):
        parts = [x if isinstance(x, jax.Array) else x.cpu().numpy() for x in result]
        error = f"{relative_error(A, *parts):.4f}"
    milliseconds = np.median(times[1:]) * 1e3
    digits = max(2 - math.floor(math.log10(milliseconds)), 0)
    print(f"| {name} | {milliseconds:.{digits}f} | {times[0]:.1f} | {error} |", flush=True)


def compare(title, A, rank, names):
    S = jnp.asarray(RNG.standard_normal((A.shape[-1], rank), "f4"))
    functions = {
        "floor, at full precision": lambda A, S: jnp.matmul(A, S, precision="highest"),
        "floor, at default precision": lambda A, S: A @ S,
        "fast": lambda A, _: by_cur(rank, method="fast")(A),
        "auto": lambda A, _: by_cur(rank)(A),
        "randomised SVD, no power step": lambda A, _: randomized_svd(A, rank, 0),
        "randomised SVD, 2 power steps": lambda A, _: randomized_svd(A, rank, 2),
        "SVD": lambda A, _: svd(A, rank),
    }
    print(f"\n| {title}, k = {rank} | ms | first call, s | error |\n|---|---|---|---|")
    for name, function in functions.items():
        if name.startswith(names):
            report(name, lambda compiled=jax.jit(function): compiled(A, S), A)  # noqa: B008
    if "torch" in names and jax.default_backend() != "tpu" and importlib.util.find_spec("torch"):
        report("`torch.svd_lowrank`, 2 power steps", with_torch(A, rank), A)


if __name__ == "__main__":
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}\n")
    check("fast")
    check("auto")
    size, rank, batch, small = (4096, 64, 256, 1024) if ON_CPU else (16384, 256, 4096, 4096)
    cur = "floor", "fast", "auto"
    compare(f"{size} x {size}", decaying(size, size), rank, (*cur, "randomised", "torch"))
    compare(f"{batch} of 128 x 128", decaying(batch, 128, 128), 16, (*cur, "SVD"))
    compare(f"{small} x {small}", decaying(small, small), 64, ("fast", "SVD"))
