"""Reading the calibration batches, and telling which of their samples count.

An example is one entry along the first axis of a batch. Some examples are held back from the fit,
and the result is measured on those. Like padding, they are masked out rather than cut out, so that
`apply` sees only the batches that it was given.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxcur.nn.arguments import copy_batch
from jaxcur.nn.model import Model
from jaxcur.nn.program import Program
from jaxcur.nn.structure import Layer, Product, Structure
from jaxcur.nn.widths import Widths

Mask = str | Callable[[Any], Any] | None

_FOR_VERIFICATION = 1000  # samples, or at most this many batches:
_MOST_HELD_BACK = 32
_OVERHEAD = 2**14  # bytes, for the Python objects of a batch


class Trace:
    """The model's program for batches of one shape, and what was found in it."""

    def __init__(self, model: Model, batch: Any):
        self.program = _traced(model, batch)
        self.structure = Structure(self.program)
        self.widths = Widths(self.structure)
        seen: dict[int, int] = collections.Counter()
        self.keys: dict[int, tuple[int, int]] = {}  # the same for a product in all the traces
        for position, product in self.widths.products.items():
            origin = [] if isinstance(product, Layer) else self.widths.sums[position][0].origins
            weight = origin[0].sources[0].weight if origin else product.weight.weight  # type: ignore[attr-defined]
            self.keys[position], seen[weight] = (weight, seen[weight]), seen[weight] + 1
        self.products = {key: self.widths.products[p] for p, key in self.keys.items()}

    def bytes_of(self, value: int) -> int:
        return math.prod(self.program.shapes[value]) * self.program.dtypes[value].itemsize

    @property
    def samples(self) -> float:
        """The number of samples that a typical layer gets from a batch."""
        layouts = (layer.layout for layer in self.structure.layers.values())
        return max(np.median([math.prod(x.shape) / x.width for x in layouts] or [1]), 1)

    @property
    def ample_batches(self) -> int:
        """The number of batches that give each layer five times as many samples as inputs."""
        layouts = (layer.layout for layer in self.structure.layers.values())
        return max((-(-5 * x.width**2 // math.prod(x.shape)) for x in layouts), default=1)

    @property
    def bytes_held(self) -> int:
        """The most memory that a batch's activations take as they wait before a product."""
        changes = np.zeros(len(self.program.steps) + 2, int)
        for value in self.program.varying:
            first, last = (
                self.program.maker.get(value, -1),
                max(self.program.readers[value], default=-1),
            )
            if first < last:
                changes[[first + 1, last + 1]] += self.bytes_of(value), -self.bytes_of(value)
        return int(np.cumsum(changes)[list(self.keys)].max(initial=1))


@dataclasses.dataclass(eq=False)
class Batch:
    """One batch.

    Attributes:
        valid: false on padding. Its first axis runs over the examples.
        held_back: true for the examples that the fit must not see.
    """

    data: Any
    trace: Trace
    valid: np.ndarray
    held_back: np.ndarray

    @property
    def state(self) -> dict[int, Any]:
        """The values with which its program starts."""
        program = self.trace.program
        return dict(
            zip(program.inputs[program.n_weights :], jax.tree.leaves(self.data), strict=True)
        )

    def mask(self, held_back: bool | None) -> np.ndarray:
        """Return the tokens that are held back, those that are not, or with None all of them."""
        chosen = np.ones_like(self.held_back) if held_back is None else self.held_back == held_back
        return self.valid & np.expand_dims(chosen, tuple(range(1, self.valid.ndim)))

    def rows(self, product: Product, held_back: bool | None, at_tap: bool = False) -> np.ndarray:
        """Return which samples of a product's input, or of its tap, belong to `mask(held_back)`."""
        layout = product.tap_layout if at_tap else product.layout
        value = product.tap if at_tap or layout.patches else product.input
        shape = self.trace.program.shapes[value]
        summed = product.summed_axes[not at_tap]
        mask = spread(self.mask(held_back), [1 if a in summed else n for a, n in enumerate(shape)])
        return layout.mask(np.broadcast_to(mask, layout.shape if layout.patches else shape))


class Calibration:
    """Calibration batches, which are read once.

    If their activations would take more than `max_bytes`, a uniform sample of them is kept.

    Attributes:
        first: the first batch.
        fitted: the batches that the fit sees, in whole or in part.
        checked: those on which the result is measured.
    """

    def __init__(self, model: Model, data: Any, mask: Mask, max_bytes: int | None = None):
        self._max_bytes = max_bytes
        single = hasattr(data, "shape") or isinstance(data, Mapping)
        self._model, self._mask, self._traces = model, mask, dict[Any, Trace]()
        batches = [data] if single else data
        self._unread = (batch for batch in batches if any(map(np.size, jax.tree.leaves(batch))))
        if not (first := list(itertools.islice(self._unread, 1))):
            raise ValueError("calibration holds no batches.")
        self.first = self._batch(*self._copied(first[0]))

    def read(self, bar: Callable[..., Iterable[Any]]) -> None:
        """Read the other batches, and choose the examples to hold back."""
        # Both the original model's activations and the compressed one's are held.
        each = 2 * self.first.trace.bytes_held + _OVERHEAD
        ample = min(max(each * self.first.trace.ample_batches, 2**30), 2**33)
        capacity = max((self._max_bytes or ample) // each, 1)
        kept, random = {0: (0, self.first.data, self.first.valid)}, np.random.default_rng(0)
        for i, batch in enumerate(bar(self._unread, "reading"), 1):
            if (slot := i if i < capacity else int(random.integers(i + 1))) < capacity:
                kept[slot] = i, *self._copied(batch)  # This is reservoir sampling (Vitter, 1985).
        batches = [self._batch(*rest) for _, *rest in sorted(kept.values(), key=lambda x: x[0])]
        batches = [batch for batch in batches if batch.valid.any()]
        if not batches:
            raise ValueError("The mask marks all of the calibration data as padding.")

        wanted = min(math.ceil(_FOR_VERIFICATION / self.first.trace.samples), _MOST_HELD_BACK)
        if len(batches) >= 8:  # Whole batches are held back, so that fewer need to be run.
            for i in np.flatnonzero(held_back_mask(len(batches)))[:wanted]:
                batches[i].held_back[:] = True
        else:
            ends = np.cumsum([len(batch.valid) for batch in batches[: 4 * wanted]])
            for batch, mask in zip(
                batches, np.split(held_back_mask(ends[-1]), ends[:-1]), strict=False
            ):
                batch.held_back = mask
        self.batches = batches
        self.fitted = [batch for batch in batches if batch.mask(held_back=False).any()] or batches
        self.checked = [batch for batch in batches if batch.mask(held_back=True).any()]

    def _copied(self, batch: Any) -> tuple[Any, np.ndarray]:
        data, mask = copy_batch(batch), self._mask
        if mask is None and isinstance(batch, Mapping) and "attention_mask" in batch:
            mask = "attention_mask" if np.ndim(batch["attention_mask"]) == 2 else None
        largest: Any = max(jax.tree.leaves(data), key=np.size, default=0)
        if mask is None:
            return data, np.ones(max(len(largest), 1) if np.ndim(largest) else 1, bool)
        if isinstance(mask, str) and not (isinstance(batch, Mapping) and mask in batch):
            raise ValueError(f"mask={mask!r}, but a batch is not a dict with that key.")
        valid = np.array(batch[mask] if isinstance(mask, str) else mask(batch))
        shapes = [np.shape(leaf)[: valid.ndim] for leaf in jax.tree.leaves(data)]
        if not (valid.ndim and valid.shape in shapes and np.isin(valid, (0, 1)).all()):
            raise ValueError(
                "The mask must be true or 1 on real tokens and false or 0 on padding, with the "
                f"leading axes of an array in the batch. It is {valid.dtype} {valid.shape}."
            )
        return data, valid.astype(bool)

    def _batch(self, data: Any, valid: np.ndarray) -> Batch:
        leaves, tree = jax.tree.flatten(data)
        signature = tree, *map(jax.typeof, leaves)
        if signature not in self._traces:
            self._traces[signature] = Trace(self._model, data)
        return Batch(data, self._traces[signature], valid, np.zeros(len(valid), bool))


def held_back_mask(count: int) -> np.ndarray:
    """Mark one in eight of `count` examples, and none of the first three."""
    # Multiples of the golden ratio spread evenly, and match no period in the data's order.
    return (np.arange(count) * (math.sqrt(5) - 1) / 2 + 0.2) % 1 < 1 / 8


def spread(mask: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Turn a mask of examples, or of their tokens, into one that broadcasts to `shape`.

    Its axes are matched by their lengths, alone or merged. An axis that is one shorter holds
    predictions of the next token. If the tokens have no axis, an example counts if any of them do.
    """
    for candidate in _forms(mask):
        for axes in _matchings(candidate.shape, shape):
            ordered = candidate.transpose(np.argsort(axes))
            return ordered.reshape([n if a in axes else 1 for a, n in enumerate(shape)])
    examples = np.asarray(mask.reshape(len(mask), -1).any(1))
    for axis, length in enumerate(shape):
        if length % len(examples) == 0:  # The model has merged the examples with something else.
            merged = np.repeat(examples, length // len(examples))
            return merged.reshape([n if a == axis else 1 for a, n in enumerate(shape)])
    return np.full([1] * len(shape), examples.any())


def _forms(mask: np.ndarray) -> Iterator[np.ndarray]:
    yield from (mask.squeeze(), mask.ravel())
    if mask.ndim > 1:
        shifted = mask[..., 1:] & mask[..., :-1]
        yield from (shifted.squeeze(), shifted.ravel())
        yield from _forms(np.asarray(mask.any(-1)))


def _matchings(wanted: Sequence[int], shape: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Yield the ways to place axes of these lengths. Heads precede tokens, so later axes win."""
    options = [[axis for axis, n in enumerate(shape) if n == length] for length in wanted]
    options[1:] = [axes[::-1] for axes in options[1:]]
    return (axes for axes in itertools.product(*options) if len(set(axes)) == len(axes))


def _traced(model: Model, batch: Any) -> Program:
    """Trace the model. An error about shapes gains the names of the weights that it may concern."""
    try:
        program = Program(model.call, model.weights, batch)
    except TypeError as error:
        sizes = set(map(int, re.findall(r"\d+", str(error))))
        pairs = zip(model.names, model.weights, strict=True)
        suspects = sorted(pairs, key=lambda pair: -len(sizes & set(pair[1].shape)))[:4]
        listed = ", ".join(f"{name} {weight.shape}" for name, weight in suspects)
        raise ValueError(f"apply fails on a calibration batch: {error} See {listed}.") from error
    if not any(map(program.is_float, program.outputs)):
        dtypes = ", ".join(str(program.dtypes[value]) for value in program.outputs)
        raise TypeError(f"apply must return real floats, such as logits, got {dtypes or None}.")
    return program
