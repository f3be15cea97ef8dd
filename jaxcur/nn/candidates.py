"""Deciding which layers of a model can be narrowed or factored, and why the others cannot."""

import collections
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from jaxcur.nn.calibration import Trace
from jaxcur.nn.factoring import Factoring, Refactoring
from jaxcur.nn.model import Model
from jaxcur.nn.narrowing import LayerNarrowing, PairNarrowing
from jaxcur.nn.parts import any_overlap, label
from jaxcur.nn.rescaling import Comparison
from jaxcur.nn.routes import Dimension, Route
from jaxcur.nn.structure import Layer, Structure
from jaxcur.nn.widths import Width

Group = tuple[Dimension, ...]
"""Dimensions that must keep the same share. The first is the shortest, and gives the count."""

_FEW = 4  # Up to this many alike layers that fail together are each tried alone.
_FIXED_IN_CODE = "apply depends on their number"


def by_dimension(counts: Mapping[Any, int]) -> dict[Dimension, int]:
    """From the counts of groups, return that of each dimension that shrinks."""
    shrinking = ((group, int(n)) for group, n in counts.items() if n < group[0].full)
    return {each: n * each.full // group[0].full for group, n in shrinking for each in group}


def as_group(dimensions: Iterable[Dimension]) -> Group:
    return tuple(sorted(dict.fromkeys(dimensions), key=lambda dimension: dimension.full))


def routes_without_data(model: Model) -> list[Route]:
    """Return a factoring for every free matrix, since nothing shows how each is used."""
    dense = model.free - {i for factors in model.factored.values() for i in factors}
    routes = [
        Factoring(model.names[i], 0, [i], 0, model.shapes[i].shape)
        for i in sorted(dense)
        if model.shapes[i].ndim == 2 and model.shapes[i].size
    ]
    return [*_shrinking(model, [*routes, *_refactorings(model, None)])]


class Candidates:
    """The ways in which a traced model can shrink.

    Attributes:
        routes: a narrowing for each product that allows one and a factoring for other layers, in
            program order.
        groups: their dimensions.
        notes: by the position of a product, why some of its sums stay whole.
    """

    def __init__(
        self,
        model: Model,
        trace: Trace,
        comparison: Comparison,
        kinds: Collection[str],
        factor: bool,
        bar: Callable[..., Iterable[Any]],
    ):
        structure, widths, self._bar = trace.structure, trace.widths, bar
        self._model, self._widths, self._comparison = model, widths, comparison
        model.reasons.update(dict.fromkeys(model.tied & model.free, "it is tied"))
        free = model.free - model.tied - {i for parts in model.factored.values() for i in parts}
        self.groups = self._accepted_widths(widths.among(free, kinds))
        accepted = {width for group in self.groups for width in group}

        self.routes: list[Route] = []
        for position, product in widths.products.items():
            sums = [each for each in widths.sums[position] if each.width in accepted]
            shape = structure.graph.shape(product.rows)
            if sums and isinstance(product, Layer):
                name = model.names[product.weight.weight] + label([product.weight])
                bias = product.bias if product.bias and product.bias.weight in free else None
                self.routes.append(LayerNarrowing(name, position, product, sums, shape, bias))
            elif sums:
                sources = sums[0].origins[0].sources
                weight = max((p.weight for p in sources), key=lambda i: model.shapes[i].size)
                name = model.names[weight] + label([p for p in sources if p.weight == weight])
                self.routes.append(PairNarrowing(name, position, product, sums, shape))

        unchanged = free - {i for width in accepted for i in width.members}
        layers = {layer.weight.weight: layer for layer in structure.layers.values()}
        factorings = [
            Factoring(model.names[i], layer.position, [i], layer.in_axis, model.shapes[i].shape)
            for i, layer in layers.items()
            if i in unchanged and layer.in_axis is not None
        ]
        if factor:
            factorings = self._accepted_factorings([*factorings, *_refactorings(model, layers)])
            self.routes = sorted([*self.routes, *factorings], key=lambda route: route.position)
            self.groups += [(route,) for route in factorings]
        self._explain(structure, accepted, free, kinds)

    def _accepted_widths(self, widths: list[Width]) -> list[Group]:
        """Return the widths at which the user's code still computes the same function."""

        def works(groups: list[Any]) -> bool:
            # One unit fewer reveals code that needs a divisible width. Half of the units reveal a
            # constant that depends on the width even in half precision. Neighbours differ, to
            # reveal code that takes one layer's width for all.
            def counts(shift: int) -> dict[Dimension, int]:
                fulls = {tuple(group): group[0].full for group in groups}
                numbered = enumerate(fulls.items(), shift)
                return by_dimension({g: n - 1 if i % 2 else n // 2 for i, (g, n) in numbered})

            return all(self._comparison.rescalings(counts(i)) is not None for i in (0, 1))

        if works(alone := [(width,) for width in widths]):
            return [*alone]
        accepted: list[Any] = []
        failed = []
        for alike in self._bar(by_role(self._model, widths), "finding layers"):
            passed = _passing([(width,) for width in alike], works)
            accepted += passed
            failed += [] if passed else [alike]
        # Some code needs equal widths: in a block's keys and values, or in all its blocks.
        for first, second in itertools.combinations(list(failed), 2):
            pairs = list(map(as_group, zip(first, second, strict=False)))
            ratio = pairs[0][1].full / pairs[0][0].full  # Rotary keys are counted in pairs.
            same = len(first) == len(second) and ratio in (1, 2)
            if same and first in failed and second in failed and works(pairs):
                accepted += pairs
                failed = [alike for alike in failed if alike not in (first, second)]
        return accepted + [tuple(alike) for alike in failed if alike[1:] and works([alike])]

    def _accepted_factorings(self, candidates: Iterable[Factoring]) -> list[Factoring]:
        def works(routes: list[Factoring]) -> bool:
            return bool(self._comparison.runs({route: route.full - 1 for route in routes}))

        routes = _shrinking(self._model, candidates)
        if not routes or works(routes):
            return routes
        passed = [r for alike in by_role(self._model, routes) for r in _passing(alike, works)]
        for route in set(routes) - set(passed):
            self._model.reasons[route.members[0]] = "apply does not multiply it with @"
        return passed

    def _explain(
        self, structure: Structure, accepted: set[Any], free: set[int], kinds: Collection[str]
    ) -> None:
        """Record why sums stay whole, and so why the weights that run along them do."""
        self.notes: dict[int, str] = {}
        by_index: dict[int, str] = {}
        for position in structure.graph.summed if kinds else ():
            causes = {
                i: f"some inputs of a product are kept, as {c}"
                for i, c in self._widths.obstacles[position].items()
            }
            for each in self._widths.sums[position]:
                if each.width not in accepted and each.kind in kinds:
                    allowed = free.issuperset(each.width.members)
                    cause = _FIXED_IN_CODE if allowed else "one of their weights must not change"
                    causes[each.width.index] = f"its {each.noun} are kept, as {cause}"
                    self.notes[position] = causes[each.width.index]
            by_index |= causes
        in_layers = {layer.weight.weight for layer in structure.layers.values()}
        for i in self._model.free:
            found = (by_index[index] for index in structure.graph.of(i) if index in by_index)
            uses = structure.uses[i]
            own = "it is used more than once" if any_overlap(uses[:1], uses[1:]) else ""
            if i not in in_layers:
                own = own or ("no product has it as a weight" if uses else "apply does not use it")
            self._model.explanations[i] = "; ".join(dict.fromkeys(filter(None, [own, *found])))


def by_role(model: Model, dimensions: Iterable[Any]) -> list[list[Any]]:
    """Group the dimensions that play the same part in different blocks, by names and shapes."""
    roles = collections.defaultdict(list)
    for dimension in dimensions:
        names = [re.sub(r"\d+", "", model.names[i]) for i in dimension.members]
        shapes = [model.shapes[i].shape for i in dimension.members]
        role = dimension.role if isinstance(dimension, Width) else None
        roles[dimension.full, role, *sorted(zip(names, shapes, strict=True))].append(dimension)
    return list(roles.values())


def _passing(alike: list[Any], works: Callable[[list[Any]], bool]) -> list[Any]:
    """Return those that work, in a number of traces that seldom grows with the model's depth."""
    if works(alike):
        return alike
    if len(alike) == 1 or (len(alike) > _FEW and not (works(alike[:1]) or works(alike[-1:]))):
        return []
    return [each for each in alike if works([each])]


def _refactorings(model: Model, layers: Mapping[int, Layer] | None) -> Iterator[Factoring]:
    """Yield a route for each `CURMatrix`. With a trace, it must be the weight of one product."""
    for name, factors in model.factored.items():
        if len(factors) != 3 or not model.free - model.tied >= set(factors):
            continue
        left, core, right = (model.shapes[i].shape for i in factors)
        first, in_axis, position = factors[0], 0, 0
        if layers is not None:
            if not layers.keys() >= set(factors):
                continue
            first = min(factors, key=lambda i: layers[i].position)
            in_axis, position = layers[first].in_axis or 0, layers[first].position
        if len(core) == 2 and first == factors[2 * in_axis]:
            yield Refactoring(name, position, factors, in_axis, (left[0], right[1]), min(core))


def _shrinking(model: Model, routes: Iterable[Factoring]) -> list[Factoring]:
    """Return the routes that have a rank at which the layer is smaller."""
    routes = list(routes)
    model.reasons.update((route.members[0], "it would grow") for route in routes if route.full == 1)
    return [route for route in routes if route.full > 1]
