"""The errors and index changes of warm starts, and the errors with missing entries.

Nothing is timed: `algebra.py` does that.
"""

import itertools
import sys

import jax
import numpy as np
from scipy import ndimage
from scipy.spatial.distance import cdist
from skimage import data
from sklearn.datasets import load_breast_cancer, load_digits

import jaxcur

STEPS, SIDE, RANK = 100, 400, 20


def rotating(rng, spectrum):
    """Singular vectors that turn through a right angle."""
    U, V = (np.linalg.qr(rng.standard_normal((SIDE, SIDE)))[0].reshape(SIDE, 2, -1) for _ in "uv")
    turns = ([np.cos(t), np.sin(t)] for t in np.linspace(0, np.pi / 2, STEPS))
    return [(turn @ U * spectrum) @ (turn @ V).T for turn in turns]


def sequences(seed=0):
    """Each is a stack of matrices that change by about 1% from one to the next."""
    rng, times, i = np.random.default_rng(seed), np.linspace(0, 1, STEPS), np.arange(1, 201)
    x, y, velocity = rng.standard_normal((3, SIDE, 3))
    distances = [cdist(x, y + t * velocity) for t in times]
    camera, moon = (np.float32(image[:SIDE, :SIDE]) for image in (data.camera(), data.moon()))
    walk = np.cumsum(rng.standard_normal((STEPS, 2, SIDE, 200)), 0) / 100
    walk += rng.standard_normal((2, SIDE, 200))
    cases = {
        "rotating, spectrum 1/i": rotating(rng, 1 / i),
        "rotating, spectrum 0.8^i": rotating(rng, 0.8**i),
        "factors on a random walk": [left / i @ right.T for left, right in walk],
        "Laplace kernel, moving points": [np.exp(-r) for r in distances],
        "Gaussian kernel, moving points": [np.exp(-(r**2) / 8) for r in distances],
        "panning photograph": [ndimage.shift(camera, (10 * t, 20 * t), mode="wrap") for t in times],
        "one photograph fading into another": [(1 - t) * camera + t * moon for t in times],
    }
    return {name: np.float32(matrices) for name, matrices in cases.items()}


def changes(rows, cols):
    pairs = (pair for side in (rows, cols) for pair in itertools.pairwise(side))
    return sum(len(set(after.tolist()) - set(before.tolist())) for before, after in pairs)


@jax.jit
def both_ways(matrices):
    """The errors, rows and columns of warm and of fresh calls."""

    def step(d, A):
        warm, fresh = jaxcur.cur(A, RANK, start=d), jaxcur.cur(A, RANK)
        return warm, [(x.info.rel_error, x.rows, x.cols) for x in (warm, fresh)]

    return jax.lax.scan(step, jaxcur.cur(matrices[0], RANK), matrices)[1]


def warm_starts(seed):
    print("| sequence | error over fresh: mean | worst | indices changed: warm | fresh |")
    print("|---|---|---|---|---|")
    for name, matrices in sequences(seed).items():
        warm, fresh = jax.device_get(both_ways(matrices))
        ratio = warm[0] / fresh[0]
        counts = f"{changes(*warm[1:])} | {changes(*fresh[1:])}"
        print(f"| {name} | {ratio.mean():.3f} | {ratio.max():.3f} | {counts} |")


def missing_entries(seed):
    rng, cancer = np.random.default_rng(seed), load_breast_cancer().data
    exact = rng.standard_normal((300, 10)) @ rng.standard_normal((10, 200))
    print("| matrix | rank | `observed=` | column means | `cur` of the mean-filled matrix |")
    print("|---|---|---|---|---|")
    for name, A, rank in [
        ("300 x 200, rank 10", exact, 10),
        ("the same", exact, 15),
        ("digits", load_digits().data, 15),
        ("tumours, standardised", (cancer - cancer.mean(0)) / cancer.std(0), 6),
        ("faces", data.lfw_subset().reshape(200, -1), 20),
        ("photograph", data.camera(), 40),
    ]:
        A, hidden = np.float32(A), rng.random(A.shape) < 0.3
        means = np.where(hidden, np.ma.MaskedArray(A, hidden).mean(0).filled(), A)
        fits = jaxcur.cur(A, rank, observed=~hidden), means, jaxcur.cur(means, rank)
        errors = (
            np.linalg.norm((A - np.asarray(B))[hidden]) / np.linalg.norm(A[hidden]) for B in fits
        )
        print(f"| {name} | {rank} | {' | '.join(f'{error:.3g}' for error in errors)} |")


if __name__ == "__main__":
    seed = int(sys.argv[1]) if sys.argv[1:] else 1
    warm_starts(seed)
    print()
    missing_entries(seed)
