"""Sharing a parameter budget among layers."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Options(NamedTuple):
    """The ways to keep one layer, smallest first. The last leaves it alone."""

    counts: np.ndarray
    sizes: np.ndarray
    damage: np.ndarray


def share_budget(
    layers: list[Options], total_size: Callable[[list[int]], int], budget: int
) -> list[int]:
    """A count for each layer, with little damage in all. The smallest counts must fit the budget.

    Every layer takes the option that is cheapest at one price per parameter. `total_size` has the
    last word, since sizes do not add up where two layers narrow the same weight.
    """

    def counts(picks: list[int]) -> list[int]:
        return [int(layer.counts[pick]) for layer, pick in zip(layers, picks, strict=True)]

    picks, cheap, dear = [0] * len(layers), -300.0, 290.0
    for _ in range(64):
        exponent = (cheap + dear) / 2
        at_price = [int(np.argmin(layer.damage + 10**exponent * layer.sizes)) for layer in layers]
        if total_size(counts(at_price)) <= budget:
            picks, dear = at_price, exponent
        else:
            cheap = exponent

    # A layer's best option can jump with the price. What that leaves goes where it helps most.
    while True:
        raised = [(i, [*picks[:i], pick + 1, *picks[i + 1 :]]) for i, pick in enumerate(picks)]
        offers = [
            (-np.diff(layers[i].damage)[picks[i]] / np.diff(layers[i].sizes)[picks[i]], more)
            for i, more in raised
            if more[i] < len(layers[i].counts) and total_size(counts(more)) <= budget
        ]
        if not offers:
            return counts(picks)
        picks = max(offers)[1]
