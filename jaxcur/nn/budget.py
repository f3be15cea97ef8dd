"""Sharing a parameter budget among layers."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Choices(NamedTuple):
    """The counts at which one layer can be kept, in ascending order. The last leaves it unchanged.

    Attributes:
        counts: numbers of hidden units, or ranks.
        sizes: the layer's number of parameters at each count.
        losses: the predicted squared error in the model's output at each count.
    """

    counts: np.ndarray
    sizes: np.ndarray
    losses: np.ndarray


def share_budget(
    layers: list[Choices], total_size: Callable[[list[int]], int], budget: int
) -> list[int]:
    """Choose a count for each layer, to minimise the sum of the losses within the budget.

    Each layer minimises loss + multiplier * size, and the Lagrange multiplier is found by bisection
    (Everett, 1963). The budget is checked with `total_size`, because sizes do not add up where two
    layers narrow the same weight. The smallest counts must fit the budget.
    """

    def counts(picks: list[int]) -> list[int]:
        return [int(layer.counts[pick]) for layer, pick in zip(layers, picks, strict=True)]

    picks, low, high = [0] * len(layers), -300.0, 290.0
    for _ in range(64):
        exponent = (low + high) / 2
        trial = [int(np.argmin(layer.losses + 10**exponent * layer.sizes)) for layer in layers]
        if total_size(counts(trial)) <= budget:
            picks, high = trial, exponent
        else:
            low = exponent

    # The minimisers jump with the multiplier, so some budget is left over. It is spent greedily.
    gains = [-np.diff(layer.losses) / np.maximum(np.diff(layer.sizes), 1) for layer in layers]
    growing = {i for i, pick in enumerate(picks) if pick < len(gains[i])}
    while growing:
        i = max(sorted(growing), key=lambda i: gains[i][picks[i]])
        picks[i] += 1
        too_large = total_size(counts(picks)) > budget
        picks[i] -= too_large
        if too_large or picks[i] == len(gains[i]):
            growing.remove(i)
    return counts(picks)
