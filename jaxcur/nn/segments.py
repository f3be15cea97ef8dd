"""Running a program forward or backward, one segment at a time.

A segment's values are numbered afresh, so the equal blocks of a deep model compile once. Between
segments only the activations that are still needed are held. Steps that do not depend on the batch
are repeated in each segment that needs them, so they always see the current weights.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcur.base.programs import jit
from jaxcur.nn.program import Program, Step

State = dict[int, Any]
"""The activations that later steps will read, by value."""

_CHECKPOINT_BYTES = 2**28  # A backward pass that would store more recomputes them.


class _Code(NamedTuple):
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    tap: int | None


class Segment:
    """The steps from `start` up to `stop`. The last segment makes the program's outputs.

    A backward pass also gives the cotangent of `tap`, which is an input or a result of the steps.
    """

    def __init__(self, program: Program, start: int, stop: int, tap: int | None):
        self.program, self.stop, self.tap = program, stop, tap
        own = [s for s in program.steps[start:stop] if s.outputs[0] in program.varying]
        self.outputs = [v for step in own for v in step.outputs if self._is_live(v)]
        if stop == len(program.steps):
            self.outputs = list(dict.fromkeys(program.outputs))

        positions = {program.maker[step.outputs[0]] for step in own}
        pending = [*self.outputs, *(value for step in own for value in step.inputs)]
        while pending:
            value = pending.pop()
            position = None if value in program.varying else program.maker.get(value)
            if position is not None and position not in positions:
                positions.add(position)
                pending += program.steps[position].inputs
        steps = [program.steps[i] for i in sorted(positions)]

        made = dict.fromkeys(value for step in steps for value in step.outputs)
        read = dict.fromkeys([*(value for step in steps for value in step.inputs), *self.outputs])
        self.inputs = [value for value in read if value not in made]
        number = {value: i for i, value in enumerate([*self.inputs, *made])}

        def renumbered(values: Sequence[int]) -> tuple[int, ...]:
            return tuple(number[value] for value in values)

        local = (
            s._replace(inputs=renumbered(s.inputs), outputs=renumbered(s.outputs)) for s in steps
        )
        self._code = _Code(tuple(local), renumbered(self.outputs), number.get(tap))  # type: ignore[arg-type]

    def _is_live(self, value: int) -> bool:
        return max(self.program.readers[value], default=-1) >= self.stop

    def _arguments(self, weights: Sequence[Array], state: State) -> list[Any]:
        constants = self.program.constants
        return [
            weights[v] if v < len(weights) else constants[v] if v in constants else state[v]
            for v in self.inputs
        ]

    def forward(self, weights: Sequence[Array], state: State) -> State:
        """Return the state after the segment."""
        results = _forward(self._code._replace(tap=None), self._arguments(weights, state))
        live = {value: x for value, x in state.items() if self._is_live(value)}
        return live | dict(zip(self.outputs, jax.block_until_ready(results), strict=True))

    def backward(
        self, weights: Sequence[Array], state: State, cotangents: State
    ) -> tuple[State, Array]:
        """From its first state and the cotangents after it, return those before it and at `tap`."""
        program, cotangents = self.program, dict(cotangents)
        assert self.tap is not None
        inexact = {v for v in state if jnp.issubdtype(program.dtypes[v], jnp.inexact)}
        active = [i for i, v in enumerate(self.inputs) if v in inexact]
        given = {i: cotangents.pop(v) for i, v in enumerate(self.outputs) if v in cotangents}
        zero = jnp.zeros(program.shapes[self.tap], program.dtypes[self.tap])
        arguments = self._arguments(weights, state)
        of_inputs, of_tap = _backward(self._code, tuple(active), arguments, zero, given)
        for i, cotangent in of_inputs.items():
            value = self.inputs[i]
            cotangents[value] = cotangents[value] + cotangent if value in cotangents else cotangent
        return cotangents, of_tap

    @property
    def bytes_made(self) -> int:
        shapes, dtypes = self.program.shapes, self.program.dtypes
        return sum(
            jax.ShapeDtypeStruct(shapes[v], dtypes[v]).size * dtypes[v].itemsize
            for v in self.outputs
        )


def cut(program: Program, taps: Mapping[int, int]) -> list[Segment]:
    """Cut a program before each step in `taps`, which also gives the tap of the segment there."""
    starts = sorted(taps)
    pairs = zip([0, *starts], [*starts, len(program.steps)], strict=True)
    tapped = [None, *(taps[start] for start in starts)]
    return [Segment(program, *pair, tap) for pair, tap in zip(pairs, tapped, strict=True)]


def backward_pass(
    segments: Sequence[Segment], weights: Sequence[Array], state: State, cotangents: State
) -> Iterator[Array]:
    """Yield the cotangent at each segment's tap, the last first. `cotangents` is updated.

    If the states would take too much memory, the second half is done first, and the first half is
    run again for its own turn (Griewank, 1992).
    """
    if len(segments) > 1 and sum(s.bytes_made for s in segments[:-1]) > _CHECKPOINT_BYTES:
        first, second = segments[: len(segments) // 2], segments[len(segments) // 2 :]
        yield from backward_pass(second, weights, run(first, weights, state), cotangents)
        yield from backward_pass(first, weights, state, cotangents)
        return
    states = [state]
    for segment in segments[:-1]:
        states.append(segment.forward(weights, states[-1]))
    for segment in reversed(segments):
        earlier, at_tap = segment.backward(weights, states.pop(), cotangents)
        cotangents.clear()
        cotangents.update(earlier)
        yield at_tap


def run(segments: Sequence[Segment], weights: Sequence[Array], state: State) -> State:
    """Return the state after all the segments."""
    return functools.reduce(lambda state, s: s.forward(weights, state), segments, state)


def _evaluate(code: _Code, arguments: Sequence[Any], nudge: Array | None = None) -> list[Any]:
    values: list[Any] = []

    def record(results: Sequence[Any]) -> None:
        for result in results:
            values.append(result + nudge if len(values) == code.tap else result)

    record(arguments)
    for step in code.steps:
        record(step.evaluate([values[i] for i in step.inputs]))
    return [values[i] for i in code.outputs]


_forward = jit(_evaluate, static_argnums=0)


@functools.partial(jit, static_argnums=(0, 1))
def _backward(
    code: _Code, active: tuple[int, ...], arguments: list[Any], zero: Array, given: State
) -> Any:
    def function(moved: State, nudge: Array) -> State:
        outputs = _evaluate(code, [moved.get(i, x) for i, x in enumerate(arguments)], nudge)
        return {i: outputs[i] for i in given}

    return jax.vjp(function, {i: arguments[i] for i in active}, zero)[1](given)
