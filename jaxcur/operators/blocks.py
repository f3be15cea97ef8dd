"""A matrix too large for memory, read in blocks of rows."""

from __future__ import annotations

import copy
import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcur.base.checks import as_count, as_shape, check_numeric
from jaxcur.base.numerics import jax_dtype, working_dtype
from jaxcur.base.pytree import pytree, static
from jaxcur.linalg.basics import energy
from jaxcur.linalg.norms import Energies
from jaxcur.linalg.sparse_rows import SparseRows
from jaxcur.operators.dense import Dense
from jaxcur.operators.operator import Access, Flippable, Source
from jaxcur.operators.probes import Misfit
from jaxcur.operators.reader import Reader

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
        self._reader: Reader | None = None

    def opened(self) -> _Passes:
        return _Passes(self._reader or Reader(self.array, self.dtype, self.rows, self.progress))

    def kept_open(self) -> Blocks:
        """A copy that remembers what it has read, from one step of a driver to the next."""
        kept = copy.copy(self)
        kept._reader = self.opened().reader
        return kept


@pytree
class _Passes(Flippable):
    """Each product is one pass, in which a block is a `Dense` matrix."""

    reader: Reader = static()
    flipped: bool = static(default=False)

    access: ClassVar[Access] = Access.FEW_PASSES

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.reader.array.shape

    @property
    def dtype(self) -> np.dtype:
        return working_dtype(self.reader.dtype)

    @property
    def given_dtype(self) -> np.dtype:
        return self.reader.dtype

    @property
    def measured(self) -> Energies:
        return self.reader.energies()

    def rows(self, indices: Array) -> Array:
        read = self.reader.columns if self.flipped else self.reader.rows
        return read(np.asarray(indices)).astype(self.dtype)

    def premultiply(self, X: Array) -> Array:
        start = jnp.zeros((len(X), self.shape[1]), self.dtype)
        return self.reader.fold(_set_product if self.flipped else _add_product, start, X)

    def premultiply_sparse(self, S: SparseRows, then: Array | None = None) -> Array:
        if self.flipped:
            return super().premultiply_sparse(S, then)
        SA = self.reader.fold(_add_sketch, jnp.zeros((S.size, self.shape[1]), self.dtype), S)
        self.reader.sketch = SA
        return SA if then is None else then.astype(self.dtype) @ SA

    def known_sketch(self, height: int) -> Array | None:
        kept = self.reader.sketch
        return None if self.flipped or kept is None or len(kept) < height else kept

    def misfit(self, left: Array, right: Array, *, thorough: bool) -> Misfit:
        left, right = (right.T, left.T) if self.flipped else (left, right)
        unit = self.measured.unit
        return Misfit(self.reader.fold(_add_misfit, 0 * unit, (unit, left, right)), self.total)


_in_place = functools.partial(jax.jit, donate_argnums=0)


@_in_place
def _add_product(total: Array, block: Array, start: int, X: Array) -> Array:
    return total + Dense.of(block).premultiply(lax.dynamic_slice_in_dim(X, start, len(block), 1))


@_in_place
def _set_product(total: Array, block: Array, start: int, X: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(total, Dense.of(block).T.premultiply(X), start, 1)


@_in_place
def _add_sketch(total: Array, block: Array, start: int, S: SparseRows) -> Array:
    return total + Dense.of(block).premultiply_sparse(S.for_rows(start, len(block)))


@_in_place
def _add_misfit(total: Array, block: Array, start: int, known: tuple[Array, ...]) -> Array:
    unit, left, right = known
    predicted = lax.dynamic_slice_in_dim(left, start, len(block)) @ right
    return total + energy(block / unit - predicted)
