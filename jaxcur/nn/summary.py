"""Describing what `compress` did or could do, for its report and its errors."""

from collections.abc import Iterable, Mapping

from jaxcur.nn.model import Model
from jaxcur.nn.report import LayerReport
from jaxcur.nn.routes import Counts, Fit, Route


def check_reachable(
    model: Model, routes: Iterable[Route], least: Counts, limit: int, condition: str, advice: str
) -> None:
    """Raise an error that names the largest weights if the least counts exceed the budget."""
    if model.size(least) <= limit:
        return
    groups = model.by_name(model.counted)
    sizes = {name: model.size(least, weights) for name, weights in groups.items()}
    largest = sorted(sizes, key=lambda name: -sizes[name])[:4]
    listed = ", ".join(f"{name} ({sizes[name]:,})" for name in largest)
    kept = _kept_reports(model, routes, least)
    reasons = "".join(f" {name} is kept: {kept[name].note}." for name in largest if name in kept)
    raise ValueError(
        f"A budget of {limit:,} parameters cannot be met{condition}: the least is "
        f"{model.size(least):,}. Most of that is in {listed}.{reasons}{advice}"
    )


def layer_reports(
    model: Model,
    routes: list[Route],
    counts: Counts,
    fits: Mapping[Route, Fit],
    notes: Mapping[int, str],
) -> dict[str, LayerReport]:
    """Report each route, and then each other matrix. `notes` are by the position of a product."""
    reports, after = {}, model.sizes(counts)
    for route in routes:
        sizes = _share_of(route, model.sizes({}, route.shares)), _share_of(route, after)
        fit = fits.get(route)
        note = fit.note if fit else "other layers shrink at less cost"
        note = "; ".join(filter(None, [note, notes.get(route.position)]))
        name = route.name if route.name not in reports else f"{route.name} (step {route.position})"
        if fit:
            reports[name] = LayerReport(name, route.kind, *sizes, fit.rel_error, fit.indices, note)
        else:
            reports[name] = LayerReport(name, "kept", *sizes, note=note)
    return reports | _kept_reports(model, routes, counts)


def _share_of(route: Route, sizes: Mapping[int, int]) -> int:
    return round(sum(sizes[i] * share for i, share in route.shares.items()))


def _kept_reports(model: Model, routes: Iterable[Route], counts: Counts) -> dict[str, LayerReport]:
    """Report the counted matrices that belong to none of the routes."""
    others = model.counted - {member for route in routes for member in route.shares}
    reports = {}
    for name, weights in model.by_name(i for i in others if model.shapes[i].ndim >= 2).items():
        reasons = (of.get(i) for i in weights for of in (model.reasons, model.explanations))
        sizes = model.size({}, weights), model.size(counts, weights)
        note = (
            "; ".join(dict.fromkeys(filter(None, reasons))) or "narrow and factor leave it no route"
        )
        reports[name] = LayerReport(name, "kept", *sizes, note=note)
    return reports
