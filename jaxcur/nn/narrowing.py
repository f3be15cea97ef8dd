"""Shortening the sums of a product: dropping units, channels, heads or the dimensions of heads.

The layers stay dense, so they become faster in proportion. Within a head, the basis of the values
is arbitrary, and so is that of the queries and keys unless positions rotate them. Such dimensions
are chosen in the basis where they are uncorrelated, both as activations and in their effect on the
output. That is balanced truncation (Moore, 1981), and it loses least.
"""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcur.base.numerics import scale_of, working_dtype
from jaxcur.base.xla import full_precision
from jaxcur.nn.moments import Moments
from jaxcur.nn.parts import Part, Weights, outermost
from jaxcur.nn.pruning import rank_units, refit
from jaxcur.nn.routes import Counts, Curves, Dimension, Fit, Route, Samples
from jaxcur.nn.statistics import as_dense, measured_error, moments_of
from jaxcur.nn.structure import Layer, Product
from jaxcur.nn.widths import Sum

_CAUTION = 2.0  # Samples from one text or image are not independent, so the ridge is raised.
_FLOOR = 1e-5  # Relative to the mean, smaller variances do not shape a head's basis.


@dataclasses.dataclass(eq=False)
class Narrowing(Route):
    """What layers and pairings share.

    Attributes:
        product: the layer or the pairing.
        sums: its sums over the widths that may shrink.
        shape: the lengths of the indices that run along its samples.
        orders: for each sum, each group's positions, most useful first.
        bases: for each sum that has them, each group's change of basis for the input.
    """

    kind = "narrowed"
    product: Product
    sums: list[Sum]
    shape: tuple[int, ...]
    orders: dict[Sum, np.ndarray] = dataclasses.field(default_factory=dict, init=False)
    bases: dict[Sum, np.ndarray] = dataclasses.field(default_factory=dict, init=False)

    @property
    def dimensions(self) -> list[Dimension]:
        return [each.width for each in self.sums]

    @property
    def shares(self) -> dict[int, float]:
        shares: dict[int, float] = {}
        for part in outermost(part for each in self.sums for part in each.parts):
            shares[part.weight] = shares.get(part.weight, 0) + part.share
        return shares

    def blocks(self, each: Sum) -> np.ndarray:
        """Return the entries of a sample at each position: (groups, positions, entries)."""
        axes = [self.product.rows.index(i) for i in (*each.groups, each.width.index)]
        entries = np.arange(math.prod(self.shape)).reshape(self.shape)
        groups = math.prod(self.shape[axis] for axis in axes[:-1])
        return np.moveaxis(entries, axes, range(len(axes))).reshape(groups, each.width.full, -1)

    def kept(self, counts: Counts) -> np.ndarray:
        """Return the entries of a sample that remain, most useful first."""
        lateness = np.zeros(math.prod(self.shape))
        for each in self.sums:
            places = np.argsort(self.orders[each]) / counts.get(each.width, each.width.full)
            blocks = self.blocks(each)
            lateness[blocks] = np.maximum(lateness[blocks], places[..., None])
        return np.argsort(lateness, kind="stable")[: np.sum(lateness < 1)]

    def prepare(self, weights: Weights, counts: Counts) -> None:
        for each, B in self.bases.items():
            if each.width in counts:
                for origin, basis in zip(each.origins, (B, np.linalg.inv(B).mT), strict=True):
                    for part in origin.sources:
                        _transform(weights, part, each, basis)

    def _balance(self, C: Any, M: Any) -> Any:
        """Choose the bases from the second moments C of the input and M of its cotangent.

        Returns:
            T, such that a sample x becomes x @ T, and the transpose of its inverse.
        """
        T, dual = np.eye(len(C)), np.eye(len(C))
        each = next(each for each in self.sums if each.can_rotate)
        blocks = self.blocks(each).swapaxes(1, 2)
        within = blocks[..., :, None], blocks[..., None, :]
        C, M = (np.asarray(X)[within].astype(float).sum(1) for X in (C, M))
        sizes = np.trace(C, axis1=1, axis2=2)[:, None, None] / C.shape[1]
        L = np.linalg.cholesky(C / np.where(sizes, sizes, 1) + _FLOOR * np.eye(C.shape[1]))
        B = np.linalg.solve(L.mT, np.linalg.eigh(L.mT @ M @ L)[1][..., ::-1])
        self.bases[each] = B = B / np.linalg.norm(B, axis=1, keepdims=True)
        T[within], dual[within] = B[:, None], np.linalg.inv(B).mT[:, None]
        return T, dual

    def _result(self, counts: Counts, rel_error: float) -> Fit:
        shrunk = [each for each in self.sums if each.width in counts]
        shrunk.sort(key=lambda each: each.kind)
        notes, indices = [], np.sort(self.kept(counts))
        for each in shrunk:
            entries = 1 if isinstance(self.product, Layer) else self.blocks(each).shape[2]
            kept, full = counts[each.width] * entries, each.width.full * entries
            notes.append(f"{kept} of {full} {each.noun}")
        if len(shrunk) == 1 and not shrunk[0].groups:
            indices = np.sort(self.orders[shrunk[0]][0, : counts[shrunk[0].width]])
        return Fit(indices, rel_error, ", ".join(notes))


@dataclasses.dataclass(eq=False)
class LayerNarrowing(Narrowing):
    """Drop inputs of a layer, and fold them into its weight and, if it may change, its bias."""

    product: Layer
    bias: Part | None

    def unknowns(self, counts: Counts) -> int:
        return len(self.kept(counts))

    @full_precision()
    def survey(
        self, weights: list[Array], inputs: Moments | None, metric: Array | None, fraction: float
    ) -> list[Curves]:
        assert inputs
        W, centred = as_dense(self.product.matrix(weights)), self.bias is not None
        scale = float(inputs.scale) * float(step := scale_of(W))
        W = W / step
        if metric is not None:
            scale, L = scale * float(scale_of(metric)), metric / scale_of(metric)
            W = W @ L if L.ndim == 2 else W * L
        if any(each.can_rotate for each in self.sums):
            T, dual = (
                jnp.asarray(X, W.dtype)
                for X in self._balance(inputs.scaled_second(centred), W @ W.T)
            )
            mean, covariance = inputs.scaled_mean @ T, T.T @ inputs.scaled_covariance @ T
            inputs, W = Moments(inputs.count, inputs.scale, mean, covariance), dual.T @ W
        scale *= float(scale_of(W))

        curves, count = [], max(min(int(fraction * len(W)), self.samples // 3), 1)
        for each in self.sums:
            blocks = None if each.width.full == len(W) else jnp.asarray(self.blocks(each))
            order, gains, self._ridge = rank_units(inputs, W, count, centred, blocks, _CAUTION)
            self.orders[each] = np.asarray(order)
            losses = np.cumsum(np.append(np.asarray(gains, float), 0)[::-1])[::-1]
            curves.append(Curves(losses, losses * scale**2))
        return curves

    def fit(self, weights: Weights, counts: Counts, batches: Iterable[Samples]) -> Fit:
        layer, kept = self.product, self.kept(counts)
        W = layer.matrix(weights)
        joint = moments_of(batches, W)
        assert joint
        # The shapes are rounded up, to compile less often.
        count, step = len(kept), -(-len(W) // (4 if len(W) > 1024 else 1))
        units = np.concatenate([kept, np.setdiff1d(np.arange(len(W)), kept)])
        units = units[: -(-count // step) * step]
        own, (weight, offset) = refit(joint, W, units, count, self.bias is not None, self._ridge)
        error = measured_error(batches, W, *own)
        layer.weight.write_matrix(weights, weight, layer.rows + layer.columns)
        if self.bias:
            bias = self.bias.matrix(weights, [], layer.columns)
            self.bias.write_matrix(weights, bias + offset[None], layer.columns)
        return self._result(counts, error)


@dataclasses.dataclass(eq=False)
class PairNarrowing(Narrowing):
    """Drop dimensions from both operands of a pairing, such as the queries and the keys.

    With C and M the second moments of one operand and of its cotangent, dropping the entries J
    changes the output by the sum of C * M over J x J.
    """

    def survey(
        self, weights: list[Array], inputs: Moments | None, metric: Array | None, fraction: float
    ) -> list[Curves]:
        assert inputs
        C = np.asarray(inputs.scaled_second(centred=False), float) * float(inputs.scale) ** 2
        L = np.ones(len(C)) if metric is None else np.asarray(metric, float)
        M = L @ L.T if L.ndim == 2 else np.diag(L**2)
        if any(each.can_rotate for each in self.sums):
            T, dual = self._balance(C, M)
            C, M = T.T @ C @ T, dual.T @ M @ dual
        curves = []
        for each in self.sums:
            blocks = self.blocks(each)
            costs = (C * M)[blocks[:, :, None, :, None], blocks[:, None, :, None, :]]
            self.orders[each], losses = _cheapest_last(costs.sum((3, 4)))
            curves.append(Curves(losses, losses))
        self._curves = curves
        return curves

    def drop(self, weights: Weights, counts: Counts) -> None:
        """Make the dropped entries of one operand zero."""
        for each in (each for each in self.sums if each.width in counts):
            kept = np.argsort(self.orders[each]) < counts[each.width]
            for part in each.origins[0].sources:
                _transform(weights, part, each, kept[:, None] * np.eye(each.width.full))

    def fit(self, weights: Weights, counts: Counts, batches: Iterable[Samples]) -> Fit:
        pairs = zip(self.sums, self._curves, strict=True)
        shares = (c.errors[counts.get(s.width, -1)] / (c.errors[0] or 1) for s, c in pairs)
        return self._result(counts, math.sqrt(sum(shares)))


def _cheapest_last(costs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Drop positions greedily, where a group's loss is the sum of its costs over those dropped."""
    groups, n, _ = costs.shape
    rises, order, losses = np.einsum("gii->gi", costs).copy(), [], [0.0]
    for _ in range(n):
        order.append(j := rises.argmin(1))
        losses.append(losses[-1] + max(rises[range(groups), j].sum(), 0))
        rises += 2 * costs[range(groups), j]
        rises[range(groups), j] = np.inf
    return np.transpose(order[::-1]), np.array(losses[::-1])


@full_precision()
def _transform(weights: Weights, part: Part, each: Sum, matrices: np.ndarray) -> None:
    """Multiply a part of a weight along a sum's width, by one matrix for each group."""
    axes = [part.indices.index(i) for i in (*each.groups, each.width.index)]
    ends = [*range(len(axes) - 1), -1]
    x = jnp.moveaxis(part.read(weights), axes, ends)
    rows = x.reshape(len(matrices), -1, each.width.full).astype(working_dtype(x.dtype))
    changed = (rows @ matrices.astype(rows.dtype)).reshape(x.shape)
    part.write(weights, jnp.moveaxis(changed, ends, axes))
