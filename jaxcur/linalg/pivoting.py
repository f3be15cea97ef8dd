"""Column pivoting with an explicit residual, for any rule that scores columns."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxcur.base import loops
from jaxcur.base.numerics import compiled
from jaxcur.linalg.basics import argmax, divide, energy, take, unit_of


def pivot(
    X: Array,
    count: int,
    score: Callable[[Array, Array], Array],
    *,
    outside: Array | None = None,
    projected_rows: slice = slice(None),
    handicaps: Array | None = None,
    groups: Array | None = None,
) -> Array:
    """Take the best column, eliminate it from the rest, and repeat: `count` distinct indices.

    Args:
        X: the candidates, as columns.
        count: how many to take.
        score: maps the residual and `outside` to a non-negative merit for each column.
        outside: each column's squared length along a direction of its own, which X omits. That
            direction joins the residual as a new row when its column is taken.
        projected_rows: the rows in which elimination is an orthogonal projection. Any others
            undergo the same column operations.
        handicaps: for each step and column, what to divide its score by.
        groups: a label for each column. No group gives a second column while another has a first.
    """
    height, n = X.shape
    if outside is None:
        outside = jnp.zeros(n, X.real.dtype)
    else:
        X = jnp.pad(X, ((0, count), (0, 0)))

    def step(state: tuple[Array, ...], t: Array) -> tuple[tuple[Array, ...], Array]:
        residual, free, new = state
        merit = score(residual, outside)
        if handicaps is not None:
            merit /= take(handicaps, t)
        j = argmax(jnp.where(free if groups is None else free & (new | ~new.any()), merit, -1))
        column = take(residual, j, 1)
        column += jnp.sqrt(take(outside, j)) * (jnp.arange(len(column)) == height + t)
        direction = divide(column[projected_rows], energy(column[projected_rows]))
        free &= jnp.arange(n) != j
        residual -= column[:, None] * (direction.conj() @ residual[projected_rows])
        return (residual * free, free, new if groups is None else new & (groups != groups[j])), j

    start: tuple[Array, ...] = X, jnp.ones(n, bool), jnp.ones(n, bool)
    return loops.scan(step, start, jnp.arange(count))[1]


def longest(residual: Array, outside: Array) -> Array:
    """The score of column-pivoted QR."""
    return energy(residual, 0) + outside


@compiled("count")
def qr_pivots(X: Array, count: int) -> Array:
    """The first pivots of column-pivoted QR."""
    return pivot(X / unit_of(X), count, longest)
