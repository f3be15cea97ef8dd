"""Factoring a weight through its own columns: x @ W ~ (x @ W[:, cols]) @ T.

With L^T L the second moment of x, this is a column interpolative decomposition of L W. T is
unconstrained, because confining it to the span of some rows of W loses several times as much. An
(m, n) weight costs O(m^2 (m + n)) operations.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcur.base.numerics import (
    real_dot,
    safe_divide,
    safe_sqrt,
    scale_of,
    squared_norm,
    working_dtype,
)
from jaxcur.base.programs import jit
from jaxcur.base.xla import diagonal, full_precision, take
from jaxcur.decompose.selection import select_columns
from jaxcur.linalg.cholesky import whitener
from jaxcur.linalg.orthonormal import orthonormalize
from jaxcur.nn.matrix import CURMatrix
from jaxcur.nn.moments import Moments

_RIDGE = 0.05  # It multiplies a typical input's mean square and the inputs per sample.


class Factored(NamedTuple):
    """A factored weight, and the errors of its truncations.

    Attributes:
        matrix: the approximation, in the dtype of the weight.
        cols: (most,), the selected columns, most useful first.
        errors: (most + 1,). Entry k is the mean squared output error on the samples with k columns.
        penalised_errors: the same with the ridge term, which allows for inputs not yet seen.
        rel_error: the relative output error of `matrix` on the samples.
    """

    matrix: CURMatrix
    cols: Array
    errors: Array
    penalised_errors: Array
    rel_error: Array


@functools.partial(jit, static_argnames="most")
@full_precision()
def factor(weight: Array, inputs: Moments | None, most: int, rank: Array | int) -> Factored:
    """Factor an (inputs, outputs) weight. Without `inputs`, their second moment is the identity.

    The factors are padded with zeros from `rank` up to `most`, so one program serves all ranks.
    """
    W = weight.astype(working_dtype(weight.dtype))
    scale = scale_of(W)
    W /= scale
    LW = W if inputs is None else _regularised_root(inputs) @ W
    cols = select_columns(LW, most).indices
    basis = orthonormalize(take(LW, cols, 1).T)
    C, T = (basis.transform @ take(W, cols, 1).T).T, basis.vectors @ LW
    kept = (jnp.arange(most) < rank)[:, None]
    left, right = (orthonormalize(X * kept).vectors for X in (C.T, T))
    core = (left @ C) @ (T * kept @ right.T) * scale
    matrix = CURMatrix(left.T, core, right).astype(weight.dtype)
    penalised = _tail_sums(squared_norm(T, 1), squared_norm(LW - basis.vectors.T @ T))

    def moment_times(X: Array) -> Array:
        return X if inputs is None else inputs.scaled_second(centred=False) @ X

    # With k columns, the residual is E + C[:, k:] T[k:]. Expanding its squared norm about E, and
    # not about W, keeps the digits of small errors.
    E, MC = W - C @ T, moment_times(C)
    cross = (C.T @ MC) * (T @ T.T)
    increments = 2 * real_dot(E.T @ MC, T.T) + diagonal(cross) + 2 * jnp.triu(cross, 1).sum(1)
    errors = jnp.maximum(_tail_sums(increments, real_dot(E, moment_times(E)).sum()), 0)

    E = W - matrix.astype(W.dtype).to_dense() / scale  # This includes the rounding of the factors.
    rel_error = safe_sqrt(
        safe_divide(jnp.maximum(real_dot(E, moment_times(E)).sum(), 0), errors[0])
    )
    scale = scale if inputs is None else scale * inputs.scale
    return Factored(matrix, cols, errors * scale**2, penalised * scale**2, rel_error)


def _tail_sums(terms: Array, last: Array) -> Array:
    return jnp.cumsum(jnp.append(terms, last)[::-1])[::-1]


def _regularised_root(inputs: Moments) -> Array:
    """Return L with L^T L = mean(x x^T) plus a ridge for the directions that the samples missed."""
    M = inputs.scaled_second(centred=False)
    deviations = jnp.sqrt(diagonal(M))
    M += jnp.diag(_RIDGE * deviations.mean() ** 2 * len(M) / inputs.count + 1e-4 * deviations**2)
    return whitener(M) @ M
