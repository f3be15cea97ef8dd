"""The decomposition, from indices that it selects or that it is given."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcur.base.checks import as_choice, as_count, as_indices, check_nse
from jaxcur.base.status import ErrorKind, Status, status_unless
from jaxcur.cores.core import Core
from jaxcur.cores.optimal import Optimal
from jaxcur.decompose.arguments import Subset, as_observed, mask_of, subset_of, without_containers
from jaxcur.decompose.formats import in_input_format
from jaxcur.decompose.result import CUR
from jaxcur.decompose.steps import Plan, as_core, fit_core
from jaxcur.decompose.warm import as_start, warm_start
from jaxcur.operators.adjusted import centred, without_padding
from jaxcur.operators.entry import Matrix, entry, with_status
from jaxcur.select.selector import Choice, Selector
from jaxcur.sketch.completion import completion, observed_error

_SUBSETS = {"keep_rows": -2, "keep_cols": -1, "avoid_rows": -2, "avoid_cols": -1}
_FOR_EACH_MATRIX: dict[str, Any] = {
    **{name: subset_of(axis) for name, axis in _SUBSETS.items()},
    "valid_rows": mask_of(-2),
    "valid_cols": mask_of(-1),
    "observed": as_observed,
    "start": as_start,
}


@entry(
    batched=tuple(_FOR_EACH_MATRIX),
    prepare=functools.partial(without_containers, subsets=_SUBSETS),
    finish=in_input_format,
    **_FOR_EACH_MATRIX,
)
def cur(
    A: Matrix,
    rank: int,
    key: Array | None = None,
    *,
    method: str | Selector = "auto",
    core: str | Core | None = None,
    n_cols: int | None = None,
    n_rows: int | None = None,
    nse: int | None = None,
    keep_rows: Subset = None,
    keep_cols: Subset = None,
    avoid_rows: Subset = None,
    avoid_cols: Subset = None,
    valid_rows: ArrayLike | None = None,
    valid_cols: ArrayLike | None = None,
    observed: ArrayLike | None = None,
    center: bool | str = False,
    start: CUR | tuple[ArrayLike, ArrayLike] | None = None,
) -> CUR:
    """Approximate A as C @ U @ R, from its own columns and rows.

    Derivatives flow through C, U and R at the chosen indices.

    Args:
        A: a matrix of shape (..., m, n): an array, sparse or on disk, a table, an earlier result,
            or one of `operators`. Leading axes are a batch that shares the key.
        rank: the dimension of the subspace to aim at, from 1 to min(m, n). Static under jit.
        key: required by methods that draw at random. Others use it for an inner sketch, and
            without one repeat exactly.
        method: "fast", "auto" or "best", another name in `select.METHODS`, or a selector object.
        core: "optimal", "skeleton", "sketched", "rank_k", or a core object. The default is the
            optimal one, unless the method's paper has another, or A is given by `Entries`.
        n_cols: how many columns to choose; `rank` by default, or more for "bss" and "optimal_cur".
        n_rows: how many rows, likewise. The skeleton core defaults to an eighth more than
            `n_cols`, and at least 4 more.
        nse: for sparse input under a trace, the room for entries in C and in R. The default cannot
            overflow. If a lower one does, the status says so.
        keep_rows, keep_cols: indices, labels or a boolean mask. These come first, and the others
            are chosen for what they leave unexplained.
        avoid_rows, avoid_cols: likewise, those that are never chosen. They are still approximated.
        valid_rows, valid_cols: boolean masks that are false at padding. Whatever that holds, it
            counts as absent, and the result is zero there.
        observed: for an array, a boolean mask that is false at missing entries. A masked array
            supplies its own. C and R hold estimates there, and the error is that on the others.
        center: True or "columns" subtracts each column's mean, and "rows" each row's. The result
            describes `A - d.mean`. A sparse A stays sparse, but C and R are dense.
        start: an earlier result for a similar matrix, or its `(rows, cols)`. Its indices stay
            for as long as their error is close to a fresh choice's.

    Returns:
        A `CUR`, with A's batch axes.

    Raises:
        ValueError: if options conflict or are out of range, a label is unknown, or A is not finite.
            Under jit or vmap, what depends on values gives an `info.status` and NaN factors.
        TypeError: if the method or the core needs more than this kind of A can give.

    Examples:
        >>> A = jnp.outer(jnp.arange(1.0, 7), jnp.arange(1.0, 5)) + jnp.eye(6, 4)
        >>> d = cur(A, 2)
        >>> d.C.shape, d.U.shape, d.R.shape
        ((6, 2), (2, 2), (2, 4))
        >>> bool(d.info.rel_error < 0.05)
        True
    """
    check_nse(nse)
    if not isinstance(center, bool | np.bool_):  # 0 and 1 could be taken for axes
        as_choice(center, "center, unless a bool,", ("columns", "rows"))
    plan = Plan.of(A, rank, key, method, core, n_cols, n_rows)
    plan = plan.limited(A, (keep_rows, avoid_rows, valid_rows), (keep_cols, avoid_cols, valid_cols))
    A, mean, statuses = without_padding(A, valid_rows, valid_cols), None, []
    if observed is not None:
        # The means take up one more dimension.
        A, observed = completion(A, observed, valid_rows, valid_cols, plan.rank + bool(center), key)
        statuses.append(status_unless(observed.any(), Status.NOTHING_OBSERVED))
    if center:
        A, mean = centred(A, center, valid_rows, valid_cols)

    if start is None:
        seen, choice = plan.choose(A, key)
        d, status = fit_core(seen, choice, plan.core, rank, key), choice.status
    else:
        d, status = warm_start(A, plan, start, key, comparable=observed is None)
    info = d.info
    if observed is not None:
        error, kind = observed_error(A, observed, d.factors), jnp.int32(ErrorKind.EXACT)
        info = dataclasses.replace(info, rel_error=error, error_kind=kind)
    return with_status(dataclasses.replace(d, info=info, mean=mean), *statuses, status, d.status)


@entry(batched=("rows", "cols"), finish=in_input_format, rows=as_indices, cols=as_indices)
def from_indices(
    A: Matrix,
    rows: ArrayLike,
    cols: ArrayLike,
    *,
    core: str | Core | None = None,
    rank: int | None = None,
    key: Array | None = None,
    nse: int | None = None,
) -> CUR:
    """Fit a core to given rows and columns: the smooth half of `cur`.

    Args:
        A: a matrix of shape (..., m, n).
        rows: indices from 0, shared by a batch or with its leading axes. They may repeat.
        cols: likewise.
        core: as in `cur`.
        rank: truncate U to this rank. The skeleton core truncates A[rows, cols] before inverting.
        key: seeds the sketched core.
        nse: as in `cur`.

    Returns:
        A `CUR`, with A's batch axes.

    Raises:
        ValueError: if an index is out of range, or A is not finite. Under a trace, `info.status`
            says so instead.

    Examples:
        >>> from_indices(jnp.ones((3, 4)), [0], [2]).U.round(4).tolist()
        [[1.0]]
    """
    check_nse(nse)
    core, full = as_core(core, A, Optimal()), min(jnp.size(rows), jnp.size(cols))
    rank = full if rank is None else as_count(rank, "rank", min(A.shape))
    if rank < full and hasattr(core, "truncate"):
        core = dataclasses.replace(core, truncate=True)  # type: ignore[type-var]
    valid_rows, valid_cols = jnp.clip(rows, 0, A.shape[0] - 1), jnp.clip(cols, 0, A.shape[1] - 1)
    in_range = (valid_rows == rows).all() & (valid_cols == cols).all()
    choice = Choice(valid_rows, valid_cols, status_unless(in_range, Status.BAD_INDEX))
    d = fit_core(A, choice, core, rank, key)
    return with_status(d, choice.status, d.status)
