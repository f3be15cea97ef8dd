"""Removing dropped positions from the weights. NumPy does it, so that no shape needs compiling."""

import collections
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxcur.nn.factoring import Factoring
from jaxcur.nn.narrowing import Narrowing
from jaxcur.nn.parts import Part, Weights
from jaxcur.nn.rescaling import Comparison
from jaxcur.nn.routes import Counts, Route
from jaxcur.nn.statistics import as_dense
from jaxcur.nn.widths import Width

_Choice = tuple[
    Part, list[int], np.ndarray
]  # a part, its groups, and the positions that each keeps


def shrunk(
    padded: list[Any], routes: list[Route], counts: Counts, comparison: Comparison | None
) -> list[Any] | None:
    """Return the weights at their final shapes, or None if the model's code cannot take those."""
    weights, rescalings = Weights(padded), comparison.rescalings(counts) if comparison else []
    if rescalings is None:
        return None
    for part, ratio in rescalings:
        part.write(weights, as_dense(part.read(weights)) * ratio)
    _remove_dropped(weights, (route for route in routes if isinstance(route, Narrowing)), counts)
    for route in routes:
        if isinstance(route, Factoring) and route in counts:
            route.shrink(weights)
    return list(weights)


def _remove_dropped(weights: list[Any], routes: Iterable[Narrowing], counts: Counts) -> None:
    """Give the weights that run along narrowed widths their final shapes."""
    choices: dict[tuple[int, Width], list[_Choice]] = collections.defaultdict(list)
    for route in routes:
        for each in (each for each in route.sums if each.width in counts):
            kept = np.sort(route.orders[each][:, : counts[each.width]])
            for part in each.parts:
                choices[part.weight, each.width].append((part, each.groups, kept))
    widths: dict[int, list[Width]] = collections.defaultdict(list)
    for width in (dimension for dimension in counts if isinstance(dimension, Width)):
        for weight in width.members:
            widths[weight].append(width)

    for weight, own in widths.items():
        whole, shape = own[0].wholes[weight], list(weights[weight].shape)
        x = np.asarray(weights[weight]).reshape(whole.shape)
        # Groups precede the index that they choose from, so they are still whole when it is cut.
        for axis, width in sorted(((whole.indices.index(w.index), w) for w in own), reverse=True):
            positions = _positions(whole, choices[weight, width], axis, counts[width])
            x = np.take_along_axis(x, positions, axis)
            shape[width.axes[weight]] = width.size(weight, shape[width.axes[weight]], counts[width])
        weights[weight] = jnp.asarray(x.reshape(shape))


def _positions(whole: Part, choices: list[_Choice], axis: int, count: int) -> np.ndarray:
    """Return the positions to take along an axis. Where no product chooses, they are the first."""

    def shape(varying: Iterable[bool]) -> list[int]:
        lengths = [n if varies else 1 for n, varies in zip(whole.shape, varying, strict=True)]
        return [*lengths[:axis], count, *lengths[axis + 1 :]]

    varying = (
        any(part.size[a] < whole.shape[a] or index in groups for part, groups, _ in choices)
        for a, index in enumerate(whole.indices)
    )
    positions = np.zeros(shape(varying), int) + np.arange(count).reshape(
        shape([False] * len(whole.shape))
    )
    for part, groups, kept in choices:
        axes = [whole.indices.index(index) for index in groups]
        by_group = kept.reshape(*(whole.shape[a] for a in axes), count)
        by_group = by_group.transpose(*np.argsort(axes), len(axes))
        positions[part.box] = by_group.reshape(shape(index in groups for index in whole.indices))
    return positions
