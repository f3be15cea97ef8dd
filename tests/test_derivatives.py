"""Every public derivative outside `jaxcur.nn`, against central differences in double precision.

Each function is compiled once, and run on slow, fast, deficient and repeated spectra.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.sparse import BCOO
from jax.flatten_util import ravel_pytree
from reference import as_entries, as_function, double, gaussian, relative_error, with_spectrum

import jaxcur
from jaxcur import apps, sketch
from jaxcur.cores import Optimal

KEY = jax.random.key(0)
M, N, RANK = 160, 140, 3
INDEX = np.arange(N)
SPECTRA = {
    "slow": 0.997**INDEX,
    "fast": 0.3**INDEX,
    "rank 3": np.array([3.0, 2, 1]),
    "rank 5": np.array([3.0, 2, 1, 0.5, 0.2]),
}
ROWS, COLS = np.array([0, 7, 9]), np.array([1, 2, 6])
B = gaussian(M, 2, dtype=np.float64)


def matrix(spectrum, dtype=np.float64):
    return with_spectrum(M, N, spectrum, dtype=dtype)


def direction(dtype=np.float64, seed=5):
    return gaussian(M, N, seed=seed, dtype=dtype)


def central_difference(function, A, dA, step=1e-7):
    return (double(function(A + step * dA)) - double(function(A - step * dA))) / (2 * step)


def projector(Q):
    """Unlike the columns of Q, this does not depend on a choice of signs."""
    return Q @ Q.conj().T


def invariants(U, s, Vh):
    return jnp.stack([projector(U[:N, :2]), projector(Vh[:2].T), ((U * s[None]) @ Vh)[:N]])


def exact_invariants(A, rank=RANK):
    U, s, Vh = np.linalg.svd(A, full_matrices=False)
    return invariants(U[:, :rank], s[:rank], Vh[:rank])


def exact_solution(A, rank):
    U, s, Vh = np.linalg.svd(A, full_matrices=False)
    return Vh[:rank].conj().T @ (U[:, :rank].conj().T @ B / s[:rank, None])


def cur_outputs(d):
    return d.to_dense(), d.C, d.U, d.R, d @ B[:N], d.info.rel_error**2


def streamed(A):
    """With more rows, the choice of candidates beyond the rank would change with any step."""
    return jaxcur.Stream.init((8, N), 2, dtype=A.dtype).update(A[:8], 0).finalize().to_dense()


def sketched_pca(A):
    state = apps.PCASketch.init(A.shape, RANK, size=64, dtype=A.dtype).update(A, 0)
    found = state.add_entries(ROWS, COLS, 0 * A[0, :3]).merge(state).finalize(center=False)
    return projector(found.components.T), found.variance


def encoder(A, count=RANK, **options):
    found = apps.sparse_encoder(A, 2, count, method="qr", **options)
    return found.transform(A) @ found.decoder, found.mean, found.loss


def correlations(A):
    found = apps.cca(A[:, :3], B + A[:, 3:5], size=64)
    return found.correlations, projector(found.a_weights), found.a_weights @ found.b_weights.T


def regression(A):
    model = apps.eigenfeature_regression(A, B + A[:, :2], 2, RANK, method="qr")
    return model.coef, model.intercept


FUNCTIONS = {
    "cur": lambda A: cur_outputs(jaxcur.cur(A, 2)),
    **{
        core: lambda A, core=core: jaxcur.from_indices(A, ROWS, COLS, core=core, rank=2).to_dense()
        for core in ("optimal", "skeleton", "rank_k")
    },
    # Its shrinkage factor is clipped to [0, 1], so an exact fit would be a kink.
    "sketched": lambda A: jaxcur.from_indices(
        A[:30, :20], ROWS[:2], COLS[:2], core="sketched"
    ).to_dense(),
    "ridge": lambda A: jaxcur.from_indices(A, ROWS, COLS, core=Optimal(1e-4)).to_dense(),
    "Function": lambda A: jaxcur.from_indices(as_function(A), ROWS, COLS).to_dense(),
    "Entries": lambda A: jaxcur.from_indices(as_entries(A), ROWS, COLS, core="skeleton").to_dense(),
    "cur_loss": lambda A: jaxcur.cur_loss(A, 2, method="fast"),
    "reconstruction_loss": lambda A: jaxcur.reconstruction_loss(
        A, jaxcur.from_indices(A, ROWS[:2], COLS[:2])
    ),
    "cur_to_tolerance": lambda A: jaxcur.cur_to_tolerance(
        A, 0.5, max_rank=RANK, method="fast"
    ).to_dense(),
    "interpolative": lambda A: jaxcur.interpolative(A, RANK, axis=None, method="fast").to_dense(),
    "nystrom": lambda A: jaxcur.nystrom(A.T @ A, RANK).to_dense(),
    "Stream": streamed,
    "embed": lambda A: sketch.embed(A, 9, KEY),
    "range_finder": lambda A: sketch.range_finder(A, RANK),
    "randomized_svd": lambda A: invariants(*sketch.randomized_svd(A, RANK)),
    "leverage": lambda A: jaxcur.leverage_scores(A, RANK),
    "leverage of a thin matrix": lambda A: jaxcur.leverage_scores(A[:20], RANK),
    "exact leverage": lambda A: jaxcur.leverage_scores(A, RANK, exact=True),
    "ridge leverage": lambda A: jaxcur.leverage_scores(A, RANK, ridge=0.1),
    "exact ridge leverage": lambda A: jaxcur.leverage_scores(A, RANK, ridge=0.1, exact=True),
    "sparse_encoder": encoder,
    "iterative sparse_encoder": lambda A: encoder(A, 2, iterative=True),
    "eigenfeature_regression": regression,
    "landmark_features": lambda A: apps.landmark_features(A, RANK, method="qr").variance,
    "reduce_for_kmeans": lambda A: projector(apps.reduce_for_kmeans(A, 2, RANK).data),
    "cca": correlations,
    "kmeans": lambda A: (lambda found: (found.centres, found.cost))(apps.kmeans(A, 2)),
    "svm_projection": lambda A: apps.svm_projection(N, 30, KEY).transform(A),
    "distortion": lambda A: apps.svm_projection(N, 30, KEY).distortion(A[:RANK]),
    "PCASketch": sketched_pca,
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.exhaustive(but="randomized_svd|leverage|truncated")
def test_reverse_mode_against_central_differences(x64, name):
    """Reverse mode transposes the forward rules, so it checks them too."""

    @jax.jit
    @jax.value_and_grad
    def weighted_sum(A):
        outputs = ravel_pytree(FUNCTIONS[name](A))[0]
        return outputs @ gaussian(len(outputs), dtype=np.float64)

    errors = {}
    for label, spectrum in SPECTRA.items():
        A, directions = matrix(spectrum), [direction(seed=seed) for seed in range(3)]
        gradient = weighted_sum(A)[1]
        expected = [central_difference(lambda A: weighted_sum(A)[0], A, dA) for dA in directions]
        errors[label] = relative_error(expected, [np.vdot(gradient, dA) for dA in directions])
    assert all(error < 1e-5 for error in errors.values()), errors


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-3), (np.complex128, 1e-6)])
def test_randomized_svd_has_the_derivative_of_the_svd_at_low_numerical_rank(x64, dtype, tolerance):
    """Triplets at rounding level, which the sixth is at rank 3 and 5, must not spoil the others."""
    dA = direction(dtype)

    @jax.jit
    def tangent(A, scale):
        def leading(A):
            U, s, Vh = sketch.randomized_svd(A * scale, 6, power_steps=0)
            return invariants(U[:, :RANK], s[:RANK] / scale, Vh[:RANK])

        return jax.jvp(leading, (A,), (dA,))[1]

    for spectrum in SPECTRA["rank 3"], SPECTRA["rank 5"], 0.1**INDEX:
        A = matrix(spectrum, dtype)
        expected = central_difference(exact_invariants, double(A), double(dA))
        for scale in np.float32([1, 1e-25, 1e25]):
            assert relative_error(expected, tangent(A, scale)) < tolerance
    assert not tangent(0 * A, scale).any()


@pytest.mark.parametrize(
    ("dtype", "given"), [(np.float32, BCOO.fromdense), (np.complex128, as_function)]
)
@pytest.mark.exhaustive
def test_truncated_lstsq_has_the_gradient_of_the_truncated_svd(x64, dtype, given):
    dA, weights = direction(dtype), gaussian(N, 2, dtype=dtype)
    options = {"nse": M * N} if given == BCOO.fromdense else {}

    @jax.jit
    @jax.grad
    def gradient(A):
        x = apps.truncated_lstsq(given(A, **options), B.astype(dtype), 8)
        return (weights * x).real.sum()

    repeated = np.where(np.arange(N) < 8, 1, 0.5)
    for spectrum in *SPECTRA.values(), repeated:
        A, rank = matrix(spectrum, dtype), min(len(spectrum), 8)
        dx = central_difference(lambda A, k=rank: exact_solution(A, k), double(A), double(dA), 1e-9)
        error = (gradient(A) * dA).real.sum() - (weights * dx).real.sum()
        assert abs(error) < 1e-3 * np.linalg.norm(dx)


@pytest.mark.exhaustive
def test_randomized_svd_differentiates_the_sketch_where_it_has_not_converged(x64):
    """A flat tail far below the first singular value is ill conditioned, yet not captured."""
    A, dA = matrix(np.where(INDEX < 1, 1, 1e-4 * 0.997**INDEX)), direction()

    def function(A):
        return sketch.randomized_svd(A, RANK)[1]

    tangent = jax.jvp(function, (A.astype(np.float32),), (dA.astype(np.float32),))[1]
    assert relative_error(central_difference(function, A, dA, 1e-10), tangent) < 0.05


@pytest.mark.exhaustive
def test_the_spectral_embedding_has_the_derivative_of_the_exact_eigenvectors(x64):
    W, dW = (abs(X) + abs(X.T) for X in (direction(seed=0)[:N], direction()[:N]))
    W *= np.where(INDEX[:, None] % 2 == INDEX % 2, 1, 0.1)
    weights = gaussian(N, N, dtype=np.float64)

    def exact(W):
        Y = np.linalg.eigh(W / np.sqrt(np.outer(W.sum(0), W.sum(0))))[1][:, -2:]
        return np.vdot(weights, projector(Y / np.linalg.norm(Y, axis=1, keepdims=True)))

    @jax.grad
    def gradient(W):
        return jnp.vdot(weights, projector(apps.spectral_clustering(W, 2).points))

    expected = central_difference(exact, W, dW)
    assert np.vdot(jax.jit(gradient)(W), dW) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("function", "spectra"),
    [
        (FUNCTIONS["randomized_svd"], SPECTRA.values()),
        (lambda A: apps.truncated_lstsq(A, B, RANK), [SPECTRA["fast"], SPECTRA["rank 3"]]),
    ],
    ids=["randomized_svd", "truncated_lstsq"],
)
@pytest.mark.exhaustive
def test_second_derivatives(x64, function, spectra):
    dA, gradient = direction(), jax.grad(lambda A: jnp.sin(function(A) + 1).sum())
    both = jax.jit(lambda A: jax.jvp(gradient, (A,), (dA,)))
    for spectrum in spectra:
        A = matrix(spectrum)
        expected = central_difference(lambda A: both(A)[0], A, dA)
        assert relative_error(expected, both(A)[1]) < 1e-5
