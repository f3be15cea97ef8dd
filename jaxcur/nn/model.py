"""A user's parameter tree and forward pass, seen as a list of weights and a function of them."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcur.base.checks import as_array
from jaxcur.nn.lora import CURLoRA
from jaxcur.nn.matrix import CURMatrix
from jaxcur.nn.names import matching, named_leaves
from jaxcur.nn.routes import Counts
from jaxcur.nn.selection import SoftSelector


class Model:
    """The real floating arrays of a tree, as a list of weights. Other leaves pass through.

    A matrix that the tree holds in several places is tied: it is one weight, and it is counted
    once. The three factors of a `CURMatrix` are three weights with one name.

    Attributes:
        weights, shapes, names: the array, its shape and dtype, and the name of each weight.
        counted: the weights that the budget counts.
        free: those of them that may change.
        tied: the weights that the tree holds more than once.
        factored: the positions of the factors of each `CURMatrix`, by name.
        reasons: why weights are left unchanged. The later stages of `compress` add to it.
        explanations: why their widths cannot shrink.
        forward: `apply` as a compiled function of a list of weights and a batch.
    """

    def __init__(
        self, params: Any, apply: Callable[..., Any] | None, only: str | None, keep: str | None
    ):
        self._leaves, self._structure = jax.tree.flatten(params)
        self._apply: Any = apply
        self.forward = jax.jit(self.call)
        nodes = named_leaves(params, lambda x: isinstance(x, CURMatrix | CURLoRA | SoftSelector))
        leaf_names = [name for name, node in nodes.items() for _ in jax.tree.leaves(node)]

        places: dict[Any, list[int]] = {}
        for i, leaf in enumerate(self._leaves):
            if is_weight(leaf):
                places.setdefault(id(leaf) if leaf.ndim >= 2 else (i,), []).append(i)
        if not places:
            raise ValueError("params holds no arrays of real floats.")
        self._places = list(places.values())
        self.names = [leaf_names[first] for first, *_ in self._places]
        self.weights = [as_array(self._leaves[i], leaf_names[i]) for i, *_ in self._places]
        self.shapes = [jax.ShapeDtypeStruct(w.shape, w.dtype) for w in self.weights]
        self._sizes = [w.size for w in self.weights]

        aliases = [{leaf_names[i] for i in place} for place in self._places]
        all_names = [leaf_names[i] for place in self._places for i in place]
        chosen = matching(only or "", all_names, "only")
        allowed = chosen - (matching(keep, all_names, "keep") if keep else set())
        self.counted = {i for i, names in enumerate(aliases) if names & chosen}
        self.tied = {i for i, place in enumerate(self._places) if len(place) > 1}
        self.factored: dict[str, list[int]] = {}
        self.reasons: dict[int, str] = {}
        self.explanations: dict[int, str] = {}
        for i, name in enumerate(self.names):
            if not aliases[i] <= allowed:
                tied = aliases[i] & allowed
                self.reasons[i] = "it is tied to a kept parameter" if tied else "by request"
            elif isinstance(nodes[name], CURLoRA | SoftSelector):
                self.reasons[i] = f"it is a {type(nodes[name]).__name__}"
            elif not np.isfinite(self.weights[i]).all():
                raise ValueError(f"{name} holds NaN or Inf.")
            if isinstance(nodes[name], CURMatrix):
                self.factored.setdefault(name, []).append(i)
        self.free = self.counted - self.reasons.keys()

    def tree(self, weights: list[Any]) -> Any:
        """Return the user's tree with these weights. Unchanged leaves are the original objects."""
        leaves = list(self._leaves)
        for place, new, old in zip(self._places, weights, self.weights, strict=True):
            for i in place if new is not old else ():
                leaves[i] = new
        return jax.tree.unflatten(self._structure, leaves)

    def call(self, weights: list[Any], batch: Any) -> Any:
        """Run the user's forward pass with these weights."""
        return self._apply(self.tree(weights), batch)

    def resized(self, counts: Counts) -> list[Any]:
        """Return the shapes of the weights at these counts."""
        shapes = list(self.shapes)
        for dimension, count in counts.items():
            if count < dimension.full:
                dimension.resize(shapes, int(count))
        return shapes

    def size(self, counts: Counts, among: Iterable[int] | None = None) -> int:
        """Return the number of parameters at these counts, in the counted weights or in some."""
        return sum(self.sizes(counts, among).values())

    def sizes(self, counts: Counts, among: Iterable[int] | None = None) -> dict[int, int]:
        sizes = {i: self._sizes[i] for i in (self.counted if among is None else among)}
        for dimension, count in counts.items():
            for i in sizes.keys() & dimension.members if count < dimension.full else ():
                sizes[i] = dimension.size(i, sizes[i], int(count))
        return sizes

    def by_name(self, weights: Iterable[int]) -> dict[str, list[int]]:
        """Group some weights by their names."""
        groups: dict[str, list[int]] = {}
        for i in sorted(weights):
            groups.setdefault(self.names[i], []).append(i)
        return groups


def is_weight(leaf: Any) -> bool:
    """Return whether a leaf is an array of real floats."""
    return hasattr(leaf, "shape") and jnp.issubdtype(leaf.dtype, jnp.floating)
