"""Missing entries, estimated from a low-rank fit to the observed ones.

This is regularised iterative PCA (Josse and Husson, 2012), with half a step of subspace iteration
in place of each SVD. Singular values are shrunk by the noise that the residual shows, so the
shrinkage vanishes on a matrix of low rank. It starts out too strong, which keeps spare directions
from locking onto the first guesses, and is halved each time that the fit settles.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcur.base import xla
from jaxcur.base.numerics import adjoint, epsilon, safe_divide, safe_sqrt, squared_norm
from jaxcur.base.xla import full_precision, row_products
from jaxcur.linalg.factors import Factors
from jaxcur.linalg.orthonormal import orthonormalize
from jaxcur.linalg.random import random_uniform
from jaxcur.operators.adjusted import as_patch, both_masks
from jaxcur.operators.operator import Operator
from jaxcur.operators.patched import Patch, combine_columns, combine_rows, squared_misfit

_MOST_SWEEPS = 200
_SETTLED = 1e-3  # the relative change in the squared residual at which the sweeps stop
_FIRST_SHRINKAGE = 8  # times the final one, which is the noise's variance times m + n


def completion(
    A: Operator, observed: Any, rows: Any, cols: Any, rank: int, key: Array | None
) -> tuple[Operator, Array]:
    """A with its gaps filled, and which of its valid entries were observed."""
    if (patch := as_patch(A.reader)) is None:
        raise TypeError("observed needs A as a dense array in memory.")
    valid = both_masks(A, rows, cols)
    observed = observed & valid[0][:, None] & valid[1]
    patch = dataclasses.replace(patch, observed=observed, valid=valid)
    start = random_uniform(key, 18, (min(rank, *A.shape), A.shape[1]), A.dtype).astype(A.dtype)
    fill = _fitted(patch, start)
    return Operator(dataclasses.replace(patch, fill=fill).open(A.dtype)), observed


def observed_error(A: Operator, observed: Array, factors: Factors) -> Array:
    """The relative Frobenius error on the observed entries of a `completion`."""
    patch: Any = as_patch(A.reader)
    left, right = factors.left, factors.core / A.scale @ factors.right
    total = squared_misfit(patch, A.scale, left[:, :0], right[:0], observed)
    return safe_sqrt(safe_divide(squared_misfit(patch, A.scale, left, right, observed), total))


class _State(NamedTuple):
    left: Array  # left @ right is the fit, at unit scale
    right: Array
    basis: Array  # orthonormal rows, for the next product with the filled matrix
    residual: Array  # squared, on the observed entries
    shrinkage: Array
    sweeps_left: Array


def _start(A: Patch, basis: Array, scale: Array) -> _State:
    """The first fit is each column's mean."""
    (m, _), rank = A.array.shape, len(basis)
    counts = jnp.maximum(A.observed.sum(0), 1).astype(scale.dtype)  # type: ignore[union-attr]
    means = A.fold(combine_rows, jnp.full((1, m), 1 / m, basis.dtype))[0] / scale * (m / counts)
    left, right = jnp.ones((m, rank), basis.dtype), jnp.pad(means, ((0, rank - 1), (0, 0)))
    basis, shrinkage = orthonormalize(basis).vectors, jnp.full_like(scale, _FIRST_SHRINKAGE)
    return _State(left, right, basis, 0 * scale, shrinkage, jnp.int32(_MOST_SWEEPS))


def _sweep(A: Patch, scale: Array, counts: tuple[Array, Array], state: _State) -> _State:
    """Project the filled matrix onto the row basis and refill it, then likewise by columns."""

    def filled(left: Array, right: Array) -> Patch:
        return dataclasses.replace(A, fill=(left * scale, right))

    sides, freedom = counts
    residual = squared_misfit(A, scale, state.left, state.right, A.observed)
    rounding = epsilon(residual) ** 2 * squared_norm(state.left)
    ridge = state.shrinkage * sides * (residual + rounding) / freedom + 1e-20

    def shrunk(X: Array) -> tuple[Array, Array]:
        """X with each singular value s times s^2 / (s^2 + ridge), and a basis of its rows."""
        basis = orthonormalize(X).vectors
        W = orthonormalize(row_products(X, basis), ridge).transform
        return X - (ridge * adjoint(W) @ W) @ X, basis

    product = filled(state.left, state.right).fold(combine_columns, adjoint(state.basis))[1]
    left, Q = shrunk(product.T / scale)
    product = filled(left.T, state.basis).fold(combine_rows, Q.conj())[0]
    right, basis = shrunk(product / scale)
    floor = (4 * epsilon(residual)) ** 2 * squared_norm(right)
    last = (state.shrinkage == 1) | (residual < floor)
    settled = abs(residual - state.residual) < jnp.where(last, 1, 30) * _SETTLED * residual + floor
    return _State(
        Q.T,
        right,
        basis,
        jnp.where(settled, 0, residual),  # the next residual is still that of the old shrinkage
        jnp.where(settled & ~last, state.shrinkage / 2, state.shrinkage),
        jnp.where(settled & last | ~(residual > 0), 0, state.sweeps_left - 1),
    )


def _run(A: Patch, basis: Array, loop: Any) -> tuple[Array, Array]:
    scale, rank = A.scale(), len(basis)
    m, n = (mask.sum().astype(scale.dtype) for mask in A.valid)  # type: ignore[union-attr]
    seen = A.observed.sum(1).astype(scale.dtype).sum()  # type: ignore[union-attr]
    counts = m + n, jnp.maximum(seen - rank * jnp.maximum(m + n - rank, 0), seen / 4 + 1)
    end = loop(lambda state: _sweep(A, scale, counts, state), _start(A, basis, scale))
    return end.left * scale, end.right


@jax.custom_jvp
def _fitted(A: Patch, basis: Array) -> tuple[Array, Array]:
    """Two factors whose product fills the gaps. Each sweep costs five products of their size."""
    return _run(
        A, basis, lambda sweep, state: xla.while_loop(lambda s: s.sweeps_left > 0, sweep, state)
    )


@_fitted.defjvp
@full_precision()
def _fitted_jvp(primals: Any, tangents: Any) -> Any:
    """The same sweeps, in a loop of fixed length, which reverse mode can undo."""

    def loop(sweep: Any, state: _State) -> _State:
        @jax.checkpoint
        def step(state: _State, _: None) -> tuple[_State, None]:
            with full_precision():
                return lax.cond(state.sweeps_left > 0, sweep, lambda state: state, state), None

        return xla.scan(step, state, length=_MOST_SWEEPS)[0]

    return jax.jvp(lambda A, basis: _run(A, basis, loop), primals, tangents)
