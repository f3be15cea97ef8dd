"""A model's forward pass as a flat list of primitives, which can be inspected and run in parts."""

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Primitive, jaxpr_as_fun

# These primitives only call another program, which the named parameter holds.
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
_MOST_LAYERS = 512  # A longer scan is not unrolled.


class Step(NamedTuple):
    """One primitive, applied to numbered values. Equal steps have equal hashes."""

    primitive: Primitive
    settings: tuple[tuple[str, Any], ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def name(self) -> str:
        return self.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return dict(self.settings)

    def evaluate(self, arguments: Sequence[Any]) -> Sequence[Any]:
        bound: Any = self.primitive.get_bind_params(self.params)
        # Before jax 0.10, the parameters came with a list of functions.
        functions, params = bound if isinstance(bound, tuple) else ((), bound)
        results = self.primitive.bind(*functions, *arguments, **params)
        return results if self.primitive.multiple_results else [results]


class Program:
    """The trace of `function(weights, batch)`. Value i is the i-th leaf of those arguments.

    Nested calls are inlined, a scan over stacked weights is unrolled, arithmetic on scalar
    constants is carried out, and steps that the outputs do not need are removed.

    Attributes:
        steps: the primitives in order.
        shapes, dtypes: those of each value.
        constants: the values that are known before the program runs.
        varying: the values that depend on the batch.
        inputs, outputs: the values that the function takes and returns.
        maker, readers: for a value, the position of the step that makes it, and of those that
            read it. An output is read at the position after the last step.
    """

    def __init__(self, function: Callable[[Any, Any], Any], weights: Sequence[Any], batch: Any):
        traced = jax.make_jaxpr(function)(list(weights), batch)
        self.n_weights = len(jax.tree.leaves(weights))
        self.steps: list[Step] = []
        self.shapes: list[tuple[int, ...]] = []
        self.dtypes: list[Any] = []
        self.constants: dict[int, Any] = {}
        self.inputs = [self._new_value(variable) for variable in traced.jaxpr.invars]
        self.varying = set(self.inputs[self.n_weights :])
        self.outputs = self._inline(traced, self.inputs)

        needed, kept = set(self.outputs), []
        for step in reversed(self.steps):
            if needed.intersection(step.outputs):
                needed.update(step.inputs)
                kept.append(step)
        self.steps = kept[::-1]
        self.maker = {value: i for i, step in enumerate(self.steps) for value in step.outputs}
        self.readers: dict[int, list[int]] = collections.defaultdict(list)
        for i, values in enumerate([*(step.inputs for step in self.steps), self.outputs]):
            for value in values:
                self.readers[value].append(i)

    @property
    def epsilon(self) -> float:
        """The machine epsilon of the least precise floating value."""
        floats = (dtype for dtype in set(self.dtypes) if jnp.issubdtype(dtype, jnp.floating))
        return max(float(jnp.finfo(dtype).eps) for dtype in floats)

    def is_float(self, value: int) -> bool:
        return jnp.issubdtype(self.dtypes[value], jnp.floating)

    def scalar(self, value: int) -> Any:
        """Return the value if it is a scalar constant, and otherwise None."""
        return None if self.shapes[value] else self.constants.get(value)

    def only_reader(self, value: int) -> Step | None:
        """Return the step that reads a value, if nothing else does."""
        readers = self.readers[value]
        return self.steps[readers[0]] if len(readers) == 1 and value not in self.outputs else None

    def _new_value(self, variable: Any, constant: Any = None) -> int:
        self.shapes.append(getattr(variable.aval, "shape", ()))
        self.dtypes.append(getattr(variable.aval, "dtype", np.dtype(int)))
        if constant is not None:
            self.constants[len(self.shapes) - 1] = constant
        return len(self.shapes) - 1

    def _inline(self, callee: Any, arguments: Sequence[int]) -> list[int]:
        jaxpr, constants = getattr(callee, "jaxpr", callee), getattr(callee, "consts", ())
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        values.update(
            zip(jaxpr.constvars, map(self._new_value, jaxpr.constvars, constants), strict=True)
        )

        def read(atom: Any) -> int:
            return self._new_value(atom, atom.val) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            inputs = tuple(map(read, equation.invars))
            if parameter := _CALLS.get(equation.primitive.name):
                outputs = self._inline(equation.params[parameter], inputs)
            elif self._scans_weights(equation, inputs):
                outputs = self._inline(_unrolled(equation), inputs)
            else:
                outputs = list(map(self._new_value, equation.outvars))
                settings = tuple(equation.params.items())
                self._add(Step(equation.primitive, settings, inputs, tuple(outputs)))
            values.update(zip(equation.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def _add(self, step: Step) -> None:
        scalars = [self.scalar(value) for value in step.inputs]
        known = scalars and all(x is not None for x in scalars)
        if known and not any(self.shapes[value] for value in step.outputs):
            self.constants.update(zip(step.outputs, step.evaluate(scalars), strict=True))
            return
        self.steps.append(step)
        if self.varying.intersection(step.inputs):
            self.varying.update(step.outputs)

    def _scans_weights(self, equation: JaxprEqn, inputs: Sequence[int]) -> bool:
        if equation.primitive.name != "scan" or not 0 < equation.params["length"] <= _MOST_LAYERS:
            return False
        pairs = zip(inputs, equation.params["jaxpr"].in_avals, strict=True)
        stacked = (value for value, part in pairs if len(self.shapes[value]) > part.ndim > 1)
        return any(value not in self.varying for value in stacked)


def _unrolled(scan: JaxprEqn) -> ClosedJaxpr:
    """Return the program of a scan, with each iteration written out."""
    body, length, reverse = (scan.params[name] for name in ("jaxpr", "length", "reverse"))
    outside: list[Any] = [variable.aval for variable in scan.invars]
    results: list[Any] = [variable.aval for variable in scan.outvars]
    # The arguments are constants, carries and stacks. Only stacks have an axis more outside.
    first_stack = sum(a.ndim == b.ndim for a, b in zip(outside, body.in_avals, strict=True))
    n_carries = sum(a.ndim == b.ndim for a, b in zip(results, body.out_avals, strict=True))

    def run(*arguments: Any) -> list[Any]:
        shared, stacks = arguments[: first_stack - n_carries], arguments[first_stack:]
        carries, emitted = arguments[len(shared) : first_stack], {}
        for i in reversed(range(length)) if reverse else range(length):
            # With the index as an argument, all iterations share their compiled code.
            parts = [lax.dynamic_index_in_dim(x, np.int32(i), keepdims=False) for x in stacks]
            outputs = jaxpr_as_fun(body)(*shared, *carries, *parts)
            carries, emitted[i] = outputs[:n_carries], outputs[n_carries:]
        in_order = zip(*(emitted[i] for i in range(length)), strict=True)
        return [*carries, *map(jnp.stack, in_order)]

    return jax.make_jaxpr(run)(*outside)
