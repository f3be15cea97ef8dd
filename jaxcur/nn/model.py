"""A user's parameters and forward pass, and the routes by which they can shrink."""

import math
import re
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcur.nn.names import matching, named_leaves
from jaxcur.nn.program import Program
from jaxcur.nn.routes import Factoring, Narrowing, Route, Shapes
from jaxcur.nn.structure import find_linears


class Model:
    """A tree's real float arrays as a list of weights. Its other leaves pass through untouched.

    Attributes:
        counted: the weights that the budget counts.
        free: those of them that may change.
        reasons: for each counted matrix that has no route, why not.
    """

    def __init__(
        self, params: Any, apply: Callable[..., Any] | None, only: str | None, keep: str | None
    ):
        self.leaves, self.structure = named_leaves(params), jax.tree.structure(params)
        self.apply: Any = apply
        self.names = [name for name, leaf in self.leaves.items() if is_weight(leaf)]
        if not self.names:
            raise ValueError("params holds no arrays of real floats.")
        self.weights = [jnp.asarray(self.leaves[name]) for name in self.names]
        self.shapes = [jax.ShapeDtypeStruct(w.shape, w.dtype) for w in self.weights]
        self.counted = self._matches(only or "", "only")
        self.free = self.counted - (self._matches(keep, "keep") if keep else set())
        self.reasons: dict[int, str] = {}
        for weight in sorted(self.free):
            if not np.isfinite(self.weights[weight]).all():
                raise ValueError(f"{self.names[weight]} holds NaN or Inf.")

    def _matches(self, pattern: str, argument: str) -> set[int]:
        return set(np.flatnonzero(matching(pattern, self.names, argument)).tolist())

    def name(self, route: Route) -> str:
        return self.names[route.weight]

    def tree(self, weights: list[Any]) -> Any:
        changes = zip(self.names, weights, self.weights, strict=True)
        leaves = self.leaves | {name: new for name, new, old in changes if new is not old}
        return jax.tree.unflatten(self.structure, leaves.values())

    def forward(self, weights: list[Any], batch: Any) -> Any:
        return self.apply(self.tree(weights), batch)

    def resized(self, counts: dict[Route, int]) -> Shapes:
        shapes = list(self.shapes)
        for route, count in counts.items():
            if count < route.full:
                route.resize(shapes, int(count))
        return shapes

    def sizes(self, counts: dict[Route, int], among: Iterable[int] | None = None) -> dict[int, int]:
        """The parameters in each of the counted weights, or of some, at these counts."""
        shapes = self.resized(counts)
        return {i: sum(x.size for x in jax.tree.leaves(shapes[i])) for i in among or self.counted}

    def size(self, counts: dict[Route, int], among: Iterable[int] | None = None) -> int:
        return sum(self.sizes(counts, among).values())

    def samples_in(self, batch: Any) -> int:
        """How many samples a typical layer gets from this batch."""
        try:
            program = Program(self.forward, self.weights, batch)
        except TypeError as error:
            raise self._mismatch(error) from error
        inputs = [
            (program.shapes[layer.input[0]], layer.input[1])
            for layer in find_linears(program).values()
        ]
        return max(
            int(np.median([math.prod(shape) / shape[axis] for shape, axis in inputs] or 1)), 1
        )

    def _mismatch(self, error: TypeError) -> ValueError:
        """JAX's error, with the names of the weights whose sizes it mentions."""
        sizes = set(map(int, re.findall(r"\d+", str(error))))
        pairs = zip(self.names, self.weights, strict=True)
        suspects = sorted(pairs, key=lambda pair: -len(sizes & set(pair[1].shape)))[:4]
        listed = ", ".join(f"{name} {weight.shape}" for name, weight in suspects)
        return ValueError(f"apply fails on the first batch: {error} See {listed}.")

    def blind_routes(self) -> list[Route]:
        """Without a forward pass, any matrix can be factored."""
        matrices = [
            i for i in sorted(self.free) if self.shapes[i].ndim == 2 and self.shapes[i].size
        ]
        return self._explained(
            self._shrinking(Factoring(i, 0, self.shapes[i].shape) for i in matrices)
        )

    def traced_routes(self, batch: Any, narrow: bool) -> list[Route]:
        """Narrow where there are hidden units, and factor the other linear layers."""
        output = jax.eval_shape(self.forward, self.shapes, batch)
        if not any(is_weight(leaf) for leaf in jax.tree.leaves(output)):
            raise TypeError(f"apply must return real floats, such as logits, got {output}.")
        linears = find_linears(Program(self.forward, self.weights, batch))
        layers = [layer for layer in linears.values() if layer.weight in self.free]

        narrowings = self._shrinking(
            Narrowing(i, axis, self.shapes[i].shape, bias if bias in self.free else None, makers)
            for i, bias, axis, _, _, makers in layers
            if narrow and makers and all(maker in self.free for maker, _ in makers)
        )
        routes = self._accepted(narrowings, batch, "apply depends on the number of its units")
        narrowed = {member for route in routes for member in route.members}
        factorings = self._shrinking(
            Factoring(layer.weight, layer.in_axis, self.shapes[layer.weight].shape)
            for layer in layers
            if layer.weight not in narrowed
        )
        routes += self._accepted(factorings, batch, "apply does not multiply it with @")
        return self._explained(sorted(routes, key=lambda route: list(linears).index(route.weight)))

    def _shrinking(self, routes: Iterable[Route]) -> list[Route]:
        routes = list(routes)
        self.reasons.update((route.weight, "it would grow") for route in routes if route.full == 1)
        return [route for route in routes if route.full > 1]

    def _accepted(self, routes: list[Route], batch: Any, reason: str) -> list[Route]:
        """The routes whose result the user's code runs as before.

        A number that is computed from a width, as in x @ w / sqrt(len(w)), would change silently.
        """

        def signature(counts: dict[Route, int]) -> tuple[list[Any], set[Any]]:
            program = Program(self.forward, self.resized(counts), batch)
            constants = (x for x in program.constants.values() if np.ndim(x) == 0)
            numbers = {repr(x) for x in constants if jnp.issubdtype(jnp.result_type(x), jnp.number)}
            return [program.shapes[value] for value in program.outputs], numbers

        def runs(some: list[Route]) -> bool:
            try:
                return signature({route: route.full - 1 for route in some}) == original
            except Exception:  # each framework has its own errors for a parameter that it rejects
                return False

        original = signature({})
        accepted = routes if runs(routes) else [route for route in routes if runs([route])]
        self.reasons.update((route.weight, reason) for route in routes if route not in accepted)
        return accepted

    def _explained(self, routes: list[Route]) -> list[Route]:
        """Give a reason for just those matrices that the routes leave out."""
        left_out = self.counted - {member for route in routes for member in route.members}
        self.reasons = {
            i: self.reasons.get(
                i, "not the weight of one product" if i in self.free else "by request"
            )
            for i in sorted(left_out)
            if self.shapes[i].ndim >= 2
        }
        return routes


def is_weight(leaf: Any) -> bool:
    return hasattr(leaf, "shape") and jnp.issubdtype(leaf.dtype, jnp.floating)
