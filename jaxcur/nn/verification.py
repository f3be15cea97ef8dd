"""Running the compressed model, so that the report holds measurements and not predictions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcur.base.numerics import scale_of, squared_norm, working_dtype
from jaxcur.base.programs import jit
from jaxcur.base.xla import full_precision
from jaxcur.nn.calibration import Calibration, spread
from jaxcur.nn.model import Model
from jaxcur.nn.passes import Passes

_ROUNDING = 0.01  # An accelerator's default products can move a float32 model's output this far.


def compare(
    model: Model,
    data: Calibration,
    passes: Passes,
    padded: list[Array],
    compressed: list[Any],
    bar: Callable[..., Any],
) -> tuple[float, bool]:
    """Run the user's code with the compressed weights, on the held-back examples.

    It should compute what the original trace computes with the fitted layers at their original
    shapes, which are `padded`.

    Returns:
        The relative change in the model's output, and whether the two agree.
    """
    distances = []
    for batch in bar(data.checked or data.batches, "checking"):
        mask = batch.mask(held_back=True if data.checked else None)
        original, expected = (passes.outputs(weights, batch) for weights in (model.weights, padded))
        if not math.isfinite(norm := distance(original, None, mask)):
            raise ValueError("apply gives NaN on the calibration data, before any compression.")
        try:
            actual = jax.tree.leaves(model.forward(compressed, batch.data))
            changes = distance(actual, original, mask), distance(actual, expected, mask)
        except Exception:  # The user's code may reject just these shapes, with any error.
            return math.inf, False
        distances.append((norm, *changes, distance(expected, original, mask)))

    norm, error, discrepancy, fitted_error = np.hypot.reduce(distances)
    tolerance = fitted_error / 4 + max(_ROUNDING, 4 * data.first.trace.program.epsilon) * norm
    return float(error / norm if norm else error), bool(discrepancy <= tolerance < math.inf)


def distance(first: Sequence[Any], second: Sequence[Any] | None, mask: np.ndarray) -> float:
    """Return the Euclidean distance between the floats of two outputs, on the tokens in `mask`.

    Equal entries contribute nothing, even if they are infinite. If `second` is None, this is the
    norm of the finite entries of `first`.
    """
    norms = []
    for a, b in zip(first, [None] * len(first) if second is None else second, strict=True):
        if jnp.issubdtype(jnp.result_type(a), jnp.floating) and np.size(a):
            scale, norm = _scaled_distance(a, b, spread(mask, np.shape(a)))
            norms.append(float(scale) * float(norm))
    return math.hypot(*norms)


@jit
@full_precision()
def _scaled_distance(a: Array, b: Array | None, mask: Any) -> tuple[Array, Array]:
    b = jnp.where(jnp.isinf(a), a, 0) if b is None else b
    difference = jnp.where(mask & (a != b), a.astype(working_dtype(a.dtype)) - b, 0)
    scale = scale_of(difference)
    return scale, jnp.sqrt(squared_norm(difference / scale))
