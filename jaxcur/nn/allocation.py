"""Choosing how far each layer shrinks, from its error curves."""

from collections.abc import Iterable, Mapping

import numpy as np

from jaxcur.nn.budget import Choices, share_budget
from jaxcur.nn.candidates import Group, as_group, by_dimension, by_role
from jaxcur.nn.model import Model
from jaxcur.nn.routes import Counts, Curves, Dimension, Fit, Route

_TINY = np.finfo(float).tiny


def equalised(model: Model, groups: list[Group]) -> list[Group]:
    """Merge the groups whose dimensions play the same part in different blocks."""
    group_of = {dimension: group for group in groups for dimension in group}
    for alike in by_role(model, group_of):
        merged = as_group(each for dimension in alike for each in group_of[dimension])
        group_of.update(dict.fromkeys(merged, merged))
    return list(dict.fromkeys(group_of.values()))


def allowed_counts(group: Group, multiple_of: int) -> np.ndarray:
    """Return the counts to consider. A wide layer gets round ones, which multiply faster."""
    full = group[0].full
    multiple = 1 if getattr(group[0], "counts_heads", False) else multiple_of
    step = multiple * max(2 ** max(full.bit_length() - 8, 0) // multiple, 1)
    return np.unique([min(multiple, full), *range(step, full, step), full])


class Allocator:
    """The predicted loss of each group of dimensions at each count.

    Attributes:
        choices: the counts that are still allowed, by group.
    """

    def __init__(
        self,
        model: Model,
        options: Mapping[Group, np.ndarray],
        curves: Mapping[Route, list[Curves]],
        measured: Iterable[Route],
        max_error: float | None,
    ):
        """`measured` are the routes whose losses are changes in the model's output."""
        self._model, self._routes = model, list(curves)
        self._max_error = np.inf if max_error is None else max_error
        self._group_of = {dimension: group for group in options for dimension in group}
        # The other routes are taken to matter as much as the typical one.
        totals = {route: max(c.losses[0] for c in own) for route, own in curves.items()}
        known = {route: totals[route] for route in measured}
        typical = np.median(list(known.values()) or [1])

        losses = {group: np.zeros(group[0].full + 1) for group in options}
        self._errors = {group: np.zeros(group[0].full + 1) for group in options}
        for route, own in curves.items():
            for dimension, (errors, loss) in zip(route.dimensions, own, strict=True):
                group = self._group_of[dimension]
                stride = dimension.full // group[0].full
                errors, loss = errors[::stride], loss[::stride]
                relative = loss / max(loss[0], _TINY)
                scale = loss[0] if route in known else typical
                # The loss is taken relative to the remaining signal, because a layer that passes
                # nothing ruins all the layers after it.
                losses[group] += scale * relative / np.maximum(1 - relative, 1e-6)
                errors = errors / max(errors[0], _TINY) * len(own)
                self._errors[group] = np.maximum(self._errors[group], errors)

        self.choices = {}
        for group, counts in options.items():
            members = {i for dimension in group for i in dimension.members}
            sizes = [model.size(by_dimension({group: count}), members) for count in counts]
            self.choices[group] = Choices(counts, np.array(sizes, float), losses[group][counts])
            if max_error is not None:
                self._restrict(group, max_error**2)

    def _restrict(self, group: Group, squared_error: float) -> None:
        allowed = self._errors[group][self.choices[group].counts] <= squared_error
        self.choices[group] = Choices(*(column[allowed] for column in self.choices[group]))

    def tighten(self, fits: Mapping[Route, Fit], counts: Counts) -> bool:
        """If some fits exceed `max_error`, though they were not predicted to, allow them less."""
        failed = {r: fit for r, fit in fits.items() if fit.rel_error > self._max_error}
        for route, fit in failed.items():
            for group in {self._group_of[d] for d in route.dimensions if d in counts}:
                count, choices = counts[group[0]], self.choices[group]
                self.choices[group] = Choices(*(x[choices.counts > count] for x in choices))
                predicted = self._errors[group][count]
                self._restrict(group, predicted * (self._max_error / fit.rel_error) ** 2)
        return bool(failed)

    @property
    def least(self) -> dict[Dimension, int]:
        return by_dimension({group: each.counts[0] for group, each in self.choices.items()})

    def allocate(self, limit: int) -> dict[Dimension, int]:
        """Return the count of each dimension that is to shrink."""

        def size(counts: list[int]) -> int:
            return self._model.size(by_dimension(dict(zip(self.choices, counts, strict=True))))

        shares = share_budget(list(self.choices.values()), size, limit)
        counts = by_dimension(dict(zip(self.choices, shares, strict=True)))
        for route in (route for route in self._routes if route.samples and route.shrinks(counts)):
            needed = route.unknowns(counts)
            if route.samples <= needed:
                raise ValueError(
                    f"{route.name} saw {route.samples} calibration samples, too few to keep "
                    f"{needed} units. Give it more than that, and if you can several times more. "
                    "If you did, raise max_bytes."
                )
        return counts
