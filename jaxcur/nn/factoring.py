"""Lowering the rank of a weight, which then becomes a `CURMatrix`."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcur.nn.matrix import CURMatrix
from jaxcur.nn.moments import Moments
from jaxcur.nn.parts import Weights
from jaxcur.nn.routes import Counts, Curves, Dimension, Fit, Route, Samples
from jaxcur.nn.statistics import as_dense, measured_error, moments_of
from jaxcur.nn.weighted_id import factor


@dataclasses.dataclass(eq=False)
class Factoring(Route):
    """Replace a dense weight by a `CURMatrix`. The route is its own dimension, the rank.

    Attributes:
        members: the position of the weight, in a list.
        in_axis: its axis that is summed over.
        shape: its shape.
    """

    kind = "factored"
    members: list[int]
    in_axis: int
    shape: tuple[int, ...]

    @property
    def dimensions(self) -> list[Dimension]:
        return [self]

    @property
    def shares(self) -> dict[int, float]:
        return dict.fromkeys(self.members, 1.0)

    @property
    def full(self) -> int:
        """The least rank k that saves nothing: k (m + n + k) >= m n."""
        m, n = self.shape
        return (math.isqrt((m + n) ** 2 + 4 * (m * n - 1)) - m - n) // 2 + 1

    def size(self, weight: int, size: int, count: int) -> int:
        return count * (sum(self.shape) + count)

    def resize(self, shapes: list[Any], count: int) -> None:
        dtype = shapes[self.members[0]].dtype
        factors = (jax.ShapeDtypeStruct(shape, dtype) for shape in self._factor_shapes(count))
        self._assign(shapes, CURMatrix(*factors))  # type: ignore[arg-type]

    def unknowns(self, counts: Counts) -> int:
        return counts[self]

    def survey(
        self, weights: list[Array], inputs: Moments | None, metric: Array | None, fraction: float
    ) -> list[Curves]:
        factored = factor(self._matrix(weights), inputs, self.full - 1, self.full - 1)
        errors, losses = (np.append(np.asarray(x, float), 0) for x in factored[2:4])
        if metric is not None:
            losses *= np.square(np.asarray(metric, float)).sum() / len(metric)
        return [Curves(errors, losses)]

    def fit(self, weights: Weights, counts: Counts, batches: Iterable[Samples]) -> Fit:
        W, rank, dtype = self._matrix(weights), counts[self], weights[self.members[0]].dtype
        inputs = moments_of(batches)
        factored = factor(W, inputs, self.full - 1, rank)
        padded = factored.matrix.astype(dtype)
        error = measured_error(batches, W, padded, 0) if inputs else float(factored.rel_error)
        self._substitute(weights, self._oriented(padded))
        parts = zip(jax.tree.leaves(self._oriented(padded)), self._factor_shapes(rank), strict=True)
        self._result = CURMatrix(*(jnp.asarray(np.asarray(x)[:m, :n]) for x, (m, n) in parts))
        return Fit(np.sort(np.asarray(factored.cols)[:rank]), error)

    def shrink(self, weights: list[Any]) -> None:
        """Put in the factors of the last fit."""
        self._assign(weights, self._result)

    def _factor_shapes(self, rank: int) -> list[tuple[int, int]]:
        return [(self.shape[0], rank), (rank, rank), (rank, self.shape[1])]

    def _oriented(self, matrix: Any) -> Any:
        """Transpose from the model's layout to (inputs, outputs), or back."""
        return matrix.T if self.in_axis else matrix

    def _matrix(self, weights: list[Array]) -> Array:
        return self._oriented(weights[self.members[0]])

    def _substitute(self, weights: list[Any], matrix: CURMatrix) -> None:
        weights[self.members[0]] = as_dense(matrix).astype(matrix.dtype)

    def _assign(self, target: list[Any], matrix: CURMatrix) -> None:
        target[self.members[0]] = matrix


@dataclasses.dataclass(eq=False)
class Refactoring(Factoring):
    """Lower the rank of a weight that is already a `CURMatrix`, whose factors are the members."""

    rank: int

    @property
    def full(self) -> int:
        return self.rank

    def size(self, weight: int, size: int, count: int) -> int:
        return math.prod(self._factor_shapes(count)[self.members.index(weight)])

    def _matrix(self, weights: list[Array]) -> Array:
        return self._oriented(as_dense(CURMatrix(*(weights[i] for i in self.members))))

    def _substitute(self, weights: list[Any], matrix: CURMatrix) -> None:
        for i, part in zip(self.members, jax.tree.leaves(matrix), strict=True):
            weights[i] = jnp.pad(part, [(0, n) for n in np.subtract(weights[i].shape, part.shape)])

    def _assign(self, target: list[Any], matrix: CURMatrix) -> None:
        for i, part in zip(self.members, jax.tree.leaves(matrix), strict=True):
            target[i] = part
