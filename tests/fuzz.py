"""Seeded cases over methods, cores, dtypes, shapes, spectra, scales and coherence.

    python tests/fuzz.py [PROGRAMS [FIRST]]     # 100 cases for each; 120 programs by default

Each result is judged in NumPy's float64. A program that takes two minutes counts as a hang.
"""

import faulthandler
import sys

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from reference import PIVOTING, PRESETS, SELECTORS, as_function, double, gaussian

import jaxcur
from jaxcur import ErrorKind
from jaxcur.operators import Blocks

DTYPES = ["float32", "float32", "float64", "complex64", "bfloat16"]
SIDES = [1, 2, 7, 31, 64, 97, 211, 400]
SPECTRA = [
    lambda i, k: 1.0 + 0 * i,
    lambda i, k: 1 / (1 + i),
    lambda i, k: 0.8**i,
    lambda i, k: 0.1**i,
    lambda i, k: 1.0 * (i < k),
    lambda i, k: 1.0 * (i < (k + 1) // 2),
    lambda i, k: np.where(i < k, 1, 1e-4),
    lambda i, k: np.where(i < 1, 1, 1e-3),
]
KINDS = [jnp.asarray] * 5 + [scipy.sparse.csr_array, as_function, lambda A: Blocks(A, 150)]


def matrix(rng, m, n, rank, dtype):
    wide = complex if dtype == "complex64" else float
    size, seed = min(m, n), int(rng.integers(2**31))
    U, V = (
        np.linalg.qr(gaussian(s, size, seed=seed + i, dtype=wide))[0] for i, s in enumerate((m, n))
    )
    A = (U * SPECTRA[rng.integers(len(SPECTRA))](np.arange(size), rank)) @ V.T
    for axis, side in enumerate((m, n)):
        match rng.integers(8):
            case 0:  # a few hold all the energy
                A = A * np.expand_dims(rng.permutation(side) < rank, 1 - axis)
            case 1:  # graded
                A = A * np.expand_dims(10 ** rng.uniform(-6, 0, side), 1 - axis)
            case 2:  # repeated
                A = A.take(rng.integers(side // 3 + 1, size=side) % side, axis)
    if rng.integers(8) == 0:
        A = A * (rng.random((m, n)) < 0.05)
    return np.asarray(A * 10.0 ** rng.choice([0, 0, -25, 25, -8]), jnp.dtype(dtype))


def faults(A, d, loss, method, core, eps):
    """What is wrong with one result."""
    approximation, unit = double(d.to_dense()), abs(double(A)).max() or 1
    if not np.isfinite(approximation).all() or not np.isfinite(d.U).all():
        yield "not finite"
        return
    error = np.linalg.norm((double(A) - approximation) / unit) / (
        np.linalg.norm(double(A) / unit) or 1
    )
    reported, kind, rounding = float(d.info.rel_error), int(d.info.error_kind), 200 * eps
    if method in PIVOTING and any(len(set(x.tolist())) < len(x) for x in (d.rows, d.cols)):
        yield "an index repeats"
    # A core that reads only part of A cannot be sure to beat zero on a flat spectrum.
    if method in PRESETS and error > (1.05 if core in ("skeleton", "sketched") else 1 + rounding):
        yield f"worse than zero: {error:.3g}"
    if abs(loss - error**2) > 0.1 * error**2 and max(loss**0.5, error) > rounding:
        yield f"loss {loss:.3g} for {error**2:.3g}"
    trusted = {
        ErrorKind.EXACT: abs(reported - error) <= 0.1 * error + rounding,
        ErrorKind.UPPER_BOUND: error <= reported + rounding,
        ErrorKind.ESTIMATE: error / 2 - rounding <= reported <= 2 * error + rounding,
        ErrorKind.UNVERIFIED: True,
    }
    if not trusted[kind]:
        yield f"{ErrorKind(kind).name} error {reported:.3g} for {error:.3g}"


def run_program(seed, cases):
    """The faults of one compiled program, on many matrices."""
    rng = np.random.default_rng(seed)
    method = rng.choice(PRESETS if seed % 2 else SELECTORS).item()
    core = [None, None, "skeleton", "sketched", "rank_k"][rng.integers(5)]
    dtype, (m, n) = rng.choice(DTYPES).item(), rng.choice(SIDES, 2, p=np.arange(1, 9) / 36).tolist()
    rank = min(rng.choice([1, 2, 5, 12, 31, 64]).item(), m, n)
    plain = method not in ("fast", "auto") or core == "sketched" or dtype == "bfloat16"
    kind = KINDS[0 if plain else rng.integers(len(KINDS))]
    eps = np.finfo("f8" if dtype == "float64" else "f4").eps
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", dtype == "float64")
    try:
        for case in range(cases):
            A = matrix(rng, m, n, rank, dtype)
            d = jaxcur.cur(kind(A), rank, jax.random.key(case), method=method, core=core)
            loss = float(jaxcur.reconstruction_loss(kind(A), d))
            for fault in faults(A, d, loss, method, core, eps):
                given = type(kind(A)).__name__
                yield f"{seed}.{case} {method} {core} {dtype} {given} {m}x{n} rank {rank}: {fault}"
    finally:
        jax.config.update("jax_enable_x64", before)


def main(programs=120, first=0):
    count = 0
    for seed in range(first, first + programs):
        faulthandler.dump_traceback_later(120, exit=True)
        for fault in run_program(seed, 100):
            print(fault, flush=True)
            count += 1
        jax.clear_caches()
    print(f"{count} faults in {100 * programs} cases")
    return count > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
