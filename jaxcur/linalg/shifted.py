"""Solves and determinants with F F^H + shift I, given the eigenpairs (U, values) of F F^H.

Derivatives go through F and the shift alone, so repeated eigenvalues do no harm.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcur.base.numerics import adjoint
from jaxcur.base.xla import full_precision, matmul


def _coordinates(U: Array, B: Array) -> Array:
    return adjoint(matmul(adjoint(B), U))  # transposing U would copy it


def shifted_solve(F: Array, U: Array, values: Array, shift: Array, B: Array) -> Array:
    """(F F^H + shift I)^-1 B. The Woodbury formula would cancel where the shift is small."""
    U, values, fixed_shift = lax.stop_gradient((U, values, shift))

    @full_precision()
    def times(X: Array) -> Array:
        return F @ _coordinates(F, X) + shift * X

    @full_precision()
    def solve(_: Any, B: Array) -> Array:
        along = _coordinates(U, B)
        rest = B - U @ along
        again = _coordinates(U, rest)  # rounding, which the division by the shift would magnify
        within = (along + again) / (values + fixed_shift)[:, None] - again / fixed_shift
        return U @ within + rest / fixed_shift

    def solve_transposed(_: Any, B: Array) -> Array:
        return solve(None, B.conj()).conj()

    B = B.astype(jnp.result_type(F, B))
    return lax.custom_linear_solve(times, B, solve, solve_transposed)


@jax.custom_jvp
def shifted_logdet(F: Array, U: Array, values: Array, shift: Array) -> Array:
    """log det(F F^H + shift I)."""
    return jnp.log(values + shift).sum() + (len(F) - len(values)) * jnp.log(shift)


@shifted_logdet.defjvp
@full_precision()
def _shifted_logdet_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (F, U, values, shift), (dF, _, _, d_shift) = primals, tangents
    X = shifted_solve(F, U, values, shift, F).conj()
    trace = (len(F) - (X * F).real.sum()) / shift  # of the inverse
    return shifted_logdet(*primals), 2 * (X * dF).real.sum() + trace * d_shift
