"""Passes over an array on disk. What one pass can find out in passing saves another."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcur.base.checks import check_range
from jaxcur.linalg.norms import Energies
from jaxcur.operators.dense import Dense

_measure = jax.jit(lambda block: Dense.of(block).energies)


class Reader:
    """Reads blocks of `height` rows as `dtype`, and remembers their norms and what it gathered."""

    def __init__(self, array: Any, dtype: np.dtype, height: int, progress: bool) -> None:
        self.array, self.dtype, self.height, self.progress = array, dtype, height, progress
        self._passes, self._peak = 0, 0.0
        self.sketch: Array | None = None
        self._energies: Energies | None = None
        self._gathered: tuple[list[int], Array] | None = None

    def fold(self, step: Callable[[Any, Array, int, Any], Any], total: Any, operand: Any) -> Any:
        """One pass of `total = step(total, block, start, operand)`."""
        norms = []
        for start, host in self._blocks(self._loaded):
            block = jax.device_put(host)
            if self._energies is None:
                measuring = _measure(block)
            total = jax.block_until_ready(step(total, block, start, operand))
            if self._energies is None:
                norms.append(jax.device_get(measuring))
        if self._energies is None:
            check_range(self._peak, self.dtype, "A")
            self._energies = _joined(norms)
        return total

    def energies(self) -> Energies:
        """Free after the first pass."""
        if self._energies is None:
            self.fold(lambda *_: None, None, None)
        return self._energies  # type: ignore[return-value]

    def rows(self, indices: np.ndarray) -> Array:
        """A[indices], one row at a time, which any array allows."""
        return jnp.asarray(
            np.concatenate([self._cast(self.array[i : i + 1]) for i in indices.tolist()])
        )

    def columns(self, indices: np.ndarray) -> Array:
        """A[:, indices].T: a pass, unless the last such pass had them all."""
        wanted = indices.tolist()
        if self._gathered is None or not set(wanted) <= set(self._gathered[0]):
            Ct = np.empty((len(wanted), self.array.shape[0]), self.dtype)
            for start, part in self._blocks(lambda block: np.take(np.asarray(block), indices, 1)):
                Ct[:, start : start + len(part)] = self._cast(part).T
            self._gathered = wanted, jnp.asarray(Ct)
        known, found = self._gathered
        return found if known == wanted else found[np.array([known.index(j) for j in wanted])]

    def _cast(self, part: Any) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.asarray(part).astype(self.dtype, copy=False)

    def _loaded(self, block: Any) -> np.ndarray:
        block = np.asarray(block)
        if self._energies is None and block.itemsize > self.dtype.itemsize:
            self._peak = max(self._peak, float(abs(block).max()))
        block = np.ascontiguousarray(self._cast(block))
        block.reshape(-1).view(np.uint8)[::4096].max()  # a memory map reads a page when touched
        return block

    def _blocks(self, prepare: Callable[[Any], np.ndarray]) -> Iterator[tuple[int, np.ndarray]]:
        """Each block is read by another thread while the one before it is in use."""
        from tqdm import tqdm

        self._passes += 1
        m = self.array.shape[0]
        options: dict[str, Any] = {"delay": 1, "leave": False, "disable": not self.progress}
        bar = tqdm(desc=f"pass {self._passes}", total=m, unit="row", unit_scale=True, **options)

        def read(start: int) -> np.ndarray:
            return prepare(self.array[start : min(start + self.height, m)])

        with bar, ThreadPoolExecutor(1) as thread:
            coming = thread.submit(read, 0)
            for start in range(0, m, self.height):
                block = coming.result()
                if start + self.height < m:
                    coming = thread.submit(read, start + self.height)
                yield start, block
                bar.update(len(block))


def _joined(blocks: list[Any]) -> Energies:
    """The norms of the whole, in the largest unit of a block that is not zero."""
    unit = max((norms.unit for norms in blocks if norms.rows.any()), default=blocks[0].unit)
    scales = [(min(norms.unit, unit) / unit) ** 2 for norms in blocks]
    rows = np.concatenate([norms.rows * s for norms, s in zip(blocks, scales, strict=True)])
    columns = sum(norms.columns * s for norms, s in zip(blocks, scales, strict=True))
    return Energies(*map(jnp.asarray, (unit, rows, columns)))
