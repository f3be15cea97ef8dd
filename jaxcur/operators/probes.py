"""Residuals measured on a few random combinations of rows."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcur.base.noise import random_uniform
from jaxcur.base.numerics import epsilon
from jaxcur.linalg.basics import divide, energy, even_blocks, put, root
from jaxcur.linalg.products import product_energy, row_products

if TYPE_CHECKING:
    from jaxcur.operators.operator import Operator


class Probes(NamedTuple):
    """mixed = mixer @ A in A's unit, where mixer^H mixer has the identity for its mean."""

    mixer: Array
    mixed: Array

    @staticmethod
    def signs(
        key: Array | None, shape: tuple[int, int], dtype: np.dtype, draw: Array | int
    ) -> Array:
        """A dense mixer."""
        uniform = random_uniform(key, 7 + 64 * draw, shape, jnp.finfo(dtype).dtype)
        return uniform * (3 / shape[0]) ** 0.5

    def residuals(self, left: Array, right: Array) -> Array:
        """Unbiased estimates of the squared column norms of A / unit - left.T @ right."""
        return energy(self.mixed - row_products(self.mixer, left.conj()) @ right, 0)

    def distances(self, A: Operator, basis: Array, coordinates: Array) -> Array:
        """As `A.distances`, but still good where Pythagoras cancels."""
        by_norms, total = A.distances(basis, coordinates), A.energies.columns
        resolved = by_norms > 1e3 * epsilon(total) * total
        return jnp.where(resolved, by_norms, self.residuals(basis, coordinates))


def shrinkage(predicted: Array, seen: Array) -> Array:
    """The factor in [0, 1] that best fits a noisy approximation to probes, one in each row.

    What the probes leave in doubt is taken off, so that the result is no worse than zero.
    """
    size, agreement = energy(predicted), (predicted.conj() * seen).real.sum(1)
    best = divide(agreement.sum(), size)
    scatter = divide(agreement - best * energy(predicted, 1), size)
    return jnp.clip(best - divide(4 * energy(scatter), abs(best)), 0, 1)


class Misfit(NamedTuple):
    """Squared norms in A's unit: of A less an approximation, and of A.

    Attributes:
        doubt: the standard error of `missed`, which is zero if that was not estimated.
    """

    missed: Array
    total: Array
    doubt: Array | float = 0.0


def probed_misfit(A: Operator, left: Array, right: Array, count: int) -> Misfit:
    """From `count` probes, half on each side; or exactly, row by row, if A is narrow enough."""
    if A.shape[0] > A.shape[1]:
        return probed_misfit(A.T, right.T, left.T, count)
    (rounds, at_once), m = even_blocks(count, 64), A.shape[0]
    exact = m <= (64 if count <= 32 else 1024)
    if exact:
        rounds, at_once = even_blocks(m, at_once)

    def compare(mixed: Array, predicted: Array) -> Array:
        return jnp.stack([energy(mixed - predicted, 1), energy(mixed, 1) - energy(predicted, 1)])

    def by_rows(t: Array) -> Array:
        rows = t * at_once + jnp.arange(at_once)
        valid = jnp.minimum(rows, m - 1)
        return compare(A.rows(valid) / A.energies.unit, left[valid] @ right) * (rows < m)

    def by_probes(t: Array) -> Array:
        G, GA = A.probes(None, at_once // 2, 2 * t + 1)
        H, HA = A.T.probes(None, at_once // 2, 2 * t + 2)
        both = compare(GA, G @ left @ right) + compare(HA, row_products(H, right.conj()) @ left.T)
        return both / (2 * rounds)

    def another(state: tuple[Array, Array]) -> tuple[Array, Array]:
        t, terms = state
        measure = by_rows if exact else by_probes
        return t + 1, put(terms, t, (measure if A.on_host else jax.checkpoint(measure))(t))

    empty = jnp.zeros((rounds, 2, at_once if exact else at_once // 2), left.real.dtype)
    missed, unexplained = A.repeat(rounds, another, (jnp.int32(0), empty))[1].swapaxes(0, 1)
    # The approximation's own norm is known, so only what it lacks is estimated.
    known = product_energy(left, right)
    doubt = 0.0 if exact else root(missed.size * missed.var())
    return Misfit(missed.sum(), jnp.maximum(known + unexplained.sum(), 0), doubt)
