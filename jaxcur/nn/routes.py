"""What `compress` asks of each way to shrink a layer.

A route is first surveyed, which gives its error at every size. Once the budget is shared out, its
fit is written into weights of the original shapes, so all layers of one shape share their compiled
code. Last, what has become redundant is removed. That step must not change the model's output,
which `verification.py` checks.
"""

import abc
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from jax import Array

from jaxcur.nn.moments import Moments
from jaxcur.nn.parts import Weights


class Dimension(Protocol):
    """Something that can be kept at a smaller count: a width, or the rank of a weight."""

    @property
    def full(self) -> int:
        """The count that stands for no change."""

    @property
    def members(self) -> list[int]:
        """The weights that change size."""

    def size(self, weight: int, size: int, count: int) -> int:
        """Return the number of entries that a member of this size has at a count below `full`."""

    def resize(self, shapes: list[Any], count: int) -> None:
        """Change `shapes` to those at a count below `full`."""


Counts = Mapping[Any, int]
"""The count of each `Dimension` that is to shrink."""


class Curves(NamedTuple):
    """Errors at each count from 0 to `full`, on any scale.

    Attributes:
        errors: the mean squared error of the layer.
        losses: the squared change in the model's output.
    """

    errors: np.ndarray
    losses: np.ndarray


class Samples(NamedTuple):
    """One batch of a layer's inputs in the model as compressed so far, with a sample in each row.

    Attributes:
        used: false for padding and for samples that are held back.
        original: the same inputs in the original model.
        drift: how much less is now added to the layer's outputs, as by a residual connection.
    """

    inputs: Array
    used: Any
    original: Any = None
    drift: Array | None = None


class Fit(NamedTuple):
    """What a route did to its layer, as in `LayerReport`."""

    indices: np.ndarray
    rel_error: float
    note: str = ""


@dataclasses.dataclass(eq=False)
class Route(abc.ABC):
    """One layer, and a way to shrink it.

    Attributes:
        name: the layer's name in the report.
        position: that of its product among the program's steps.
        samples: the number of calibration samples that it saw, including those held back.
    """

    kind: ClassVar[str]
    name: str
    position: int
    samples: int = dataclasses.field(default=0, init=False)

    @property
    @abc.abstractmethod
    def dimensions(self) -> list[Dimension]:
        """What it can shorten."""

    @property
    @abc.abstractmethod
    def shares(self) -> dict[int, float]:
        """The fraction of each weight that belongs to this layer."""

    def shrinks(self, counts: Counts) -> bool:
        return any(dimension in counts for dimension in self.dimensions)

    def unknowns(self, counts: Counts) -> int:
        """Return the number of coefficients that the fit finds for each output."""
        return 0

    @abc.abstractmethod
    def survey(
        self, weights: list[Array], inputs: Moments | None, metric: Array | None, fraction: float
    ) -> list[Curves]:
        """Return the curves of each dimension, which are best near `fraction` of its full count.

        An error e in a sample of the layer's tap changes the output by ||e @ metric||. Without a
        metric, all directions count alike.
        """

    def prepare(self, weights: Weights, counts: Counts) -> None:  # noqa: B027
        """Change the weights in a way that leaves the model's function as it is."""

    @abc.abstractmethod
    def fit(self, weights: Weights, counts: Counts, batches: Iterable[Samples]) -> Fit:
        """Write the approximation into `weights`, keeping every shape. `batches` can be reread."""
