"""Local search: exchange a chosen column for another while that lowers the error."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcur.base import xla
from jaxcur.base.numerics import abs2, adjoint, epsilon, safe_divide, squared_norm
from jaxcur.base.programs import compiled
from jaxcur.base.xla import argmax, take, top_k
from jaxcur.linalg.orthonormal import orthonormalize

_LEAST_GAIN = 1e-3  # of the squared error per chosen column
_SHORTLIST = 1024  # of many candidates, only the most promising at the start are followed


class _Regression(NamedTuple):
    """Some vectors, as combinations of the chosen columns plus a residual."""

    coefficients: Array
    residual: Array

    def freed(self, direction: Array, shift: Array, i: Array) -> _Regression:
        """Without chosen column i, whose own direction returns to the residual."""
        row = take(self.coefficients, i)
        return _Regression(
            self.coefficients - shift[:, None] * row, self.residual + direction[:, None] * row
        )

    def joined(self, direction: Array, shift: Array) -> _Regression:
        """With a new column, whose residual is `direction`."""
        row = safe_divide(direction.conj(), squared_norm(direction)) @ self.residual
        return _Regression(
            self.coefficients - shift[:, None] * row, self.residual - direction[:, None] * row
        )


class _Search(NamedTuple):
    """The regressions on the chosen columns. That of the identity holds their pseudoinverse."""

    chosen: Array
    candidates: _Regression
    target: _Regression
    identity: _Regression

    def gains(self, floor: Array) -> Array:
        """How much the squared error falls if candidate j replaces chosen column i."""
        normaliser = jnp.sqrt(safe_divide(1, squared_norm(self.identity.coefficients, 1)))[:, None]
        along, lost = (
            self.candidates.coefficients * normaliser,
            self.target.coefficients * normaliser,
        )
        overlap = adjoint(self.target.residual) @ self.candidates.residual
        distance = squared_norm(self.candidates.residual, 0) + floor
        regained = squared_norm(overlap, 0) + 2 * (along.conj() * (lost @ overlap)).real
        return safe_divide(
            regained - squared_norm(lost, 1)[:, None] * distance, distance + abs2(along)
        )

    def swapped(self, i: Array, j: Array, index: Array, distances: Array) -> _Search:
        """With candidate j, which is column `index` of A, in place of chosen column i."""
        dual = take(self.identity.coefficients, i)
        direction = safe_divide(dual.conj(), squared_norm(dual))
        shift = self.identity.coefficients @ direction
        parts = [
            part.freed(direction, shift, i)
            for part in (self.candidates, self.target, self.identity)
        ]

        slot = jnp.arange(len(self.chosen)) == i
        own = jnp.pad(slot * jnp.sqrt(distances), (len(direction) - len(slot), 0))
        direction = take(parts[0].residual, j, 1) + own
        shift = take(parts[0].coefficients, j, 1) - slot
        return _Search(
            jnp.where(slot, index, self.chosen), *(part.joined(direction, shift) for part in parts)
        )


def _start(X: Array, distances: Array, target: Array, chosen: Array) -> _Search:
    # Each chosen column's residual from the subspace gets a coordinate of its own.
    own = jnp.diag(jnp.sqrt(take(distances, chosen)))
    Q, W, _ = orthonormalize(jnp.concatenate([take(X, chosen, 1), own]).T)

    def regress(X: Array) -> _Regression:
        X = jnp.pad(X, ((0, Q.shape[1] - len(X)), (0, 0)))
        coordinates = Q.conj() @ X
        return _Regression(W.T @ coordinates, X - Q.T @ coordinates)

    return _Search(chosen, *map(regress, (X, target, jnp.eye(Q.shape[1], dtype=Q.dtype))))


@compiled("most")
def improve_by_swaps(
    X: Array,
    distances: Array,
    rounding: Array,
    target: Array,
    chosen: Array,
    locked: Array | None = None,
    most: int | None = None,
) -> Array:
    """Make the best single exchange, up to `most` or len(chosen) times, to explain `target`.

    The candidates are the columns of X, with `distances` as in `pivot`. A squared residual below
    `rounding` means nothing. The places in `chosen` that are `locked` never change.
    """
    count, n = len(chosen), len(distances)
    search = _start(X, distances, target, chosen)
    indices, floor = jnp.arange(n, dtype=jnp.int32), distances + rounding
    noise = (4 * epsilon(target)) ** 2 * squared_norm(target)

    def gains_of(search: _Search, floor: Array) -> Array:
        gains = search.gains(floor)
        return gains if locked is None else jnp.where(locked[:, None], -jnp.inf, gains)

    size = max(_SHORTLIST, 4 * count)
    if n > 2 * size:
        _, indices = top_k(gains_of(search, floor).max(0), size)
        candidates = _Regression(*(take(part, indices, 1) for part in search.candidates))
        search = search._replace(candidates=candidates)
        distances, floor = take(distances, indices), take(floor, indices)

    def step(state: tuple[_Search, Array, Array]) -> tuple[_Search, Array, Array]:
        search, _, swaps_left = state
        gains = gains_of(search, floor)
        taken = (indices == search.chosen[:, None]).any(0)
        j = argmax(jnp.where(taken, -jnp.inf, gains.max(0)))
        after = search.swapped(argmax(take(gains, j, 1)), j, take(indices, j), take(distances, j))
        # The residual itself has the last word: near rounding level the predicted gain is noise.
        goal = squared_norm(search.target.residual) * (1 - _LEAST_GAIN / count) - noise
        better = (squared_norm(after.target.residual) < goal) & ~take(taken, j)
        better = better if locked is None else better & ~locked.all()
        return (
            after,
            jnp.where(better, after.chosen, search.chosen),
            jnp.where(better, swaps_left - 1, 0),
        )

    return xla.while_loop(
        lambda state: state[2] > 0, step, (search, chosen, jnp.int32(most or count))
    )[1]
