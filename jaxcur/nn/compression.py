"""Compressing a parameter tree to a budget."""

import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from jaxcur.base.checks import as_count, check_non_negative
from jaxcur.nn.budget import Options, share_budget
from jaxcur.nn.calibration import gather_moments, sensitivities, squared_distance
from jaxcur.nn.model import Model
from jaxcur.nn.report import LayerReport, Report
from jaxcur.nn.routes import Route

Params = TypeVar("Params")

_BLIND_ERROR = 0.02  # what a weight may lose when nothing shows how it is used
_PROBE_SAMPLES, _PROBE_BATCHES = 1000, 32


def compress(
    params: Params,
    budget: float | int,
    apply: Callable[[Params, Any], Any] | None = None,
    calibration: Iterable[Any] | None = None,
    *,
    only: str | None = None,
    keep: str | None = None,
    narrow: bool = True,
    max_error: float | None = None,
    progress: bool = True,
) -> tuple[Params, Report]:
    """Shrink a model to a budget, changing its output as little as possible.

    Hidden layers lose units, as in `prune_neurons`. Other weights may become a `CURMatrix`. The
    layers are found by tracing `apply`, which runs on the result as it is. `params` is not changed.

    Args:
        params: any pytree.
        budget: a number of parameters or, as a float in (0, 1], a share of those there are now.
        apply: `apply(params, batch)` gives the floats to preserve, such as logits.
        calibration: an iterable of batches, which is read once; or one array or dict. Without it
            and `apply`, only matrices of nearly low rank are factored.
        only: a regular expression. Just the parameters whose names, such as "blocks/0/kernel",
            contain a match are compressed, and counted by the budget.
        keep: another, for parameters that are counted but must stay as they are.
        narrow: false to factor hidden layers too, which loses more but gives cores to train.
        max_error: the most relative error for any layer. Without calibration it defaults to 0.02.
        progress: whether to draw progress bars on stderr.

    Raises:
        ValueError: naming the layer, if the budget cannot be met, if there are too few samples, or
            if a weight or an activation is not finite.

    Examples:
        >>> keys = jax.random.split(jax.random.key(0), 3)
        >>> params = [jax.random.normal(keys[0], (4, 64)), jax.random.normal(keys[1], (64, 2))]
        >>> def apply(params, x):
        ...     return jnp.tanh(x @ params[0] / 4) @ params[1]
        >>> small, report = compress(params, 0.5, apply, jax.random.normal(keys[2], (500, 4)))
        >>> [w.shape for w in small], report.output_error < 0.02
        ([(4, 32), (32, 2)], True)
    """
    if (apply is None) != (calibration is None):
        raise TypeError("apply and calibration go together: give both, or neither.")
    check_non_negative(max_error, "max_error")
    model = Model(params, apply, only, keep)
    size = model.size({})
    limit = _as_limit(budget, size)

    def bar(items: Iterable[Any], description: str, total: int | None = None) -> Any:
        return tqdm(items, description, total, leave=False, disable=not progress)

    probes: list[Any] = []
    if calibration is None:
        routes = model.blind_routes()
        max_error = _BLIND_ERROR if max_error is None else max_error
    else:
        probes, batches = _first_batches(calibration, model)
        routes = model.traced_routes(probes[0], narrow)
    _check_reachable(model, {route: 1 for route in routes}, limit, "")

    if probes and routes:
        total = len(calibration) if isinstance(calibration, list | tuple) else None
        layers = [route.weight for route in routes]
        found = gather_moments(
            model.forward, model.weights, layers, bar(batches, "calibrating", total)
        )
        for route, moments in zip(routes, found, strict=True):
            if not np.isfinite(moments.covariance).all():
                raise ValueError(f"The input to {model.name(route)} holds NaN or Inf.")
            route.moments = moments

    curves = [route.measure(model.weights, limit / size) for route in bar(routes, "measuring")]
    options = _options(model, routes, curves, limit / size, probes, max_error)
    advice = "" if probes else " Pass apply and calibration, which allow far more."
    least = {route: layer.counts[0] for route, layer in zip(routes, options, strict=True)}
    _check_reachable(model, least, limit, f" with max_error={max_error}", advice)

    shares = share_budget(
        options, lambda counts: model.size(dict(zip(routes, counts, strict=True))), limit
    )
    counts = {
        route: count for route, count in zip(routes, shares, strict=True) if count < route.full
    }
    for route, count in counts.items():
        if route.moments and route.moments.count <= count:
            raise ValueError(
                f"{model.name(route)} saw {int(route.moments.count)} calibration samples, too few "
                f"to keep {count} units. Give it more than that, and if you can several times more."
            )

    weights = list(model.weights)
    fits = {route: route.refit(weights, counts[route]) for route in bar(counts, "fitting")}
    for route, (indices, _) in fits.items():
        route.trim(weights, indices)
    layers_report = _layer_reports(model, routes, counts, fits)
    report = Report(layers_report, size, model.size(counts), _output_error(model, weights, probes))
    return model.tree(weights), report


def _as_limit(budget: Any, size: int) -> int:
    if isinstance(budget, numbers.Integral):
        return min(as_count(budget, "budget"), size)
    if not (isinstance(budget, numbers.Real) and 0 < float(budget) <= 1):
        raise ValueError(f"budget must be an integer, or a float in (0, 1], got {budget!r}.")
    return math.floor(float(budget) * size + 1e-6)


def _first_batches(calibration: Any, model: Model) -> tuple[list[Any], Iterator[Any]]:
    """Enough batches to probe the model with, and an iterator over all."""
    single = hasattr(calibration, "shape") or isinstance(calibration, Mapping)
    batches = iter([calibration] if single else calibration)
    first = list(itertools.islice(batches, 1))
    if not first:
        raise ValueError("calibration holds no batches.")
    wanted = min(math.ceil(_PROBE_SAMPLES / model.samples_in(first[0])), _PROBE_BATCHES)
    first += itertools.islice(batches, wanted - 1)
    return first, itertools.chain(first, batches)


def _check_reachable(
    model: Model, least: dict[Route, int], limit: int, condition: str, advice: str = ""
) -> None:
    if model.size(least) > limit:
        sizes = sorted(model.sizes(least).items(), key=lambda item: -item[1])
        largest = ", ".join(f"{model.names[weight]} ({size:,})" for weight, size in sizes[:4])
        raise ValueError(
            f"A budget of {limit:,} parameters cannot be met{condition}: the least is "
            f"{model.size(least):,}. Most of that is in {largest}.{advice}"
        )


def _options(
    model: Model,
    routes: list[Route],
    curves: list[np.ndarray],
    share: float,
    probes: list[Any],
    max_error: float | None,
) -> list[Options]:
    """Each layer's error curve, in the common currency of the model's output."""
    if probes:
        likely = {
            route.weight: max(curve[int(share * route.full)], 1e-3 * curve[0])
            for route, curve in zip(routes, curves, strict=True)
        }
        prices = sensitivities(model.forward, model.weights, likely, probes)
    else:
        prices = [1 / max(curve[0], np.finfo(float).tiny) for curve in curves]

    options = []
    for route, curve, price in zip(routes, curves, prices, strict=True):
        if not np.isfinite(price):
            raise ValueError(f"apply gives NaN or Inf, at least once {model.name(route)} changes.")
        counts = route.counts()
        if max_error is not None:
            counts = counts[curve[counts] <= max_error**2 * curve[0]]
        sizes = np.array([model.size({route: count}, route.members) for count in counts], float)
        # Error over what is left of the signal: a layer that passes nothing ruins all after it.
        left = np.maximum(1 - curve[counts] / max(curve[0], np.finfo(float).tiny), 1e-6)
        options.append(Options(counts, sizes, price * curve[counts] / left))
    return options


def _layer_reports(
    model: Model, routes: list[Route], counts: dict[Route, int], fits: dict[Route, Any]
) -> dict[str, LayerReport]:
    reports = {}
    for route in routes:
        name = model.name(route)
        sizes = model.size({}, route.members), model.size(counts, route.members)
        if route in fits:
            indices, error = fits[route]
            reports[name] = LayerReport(name, route.name, *sizes, float(error), np.asarray(indices))
        else:
            reports[name] = LayerReport(
                name, "kept", *sizes, note="other layers shrink at less cost"
            )
    for weight, reason in model.reasons.items():
        name, sizes = model.names[weight], (model.size({}, [weight]), model.size(counts, [weight]))
        reports[name] = LayerReport(name, "kept", *sizes, note=reason)
    return reports


def _output_error(model: Model, weights: list[Any], probes: list[Any]) -> float | None:
    if not probes:
        return None
    forward, change, total = jax.jit(model.forward), 0.0, 0.0
    for batch in probes:
        output = forward(model.weights, batch)
        change += squared_distance(forward(weights, batch), output)
        origin = jax.tree.map(lambda x: jnp.where(jnp.isinf(x), x, 0), output)
        total += squared_distance(origin, output)
    return math.sqrt(change / total) if total else 0.0
