"""A matrix held as a list of its nonzero entries."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcur.base.numerics import CANCELS, epsilon, jax_dtype, working_dtype
from jaxcur.base.pytree import pytree, static
from jaxcur.linalg.basics import inner, rarely, squared, take, unit_of
from jaxcur.linalg.norms import Energies
from jaxcur.linalg.products import product_energy, transposed
from jaxcur.linalg.sparse_rows import SparseRows
from jaxcur.linalg.triplets import (
    Compressed,
    Lines,
    add_at,
    merge_repeats,
    padded_length,
    triplet_product,
)
from jaxcur.operators.operator import Access, Operator, Source
from jaxcur.operators.probes import Misfit


@pytree
class Triplets(Source):
    """A[rows, cols] += data, with any batch axes first.

    Attributes:
        compressed: A and its transpose again, if SciPy has prepared them. Each entry is then listed
            once, and zeros fill the list to its `padded_length`. Otherwise entries may repeat, and
            an index past the end marks padding.
    """

    data: Array
    rows: Array
    cols: Array
    shape: tuple[int, ...] = static()
    compressed: tuple[Compressed, Compressed] | None = None

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    def opened(self) -> Operator:
        m, n = self.shape[-2:]
        data = self.data.astype(working_dtype(self.dtype))
        rows, cols = self.rows.astype(jnp.int32), self.cols.astype(jnp.int32)
        if self.compressed is None:
            data = jnp.where((rows < m) & (cols < n), data, 0)
            rows, cols = jnp.where(rows < 0, rows + m, rows), jnp.where(cols < 0, cols + n, cols)
            data = merge_repeats(data, rows, cols, m)
            parts = data, jnp.clip(rows, 0, m - 1), jnp.clip(cols, 0, n - 1)
            padding = (0, padded_length(len(data)) - len(data))
            data, rows, cols = lax.optimization_barrier([jnp.pad(x, padding) for x in parts])
        unit = unit_of(data)
        squares = squared(data / unit)
        compressed = self.compressed or (None, None)
        short = [known is not None and known.owners is None for known in compressed]
        in_rows = Lines.of(rows, m, 0 if short[0] else n)
        in_cols = Lines.of(cols, n, 0 if short[1] else m)
        norms = Energies(unit, in_rows.totals(squares, m), in_cols.totals(squares, n))
        return _Sparse(data, in_rows, in_cols, compressed, norms, self.dtype)


@pytree
class _Sparse(Operator):
    data: Array
    in_rows: Lines
    in_cols: Lines
    compressed: tuple[Compressed | None, Compressed | None]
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
        return jax_dtype(self.stored)

    @property
    def T(self) -> _Sparse:
        return _Sparse(
            self.data,
            self.in_cols,
            self.in_rows,
            self.compressed[::-1],
            self.measured.T,
            self.stored,
        )

    @property
    def energies(self) -> Energies:
        return self.measured

    @property
    def _indices(self) -> tuple[Array, Array]:
        return self.in_rows.indices, self.in_cols.indices

    def rows(self, indices: Array) -> Array:
        (m, n), count = self.shape, len(indices)
        slots = jnp.full(m, count, jnp.int32).at[indices].set(jnp.arange(count, dtype=jnp.int32))
        rows, cols = self._indices
        once = add_at((count, n), (take(slots, rows), cols), self.data)
        return take(once, take(slots, indices))  # an index that repeats has one slot

    def diagonal(self) -> Array:
        rows, cols = self._indices
        return add_at(self.shape[:1], (rows,), self.data * (rows == cols))

    def premultiply(self, X: Array) -> Array:
        tall, same = transposed(X.astype(self.dtype)), self.compressed[1]
        same = same and same._replace(data=same.data.astype(self.dtype))
        listed = self.data, self.in_cols, self.in_rows.indices
        return transposed(triplet_product(*listed, self.shape[1], tall, same))

    def premultiply_sparse(self, S: SparseRows, then: Array | None = None) -> Array:
        SA, (rows, cols) = jnp.zeros((S.size, self.shape[1]), self.dtype), self._indices
        for targets, weights in zip(*S.by_column(self.shape[0]), strict=True):
            SA += add_at(SA.shape, (take(targets, rows), cols), take(weights, rows) * self.data)
        return SA if then is None else then.astype(self.dtype) @ SA

    def misfit(self, left: Array, right: Array, *, thorough: bool) -> Misfit:
        """By expanding the square, whose derivative is accurate even where its value cancels."""
        unit, total = self.measured.unit, self.total
        shared = inner(right, self.coordinates(left.T) / unit).sum()
        missed = total - 2 * shared + product_energy(left, right)
        fixed, rough, *factors = lax.stop_gradient((self, missed, left, right))

        # The zero in the state keeps XLA from hoisting the probes out, and always running them.
        def probed(state: tuple[Array, Array]) -> tuple[Array, Array]:
            found = Operator.misfit(fixed, factors[0] + state[1], factors[1], thorough=thorough)
            return found.missed, found.doubt + state[1]

        value, doubt = rarely(rough < CANCELS * epsilon(total) * total, probed, (rough, 0 * rough))
        return Misfit(value + (missed - rough), total, doubt)
