"""A's leading singular vectors, and what a subspace leaves of each column."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcur.base.noise import random_uniform
from jaxcur.base.numerics import epsilon
from jaxcur.linalg.basics import energy
from jaxcur.linalg.svd import svd
from jaxcur.operators.operator import Operator
from jaxcur.sketch.subspace import sketched_svd

_PROBES = 16


class Spectrum(NamedTuple):
    """A ~ left.T @ diag(values) @ right, with orthonormal rows in both. Values are in A's unit."""

    left: Array
    values: Array
    right: Array

    @classmethod
    def of(
        cls, A: Operator, rank: int, key: Array | None, exact: bool, power_steps: int = 1
    ) -> Spectrum:
        """At least `rank` triplets: of a sketch, unless A is hardly larger than that would be."""
        width = 2 * rank + 10
        if exact or min(A.shape) <= 2 * width:
            U, s, Vh = svd(A.to_dense())
        else:
            U, s, Vh = sketched_svd(A, width, key, 0, power_steps)
        return cls(U.T, s / A.energies.unit, Vh)

    @property
    def T(self) -> Spectrum:
        return Spectrum(self.right, self.values, self.left)

    def leverage(self, rank: int) -> Array:
        """Each column's squared norm in the leading right vectors, less those of rounding error."""
        values = self.values[:rank]
        return energy(self.right[:rank] * (values > 8 * epsilon(values) * values[0])[:, None], 0)

    def tails(self, A: Operator, rank: int) -> Array:
        """Each column's squared norm in A - A_rank."""
        coordinates = self.values[:, None] * self.right
        inside = energy(coordinates[rank:], 0)
        if len(self.values) == min(A.shape):
            return inside
        total = A.energies.columns
        return inside + jnp.maximum(total * (1 - 8 * epsilon(total)) - energy(coordinates, 0), 0)


class Probes(NamedTuple):
    """A few random combinations of A's rows, in A's unit, from which residuals can be measured."""

    mixer: Array
    mixed: Array

    @classmethod
    def of(cls, A: Operator, key: Array | None, count: int = _PROBES) -> Probes:
        mixer = random_uniform(key, 7, (count, A.shape[0]), jnp.finfo(A.dtype).dtype)
        mixer *= (3 / count) ** 0.5
        return cls(mixer, A.premultiply(mixer) / A.energies.unit)

    def residuals(self, left: Array, right: Array) -> Array:
        """Unbiased estimates of the squared column norms of A / unit - left.T @ right."""
        return energy(self.mixed - (self.mixer @ left.T) @ right, 0)

    def distances(self, A: Operator, basis: Array, coordinates: Array) -> Array:
        """Each column's squared distance from a basis: by Pythagoras, until that cancels."""
        total = A.energies.columns
        exact = total - energy(coordinates, 0)
        return jnp.where(
            exact > 1e3 * epsilon(total) * total, exact, self.residuals(basis, coordinates)
        )
