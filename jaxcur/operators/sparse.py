"""A matrix held as a list of its nonzero entries."""

from __future__ import annotations

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcur.base.numerics import abs2, jax_dtype, scale_of, working_dtype
from jaxcur.base.pytree import pytree, static
from jaxcur.base.xla import matmul, stored, stored_transpose, take
from jaxcur.linalg.random import SparseEmbedding, sum_rows
from jaxcur.linalg.triplets import (
    Compressed,
    Lines,
    add_at,
    merge_repeats,
    padded_length,
    triplet_product,
)
from jaxcur.operators.operator import Energies, Reader, Source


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

    def open(self) -> Reader:
        m, n = self.shape[-2:]
        data = self.data.astype(working_dtype(self.dtype))
        rows, cols = self.rows.astype(jnp.int32), self.cols.astype(jnp.int32)
        if self.compressed is None:
            data = jnp.where((rows < m) & (cols < n), data, 0)
            rows, cols = jnp.where(rows < 0, rows + m, rows), jnp.where(cols < 0, cols + n, cols)
            data = merge_repeats(data, rows, cols, m)
            parts = data, jnp.clip(rows, 0, m - 1), jnp.clip(cols, 0, n - 1)
            padding = (0, padded_length(len(data)) - len(data))
            data, rows, cols = stored([jnp.pad(x, padding) for x in parts])
        scale = scale_of(data)
        squares = abs2(data / scale)
        compressed = self.compressed or (None, None)
        short = [known is not None and known.owners is None for known in compressed]
        lines = Lines.of(rows, m, 0 if short[0] else n), Lines.of(cols, n, 0 if short[1] else m)
        energies = Energies.of(lines[0].totals(squares, m), lines[1].totals(squares, n))
        return _Sparse(data, lines, compressed, scale, energies, jax_dtype(self.dtype))


@pytree
class _Sparse(Reader):
    """`lines` and `compressed` each describe A and then A.T."""

    data: Array
    lines: tuple[Lines, Lines]
    compressed: tuple[Compressed | None, Compressed | None]
    scale: Array
    energies: Energies
    dtype: np.dtype = static()

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.energies.rows), len(self.energies.columns)

    def _oriented(self, transposed: bool) -> tuple[int, int, Array, Array]:
        """The shape, and each entry's row and column."""
        step = -1 if transposed else 1
        (m, n), (rows, cols) = self.shape[::step], self.lines[::step]
        return m, n, rows.indices, cols.indices

    def rows(self, indices: Array, transposed: bool) -> Array:
        (m, n, rows, cols), count = self._oriented(transposed), len(indices)
        slots = jnp.full(m, count, jnp.int32).at[indices].set(jnp.arange(count, dtype=jnp.int32))
        once = add_at((count, n), (take(slots, rows), cols), self.data)
        return take(once, take(slots, indices))  # an index that repeats has one slot

    def diagonal(self) -> Array:
        m, _, rows, cols = self._oriented(False)
        return add_at((m,), (rows,), self.data * (rows == cols))

    def product(self, X: Array, transposed: bool, shared: bool = False) -> Array:
        (_, n, rows, _), same = self._oriented(transposed), self.compressed[not transposed]
        same = same and same._replace(data=same.data.astype(X.dtype))
        listed = self.data, self.lines[not transposed], rows
        return stored_transpose(triplet_product(*listed, n, stored_transpose(X), same))

    def sparse_product(self, S: SparseEmbedding, then: Array | None, transposed: bool) -> Array:
        m, n, rows, cols = self._oriented(transposed)
        SA = jnp.zeros((S.size, n), self.data.dtype)
        for targets, weights in zip(*S.by_column(m), strict=True):
            SA += add_at(SA.shape, (take(targets, rows), cols), take(weights, rows) * self.data)
        return SA if then is None else then.astype(SA.dtype) @ SA

    def masked(self, rows: Array, cols: Array) -> Reader:
        m, n, i, j = self._oriented(False)
        data = jnp.where(take(rows, i) & take(cols, j), self.data, 0)
        return dataclasses.replace(Triplets(data, i, j, (m, n)).open(), dtype=self.dtype)  # type: ignore[type-var]

    def minus(self, u: Array, v: Array) -> Reader:
        """The norms are summed entry by entry, since those of A and of the means could cancel."""
        (_, _, i, j), of_columns = self._oriented(False), u.dtype == bool
        x, y = (w.astype(self.data.dtype) if w.dtype == bool else w / self.scale for w in (u, v))
        data, means, present = self.data / self.scale, take(x, i) * take(y, j), self.data != 0
        # The second form is zero, but has the derivative of a stored zero.
        squares = jnp.where(present, abs2(data - means), -2 * (data * means.conj()).real)

        def energies(lines: Lines, own: Array, other: Array, at: Array) -> Array:
            covered = lines.totals(take(abs2(other), at) * present, len(own))
            rest = jnp.maximum(abs2(other).sum() - covered, 0)
            return lines.totals(squares, len(own)) + abs2(own) * rest

        rows, columns = energies(self.lines[0], x, y, j), energies(self.lines[1], y, x, i)
        total = (columns if of_columns else rows).sum()  # there, `rest` is an exact count
        return _Centred(self, u, v, self.scale, Energies(rows, columns, total))


@pytree
class _Centred(Reader):
    """sparse - outer(u, v)."""

    sparse: _Sparse
    u: Array
    v: Array
    scale: Array
    energies: Energies

    shape = property(lambda self: self.sparse.shape)
    dtype = property(lambda self: self.sparse.data.dtype)

    def _oriented(self, transposed: bool) -> tuple[Array, Array]:
        u, v = self.u.astype(self.dtype), self.v.astype(self.dtype)
        return (v, u) if transposed else (u, v)

    def rows(self, indices: Array, transposed: bool) -> Array:
        u, v = self._oriented(transposed)
        return self.sparse.rows(indices, transposed) - jnp.outer(take(u, indices), v)

    def product(self, X: Array, transposed: bool, shared: bool = False) -> Array:
        u, v = self._oriented(transposed)
        return self.sparse.product(X, transposed) - matmul(X, u[:, None]) * v

    def sparse_product(self, S: SparseEmbedding, then: Array | None, transposed: bool) -> Array:
        u, v = self._oriented(transposed)
        SA = self.sparse.sparse_product(S, None, transposed) - sum_rows(S, u[:, None]) * v
        return SA if then is None else then.astype(SA.dtype) @ SA
