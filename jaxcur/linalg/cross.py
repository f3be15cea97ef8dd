"""Adaptive cross approximation (Bebendorf, 2000), in blocks whose pivots have maximal volume."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcur.base import loops
from jaxcur.base.noise import random_bits
from jaxcur.linalg.basics import even_blocks, take, unit_of
from jaxcur.linalg.lu import pivot_panel
from jaxcur.linalg.volume import improve_volume

_BLOCK = 8
_BOUND = 1.5  # on the interpolation coefficients within a block

Reader = Callable[[Array], Array]


def adaptive_cross(
    rows_of: Reader,
    columns_of: Reader,
    shape: tuple[int, int],
    dtype: np.dtype,
    count: int,
    key: Array | None,
) -> tuple[Array, Array]:
    """`count` distinct rows and columns, for which it reads that many columns and twice the rows.

    The residual of some random rows points to the next columns, and theirs to the next rows.
    """
    (m, n), (blocks, size) = shape, even_blocks(count, _BLOCK)

    def pivots(residual: Array, free: Array) -> tuple[Array, Array]:
        """The pivots, and each column in terms of them."""
        coefficients, _, found = pivot_panel(residual * free / unit_of(residual), free)
        return improve_volume(coefficients, found, _BOUND)

    # A block joins the factors at the start of the next step. XLA can then write it in place.
    def add_block(state: tuple[Array, ...], t: Array) -> tuple[tuple[Array, ...], list[Array]]:
        left, right, new_left, new_right, free_rows, free_cols = state
        left = lax.dynamic_update_slice_in_dim(left, new_left, t * size, 0)
        right = lax.dynamic_update_slice_in_dim(right, new_right, t * size, 0)

        def residual_rows(rows: Array) -> Array:
            return rows_of(rows) - take(left, rows, 1).T @ right

        scouts = (random_bits(key, 8 + 64 * t, (size,)) % np.uint32(m)).astype(jnp.int32)
        cols, _ = pivots(residual_rows(scouts), free_cols)
        rows, weights = pivots(columns_of(cols) - take(right, cols, 1).T @ left, free_rows)
        free = free_rows.at[rows].set(False), free_cols.at[cols].set(False)
        return (left, right, weights, residual_rows(rows), *free), [rows, cols]

    empty = [jnp.zeros((height, side), dtype) for height in (blocks * size, size) for side in shape]
    start = (*empty, jnp.ones(m, bool), jnp.ones(n, bool))
    rows, cols = loops.scan(add_block, start, jnp.arange(blocks, dtype=jnp.int32))[1]
    return rows.ravel()[:count], cols.ravel()[:count]
