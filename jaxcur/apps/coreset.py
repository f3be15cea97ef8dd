"""Coresets for least-squares regression (Boutsidis, Drineas and Magdon-Ismail, 2013)."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcur.apps.common import as_responses, response_status, unscaled
from jaxcur.base.checks import as_count, as_matrix
from jaxcur.base.numerics import adjoint, scale_of, squared_norm
from jaxcur.base.pytree import pytree
from jaxcur.base.status import (
    Result,
)
from jaxcur.base.xla import take
from jaxcur.linalg.barrier import dual_set
from jaxcur.linalg.cholesky import whitener
from jaxcur.linalg.orthonormal import completed, orthonormalize
from jaxcur.linalg.svd import svd
from jaxcur.operators.dense import as_operator
from jaxcur.operators.entry import Matrix, entry, with_status
from jaxcur.select.sampling import draw_evenly
from jaxcur.select.selector import Selection
from jaxcur.sketch.mixing import sketch_rows

_SAMPLE_SIZE = 4096  # A taller problem is first sampled down to this many rows, or to 4 size.


@pytree
class Coreset(Result):
    """Weighted rows, for minimising sum_i weights[i] ||A[indices[i]] x - b[indices[i]]||^2.

    Attributes:
        status: a `Status` code.
        indices: (size,).
        weights: (size,), zero where an index is only padding.
        bound: under any constraint on x, that solution's squared residual on all the rows is at
            most this many times the optimum. It is measured for this coreset.
    """

    status: Array
    indices: Array
    weights: Array
    bound: Array


@entry(convert_matrix=as_matrix, batched=("b",), b=as_responses)
def regression_coreset(A: Matrix, b: Any, size: int) -> Coreset:
    """Choose and weight at most `size` rows of the least-squares problem A x ~ b.

    The barrier method of Batson, Spielman and Srivastava is applied to an orthonormal basis for
    the d columns of [A, b] (Boutsidis, Drineas and Magdon-Ismail, 2013). With h = sqrt(d / size),
    the bound is at most ((1 + h) / (1 - h))^2. A problem with more than p = max(4096, 4 size) rows
    is first sampled down to p by leverage, which raises the bound a little. It takes
    O((m + size p) d^2) operations, and is deterministic.

    Args:
        A: (..., m, n).
        b: (..., m), or (..., m, r) for several responses.
        size: the number of rows to keep, from d + 1 to m.

    Returns:
        The rows, their weights and the bound. As a selection, it has no derivative.

    Raises:
        ValueError: if A or b is not finite, their rows do not match, or `size` is out of range.

    Examples:
        >>> A = jnp.stack([jnp.ones(100), jnp.linspace(0, 1, 100)], 1)
        >>> bool(regression_coreset(A, A[:, 1] ** 2, 27).bound <= 4)
        True
    """
    m, b = A.shape[0], b.reshape(len(b), -1)
    size = as_count(size, "size", m, min(A.shape[1] + b.shape[1] + 1, m))
    statuses = A.status(), response_status(b)
    rows, weights = jnp.arange(m, dtype=jnp.int32), jnp.ones(m, jnp.finfo(A.dtype).dtype)
    if size == m:
        return with_status(Coreset(A.status(), rows, weights, weights[0]), *statuses)
    Y = _preconditioned(*lax.stop_gradient((unscaled(A).to_dense(), b)))
    sample, sample_size = Y, max(_SAMPLE_SIZE, 4 * size)
    if m > sample_size:
        rows, weights = draw_evenly(squared_norm(Y, 1), sample_size)
        sample = take(Y, rows) * jnp.sqrt(weights)[:, None]
    sample = completed(orthonormalize(sample.T).vectors)
    pivots, barrier_weights = dual_set(sample, sample, size)
    chosen = Selection._merged(take(rows, pivots), barrier_weights * take(weights, pivots), A.T)
    mean, bound = _distortion(Y, take(Y, chosen.indices) * chosen.weights[:, None])
    coreset = Coreset(A.status(), chosen.indices, chosen.weights**2 / mean, bound)
    return with_status(coreset, *statuses)


def _preconditioned(A: Array, b: Array) -> Array:
    """Nearly orthonormal columns, or zeros, with the span of [A, b]."""
    height = 64 * (A.shape[1] + b.shape[1])
    parts = (sketch_rows(as_operator(X), height, None) for X in (A, b))
    sketch = jnp.concatenate([unscaled(part).to_dense() for part in parts], 1).T
    # Each column is scaled on its own, or a small one would be mistaken for rounding error.
    scales = 1 / jax.vmap(scale_of)(sketch)
    W = orthonormalize(sketch * scales[:, None]).transform
    return (jnp.concatenate([A, b], 1) * scales) @ W.T


def _distortion(Y: Array, kept: Array) -> tuple[Array, Array]:
    """The mean of |kept x|^2 / |Y x|^2, and the ratio of its extremes."""
    W = whitener(adjoint(Y) @ Y)
    values = svd(W @ (adjoint(kept) @ kept) @ adjoint(W))[1]
    rank = (squared_norm(W, 1) > 0).sum()
    values = jnp.where(rank > 0, values, 1)
    rank = jnp.maximum(rank, 1)
    return values.sum() / rank, values[0] / values[rank - 1]
