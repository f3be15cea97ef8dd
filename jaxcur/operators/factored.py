"""An earlier result, or a sum or product of such, read through its factors."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcur.base.numerics import scale_of, squared_norm
from jaxcur.base.pytree import pytree
from jaxcur.base.xla import matmul, take
from jaxcur.linalg.factors import Factors
from jaxcur.linalg.product import balanced, in_orthonormal_bases
from jaxcur.operators.operator import Energies, Reader, Source


@pytree
class FactoredSource(Source):
    """Factors, with any batch axes first."""

    factors: Factors

    shape = property(lambda self: self.factors.shape)
    dtype = property(lambda self: self.factors.dtype)

    def open(self) -> Reader:
        left, core, right = balanced(*self.factors._floating())
        # The norms come from orthonormal bases, as the terms of a difference would cancel.
        Ql, M, Qr = in_orthonormal_bases(left, core, right)
        scale = scale_of(M)
        unread = (0 * left).sum() + (0 * right).sum()  # so that a NaN is seen
        M = M / scale + unread
        energies = Energies.of(squared_norm(Ql @ M, 1), squared_norm(M @ Qr, 0))
        return _Factored(left.T, core @ right, scale, energies)


@pytree
class _Factored(Reader):
    """first.T @ second. These are the user's factors, so derivatives are exact at any rank."""

    first: Array
    second: Array
    scale: Array
    energies: Energies

    @property
    def shape(self) -> tuple[int, int]:
        return self.first.shape[1], self.second.shape[1]

    @property
    def dtype(self) -> np.dtype:
        return self.second.dtype

    def _oriented(self, transposed: bool) -> tuple[Array, Array]:
        return (self.second, self.first) if transposed else (self.first, self.second)

    def product(self, X: Array, transposed: bool, shared: bool = False) -> Array:
        first, second = self._oriented(transposed)
        return matmul(X, first.T) @ second

    def rows(self, indices: Array, transposed: bool) -> Array:
        first, second = self._oriented(transposed)
        return take(first, indices, 1).T @ second

    def diagonal(self) -> Array:
        return (self.first * self.second).sum(0)

    def squared_residual(self, scale: Array, left: Array, right: Array) -> Array:
        return (
            _two_factors(self.first.T, self.second / scale) - _two_factors(left, right)
        ).norm() ** 2

    def masked(self, rows: Array, cols: Array) -> Reader:
        first, second = jnp.where(rows, self.first, 0), jnp.where(cols, self.second, 0)
        return FactoredSource(_two_factors(first.T, second)).open()

    def minus(self, u: Array, v: Array) -> Reader:
        own = _two_factors(self.first.T, self.second)
        return FactoredSource(own - _two_factors(u[:, None], v[None])).open()


def _two_factors(left: Array, right: Array) -> Factors:
    return Factors(left, jnp.eye(len(right), dtype=right.dtype), right)
