"""A matrix held as one array, on one device or sharded over several."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcur.base.mapping import may_be_sharded
from jaxcur.base.numerics import jax_dtype, working_dtype
from jaxcur.base.pytree import pytree, static
from jaxcur.linalg.basics import energy, even_blocks, take
from jaxcur.linalg.norms import Energies, energies, residual_energy
from jaxcur.linalg.products import accurate_product, transposed
from jaxcur.linalg.sparse_rows import SparseRows, sum_columns, sum_rows
from jaxcur.operators.operator import Access, Flippable, Operator, State
from jaxcur.operators.probes import Misfit

_IN_CACHE = 2**20  # numbers that may be copied at once, however small A is


@pytree
class Dense(Flippable):
    """Reads `array` in place: it is never scaled, transposed or gathered from its shards."""

    array: Array
    measured: Energies
    stored: np.dtype | None = static(default=None)
    flipped: bool = static(default=False)

    access: ClassVar[Access] = Access.ARRAY

    @classmethod
    def of(cls, array: Array) -> Dense:
        """Wrap an array. Under jit, norms that go unused are never computed."""
        stored = jax_dtype(array.dtype)
        array = array.astype(working_dtype(array.dtype))
        return cls(array, energies(array), stored)

    @classmethod
    def in_unit(cls, array: Array, unit: Array) -> Dense:
        """Wrap a matrix that was made from another, and shares its unit."""
        scaled = array * (1 / unit)
        return cls(array, Energies(unit, energy(scaled, 1), energy(scaled, 0)))

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    @property
    def given_dtype(self) -> np.dtype:
        return self.dtype if self.stored is None else self.stored

    def rows(self, indices: Array) -> Array:
        return transposed(self.T.columns(indices)) if self.flipped else take(self.array, indices)

    def for_rows(self, indices: Array, measure: Callable[[Operator], State]) -> State:
        if may_be_sharded():
            return super().for_rows(indices, measure)
        m, n = self.shape
        groups, size = even_blocks(len(indices), max(m // 16, _IN_CACHE // n, 1))
        parts = lax.map(lambda some: measure(self._part(some)), jnp.resize(indices, (groups, size)))
        return jax.tree.map(
            lambda x: jnp.moveaxis(x, 0, -2).reshape(*x.shape[1:-1], -1)[..., : len(indices)], parts
        )

    def _part(self, rows: Array) -> Dense:
        unit, norms, _ = self.measured
        if self.flipped:
            return Dense.in_unit(self.T.columns(rows), unit).T
        part = Dense.in_unit(self.rows(rows), unit)
        return Dense(part.array, part.measured._replace(rows=take(norms, rows)))

    def diagonal(self) -> Array:
        return jnp.diagonal(self.array)

    def misfit(self, left: Array, right: Array, *, thorough: bool) -> Misfit:
        left, right = (right.T, left.T) if self.flipped else (left, right)
        return Misfit(residual_energy(self.array, 1 / self.measured.unit, left, right), self.total)

    def to_dense(self) -> Array:
        return self.array.T if self.flipped else self.array

    def columns(self, indices: Array) -> Array:
        if self.flipped:
            return super().columns(indices)
        # On its own, XLA gathers column by column. Fused into a concatenation, the gather runs
        # along the rows, which is twice as quick.
        halves = [take(self.array, half, 1) for half in jnp.array_split(indices, 2)]
        return jnp.concatenate(halves, axis=1)

    def coordinates(self, basis: Array) -> Array:
        return self._times(basis.conj())

    def premultiply(self, X: Array) -> Array:
        if not self.flipped:
            # Under vmap, an X shared by the batch would make XLA copy A. So let X depend on A.
            X = jnp.where(jnp.isnan(self.array[:1, :1]), 0, lax.optimization_barrier(X))
        return self._times(X)

    def _times(self, X: Array) -> Array:
        X = X.astype(self.dtype)
        if self.flipped:
            return transposed(accurate_product(self.array, transposed(X)))
        return accurate_product(X, self.array)

    def premultiply_sparse(self, S: SparseRows, then: Array | None = None) -> Array:
        def by_product() -> Array:
            return Operator.premultiply_sparse(self, S, then)

        def by_gathering() -> Array:
            SA = sum_rows(S, self.array)
            return SA if then is None else then.astype(self.dtype) @ SA

        # All routes apply the same matrix, so the choice affects only speed.
        if may_be_sharded() or (self.flipped and then is not None):
            return by_product()
        if self.flipped:
            return transposed(sum_columns(S, self.array))
        return lax.platform_dependent(tpu=by_product, default=by_gathering)
