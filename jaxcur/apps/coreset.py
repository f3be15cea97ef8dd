"""A few weighted rows that stand for a regression (Boutsidis, Drineas and Magdon-Ismail, 2013)."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcur.apps.common import Result, as_responses, with_responses
from jaxcur.base.checks import as_count, as_matrix
from jaxcur.base.pytree import pytree
from jaxcur.linalg.barrier import dual_set
from jaxcur.linalg.basics import adjoint, energy, take, unit_of
from jaxcur.linalg.cholesky import whitener
from jaxcur.linalg.orthonormal import orthonormalize
from jaxcur.linalg.svd import svd
from jaxcur.operators import Operator
from jaxcur.operators.dense import Dense
from jaxcur.operators.inputs import on_inputs
from jaxcur.select.sampling import draw_evenly
from jaxcur.select.selector import Selection
from jaxcur.sketch.mixing import shortened
from jaxcur.sketch.subspace import completed

_POOL = 4096  # the fewest rows that a taller problem is first thinned to, by leverage


@pytree
class Coreset(Result):
    """Minimise the sum of `weights` times the squared residuals of rows `indices`.

    Attributes:
        weights: zero where an index is only padding.
        bound: under any constraint, that solution's squared residual on all the rows is at most
            this many times the least. It is measured, for this coreset.
    """

    indices: Array
    weights: Array
    bound: Array


def regression_coreset(A: ArrayLike, b: ArrayLike, size: int) -> Coreset:
    """At most `size` rows of the problem A x ~ b, where b has one column or several.

    With d columns in A and b together, and h = sqrt(d / size), the bound is at most
    ((1 + h) / (1 - h))^2, times the little that thinning adds beyond 4096 rows. Calls repeat.

    Examples:
        >>> A = jnp.stack([jnp.ones(100), jnp.linspace(0, 1, 100)], 1)
        >>> bool(regression_coreset(A, A[:, 1] ** 2, 27).bound <= 4)
        True
    """
    A = as_matrix(A)
    b, _ = as_responses(b, "b", A.shape)
    m, columns = A.shape[-2], A.shape[-1] + b.shape[-1]
    return _coreset(A, b, size=as_count(size, "size", m, min(columns + 1, m))).check()


@on_inputs("size")
def _coreset(A: Operator, b: Array, size: int) -> Coreset:
    m, status = A.shape[0], with_responses(A, b)
    rows, squares = jnp.arange(m, dtype=jnp.int32), jnp.ones(m, jnp.finfo(A.dtype).dtype)
    if size == m:
        return Coreset(status, rows, squares, squares[0])._poisoned()
    Y = _conditioned(*lax.stop_gradient((A.to_dense(), b)))
    pool, pool_size = Y, max(_POOL, 4 * size)
    if m > pool_size:
        rows, squares = draw_evenly(energy(Y, 1), pool_size)
        pool = take(Y, rows) * jnp.sqrt(squares)[:, None]
    pool = completed(orthonormalize(pool.T).vectors)
    picks, more = dual_set(pool, pool, size)
    chosen = Selection._merged(take(rows, picks), more * take(squares, picks), A.T)
    mean, bound = _stretch(Y, take(Y, chosen.indices) * chosen.weights[:, None])
    return Coreset(status, chosen.indices, chosen.weights**2 / mean, bound)._poisoned()


def _conditioned(A: Array, b: Array) -> Array:
    """Nearly orthonormal columns, or zeros, with the span of [A, b]."""
    height = 64 * (A.shape[1] + b.shape[1])
    sketch = jnp.concatenate([shortened(Dense.of(X), height, None).to_dense() for X in (A, b)], 1).T
    # Each column at its own scale, or a small one would be taken for rounding.
    scales = 1 / jax.vmap(unit_of)(sketch)
    W = orthonormalize(sketch * scales[:, None]).transform
    return (jnp.concatenate([A, b], 1) * scales) @ W.T


def _stretch(Y: Array, kept: Array) -> tuple[Array, Array]:
    """The mean of |kept x|^2 / |Y x|^2, and the ratio of its extremes."""
    W = whitener(adjoint(Y) @ Y)
    values = svd(W @ (adjoint(kept) @ kept) @ adjoint(W))[1]
    rank = (energy(W, 1) > 0).sum()
    values = jnp.where(rank > 0, values, 1)
    rank = jnp.maximum(rank, 1)
    return values.sum() / rank, values[0] / values[rank - 1]
