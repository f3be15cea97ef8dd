"""A matrix held as one array, on one device or sharded over several."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcur.base.numerics import working_dtype
from jaxcur.base.pytree import pytree, static
from jaxcur.linalg.basics import take, transposed
from jaxcur.linalg.norms import Energies, energies
from jaxcur.linalg.sparse_rows import SparseRows, sum_rows
from jaxcur.operators.operator import Operator


@pytree
class Dense(Operator):
    """Reads `array` in place: it is never scaled, transposed or gathered from its shards."""

    array: Array
    measured: Energies
    flipped: bool = static(default=False)

    @classmethod
    def of(cls, array: Array) -> Dense:
        """Wrap an array. Under jit, norms that go unused are never computed."""
        array = array.astype(working_dtype(array.dtype))
        return cls(array, energies(array))

    @property
    def shape(self) -> tuple[int, int]:
        m, n = self.array.shape
        return (n, m) if self.flipped else (m, n)

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    @property
    def T(self) -> Dense:
        return dataclasses.replace(self, flipped=not self.flipped)

    @property
    def energies(self) -> Energies:
        unit, rows, columns = self.measured
        return Energies(unit, columns, rows) if self.flipped else self.measured

    def rows(self, indices: Array) -> Array:
        return transposed(self.T.columns(indices)) if self.flipped else take(self.array, indices)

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
        X = basis.conj().astype(self.dtype)
        return transposed(self.array @ transposed(X)) if self.flipped else X @ self.array

    def premultiply(self, X: Array) -> Array:
        if not self.flipped:
            # Under vmap, an X shared by the batch would make XLA copy A. So let X depend on A.
            X = jnp.where(jnp.isnan(self.array[:1, :1]), 0, X)
        return self.coordinates(X.conj())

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
