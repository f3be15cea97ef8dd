"""Handing rows and columns back in the format in which A came: sparse, or with labels."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from jaxcur.base.status import Status, first_failure, status_unless
from jaxcur.decompose.result import CUR
from jaxcur.operators.formats import is_sparse, sparse_part
from jaxcur.operators.tables import has_labels, labels_at
from jaxcur.select import METHODS


def in_input_format(
    d: Any,
    A: Any,
    nse: int | None = None,
    method: Any = None,
    distinct: bool = False,
    **options: Any,
) -> Any:
    """A `CUR` or an `Interpolative`, whose parts of A are sparse or labelled if A is.

    Args:
        nse: the room for entries in each part. By default they cannot overflow it.
        method: the one that chose the indices.
        distinct: whether no index can repeat, so that a part has no more entries than A.
        options: the caller's other arguments.
    """
    if has_labels(A):
        return dataclasses.replace(
            d, row_labels=labels_at(A, 0, d.rows), col_labels=labels_at(A, 1, d.cols)
        )
    if not is_sparse(A) or options.get("center"):
        return d
    padded = any(options.get(name) is not None for name in ("valid_rows", "valid_cols"))
    limited = padded or any(options.get(name) is not None for name in ("avoid_rows", "avoid_cols"))
    distinct = distinct or (method is not None and METHODS.get(method, method).is_distinct)
    distinct &= not limited  # too few indices to choose from are padded with repeats
    parts = {"C": (None, d.cols), "R": (d.rows, None)}
    parts = parts if isinstance(d, CUR) else {"skeleton": (d.rows, d.cols)}
    changes, all_fit = {}, True
    for name, (rows, cols) in parts.items():
        changes[name], fits = sparse_part(A, getattr(d, name), rows, cols, nse, distinct, padded)
        all_fit &= fits  # type: ignore[assignment]
    if nse is not None:
        overflow = status_unless(all_fit, Status.OVER_NSE)
        usable = (d.status == Status.UNREACHED) & ~jnp.asarray(all_fit)
        d = d._with_status(jnp.where(usable, overflow, first_failure(d.status, overflow)))
    return dataclasses.replace(d, **changes)
