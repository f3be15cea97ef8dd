"""From an old choice toward a better one, by as few exchanges as will do.

Both choices span a subspace of twice their size on each side. A's coordinates there give the exact
error of any mixture of the two, so one product with A serves the whole search.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxcur.base import xla
from jaxcur.base.numerics import epsilon, squared_norm
from jaxcur.base.xla import row_products, take
from jaxcur.cores.optimal import TwoSidedFit
from jaxcur.linalg.orthonormal import orthonormalize
from jaxcur.linalg.swaps import improve_by_swaps
from jaxcur.operators.operator import Operator
from jaxcur.select.limits import Limits
from jaxcur.select.selector import Choice

_ROUNDS = 4  # each exchanges up to a sixteenth of the indices on each side


def exchanged(
    A: Operator, old: Choice, new: Choice, of_rows: Limits, of_cols: Limits, margin: Array
) -> Choice:
    """`old`, with indices from `new` in place of its worst, until it has less error than `new`.

    Args:
        margin: by how much, in the squared relative error.
    """
    rows, cols = jnp.append(old.rows, new.rows), jnp.append(old.cols, new.cols)
    pool = Choice(rows, cols, new.status).cross(A)
    both = TwoSidedFit.of(A, pool)
    M = both.core
    R, C = row_products(pool.R, both.rows.vectors), row_products(pool.Ct, both.columns.vectors)

    def basis(X: Array, chosen: Array) -> Array:
        return orthonormalize(take(X, chosen)).vectors

    def loss(rows: Array, cols: Array) -> Array:
        Qc, Qr = basis(C, cols), basis(R, rows)
        return squared_norm(M - Qc.T @ row_products(Qc.conj() @ M, Qr) @ Qr)

    def improved(X: Array, chosen: Array, target: Array, limits: Limits) -> Array:
        lengths, count = squared_norm(X, 1), len(chosen)
        rounding = (4 * epsilon(X)) ** 2 * (lengths + lengths.mean())
        most, locked = -(-count // 16), limits.locked(count)
        return improve_by_swaps(X.T, 0 * lengths, rounding, target, chosen, locked, most)

    def another_round(state: tuple[Array, ...]) -> tuple[Array, ...]:
        rows, cols, rounds_left = state
        more_cols = improved(C, cols, row_products(M, basis(R, rows)), of_cols)
        more_rows = improved(R, rows, row_products(M.T, basis(C, more_cols)), of_rows)
        # Often one side alone is enough.
        trials = jnp.stack([rows, more_rows, more_rows]), jnp.stack([more_cols, cols, more_cols])
        enough = jax.vmap(loss)(*trials) <= goal
        rows, cols = (take(x, jnp.argmax(enough.at[-1].set(True))) for x in trials)
        return rows, cols, jnp.where(enough.any(), 0, rounds_left - 1)

    rows, cols = (jnp.arange(len(indices), dtype=jnp.int32) for indices in old[:2])
    goal = loss(rows + len(rows), cols + len(cols)) - margin * squared_norm(M)
    start: tuple[Array, ...] = rows, cols, jnp.int32(_ROUNDS)
    rows, cols, _ = xla.while_loop(lambda state: state[2] > 0, another_round, start)
    return Choice(take(pool.rows, rows), take(pool.cols, cols), new.status)
