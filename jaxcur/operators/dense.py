"""A matrix held as one array, on one device or sharded over several."""

from __future__ import annotations

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcur.base.numerics import jax_dtype, working_dtype
from jaxcur.base.pytree import pytree, static
from jaxcur.linalg.basics import take, transposed
from jaxcur.linalg.norms import Energies, energies, residual_energy
from jaxcur.linalg.sparse_rows import SparseRows, sum_rows
from jaxcur.operators.operator import Access, Operator
from jaxcur.operators.probes import Misfit


@pytree
class Dense(Operator):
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

    @property
    def shape(self) -> tuple[int, int]:
        m, n = self.array.shape
        return (n, m) if self.flipped else (m, n)

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    @property
    def given_dtype(self) -> np.dtype:
        return self.dtype if self.stored is None else self.stored

    @property
    def T(self) -> Dense:
        return dataclasses.replace(self, flipped=not self.flipped)

    @property
    def energies(self) -> Energies:
        return self.measured.T if self.flipped else self.measured

    def rows(self, indices: Array) -> Array:
        return transposed(self.T.columns(indices)) if self.flipped else take(self.array, indices)

    def diagonal(self) -> Array:
        return jnp.diagonal(self.array)

    def misfit(self, left: Array, right: Array, *, thorough: bool) -> Misfit:
        left, right = (right.T, left.T) if self.flipped else (left, right)
        unit, rows, _ = self.measured
        return Misfit(residual_energy(self.array, 1 / unit, left, right), rows.sum())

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
            X = jnp.where(jnp.isnan(self.array[:1, :1]), 0, X)
        return self._times(X)

    def _times(self, X: Array) -> Array:
        X = X.astype(self.dtype)
        return transposed(self.array @ transposed(X)) if self.flipped else X @ self.array

    def premultiply_sparse(self, S: SparseRows, then: Array | None = None) -> Array:
        def by_product() -> Array:
            return Operator.premultiply_sparse(self, S, then)

        def by_gathering() -> Array:
            SA = sum_rows(S, self.array)
            return SA if then is None else then.astype(self.dtype) @ SA

        # Gathering rows would move a sharded array between devices, and a tracer need not reveal
        # its sharding. Both routes apply the same matrix, so the choice affects only speed.
        if self.flipped or jax.device_count() > 1:
            return by_product()
        return lax.platform_dependent(tpu=by_product, default=by_gathering)
