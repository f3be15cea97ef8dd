"""Leading eigenvectors, by subspace iteration with Chebyshev's filter (Zhou et al., 2006)."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxcur.base import loops
from jaxcur.base.numerics import epsilon
from jaxcur.linalg.basics import energy
from jaxcur.linalg.orthonormal import orthonormalize
from jaxcur.linalg.products import row_products
from jaxcur.linalg.svd import svd

_GAIN = 7  # the logarithm of the most that one round may stretch a vector
_ANGLE = 0.01  # between the vectors found and the span of the true leading ones


def leading_eigenvectors(
    multiply: Callable[[Array], Array], start: Array, count: int, most_products: int
) -> tuple[Array, Array, Array]:
    """The top `count` rows and values of a Hermitian B, given X -> X @ B, and whether they settled.

    B's eigenvalues must lie in [-1, 1]. The rows of `start` beyond `count` speed things up.
    """

    def rotated(X: Array, used: Array) -> tuple[Array, ...]:
        Q = orthonormalize(X).vectors
        QB = multiply(Q)
        _, shifted, rotation = svd(row_products(QB + Q, Q))
        values, vectors = shifted - 1, rotation @ Q
        residual = energy((rotation @ QB - values[:, None] * vectors)[:count], 1).max() ** 0.5
        allowed = jnp.maximum(_ANGLE * (values[count - 1] - values[-1]), 100 * epsilon(values))
        return vectors, values, ~(residual > allowed), used + 1

    def filtered(state: tuple[Array, ...]) -> tuple[Array, ...]:
        """A polynomial that stays within 1 below the least value found, and soars above it."""
        X, values, _, used = state
        half = (jnp.clip(values[-1], -0.5, 1 - 1e-4) + 1) / 2
        degree = jnp.clip(_GAIN / jnp.arccosh(2 / half - 1), 2, 40).astype(jnp.int32)

        def mapped(X: Array) -> Array:
            return (multiply(X) + X) / half - X

        pair = loops.fori_loop(
            degree - 1, lambda _, T: (T[1], 2 * mapped(T[1]) - T[0]), (X, mapped(X))
        )
        return rotated(pair[1], used + degree)

    vectors, values, settled, _ = loops.while_loop(
        lambda state: ~state[2] & (state[3] < most_products), filtered, rotated(start, jnp.int32(0))
    )
    return vectors[:count], values[:count], settled
