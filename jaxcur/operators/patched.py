"""An array that is altered as it is read: padding erased, gaps filled or means subtracted."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcur.base import xla
from jaxcur.base.numerics import even_blocks, scale_of, squared_norm
from jaxcur.base.pytree import pytree, static
from jaxcur.base.xla import full_precision, may_be_sharded, take, window
from jaxcur.linalg.random import SparseEmbedding
from jaxcur.operators.dense import as_operator, with_scale
from jaxcur.operators.operator import Access, Energies, Reader

_STRIP = 2**20  # numbers that are altered at a time

Step = Callable[[Array, Any, Any], tuple[Any, Any]]
"""Takes a strip of rows, the number of the first and an operand. Gives a term of a sum over the
strips, and results with one row for each of the strip's."""


@pytree
class Patch:
    """`where(valid, where(observed, array, left @ right) - outer(u, v), 0)`, never held whole.

    Attributes:
        valid: masks of the rows and of the columns.
        fill: (left, right).
        offset: (u, v).
    """

    array: Array
    valid: tuple[Array, Array] | None = None
    observed: Array | None = None
    fill: tuple[Array, Array] | None = None
    offset: tuple[Array, Array] | None = None

    def part(self, pick: Callable[[Array, int], Array], axis: int = 0) -> Array:
        """Some rows or columns. `pick(X, axis)` takes them from any array."""

        def picked(pair: tuple[Array, Array]) -> tuple[Array, Array]:
            down, across = pair
            return (down, pick(across, across.ndim - 1)) if axis else (pick(down, 0), across)

        X = pick(self.array, axis)
        if self.observed is not None:
            gaps = 0 if self.fill is None else jnp.matmul(*picked(self.fill))
            X = jnp.where(pick(self.observed, axis), X, gaps)
        if self.offset is not None:
            X -= jnp.outer(*picked(self.offset))
        if self.valid is not None:
            rows, cols = picked(self.valid)
            X = jnp.where(rows[:, None] & cols, X, 0)
        return X

    def whole(self) -> Array:
        return self.part(lambda X, _: X)

    def fold(self, step: Step, operand: Any = None) -> tuple[Any, Any]:
        """One pass. A row of zeros must add nothing to the sum."""
        return _fold(step, self, operand)

    def open(self, dtype: np.dtype) -> Reader:
        if self.array.size <= _STRIP:  # it is no more than one strip
            return dataclasses.replace(as_operator(self.whole()).reader, dtype=dtype)  # type: ignore[type-var]
        scale = self.scale()
        columns, rows = self.fold(_energies, scale)
        return Patched(self, scale, Energies.of(rows, columns), dtype)

    def scale(self) -> Array:
        return scale_of(lax.stop_gradient(self).fold(lambda X, *_: (None, abs(X).max(1)))[1])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _fold(step: Step, A: Patch, operand: Any) -> tuple[Any, Any]:
    m, n = A.array.shape
    strips, height = even_blocks(m, max(_STRIP // n, 16))
    if strips == 1 or may_be_sharded():
        return step(A.whole(), 0, operand)

    def on_strip(i: Array) -> tuple[Array, Any]:
        # The last strip slides back to fit, so it blanks the rows that were already counted.
        start = jnp.minimum(i * height, m - height)
        X = A.part(lambda X, axis: window(X, start, height, axis))
        new = start + jnp.arange(height) >= i * height
        term, rows = step(jnp.where(new[:, None], X, 0), start, operand)
        return start, (term, jax.tree.map(lambda x: jnp.where(new, x.T, 0).T, rows))

    def add(i: Array, totals: tuple[Any, Any]) -> tuple[Any, Any]:
        start, (term, rows) = on_strip(i)

        def written(total: Array, new: Array) -> Array:
            new += window(total, start, height)
            return lax.dynamic_update_slice_in_dim(total, new, start, 0)

        return jax.tree.map(jnp.add, totals[0], term), jax.tree.map(written, totals[1], rows)

    term, rows = jax.eval_shape(on_strip, jnp.int32(0))[1]
    zeros = (
        jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), term),
        jax.tree.map(lambda x: jnp.zeros((m, *x.shape[1:]), x.dtype), rows),
    )
    return xla.fori_loop(strips, add, zeros)


@_fold.defjvp
@full_precision()
def _fold_jvp(step: Step, primals: Any, tangents: Any) -> Any:
    # The loop's own transpose would build an m x n array in every step.
    return jax.jvp(lambda A, operand: step(A.whole(), 0, operand), primals, tangents)


def _energies(X: Array, start: Any, scale: Array) -> tuple[Array, Array]:
    return squared_norm(X / scale, 0), squared_norm(X / scale, 1)


def combine_rows(X: Array, start: Any, weights: Array) -> tuple[Array, None]:
    """The step for `weights @ A`."""
    return xla.matmul(window(weights, start, len(X), 1), X), None


def combine_columns(X: Array, start: Any, weights: Array) -> tuple[None, Array]:
    """The step for `A @ weights`."""
    return None, xla.matmul(X, weights)


def _sketch(X: Array, start: Any, S: SparseEmbedding) -> tuple[Array, None]:
    return with_scale(X).reader.sparse_product(S.for_rows(start, len(X)), None, False), None


@pytree
class Patched(Reader):
    """Each product is one pass over a `Patch`."""

    patch: Patch
    scale: Array
    energies: Energies
    dtype: np.dtype = static()

    access: ClassVar[Access] = Access.ARRAY
    row_major: ClassVar[bool] = True

    @property
    def shape(self) -> tuple[int, ...]:
        return self.patch.array.shape

    def product(self, X: Array, transposed: bool, shared: bool = False) -> Array:
        if transposed:
            return self.patch.fold(combine_columns, X.T)[1].T
        return self.patch.fold(combine_rows, X)[0]

    def sparse_product(self, S: SparseEmbedding, then: Array | None, transposed: bool) -> Array:
        if transposed:
            return super().sparse_product(S, then, transposed)
        SA = self.patch.fold(_sketch, S)[0]
        return SA if then is None else then.astype(SA.dtype) @ SA

    def rows(self, indices: Array, transposed: bool) -> Array:
        X = self.patch.part(lambda X, axis: take(X, indices, axis), int(transposed))
        return X.T if transposed else X

    def to_dense(self, transposed: bool) -> Array:
        return self.patch.whole().T if transposed else self.patch.whole()

    def squared_residual(self, scale: Array, left: Array, right: Array) -> Array:
        return squared_misfit(self.patch, scale, left, right)


def misfit(X: Array, start: Any, operand: Any) -> tuple[None, Array]:
    """The step for each row's part of `squared_misfit`."""
    scale, left, right, where = operand
    E = X / scale - window(left, start, len(X)) @ right
    return None, squared_norm(E if where is None else E * window(where, start, len(X)), 1)


def squared_misfit(A: Patch, scale: Array, left: Array, right: Array, where: Any = None) -> Array:
    """||A / scale - left @ right||_F^2, over the entries that `where` marks or else over all."""
    return A.fold(misfit, (scale, left, right, where))[1].sum()
