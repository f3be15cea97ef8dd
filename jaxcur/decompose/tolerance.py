"""The CUR of least rank that meets a tolerance: the search for a capacity that holds it."""

import math
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from tqdm import tqdm

from jaxcur.base.checks import as_count, as_key, check_non_negative, check_nse
from jaxcur.base.status import Status, raise_on_failure
from jaxcur.decompose.formats import in_input_format
from jaxcur.decompose.prefixes import at_capacity, pilot_run, relative_tolerance
from jaxcur.decompose.result import CUR
from jaxcur.decompose.steps import as_selector
from jaxcur.operators.blocks import Blocks
from jaxcur.operators.entry import Matrix, as_input, entry, is_traced, with_status
from jaxcur.operators.operator import Source
from jaxcur.select import Selector
from jaxcur.sketch.mixing import sketch_rows

MOST_NUMBERS = 2**28  # in the dense factors of a sparse, implicit or on-disk A, by default


def cur_to_tolerance(
    A: Matrix,
    rtol: ArrayLike | None = None,
    key: Array | None = None,
    *,
    atol: ArrayLike | None = None,
    max_rank: int | None = None,
    method: str | Selector = "auto",
    nse: int | None = None,
) -> CUR:
    """A CUR, of a rank that it finds, with ||A - C U R||_F <= max(rtol ||A||_F, atol).

    That error is measured. On concrete input the capacity grows as needed, so the cost follows the
    rank found. Under a trace there is one run at `max_rank`, and the result is padded: `d.trim()`
    cuts it down. `d.info.errors[k]` is the relative error with the first k rows and columns.

    Args:
        A: a matrix of shape (..., m, n). A batch is padded to its largest rank.
        rtol: the relative tolerance. It may be traced.
        key: as in `cur`.
        atol: the absolute tolerance, likewise. At least one of the two must be given.
        max_rank: the most rows and columns. Static, and required under a trace. By default an
            array in memory has no limit, and any other matrix has 2^28 / (m + n).
        method: as in `cur`.
        nse: as in `cur`.

    Returns:
        A `CUR`, with A's batch axes.

    Raises:
        ValueError: if `max_rank` or the dtype's precision rules the tolerance out. Under a trace
            the status is `UNREACHED` instead, and the result is the best that was found.

    Examples:
        >>> d = cur_to_tolerance(np.diag(0.5 ** np.arange(8)), 0.1)
        >>> d.C.shape, bool(d.info.rel_error <= 0.1)
        ((8, 4), True)
    """
    given, A = A, as_input(A)
    if rtol is None and atol is None:
        raise TypeError("rtol must be a finite real scalar of at least 0, unless atol is given.")
    rtol = 0.0 if rtol is None else rtol
    check_non_negative(rtol, "rtol")
    check_non_negative(atol, "atol")
    check_nse(nse)
    as_selector(method, as_key(key))
    limit = min(*A.shape[-2:], A.shape[-1] if max_rank is None else as_count(max_rank, "max_rank"))

    if is_traced(A, rtol, atol, key):
        if max_rank is None:
            raise TypeError("max_rank is required under jit, vmap or grad, since it sets shapes.")
        d = at_capacity(
            A, key=key, rtol=rtol, method=method, capacity=limit, reorder=True, atol=atol
        )
        return in_input_format(d, given, nse)
    if max_rank is None and not isinstance(A, Array):
        limit = min(limit, max(MOST_NUMBERS // sum(A.shape[-2:]), 32))
    with tqdm(desc="rank tried", total=limit, delay=3, leave=False, mininterval=0) as bar:
        d = _grow(A, float(rtol), atol, method, key, limit, max_rank is None, bar)  # type: ignore[arg-type]
    return in_input_format(d, given, nse).check()


def _grow(
    A: Array | Source,
    rtol: float,
    atol: Any,
    method: Any,
    key: Array | None,
    limit: int,
    by_default: bool,
    bar: tqdm,
) -> CUR:
    """Quick pilot runs go ahead until the rank is in sight. Then the chosen method runs."""
    limited = by_default and limit < min(A.shape[-2:])
    capacity = min(16 if math.prod(A.shape) < 2**21 else 32, limit)  # about what it costs to read A
    seen = A
    if isinstance(A, Blocks):
        A = A.kept_open()
        seen = _sketch_for_pilots(A, key=key, method=method)
    asked, given_rtol, weights = f"rtol={rtol:g}", rtol, np.ones(1, np.float32)
    if atol is not None:
        # The search aims at the batch's tightest tolerance, and scales the others' errors to that.
        asked = f"atol={atol:g}" + f" or {asked}" * (rtol > 0)
        each = np.asarray(relative_tolerance(A, rtol, atol)).clip(max=1)[..., None]
        rtol = float(each[each > 0].min()) if each.any() else 0.0
        weights = np.divide(rtol, each, out=np.ones_like(each), where=each > 0)
    while capacity < min(limit, seen.shape[-2]):
        bar.update(capacity - bar.n)
        errors, least = jax.device_get(pilot_run(seen, key, rtol, capacity))
        errors = errors * weights
        if limited and least.max() > limit:
            raise _too_large(asked, f"of about {least.max():.0f} or more", limit)
        tried, capacity = capacity, _next_capacity(errors, rtol, limit)
        if capacity <= 3 * tried or _is_hopeless(errors, rtol):
            break
    if isinstance(A, Blocks):  # a second try would cost two passes
        capacity = _rounded(1.5 * capacity + 8, limit)

    while True:
        bar.update(capacity - bar.n)
        # A large capacity is close to the rank, so reordering it would cost much and gain little.
        d = at_capacity(A, key, given_rtol, method, capacity, reorder=capacity <= 256, atol=atol)
        errors, status = jax.device_get((d.info.errors, d.info.status))
        raise_on_failure(np.where(status == Status.UNREACHED, Status.OK, status))
        if not status.any():
            return d.trim()
        least, errors = errors[..., -1].max(), errors * weights
        if (hopeless := _is_hopeless(errors, rtol)) or capacity == limit:
            if hopeless or least < 100 * np.finfo(errors.dtype).eps:
                cause = f"{errors.dtype} rounding"
            elif limited:
                raise _too_large(asked, f"above {limit}, at which the error is {least:.3g}", limit)
            elif limit < min(A.shape[-2:]):
                cause = f"max_rank={limit}"
            else:
                cause = "method, which misses some of A"
            raise ValueError(
                f"{asked} cannot be met, because of {cause}. At rank {capacity} the error "
                f"is {least:.3g}."
            )
        capacity = max(_next_capacity(errors, rtol, limit), _rounded(1.2 * capacity, limit))


def _too_large(asked: str, needed: str, limit: int) -> ValueError:
    return ValueError(
        f"{asked} needs a rank {needed}. To bound the memory, the rank for this A is limited "
        f"to {limit} by default. Raise the tolerance, or pass a larger max_rank."
    )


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


@entry()
def _sketch_for_pilots(A: Matrix, key: Array | None, method: Any) -> Array:
    """One pass, which gives a sketch tall enough to show the rank and to choose the columns."""
    height = max(min(2**25 // A.shape[1], 2048), 256)
    A = as_selector(method, key).prepared(A, height, key)
    return with_status(sketch_rows(A, height, key).to_dense(), A.status())
