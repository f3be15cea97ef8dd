"""Finding the indices that can be shortened: hidden units, channels, heads and their dimensions.

Such an index is not fixed, so only weights set its length, and products are the only steps that
combine its entries. Each product must draw on its own parts of those weights. It can then drop any
positions that it likes, as long as all the products over one index keep equally many. That covers
the queries, keys and values of a fused weight, and the layers of a stacked one.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Collection
from typing import Any

import jax

from jaxcur.nn.indices import JOINS, PRODUCTS, REDUCTIONS, SLICES, VIEWS, Cut
from jaxcur.nn.parts import Part, any_overlap, outermost
from jaxcur.nn.program import Program, Step
from jaxcur.nn.structure import Layer, Product, Structure

KINDS = UNITS, CHANNELS, HEADS, VALUES, KEYS = "units", "channels", "heads", "values", "keys"
_LINEAR = {*VIEWS, *SLICES, *JOINS, *PRODUCTS, "add", "div", "mul", "neg", "reduce_sum", "sub"}


@dataclasses.dataclass(eq=False)
class Width:
    """An index that can be shortened.

    Attributes:
        index, full: the index and its length.
        axes: for each weight that has the index, the axis along which it runs.
        wholes: each of those weights, as a part.
        counts_heads: whether its positions are whole heads of attention.
    """

    index: int
    full: int
    axes: dict[int, int]
    wholes: dict[int, Part]
    counts_heads: bool = False

    @property
    def role(self) -> tuple[int, ...]:
        """Its places among the indices of its weights, which are the same in every block."""
        return tuple(sorted(part.indices.index(self.index) for part in self.wholes.values()))

    @property
    def members(self) -> list[int]:
        """The weights that change size."""
        return list(self.axes)

    def size(self, weight: int, size: int, count: int) -> int:
        """Return the number of entries that a weight of this size keeps."""
        return size // self.full * count

    def resize(self, shapes: list[Any], count: int) -> None:
        for weight, axis in self.axes.items():
            shape = list(shapes[weight].shape)
            shape[axis] = self.size(weight, shape[axis], count)
            shapes[weight] = jax.ShapeDtypeStruct(shape, shapes[weight].dtype)


@dataclasses.dataclass
class Origin:
    """How one operand of a product comes to have an index.

    Attributes:
        parts: the parts of weights that give it the index.
        sources: those to which it is proportional, position by position; or none.
        is_linear: whether any change of basis in the sources carries through to the operand.
        beside: the other indices that keep their entries apart all the way.
        pairings: the products of activations on the way. Values pass one, and heads pass two.
    """

    parts: list[Part]
    sources: list[Part]
    is_linear: bool
    beside: set[int]
    pairings: set[int]


@dataclasses.dataclass(eq=False)
class Sum:
    """One product's sum over a width.

    Attributes:
        origins: that of the product's input, and that of its other operand.
        groups: the indices, such as heads, for each position of which it makes its own choice.
        kind: what its positions are, from `KINDS`.
    """

    width: Width
    origins: list[Origin]
    groups: list[int]
    kind: str

    @property
    def parts(self) -> list[Part]:
        return [part for origin in self.origins for part in origin.parts]

    @property
    def noun(self) -> str:
        if self.kind == HEADS and self.groups:
            return "heads in each group"
        return {VALUES: "value dimensions", KEYS: "key dimensions"}.get(self.kind, self.kind)

    @property
    def can_rotate(self) -> bool:
        """Whether it is a sum over a head's dimensions, in which the basis is arbitrary."""
        return self.kind in (VALUES, KEYS) and all(o.is_linear for o in self.origins)


class Widths:
    """The widths of a program.

    Attributes:
        products: its layers and pairings in order, by the position of their step.
        sums: the sums over widths that each of those makes.
        obstacles: for each product, why its other sums cannot be shortened.
    """

    def __init__(self, structure: Structure):
        self._structure, graph, program = structure, structure.graph, structure.program
        self._axes: dict[int, dict[int, int]] = collections.defaultdict(dict)
        for weight in range(program.n_weights):
            for axis in range(len(program.shapes[weight])):
                for index in graph.of(weight, [axis]):
                    self._axes[index][weight] = axis
        positions = collections.defaultdict(list)
        for position, summed in graph.summed.items():
            for index in graph.split(summed):
                positions[index].append(position)

        self.sums: dict[int, list[Sum]] = collections.defaultdict(list)
        self.obstacles: dict[int, dict[int, str]] = collections.defaultdict(dict)
        self._sides: dict[int, int] = {}  # for each pairing, the operand that counts as its input
        for index in (index for index in positions if index in self._axes):
            if cause := graph.fixed.get(index) or self._add(index, positions[index]):
                for position in positions[index]:
                    self.obstacles[position][index] = cause

        pairings = {p: self._pairing(p) for p in self.sums if p not in structure.layers}
        self.products: dict[int, Product] = dict(sorted((structure.layers | pairings).items()))

    def _add(self, index: int, positions: list[int]) -> str | None:
        """Record the sums over an index, or return the reason why it cannot be shortened."""
        program, graph, sums = self._structure.program, self._structure.graph, {}
        wholes = {weight: Part.of(graph, weight) for weight in self._axes[index]}
        width = Width(index, graph.sizes[index], self._axes[index], wholes)
        taken: dict[int, list[Part]] = collections.defaultdict(list)
        for position in positions:
            operands, layer = program.steps[position].inputs, self._structure.layers.get(position)
            origins = [self.origin(value, width.index) for value in operands]
            parts = [part for origin in origins for part in origin.parts]
            if any(any_overlap([part], taken[part.weight]) for part in parts):
                return "several products share them, or a weight that runs along them"
            for part in parts:
                taken[part.weight].append(part)
            if layer and layer.is_writable:
                side = operands.index(layer.input)
            elif not layer and (side := self._scalable_side(position, origins)) is not None:  # type: ignore[assignment]
                self._sides[position] = side
            else:
                return "a product that is not a layer of its own sums over them"

            def precedes(i: int, parts: list[Part] = parts) -> bool:
                return all(i in p.indices[: p.indices.index(width.index)] for p in parts)

            beside = origins[0].beside & origins[1].beside
            rows = layer.rows if layer else graph.of(operands[side])
            groups = [i for i in rows if i in beside and precedes(i)]
            kind = _kind(layer, origins[side])
            width.counts_heads |= kind == HEADS
            sums[position] = Sum(width, [origins[side], origins[1 - side]], groups, kind)
        for position, each in sums.items():
            self.sums[position].append(each)
        return None

    def _scalable_side(self, position: int, origins: list[Origin]) -> int | None:
        """Return the operand of a pairing that some weights scale, without scaling the other."""
        program = self._structure.program
        step = program.steps[position]
        if step.name != "dot_general" or not program.varying.issuperset(step.inputs):
            return None
        queries = _query_side(program, step)
        for side in [self._sides[position]] if position in self._sides else (queries, 1 - queries):
            if origins[side].sources and not any_overlap(
                origins[side].sources, origins[1 - side].parts
            ):
                return side
        return None

    def origin(self, operand: int, index: int) -> Origin:
        """Follow an index back from a value to the weights."""
        graph, program = self._structure.graph, self._structure.program
        found = Origin([], [], True, set(graph.of(operand)) - {index}, set())
        pending: list[tuple[int, frozenset[Cut], bool]] = [(operand, frozenset(), True)]
        seen, proportional, factors = set(pending), True, list[Part]()
        while pending:
            value, cuts, is_source = pending.pop()
            found.beside &= set(graph.of(value))
            if value < program.n_weights:
                (found.sources if is_source else factors).append(Part.of(graph, value, cuts))
            if value not in program.maker:
                continue
            step = program.steps[program.maker[value]]
            mixed = set(graph.split(graph.mixed[program.maker[value]]))
            found.beside -= mixed
            if step.name in PRODUCTS and program.varying.issuperset(step.inputs):
                found.pairings.add(program.maker[value])

            inputs = [v for v in step.inputs if index in graph.of(v)]
            followed = inputs
            if step.name in ("mul", "div", *PRODUCTS):
                numerators = [v for v in inputs if step.name != "div" or v == step.inputs[0]]
                followed = sorted(numerators, key=lambda v: v not in program.varying)[:1]
            complete = step.name not in ("add", "sub", *JOINS) or len(inputs) == len(step.inputs)
            distinct = step.name not in ("mul", "div") or len(set(step.inputs)) > 1
            if is_source and not (step.name in _LINEAR and followed and complete and distinct):
                proportional = False
            for v in inputs:
                unmixed = set(graph.of(v)) - mixed
                kept = {cut for cut in cuts if unmixed.issuperset(graph.split([cut.along]))}
                item = (
                    v,
                    frozenset([*kept, *graph.cuts.get(value, ())]),
                    is_source and v in followed,
                )
                pending += [item] * (item not in seen)
                seen.add(item)

        sources, found.parts = outermost(found.sources), outermost(found.sources + factors)
        apart = not any(a.overlaps(b) for a, b in itertools.combinations(sources, 2))
        found.sources = (
            sources if proportional and apart and not any_overlap(factors, sources) else []
        )
        found.is_linear = bool(found.sources) and not factors
        return found

    def _pairing(self, position: int) -> Product:
        structure, side = self._structure, self._sides[position]
        step = structure.program.steps[position]
        value, axes = step.inputs[side], step.params["dimension_numbers"][0][side]
        summed = structure.graph.of(value, axes)
        groups = {i for each in self.sums[position] for i in each.groups}
        extra = [i for i in structure.graph.of(value) if i in groups and i not in summed]
        layout = structure.layout(value, axes, extra)
        return Product(position, value, layout, extra + summed, value, layout, (axes, axes))

    def among(self, weights: set[int], kinds: Collection[str]) -> list[Width]:
        """Return the widths of these kinds that only these weights have, in program order."""
        sums = [each for position in self.products for each in self.sums[position]]
        excluded = {each.width for each in sums if each.kind not in kinds}
        widths = dict.fromkeys(each.width for each in sums if each.width not in excluded)
        return [width for width in widths if weights.issuperset(width.members)]


def _query_side(program: Program, pairing: Step) -> int:
    """Return the operand whose tokens a following softmax does not sum over.

    The errors of queries are nearly independent. Those of keys are not: a common shift is harmless.
    """
    (summed, _), (batched, _) = pairing.params["dimension_numbers"]
    value, n_first = pairing.outputs[0], len(program.shapes[pairing.inputs[0]]) - len(summed)
    from_first = [len(batched) <= axis < n_first for axis in range(len(program.shapes[value]))]
    while program.readers[value] and value not in program.outputs:
        step = program.steps[program.readers[value][0]]
        if step.name in REDUCTIONS:
            return int(any(from_first[axis] for axis in step.params["axes"]))
        if step.name == "transpose":
            from_first = [from_first[axis] for axis in step.params["permutation"]]
        elif program.shapes[step.outputs[0]] != program.shapes[value]:
            break
        value = step.outputs[0]
    return 0


def _kind(layer: Layer | None, origin: Origin) -> str:
    if layer is None:
        return KEYS
    if origin.pairings:
        return HEADS if len(origin.pairings) > 1 else VALUES
    return UNITS if layer.layout.patches is None else CHANNELS
