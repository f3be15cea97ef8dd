"""Stepwise regression: which columns of X explain a target."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcur.base import xla
from jaxcur.base.numerics import adjoint, epsilon, even_blocks, safe_divide, scale_of, squared_norm
from jaxcur.base.xla import argmax, diagonal, put, take
from jaxcur.linalg.cholesky import whitener
from jaxcur.linalg.orthonormal import orthonormalize
from jaxcur.linalg.pivoting import pivot
from jaxcur.linalg.random import random_uniform

_PANEL = 96
_SENTINELS = 4


def _overlaps_above(X: Array, Y: Array) -> Array:
    """[Y^H X; X]. As `pivot` eliminates in X's rows, the others stay the overlaps with Y."""
    return jnp.concatenate([adjoint(Y / scale_of(Y)) @ X, X])


def forward_selection(
    X: Array,
    Y: Array,
    count: int,
    costs: Array | None = None,
    distances: Array | None = None,
) -> Array:
    """Add, one by one, the column of X that explains most of Y for its cost (Miller, 2002).

    Column j explains ||Y^H r_j||^2 / ||r_j||^2, where r_j is its residual. A step costs
    O((m + t) n), for X of shape (m, n) and Y of shape (m, t). `distances` are as in `pivot`.
    """
    t, lengths = _SENTINELS + Y.shape[1], squared_norm(X, 0)
    rounding = (16 * epsilon(lengths)) ** 2 * lengths
    prices = 1 if costs is None else safe_divide(costs, costs.max()) + 1e-9
    # Rows of noise, the size of the overlaps' rounding, show how elimination magnifies that.
    noise = jnp.sqrt(rounding * squared_norm(Y / scale_of(Y)) / _SENTINELS)
    sentinels = noise * random_uniform(None, 12, (_SENTINELS, len(noise)), noise.dtype)

    def gain(residual: Array, distances: Array) -> Array:
        left = squared_norm(residual[t:], 0) + distances
        # What rounding leaves of a spent column can seem to explain much, so doubtful ones wait.
        trust = jnp.where(left > 64**2 * rounding, 1, epsilon(left) * (left > rounding))
        # Overlaps count for the least that they can be, or ties would go to the shortest residual.
        # Once rounding hides them all, the longest goes first.
        overlap_error = jnp.sqrt(squared_norm(residual[:_SENTINELS], 0)) + noise
        explained = (
            jnp.maximum(jnp.sqrt(squared_norm(residual[_SENTINELS:t], 0)) - overlap_error, 0) ** 2
        )
        tie_break = epsilon(left) ** 2 * safe_divide(left, lengths.max())
        return (safe_divide(explained, left + rounding) + tie_break) * trust / prices

    stacked = jnp.concatenate([sentinels.astype(X.dtype), _overlaps_above(X, Y)])
    return pivot(stacked, count, gain, distances=distances, projected_rows=slice(t, None))


def removal_order(X: Array, Y: Array) -> Array:
    """Remove, one by one, the column of a small X that a refit of Y misses least.

    What only one column explains lies along its dual vector. Working on those, and not on their
    Gram matrix as `backward_elimination` does, is slower but keeps all the digits.
    """
    t, (Q, W, _) = Y.shape[1], orthonormalize(X.T)
    duals = Q.T @ W.conj()
    duals = safe_divide(duals, jnp.sqrt(squared_norm(duals, 0)))

    def harmlessness(residual: Array, _: Array) -> Array:
        return (squared_norm(residual[t:], 0) + 1e-18) / (squared_norm(residual[:t], 0) + 1e-36)

    return pivot(_overlaps_above(duals, Y), len(W), harmlessness, projected_rows=slice(t, None))


class _Panel(NamedTuple):
    """Removals not yet applied to P and W, as rows of the Cholesky factor of [P | W].

    `pivots` and `lengths` are P's diagonal and W's squared row norms, with them applied.
    """

    of_inverse: Array
    of_weights: Array
    last: tuple[Array, Array]  # the newest rows, which wait a step so that they are put in place
    pivots: Array
    lengths: Array
    present: Array


def backward_elimination(P: Array, W: Array) -> tuple[Array, Array]:
    """Remove a real X's columns one by one, each time the one that a refit of X @ W misses least.

    Takes P = (X^T X)^-1. Returns the columns in order of removal, and how much each removal raised
    the squared error. Removing j costs ||W[j]||^2 / P[j, j] (Hassibi and Stork, 1993).
    """
    n = len(P)
    panels, height = even_blocks(n, _PANEL)

    def remove_panel(state: tuple[Array, ...], _: None) -> tuple[tuple[Array, ...], list[Array]]:
        P, W, present = state

        def remove(panel: _Panel, t: Array) -> tuple[_Panel, list[Array]]:
            U, V, last, pivots, lengths, present = panel
            U, V = put(U, t, last[0]), put(V, t, last[1])
            # A column that rounding made dependent has no pivot, and goes first.
            cost = jnp.fmin(abs(safe_divide(lengths, pivots)), jnp.finfo(P.dtype).max / 2)
            j = argmax(jnp.where(present, -cost, -jnp.inf))
            along = take(U, j, 1)
            u, v = take(P, j) - along @ U, take(W, j) - along @ V
            scale = jnp.where(take(present, j) & (take(u, j) > 0), lax.rsqrt(take(u, j)), 0)
            u, v = u * scale, v * scale
            lengths -= u * (2 * (W @ v - (V @ v) @ U) - u * squared_norm(v))
            present &= jnp.arange(n) != j
            return _Panel(U, V, (u, v), pivots - u * u, lengths, present), [
                j,
                squared_norm(v),
            ]

        U, V = (jnp.zeros_like(X, shape=(height, X.shape[1])) for X in (P, W))
        start = _Panel(U, V, (U[0], V[0]), diagonal(P), squared_norm(W, 1), present)
        panel, removed = xla.scan(remove, start, jnp.arange(height))
        U, V = (X.at[0].set(row) for X, row in zip(panel[:2], panel.last, strict=True))
        return (P - U.T @ U, W - U.T @ V, panel.present), removed

    start: tuple[Array, ...] = P, W, jnp.ones_like(P, bool, shape=n)
    order, costs = xla.scan(remove_panel, start, length=panels)[1]
    return order.ravel()[:n], costs.ravel()[:n]


def block_elimination(P: Array, W: Array, blocks: Array) -> tuple[Array, Array]:
    """As `backward_elimination`, for columns that must go together.

    `blocks`, of shape (groups, count, size), lists the columns of each block. The groups take
    turns to lose a block. Returns each group's blocks in order of removal, and each round's cost.
    """
    groups, count, _ = blocks.shape

    def remove(state: tuple[Array, ...], group: Array) -> tuple[tuple[Array, ...], list[Array]]:
        P, W, present = state
        own = take(blocks, group)
        Z = jax.vmap(whitener)(P[own[:, :, None], own[:, None, :]])
        V = Z @ take(W, own)
        costs = jnp.fmin(squared_norm(V.reshape(count, -1), 1), jnp.finfo(P.dtype).max / 2)
        j = argmax(jnp.where(take(present, group), -costs, -jnp.inf))
        U = take(Z, j) @ take(P, take(own, j))
        state = P - U.T @ U, W - U.T @ take(V, j), present.at[group, j].set(False)
        return state, [j, take(costs, j)]

    start: tuple[Array, ...] = P, W, jnp.ones((groups, count), bool)
    order, costs = xla.scan(remove, start, jnp.tile(jnp.arange(groups), count))[1]
    return order.reshape(count, groups).T, costs.reshape(count, groups).sum(1)
