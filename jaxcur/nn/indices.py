"""The indices that run along the axes of a program's values, as in Einstein's notation.

An axis is a product of indices, such as (heads, depth). A step that matches two axes entry by entry
makes their indices the same. A reshape may split an index in two, and so does a slice: the halves
of an axis of length 2n are positions 0 and 1 of an index of length 2, times one of length n.

An index is fixed if the batch or a constant has it, or if a step mixes its entries. Any step that
is not known here counts as mixing, so a layer can be missed but not broken.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxcur.nn.program import Program, Step

ELEMENTWISE = """abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp cos
    cosh div eq erf erf_inv erfc exp exp2 expm1 floor ge gt integer_pow is_finite le log log1p
    logistic lt max min mul ne neg not or pow round rsqrt select_n sign sin sinh sqrt square sub tan
    tanh""".split()  # noqa: SIM905
COPIES = """convert_element_type copy name optimization_barrier reduce_precision reshard
    sharding_constraint stop_gradient""".split()  # noqa: SIM905
VIEWS = [*COPIES, "broadcast_in_dim", "reshape", "squeeze", "transpose"]
SLICES = ["dynamic_slice", "slice", "split", "unstack"]
JOINS = ["concatenate", "stack", "tile"]
PRODUCTS = ["conv_general_dilated", "dot_general"]
REDUCTIONS = ["reduce_max", "reduce_min", "reduce_sum"]
_POOLS = ["reduce_window", "reduce_window_max", "reduce_window_min", "reduce_window_sum"]


class Cut(NamedTuple):
    """A slice keeps the positions from `start` up to `stop` of this index."""

    along: int
    start: int
    stop: int


class Indices:
    """The indices of a program, as a union-find forest in which an index can also be split.

    Attributes:
        cuts: for the result of a slice, the positions that it keeps.
        mixed: for each step, the indices whose entries it mixes or sums over.
        summed: for each step that is a product, the indices that it sums over.
        fixed: for each fixed index, the cause.
    """

    def __init__(self, program: Program):
        self.program = program
        self.sizes: list[int] = []
        self._parents: dict[int, int] = {}
        self._halves: dict[int, list[int]] = {}
        self._causes: list[tuple[int, str]] = []
        self._axes = [list(map(self._new, shape)) for shape in program.shapes]
        self.cuts: dict[int, list[Cut]] = {}
        self.mixed: list[list[int]] = []
        self.summed: dict[int, list[int]] = {}

        for step in program.steps:
            self.mixed.append([])
            self._step, self._matched = step, set[int]()
            self._match_axes(step)
            touched = (axis for value in step.inputs + step.outputs for axis in self._axes[value])
            self._mix(axis for axis in touched if axis not in self._matched)
        external = {
            "they come from the batch": program.inputs[program.n_weights :],
            "they are an output": program.outputs,
            "they meet a constant array": list(program.constants),
        }
        for cause, values in external.items():
            self._causes += [(axis, cause) for value in values for axis in self._axes[value]]

        self.fixed = {i: cause for axis, cause in self._causes[::-1] for i in self.split([axis])}
        self._of = [self.split(axes) for axes in self._axes]
        for indices in self._of:
            repeated = (i for i in indices if indices.count(i) > 1)
            self.fixed.update((i, self.fixed.get(i, "they are mixed")) for i in repeated)

    def of(self, value: int, axes: Iterable[int] | None = None) -> list[int]:
        """Return the indices along some axes of a value, or along all of them."""
        return self._of[value] if axes is None else self.split(self._axes[value][a] for a in axes)

    def split(self, indices: Iterable[int]) -> list[int]:
        """Return the finest indices that make up these, the slowest first. None has length 1."""
        finest = []
        for index in indices:
            while index in self._parents:
                index = self._parents[index]
            if index in self._halves:
                finest += self.split(self._halves[index])
            elif self.sizes[index] > 1:
                finest.append(index)
        return finest

    def shape(self, indices: Iterable[int]) -> tuple[int, ...]:
        return tuple(self.sizes[i] for i in indices)

    def _new(self, size: int) -> int:
        self.sizes.append(size)
        return len(self.sizes) - 1

    def _mix(self, indices: Iterable[int]) -> None:
        name = self._step.name
        cause = "they meet a constant array" if name == "iota" else f"{name} mixes them"
        for index in indices:
            self.mixed[-1].append(index)
            self._causes.append((index, cause))

    def _unify(self, first: Sequence[int], second: Sequence[int]) -> None:
        """Record that two products of indices run over the same entries in the same order."""
        self._matched.update(first, second)
        while (first := self.split(first)) and (second := self.split(second)):
            short, long = sorted((first[0], second[0]), key=self.sizes.__getitem__)
            ratio, remainder = divmod(self.sizes[long], self.sizes[short])
            if remainder:  # such as (6, 4) and (4, 6)
                i = j = 1
                while gap := math.prod(self.shape(first[:i])) - math.prod(self.shape(second[:j])):
                    i, j = i + (gap < 0), j + (gap > 0)
                self._mix([*first[:i], *second[:j]])
                first, second = first[i:], second[j:]
            elif ratio > 1:
                self._halves[long] = [self._new(self.sizes[short]), self._new(ratio)]
            else:
                if long != short:
                    self._parents[max(long, short)] = min(long, short)
                first, second = first[1:], second[1:]

    def _pair(self, first: Iterable[int], second: Iterable[int]) -> None:
        """Unify axes one by one, where their lengths agree."""
        for a, b in zip(first, second, strict=False):
            if self.sizes[a] == self.sizes[b]:
                self._unify([a], [b])

    def _in_blocks(self, axes: Sequence[int], block: int) -> list[int]:
        """Cut axes into blocks that share an index, and return the index that counts each one's."""
        within, counters = self._new(block), [self._new(self.sizes[a] // block) for a in axes]
        for axis, counter in zip(axes, counters, strict=True):
            self._unify([axis], [counter, within])
        self._mix(counters)
        return counters

    def _slice(
        self, value: int, result: int, starts: Sequence[int], strides: Sequence[int]
    ) -> None:
        cuts = self.cuts[result] = []
        pairs = zip(self._axes[value], self._axes[result], starts, strides, strict=True)
        for old, new, start, stride in pairs:
            size, length = self.sizes[old], self.sizes[new]
            if size == length:
                self._unify([old], [new])
            elif length and stride == 1:
                block = math.gcd(size, start, length)
                along = self._in_blocks([old, new], block)[0]
                cuts.append(Cut(along, start // block, (start + length) // block))
            elif length * stride == size:
                self._unify([old], [new, along := self._new(stride)])
                self._mix([along])
                cuts.append(Cut(along, start, start + 1))

    def _match_axes(self, step: Step) -> None:
        """Unify the axes that the step matches entry by entry."""
        name, params, shapes = step.name, step.params, self.program.shapes
        ins, outs = ([self._axes[v] for v in values] for values in (step.inputs, step.outputs))
        old, new = ins[0] if ins else [], outs[0]
        if not all(self.sizes[axis] for axes in ins + outs for axis in axes):
            return

        def without(axes: list[int], *positions: int) -> list[int]:
            return [axis for i, axis in enumerate(axes) if i not in positions]

        if name in ELEMENTWISE:
            self._matched.update(new)
            for axes in ins:
                self._pair(axes, new)
        elif name in COPIES:
            for before, after in zip(ins, outs, strict=False):
                self._pair(before, after)
        elif name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
            self._unify(old, new)
        elif name == "transpose":
            self._pair((old[i] for i in params["permutation"]), new)
        elif name == "broadcast_in_dim":
            self._matched.update(new)
            self._pair(old, (new[i] for i in params["broadcast_dimensions"]))
        elif name == "iota":
            self._matched.update(without(new, params["dimension"]))
        elif name in REDUCTIONS:
            self._pair(without(old, *params["axes"]), new)
        elif name in _POOLS and len(outs) == 1:
            keys = "window_dimensions", "window_strides", "padding", "base_dilation"
            plain = [each == (1, 1, (0, 0), 1) for each in zip(*map(params.get, keys), strict=True)]  # type: ignore[call-overload]
            self._pair(*([a for a, p in zip(x, plain, strict=True) if p] for x in (old, new)))
        elif name == "pad":
            padded = [i for i, amounts in enumerate(params["padding_config"]) if any(amounts)]
            self._pair(without(old, *padded), without(new, *padded))
        elif name == "slice":
            strides = params["strides"] or [1] * len(old)
            self._slice(step.inputs[0], step.outputs[0], params["start_indices"], strides)
        elif name == "dynamic_slice":
            starts = list(map(self.program.scalar, step.inputs[1:]))
            if any(start is None for start in starts):
                return self._pair(old, new)
            limits = zip(starts, shapes[step.inputs[0]], shapes[step.outputs[0]], strict=True)
            starts = [min(max(int(start), 0), size - length) for start, size, length in limits]
            self._slice(step.inputs[0], step.outputs[0], starts, [1] * len(old))
        elif name == "split":
            starts = [0] * len(old)
            for part, size in zip(step.outputs, params["sizes"], strict=True):
                self._slice(step.inputs[0], part, starts, [1] * len(old))
                starts[params["axis"]] += int(size)
        elif name == "unstack":
            for i, part in enumerate(step.outputs):
                self._pair(without(old, params["axis"]), self._axes[part])
                self.cuts[part] = [Cut(old[params["axis"]], i, i + 1)]
        elif name == "stack":
            for axes in ins:
                self._pair(axes, without(new, params["axis"]))
        elif name == "concatenate":
            joined = [axes[params["dimension"]] for axes in [*ins, new]]
            self._in_blocks(joined, math.gcd(*self.shape(joined)))
            for axes in ins:
                self._pair(*(without(x, params["dimension"]) for x in (axes, new)))
        elif name == "tile":
            for once, repeated in zip(old, new, strict=True):
                self._in_blocks([once, repeated], self.sizes[once])
        elif name == "dot_general":
            summed, batched = params["dimension_numbers"]
            self._sum(*([axes[i] for i in s] for axes, s in zip(ins, summed, strict=True)))
            free = []
            for axes, s, b in zip(ins, summed, batched, strict=True):
                self._pair((axes[i] for i in b), new)
                free += without(axes, *s, *b)
            self._pair(free, new[len(batched[0]) :])
        elif name == "conv_general_dilated" and params["batch_group_count"] == 1:
            image, kernel, result = params["dimension_numbers"]
            channels, filters = old[image[1]], ins[1][kernel[0]]
            self._pair([old[image[0]]], [new[result[0]]])
            if params["feature_group_count"] == 1:
                self._sum([channels], [ins[1][kernel[1]]])
                self._pair([filters], [new[result[1]]])
            elif params["feature_group_count"] == self.sizes[channels] == self.sizes[filters]:
                self._pair([filters, filters], [channels, new[result[1]]])

    def _sum(self, left: list[int], right: list[int]) -> None:
        self._pair(left, right)
        self.summed[len(self.mixed) - 1] = left
        self.mixed[-1] += left
