"""A sparse matrix that multiplies a dense one by gathering its rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcur.base import loops
from jaxcur.base.numerics import full_precision
from jaxcur.linalg.basics import even_blocks, take

_IN_CACHE = 2**18  # numbers in one dense part of S


class SparseRows(NamedTuple):
    """S, given as the terms of S @ A = sum(weights[b, t, :, None] * A[sources[b, t]]).

    Each `sources[b, t]` is an ordering of A's b-th block of `size` rows.
    """

    sources: Array
    weights: Array

    @property
    def size(self) -> int:
        """How many rows S has."""
        return self.sources.shape[-1]

    def to_dense(self, width: int) -> Array:
        zeros = jnp.zeros((self.size, width), self.weights.dtype)
        return zeros.at[jnp.arange(self.size), self.sources].add(self.weights)

    def by_column(self, width: int) -> tuple[Array, Array]:
        """The rows and the weights of the nonzeros, each of shape (nonzeros, width)."""
        terms = jnp.arange(self.sources.shape[1])[:, None]
        sources = jnp.where(self.weights == 0, width, self.sources)

        def inverted(values: Array) -> Array:
            zeros = jnp.zeros((len(terms), width), values.dtype)
            return zeros.at[terms, sources].set(values, mode="drop")

        return inverted(jnp.arange(self.size, dtype=jnp.int32)), inverted(self.weights)

    def for_rows(self, start: Array | int, count: int) -> "SparseRows":
        """The part of S that multiplies A[start : start + count]."""
        blocks = min(-(-count // self.size) + 1, len(self.sources))
        sources, weights = (lax.dynamic_slice_in_dim(x, start // self.size, blocks) for x in self)
        within = jnp.clip(sources - start, 0, count - 1)
        return SparseRows(within, weights * (within == sources - start))


def sum_columns(S: SparseRows, A: Array) -> Array:
    """A @ S.T. Gathering columns is slow, so S is made dense, a part at a time if A is short."""

    def product(S: SparseRows, A: Array) -> Array:
        tall = jnp.zeros((A.shape[1], S.size), S.weights.dtype)
        return A @ tall.at[S.sources, jnp.arange(S.size)].add(S.weights).astype(A.dtype)

    m, n = A.shape
    width = max(_IN_CACHE // S.size, S.size)
    if n <= 2 * width or m > 2 * S.size:
        return product(S, A)

    def add(i: Array, total: Array) -> Array:
        part = lax.dynamic_slice_in_dim(A, i * width, width, 1, allow_negative_indices=False)
        return total + product(S.for_rows(i * width, width), part)

    last = (n - 1) // width
    rest = product(S.for_rows(last * width, n - last * width), A[:, last * width :])
    return loops.fori_loop(last, add, rest)


@jax.custom_jvp
def sum_rows(S: SparseRows, A: Array) -> Array:
    """S @ A near the speed of memory: each step fuses a few gathers into one addition."""
    terms, size = S.sources.size // S.size, S.size
    steps, at_once = even_blocks(terms, 9)
    padding = ((0, steps * at_once - terms), (0, 0))
    grouped = [
        jnp.pad(part.reshape(terms, size), padding).reshape(steps, at_once, size) for part in S
    ]

    def add(total: Array, group: list[Array]) -> tuple[Array, None]:
        for sources, weights in zip(*group, strict=True):
            total += weights[:, None] * take(A, sources)
        return total, None

    return loops.scan(add, jnp.zeros_like(A, shape=(size, A.shape[1])), grouped)[0]


@sum_rows.defjvp
@full_precision()
def _sum_rows_jvp(
    primals: tuple[SparseRows, Array], tangents: tuple[SparseRows, Array]
) -> tuple[Array, Array]:
    # S is a constant. The loop's own transpose would build an m x n array in every step.
    S, A = primals
    return sum_rows(S, A), S.to_dense(len(A)) @ tangents[1]
