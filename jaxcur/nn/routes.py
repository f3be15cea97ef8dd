"""The two ways in which `compress` shrinks a layer."""

import abc
import dataclasses
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcur.nn.factoring import factor
from jaxcur.nn.matrix import CURMatrix
from jaxcur.nn.moments import Moments
from jaxcur.nn.pruning import rank_units, refit
from jaxcur.nn.structure import Axis

Shapes = list[Any]  # for each weight, a ShapeDtypeStruct or a CURMatrix of them


@dataclasses.dataclass(eq=False)
class Route(abc.ABC):
    """A layer to keep at some count of units or rank. The count `full` leaves it alone."""

    name: ClassVar[str]
    weight: int
    in_axis: int
    shape: tuple[int, ...]
    moments: Moments | None = dataclasses.field(default=None, init=False)

    def oriented(self, matrix: Any) -> Any:
        """From the model's layout to (inputs, outputs), and back."""
        return matrix.T if self.in_axis else matrix

    @property
    def members(self) -> list[int]:
        """The weights that change size."""
        return [self.weight]

    @property
    @abc.abstractmethod
    def full(self) -> int: ...

    def counts(self) -> np.ndarray:
        """Ascending. Those of a wide layer are round, which products run faster on."""
        step = 2 ** max(self.full.bit_length() - 8, 0)
        return np.unique([1, *range(step, self.full, step), self.full])

    @abc.abstractmethod
    def resize(self, shapes: Shapes, count: int) -> None:
        """Give `shapes` what a count below `full` makes of them."""

    @abc.abstractmethod
    def measure(self, weights: list[Array], share: float) -> np.ndarray:
        """The mean squared output error at each count from 0 to `full`, near `share` of it."""

    @abc.abstractmethod
    def refit(self, weights: list[Any], count: int) -> tuple[Array, Array]:
        """Replace the weight in the list. Returns the indices kept and the relative error."""

    def trim(self, weights: list[Any], indices: Array) -> None:  # noqa: B027
        """Cut other weights to match, once every layer is refitted."""


@dataclasses.dataclass(eq=False)
class Narrowing(Route):
    """Drop hidden units. The layer stays dense, so it is faster in proportion."""

    name = "narrowed"
    bias: int | None
    makers: tuple[Axis, ...]

    @property
    def members(self) -> list[int]:
        return sorted({self.weight, *(maker for maker, _ in self.makers)})

    @property
    def full(self) -> int:
        return self.shape[self.in_axis]

    def resize(self, shapes: Shapes, count: int) -> None:
        for weight, axis in ((self.weight, self.in_axis), *self.makers):
            shape = list(shapes[weight].shape)
            shape[axis] = shape[axis] // self.full * count
            shapes[weight] = jax.ShapeDtypeStruct(shape, shapes[weight].dtype)

    def measure(self, weights: list[Array], share: float) -> np.ndarray:
        assert self.moments
        aim = max(min(int(share * self.full), int(self.moments.count) // 2), 1)
        W = self.oriented(weights[self.weight])
        self.order, drops = rank_units(self.moments, W, aim, self.bias is not None)
        return np.cumsum(np.append(np.asarray(drops, float), 0.0)[::-1])[::-1]

    def refit(self, weights: list[Any], count: int) -> tuple[Array, Array]:
        W = self.oriented(weights[self.weight])
        pruned = refit(self.moments, W, self.order[:count], self.bias is not None)
        weights[self.weight] = self.oriented(pruned.weight)
        if self.bias is not None:
            weights[self.bias] += pruned.bias.astype(weights[self.bias].dtype)
        return pruned.indices, pruned.rel_error

    def trim(self, weights: list[Any], indices: Array) -> None:
        for weight, axis in self.makers:
            starts = np.arange(0, weights[weight].shape[axis], self.full)  # two, if a gate is fused
            kept = np.add.outer(starts, np.asarray(indices)).ravel()
            weights[weight] = jnp.take(weights[weight], kept, axis)


@dataclasses.dataclass(eq=False)
class Factoring(Route):
    """Replace the weight by a `CURMatrix`."""

    name = "factored"

    @property
    def full(self) -> int:
        """The least rank k that saves nothing: k (m + n + k) >= m n."""
        m, n = self.shape
        return (math.isqrt((m + n) ** 2 + 4 * (m * n - 1)) - m - n) // 2 + 1

    def resize(self, shapes: Shapes, count: int) -> None:
        (m, n), dtype = self.shape, shapes[self.weight].dtype
        parts: Any = (
            jax.ShapeDtypeStruct(s, dtype) for s in [(m, count), (count, count), (count, n)]
        )
        shapes[self.weight] = CURMatrix(*parts)

    def measure(self, weights: list[Array], share: float) -> np.ndarray:
        errors = factor(self.oriented(weights[self.weight]), self.moments, self.full - 1).errors
        return np.append(np.asarray(errors, float), 0.0)

    def refit(self, weights: list[Any], count: int) -> tuple[Array, Array]:
        factored = factor(self.oriented(weights[self.weight]), self.moments, count)
        weights[self.weight] = self.oriented(factored.matrix)
        return jnp.sort(factored.cols), factored.rel_error
