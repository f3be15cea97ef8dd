"""Local search: exchange a chosen column for another while that lowers the error."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxcur.base.numerics import epsilon
from jaxcur.linalg.basics import adjoint, argmax, divide, energy, squared, take
from jaxcur.linalg.orthonormal import orthonormalize
from jaxcur.sketch.projection import Projection

_LEAST_GAIN = 1e-3  # of the squared error per chosen column


class _Search(NamedTuple):
    """The regression of [candidates | target | I] on the chosen columns.

    The identity's coefficients are the pseudoinverse of the chosen columns. `overlap` holds the
    inner products of the target's residual with each candidate's.
    """

    chosen: Array
    coefficients: Array
    residual: Array
    overlap: Array


def improve_by_swaps(columns: Projection, target: Array, chosen: Array) -> Array:
    """Make the best single exchange, up to len(chosen) times, to explain more of `target`."""
    (height, n), count = columns.inside.shape, len(chosen)
    candidates, targets, identity = (
        slice(n),
        slice(n, n + target.shape[1]),
        slice(n + target.shape[1], None),
    )
    blur = columns.outside + columns.rounding()
    noise = (4 * epsilon(target)) ** 2 * energy(target)

    def best_swap(search: _Search) -> tuple[Array, Array, Array]:
        chosen, coefficients, residual, overlap = search
        # Dropping column i returns one direction to the residual, with these components.
        lengths = energy(coefficients[:, identity], 1)
        freed = coefficients * jnp.sqrt(divide(1, lengths))[:, None]
        cost = energy(freed[:, targets], 1)[:, None]
        distance = energy(residual[:, candidates], 0) + blur
        shared = (freed[:, candidates].conj() * (freed[:, targets] @ overlap)).real
        gains = divide(
            energy(overlap, 0) + 2 * shared - cost * distance,
            distance + squared(freed[:, candidates]),
        )
        best = gains.max(0).at[chosen].set(0)
        j = argmax(best)
        least = _LEAST_GAIN * energy(residual[:, targets]) / count + noise
        return argmax(take(gains, j, 1)), j, take(best, j) > least

    def swap(search: _Search, i: Array, j: Array) -> _Search:
        chosen, coefficients, residual, overlap = search
        dropped, slot = take(coefficients, i), jnp.arange(count) == i
        dual = divide(dropped[identity].conj(), energy(dropped[identity]))
        coefficients -= (coefficients[:, identity] @ dual)[:, None] * dropped
        residual += dual[:, None] * dropped
        overlap += energy(dual) * dropped[targets, None].conj() * dropped[candidates]

        added = take(residual, j, 1) + jnp.pad(
            slot * jnp.sqrt(take(columns.outside, j)), (height, 0)
        )
        along = divide(added.conj(), energy(added)) @ residual
        return _Search(
            jnp.where(slot, j, chosen),
            coefficients - (take(coefficients, j, 1) - slot)[:, None] * along,
            residual - added[:, None] * along,
            overlap - energy(added) * along[targets, None].conj() * along[candidates],
        )

    def step(
        state: tuple[_Search, Array, Array, Array, Array],
    ) -> tuple[_Search, Array, Array, Array, Array]:
        search, i, j, _, swaps = state
        search = swap(search, i, j)
        return search, *best_swap(search), swaps + 1

    # Each chosen column's part outside the subspace gets a coordinate of its own.
    own = jnp.diag(jnp.sqrt(take(columns.outside, chosen)))
    Q, W, _ = orthonormalize(jnp.concatenate([take(columns.inside, chosen, 1), own]).T)
    everything = jnp.pad(jnp.concatenate([columns.inside, target], axis=1), ((0, count), (0, 0)))
    everything = jnp.concatenate([everything, jnp.eye(height + count, dtype=Q.dtype)], axis=1)
    coordinates = Q.conj() @ everything
    residual = everything - Q.T @ coordinates
    search = _Search(
        chosen, W.T @ coordinates, residual, adjoint(residual[:, targets]) @ residual[:, candidates]
    )
    start = search, *best_swap(search), jnp.int32(0)
    return lax.while_loop(lambda state: state[3] & (state[4] < count), step, start)[0].chosen
