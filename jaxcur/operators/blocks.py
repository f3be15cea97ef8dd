"""A matrix too large for memory, read in blocks of rows."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcur.base.checks import as_count, as_shape, check_numeric, check_unmasked
from jaxcur.base.numerics import jax_dtype, squared_norm, working_dtype
from jaxcur.base.programs import jit
from jaxcur.base.pytree import pytree, static
from jaxcur.base.xla import window
from jaxcur.linalg.random import SparseEmbedding
from jaxcur.operators.dense import as_operator
from jaxcur.operators.file import File
from jaxcur.operators.operator import Access, Reader, Source

BLOCK_BYTES = 2**24


class Blocks(Source):
    """An array that gives `array[start:stop]` as NumPy's would: a memory map, h5py's or zarr's.

    Such an array is wrapped for you if it is larger than one block. Do it yourself to set these.

    Args:
        rows: in one block; by default 16 MB of them, or the array's own chunks if those are larger.
        progress: whether a pass that takes over a second shows a bar.
    """

    on_host: ClassVar[bool] = True

    def __init__(self, array: Any, rows: int | None = None, *, progress: bool = True) -> None:
        check_numeric(array, np.dtype(array.dtype), "A")
        self.array, self.progress = array, progress
        self.shape, self.dtype = as_shape(array.shape, "A's shape"), jax_dtype(array.dtype)
        if rows is None:
            chunk = (getattr(array, "chunks", None) or (16,))[0]
            chunk = chunk if isinstance(chunk, int) else 16
            fitting = max(BLOCK_BYTES // (self.shape[1] * self.dtype.itemsize), 1)
            # A chunk is decoded whole, so blocks follow chunks unless those are far too large.
            rows = max(fitting // chunk, 1) * chunk if chunk <= 8 * fitting else fitting
        self.rows = min(as_count(rows, "rows"), self.shape[0])
        self._file: File | None = None

    def open(self) -> _OnDisk:
        return _OnDisk(self._file or File(self.array, self.dtype, self.rows, self.progress))

    def kept_open(self) -> Blocks:
        """A copy that remembers what it has read, from one step of a driver to the next."""
        kept = copy.copy(self)
        kept._file = self.open().file
        return kept


@pytree
class _OnDisk(Reader):
    """Each product is one pass, in which a block is a dense matrix."""

    file: File = static()

    access: ClassVar[Access] = Access.FEW_PASSES
    row_major: ClassVar[bool] = True

    shape = property(lambda self: self.file.array.shape)
    dtype = property(lambda self: self.file.dtype)
    scale = property(lambda self: self.file.norms()[0])
    energies = property(lambda self: self.file.norms()[1])

    def rows(self, indices: Array, transposed: bool) -> Array:
        read = self.file.columns if transposed else self.file.rows
        return read(np.asarray(indices)).astype(working_dtype(self.dtype))

    def product(self, X: Array, transposed: bool, shared: bool = False) -> Array:
        start = jnp.zeros((len(X), self.shape[not transposed]), X.dtype)
        return self.file.fold(_set_product if transposed else _add_product, start, X)

    def sparse_product(self, S: SparseEmbedding, then: Array | None, transposed: bool) -> Array:
        if transposed:
            return super().sparse_product(S, then, transposed)
        start = jnp.zeros((S.size, self.shape[1]), working_dtype(self.dtype))
        SA = self.file.sketch = self.file.fold(_add_sketch, start, S)
        return SA if then is None else then.astype(SA.dtype) @ SA

    def known_sketch(self, height: int, transposed: bool) -> Array | None:
        kept = self.file.sketch
        return None if transposed or kept is None or len(kept) < height else kept

    def squared_residual(self, scale: Array, left: Array, right: Array) -> Array:
        return self.file.fold(_add_residual, 0 * scale, (scale, left, right))

    def masked(self, rows: Array, cols: Array) -> Reader:
        down, across = np.asarray(rows), np.asarray(cols)
        return self._altered(lambda X, at: np.where(down[at, None] & across, X, 0), self.dtype)

    def minus(self, u: Array, v: Array) -> Reader:
        down, across = np.asarray(u), np.asarray(v)
        return self._altered(
            lambda X, at: X - np.outer(down[at], across), working_dtype(self.dtype)
        )

    def _altered(self, alter: Callable[[np.ndarray, slice], np.ndarray], dtype: Any) -> Reader:
        file = self.file
        return _OnDisk(File(_Altered(file.array, alter), dtype, file.height, file.progress))


class _Altered:
    """An array on disk, each of whose blocks goes through `alter(block, rows)`."""

    def __init__(self, array: Any, alter: Callable[[np.ndarray, slice], np.ndarray]) -> None:
        self.array, self.alter, self.shape = array, alter, array.shape

    def __getitem__(self, rows: slice) -> np.ndarray:
        block = np.asanyarray(self.array[rows])
        check_unmasked(block, "A")
        return self.alter(np.asarray(block), rows)


_in_place = functools.partial(jit, donate_argnums=0)


@_in_place
def _add_product(total: Array, block: Array, start: int, X: Array) -> Array:
    return total + as_operator(block).reader.product(window(X, start, len(block), 1), False)


@_in_place
def _set_product(total: Array, block: Array, start: int, X: Array) -> Array:
    product = as_operator(block).reader.product(X, True)
    return lax.dynamic_update_slice_in_dim(total, product, start, 1)


@_in_place
def _add_sketch(total: Array, block: Array, start: int, S: SparseEmbedding) -> Array:
    part = S.for_rows(start, len(block))
    return total + as_operator(block).reader.sparse_product(part, None, False)


@_in_place
def _add_residual(total: Array, block: Array, start: int, known: tuple[Array, ...]) -> Array:
    scale, left, right = known
    return total + squared_norm(block / scale - window(left, start, len(block)) @ right)
