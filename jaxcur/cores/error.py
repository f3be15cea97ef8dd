"""The relative error that a decomposition reports."""

import jax.numpy as jnp
from jax import Array

from jaxcur.base.numerics import epsilon
from jaxcur.base.status import ErrorKind
from jaxcur.cores.factors import Factors
from jaxcur.linalg.basics import divide, root
from jaxcur.operators.operator import Operator
from jaxcur.operators.probes import Misfit


def misfit(A: Operator, factors: Factors, *, thorough: bool) -> Misfit:
    """How far the factors are from A."""
    right = (factors.core / A.energies.unit) @ factors.right
    return A.misfit(factors.left, right, thorough=thorough)


def probed_error(A: Operator, factors: Factors) -> Array:
    """For an A whose norms are only estimates."""
    missed, total, _ = misfit(A, factors, thorough=False)
    return root(divide(missed, total))


def reported_error(A: Operator, factors: Factors, explained: Array) -> tuple[Array, Array]:
    """The error and its kind, for factors that take `explained` off A's energy.

    Pythagoras is free, but cancels once the error nears the rounding of the sums.
    """
    if A.error_kind is not ErrorKind.EXACT:
        return probed_error(A, factors), jnp.int32(A.error_kind)
    total = A.total
    missed = divide(total - explained, total)
    rounding = epsilon(total) * min(max(max(A.shape) / 4, 32), 256) * (total > 0)
    resolved = missed >= 4 * rounding
    return (
        root(jnp.where(resolved, missed, jnp.maximum(missed, 0) + rounding)),
        jnp.where(resolved, ErrorKind.EXACT.value, ErrorKind.UPPER_BOUND.value),
    )
