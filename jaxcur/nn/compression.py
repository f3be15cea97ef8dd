"""Compressing a parameter tree to a budget."""

import math
import numbers
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

from tqdm import tqdm

from jaxcur.base.checks import as_count, check_non_negative
from jaxcur.nn.allocation import Allocator, allowed_counts, equalised
from jaxcur.nn.calibration import Calibration, Mask
from jaxcur.nn.candidates import by_dimension
from jaxcur.nn.fitters import WithData, WithoutData
from jaxcur.nn.model import Model
from jaxcur.nn.report import Report
from jaxcur.nn.summary import check_reachable, layer_reports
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
    max_bytes: int | None = None,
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
        unseen_ids: whether to replace up to 8% of the ids that look up an embedding by random
            ones, so that the result also serves tokens that the calibration data lack.
        narrow: what may be dropped, from "units", "channels", "heads", and the dimensions of
            "values" and of "keys". False factors hidden layers too, which gives cores to train.
        factor: false to make no `CURMatrix`, so that every weight stays an array.
        equal_widths: give the same size to layers whose names differ only in their digits.
        multiple_of: a number that divides each new width and rank, though not a number of heads.
        max_error: the largest relative error of any layer. Without calibration it defaults to 0.02.
        max_bytes: the memory for activations. If the batches need more, a sample of them is used.
            By default it is 1 GiB, or up to 8 GiB if a wide layer needs the samples.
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
    multiple_of = as_count(multiple_of, "multiple_of")
    max_bytes = None if max_bytes is None else as_count(max_bytes, "max_bytes")
    kinds, model = _as_kinds(narrow), Model(params, apply, only, keep)
    size = model.size({})
    limit = _as_limit(budget, size)

    def bar(items: Iterable[Any], description: str) -> Any:
        return tqdm(items, description, leave=False, disable=not progress)

    fitter: WithData | WithoutData
    if calibration is None:
        fitter = WithoutData(model, factor, bar)
        max_error = _MAX_ERROR_WITHOUT_DATA if max_error is None else max_error
    else:
        data = Calibration(model, calibration, mask, max_bytes)
        fitter = WithData(model, data, kinds, factor, unseen_ids, bar)
    groups = equalised(model, fitter.groups) if equal_widths else fitter.groups
    options = {group: allowed_counts(group, multiple_of) for group in groups}
    least = by_dimension({group: counts[0] for group, counts in options.items()})
    check_reachable(model, fitter.routes, least, limit, "", "")

    # A bound on each layer's error concerns all directions alike.
    curves, measured = fitter.survey(limit / size, isotropic=max_error is not None)
    allocator = Allocator(model, options, curves, measured, max_error)
    condition = "" if max_error is None else f" with max_error={max_error}"
    while True:  # A second round is rare.
        check_reachable(model, fitter.routes, allocator.least, limit, condition, fitter.advice)
        counts = allocator.allocate(limit)
        padded, fits = fitter.fit(counts)
        if allocator.tighten(fits, counts):
            continue
        weights, output_error, broken = fitter.finish(padded, counts, allocator.choices)
        if not broken:
            break
        for group in broken:
            del allocator.choices[group]

    layers = layer_reports(model, fitter.routes, counts, fits, fitter.notes)
    return model.tree(weights), Report(layers, size, model.size(counts), output_error)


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
