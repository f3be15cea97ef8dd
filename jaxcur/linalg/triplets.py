"""Arithmetic on a list of entries, in memory proportional to its length."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcur.base import loops
from jaxcur.linalg.basics import even_blocks, rarely, take

_IN_CACHE, _IN_PARALLEL = 2**17, 2**26  # numbers in one step: on a CPU, and elsewhere


def add_at(shape: tuple[int, ...], indices: tuple[Array, ...], values: Array) -> Array:
    """Zeros, plus the values at their indices. Those out of range are left out."""
    at = jnp.zeros(shape, values.dtype).at[indices]
    return at.add(values, mode="drop", wrap_negative_indices=False)


def triplet_product(data: Array, rows: Array, cols: Array, height: int, X: Array) -> Array:
    """A @ X, for the A of this height that has `data` at `rows` and `cols`."""

    def in_steps(numbers: int, data: Array, X: Array) -> Array:
        steps, length = even_blocks(len(data), max(numbers // X.shape[1], 1))
        parts = [jnp.pad(x, (0, steps * length - len(x))) for x in (data, rows, cols)]

        @jax.checkpoint  # or a gradient would store a row of X for each entry
        def terms(data: Array, cols: Array) -> Array:
            return data[:, None] * take(X, cols)

        def add(total: Array, part: list[Array]) -> tuple[Array, None]:
            data, rows, cols = part
            at = total.at[rows]
            return at.add(
                terms(data, cols), mode="promise_in_bounds", wrap_negative_indices=False
            ), None

        start = jnp.zeros((height, X.shape[1]), X.dtype)
        return loops.scan(add, start, [x.reshape(steps, length) for x in parts])[0]

    by_platform = {"cpu": _IN_CACHE, "default": _IN_PARALLEL}
    return lax.platform_dependent(
        data, X, **{name: functools.partial(in_steps, size) for name, size in by_platform.items()}
    )


def merge_repeats(data: Array, rows: Array, cols: Array, shape: tuple[int, int]) -> Array:
    """The data, with each entry that is listed several times summed into one of its places."""
    places = jnp.arange(len(data), dtype=jnp.int32)

    def rising(rows: Array, cols: Array) -> Array:
        return (rows[1:] > rows[:-1]) | (rows[1:] == rows[:-1]) & (cols[1:] > cols[:-1])

    def by_sorting(places: Array) -> Array:
        *by_index, order = lax.sort((rows, cols, places), num_keys=2)
        starts = jnp.pad(rising(*by_index), (1, 0), constant_values=True)
        firsts = lax.cummax(jnp.where(starts, places, 0))
        return places.at[order].set(take(order, firsts))

    # A sort takes longer than all the rest of a CUR, and most lists come in order.
    in_order = (rising(rows, cols) | (rows[1:] >= shape[0])).all()
    in_order &= ((rows[:-1] < shape[0]) | (rows[1:] >= shape[0])).all()
    return add_at(data.shape, (rarely(~in_order, by_sorting, places),), data)
