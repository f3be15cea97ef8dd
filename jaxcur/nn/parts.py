"""Reading and writing the part of a weight that one layer uses, such as a third of a fused one."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcur.base.programs import jit
from jaxcur.nn.indices import Cut, Indices


class Part(NamedTuple):
    """A box in a weight that has been reshaped to one axis for each of its indices."""

    weight: int
    indices: tuple[int, ...]
    shape: tuple[int, ...]
    start: tuple[int, ...]
    size: tuple[int, ...]

    @classmethod
    def of(cls, graph: Indices, weight: int, cuts: Iterable[Cut] = ()) -> Part:
        """Return the smallest box that holds what these slices keep."""
        indices = graph.of(weight)
        shape = graph.shape(indices)
        start, stop = [0] * len(shape), list(shape)
        for cut in cuts:
            along = graph.split([cut.along])
            if along and all(indices.count(i) == 1 for i in along):
                kept = np.unravel_index(range(cut.start, cut.stop), graph.shape(along))
                for axis, positions in zip(map(indices.index, along), kept, strict=True):
                    start[axis], stop[axis] = int(positions.min()), int(positions.max()) + 1
        size = tuple(b - a for a, b in zip(start, stop, strict=True))
        return cls(weight, tuple(indices), shape, tuple(start), size)

    @property
    def box(self) -> tuple[slice, ...]:
        return tuple(slice(a, a + n) for a, n in zip(self.start, self.size, strict=True))

    @property
    def share(self) -> float:
        """The fraction of the weight that it holds."""
        return math.prod(self.size) / math.prod(self.shape)

    def _common(self, other: Part) -> int:
        boxes = zip(self.box, other.box, strict=True)
        return math.prod(max(min(a.stop, b.stop) - max(a.start, b.start), 0) for a, b in boxes)

    def overlaps(self, other: Part) -> bool:
        return self.weight == other.weight and self._common(other) > 0

    def contains(self, other: Part) -> bool:
        return self.weight == other.weight and self._common(other) == math.prod(other.size)

    def runs_over(self, indices: Sequence[int]) -> bool:
        """Whether these distinct indices are just the ones along which it has several entries."""
        own = [i for i, n in zip(self.indices, self.size, strict=True) if n > 1]
        whole = all(n in (1, full) for n, full in zip(self.size, self.shape, strict=True))
        return whole and sorted(own) == sorted(indices) == sorted(set(indices))

    def read(self, weights: Sequence[Array]) -> Array:
        return _read(weights[self.weight], self.start, self.shape, self.size)

    def write(self, weights: Weights, values: Any) -> None:
        weight = weights.owned(self.weight)
        weights[self.weight] = _write(weight, values, self.start, self.shape)

    def matrix(
        self, weights: Sequence[Array], rows: Sequence[int], columns: Sequence[int]
    ) -> Array:
        """Return it as a matrix whose sides run over these indices."""
        order = self._order([*rows, *columns])
        height = math.prod(self.shape[self.indices.index(i)] for i in rows)
        return self.read(weights).transpose(order).reshape(height, -1)

    def write_matrix(self, weights: Weights, matrix: Array, indices: Sequence[int]) -> None:
        """The inverse of `matrix`, where `indices` are the rows' and then the columns'."""
        order = self._order(indices)
        values = matrix.reshape([self.size[axis] for axis in order])
        self.write(weights, values.transpose(np.argsort(order).tolist()))

    def _order(self, indices: Sequence[int]) -> list[int]:
        order = [self.indices.index(i) for i in indices]
        return order + [axis for axis in range(len(self.shape)) if axis not in order]


class Weights(list[Any]):
    """A list of weights that copies an array before the first change to it, and only then."""

    def __init__(self, weights: Iterable[Any]):
        super().__init__(weights)
        self._given = list(self)

    def owned(self, i: int) -> Array:
        """Return weight i in memory that may be overwritten."""
        return jnp.copy(self[i]) if self[i] is self._given[i] else self[i]


def label(parts: Sequence[Part]) -> str:
    """Return the position that some parts of a weight share, such as "[2]", if they have one."""
    first = parts[0]
    axes = (a for a, length in enumerate(first.shape) if first.size[a] < length)
    shared = [first.start[a] for a in axes if all(p.box[a] == first.box[a] for p in parts)]
    return str(shared) if shared else ""


def outermost(parts: Iterable[Part]) -> list[Part]:
    """Return the distinct parts that no other one contains."""
    distinct = sorted(set(parts))
    return [a for a in distinct if not any(b != a and b.contains(a) for b in distinct)]


def any_overlap(first: Iterable[Part], second: Sequence[Part]) -> bool:
    return any(a.overlaps(b) for a in first for b in second)


@functools.partial(jit, static_argnums=(2, 3))
def _read(weight: Array, start: Any, shape: Any, size: Any) -> Array:
    return lax.dynamic_slice(weight.reshape(shape), start, size)


@functools.partial(jit, static_argnums=3, donate_argnums=0)
def _write(weight: Array, values: Array, start: Any, shape: Any) -> Array:
    values = values.astype(weight.dtype)
    return lax.dynamic_update_slice(weight.reshape(shape), values, start).reshape(weight.shape)
