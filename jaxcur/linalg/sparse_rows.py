"""A sparse matrix that multiplies a dense one by gathering its rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcur.base.numerics import full_precision
from jaxcur.linalg.basics import even_blocks, take


class SparseRows(NamedTuple):
    """S, given as the terms of S @ A = sum(weights[t, :, None] * A[sources[t]] for each t)."""

    sources: Array
    weights: Array

    def to_dense(self, width: int) -> Array:
        size = self.sources.shape[1]
        zeros = jnp.zeros((size, width), self.weights.dtype)
        return zeros.at[jnp.arange(size), self.sources].add(self.weights)


@jax.custom_jvp
def sum_rows(S: SparseRows, A: Array) -> Array:
    """S @ A near the speed of memory: each step fuses a few gathers into one addition."""
    terms, size = S.sources.shape
    steps, at_once = even_blocks(terms, 9)
    padding = ((0, steps * at_once - terms), (0, 0))
    grouped = [jnp.pad(part, padding).reshape(steps, at_once, size) for part in S]

    def add(total: Array, group: list[Array]) -> tuple[Array, None]:
        for sources, weights in zip(*group, strict=True):
            total += weights[:, None] * take(A, sources)
        return total, None

    return lax.scan(add, jnp.zeros_like(A, shape=(size, A.shape[1])), grouped)[0]


@sum_rows.defjvp
@full_precision()
def _sum_rows_jvp(
    primals: tuple[SparseRows, Array], tangents: tuple[SparseRows, Array]
) -> tuple[Array, Array]:
    # S is a constant. The loop's own transpose would build an m x n array in every step.
    S, A = primals
    return sum_rows(S, A), S.to_dense(len(A)) @ tangents[1]
