"""An approximation that stands in for a matrix where reading that would cost too much."""

from __future__ import annotations

import dataclasses
from typing import ClassVar, Self

import numpy as np
from jax import Array

from jaxcur.base.pytree import pytree, static
from jaxcur.linalg.norms import Energies
from jaxcur.operators.operator import Access, Operator


@pytree
class LowRank(Operator):
    """basis.T @ inside, for orthonormal rows in `basis`, with the norms that it is given."""

    basis: Array
    inside: Array
    norms: Energies
    flipped: bool = static()

    access: ClassVar[Access] = Access.PRODUCTS

    @property
    def shape(self) -> tuple[int, int]:
        m, n = self.basis.shape[1], self.inside.shape[1]
        return (n, m) if self.flipped else (m, n)

    @property
    def dtype(self) -> np.dtype:
        return self.inside.dtype

    @property
    def T(self) -> Self:
        return dataclasses.replace(self, flipped=not self.flipped)

    @property
    def energies(self) -> Energies:
        return self.norms.T if self.flipped else self.norms

    def premultiply(self, X: Array) -> Array:
        first, second = (self.inside, self.basis) if self.flipped else (self.basis, self.inside)
        return (X @ first.T) @ second

    def known_sketch(self, height: int) -> Array | None:
        return None if self.flipped else self.inside
