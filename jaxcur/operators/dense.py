"""A matrix held as one array, on one device or sharded over several."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcur.base.numerics import full_precision, working_dtype
from jaxcur.base.pytree import pytree, static
from jaxcur.linalg.basics import energy, even_blocks, squared, take, transposed, unit_of
from jaxcur.operators.operator import Energies, Operator, SparseRows


@pytree
class Dense(Operator):
    """Reads `array` in place: it is never scaled, transposed or gathered from its shards."""

    array: Array
    measured: Energies
    flipped: bool = static(default=False)

    @classmethod
    def of(cls, array: Array) -> Dense:
        """Wrap an array. Under jit, norms that go unused are never computed."""
        array = array.astype(working_dtype(array.dtype))
        return cls(array, _measure(array))

    @property
    def shape(self) -> tuple[int, int]:
        m, n = self.array.shape
        return (n, m) if self.flipped else (m, n)

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    @property
    def T(self) -> Dense:
        return dataclasses.replace(self, flipped=not self.flipped)

    @property
    def energies(self) -> Energies:
        unit, rows, columns = self.measured
        return Energies(unit, columns, rows) if self.flipped else self.measured

    def rows(self, indices: Array) -> Array:
        if self.flipped:
            return transposed(take(self.array, indices, 1))
        return take(self.array, indices)

    def premultiply(self, X: Array) -> Array:
        X = X.astype(self.dtype)
        if self.flipped:
            return transposed(self.array @ transposed(X))
        # Under vmap, an X shared by the batch would make XLA copy A. So let X depend on A.
        return jnp.where(jnp.isnan(self.array[:1, :1]), 0, X) @ self.array

    def premultiply_sparse(self, S: SparseRows, then: Array | None = None) -> Array:
        def by_product() -> Array:
            return Operator.premultiply_sparse(self, S, then)

        def by_gathering() -> Array:
            SA = _sum_rows(self.array, S)
            return SA if then is None else then.astype(self.dtype) @ SA

        # Gathering rows would move a sharded array between devices, and a tracer need not reveal
        # its sharding. Both routes apply the same matrix, so the choice affects only speed.
        if self.flipped or jax.device_count() > 1:
            return by_product()
        return lax.platform_dependent(cpu=by_gathering, default=by_product)

    def distance_to(self, left: Array, right: Array) -> Array:
        """||A / unit - left @ right||_F^2, from the residual itself."""
        left, right = (right.T, left.T) if self.flipped else (left, right)
        return _distance(self.array, 1 / lax.stop_gradient(self.measured.unit), left, right)


def _residual_energy(A: Array, scale: Array, left: Array, right: Array) -> Array:
    return energy(A * scale - left @ right)


@jax.custom_jvp
def _distance(A: Array, scale: Array, left: Array, right: Array) -> Array:
    """By blocks of columns, which keeps the temporary thin and shards of rows where they are."""
    n = A.shape[1]
    blocks, width = even_blocks(n, max(len(right), 2**20 // len(A), 16))

    def block(start: Array) -> Array:
        # The last block slides back to fit, so it skips the columns that were already counted.
        first = jnp.minimum(start, n - width)
        part, weights = (lax.dynamic_slice_in_dim(X, first, width, 1) for X in (A, right))
        return energy(part * scale - left @ weights, 0) @ (first + jnp.arange(width) >= start)

    return lax.map(block, jnp.arange(blocks) * width).sum()


@_distance.defjvp
@full_precision()
def _distance_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    return jax.jvp(_residual_energy, primals, tangents)


@jax.custom_jvp
def _sum_rows(A: Array, S: SparseRows) -> Array:
    """S @ A near the speed of memory: each step fuses a few gathers into one addition."""
    terms, size = S.sources.shape
    steps, at_once = even_blocks(terms, 8)
    padding = ((0, steps * at_once - terms), (0, 0))
    grouped = [jnp.pad(part, padding).reshape(steps, at_once, size) for part in S]

    def add(total: Array, group: list[Array]) -> tuple[Array, None]:
        for sources, weights in zip(*group, strict=True):
            total += weights[:, None] * take(A, sources)
        return total, None

    return lax.scan(add, jnp.zeros_like(A, shape=(size, A.shape[1])), grouped)[0]


@_sum_rows.defjvp
@full_precision()
def _sum_rows_jvp(
    primals: tuple[Array, SparseRows], tangents: tuple[Array, SparseRows]
) -> tuple[Array, Array]:
    # The loop's own transpose would build an m x n array in every step.
    A, S = primals
    return _sum_rows(A, S), S.to_dense(len(A)).astype(A.dtype) @ tangents[0]


def _energy_in_place(X: Array, axis: int) -> Array:
    """The sum of |X|^2 along an axis, without an array of the squares."""
    # A plain sum makes jax 0.7 store its operand. A joint reduction, though half is unused, does not.
    squares = squared(X)
    zero = np.zeros((), squares.dtype)
    return lax.reduce(
        (squares,) * 2, (zero,) * 2, lambda a, b: (a[0] + b[0], lax.max(a[1], b[1])), (axis,)
    )[0]


@jax.custom_jvp
def _measure(A: Array) -> Energies:
    """One pass for the rows, and a second only if their squares leave the dtype's safe range."""
    limit = 2.0 ** (2 * jnp.finfo(A.dtype).maxexp // 3)
    rows = _energy_in_place(A, 1)
    scale = jnp.where(rows.max() > limit, 1 / limit, jnp.where(rows.max() < 1 / limit, limit, 1))
    scale = scale.astype(rows.dtype)

    # A loop of at most one turn: under vmap, a `cond` would always take the second pass.
    rows, _ = lax.while_loop(
        lambda state: state[1] != 1,
        lambda state: (_energy_in_place(A * state[1], 1), jnp.ones_like(scale)),
        (rows, scale),
    )
    longest = unit_of(jnp.sqrt(rows.max()))
    return Energies(longest / scale, rows / longest**2, _energy_in_place(A * (scale / longest), 0))


@_measure.defjvp
@full_precision()
def _measure_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Energies, Energies]:
    energies = _measure(*primals)
    unit = lax.stop_gradient(energies.unit)
    change = 2 * (primals[0].conj() / unit * (tangents[0] / unit)).real
    return energies, Energies(jnp.zeros_like(unit), change.sum(1), change.sum(0))
