"""One run of `cur_to_tolerance`, at a fixed capacity.

It orders its indices so that every prefix is a good choice. Its core then holds the error of each
prefix, and the shortest that meets the tolerance is kept.
"""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxcur.base.checks import as_setting
from jaxcur.base.numerics import adjoint, epsilon, safe_divide, squared_norm
from jaxcur.base.status import Status, status_unless
from jaxcur.base.xla import row_products, take
from jaxcur.cores.core import Cross, Fit
from jaxcur.cores.optimal import ColumnFit, TwoSidedFit
from jaxcur.decompose.curves import prefix_errors
from jaxcur.decompose.result import CUR
from jaxcur.decompose.steps import as_selector, assemble
from jaxcur.linalg.factors import Factors
from jaxcur.linalg.orthonormal import orthonormalize
from jaxcur.linalg.regression import removal_order
from jaxcur.operators.entry import Matrix, entry, with_status
from jaxcur.operators.operator import Operator, with_products
from jaxcur.operators.residual import measure_residual
from jaxcur.select.lu import LU
from jaxcur.select.selector import Choice


@entry(rtol=as_setting)
def pilot_run(A: Matrix, key: Array | None, rtol: float, capacity: int) -> tuple[Array, Array]:
    """The errors of a quick choice, and an optimistic estimate of the rank that is needed.

    A CUR has at least the error of its columns alone, and later columns explain no more than
    earlier ones. So the estimate lets each further column explain as much as the last half did.
    """
    A = with_products(A, capacity, key)
    cross = LU().choose_both(A, capacity, capacity, capacity, key).cross(A)
    columns = ColumnFit.of(A, cross.Ct)
    both = TwoSidedFit.of(A, cross._replace(projections=(columns, None)))
    loss, total, *_ = measure_residual(A, both.factors, squared_norm(both.core))
    gains = safe_divide(squared_norm(columns.coordinates, 1), total)
    column_loss = loss + safe_divide(squared_norm(both.core), total) - gains.sum()
    excess = column_loss - rtol**2 - 3e4 * epsilon(total)
    least_rank = capacity * (excess > 0) + safe_divide(excess, gains[capacity // 2 :].mean())
    return with_status((prefix_errors(both.core, loss, total), least_rank), A.status())


@entry(raises=False, rtol=as_setting, atol=as_setting)
def at_capacity(
    A: Matrix,
    key: Array | None,
    rtol: Any,
    method: Any,
    capacity: int,
    reorder: bool,
    atol: Any = None,
) -> CUR:
    """The shortest prefix that meets the tolerance, padded to the capacity."""
    selector = as_selector(method, key)
    A, rank = selector.prepared(A, capacity, key), min(selector.default_rank(capacity), capacity)
    choice = selector.choose_both(lax.stop_gradient(A), capacity, capacity, rank, key)
    R, Ct, _ = A.reader.cross(choice.rows, choice.cols)
    cross = Cross(choice.rows, choice.cols, R / A.scale, Ct / A.scale, choice.projections)
    both = TwoSidedFit.of(A, cross)
    Qc, Qr = both.columns.vectors, both.rows.vectors
    col_order, to_left = _best_first(row_products(cross.Ct, Qc), both.core, reorder)
    row_order, to_right = _best_first(row_products(cross.R, Qr), both.core.T, reorder)
    core = to_left.conj() @ both.core @ adjoint(to_right)

    fixed, whole, M, lost = lax.stop_gradient(
        (A, both, core, both.core - to_left.T @ core @ to_right)
    )
    explained, rounding = squared_norm(whole.core), 0.0
    if A.max_passes < 4:  # a pass over a file is made only if the error found cancels
        total = A.energies.total
        rough = prefix_errors(M, jnp.maximum(1 - safe_divide(explained, total), 0), total)
        met = rough <= _relative(A, total, rtol, atol)
        rounding = -math.inf if (rough * met).max() ** 2 > 3e4 * epsilon(M) else 0
    residual = measure_residual(fixed, whole.factors, explained, rounding=rounding, precise=True)
    loss = jnp.maximum(residual.loss, 0) + safe_divide(squared_norm(lost), residual.total)
    errors = prefix_errors(M, loss, residual.total)
    # The margin covers the rounding of the errors, and of the user's own product.
    at_worst = prefix_errors(M, loss + 4 * residual.deviation, residual.total)
    meets = at_worst * 1.001 + 2 * epsilon(errors) * (errors > 0) <= _relative(
        A, residual.total, rtol, atol
    )
    found = jnp.where(meets.any(), jnp.maximum(jnp.argmax(meets), 1), capacity)
    mask = jnp.arange(capacity) < found
    row_order, col_order = (jnp.where(mask, order, order[0]) for order in (row_order, col_order))
    rows, cols = take(choice.rows, row_order), take(choice.cols, col_order)

    factors = Factors((to_left @ Qc).T, core * mask * mask[:, None], to_right @ Qr)
    held = jnp.minimum(found, jnp.minimum(both.columns.rank, both.rows.rank)).astype(jnp.int32)
    fit = Fit(factors, errors[found], residual.kind, held, A.status())
    kept = Choice(rows, cols, choice.status, mask, mask)
    d = assemble(A, kept, take(Ct, col_order).T, take(R, row_order), fit)
    d = dataclasses.replace(d, info=dataclasses.replace(d.info, errors=errors))
    return with_status(d, choice.status, fit.status, status_unless(meets.any(), Status.UNREACHED))


@entry(rtol=as_setting, atol=as_setting)
def relative_tolerance(A: Matrix, rtol: float, atol: float) -> Array:
    """The looser of the two tolerances, as a share of A's norm."""
    return with_status(_relative(A, A.energies.total, rtol, atol), A.status())


def _relative(A: Operator, total: Array, rtol: Any, atol: Any) -> Array:
    return rtol if atol is None else jnp.maximum(rtol, safe_divide(atol / A.scale, jnp.sqrt(total)))


def _best_first(chosen: Array, core: Array, reorder: bool) -> tuple[Array, Array]:
    """An order for the chosen vectors, given by their coordinates, and the basis in that order."""
    if not reorder:
        return jnp.arange(len(core)), jnp.eye(len(core), dtype=core.dtype)
    order = removal_order(*lax.stop_gradient((chosen.T, core)))[::-1]
    return order, orthonormalize(take(chosen, order)).vectors
