"""A decomposition that starts from the indices of an earlier one.

Most calls only fit a core to the old indices. They are reviewed when the error has moved by a step
of a fixed logarithmic scale, which bounds its drift between reviews without any state to carry. A
review makes a fresh choice. If that is better, the few fresh indices that help most replace
old ones, and only if those do not suffice is the whole fresh choice taken.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcur.base.checks import as_indices
from jaxcur.base.numerics import epsilon, safe_sqrt, scale_of, squared_norm
from jaxcur.base.status import Status, first_failure, status_unless
from jaxcur.base.xla import full_precision, row_products, run_if, take
from jaxcur.cores import Core, Optimal
from jaxcur.decompose.result import CUR
from jaxcur.decompose.steps import Plan, fit_core
from jaxcur.linalg.factors import Factors
from jaxcur.linalg.orthonormal import rough_basis
from jaxcur.operators.formats import densified
from jaxcur.operators.operator import Access, Operator
from jaxcur.operators.residual import estimate_residual
from jaxcur.select.exchange import exchanged
from jaxcur.select.limits import Limits, imposed_on_both
from jaxcur.select.selector import Choice

T = TypeVar("T")

_STEP = 0.035  # of the error's logarithm between reviews; twice this while the error falls
_SLACK = 1.005  # times a fresh choice's error, up to which indices still serve
_HEADROOM = 0.015  # how far below that error exchanges aim, so that they are seldom needed
_JUMP = 0.25  # the relative change in R that counts as abrupt, whatever the error does
_COEFFICIENTS = 100  # the mean squared norm of interpolation coefficients that is suspect
_EXACT = 8  # epsilons, below which an error is only rounding


class Start(NamedTuple):
    """Earlier indices. Without the error and the rows that they had, they are always reviewed."""

    rows: Array
    cols: Array
    rel_error: Array | None = None
    R: Array | None = None


def as_start(given: Any, name: str, shape: tuple[int, ...]) -> Start:
    """From a `CUR` or a pair of index arrays, with A's batch axes or with none."""
    if isinstance(given, tuple | list) and len(given) == 2:
        return Start(*(as_indices(indices, name, shape) for indices in given))
    if not isinstance(given, CUR):
        raise TypeError(f"{name} must be a CUR or a pair (rows, cols), got {type(given).__name__}.")
    if given.shape not in (shape, shape[-2:]):
        raise ValueError(f"{name} is for a matrix of shape {given.shape}, but A has shape {shape}.")
    start = Start(given.rows, given.cols, given.info.rel_error, densified(given.R))
    batch = () if given.shape == shape else shape[:-2]
    return jax.tree.map(lambda x: jnp.broadcast_to(x, batch + x.shape), start) if batch else start


def warm_start(
    A: Operator, plan: Plan, start: Any, key: Array | None, comparable: bool
) -> tuple[CUR, Array]:
    """The result from a `Start`, and its status. Its error counts only if it is `comparable`."""
    (m, n), counts = A.shape, (plan.n_rows, plan.n_cols)
    if (len(start.rows), len(start.cols)) != counts:
        raise ValueError(
            f"start has {len(start.rows)} rows and {len(start.cols)} columns, but this call "
            f"chooses {plan.n_rows} and {plan.n_cols}. Use the same rank, counts and core."
        )
    fixed, start, core = lax.stop_gradient((A, start, plan.core))
    limits = plan.limits or (Limits.of(m, plan.n_rows, 1), Limits.of(n, plan.n_cols, 1))
    rows, cols = jnp.clip(start.rows, 0, m - 1), jnp.clip(start.cols, 0, n - 1)
    in_range = status_unless(
        (rows == start.rows).all() & (cols == start.cols).all(), Status.BAD_START
    )
    status = first_failure(in_range, limits[0].status, limits[1].status)

    def fit(A: Operator, choice: Choice) -> CUR:
        d = fit_core(A, choice, core, plan.rank, key)
        status = first_failure(choice.status, d.status)
        return dataclasses.replace(d, info=dataclasses.replace(d.info, status=status))

    def as_good(d: CUR, fresh: CUR) -> Array:
        ours, theirs = _error(fixed, core, d), _error(fixed, core, fresh)
        return ours <= _SLACK * theirs + _EXACT * epsilon(ours)

    def review() -> CUR:
        seen, choice = plan.choose(fixed, key)
        fresh = fit(seen, choice)

        def repair() -> CUR:
            margin = 2 * _HEADROOM * _error(fixed, core, fresh) ** 2
            mended = exchanged(seen, imposed_on_both(old, *limits, key), choice, *limits, margin)
            d = fit(seen, imposed_on_both(mended, *limits, key))
            better = as_good(d, fresh) & (fresh.status == Status.OK)
            return jax.tree.map(lambda x, y: jnp.where(better, x, y), d, fresh)

        return _when(~(fits & as_good(kept, fresh)), repair, kept, A.reader.on_host)

    old = Choice(rows, cols, status)
    kept, fits = fit(fixed, old), _obeys(rows, limits[0]) & _obeys(cols, limits[1])
    steady = fits & _is_steady(kept, start, core) if comparable else jnp.bool(False)
    d = _when(~steady, review, kept, A.reader.on_host)
    return _with_derivative(plan.rank, A, plan.core, key, d), status


def _when(needed: Array, compute: Callable[[], T], otherwise: T, eager: bool) -> T:
    """The conditional keeps XLA from hoisting the work, and the loop skips it under vmap."""
    if eager:
        return compute() if needed else otherwise
    return run_if(needed, lambda go: lax.cond(go, compute, lambda: otherwise), needed, otherwise)


def _obeys(indices: Array, limits: Limits) -> Array:
    """Whether the indices are distinct and allowed, and begin with the kept ones."""
    distinct = (indices == indices[:, None]).sum() == len(indices)
    begins = ((indices[: len(limits.keep)] == limits.keep) | ~limits.kept).all()
    return distinct & begins & take(limits.allowed, indices).all()


def _is_steady(d: CUR, start: Start, core: Core) -> Array:
    """Whether the fit at the old indices gives no reason to look for better ones."""
    if start.rel_error is None or start.R is None:
        return jnp.bool(False)
    now, before = d.info.rel_error, start.rel_error
    step = jnp.where(now < before, 2 * _STEP, _STEP)
    same_step = jnp.floor(jnp.log(now) / step) == jnp.floor(jnp.log(before) / step)
    R = d.R.astype(d.dtype)
    scale = scale_of(R)
    near = squared_norm((R - start.R) / scale) <= _JUMP**2 * squared_norm(R / scale)
    steady = same_step & near & (now < 1)
    if not isinstance(core, Optimal):
        return steady
    # Indices that were never good, such as neighbours, show in large interpolation coefficients.
    left, M, right = d.factors.left, d.factors.core / scale, d.factors.right
    sound = _interpolates(d.C.T.astype(R.dtype) / scale, left.T, M, right.shape[1])
    sound &= _interpolates(R / scale, right, M.T, len(left))
    return steady & sound | (now < _EXACT * epsilon(now))


def _interpolates(chosen: Array, basis: Array, core: Array, count: int) -> Array:
    """Whether `count` vectors, with these coordinates, are modest combinations of those chosen."""
    Q, W, _ = rough_basis(row_products(chosen, basis))
    return squared_norm(W.T @ (Q.conj() @ core)) <= _COEFFICIENTS * count


def _error(A: Operator, core: Core, d: CUR) -> Array:
    """What a core that reads only C and R reports is too rough to compare, so A is probed."""
    if core.needs is not Access.ENTRIES or A.reader.access is Access.ENTRIES:
        return d.info.rel_error
    left, middle, right = jax.tree.leaves(d.factors)
    return safe_sqrt(estimate_residual(A, Factors(left, middle / A.scale, right)).loss)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_derivative(rank: int, A: Operator, core: Core, key: Array | None, d: CUR) -> CUR:
    """d, with the derivative of a fit at its indices."""
    return d


@_with_derivative.defjvp
@full_precision()
def _with_derivative_jvp(rank: int, primals: Any, tangents: Any) -> tuple[CUR, CUR]:
    *_, key, d = primals
    choice = Choice(d.rows, d.cols, d.status, d.row_mask, d.col_mask)

    def fit(A: Operator, core: Core) -> CUR:
        again = fit_core(A, choice, core, rank, key)
        return dataclasses.replace(again, info=dataclasses.replace(again.info, status=d.status))

    return jax.jvp(fit, tuple(primals[:2]), tuple(tangents[:2]))
