"""The CUR of least rank that meets a tolerance.

A run at some capacity orders its indices so that every prefix is a good choice. Its core then holds
the error of each prefix, and the shortest that meets the tolerance is kept.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcur.base.checks import as_count, check_non_negative
from jaxcur.base.numerics import epsilon
from jaxcur.base.status import ErrorKind, Status, raise_on_failure, settings_status, status_unless
from jaxcur.cores.core import Cross, Fit
from jaxcur.cores.error import misfit, reported_error
from jaxcur.cores.factors import Factors
from jaxcur.cores.optimal import TwoSidedFit, fit_both
from jaxcur.decompose.as_given import as_given, as_nse
from jaxcur.decompose.cur import assemble
from jaxcur.decompose.result import CUR
from jaxcur.linalg.basics import adjoint, divide, energy, squared, take
from jaxcur.linalg.orthonormal import orthonormalize
from jaxcur.linalg.regression import removal_order
from jaxcur.operators.blocks import Blocks
from jaxcur.operators.entry import Matrix, as_input, is_traced, on_inputs
from jaxcur.operators.operator import Access, Operator, Source
from jaxcur.operators.probes import Misfit
from jaxcur.select import LU, Selector, as_selector
from jaxcur.select.selector import Choice
from jaxcur.sketch.mixing import shortened

_CANCELS = 3e4  # epsilons of A's energy, below which Pythagoras is off by a percent


def cur_to_tolerance(
    A: Matrix,
    rtol: ArrayLike,
    key: Array | None = None,
    *,
    max_rank: int | None = None,
    method: str | Selector = "auto",
    nse: int | None = None,
) -> CUR:
    """A CUR, of a rank that it finds, with ||A - C U R||_F <= rtol ||A||_F. That error is measured.

    On concrete input the capacity grows as needed, so the cost follows the rank found. Under
    a trace there is one run at `max_rank`, and the result is padded: `d.trim()` cuts it down.
    `d.info.errors[k]` is the error with the first k rows and columns.

    Args:
        A: a matrix of shape (..., m, n). A batch is padded to its largest rank.
        rtol: the tolerance. It may be traced.
        key, method, nse: as in `cur`.
        max_rank: the most rows and columns. Static, and required under a trace.

    Raises:
        ValueError: if `max_rank` or the dtype's precision rules the tolerance out. Under a trace
            the status is `UNREACHED` instead, and the result is the best that was found.

    >>> d = cur_to_tolerance(jnp.diag(0.5 ** jnp.arange(8.0)), 0.1)
    >>> d.C.shape, bool(d.info.rel_error <= 0.1)
    ((8, 4), True)
    """
    given, A, nse = A, as_input(A), as_nse(nse)
    if rtol is None:
        raise TypeError("rtol must be a finite real scalar of at least 0, got None.")
    check_non_negative(rtol, "rtol")
    selector, key = as_selector(method, key)
    limit = min(*A.shape[-2:], A.shape[-1] if max_rank is None else as_count(max_rank, "max_rank"))

    if is_traced(A, rtol, key):
        if max_rank is None:
            raise TypeError("max_rank is required under jit, vmap or grad, since it sets shapes.")
        d = _at_capacity(A, key=key, rtol=rtol, selector=selector, capacity=limit, reorder=True)
        return as_given(d, given, nse, distinct=False)
    d = _grow(A, float(rtol), selector, key, limit)  # type: ignore[arg-type]
    return as_given(d, given, nse, distinct=False).check()


def _grow(A: Array | Source, rtol: float, selector: Selector, key: Array | None, limit: int) -> CUR:
    """Quick runs scout ahead until the rank is in sight. Then the chosen method runs."""
    capacity = min(16 if math.prod(A.shape) < 2**21 else 32, limit)  # about what it costs to read A
    scouted = A
    if isinstance(A, Blocks):
        A = A.kept_open()
        scouted = _sketch_to_scout(A, key=key, selector=selector)
    while capacity < min(limit, scouted.shape[-2]):
        errors, status = jax.device_get(_scout(scouted, key=key, capacity=capacity))
        raise_on_failure(status)
        seen, capacity = capacity, _next_capacity(errors, rtol, limit)
        if capacity <= 3 * seen or _is_hopeless(errors, rtol):
            break
    if isinstance(A, Blocks):  # a second try would cost two passes
        capacity = _rounded(1.5 * capacity + 8, limit)

    while True:
        # A large capacity is close to the rank, so reordering it would cost much and gain little.
        options = {"capacity": capacity, "reorder": capacity <= 256}
        d = _at_capacity(A, key=key, rtol=rtol, selector=selector, **options)
        errors, status = jax.device_get((d.info.errors, d.info.status))
        raise_on_failure(np.where(status == Status.UNREACHED, Status.OK, status))
        if not status.any():
            return d.trim()
        if (hopeless := _is_hopeless(errors, rtol)) or capacity == limit:
            least = errors[..., -1].max()
            cause = (
                f"max_rank={limit}"
                if limit < min(A.shape[-2:])
                else "method, which misses some of A"
            )
            if hopeless or least < 100 * np.finfo(errors.dtype).eps:
                cause = f"{errors.dtype} rounding"
            raise ValueError(
                f"rtol={rtol:g} cannot be met, because of {cause}. At rank {capacity} the error "
                f"is {least:.3g}."
            )
        capacity = max(_next_capacity(errors, rtol, limit), _rounded(1.2 * capacity, limit))


def _is_hopeless(errors: np.ndarray, rtol: float) -> bool:
    """Whether the tolerance is below rounding level, or the errors have stalled near that."""
    eps, curve = np.finfo(errors.dtype).eps, errors.reshape(-1, errors.shape[-1]).max(0)
    return bool(rtol < 2 * eps or 0.7 * curve[len(curve) // 2] < curve[-1] < 32 * eps)


def _rounded(rank: float, limit: int) -> int:
    """Up to 8, 12, ..., 32, 40, ..., 64, 80 and so on, so that few programs are ever compiled."""
    step = 2 ** max(int(math.log2(max(rank, 8))) - 2, 2)
    return min(max(math.ceil(rank / step) * step, 8), limit)


def _next_capacity(errors: np.ndarray, rtol: float, limit: int) -> int:
    """Where the curve meets the tolerance, or would if it kept falling as in its second half."""
    curve = errors.reshape(-1, errors.shape[-1]).max(0).astype(float)
    rtol, seen = max(rtol, 4 * float(np.finfo(errors.dtype).eps)), len(curve) - 1
    if curve[-1] <= rtol:
        return _rounded(float(np.argmax(curve <= rtol)), limit)
    fall = max(math.log(curve[seen // 2] / curve[-1]), 1e-9)
    halves = min(math.log(curve[-1] / rtol) / fall, 6)
    # Midway between a geometric decay and a power law, and no more than two doublings.
    return _rounded(seen * min(math.sqrt((1 + halves / 2) * 2**halves), 4), limit)


@on_inputs()
def _sketch_to_scout(A: Operator, key: Array | None, selector: Selector) -> Array:
    """One pass, which gives a sketch tall enough to show the rank and to choose the columns."""
    height = max(min(2**25 // A.shape[1], 2048), 256)
    return shortened(selector.prepared(A, height, key), height, key).to_dense()


@on_inputs("capacity")
def _scout(A: Operator, key: Array | None, capacity: int) -> tuple[Array, Array]:
    A = A.with_products(capacity, key)
    choice = LU().choose_both(A, capacity, capacity, capacity, key)
    both = fit_both(A, Cross.of(A, choice.rows, choice.cols, None))
    return _prefix_errors(A, both.core, *_missed(A, both, thorough=False)[:2]), A.status()


@on_inputs("capacity", "reorder")
def _at_capacity(
    A: Operator,
    key: Array | None,
    rtol: Any,
    selector: Selector,
    capacity: int,
    reorder: bool,
) -> CUR:
    A = selector.prepared(A, capacity, key)
    rank = min(selector.default_rank(capacity), capacity)
    choice = selector.choose_both(A.frozen(), capacity, capacity, rank, key)
    cross = Cross.of(A, choice.rows, choice.cols, choice.column_fit)
    both, unit = fit_both(A, cross), A.energies.unit
    Qc, Qr = both.columns.vectors, both.rows.vectors
    col_order, to_left = _best_first((cross.Ct / unit) @ adjoint(Qc), both.core, reorder)
    row_order, to_right = _best_first((cross.R / unit) @ adjoint(Qr), both.core.T, reorder)
    core = to_left.conj() @ both.core @ adjoint(to_right)

    # A pass over a file is spent on the error only if the tolerance cannot be judged without it.
    bounded = A.access is Access.FEW_PASSES and bool(rtol**2 > _CANCELS * epsilon(core))
    if bounded:
        total = A.energies.rows.sum()
        doubt: Array | float = 0.0
        missed = total * reported_error(A, both.factors, energy(both.core / unit))[0] ** 2
    else:
        missed, total, doubt = _missed(*lax.stop_gradient((A, both)), thorough=True)
    missed += energy(lax.stop_gradient(both.core - to_left.T @ core @ to_right) / unit)
    errors = _prefix_errors(A, lax.stop_gradient(core), missed, total)
    # The margin covers the rounding of the errors, and of the user's own product.
    at_worst = _prefix_errors(A, lax.stop_gradient(core), missed + 4 * doubt, total)
    meets = at_worst * 1.001 + 2 * epsilon(errors) * (errors > 0) <= rtol
    found = jnp.where(meets.any(), jnp.maximum(jnp.argmax(meets), 1), capacity)
    mask = jnp.arange(capacity) < found
    row_order, col_order = (jnp.where(mask, order, order[0]) for order in (row_order, col_order))
    rows, cols = take(choice.rows, row_order), take(choice.cols, col_order)
    cross = Cross(rows, cols, take(cross.R, row_order), take(cross.Ct, col_order))
    unresolved = ErrorKind.UPPER_BOUND * (bounded & (errors[found] ** 2 < _CANCELS * epsilon(core)))
    fit = Fit(
        Factors((to_left @ Qc).T, core * mask * mask[:, None], to_right @ Qr),
        rel_error=errors[found],
        error_kind=jnp.maximum(A.error_kind, jnp.where(doubt > 0, ErrorKind.ESTIMATE, unresolved)),
        rank=jnp.minimum(found, jnp.minimum(both.columns.rank, both.rows.rank)).astype(jnp.int32),
        status=jnp.maximum(A.status(), settings_status((rtol, selector))),
    )
    d = assemble(A, Choice(rows, cols, choice.status, None, mask, mask), cross, fit)
    status = jnp.where(
        d.info.status == Status.OK, status_unless(meets.any(), Status.UNREACHED), d.info.status
    )
    return dataclasses.replace(d, info=dataclasses.replace(d.info, status=status, errors=errors))


def _best_first(chosen: Array, core: Array, reorder: bool) -> tuple[Array, Array]:
    """An order for the chosen vectors, given by their coordinates, and the basis in that order."""
    if not reorder:
        return jnp.arange(len(core)), jnp.eye(len(core), dtype=core.dtype)
    order = removal_order(*lax.stop_gradient((chosen.T, core)))[::-1]
    return order, orthonormalize(take(chosen, order)).vectors


def _missed(A: Operator, both: TwoSidedFit, *, thorough: bool) -> Misfit:
    """By Pythagoras, or if that cancels by reading A once more."""
    if A.error_kind is not ErrorKind.EXACT:
        return misfit(A, both.factors, thorough=thorough)
    total = A.energies.rows.sum()
    missed = total - energy(both.core / A.energies.unit)

    # The core goes through the loop's state, or XLA would hoist the pass out and always run it.
    def measured(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        found = misfit(A, both._replace(core=state[0]).factors, thorough=thorough)
        return state[0], found.missed, found.doubt + state[2]

    cancels = missed < _CANCELS * epsilon(total) * total
    _, missed, doubt = A.repeat(cancels.astype(int), measured, (both.core, missed, 0 * missed))
    return Misfit(missed, total, doubt)


def _prefix_errors(A: Operator, core: Array, missed: Array, total: Array) -> Array:
    """The relative error with the first 0, 1, 2, ... rows and columns."""
    squares = squared(core / A.energies.unit)
    shells = jnp.tril(squares).sum(1) + jnp.triu(squares, 1).sum(0)
    tails = jnp.cumsum(jnp.append(shells, missed)[::-1])[::-1]
    return jnp.sqrt(divide(tails, lax.stop_gradient(total)))
