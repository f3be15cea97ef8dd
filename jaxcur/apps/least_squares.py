"""Least squares, regularised by truncating the SVD (Boutsidis and Magdon-Ismail, 2014)."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxcur.apps.common import as_responses, with_responses
from jaxcur.base.checks import as_count, as_key
from jaxcur.base.numerics import epsilon, full_precision
from jaxcur.base.status import Status, first_trouble, poison, raise_on_failure, status_unless
from jaxcur.linalg.basics import adjoint, divide, energy
from jaxcur.linalg.orthonormal import ROUGH, orthonormalize
from jaxcur.linalg.products import row_products
from jaxcur.linalg.svd import svd
from jaxcur.operators import Operator
from jaxcur.operators.inputs import Matrix, as_input, on_inputs
from jaxcur.sketch.subspace import powered, row_basis, svd_within


def truncated_lstsq(
    A: Matrix, b: ArrayLike, rank: int, key: Array | None = None, *, most_steps: int = 500
) -> Array:
    """x = A_k^+ b, for the best approximation A_k of this rank. b has one column or several.

    Subspace iteration runs on `2 * rank + 10` vectors until the leading `rank` have settled to
    about 1e-3, which takes a few steps unless the spectrum is flat. The derivative in A is that of
    eight more steps.

    Examples:
        >>> x = truncated_lstsq(jnp.diag(jnp.array([4.0, 2.0, 1e-3])), jnp.ones(3), 2)
        >>> abs(x).round(4).tolist()
        [0.25, 0.5, 0.0]
    """
    A = as_input(A)
    b, single = as_responses(b, "b", A.shape)
    x, status = _truncated_lstsq(
        A,
        b,
        key=as_key(key),
        rank=as_count(rank, "rank", min(A.shape[-2:])),
        most=as_count(most_steps, "most_steps"),
    )
    raise_on_failure(status)
    return x[..., 0] if single else x


@on_inputs("rank", "most")
def _truncated_lstsq(
    A: Operator, b: Array, key: Array | None, rank: int, most: int
) -> tuple[Array, Array]:
    A = A.with_products(2 * rank + 10, key)
    right, settled = _settled_basis(A.frozen(), rank, key, most)
    U, s, Vh = svd_within(A, _as_function_of(A, right), rank)
    inverse = divide(1, jnp.where(s > 16 * epsilon(s) * s[0], s, 0))
    status = first_trouble(with_responses(A, b), status_unless(settled, Status.UNSETTLED))
    return poison(adjoint(Vh) @ (inverse[:, None] * (adjoint(U) @ b)), status), status


def _settled_basis(A: Operator, rank: int, key: Array | None, most: int) -> tuple[Array, Array]:
    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        right, _, steps = state
        left = orthonormalize(A.T.coordinates(right), slack=ROUGH).vectors
        image = A.coordinates(left) / A.energies.unit
        inside = row_products(image, right)
        U, s, _ = svd(inside)
        # What leaves the subspace, over the gap, bounds the angle. This step then shrinks it.
        residuals = energy(adjoint(U[:, :rank]) @ (image - inside @ right), 1) ** 0.5
        allowed = 1e-3 * (s[:rank] - s[-1]) + 32 * epsilon(s) * s[0]
        return (
            orthonormalize(image).vectors,
            ~(residuals * divide(s[-1], s[:rank]) > allowed).any(),
            steps + 1,
        )

    start = row_basis(A, min(2 * rank + 10, *A.shape), key, 0), jnp.bool_(False), jnp.int32(0)
    return A.repeat_while(lambda state: ~state[1] & (state[2] < most), step, start)[:2]


@jax.custom_jvp
def _as_function_of(A: Operator, right: Array) -> Array:
    return right


@_as_function_of.defjvp
@full_precision()
def _as_function_of_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return jax.jvp(lambda A: powered(A, primals[1], 8), primals[:1], tangents[:1])
