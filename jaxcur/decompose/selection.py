"""Choosing columns or rows alone."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcur.base.checks import as_array, as_count
from jaxcur.decompose.arguments import Subset, mask_of, subset_of, without_containers
from jaxcur.decompose.steps import as_selector
from jaxcur.operators.adjusted import without_padding
from jaxcur.operators.entry import Matrix, entry, with_status
from jaxcur.operators.operator import Operator
from jaxcur.operators.tables import labels_at
from jaxcur.select.guided import Guidance, choose_guided
from jaxcur.select.limits import Limits, listed
from jaxcur.select.oversampling import oversample
from jaxcur.select.pivoting import Greedy
from jaxcur.select.ridge_greedy import RidgeGreedy
from jaxcur.select.selector import Selection, Selector
from jaxcur.select.spectral import Interpolating

P = ParamSpec("P")


def _guided_entry(axis: int) -> Callable[[Callable[P, Selection]], Callable[P, Selection]]:
    """`entry` for a selection along this axis. Each option gets A's batch axes."""

    def as_costs(given: Any, name: str, shape: tuple[int, ...]) -> Array:
        costs, size = as_array(given, name), shape[axis]
        if costs.shape not in ((size,), (*shape[:-2], size)) or jnp.iscomplexobj(costs):
            raise ValueError(f"{name} must be real with shape ({size},), got {costs.shape}.")
        return jnp.broadcast_to(costs, (*shape[:-2], size))

    def as_target(given: Any, name: str, shape: tuple[int, ...]) -> Array:
        target = given = as_array(given, name)
        if target.ndim == len(shape) - 1:
            target = target[..., None]
        elif target.ndim == len(shape) and axis == -2:
            target = target.mT
        if target.shape[:-1] != (*shape[:-2], shape[-3 - axis]) or target.size == 0:
            raise ValueError(f"{name}, of shape {given.shape}, does not fit A, of shape {shape}.")
        return target

    def with_labels(chosen: Selection, A: Any, **_: Any) -> Selection:
        return dataclasses.replace(chosen, labels=labels_at(A, axis, chosen.indices))

    return entry(
        batched=("keep", "avoid", "costs", "target", "valid_rows", "valid_cols"),
        prepare=functools.partial(without_containers, subsets={"keep": axis, "avoid": axis}),
        finish=with_labels,
        keep=subset_of(axis),
        avoid=subset_of(axis),
        valid_rows=mask_of(-2),
        valid_cols=mask_of(-1),
        costs=as_costs,
        target=as_target,
    )


@_guided_entry(axis=-1)
def select_columns(
    A: Matrix,
    count: int,
    key: Array | None = None,
    *,
    rank: int | None = None,
    method: str | Selector = "auto",
    keep: Subset = None,
    avoid: Subset = None,
    costs: ArrayLike | None = None,
    target: ArrayLike | None = None,
    valid_rows: ArrayLike | None = None,
    valid_cols: ArrayLike | None = None,
) -> Selection:
    """Choose `count` columns C that make ||A - C C^+ A||_F small.

    Once the chosen columns span A, each further one lowers the noise gain ||C^+||_F most for its
    cost. Methods that draw by a score or work on singular vectors follow their own rules instead.

    Args:
        A: a matrix of shape (..., m, n).
        count: how many, those in `keep` included.
        key: as in `cur`.
        rank: the dimension of the subspace to aim at. Pivoting methods aim at no less than `count`,
            so that every index lowers the error.
        method: as in `cur`.
        keep: indices, labels or a boolean mask. These come first, and the others are chosen for
            what they leave unexplained.
        avoid: likewise, those that are never chosen.
        costs: one for each column. Each step takes the largest drop in error for its cost.
        target: of shape (..., m) or (..., m, t), to explain in place of A. With this or `costs`,
            selection is greedy, and `method` must be a greedy one or the default.
        valid_rows, valid_cols: as in `cur`.

    Returns:
        A `Selection`, with A's batch axes.

    Raises:
        ValueError: if the options conflict or are out of range, or an array is not finite. Under a
            trace, what depends on values gives a `status` instead.

    Examples:
        >>> A = jnp.diag(jnp.array([1.0, 3.0, 2.0]))
        >>> sorted(select_columns(A, 2).indices.tolist())
        [1, 2]
        >>> select_columns(A, 2, keep=[0], avoid=[1]).indices.tolist()
        [0, 2]
    """
    A = without_padding(A, valid_rows, valid_cols)
    return _select(A, count, key, rank, method, keep, avoid, costs, target, valid_rows, valid_cols)


@_guided_entry(axis=-2)
def select_rows(
    A: Matrix,
    count: int,
    key: Array | None = None,
    *,
    rank: int | None = None,
    method: str | Selector = "auto",
    keep: Subset = None,
    avoid: Subset = None,
    costs: ArrayLike | None = None,
    target: ArrayLike | None = None,
    valid_rows: ArrayLike | None = None,
    valid_cols: ArrayLike | None = None,
) -> Selection:
    """Choose `count` rows R that make ||A - A R^+ R||_F small.

    Args:
        A: a matrix of shape (..., m, n).
        count, key, rank, method, keep, avoid, costs: as in `select_columns`.
        valid_rows, valid_cols: as in `cur`.
        target: of shape (..., n) or (..., t, n).

    Returns:
        A `Selection`, with A's batch axes.

    Raises:
        ValueError: as `select_columns` does.
    """
    A = without_padding(A, valid_rows, valid_cols).T
    return _select(A, count, key, rank, method, keep, avoid, costs, target, valid_cols, valid_rows)


def _select(
    A: Operator, count: int, key: Array | None, rank: int | None, method: Any, *options: Any
) -> Selection:
    A, (keep, avoid, costs, target, valid_rows, valid) = lax.stop_gradient((A, options))
    selector = as_selector(method, key)
    kept, avoided = listed(keep), listed(avoid) * (valid is None)
    count = as_count(count, "count", A.shape[1] - avoided, max(kept, 1))
    if costs is not None and valid is not None:
        costs = jnp.where(valid, costs, 0)
    if target is not None and valid_rows is not None:
        target = jnp.where(valid_rows[:, None], target, 0)
    limits = Limits.of(A.shape[1], count, count, keep, avoid, valid)
    guidance = Guidance(limits, costs, target)
    rank = min(selector.default_rank(count), *A.shape) if rank is None else rank
    rank = as_count(rank, "rank", min(A.shape))
    if any(x is not None for x in guidance[1:]) and not isinstance(selector, Greedy | RidgeGreedy):
        raise ValueError(f"costs and target need a greedy method, such as 'auto', got {method!r}.")
    A = selector.prepared(A, count, key)

    # The methods on singular vectors have a rule of their own for indices beyond the rank.
    oversampled = selector.is_distinct and not isinstance(selector, Interpolating)
    first = min(count, A.shape[0] + len(limits.keep)) if oversampled else count
    if guidance.steers:
        chosen = choose_guided(A, selector, guidance, first, rank, key)
    else:
        chosen = selector.choose_columns(A, first, rank, key)
        chosen = chosen if valid is None else limits.imposed_on(chosen, first, key)
    if oversampled:
        indices = oversample(A, chosen.indices, count, guidance)
        chosen = Selection._unweighted(indices, A, chosen.status)
        chosen = chosen if valid is None else limits.imposed_on(chosen, count, key)
    return with_status(chosen, chosen.status)
