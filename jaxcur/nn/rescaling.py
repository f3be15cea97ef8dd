"""Comparing the trace of a narrowed model with that of the original.

A model's code may read its widths from its weights. Attention divides its scores by the square root
of the depth, for instance. Where such a scalar multiplies a product's operand or result, the
weights are rescaled to cancel its change. Any other difference in the traces rules narrowing out.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxcur.nn.calibration import Batch
from jaxcur.nn.indices import PRODUCTS, REDUCTIONS, SLICES, VIEWS
from jaxcur.nn.model import Model
from jaxcur.nn.parts import Part
from jaxcur.nn.program import Program, Step
from jaxcur.nn.routes import Counts
from jaxcur.nn.structure import Layer
from jaxcur.nn.widths import Width


class Gains:
    """The scalar factors beside each product of a program.

    Attributes:
        by_product: for each, the whole factor, and the part of it that follows an added bias.
        others: the other floating scalars, as text so that NaN equals itself.
    """

    def __init__(self, program: Program):
        self._program, self._claimed = program, set[Step]()
        products = [step for step in program.steps if step.name in PRODUCTS]
        before = [math.prod(map(self._before, step.inputs)) for step in products]
        after = [self._after(step.outputs[0]) for step in products]
        self.by_product = np.array([(b * a, c) for b, (a, c) in zip(before, after, strict=True)])
        rest = (v for step in program.steps if step not in self._claimed for v in step.inputs)
        scalars = (program.scalar(v) for v in rest if program.is_float(v))
        self.others = {repr(float(x)) for x in scalars if x is not None}

    def _factor(self, step: Step, value: int) -> float | None:
        """Return the factor by which a step scales a value, if that is all that it does."""
        if step.name in VIEWS and len(step.inputs) == 1:
            return 1.0
        if step in self._claimed or not (
            step.name == "mul" or (step.name, step.inputs[0]) == ("div", value)
        ):
            return None
        scalar = self._program.scalar(step.inputs[step.inputs[0] == value])
        if scalar is None or not float(scalar):
            return None
        self._claimed.add(step)
        return float(scalar) ** (1 if step.name == "mul" else -1)

    def _before(self, value: int) -> float:
        program, gain = self._program, 1.0
        while program.only_reader(value) and value in program.maker:
            step = program.steps[program.maker[value]]
            value = next((v for v in step.inputs if program.scalar(v) is None), -1)
            if value < 0 or (factor := self._factor(step, value)) is None:
                break
            gain *= factor
        return gain

    def _after(self, value: int) -> tuple[float, float]:
        program, gains, biased = self._program, [1.0, 1.0], False
        while step := program.only_reader(value):
            if step.name == "add" and not biased and not program.varying.issuperset(step.inputs):
                biased = True
            elif (factor := self._factor(step, value)) is not None:
                gains = [gains[0] * factor, gains[1] * factor**biased]
            else:
                break
            value = step.outputs[0]
        return gains[0], gains[1]


class Comparison:
    """Traces a model at smaller sizes, on one batch."""

    def __init__(self, model: Model, batch: Batch):
        self._model, self._batch = model, batch.data
        self._structure, self._widths = batch.trace.structure, batch.trace.widths
        self._gains = Gains(batch.trace.program)

    def runs(self, counts: Counts) -> Program | None:
        """Return the trace at these counts, if its outputs have the original shapes."""
        original = self._structure.program
        try:
            program = Program(self._model.call, self._model.resized(counts), self._batch)
        except Exception:  # Each framework has its own errors for a parameter that it rejects.
            return None
        shapes = [[p.shapes[value] for value in p.outputs] for p in (program, original)]
        return program if shapes[0] == shapes[1] else None

    def rescalings(self, counts: Counts) -> list[tuple[Part, float]] | None:
        """Return the factors that weights need at these widths, or None if no factors will do."""
        counts = {width: n for width, n in counts.items() if isinstance(width, Width)}
        if not counts:
            return []
        program = self.runs(counts)
        if not program or list(_sizes(program)) != list(self._expected_sizes(counts)):
            return None
        gains, factors = Gains(program), []
        if gains.others != self._gains.others:
            return None
        steps = enumerate(self._structure.program.steps)
        positions = [position for position, step in steps if step.name in PRODUCTS]
        for position, ratios in zip(
            positions, self._gains.by_product / gains.by_product, strict=True
        ):
            for parts, ratio in zip(self._scalable(position), ratios, strict=True):
                if ratio == 1:
                    continue
                if (
                    not (parts and math.isfinite(ratio))
                    or {p.weight for p in parts} - self._model.free
                ):
                    return None
                factors += [(part, float(ratio)) for part in parts]
        return factors

    def _scalable(self, position: int) -> tuple[list[Part], list[Part]]:
        """Return the parts that scale a product, and those that scale its bias."""
        product = self._widths.products.get(position)
        if isinstance(product, Layer):
            return [product.weight], [product.bias] if product.bias else []
        return self._widths.sums[position][0].origins[0].sources if product else [], []

    def _expected_sizes(self, counts: Counts) -> Iterator[Any]:
        graph, lengths = self._structure.graph, {width.index: n for width, n in counts.items()}

        def size(value: int) -> int:
            if 0 in graph.program.shapes[value]:
                return 0
            return math.prod(lengths.get(i, graph.sizes[i]) for i in graph.of(value))

        return _sizes(graph.program, size)


def _sizes(program: Program, size: Any = None) -> Iterator[Any]:
    """Yield the sizes of what products, reductions and slices read and make, and where they cut."""
    size = size or (lambda value: math.prod(program.shapes[value]))
    for step in program.steps:
        if step.name in (*PRODUCTS, *REDUCTIONS, *SLICES):
            yield step.name, [size(value) for value in step.inputs + step.outputs]
        if step.name in ("slice", "dynamic_slice") and not step.params.get("strides"):
            starts = step.params.get("start_indices") or map(program.scalar, step.inputs[1:])
            pairs = zip(starts, program.shapes[step.inputs[0]], strict=True)
            yield [int(start) / length for start, length in pairs if start]
