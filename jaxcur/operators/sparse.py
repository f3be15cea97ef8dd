"""A matrix held as a list of its nonzero entries."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcur.base.numerics import epsilon, working_dtype
from jaxcur.base.pytree import pytree, static
from jaxcur.linalg.basics import adjoint, rarely, squared, take, transposed, unit_of
from jaxcur.linalg.norms import Energies
from jaxcur.linalg.sparse_rows import SparseRows
from jaxcur.linalg.triplets import add_at, merge_repeats, triplet_product
from jaxcur.operators.operator import Access, Operator, Source
from jaxcur.operators.probes import Misfit


@pytree
class Triplets(Source):
    """A[rows, cols] += data, with any batch axes first. An index past the end marks padding."""

    data: Array
    rows: Array
    cols: Array
    shape: tuple[int, ...] = static()
    unique: bool = static()

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return self.data.dtype

    def opened(self) -> Operator:
        m, n = self.shape[-2:]
        data = self.data.astype(working_dtype(self.dtype))
        data = jnp.where((self.rows < m) & (self.cols < n), data, 0)
        rows, cols = (x.astype(jnp.int32) for x in (self.rows, self.cols))
        if not self.unique:
            data = merge_repeats(data, rows, cols, (m, n))
        rows, cols, unit = jnp.minimum(rows, m - 1) % m, jnp.minimum(cols, n - 1) % n, unit_of(data)
        squares = squared(data / unit)
        norms = Energies(unit, add_at((m,), (rows,), squares), add_at((n,), (cols,), squares))
        return _Sparse(data, rows, cols, norms, self.dtype)


@pytree
class _Sparse(Operator):
    data: Array
    in_rows: Array
    in_cols: Array
    measured: Energies
    stored: np.dtype = static()

    @property
    def access(self) -> Access:
        return Access.PRODUCTS

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.measured.rows), len(self.measured.columns)

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    @property
    def given_dtype(self) -> np.dtype:
        return self.stored if jnp.issubdtype(self.stored, jnp.inexact) else self.dtype

    @property
    def T(self) -> _Sparse:
        return _Sparse(self.data, self.in_cols, self.in_rows, self.measured.T, self.stored)

    @property
    def energies(self) -> Energies:
        return self.measured

    def rows(self, indices: Array) -> Array:
        (m, n), count = self.shape, len(indices)
        slots = jnp.full(m, count, jnp.int32).at[indices].set(jnp.arange(count, dtype=jnp.int32))
        once = add_at((count, n), (take(slots, self.in_rows), self.in_cols), self.data)
        return take(once, take(slots, indices))  # an index that repeats has one slot

    def diagonal(self) -> Array:
        return add_at(self.shape[:1], (self.in_rows,), self.data * (self.in_rows == self.in_cols))

    def premultiply(self, X: Array) -> Array:
        tall = transposed(X.astype(self.dtype))
        return transposed(
            triplet_product(self.data, self.in_cols, self.in_rows, self.shape[1], tall)
        )

    def premultiply_sparse(self, S: SparseRows, then: Array | None = None) -> Array:
        SA = jnp.zeros((S.size, self.shape[1]), self.dtype)
        for targets, weights in zip(*S.by_column(self.shape[0]), strict=True):
            at = SA.at[take(targets, self.in_rows), self.in_cols]
            SA = at.add(take(weights, self.in_rows) * self.data, mode="promise_in_bounds")
        return SA if then is None else then.astype(self.dtype) @ SA

    def misfit(self, left: Array, right: Array, *, thorough: bool) -> Misfit:
        """By expanding the square, whose derivative is accurate even where its value cancels."""
        unit, total = self.measured.unit, self.measured.rows.sum()
        shared = jnp.vdot(right, self.coordinates(left.T) / unit).real
        missed = total - 2 * shared + jnp.vdot(adjoint(left) @ left, right @ adjoint(right)).real
        fixed, rough, *factors = jax.lax.stop_gradient((self, missed, left, right))

        def probed(state: tuple[Array, Array]) -> tuple[Array, Array]:
            found = Operator.misfit(fixed, factors[0] + state[1], factors[1], thorough=thorough)
            return found.missed, found.doubt + state[1]

        value, doubt = rarely(rough < 3e4 * epsilon(total) * total, probed, (rough, 0 * rough))
        return Misfit(value + (missed - rough), total, doubt)
