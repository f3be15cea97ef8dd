"""The inverse Cholesky factor of a Gram matrix that may be singular."""

import jax.numpy as jnp
from jax import Array, lax

from jaxcur.base.numerics import epsilon
from jaxcur.linalg.basics import adjoint, diagonal, energy, even_blocks, take

_LARGEST_UNBLOCKED = 112
_BLOCK = 32
_GRAM_NOISE = 100  # in epsilons: the most that a long product loses


def inverse_cholesky(G: Array, floor: Array) -> tuple[Array, Array]:
    """Gram-Schmidt on vectors of unit length, given only their Gram matrix G.

    Returns a lower triangular W and a mask of resolved rows, on which W G W^H = I. Row j is not
    resolved if its squared residual is below `floor[j]` or lost in rounding. It is then left
    unnormalised, and later rows are not made orthogonal to it.
    """
    size = len(G)
    if size <= _LARGEST_UNBLOCKED:
        return _eliminate(G, jnp.eye(size, dtype=G.dtype), floor)

    blocks, length = even_blocks(size, _BLOCK)
    padding = (0, blocks * length - size)
    G, floor = jnp.pad(G, padding), jnp.pad(floor, padding)

    identity = jnp.eye(len(G), dtype=G.dtype)

    def add_block(done: Array, start: Array) -> tuple[Array, tuple[Array, Array]]:
        def block_of(X: Array) -> Array:
            return lax.dynamic_slice_in_dim(X, start, length, allow_negative_indices=False)

        rows = block_of(identity) - (block_of(G) @ adjoint(done)) @ done
        rows, resolved = _eliminate(rows @ G @ adjoint(rows), rows, block_of(floor))
        done = lax.dynamic_update_slice_in_dim(
            done, rows * resolved[:, None], start, 0, allow_negative_indices=False
        )
        return done, (rows, resolved)

    W, resolved = lax.scan(add_block, jnp.zeros_like(G), jnp.arange(blocks) * length)[1]
    return W.reshape(G.shape)[:size, :size], resolved.ravel()[:size]


def _eliminate(G: Array, rows: Array, floor: Array) -> tuple[Array, Array]:
    """Orthonormalise `rows`, whose Gram matrix is G, by row operations on [G | rows]."""
    size = len(G)

    def is_resolved(pivot: Array, weights: Array, least: Array) -> Array:
        return pivot > jnp.maximum(least, _GRAM_NOISE * epsilon(G) * energy(weights, -1))

    def step(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        tableau, row = state  # carried apart from the tableau, the row lets XLA update in place
        pivot = take(row, j).real
        inverse = jnp.where(is_resolved(pivot, row[size:], take(floor, j)), 1 / pivot, 0)
        multipliers = jnp.where(jnp.arange(size) > j, row[:size].conj() * inverse, 0)
        tableau -= multipliers[:, None] * row
        return tableau, take(tableau, j + 1)

    tableau = jnp.concatenate([G, rows], axis=1)
    tableau, _ = lax.fori_loop(0, size - 1, step, (tableau, tableau[0]))
    pivots, rows = diagonal(tableau), tableau[:, size:]
    resolved = is_resolved(pivots, rows, floor)
    return rows * lax.rsqrt(jnp.where(resolved, pivots, 1))[:, None], resolved
