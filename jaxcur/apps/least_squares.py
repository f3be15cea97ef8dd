"""Least squares, regularised by truncating the SVD (Boutsidis and Magdon-Ismail, 2014)."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxcur.apps.common import as_responses, with_responses
from jaxcur.base.checks import as_count, as_key
from jaxcur.base.numerics import epsilon
from jaxcur.base.status import poison, raise_on_failure
from jaxcur.linalg.basics import adjoint, divide
from jaxcur.operators import Operator
from jaxcur.operators.entry import Matrix, as_input, on_inputs
from jaxcur.sketch import randomized_svd


def truncated_lstsq(
    A: Matrix, b: ArrayLike, rank: int, key: Array | None = None, *, power_steps: int = 4
) -> Array:
    """x = A_k^+ b, for the best approximation A_k of this rank. b has one column or several.

    Subspace iteration runs on `2 * rank + 10` vectors. Each power step shrinks the error in x by
    the squared ratio of that singular value to the k-th, so a flat spectrum needs more steps.

    >>> truncated_lstsq(jnp.diag(jnp.array([4.0, 2.0, 1e-3])), jnp.ones(3), 2).round(4).tolist()
    [0.25, 0.5, 0.0]
    """
    A = as_input(A)
    b, single = as_responses(b, "b", A.shape)
    x, status = _truncated_lstsq(
        A,
        b,
        key=as_key(key),
        rank=as_count(rank, "rank", min(A.shape[-2:])),
        power_steps=as_count(power_steps, "power_steps", least=0),
    )
    raise_on_failure(status)
    return x[..., 0] if single else x


@on_inputs("rank", "power_steps")
def _truncated_lstsq(
    A: Operator, b: Array, key: Array | None, rank: int, power_steps: int
) -> tuple[Array, Array]:
    U, s, Vh = randomized_svd(A, rank, key, oversample=rank + 10, power_steps=power_steps)
    inverse = divide(1, jnp.where(s > 16 * epsilon(s) * s[0], s, 0))
    status = with_responses(A, b)
    return poison(adjoint(Vh) @ (inverse[:, None] * (adjoint(U) @ b)), status), status
