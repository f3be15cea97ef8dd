"""Orthonormal bases by repeated Cholesky QR, for any conditioning and rank."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import zero_from_primal

from jaxcur.base import xla
from jaxcur.base.numerics import abs2, adjoint, divide_by_square, epsilon, scale_of, squared_norm
from jaxcur.base.programs import compiled
from jaxcur.base.xla import diagonal, full_precision, row_products
from jaxcur.linalg.cholesky import correction, inverse_cholesky
from jaxcur.linalg.random import random_uniform

TIGHT, ROUGH = 4, 20_000  # values of `slack`: for a result, and for choosing indices
_MOST_PASSES = 8  # each pass resolves about half of the digits, so four are the most in practice


class Basis(NamedTuple):
    """Orthonormal rows, with `vectors = transform @ X` for a lower triangular `transform`.

    Where a row of X depends on those before it, both have a row of zeros. `rank` counts the
    directions that stand out from the rounding error of X's longest row.
    """

    vectors: Array
    transform: Array
    rank: Array


@compiled("slack")
def orthonormalize(X: Array, ridge: Array | None = None, *, slack: float = TIGHT) -> Basis:
    """Orthonormalise the rows of a k x n matrix X in order, at any scale.

    With L = chol(X X^H), the rows of L^-1 X are orthonormal to cond(X)^2 eps, so the step is
    repeated (Fukaya et al., 2014). A pass costs 4 k^2 n operations, and two are usual.

    With a ridge, `transform` whitens X X^H + ridge I instead, so that vectors^H vectors is the
    ridge projector. Rows are orthonormal to about `slack` epsilons; more slack saves passes.
    Derivatives of every order hold the set of dependent rows fixed.
    """
    scale = scale_of(X)
    if ridge is not None:
        scale = scale_of(jnp.maximum(abs(X).max(), jnp.sqrt(lax.stop_gradient(ridge))))
        ridge = divide_by_square(ridge, scale)
    basis = _orthonormalize(X * (1 / scale), ridge, slack)
    return basis._replace(transform=basis.transform / scale)


@compiled()
def rough_basis(X: Array, ridge: Array | None = None) -> Basis:
    """`orthonormalize`, for choosing indices from an X whose squares are in range."""
    return _orthonormalize(X, ridge, ROUGH)


def completed(basis: Array) -> Array:
    """Replace the zero rows of an orthonormal basis by further orthonormal rows."""
    present = squared_norm(basis, 1)[:, None] > 0

    def filled() -> Array:
        filler = random_uniform(None, 3, basis.shape, basis.real.dtype)
        return orthonormalize(jnp.where(present, basis, filler)).vectors

    return lax.cond(present.all(), lambda: basis, filled)


def gram_root(X: Array) -> Array:
    """A square L with L L^H = X X^H: a few columns that stand for all of X's."""
    return row_products(X, orthonormalize(X).vectors)


def _noise(X: Array) -> float:
    """The rounding error in a combination of X's rows, relative to its coefficients."""
    return epsilon(X) * (1 + math.sqrt(len(X)) / 8)


class _Progress(NamedTuple):
    vectors: Array
    transform: Array
    lengths: Array  # of X's rows, squared
    resolved: Array
    passes_left: Array


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _orthonormalize(X: Array, ridge: Array | None, slack: float) -> Basis:
    count = len(X)
    # Rows far shorter than this would lose digits when squared.
    shortest = epsilon(X) ** 2 * min(epsilon(X) ** 2, 1e-14)

    def another_pass(state: _Progress) -> _Progress:
        G = row_products(state.vectors, state.vectors)
        if ridge is not None:
            G += (ridge * state.transform) @ adjoint(state.transform)
        size = diagonal(G)
        lengths = jnp.where(state.passes_left == _MOST_PASSES, size, state.lengths)
        row_noise = _noise(X) ** 2 * lengths + shortest
        # Rounding error grows with the coefficients. The cap keeps a row that has something to add
        # even though ill-chosen earlier rows obscure its direction.
        weights = abs2(state.transform)
        noise = jnp.minimum((weights * row_noise).sum(1), 16 * diagonal(weights) * row_noise)
        noise = jnp.where(state.resolved, 0, noise)
        alive = size > noise
        scale = jnp.where(alive, lax.rsqrt(size), 0)
        W, resolved = inverse_cholesky(G * scale * scale[:, None], noise * scale**2)
        done = jnp.all(~alive | resolved & (squared_norm(W, 1) <= slack))
        passes_left = jnp.where(done, 0, state.passes_left - 1)
        W = W * scale * (resolved | (passes_left > 0))[:, None]
        return _Progress(W @ state.vectors, W @ state.transform, lengths, resolved, passes_left)

    start = _Progress(
        X,
        jnp.eye(count, dtype=X.dtype),
        jnp.zeros(count, X.real.dtype),
        jnp.zeros(count, bool),
        jnp.int32(_MOST_PASSES),
    )
    end = xla.while_loop(lambda state: state.passes_left > 0, another_pass, start)
    rounding = squared_norm(end.transform, 1) * end.lengths.max() * (2 * _noise(X)) ** 2
    rank = jnp.sum(end.resolved & (rounding < 1), dtype=jnp.int32)
    return Basis(end.vectors, end.transform, rank)


@_orthonormalize.defjvp
@full_precision()
def _orthonormalize_jvp(
    slack: float, primals: tuple[Array, Array | None], tangents: tuple[Array, Array | None]
) -> tuple[Basis, Basis]:
    """Differentiate W (X X^H + ridge I) W^H = I, for a triangular W."""
    Q, W, _ = basis = _orthonormalize(*primals, slack)
    dX, d_ridge = tangents
    moved = W @ dX
    drift = moved @ adjoint(Q)
    drift += adjoint(drift)
    if d_ridge is not None:
        drift += (d_ridge * W) @ adjoint(W)
    T = correction(drift)
    return basis, Basis(moved - T @ Q, -T @ W, zero_from_primal(basis.rank))
