"""Choosing columns or rows alone."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxcur.base.checks import as_count, as_key, as_matrix, as_strategy
from jaxcur.base.pytree import pytree
from jaxcur.base.status import poison, raise_on_failure
from jaxcur.operators.entry import on_arrays
from jaxcur.operators.operator import Operator
from jaxcur.select import METHODS, Selector


@pytree
class Selection:
    """Chosen columns or rows.

    Attributes:
        indices: distinct, int32.
        weights: the factor by which the method would rescale each; 1 for pivoting methods.
        mask: false where an index is only padding.
        status: a `Status` code. If it is not `OK`, the weights are NaN.
    """

    indices: Array
    weights: Array
    mask: Array
    status: Array


def select_columns(
    A: ArrayLike,
    count: int,
    key: Array | None = None,
    *,
    rank: int | None = None,
    method: str | Selector = "auto",
) -> Selection:
    """Choose `count` columns C that make ||A - C C^+ A||_F small.

    `rank` is the dimension of the subspace to aim at. Pivoting methods aim at no less than `count`,
    so that every index lowers the error. `key` and `method` are as in `cur`.

    >>> sorted(select_columns(jnp.diag(jnp.array([1.0, 3.0, 2.0])), 2).indices.tolist())
    [1, 2]
    """
    return _checked(A, count, key, rank, method, axis=-1)


def select_rows(
    A: ArrayLike,
    count: int,
    key: Array | None = None,
    *,
    rank: int | None = None,
    method: str | Selector = "auto",
) -> Selection:
    """Choose `count` rows R that make ||A - A R^+ R||_F small. See `select_columns`."""
    return _checked(A, count, key, rank, method, axis=-2)


def _checked(
    A: ArrayLike, count: int, key: Array | None, rank: int | None, method: str | Selector, axis: int
) -> Selection:
    A = as_matrix(A)
    count, most = as_count(count, "count", A.shape[axis]), min(A.shape[-2:])
    selection = _select(
        A,
        key=as_key(key),
        selector=as_strategy(method, "method", Selector, METHODS),
        count=count,
        rank=min(count, most) if rank is None else as_count(rank, "rank", most),
        axis=axis,
    )
    raise_on_failure(selection.status)
    return selection


@on_arrays("count", "rank", "axis")
def _select(
    A: Operator, key: Array | None, selector: Selector, count: int, rank: int, axis: int
) -> Selection:
    indices, status = selector.choose_columns((A if axis == -1 else A.T).frozen(), count, rank, key)
    weights = poison(jnp.ones(count, jnp.finfo(A.dtype).dtype), status)
    return Selection(indices, weights, jnp.ones(count, bool), status)
