"""Factoring a weight through its own columns: x @ W ~ (x @ W[:, cols]) @ T.

The columns are chosen, and T is fitted, on the layer's outputs. T is free: confined to the span of
W's rows, it would lose several times as much.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcur.base.numerics import full_precision, working_dtype
from jaxcur.decompose.selection import select_columns
from jaxcur.linalg.basics import diagonal, divide, energy, root, take, unit_of
from jaxcur.linalg.cholesky import whitener
from jaxcur.linalg.orthonormal import orthonormalize
from jaxcur.nn.matrix import CURMatrix
from jaxcur.nn.moments import Moments

_RIDGE = 0.05  # times a typical input's mean square, times inputs per sample


class Factored(NamedTuple):
    """`errors[k]` is the mean squared output error with the first k of `cols`, which are ranked."""

    matrix: CURMatrix
    cols: Array
    errors: Array
    rel_error: Array


@functools.partial(jax.jit, static_argnames="rank")
@full_precision()
def factor(weight: Array, inputs: Moments | None, rank: int) -> Factored:
    """Factor an (inputs, outputs) weight. With no `inputs`, they are taken to be white."""
    W = weight.astype(working_dtype(weight.dtype))
    unit = unit_of(W)
    W /= unit
    outputs = W if inputs is None else _square_root(inputs) @ W
    cols = select_columns(outputs, rank).indices
    basis = orthonormalize(take(outputs, cols, 1).T)
    T = basis.vectors @ outputs
    drops = jnp.append(energy(T, 1), energy(outputs - basis.vectors.T @ T))
    errors = jnp.cumsum(drops[::-1])[::-1]

    C = basis.transform @ take(W, cols, 1).T
    left, right = orthonormalize(C).vectors, orthonormalize(T).vectors
    matrix = CURMatrix(left.T, (left @ C.T) @ (T @ right.T) * unit, right).astype(weight.dtype)
    scale = unit if inputs is None else unit * inputs.unit
    return Factored(matrix, cols, errors * scale**2, root(divide(errors[-1], errors[0])))


def _square_root(inputs: Moments) -> Array:
    """L with L^T L = mean(x x^T), plus a ridge for the directions that the samples missed."""
    M = inputs.second(centred=False)
    sizes = jnp.sqrt(diagonal(M))
    ridge = _RIDGE * sizes.mean() ** 2 * len(M) / inputs.count + 1e-4 * sizes**2
    M += jnp.diag(ridge)
    return whitener(M) @ M
