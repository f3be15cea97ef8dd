"""Columns beyond the rank, which explain nothing more but can still average out noise."""

import jax.numpy as jnp
from jax import Array

from jaxcur.base import xla
from jaxcur.base.numerics import adjoint, epsilon, safe_divide, scale_of, squared_norm
from jaxcur.base.programs import compiled
from jaxcur.base.xla import argmax, diagonal, put, run_if, take
from jaxcur.linalg.orthonormal import orthonormalize, rough_basis
from jaxcur.linalg.pivoting import pivot
from jaxcur.linalg.random import order_sample, random_uniform
from jaxcur.linalg.volume import whitened_after
from jaxcur.operators.operator import Operator
from jaxcur.select.guided import Guidance

_CANDIDATES = 2**14  # along a far longer side, a design is chosen from a sample of this size


def oversample(A: Operator, chosen: Array, count: int, guidance: Guidance) -> Array:
    """`count` columns: `chosen` if they are that many and independent, or else a design.

    A design spans what `chosen` does, and is filled up by the greedy A-optimal rule: each new
    column lowers the noise gain ||C^+||_F most for its cost. Kept columns stay even if dependent.
    """
    limits, Ct = guidance.limits, A.T.rows(chosen)
    fixed, allowed = limits.kept.sum(), limits.free
    independent, order, found = _independent_first(Ct, fixed)
    chosen = jnp.pad(take(chosen, order), (0, count - len(chosen)))

    def design(independent: Array) -> Array:
        n, held = A.shape[1], jnp.arange(count) < found
        costs = jnp.ones(n) if guidance.costs is None else guidance.costs
        prices = (safe_divide(costs, costs.max()) + 1e-9).astype(Ct.real.dtype)
        basis = orthonormalize(Ct * independent[:, None]).vectors
        basis = take(basis, jnp.argsort(~independent)[: A.shape[0]])
        options = fixed, (count - limits.least_kept) * (guidance.target is None), limits.steers
        if n <= 2 * (size := max(_CANDIDATES, 16 * count)):
            return _design(A.coordinates(basis), chosen, found, allowed, prices, *options)
        scores = jnp.where(allowed, (A.energies.columns + 1e-20) / prices, -1)
        scores = scores.at[jnp.where(held, chosen, n)].set(jnp.inf, mode="drop")
        pool, _ = order_sample(scores, abs(random_uniform(None, 17, (n,), A.dtype)), size)
        start = (pool == chosen[:, None]).argmax(1).astype(jnp.int32)
        X = A.project(basis, pool)[0]
        return take(pool, _design(X, start, found, allowed[pool], prices[pool], *options))

    return run_if(found < count, design, independent, chosen, A.reader.on_host)


@compiled()
def _independent_first(Ct: Array, fixed: Array) -> tuple[Array, Array, Array]:
    """Which columns add a direction, an order in which those to keep are first, and their count."""
    distances = safe_divide(1, diagonal(rough_basis(Ct).transform))
    independent = distances > 16 * epsilon(Ct) * jnp.sqrt(squared_norm(Ct, 1).max())
    kept = independent | (jnp.arange(len(Ct)) < fixed)
    return independent, jnp.argsort(~kept), kept.sum(dtype=jnp.int32)


@compiled("reselect", "steered")
def _design(
    X: Array,
    chosen: Array,
    found: Array,
    allowed: Array,
    prices: Array,
    fixed: Array,
    reselect: int,
    steered: bool,
) -> Array:
    """With M = (C C^H)^-1, adding x lowers trace(M) by ||M x||^2 / (1 + x^H M x).

    The first `fixed` columns stay, and up to `reselect` of those after them are chosen anew.
    """
    n, held = X.shape[1], jnp.arange(len(chosen)) < found
    free, kept = allowed, jnp.arange(len(chosen)) < fixed
    if more := min(len(X), reselect):
        # Any spanning columns have no error, and those of pivoted QR have little noise gain.
        Q = orthonormalize((take(X, chosen, 1) * kept).T).vectors if steered else X.T[:0]
        residual, rounding = (X - Q.T @ (Q.conj() @ X)) * free, (8 * epsilon(X)) ** 2

        def score(residual: Array, _: Array) -> Array:
            lengths = squared_norm(residual, 0)
            return jnp.where(lengths > rounding * squared_norm(X, 0), lengths / prices, 0) - ~free

        chosen = chosen.at[fixed + jnp.arange(more)].set(pivot(residual, more, score), mode="drop")
    free = free.at[jnp.where(held, chosen, n)].set(False, mode="drop")
    W = orthonormalize(take(X, chosen, 1) * held).transform

    def add(state: tuple[Array, ...]) -> tuple[Array, ...]:
        B, MX, free, chosen, t = state  # B is X, whitened by the columns held
        gain = squared_norm(MX, 0) / (1 + squared_norm(B, 0))
        j = argmax(jnp.where(free, (safe_divide(gain, gain.max()) + 1e-12) / prices, -1))
        b = take(B, j, 1)
        MX -= take(MX, j, 1)[:, None] * (b.conj() @ B / (1 + squared_norm(b)))
        return whitened_after(B, b), MX, free.at[j].set(False), put(chosen, t, j), t + 1

    B = W @ X
    start: tuple[Array, ...] = B, adjoint(W / scale_of(W)) @ B, free, chosen, found
    return xla.while_loop(lambda state: state[4] < len(chosen), add, start)[3]
