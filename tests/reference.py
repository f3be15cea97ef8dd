"""Test matrices, and answers from NumPy in double precision."""

import os
import subprocess
import sys
import textwrap

import jax
import numpy as np

from jaxcur.cores import CORES
from jaxcur.operators import Entries, Function
from jaxcur.select import METHODS

PRESETS = ["fast", "auto", "best"]
# One name for each distinct selector: the presets stand for "lu" and "ridge_greedy".
SELECTORS = [name for name in METHODS if name not in ("lu", "ridge_greedy")]
STRATEGIES = [(method, "rank_k" if method == "optimal_cur" else "optimal") for method in SELECTORS]
# The others choose without regard to what they hold already, so they need not be exact on low rank.
PIVOTING = [
    *PRESETS,
    "qr",
    "greedy",
    "osinsky",
    "deim",
    "qdeim",
    "maxvol",
    "arp",
    "rpqr",
    "two_stage",
]
STRATEGIES += [("fast", core) for core in CORES if core != "optimal"] + [("auto", "skeleton")]


def key_for(method):
    return jax.random.key(0) if METHODS[method].is_random else None


def gaussian(*shape, seed=0, dtype=np.float32):
    rng = np.random.default_rng([seed, *shape])
    real = rng.standard_normal(shape)
    is_complex = np.issubdtype(dtype, np.complexfloating)
    return (real + 1j * rng.standard_normal(shape) if is_complex else real).astype(dtype)


def low_rank(m, n, rank, seed=0, dtype=np.float32):
    return gaussian(m, rank, seed=seed, dtype=dtype) @ gaussian(rank, n, seed=seed, dtype=dtype)


def with_spectrum(m, n, spectrum, seed=0, dtype=np.float32):
    U = np.linalg.qr(double(gaussian(m, len(spectrum), seed=seed, dtype=dtype)))[0]
    V = np.linalg.qr(double(gaussian(n, len(spectrum), seed=seed + 1, dtype=dtype)))[0]
    return ((U * spectrum) @ V.T).astype(dtype)


def decaying(m, n, seed=0, dtype=np.float32):
    return with_spectrum(m, n, 1 / np.arange(1, min(m, n) + 1), seed, dtype)


def hilbert(n, dtype=np.float32):
    return (1 / (np.arange(n)[:, None] + np.arange(n) + 1)).astype(dtype)


def double(x):
    x = np.asarray(x)
    return x.astype(np.complex128 if np.iscomplexobj(x) else np.float64)


def relative_error(A, approximation):
    return np.linalg.norm(double(A) - double(approximation)) / np.linalg.norm(double(A))


def error(A, d):
    return relative_error(A, d.to_dense())


def svd_error(A, rank):
    s = np.linalg.svd(double(A), compute_uv=False)
    return np.linalg.norm(s[rank:]) / np.linalg.norm(s)


def optimal_cur(A, rows, cols):
    A = double(A)
    C, R = A[:, np.asarray(cols)], A[np.asarray(rows)]
    return C @ (np.linalg.pinv(C) @ A @ np.linalg.pinv(R)) @ R


def column_error(A, cols):
    A = double(A)
    C = A[:, np.asarray(cols)]
    return relative_error(A, C @ np.linalg.lstsq(C, A)[0])


def _matmat(A, X):
    return A @ X


def _rmatmat(A, X):
    return A.conj().T @ X


def _entry(A, i, j):
    return A[i, j]


def as_function(A):
    return Function(_matmat, _rmatmat, A.shape, A.dtype, A)


def as_entries(A):
    return Entries(_entry, A.shape, A.dtype, A)


def assert_distinct(indices, size):
    indices = np.asarray(indices)
    assert indices.dtype == np.int32
    assert len(set(indices.tolist())) == len(indices)
    assert indices.min() >= 0
    assert indices.max() < size


def temporary_bytes(function, *arguments):
    """The compiled program's scratch memory, less the fixed workspace that cuBLAS takes."""
    memory = jax.jit(function).lower(*arguments).compile().memory_analysis()
    return memory.temp_size_in_bytes - 2**25 * (jax.default_backend() == "gpu")


def run_python(source, timeout=300, **environment):
    """Run code in a process of its own, which can be given devices or killed if it hangs."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
