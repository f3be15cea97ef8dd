"""Finding a model's layers in its forward pass.

A layer multiplies activations by a weight that has no other use. A pairing multiplies activations
by activations, as attention does with its queries and keys.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcur.nn.indices import COPIES, SLICES, VIEWS, Cut, Indices
from jaxcur.nn.parts import Part
from jaxcur.nn.program import Program, Step


class Layout(NamedTuple):
    """How to arrange a value as a matrix with one sample in each row.

    Attributes:
        shape: the lengths of the value's indices.
        features: the positions, among those, of the indices that run along a sample.
        patches: for the input of a convolution, its settings. A sample is then one patch.
    """

    shape: tuple[int, ...]
    features: tuple[int, ...]
    patches: Any = None

    @property
    def width(self) -> int:
        return math.prod(self.shape[i] for i in self.features)

    def rows(self, x: Any) -> Any:
        others = [i for i in range(len(self.shape)) if i not in self.features]
        return x.reshape(self.shape).transpose(*others, *self.features).reshape(-1, self.width)

    def samples(self, x: Array) -> Array:
        if self.patches is not None:
            x = lax.conv_general_dilated_patches(x, **dict(self.patches))
        return self.rows(x)

    def mask(self, mask: np.ndarray) -> np.ndarray:
        """Turn a mask of the value's shape, constant along each sample, into one of the samples."""
        first = tuple(0 if i in self.features else slice(None) for i in range(len(self.shape)))
        return mask.reshape(self.shape)[first].ravel()


@dataclasses.dataclass(eq=False)
class Product:
    """A product whose input can be sampled.

    Attributes:
        position: that of its step.
        input, layout: the activations, and how to sample them.
        rows: the indices that run along a sample.
        tap, tap_layout: the value whose cotangent measures the effect of an error, likewise.
        summed_axes: the axes of `tap`, and of `input`, that belong to a sample.
    """

    position: int
    input: int
    layout: Layout
    rows: list[int]
    tap: int
    tap_layout: Layout
    summed_axes: tuple[Sequence[int], Sequence[int]]


@dataclasses.dataclass(eq=False)
class Layer(Product):
    """A dense or convolutional layer. Its tap is its output.

    Attributes:
        weight: its part of a weight.
        columns: the indices of its outputs.
        in_axis: the axis that is summed over, if the weight is one whole matrix.
        bias: the part of a weight that is added to the output, and has no other use.
        addends: earlier activations that are added to the output, as by a residual connection.
    """

    weight: Part
    columns: list[int]
    in_axis: int | None
    bias: Part | None
    addends: list[int]

    def matrix(self, weights: Sequence[Array]) -> Array:
        """Return the weight, of shape (inputs, outputs)."""
        if self.in_axis is None:
            return self.weight.matrix(weights, self.rows, self.columns)
        return jnp.moveaxis(weights[self.weight.weight], self.in_axis, 0)

    @property
    def is_writable(self) -> bool:
        """Whether its indices tell the weight's axes apart."""
        return self.weight.runs_over(self.rows + self.columns)


class _View(NamedTuple):
    """Entries of a weight in another layout."""

    weight: int
    cuts: tuple[Cut, ...] = ()
    transposed: bool = False


class Structure:
    """The layers of a program.

    Attributes:
        graph: its indices.
        layers: its layers in order, by the position of their step.
        uses: for each weight, the part that each step reads, if that step does more than view it.
    """

    def __init__(self, program: Program):
        self.program, self.graph = program, Indices(program)
        self._views = {i: _View(i) for i in range(program.n_weights)}
        self.uses: dict[int, list[Part]] = collections.defaultdict(list)
        for step in program.steps:
            self._follow_weights(step)
        self._record_uses(program.outputs)
        found = (self._layer(position, side) for position in self.graph.summed for side in (0, 1))
        self.layers = {layer.position: layer for layer in found if layer}

    def _follow_weights(self, step: Step) -> None:
        view = self._views.get(step.inputs[0]) if step.inputs else None
        sliced = step.name in SLICES and step.outputs[0] in self.graph.cuts
        viewed = step.name in VIEWS and len(step.inputs) == 1 and not step.params.get("dimensions")
        if not (view and (sliced or viewed or step.name == "squeeze")):
            return self._record_uses(step.inputs)
        shape = self.program.shapes[step.inputs[0]]
        order = [axis for axis in step.params.get("permutation", ()) if shape[axis] > 1]
        for value in step.outputs:
            cuts = (*view.cuts, *self.graph.cuts.get(value, ()))
            self._views[value] = _View(
                view.weight, cuts, view.transposed ^ (order != sorted(order))
            )

    def _record_uses(self, values: Sequence[int]) -> None:
        for view in filter(None, map(self._views.get, values)):
            self.uses[view.weight].append(Part.of(self.graph, view.weight, view.cuts))

    def _unshared(self, value: int) -> Part | None:
        """Return the part of a weight that a value holds, if only one step uses that part."""
        if (view := self._views.get(value)) is None:
            return None
        part = Part.of(self.graph, view.weight, view.cuts)
        return part if sum(map(part.overlaps, self.uses[view.weight])) == 1 else None

    def layout(self, value: int, axes: Sequence[int], extra: Sequence[int] = ()) -> Layout:
        """Return the layout in which a sample runs over the indices `extra` and then these axes."""
        indices, features = self.graph.of(value), list[int]()
        for axis in axes:
            first = len(self.graph.of(value, range(axis)))
            features += range(first, first + len(self.graph.of(value, [axis])))
        return Layout(self.graph.shape(indices), (*map(indices.index, extra), *features))

    def _layer(self, position: int, side: int) -> Layer | None:
        """Return the layer if this operand of a product is its weight."""
        graph, shapes, step = self.graph, self.program.shapes, self.program.steps[position]
        w, x, y = step.inputs[side], step.inputs[1 - side], step.outputs[0]
        if x not in self.program.varying or not (part := self._unshared(w)):
            return None
        numbers, in_axis = step.params["dimension_numbers"], None
        if step.name == "dot_general":
            w_in, x_in, batched = numbers[0][side], numbers[0][1 - side], numbers[1][side]
            w_out = [a for a in range(len(shapes[w])) if a not in (*w_in, *batched)]
            first = len(shapes[y]) - len(w_out) if side else len(batched)
            y_out, layout = range(first, first + len(w_out)), self.layout(x, x_in)
            in_axis = self._in_axis(w, w_in, w_out)
        elif side == 1:
            w_out, w_in, x_in = numbers.rhs_spec[:1], numbers.rhs_spec[1:], numbers.out_spec[1:2]
            y_out, size = x_in, math.prod(shapes[w][a] for a in w_in)
            names = "window_strides", "padding", "lhs_dilation", "rhs_dilation", "dimension_numbers"
            settings = [(name, step.params[name]) for name in names]
            settings.append(("filter_shape", tuple(shapes[w][a] for a in w_in[1:])))
            patches = tuple(size if a in y_out else n for a, n in enumerate(shapes[y]))
            layout = Layout(patches, tuple(y_out), tuple(settings))
        else:
            return None

        rows, columns = graph.of(w, w_in), graph.of(w, w_out)
        if in_axis is None and not (rows and part.runs_over(rows + columns)):
            return None
        taps = y, self.layout(y, y_out), (y_out, x_in)
        additions = self._additions(position, y, columns)
        return Layer(position, x, layout, rows, *taps, part, columns, in_axis, *additions)

    def _in_axis(self, operand: int, summed: Sequence[int], free: Sequence[int]) -> int | None:
        """Return the summed axis of the weight, if the operand is that matrix or its transpose."""
        view, shape = self._views[operand], self.program.shapes[operand]
        whole = self.program.shapes[view.weight]
        inputs, outputs = ([a for a in axes if shape[a] > 1] for axes in (summed, free))
        if view.cuts or len(whole) != 2 or len(inputs) != 1 or len(outputs) > 1:
            return None
        axis = int((inputs > outputs) != view.transposed if outputs else whole[0] == 1)
        fits = whole[axis] == shape[inputs[0]] and math.prod(whole) == math.prod(shape)
        return axis if fits and whole[1 - axis] == math.prod(shape[a] for a in outputs) else None

    def _additions(
        self, position: int, y: int, columns: list[int]
    ) -> tuple[Part | None, list[int]]:
        """Return the bias and the earlier activations that are added to a layer's output."""
        program, bias, addends = self.program, None, list[int]()
        while (step := program.only_reader(y)) and step.name in ("add", "reshape", *COPIES):
            if len(step.outputs) > 1 or step.params.get("dimensions"):
                break
            result = step.outputs[0]
            for other in set(step.inputs) - {y}:
                if program.shapes[y] != program.shapes[result]:
                    return bias, addends
                part = self._unshared(other)
                if part and part.runs_over(columns) and self._runs_along(other, y, columns):
                    bias = bias or part
                elif other in program.varying and program.maker.get(other, -1) < position:
                    addends += [other] * (program.shapes[other] == program.shapes[y])
            y = result
        return bias, addends

    def _runs_along(self, bias: int, y: int, columns: list[int]) -> bool:
        return all(self.graph.of(y).count(i) == 1 == self.graph.of(bias).count(i) for i in columns)
