"""Norms of a large array at any scale, without a temporary of its size."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcur.base import loops
from jaxcur.base.mapping import may_be_sharded
from jaxcur.base.numerics import full_precision
from jaxcur.linalg.basics import WIDE, column_sums, energy, even_blocks, rarely, squared, unit_of

_LARGE, _STRIP = 2**22, 2**17  # numbers: that leave the cache, and that stay well within


class Energies(NamedTuple):
    """Squared norms of the rows and columns of A / unit. The unit is a power of two."""

    unit: Array
    rows: Array
    columns: Array

    @property
    def T(self) -> "Energies":
        return Energies(self.unit, self.columns, self.rows)


def energy_in_place(X: Array, axis: int) -> Array:
    """The sum of |X|^2 along an axis, fused with whatever computes X."""
    if axis == 0 and X.shape[1] > WIDE:
        return energy(X, 0)
    # For a plain sum, jax 0.7 stores the squares. For a joint reduction it does not, and the unused
    # half costs nothing.
    squares = squared(X)
    zero = np.zeros((), squares.dtype)

    def combine(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        return a[0] + b[0], lax.max(a[1], b[1])

    return lax.reduce((squares, squares), (zero, zero), combine, (axis,))[0]


@jax.custom_jvp
def energies(A: Array) -> Energies:
    """One pass for each side, and a third only if the squares leave the dtype's safe range."""
    limit = 2.0 ** (2 * jnp.finfo(A.dtype).maxexp // 3)
    rows = energy_in_place(A, 1)
    scale = jnp.where(rows.max() > limit, 1 / limit, jnp.where(rows.max() < 1 / limit, limit, 1))
    scale = scale.astype(rows.dtype)
    # The scale goes through the loop's state, or XLA would hoist the pass out and always run it.
    rows, _ = rarely(
        scale != 1, lambda old: (energy_in_place(A * old[1], 1), old[1] * 2), (rows, scale)
    )
    unit = jnp.where(rows.max() > 0, unit_of(unit_of(jnp.sqrt(rows.max())) / scale), 1)
    # Without the barrier, a sum of these would read the squares too, so XLA would store them.
    columns = lax.optimization_barrier(_column_energies(A, 1 / unit))
    return Energies(unit, rows / (unit * scale) ** 2, columns)


def _column_energies(A: Array, scale: Array) -> Array:
    def at_once(A: Array) -> Array:
        return energy_in_place(A * scale, 0)

    def in_order(A: Array) -> Array:
        """Each step adds eight strips of rows to one that stays in the cache."""
        steps = max(m // (8 * max(_STRIP // n, 1)), 1)
        height = m // (8 * steps)

        def add(i: Array, total: Array) -> Array:
            for start in ((8 * i + j) * height for j in range(8)):
                strip = lax.dynamic_slice_in_dim(A, start, height, allow_negative_indices=False)
                total += squared(strip * scale)
            return total

        total = loops.fori_loop(steps, add, jnp.zeros((height, n), scale.dtype))
        return column_sums(total) + at_once(A[8 * steps * height :])

    # A CPU would walk down each column of a large A. A loop over rows would gather a sharded one.
    m, n = A.shape
    if (n <= WIDE and A.size <= _LARGE) or m < 16 or may_be_sharded():
        return at_once(A)
    return lax.platform_dependent(A, cpu=in_order, default=at_once)


@energies.defjvp
@full_precision()
def _energies_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Energies, Energies]:
    value = energies(*primals)
    unit = lax.stop_gradient(value.unit)
    change = 2 * (primals[0].conj() / unit * (tangents[0] / unit)).real
    return value, Energies(jnp.zeros_like(unit), change.sum(1), change.sum(0))


@jax.custom_jvp
def residual_energy(A: Array, scale: Array, left: Array, right: Array) -> Array:
    """||scale A - left @ right||_F^2, a part of A at a time."""
    if not may_be_sharded():
        return _by_blocks(A, scale, left, right)

    # Every eighth row leaves each shard where it is.
    def strided(first: int) -> Array:
        part, weights = (lax.slice_in_dim(X, first, None, 8) for X in (A, left))
        return energy_in_place(part * scale - weights @ right, 1).sum()

    parts = [functools.partial(strided, first) for first in range(min(8, len(A)))]
    return lax.map(lambda first: lax.switch(first, parts), jnp.arange(len(parts))).sum()


def _by_blocks(A: Array, scale: Array, left: Array, right: Array) -> Array:
    m, n = A.shape
    blocks, width = even_blocks(n, max(len(right), 2**20 // m, 16))

    def block(start: Array) -> Array:
        # The last block slides back to fit, so it skips the columns that were already counted.
        first = jnp.minimum(start, n - width)
        part, weights = (
            lax.dynamic_slice_in_dim(X, first, width, 1, allow_negative_indices=False)
            for X in (A, right)
        )
        by_column = energy_in_place(part * scale - left @ weights, 0)
        return jnp.where(first + jnp.arange(width) >= start, by_column, 0).sum()

    return lax.map(block, jnp.arange(blocks) * width).sum()


@residual_energy.defjvp
@full_precision()
def _residual_energy_jvp(
    primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    def at_once(A: Array, scale: Array, left: Array, right: Array) -> Array:
        return energy(A * scale - left @ right)

    return jax.jvp(at_once, primals, tangents)
