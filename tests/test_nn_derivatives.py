"""Every derivative in `jaxcur.nn`, against central differences in double precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import gaussian, with_spectrum

from jaxcur import nn

M, N, RANK, KEY = 40, 24, 6, jax.random.key(0)
SPECTRA = {
    "slow": 0.997 ** np.arange(N),
    "fast": 0.4 ** np.arange(N),
    "rank-deficient": 0.8 ** np.arange(10),
    "below the requested rank": 0.8 ** np.arange(3),
}


def normal(*shape, seed=0):
    return gaussian(*shape, seed=seed, dtype=float)


def layers(A):
    weight = nn.CURMatrix.from_dense(A, RANK)
    linear, table = nn.CURLinear(weight, A[0]), nn.CUREmbedding(weight)
    return weight.to_dense(), linear.apply(A.T), table.attend(table.apply(np.arange(3)))


def cache(A):
    keys, values = A.reshape(M, 2, -1), A[::-1].reshape(M, 2, -1)
    prefix = nn.KVCache.compress(keys, values, RANK, mask=np.arange(M) < M - 3)
    return prefix.attend(5 * keys[:2], keys[:3], values[:3])


def token_cache(A):
    keys, values = A.reshape(M, 2, -1), A[::-1].reshape(M, 2, -1)
    prefix = nn.TokenCache.compress(normal(*keys.shape), keys, values, 8, mask=np.arange(M) < M - 3)
    return prefix.attend(5 * keys[:2], keys[:3], values[:3])


def lora(A):
    start = nn.CURLoRA.init(KEY, A, RANK)
    update = nn.CURMatrix(start.update.left, A[:RANK, :RANK], start.update.right)
    weight = nn.CURLoRA(start.base, update)
    return weight.merge(), A.T @ weight


def moments(A):
    seen = nn.Moments.of([A[: M // 2], A[M // 2 :]])
    return seen.mean, seen.covariance


def pruned_activations(A):
    pruned = nn.prune_neurons(A, normal(N, 5), RANK)
    # At an exact fit the error is a cone, which has no derivative, but its square is smooth.
    return pruned.weight, pruned.bias, pruned.rel_error**2


def pruned_weight(A):
    pruned = nn.prune_neurons(normal(100, M) @ normal(M, M), A, RANK)
    return pruned.weight, pruned.bias, pruned.rel_error


def penalty(A):
    return nn.LowRankPenalty.init(A, RANK).loss(A)


def soft_selection(A):
    return nn.SoftSelector(10 * A[:RANK]).apply(A, 0.3 + A[0, 0] ** 2, KEY)


def assert_derivatives_match(function, paths):
    """Each path (A, tangent, name) is compared for each output, reduced by random weights."""

    @jax.jit
    def values_and_slopes(A, tangent):
        def reduced(A):
            outputs = jax.tree.leaves(function(A))
            values = jnp.stack([(y * normal(1, *y.shape)[0]).sum() for y in outputs])
            return values, values

        gradients, values = jax.jacrev(reduced, has_aux=True)(A)
        return values, (gradients * tangent[None]).sum((1, 2))

    step = 1e-5
    for A, tangent, name in paths:
        ahead, behind = (values_and_slopes(A + t * tangent, tangent)[0] for t in (step, -step))
        slopes, differences = values_and_slopes(A, tangent)[1], (ahead - behind) / (2 * step)
        np.testing.assert_allclose(slopes, differences, rtol=1e-4, atol=1e-8, err_msg=name)


@pytest.mark.parametrize(
    "function",
    [
        layers,
        cache,
        token_cache,
        lora,
        moments,
        pruned_activations,
        pruned_weight,
        penalty,
        soft_selection,
    ],
)
@pytest.mark.exhaustive(but="pruned")
def test_derivatives_on_every_kind_of_spectrum(function, x64):
    # The tangent L A + A R keeps the rank, since a factorisation is not smooth where that changes.
    L, R = normal(M, M) / 6, normal(N, N) / 5
    matrices = {name: with_spectrum(M, N, s, dtype=float) for name, s in SPECTRA.items()}
    assert_derivatives_match(function, [(A, L @ A + A @ R, name) for name, A in matrices.items()])


def test_derivatives_of_moments_at_batches_of_zeros(x64):
    zeros, second_half = np.zeros((M, N)), normal(M, N) * (np.arange(M) >= M // 2)[:, None]
    tangent = normal(M, N, seed=1)
    assert_derivatives_match(moments, [(zeros, tangent, "all"), (second_half, tangent, "first")])
