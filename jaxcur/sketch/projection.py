"""The columns of A as seen from a subspace: the small model that selection works on."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxcur.base.numerics import epsilon
from jaxcur.linalg.basics import divide, energy
from jaxcur.linalg.orthonormal import rough_basis
from jaxcur.operators.operator import Operator


class Projection(NamedTuple):
    """A^H A ~ inside^H inside + diag(outside), in units of `A.energies.unit`.

    Attributes:
        inside: each column's coordinates in the subspace.
        outside: each column's squared distance from it. These parts are modelled as orthogonal.
        by_direction: the energy of each row of `inside`.
    """

    inside: Array
    outside: Array
    by_direction: Array

    @classmethod
    def of(
        cls, A: Operator, basis: Array, coordinates: Array, norms: Array | None = None
    ) -> Projection:
        """From the coordinates of A's columns in an orthonormal basis.

        If A is a sketch, each column can be stretched to its true squared norm, given in `norms`.
        """
        inside = coordinates * (1 / A.energies.unit)
        outside = A.distances(basis, inside)
        if norms is not None:
            stretch = divide(norms, A.energies.columns)
            inside, outside = inside * jnp.sqrt(stretch), outside * stretch
        return cls.bounded(inside, outside, min(A.shape))

    @classmethod
    def bounded(cls, inside: Array, outside: Array, rank: int) -> Projection:
        """For a matrix of at most this rank, from distances that may have cancelled.

        The basis ends in a direction drawn from what the others miss, so that direction's energy
        bounds the rest, however small it is.
        """
        by_direction = energy(inside, 1)
        most = 4 * rank * by_direction[-1] * (len(inside) < rank)
        return cls(inside, outside * jnp.minimum(divide(most, outside.sum()), 1), by_direction)

    def rounding(self) -> Array:
        """For each column, the squared length below which its residual means nothing."""
        lengths = energy(self.inside, 0)
        return (4 * epsilon(lengths)) ** 2 * (lengths + lengths.mean())

    def tail(self, rank: int) -> Array:
        """The energy that the first `rank` directions miss, or rounding's share if that is more."""
        share = jnp.where(jnp.arange(len(self.inside)) < rank, epsilon(self.inside) ** 2, 1)
        return self.outside.sum() + (self.by_direction * share).sum()

    def ridge_projector(self, ridge: Array) -> tuple[Array, Array]:
        """(F, p) with F^H F + diag(p) = K (K + ridge I)^-1, where K is the model of A^H A.

        Its diagonal holds the ridge leverage scores. This is Woodbury's identity.
        """
        weights = lax.rsqrt(self.outside + ridge)
        whitened = rough_basis(self.inside * weights, jnp.ones_like(ridge)).vectors
        return whitened * (weights * jnp.sqrt(ridge)), self.outside * weights**2
