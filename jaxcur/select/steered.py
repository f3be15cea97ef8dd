"""Rows and columns together, when some must be kept or avoided.

The default rule runs as usual, on the Schur complement of the kept indices. Any other method
chooses each side as `select_columns` would.
"""

import jax.numpy as jnp
from jax import Array

from jaxcur.base.status import first_failure
from jaxcur.base.xla import take
from jaxcur.cores.optimal import ColumnFit
from jaxcur.linalg.greedy import greedy_pivots
from jaxcur.linalg.orthonormal import orthonormalize, rough_basis
from jaxcur.linalg.pivoting import qr_pivots
from jaxcur.linalg.swaps import improve_by_swaps
from jaxcur.operators.operator import Operator
from jaxcur.select.guided import Guidance, choose_guided
from jaxcur.select.limits import Limits, imposed_on_both
from jaxcur.select.projected import project_rows
from jaxcur.select.ridge_greedy import RidgeGreedy, _ridge
from jaxcur.select.selector import Choice, Selection, Selector, subkey
from jaxcur.sketch.mixing import mix_rows


def choose_steered(
    A: Operator,
    selector: Selector,
    of_rows: Limits,
    of_cols: Limits,
    n_rows: int,
    n_cols: int,
    rank: int,
    key: Array | None,
    interpolates: bool,
) -> Choice:
    """`choose_both` within limits, or `choose_cross` for a core that `interpolates`."""
    if interpolates and n_rows < n_cols:
        return choose_steered(A.T, selector, of_cols, of_rows, n_cols, n_rows, rank, key, True).T
    if not isinstance(selector, RidgeGreedy) or selector.exact:
        cols = choose_guided(A, selector, Guidance(of_cols), n_cols, rank, key)
        if interpolates:
            return Choice.of(_pivot_rows(A, cols, of_rows, n_rows, key), cols)
        return Choice.of(
            choose_guided(A.T, selector, Guidance(of_rows), n_rows, rank, subkey(key, 1)), cols
        )

    model, right = selector._model(A, int(selector.width * max(n_rows, n_cols, rank)), key)
    cols = _greedy(*model.ridge_projector(_ridge(model, n_cols)), None, of_cols, n_cols, key)
    if interpolates:
        choice = Choice.of(_pivot_rows(A, cols, of_rows, n_rows, key), cols)
    else:
        fit, ridge = ColumnFit.of(A, A.T.rows(cols.indices)), _ridge(model, n_rows)
        candidates, target = project_rows(A, fit, right[n_cols:])
        target, whitener, _ = rough_basis(target, ridge)
        F, noise = whitener @ candidates.coordinates, candidates.distances / ridge
        choice = Choice.of(_greedy(F, noise, target, of_rows, n_rows, key), cols)
        choice = choice._replace(projections=(fit, None))
        if selector.swap_sweeps:
            choice = _swept(A, choice, right, of_rows, of_cols, selector.swap_sweeps)
    return choice._replace(status=first_failure(choice.status, A.status()))


def _without(kept: Array, *arrays: Array) -> list[Array]:
    """Each array, padded with zeros to the height of `kept`, less its projection onto that."""
    Q = orthonormalize(kept.T).vectors
    padded = (jnp.pad(X, ((0, len(kept) - len(X)), (0, 0))) for X in arrays)
    return [X - Q.T @ (Q.conj() @ X) for X in padded]


def _greedy(
    F: Array, p: Array, target: Array | None, limits: Limits, count: int, key: Array | None
) -> Selection:
    """`greedy_pivots` within limits. The columns that are not free still count as its target."""
    goal = F if target is None else target
    if len(limits.keep):  # each kept column's share of p gets a coordinate of its own
        own = jnp.diag(jnp.sqrt(take(p, limits.keep)) * limits.kept)
        F, goal = _without(jnp.concatenate([limits.kept_columns(F), own]), F, goal)
    picks = limits.keep[:0]
    if more := limits.most_picks(count):
        itself = target is None and not limits.avoids
        picks = greedy_pivots(F * limits.free, p * limits.free, more, None if itself else goal)
    return limits.imposed_on_indices(picks, count, key)


def _pivot_rows(
    A: Operator, cols: Selection, limits: Limits, count: int, key: Array | None
) -> Selection:
    """Rows on which C is well conditioned. Further ones go where C interpolates A worst."""
    Ct = A.T.rows(cols.indices)
    if count > len(Ct):
        Ct = jnp.concatenate([Ct, mix_rows(A.T, count - len(Ct), key)])
    X, picks = orthonormalize(Ct).vectors, limits.keep[:0]
    X *= jnp.where(jnp.arange(len(X)) < len(cols.indices), 1, 0.1)[:, None].astype(X.dtype)
    if len(limits.keep):
        [X] = _without(limits.kept_columns(X), X)
    if more := limits.most_picks(count):
        picks = qr_pivots(X * limits.free, more)
    return limits.imposed_on_indices(picks, count, key)


def _swept(
    A: Operator, choice: Choice, right: Array, of_rows: Limits, of_cols: Limits, sweeps: int
) -> Choice:
    """After swaps on each side in turn, for what the other side explains."""
    left = ColumnFit.of(A.T, right).coordinates

    def improved(A: Operator, rows: Array, cols: Array, leading: Array, limits: Limits) -> Array:
        model, target = project_rows(A, ColumnFit.of(A, A.T.rows(cols)), leading)
        X, distances = model.coordinates * limits.allowed, model.distances * limits.allowed
        return improve_by_swaps(
            X, distances, model.rounding(), target, rows, limits.locked(len(rows))
        )

    def sweep(state: tuple[Array, Array]) -> tuple[Array, Array]:
        rows, cols = state
        cols = improved(A.T, cols, rows, left, of_cols)
        return improved(A, rows, cols, right, of_rows), cols

    rows, cols = A.repeat(sweeps, sweep, (choice.rows, choice.cols))
    return imposed_on_both(Choice(rows, cols, choice.status), of_rows, of_cols, None)
