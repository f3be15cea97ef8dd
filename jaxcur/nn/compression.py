"""Compressing a parameter tree to a budget."""

import math
import numbers
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

from tqdm import tqdm

from jaxcur.base.checks import as_count, check_non_negative
from jaxcur.nn.allocation import Allocator, allowed_counts, equalised
from jaxcur.nn.calibration import Calibration, Mask
from jaxcur.nn.candidates import Candidates, Group, by_dimension, routes_without_data
from jaxcur.nn.model import Model
from jaxcur.nn.parts import Weights
from jaxcur.nn.passes import Passes
from jaxcur.nn.removal import shrunk
from jaxcur.nn.report import Report
from jaxcur.nn.rescaling import Comparison
from jaxcur.nn.summary import check_reachable, layer_reports
from jaxcur.nn.verification import compare
from jaxcur.nn.vocabulary import add_unseen_ids
from jaxcur.nn.widths import KINDS

Params = TypeVar("Params")

_MAX_ERROR_WITHOUT_DATA = 0.02


def compress(
    params: Params,
    budget: float | int,
    apply: Callable[[Params, Any], Any] | None = None,
    calibration: Iterable[Any] | None = None,
    *,
    only: str | None = None,
    keep: str | None = None,
    mask: Mask = None,
    unseen_ids: bool = True,
    narrow: bool | str | Collection[str] = True,
    factor: bool = True,
    equal_widths: bool = False,
    multiple_of: int = 1,
    max_error: float | None = None,
    max_bytes: int = 2**30,
    progress: bool = True,
) -> tuple[Params, Report]:
    """Shrink a model to a budget, changing its output as little as possible.

    Layers lose hidden units, channels, heads and the dimensions of heads, and stay dense. Other
    weights may become a `CURMatrix`. The layers are found by tracing `apply`, and fitted in order,
    so that each corrects those before it. The result is then run on calibration examples that were
    held back from the fit, and any layer whose change `apply` does not follow is left as it was.

    Args:
        params: any pytree, which is not changed. A matrix that it holds twice stays tied.
        budget: a number of parameters or, as a float in (0, 1], a fraction of the present number.
        apply: `apply(params, batch)` returns the floats to preserve, such as logits.
        calibration: an iterable of batches, which is read once; or one array or dict. Without it
            and `apply`, only matrices of nearly low rank are factored.
        only: a regular expression. Only parameters whose names, such as "blocks/0/kernel", contain
            a match are compressed and counted by the budget.
        keep: a regular expression for parameters that are counted but must stay as they are.
        mask: a key of each batch, or a function of it, that gives false or 0 on padding. By default
            it is a batch's "attention_mask", if it has one of shape (examples, tokens).
        unseen_ids: whether to replace up to 15% of the ids that look up an embedding by random ones,
            so that the result also serves tokens that the calibration data lack.
        narrow: what may be dropped, from "units", "channels", "heads", and the dimensions of
            "values" and of "keys". False factors hidden layers too, which gives cores to train.
        factor: false to make no `CURMatrix`, so that every weight stays an array.
        equal_widths: give the same size to layers whose names differ only in their digits.
        multiple_of: a number that divides each new width and rank, though not a number of heads.
        max_error: the largest relative error of any layer. Without calibration it defaults to 0.02.
        max_bytes: the memory for activations. If the batches need more, a sample of them is used.
        progress: whether to draw progress bars on stderr.

    Returns:
        The compressed parameters, on which `apply` runs as it is, and a `Report`.

    Raises:
        ValueError: naming the layer, if the budget cannot be met, if there are too few samples, or
            if a weight or an activation is not finite.
        TypeError: if only one of `apply` and `calibration` is given, or `apply` returns no floats.

    Examples:
        >>> import jax, jax.numpy as jnp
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
    multiple_of, max_bytes = as_count(multiple_of, "multiple_of"), as_count(max_bytes, "max_bytes")
    kinds, model = _as_kinds(narrow), Model(params, apply, only, keep)
    size = model.size({})
    limit = _as_limit(budget, size)

    def bar(items: Iterable[Any], description: str) -> Any:
        return tqdm(items, description, leave=False, disable=not progress)

    if calibration is None:
        routes, notes, comparison = routes_without_data(model) if factor else [], {}, None
        groups: list[Group] = [tuple(route.dimensions) for route in routes]
        max_error = _MAX_ERROR_WITHOUT_DATA if max_error is None else max_error
        advice = " Pass apply and calibration, which allow far more."
    else:
        data, advice = Calibration(model, calibration, mask), ""
        comparison = Comparison(model, data.first)
        found = Candidates(model, data.first.trace, comparison, kinds, factor, bar)
        routes, groups, notes = found.routes, found.groups, found.notes
    groups = equalised(model, groups) if equal_widths else groups
    options = {group: allowed_counts(group, multiple_of) for group in groups}
    least = by_dimension({group: counts[0] for group, counts in options.items()})
    check_reachable(model, routes, least, limit, "", "")

    if calibration is None:
        measured = []
        curves = {
            route: route.survey(model.weights, None, None, 1) for route in bar(routes, "ranking")
        }
    else:
        data.read(max_bytes, bar)
        if unseen_ids:
            add_unseen_ids(data.fitted)
        passes = Passes(data, routes, bar)
        metrics = passes.metrics(model.weights, isotropic=max_error is not None)
        measured = list(metrics)
        curves = passes.survey(model.weights, metrics, limit / size)
    allocator = Allocator(model, options, curves, measured, max_error)

    condition, error = "" if max_error is None else f" with max_error={max_error}", None
    while True:
        check_reachable(model, routes, allocator.least, limit, condition, advice)
        counts = allocator.allocate(limit)
        if calibration is None:
            padded = Weights(model.weights)
            shrinking = [route for route in routes if route.shrinks(counts)]
            fits = {route: route.fit(padded, counts, []) for route in bar(shrinking, "fitting")}
        else:
            padded, fits = passes.fit(model.weights, counts)
        too_far = [r for r in fits if max_error is not None and fits[r].rel_error > max_error]
        for route in too_far:
            allocator.tighten(route, counts, max_error / fits[route].rel_error)  # type: ignore[operator]
        if too_far:
            continue
        weights = shrunk(padded, routes, counts, comparison)
        if calibration is None:
            break
        error, agrees = compare(model, data, passes, padded, weights, bar) if fits else (0.0, True)

        def fails_alone(group: Group) -> bool:
            own = {dimension: counts[dimension] for dimension in group if dimension in counts}  # noqa: B023
            alone = shrunk(padded, routes, own, comparison)  # noqa: B023
            return bool(own) and not compare(model, data, passes, padded, alone, bar)[1]  # noqa: B023

        # A discrepancy that no single layer causes, such as rounding, is part of the measured error.
        broken = (
            []
            if agrees
            else list(filter(fails_alone, bar(list(allocator.choices), "tracing a fault")))
        )
        if not broken:
            if not math.isfinite(error):
                names = ", ".join(route.name for route in fits)
                raise ValueError(
                    f"apply fails or gives NaN or Inf once {names} are all compressed."
                )
            break
        for group in broken:
            del allocator.choices[group]
            for route in (route for route in routes if set(route.dimensions) & set(group)):
                notes[route.position] = f"apply computes something else once it is {route.kind}"

    assert weights is not None
    layers = layer_reports(model, routes, counts, fits, notes)
    return model.tree(weights), Report(layers, size, model.size(counts), error)


def _as_kinds(narrow: Any) -> Collection[str]:
    if not isinstance(narrow, Collection):
        return KINDS if narrow else ()
    kinds = {narrow} if isinstance(narrow, str) else set(narrow)
    if not kinds.issubset(KINDS):
        raise ValueError(f"narrow must be true, false or some of {KINDS}, got {narrow!r}.")
    return kinds


def _as_limit(budget: Any, size: int) -> int:
    if isinstance(budget, numbers.Integral):
        return min(as_count(budget, "budget"), size)
    if not (isinstance(budget, numbers.Real) and 0 < float(budget) <= 1):
        raise ValueError(f"budget must be an integer, or a float in (0, 1], got {budget!r}.")
    return math.floor(float(budget) * size + 1e-6)
