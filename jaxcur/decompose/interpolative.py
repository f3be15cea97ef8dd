"""Interpolative decompositions: A from its own columns, its own rows, or their intersection."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcur.base.checks import as_axis, as_count, check_nse
from jaxcur.base.numerics import jax_dtype, safe_sqrt, scale_of, squared_norm, working_dtype
from jaxcur.base.programs import jit
from jaxcur.base.pytree import converted, pytree, static
from jaxcur.base.xla import full_precision, take
from jaxcur.cores.optimal import ColumnFit
from jaxcur.decompose.curves import leading_errors
from jaxcur.decompose.formats import in_input_format
from jaxcur.decompose.result import Decomposition, Info
from jaxcur.decompose.steps import as_selector
from jaxcur.linalg.factors import Factors
from jaxcur.linalg.pivoting import qr_pivots
from jaxcur.operators.dense import with_scale
from jaxcur.operators.entry import Matrix, entry, with_status
from jaxcur.operators.formats import densified, for_jax, swapped
from jaxcur.operators.residual import measure_residual
from jaxcur.operators.tables import Labels
from jaxcur.select import Selector


@pytree
class Interpolative(Decomposition):
    """A ~ left @ skeleton @ right, where a side that was not chosen from is None.

    Attributes:
        skeleton: exactly `A[:, cols]`, `A[rows]`, or `A[rows][:, cols]`.
        left, right: coefficients, with the identity in `left[rows]` and `right[:, cols]`.
        rows, cols: int32 indices. Where a sampling method repeats one, the repeat gets zeros.
        info, row_labels, col_labels: as for a CUR.
    """

    left: Array | None
    skeleton: Any = converted(for_jax)
    right: Array | None
    rows: Array | None
    cols: Array | None
    info: Info
    row_labels: Labels = static(default=None)
    col_labels: Labels = static(default=None)

    _fitted = ("left", "right")

    @property
    def indices(self) -> Array:
        """`cols`, or `rows` in a decomposition by rows."""
        return next(x for x in (self.cols, self.rows) if x is not None)

    @property
    def factors(self) -> Factors:  # type: ignore[override]
        """The same approximation, as three dense factors."""
        return _as_factors(self.left, densified(self.skeleton), self.right)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of A."""
        left, right = (self.skeleton if X is None else X for X in (self.left, self.right))
        return (*left.shape[:-1], right.shape[-1])

    @property
    def T(self) -> Interpolative:
        """The decomposition of A's transpose."""
        left, right = (None if X is None else X.mT for X in (self.right, self.left))
        labels = self.col_labels, self.row_labels
        return Interpolative(
            left, swapped(self.skeleton), right, self.cols, self.rows, self.info, *labels
        )

    def error_curve(self) -> Array:
        """The relative error with only the first k of `indices`, for k = 0, 1, 2 and so on.

        It costs no pass over A, and is as exact as `info.rel_error`.

        Returns:
            Decreasing errors, of shape (..., rank + 1). The last is `info.rel_error`.

        Examples:
            >>> d = interpolative(jnp.array([[1.0, 2.0], [2.0, 4.0]]), 1)
            >>> d.error_curve().round(4).tolist()
            [1.0, 0.0]
        """
        if self.right is None:
            return self.T.error_curve()
        factors, C = self.factors, densified(self.skeleton)
        if self.left is not None:
            with full_precision():
                C = self.left @ C
        return leading_errors(factors, C, None, self.info.rel_error)

    def to_scipy(self) -> tuple[np.ndarray, np.ndarray]:
        """(idx, proj), as SciPy's `interp_decomp` gives for A, or by rows A.T."""
        P = np.asarray(self.left).T if self.right is None else np.asarray(self.right)
        chosen = np.asarray(self.indices)
        if P.ndim != 2:
            raise ValueError(
                f"to_scipy takes one matrix, but this is a batch of {chosen.shape[:-1]}."
            )
        first = np.sort(np.unique(chosen, return_index=True)[1])
        others = np.setdiff1d(np.arange(P.shape[1]), chosen)
        return np.concatenate([chosen[first], others]), P[np.ix_(first, others)]


@entry(finish=in_input_format)
def interpolative(
    A: Matrix,
    rank: int,
    key: Array | None = None,
    *,
    axis: int | None = 1,
    method: str | Selector = "auto",
    nse: int | None = None,
) -> Interpolative:
    """Write A in terms of some of its columns, its rows, or both (Cheng et al., 2005).

    The coefficients are the least-squares ones, and carry derivatives. Both sides have no more
    error than the columns alone.

    Args:
        A: a matrix of shape (..., m, n).
        rank: how many columns or rows to take.
        key: as in `cur`.
        axis: 1 for columns, 0 for rows, and None for both.
        method: as in `cur`.
        nse: as in `cur`.

    Returns:
        An `Interpolative`, with A's batch axes.

    Raises:
        ValueError: as `cur` does.

    Examples:
        >>> d = interpolative(jnp.array([[1.0, 2.0], [2.0, 4.0]]), 1)
        >>> bool(jnp.allclose(d.skeleton @ d.right, d.to_dense())), d.right[:, d.cols].tolist()
        (True, [[1.0]])
    """
    check_nse(nse)
    selector, rank = as_selector(method, key), as_count(rank, "rank", min(A.shape))
    axis = None if axis is None else as_axis(axis)
    A = A.T if axis == 0 else A
    if selector.sets_count:
        count = min(selector.default_count(rank), A.shape[1])
    else:
        count, rank = rank, min(selector.default_rank(rank), rank)
    A = selector.prepared(A, count, key)
    chosen = selector.choose_columns(lax.stop_gradient(A), count, rank, key)
    cols = chosen.indices
    given = A.reader.rows(cols, not A.transposed)
    Ct, given = given / A.scale, given.astype(A.reader.dtype)
    fit, rounding = ColumnFit.for_solving(A, Ct, 0.04)
    right, explained = coefficients(fit, cols, chosen.mask), squared_norm(fit.coordinates, 1)
    factors = Factors(Ct.T, jnp.eye(count, dtype=A.dtype), right)
    residual = measure_residual(A, factors, explained.sum(), rounding=400 * rounding @ explained)
    info = Info(safe_sqrt(residual.loss), residual.kind, fit.basis.rank, A.status())
    if axis == 1:
        d = Interpolative(None, given.T, right, None, cols, info)
    elif axis == 0:
        d = Interpolative(right.T, given, None, cols, None, info)
    else:
        rows = qr_pivots(lax.stop_gradient(Ct), min(count, A.shape[0]))
        left = coefficients(ColumnFit.of(with_scale(Ct), take(Ct, rows, 1).T), rows, rows >= 0)
        d = Interpolative(left.T, take(given, rows, 1).T, right, rows, cols, info)
    return with_status(d, chosen.status, A.status())


@jit
@full_precision()
def _as_factors(left: Array | None, skeleton: Array, right: Array | None) -> Factors:
    skeleton = skeleton.astype(working_dtype(jax_dtype(skeleton.dtype)))
    if left is not None and right is not None:
        return Factors(left, skeleton, right)
    # The scale goes into the core, so that the squares of the other factors stay in range.
    scale = jnp.vectorize(scale_of, signature="(m,n)->()")(skeleton)[..., None, None]
    core = scale * jnp.eye(skeleton.shape[-1 if left is None else -2], dtype=skeleton.dtype)
    return Factors(*(skeleton / scale if X is None else X for X in (left, core, right)))


def coefficients(fit: ColumnFit, chosen: Array, mask: Array) -> Array:
    """Each column in terms of the chosen ones, which get the identity exactly."""
    P = fit.basis.transform.T @ fit.coordinates
    slots = jnp.where(mask, chosen, P.shape[1])
    return P.at[:, slots].set(jnp.eye(len(P), dtype=P.dtype), mode="drop")
