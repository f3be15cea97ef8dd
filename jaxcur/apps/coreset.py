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
from jaxcur.linalg.orthonormal import orthonormalize
from jaxcur.linalg.svd import svd
from jaxcur.operators import Operator
from jaxcur.operators.inputs import on_inputs
from jaxcur.select.sampling import draw_evenly
from jaxcur.select.selector import Selection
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
    columns = lax.stop_gradient(jnp.concatenate([A.T.to_dense(), b.T]))
    # Each column at its own scale, or a small one would be taken for rounding.
    Y = completed(orthonormalize(columns / jax.vmap(unit_of)(columns)[:, None]).vectors)
    pool, pool_size = Y, max(_POOL, 4 * size)
    if m > pool_size:
        rows, squares = draw_evenly(energy(Y, 0), pool_size)
        pool = completed(orthonormalize(take(Y, rows, 1) * jnp.sqrt(squares)).vectors)
    picks, more = dual_set(pool, pool, size)
    chosen = Selection._merged(take(rows, picks), more * take(squares, picks), A.T)
    kept = take(Y, chosen.indices, 1) * chosen.weights
    stretch = svd(kept @ adjoint(kept))[1]
    weights = chosen.weights**2 / stretch.mean()
    return Coreset(status, chosen.indices, weights, stretch[0] / stretch[-1])._poisoned()
