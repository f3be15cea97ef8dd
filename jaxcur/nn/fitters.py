"""The steps of `compress` that depend on whether there is calibration data."""

import math
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from jaxcur.nn.calibration import Calibration
from jaxcur.nn.candidates import Candidates, Group, routes_without_data
from jaxcur.nn.model import Model
from jaxcur.nn.parts import Weights
from jaxcur.nn.passes import Bar, Passes
from jaxcur.nn.removal import shrunk
from jaxcur.nn.rescaling import Comparison
from jaxcur.nn.routes import Counts, Curves, Fit, Route
from jaxcur.nn.verification import compare
from jaxcur.nn.vocabulary import add_unseen_ids


class Outcome(NamedTuple):
    """The final weights and the change in the output, unless some groups must stay whole."""

    weights: Any
    output_error: float | None
    broken: list[Group]


class WithoutData:
    """Factors matrices for their own entries.

    Attributes:
        routes, groups, notes: as in `Candidates`.
        advice: for a budget that cannot be met.
    """

    advice = " Pass apply and calibration, which allow far more."

    def __init__(self, model: Model, factor: bool, bar: Bar):
        self._model, self._bar = model, bar
        self.routes = routes_without_data(model) if factor else []
        self.groups: list[Group] = [tuple(route.dimensions) for route in self.routes]
        self.notes: dict[int, str] = {}

    def survey(self, fraction: float, isotropic: bool) -> tuple[dict[Route, list[Curves]], Any]:
        """Return each route's curves, and the routes whose effect on the output is known."""
        routes = self._bar(self.routes, "ranking")
        return {route: route.survey(self._model.weights, None, None, 1) for route in routes}, []

    def fit(self, counts: Counts) -> tuple[Weights, dict[Route, Fit]]:
        """Return weights of the original shapes that hold the approximations, and the fits."""
        padded, routes = Weights(self._model.weights), [r for r in self.routes if r.shrinks(counts)]
        return padded, {r: r.fit(padded, counts, []) for r in self._bar(routes, "fitting")}

    def finish(self, padded: Weights, counts: Counts, groups: Iterable[Group]) -> Outcome:
        return Outcome(shrunk(padded, self.routes, counts, None), None, [])


class WithData:
    """Narrows and factors layers for the calibration data. Its methods are `WithoutData`'s."""

    advice = ""

    def __init__(
        self,
        model: Model,
        data: Calibration,
        kinds: Collection[str],
        factor: bool,
        unseen_ids: bool,
        bar: Bar,
    ):
        self._model, self._data, self._unseen_ids, self._bar = model, data, unseen_ids, bar
        self._comparison = Comparison(model, data.first)
        found = Candidates(model, data.first.trace, self._comparison, kinds, factor, bar)
        self.routes, self.groups, self.notes = found.routes, found.groups, found.notes

    def survey(self, fraction: float, isotropic: bool) -> tuple[dict[Route, list[Curves]], Any]:
        self._data.read(self._bar)
        if self._unseen_ids:
            add_unseen_ids(self._data.fitted)
        self._passes = Passes(self._data, self.routes, self._bar)
        metrics = self._passes.metrics(self._model.weights, isotropic)
        measured = list(metrics)
        return self._passes.survey(self._model.weights, metrics, fraction), measured

    def fit(self, counts: Counts) -> tuple[Weights, dict[Route, Fit]]:
        return self._passes.fit(self._model.weights, counts)

    def finish(self, padded: Weights, counts: Counts, groups: Iterable[Group]) -> Outcome:
        """If the user's code disagrees with the fit, each group is tried alone.

        A discrepancy that no single one causes, such as rounding, is part of the measured error.
        """

        def run(counts: Counts) -> tuple[Any, float, bool]:
            weights = shrunk(padded, self.routes, counts, self._comparison)
            if not counts:
                return weights, 0.0, True
            if weights is None:
                return None, math.inf, False
            return weights, *compare(
                self._model, self._data, self._passes, padded, weights, self._bar
            )

        weights, error, agrees = run(counts)
        suspects = [] if agrees else self._bar(list(groups), "finding a fault")
        broken = [g for g in suspects if not run({d: counts[d] for d in g if d in counts})[2]]
        if not (broken or math.isfinite(error)):
            names = ", ".join(route.name for route in self.routes if route.shrinks(counts))
            raise ValueError(f"apply fails or gives NaN or Inf once {names} are all compressed.")
        for route in self.routes:
            if any(set(route.dimensions).intersection(group) for group in broken):
                self.notes[route.position] = (
                    f"apply computes something else once it is {route.kind}"
                )
        return Outcome(weights, error, broken)
