"""The error of each leading part of a result, from its factors and its error. A is not read."""

import jax.numpy as jnp
from jax import Array

from jaxcur.base.numerics import abs2, adjoint, safe_divide, safe_sqrt, scale_of, squared_norm
from jaxcur.base.programs import jit
from jaxcur.base.xla import full_precision, row_products
from jaxcur.linalg.factors import Factors
from jaxcur.linalg.orthonormal import orthonormalize
from jaxcur.linalg.product import balanced, in_orthonormal_bases, tail_norms
from jaxcur.operators.entry import for_each_matrix


def prefix_errors(core: Array, loss: Array, total: Array) -> Array:
    """The relative error with the first 0, 1, 2, ... vectors of two nested orthonormal bases.

    Args:
        core: A's coordinates in those bases.
        loss: the squared relative error with all of them.
        total: A's squared norm.
    """
    size = max(core.shape)
    squares = jnp.pad(safe_divide(abs2(core), total), [(0, size - k) for k in core.shape])
    shells = jnp.tril(squares).sum(1) + jnp.triu(squares, 1).sum(0)
    return tail_norms(jnp.append(shells, loss))


def projection_errors(core: Array, rel_error: Array) -> Array:
    """`prefix_errors` for a projection of A, whose error tells A's norm by Pythagoras."""
    core, loss = core / scale_of(core), rel_error**2
    return prefix_errors(core, loss, safe_divide(squared_norm(core), jnp.maximum(1 - loss, 0)))


@jit
@full_precision()
def leading_errors(factors: Factors, C: Array | None, R: Array | None, rel_error: Array) -> Array:
    """The errors of the factors' projections onto the leading columns of C and rows of R.

    A side that is None is left whole.
    """

    def for_one(factors: Factors, C: Array | None, R: Array | None, rel_error: Array) -> Array:
        if C is None:
            return for_one(factors.T, R.T, None, rel_error)  # type: ignore[union-attr]
        left, core, right = balanced(*factors._floating())
        left = adjoint(orthonormalize(C.T.astype(left.dtype)).vectors.T) @ left
        if R is not None:
            right = row_products(right, orthonormalize(R.astype(right.dtype)).vectors)
            return projection_errors(left @ core @ right, rel_error)
        identity = jnp.eye(len(left), dtype=left.dtype)
        M = in_orthonormal_bases(identity, left @ core, right)[1]
        return projection_errors(safe_sqrt(squared_norm(M / scale_of(M), 1))[:, None], rel_error)

    return for_each_matrix(for_one, factors, C, R, rel_error)


@jit
@full_precision()
def landmark_errors(F: Array, landmarks: Array, rel_error: Array) -> Array:
    """Bounds for K ~ F F^H. Dropping landmarks adds a semidefinite part to a semidefinite error.

    So the norm of the sum lies between the root of the sum of squares, and the sum of the norms.
    """

    def for_one(F: Array, landmarks: Array, rel_error: Array) -> Array:
        Fh = orthonormalize(F[landmarks]).vectors @ adjoint(F)  # triangular in the given order
        squares = abs2(row_products(Fh, Fh))
        shells = jnp.triu(squares).sum(1) + jnp.tril(squares, -1).sum(0)
        tails = tail_norms(jnp.append(safe_divide(shells, shells.sum()), 0))
        bound = rel_error + safe_sqrt(jnp.maximum(1 - rel_error**2, 0)) * tails
        return jnp.minimum(bound, jnp.maximum(rel_error, 1))

    return for_each_matrix(for_one, F, landmarks, rel_error)
