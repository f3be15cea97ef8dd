"""The columns of A as seen from a subspace: the small model that selection works on."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxcur.base.numerics import epsilon
from jaxcur.linalg.basics import divide, energy
from jaxcur.linalg.orthonormal import ROUGH, orthonormalize
from jaxcur.operators.operator import Operator


class Projection(NamedTuple):
    """A^H A ~ inside^H inside + diag(outside), in units of `A.energies.unit`.

    Attributes:
        inside: each column's coordinates in the subspace.
        outside: each column's squared distance from it. These parts are modelled as orthogonal.
    """

    inside: Array
    outside: Array

    @classmethod
    def of(cls, A: Operator, coordinates: Array) -> Projection:
        """From the coordinates of A's columns in an orthonormal basis."""
        unit, _, total = A.energies
        inside = coordinates * (1 / unit)
        if len(inside) >= min(A.shape):
            return cls(inside, jnp.zeros_like(total))
        # Pythagoras cancels when little is outside. The basis ends in a direction drawn from what
        # the others miss, so that direction's energy bounds the rest, however small it is.
        outside = jnp.maximum(total * (1 - 8 * epsilon(total)) - energy(inside, 0), 0)
        most = 4 * min(A.shape) * energy(inside[-1])
        return cls(inside, outside * jnp.minimum(divide(most, outside.sum()), 1))

    def stretched(self, factors: Array) -> Projection:
        """With each column's squared length multiplied by its factor."""
        return Projection(self.inside * jnp.sqrt(factors), self.outside * factors)

    def rounding(self) -> Array:
        """For each column, the squared length below which its residual means nothing."""
        lengths = energy(self.inside, 0)
        return (4 * epsilon(lengths)) ** 2 * (lengths + lengths.mean())

    def tail(self, rank: int) -> Array:
        """The energy that the first `rank` directions miss, or rounding's share if that is more."""
        by_direction = energy(self.inside, 1)
        share = jnp.where(jnp.arange(len(by_direction)) < rank, epsilon(self.inside) ** 2, 1)
        return self.outside.sum() + by_direction @ share

    def ridge_projector(self, ridge: Array) -> tuple[Array, Array]:
        """(F, p) with F^H F + diag(p) = K (K + ridge I)^-1, where K is the model of A^H A.

        Its diagonal holds the ridge leverage scores. This is Woodbury's identity.
        """
        weights = lax.rsqrt(self.outside + ridge)
        whitened = orthonormalize(self.inside * weights, jnp.ones_like(ridge), slack=ROUGH).vectors
        return whitened * (weights * jnp.sqrt(ridge)), self.outside * weights**2
