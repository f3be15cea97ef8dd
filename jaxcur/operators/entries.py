"""A matrix known only entry by entry, of which a few rows and columns are ever read."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcur.base.checks import as_shape
from jaxcur.base.numerics import (
    even_blocks,
    jax_dtype,
    real_dot,
    scale_of,
    squared_norm,
    working_dtype,
)
from jaxcur.base.pytree import pytree, static
from jaxcur.base.status import ErrorKind
from jaxcur.base.xla import row_products
from jaxcur.linalg.cross import Reads, adaptive_cross, interpolating_factors, repair_cross
from jaxcur.linalg.orthonormal import orthonormalize
from jaxcur.linalg.random import random_indices
from jaxcur.operators.low_rank import LowRank
from jaxcur.operators.operator import Access, Energies, Reader, Source

_PROBES, _CHECKS = 8, 16


@pytree
class Entries(Source):
    """A matrix given by a JAX function of two scalar indices: `entry(params, i, j)` is A[i, j].

    Only O((m + n) rank) entries are evaluated, so an isolated one can be missed, and the reported
    error is `UNVERIFIED`. Results are differentiable in `params`, any pytree of arrays. The
    function is static: define it once, and pass what changes, and all large arrays, in `params`.

    Examples:
        >>> from jaxcur import cur
        >>> def gaussian(x, i, j):
        ...     return jnp.exp(-((x[i] - x[j]) ** 2))
        >>> d = cur(Entries(gaussian, (5000, 5000), jnp.float32, jnp.linspace(0, 1, 5000)), 6)
        >>> bool(d.info.rel_error < 1e-4)
        True
    """

    entry: Callable[[Any, Array, Array], Array] = static()
    shape: tuple[int, int] = static()
    dtype: Any = static()
    params: Any = None

    def __post_init__(self) -> None:
        if not callable(self.entry):
            raise TypeError("entry must be a function of (params, i, j).")
        vars(self).update(shape=as_shape(self.shape), dtype=jax_dtype(self.dtype))

    def open(self) -> Reader:
        A = _Sampled(self, None, None)
        rows, columns = (A.rows(A.check_sample(_PROBES, -1, t), t) for t in (False, True))
        scale = scale_of(jnp.concatenate([rows, columns], axis=1))
        norms = (
            squared_norm(X / scale, 0) * (size / _PROBES)
            for X, size in zip((columns, rows), self.shape[::-1], strict=True)
        )
        return _Sampled(self, scale, Energies.of(*norms))


@pytree
class _Sampled(Reader):
    """Its norms are estimated from a few rows and columns."""

    source: Entries
    scale: Any
    energies: Any
    repairs: Array | int = 0  # each repair of a cross approximation uses up one check sample

    access: ClassVar[Access] = Access.ENTRIES
    error_kind: ClassVar[ErrorKind] = ErrorKind.UNVERIFIED

    @property
    def shape(self) -> tuple[int, int]:
        return self.source.shape

    @property
    def dtype(self) -> np.dtype:
        return working_dtype(self.source.dtype)

    def _entry(self, i: Array, j: Array) -> Array:
        value = jnp.asarray(self.source.entry(self.source.params, i, j))
        if value.shape:
            raise ValueError(f"entry must return a scalar, got shape {value.shape}.")
        if jnp.iscomplexobj(value) and self.dtype.kind != "c":
            raise TypeError(f"entry returned a complex number, but dtype is {self.dtype}.")
        return value.astype(self.dtype)

    def block(self, rows: Array, cols: Array, transposed: bool = False) -> Array:
        entry = (lambda j, i: self._entry(i, j)) if transposed else self._entry
        return jax.vmap(jax.vmap(entry, (None, 0)), (0, None))(rows, cols)

    def rows(self, indices: Array, transposed: bool) -> Array:
        every = jnp.arange(self.shape[not transposed], dtype=jnp.int32)
        few = jax.checkpoint(lambda indices: self.block(indices, every, transposed))
        # A few at a time, since the work for an entry can take far more memory than its value.
        steps, size = even_blocks(len(indices), 4)
        grouped = jnp.resize(indices.astype(jnp.int32), (steps, size))
        return lax.map(few, grouped).reshape(steps * size, -1)[: len(indices)]

    def diagonal(self) -> Array:
        return jax.vmap(self._entry)(*2 * [jnp.arange(self.shape[0], dtype=jnp.int32)])

    def product(self, X: Array, transposed: bool, shared: bool = False) -> Array:
        raise TypeError(
            "A product would evaluate every entry of A. Use cur, and multiply by its result."
        )

    def masked(self, rows: Array, cols: Array) -> Reader:
        inner = self.source.entry

        def entry(params: Any, i: Array, j: Array) -> Array:
            own, rows, cols, (safe_i, safe_j) = params  # padding could put NaN into a derivative
            value = inner(own, jnp.where(rows[i], i, safe_i), jnp.where(cols[j], j, safe_j))
            return jnp.where(rows[i] & cols[j], value, 0)

        safe = [jnp.argmax(mask).astype(jnp.int32) for mask in (rows, cols)]
        return Entries(entry, self.shape, self.dtype, (self.source.params, rows, cols, safe)).open()

    def check_sample(self, count: int, draw: Array | int, transposed: bool) -> Array:
        """The rows on which an approximation's error is estimated."""
        stream = 7 + 64 * (2 * (draw + 1 + 64 * self.repairs) + transposed)
        return random_indices(None, stream, count, self.shape[transposed])

    def with_products(self, rank: int, key: Array | None) -> Reader:
        size, sampled = rank + rank // 4 + 8, self
        if min(self.shape) <= max(2 * size, 64):  # all of A is no more than a cross would read
            left, right = _exact_factors(self.to_dense(False))
        else:
            rows, cols, repairs = lax.stop_gradient(self)._checked_cross(rank, size, key)
            left, right = interpolating_factors(self.rows(cols, True), self.rows(rows, False), rows)
            sampled = dataclasses.replace(self, repairs=repairs)
        scale = scale_of(right)
        X = right / scale
        by_row = jnp.maximum(real_dot(left, row_products(X, X).conj() @ left), 0)
        by_column = squared_norm(X, 0)
        return _Approximated(
            left, right, scale, Energies(by_row, by_column, by_column.sum()), sampled
        )

    def _checked_cross(self, rank: int, size: int, key: Array | None) -> tuple[Array, Array, Array]:
        """A cross that passes the check on the sample from which its error will be reported."""

        def sample(repairs: Array) -> list[Array]:
            A = dataclasses.replace(self, repairs=repairs)
            return [A.check_sample(_CHECKS, 0, transposed) for transposed in (False, True)]

        reads = Reads(lambda i: self.rows(i, False), lambda j: self.rows(j, True), self.block)
        cross = adaptive_cross(reads, self.shape, self.dtype, size, key)
        return repair_cross(reads, cross, rank, sample)


def _exact_factors(X: Array) -> tuple[Array, Array]:
    if len(X) <= X.shape[1]:
        return jnp.eye(len(X), dtype=X.dtype), X
    basis = orthonormalize(X.T).vectors
    return basis, basis.conj() @ X + (0 * X).sum()


@pytree
class _Approximated(LowRank):
    """The products and norms of a cross approximation, but the true rows."""

    sampled: _Sampled

    error_kind: ClassVar[ErrorKind] = ErrorKind.UNVERIFIED

    def rows(self, indices: Array, transposed: bool) -> Array:
        return self.sampled.rows(indices, transposed)

    def check_sample(self, count: int, draw: Array | int, transposed: bool) -> Array:
        return self.sampled.check_sample(count, draw, transposed)
