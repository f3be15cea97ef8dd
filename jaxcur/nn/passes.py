"""The three passes over the calibration data: sensitivities, then error curves, then fits.

The last two take all the batches through one layer before the next. So they hold the statistics of
one layer at a time, and each layer is fitted on what the compressed layers before it give.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcur.base.numerics import working_dtype
from jaxcur.base.programs import jit
from jaxcur.nn.calibration import Batch, Calibration, Trace, spread
from jaxcur.nn.factoring import Factoring, Refactoring
from jaxcur.nn.moments import Moments
from jaxcur.nn.narrowing import PairNarrowing
from jaxcur.nn.parts import Weights
from jaxcur.nn.routes import Counts, Curves, Fit, Route, Samples
from jaxcur.nn.segments import Segment, State, backward_pass, cut, run
from jaxcur.nn.statistics import metric_of, moments_of
from jaxcur.nn.structure import Layer, Layout, Product

Bar = Callable[..., Iterable[Any]]

_FOR_SENSITIVITIES = 2000  # samples, or at most this many batches:
_MOST_BACKWARD = 32
_WIDEST_METRIC = 4096  # With more outputs, a layer's metric is diagonal.


class Passes:
    """Runs a model on the calibration data, with a stop before the product of each route."""

    def __init__(self, data: Calibration, routes: Sequence[Route], bar: Bar):
        self._data, self._routes, self._bar = data, routes, bar
        self._products: dict[Trace, dict[Route, Product]] = {}
        self.segments: dict[Trace, list[Segment]] = {}
        first = data.first.trace
        for trace in {batch.trace for batch in data.batches}:
            found = {route: trace.products.get(first.keys[route.position]) for route in routes}
            self._products[trace] = products = {r: p for r, p in found.items() if p}
            taps = {p.position: self._tapped(trace, r).tap for r, p in products.items()}
            self.segments[trace] = cut(trace.program, taps)

    def _tapped(self, trace: Trace, route: Route) -> Product:
        """Return the product that gives a route's output. A `CURMatrix` has three in a row."""
        product = self._products[trace][route]
        if isinstance(route, Refactoring):
            layers = (x for x in trace.structure.layers.values() if x.weight.weight in route.shares)
            return max(layers, key=lambda layer: layer.position)
        return product

    def metrics(self, weights: list[Array], isotropic: bool) -> dict[Route, Array]:
        """Return how errors in each layer's output change the model's, as `Route.survey` takes it.

        Random signs are sent back from the output, so the second moment of the cotangents at a
        layer is the Gauss-Newton matrix of the squared change (Martens and Grosse, 2015). Layers
        that JAX cannot differentiate through, or where it gives zero or NaN, are left out.
        """
        wanted = math.ceil(_FOR_SENSITIVITIES / self._data.first.trace.samples)
        count, batches = min(wanted, _MOST_BACKWARD), self._data.fitted
        moments: dict[Route, Moments] = {}
        squares: dict[Route, Any] = collections.defaultdict(float)
        for batch in batches[:: max(len(batches) // count, 1)][:count]:
            for route, cotangent in self._cotangents(weights, batch):
                product = self._tapped(batch.trace, route)
                rows = _rows(product.tap_layout, cotangent)
                used = batch.rows(product, held_back=False, at_tap=True)
                if isinstance(route, Factoring) or (isotropic and isinstance(product, Layer)):
                    mean = np.square(np.asarray(rows, float)[used]).sum() / rows.shape[1]
                    squares[route] += np.full(rows.shape[1], mean)
                elif rows.shape[1] > _WIDEST_METRIC:
                    squares[route] += np.square(np.asarray(rows, float)[used]).sum(0)
                else:
                    before = moments.get(route) or Moments.init(rows.shape[1], rows.dtype)
                    moments[route] = before.update(rows, used)
        metrics = {route: jnp.asarray(np.sqrt(total)) for route, total in squares.items()}
        metrics |= {route: metric_of(moments.pop(route)) for route in list(moments)}
        return {route: L for route, L in metrics.items() if 0 < abs(L).max() < np.inf}

    def _cotangents(self, weights: list[Array], batch: Batch) -> Iterator[tuple[Route, Array]]:
        program, (head, *segments) = batch.trace.program, self.segments[batch.trace]
        random, signs = np.random.default_rng(0), {}
        for value in filter(program.is_float, program.outputs):
            shape = program.shapes[value]
            drawn = 2 * random.integers(2, size=shape, dtype=np.int8) - 1
            signs[value] = jnp.asarray(
                drawn * spread(batch.mask(False), shape), program.dtypes[value]
            )
        routes = sorted(self._products[batch.trace].items(), key=lambda item: -item[1].position)
        cotangents = backward_pass(segments, weights, head.forward(weights, batch.state), signs)
        try:
            for route, _ in self._bar(routes, "measuring sensitivities"):
                yield route, next(cotangents)
        except (ValueError, NotImplementedError):  # such as for a while loop or a callback
            return

    def survey(
        self, weights: list[Array], metrics: dict[Route, Array], fraction: float
    ) -> dict[Route, list[Curves]]:
        """Return the error curves of each route. `metrics` is emptied."""
        streams, curves = self._streams(), {}
        for route in self._bar(self._routes, "ranking"):
            reached = self._reached(streams, route, weights)
            for batch in self._data.batches:
                if product := self._products[batch.trace].get(route):
                    route.samples += int(batch.rows(product, held_back=None).sum())
            inputs = moments_of(_Batches(reached, [None] * len(reached)))
            if inputs is None or not np.isfinite(inputs.scaled_covariance).all():
                raise ValueError(f"The input to {route.name} holds NaN or Inf.")
            curves[route] = route.survey(weights, inputs, metrics.pop(route, None), fraction)
        return curves

    def fit(self, weights: list[Array], counts: Counts) -> tuple[Weights, dict[Route, Fit]]:
        """Return weights of the original shapes that hold the approximations, and the fits."""
        routes = [route for route in self._routes if route.shrinks(counts)]
        reference = Weights(weights)
        for route in routes:
            route.prepare(reference, counts)
        fitted, fits = Weights(reference), {}
        for route in routes:
            if isinstance(route, PairNarrowing):
                route.drop(fitted, counts)

        originals, streams = self._streams(), self._streams()
        for route in self._bar(routes, "fitting"):
            reached = self._reached(streams, route, fitted)
            before = self._reached(originals, route, reference)
            fits[route] = route.fit(fitted, counts, _Batches(reached, [s for s, _ in before]))
        return fitted, fits

    def outputs(self, weights: list[Array], batch: Batch) -> list[Array]:
        """Return the leaves of the model's output."""
        state = run(self.segments[batch.trace], weights, batch.state)
        return [state[value] for value in batch.trace.program.outputs]

    def _streams(self) -> list["_Stream"]:
        fitted = self._data.fitted
        return [_Stream(b, collections.deque(self.segments[b.trace]), b.state) for b in fitted]

    def _reached(
        self, streams: list["_Stream"], route: Route, weights: list[Array]
    ) -> list[tuple["_Stream", Product]]:
        found = [(stream, self._products[stream.batch.trace].get(route)) for stream in streams]
        reached = [(stream, product) for stream, product in found if product]
        for stream, product in reached:
            stream.advance(weights, product.position)
        return reached


@dataclasses.dataclass
class _Stream:
    """A batch on its way through the model."""

    batch: Batch
    ahead: collections.deque[Segment]
    state: State

    def advance(self, weights: list[Array], stop: int) -> None:
        while self.ahead[0].stop <= stop:
            self.state = self.ahead.popleft().forward(weights, self.state)


@dataclasses.dataclass
class _Batches:
    """The samples of one product. They are made anew for each reading, one batch at a time."""

    streams: list[tuple[_Stream, Product]]
    originals: list[Any]

    def __iter__(self) -> Iterator[Samples]:
        for (stream, product), original in zip(self.streams, self.originals, strict=True):
            used = stream.batch.rows(product, held_back=False)
            samples = Samples(_rows(product.layout, stream.state[product.input]), used)
            if original and isinstance(product, Layer):
                inputs = _rows(product.layout, original.state[product.input])
                pairs = [(original.state[v], stream.state[v]) for v in product.addends]
                drift = _drift(product.tap_layout, pairs) if pairs else None
                samples = samples._replace(original=inputs, drift=drift)
            yield samples


_rows = jit(Layout.samples, static_argnums=0)


def _difference(layout: Layout, pairs: list[tuple[Array, Array]]) -> Any:
    return sum(layout.rows(a.astype(working_dtype(a.dtype)) - b) for a, b in pairs)


_drift = jit(_difference, static_argnums=0)
