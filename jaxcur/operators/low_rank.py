"""An approximation that stands in for a matrix where reading that would cost too much."""

from __future__ import annotations

from typing import ClassVar

import numpy as np
from jax import Array

from jaxcur.base.pytree import pytree, static
from jaxcur.linalg.norms import Energies
from jaxcur.linalg.products import row_products
from jaxcur.operators.operator import Access, Flippable


@pytree
class LowRank(Flippable):
    """basis.T @ inside, for orthonormal rows in `basis`, with the norms that it is given."""

    basis: Array
    inside: Array
    measured: Energies
    flipped: bool = static()

    access: ClassVar[Access] = Access.PRODUCTS

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.basis.shape[1], self.inside.shape[1]

    @property
    def dtype(self) -> np.dtype:
        return self.inside.dtype

    def premultiply(self, X: Array) -> Array:
        first, second = (self.inside, self.basis) if self.flipped else (self.basis, self.inside)
        return row_products(X, first.conj()) @ second

    def known_sketch(self, height: int) -> Array | None:
        return None if self.flipped else self.inside
