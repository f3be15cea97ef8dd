"""Arithmetic on a list of entries, in memory proportional to its length."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcur.base import loops
from jaxcur.base.noise import random_bits
from jaxcur.linalg.basics import rarely, take

_IN_CACHE, _IN_PARALLEL = 2**14, 2**26  # numbers in one step: on a CPU, and elsewhere
RUN = 1024  # terms in one running sum. 200,000 equal ones would lose four digits of float32.


def padded_length(count: int) -> int:
    """Up to 6% more entries, which split into equal steps. Like lengths then share a program."""
    step = 2 ** max(count.bit_length() - 5, 4)
    return max(-(-count // step), 1) * step


def add_at(shape: tuple[int, ...], indices: tuple[Array, ...], values: Array) -> Array:
    """Zeros, plus the values at their indices. Those in the row past the last are left out."""
    if len(shape) == 2 and (shape[0] + 1) * shape[1] < 2**31:  # one index is quicker than a pair
        return add_at(
            (shape[0] * shape[1],), (indices[0] * shape[1] + indices[1],), values
        ).reshape(shape)
    at = jnp.zeros(shape, values.dtype).at[indices]
    return at.add(values, mode="drop", wrap_negative_indices=False)


class Lines(NamedTuple):
    """The running sum that each entry joins. A long row has spare sums.

    Attributes:
        indices: the row of each entry.
        places: a row, or the number of rows plus a position in `owners`.
        owners: the row of each spare sum.
    """

    indices: Array
    places: Array
    owners: Array

    @classmethod
    def of(cls, rows: Array, height: int, longest: int) -> "Lines":
        """`longest` bounds the entries in a row."""
        if min(longest, len(rows)) <= 2 * RUN:
            return cls(rows, rows, rows[:0])
        spares = add_at((height,), (rows,), jnp.ones_like(rows)) // RUN
        ends = jnp.cumsum(spares)
        luck = (random_bits(None, 13, rows.shape) >> 1).astype(jnp.int32)
        turn = lax.rem(luck, take(spares, rows) + 1)
        places = jnp.where(turn == 0, rows, height + take(ends, rows) - turn)
        return cls(rows, places, jnp.searchsorted(ends, jnp.arange(len(rows) // RUN), "right"))

    def joined(self, sums: Array) -> Array:
        """One sum for each row."""
        height = len(sums) - len(self.owners)
        return sums[:height].at[self.owners].add(sums[height:], mode="drop")

    def totals(self, values: Array, height: int) -> Array:
        """The sum of each row's values."""
        return self.joined(add_at((height + len(self.owners),), (self.places,), values))


class Compressed(NamedTuple):
    """A constant matrix in CSR form, which a CPU multiplies three times as quickly as a list.

    If its rows are long, they are cut into runs, and `owners` has the row of each.
    """

    data: Array
    indices: Array
    indptr: Array
    owners: Array | None


def triplet_product(
    data: Array, rows: Lines, cols: Array, height: int, X: Array, same: Compressed | None
) -> Array:
    """A @ X, for the A of this height that has `data` at `rows` and `cols`, padded."""
    if same is not None:
        return _compressed_product(height, same, (data, rows, cols), X)

    def in_steps(numbers: int, data: Array, X: Array) -> Array:
        length = math.gcd(len(data), 2 ** (numbers // X.shape[1]).bit_length())

        @jax.checkpoint  # or a gradient would store a row of X for each entry
        def terms(data: Array, cols: Array) -> Array:
            return data[:, None] * take(X, cols)

        def add(total: Array, part: list[Array]) -> tuple[Array, None]:
            data, rows, cols = part
            at = total.at[rows]
            return at.add(
                terms(data, cols), mode="promise_in_bounds", wrap_negative_indices=False
            ), None

        start = jnp.zeros((height + len(rows.owners), X.shape[1]), X.dtype)
        parts = [x.reshape(-1, length) for x in (data, rows.places, cols)]
        return rows.joined(loops.scan(add, start, parts)[0])

    by_platform = {"cpu": _IN_CACHE, "default": _IN_PARALLEL}
    return lax.platform_dependent(
        data, X, **{name: functools.partial(in_steps, size) for name, size in by_platform.items()}
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _compressed_product(
    height: int, A: Compressed, listed: tuple[Array, Lines, Array], X: Array
) -> Array:
    from jax.experimental.sparse import BCSR

    def by_runs() -> Array:
        sums = BCSR(A[:3], shape=(len(A.indptr) - 1, len(X))) @ X
        return sums if A.owners is None else jax.ops.segment_sum(sums, A.owners, height)

    return lax.platform_dependent(
        cpu=by_runs, default=lambda: triplet_product(*listed, height, X, None)
    )


@_compressed_product.defjvp
def _compressed_product_jvp(height: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    # JAX's own rule would store a row of X for each entry.
    listed: tuple[Array, Lines, Array] = primals[1]
    return _compressed_product(height, *primals), triplet_product(
        *listed, height, tangents[2], None
    )


def merge_repeats(data: Array, rows: Array, cols: Array, height: int) -> Array:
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
    in_order = (rising(rows, cols) | (rows[1:] >= height)).all()
    in_order &= ((rows[:-1] < height) | (rows[1:] >= height)).all()
    return add_at(data.shape, (rarely(~in_order, by_sorting, places),), data)
