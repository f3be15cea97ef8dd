"""Running a model on calibration data, to learn what each layer sees and how much it matters."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcur.base.noise import random_uniform
from jaxcur.linalg.basics import energy
from jaxcur.nn.moments import Moments
from jaxcur.nn.program import Program
from jaxcur.nn.structure import find_linears

Forward = Callable[[list[Any], Any], Any]


def gather_moments(
    forward: Forward, weights: list[Array], layers: list[int], batches: Iterable[Any]
) -> list[Moments]:
    """The moments of the input to each layer, named by its weight, from one pass."""

    @jax.jit
    def inputs_of(weights: list[Array], batch: Any) -> list[Array]:
        program = Program(forward, weights, batch)
        linears, values = find_linears(program), program.run(weights, batch, {})
        inputs = (linears[layer].input for layer in layers)
        return [jnp.moveaxis(values[value], axis, -1) for value, axis in inputs]

    moments: list[Moments] = []
    for batch in batches:
        inputs = inputs_of(weights, batch)
        moments = moments or [Moments.init(x.shape[-1], x.dtype) for x in inputs]
        for i, x in enumerate(inputs):
            moments[i] = jax.block_until_ready(moments[i].update(x))
    return moments


def sensitivities(
    forward: Forward, weights: list[Array], errors: dict[int, float], batches: list[Any]
) -> list[float]:
    """For each layer, the squared change in the model's output per mean squared error of its own.

    Each layer in turn gets noise of the size in `errors`.
    """

    @jax.jit
    def disturbed(weights: list[Array], batch: Any, sizes: Array) -> list[Array]:
        program = Program(forward, weights, batch)
        linears, taps = find_linears(program), {}
        for layer, size in zip(errors, sizes, strict=True):
            outputs = weights[layer].shape[1 - linears[layer].in_axis]
            taps[linears[layer].output] = functools.partial(_with_noise, size / outputs)
        values = program.run(weights, batch, taps)
        return [values[value] for value in program.outputs]

    sizes = np.array(list(errors.values()))
    changes = np.zeros(len(sizes))
    for batch in batches:
        clean = disturbed(weights, batch, 0 * sizes)
        for i, alone in enumerate(np.diag(sizes)):
            changes[i] += squared_distance(disturbed(weights, batch, alone), clean)
    return list(changes / np.maximum(sizes, np.finfo(float).tiny))


def _with_noise(variance: Array, x: Array) -> Array:
    noise = random_uniform(None, 6, x.shape, variance.dtype) * jnp.sqrt(3 * variance)
    return (x + noise).astype(x.dtype)


def squared_distance(first: Any, second: Any) -> float:
    """Between the floats of two outputs. Entries that are equal count for nothing, even at -inf."""
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    floats = ((a, b) for a, b in pairs if jnp.issubdtype(jnp.result_type(a), jnp.floating))
    return sum(float(_distance(a, b)) for a, b in floats)


@jax.jit
def _distance(a: Array, b: Array) -> Array:
    return energy(jnp.where(a == b, 0, jnp.asarray(a, float) - jnp.asarray(b, float)))
