"""The result of a CUR decomposition."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, ClassVar, Self

import jax
import numpy as np
from jax import Array

from jaxcur.base.programs import jit
from jaxcur.base.pytree import converted, pytree, static
from jaxcur.base.status import Result, nan_on_failure
from jaxcur.cores.explicit import explicit_core, product_epsilons
from jaxcur.decompose.curves import leading_errors
from jaxcur.decompose.summary import summary
from jaxcur.linalg.factors import Factored, Factors
from jaxcur.operators.formats import conjugated, densified, for_jax, is_sparse, swapped
from jaxcur.operators.tables import Labels

_OF_A = "C", "R", "factors", "left", "skeleton", "right", "mean", "eigenvectors"  # may be complex


@pytree
class Info:
    """What the decomposition learnt about itself, from work that it did anyway.

    Attributes:
        rel_error: ||A - C U R||_F / ||A||_F.
        error_kind: an `ErrorKind` code, which says how far `rel_error` can be trusted.
        rank: the numerical rank found, at most the smaller of the two counts.
        status: a `Status` code.
        errors: from `cur_to_tolerance`, the error with the first 0, 1, 2, ... rows and columns.
    """

    rel_error: Array
    error_kind: Array
    rank: Array
    status: Array
    errors: Array | None = None


class Decomposition(Result, Factored):
    """What a `CUR` and an `Interpolative` share. Both are applied through their `factors`."""

    info: Info
    _fitted: ClassVar[tuple[str, ...]] = ("factors",)  # the fields that a failure fills with NaN

    @property
    def H(self) -> Self:
        """The decomposition of A's conjugate transpose."""
        transposed = self.T  # type: ignore[attr-defined]
        parts = {name: conjugated(x) for name, x in vars(transposed).items() if name in _OF_A}
        return dataclasses.replace(transposed, **parts)

    @property
    def status(self) -> Array:  # type: ignore[override]
        """`info.status`."""
        return self.info.status

    def _with_status(self, status: Array) -> Self:
        own: Any = self
        changes = nan_on_failure({name: getattr(self, name) for name in self._fitted}, status)
        rel_error = nan_on_failure(self.info.rel_error, status)
        info = dataclasses.replace(self.info, rel_error=rel_error, status=status)
        return dataclasses.replace(own, info=info, **changes)


@pytree
class CUR(Decomposition):
    """A ~ C @ U @ R. Multiply with `d @ x`, `x @ d` or `d.to_dense()`, which never form U.

    Attributes:
        C: exactly A[:, cols], and sparse if A is. SciPy's become BCOO on entering jit.
        R: exactly A[rows], likewise.
        cols, rows: int32 indices.
        col_mask, row_mask: false where an index is only padding.
        factors: the same approximation, as a pytree of floats.
        info: its error, rank and status.
        row_labels, col_labels: the names of `rows` and `cols`, if A is a table.
        mean: with `center`, what was subtracted, of shape (..., 1, n) or (..., m, 1). All else then
            describes A - mean.
    """

    C: Any = converted(for_jax)
    R: Any = converted(for_jax)
    cols: Array
    rows: Array
    col_mask: Array
    row_mask: Array
    factors: Factors
    info: Info
    row_labels: Labels = static(default=None)
    col_labels: Labels = static(default=None)
    mean: Array | None = None

    @property
    def U(self) -> Array:
        """The (n_cols, n_rows) core, for a product at the matmul precision now in force."""
        return self.core_matrix()

    def core_matrix(self, precision: Any = None) -> Array:
        """U, less the terms that rounding in C @ U @ R would turn into noise.

        Args:
            precision: that of the product, as `jax.default_matmul_precision` or `jnp.matmul` would
                take it. A number format, such as "bfloat16", means the same on every platform.
        """
        masks = self.col_mask, self.row_mask
        return explicit_core(
            densified(self.C), densified(self.R), masks, self.factors, product_epsilons(precision)
        )

    @property
    def T(self) -> CUR:
        """The decomposition of A's transpose."""
        return CUR(
            C=swapped(self.R),
            R=swapped(self.C),
            cols=self.rows,
            rows=self.cols,
            col_mask=self.row_mask,
            row_mask=self.col_mask,
            factors=self.factors.T,
            info=self.info,
            row_labels=self.col_labels,
            col_labels=self.row_labels,
            mean=None if self.mean is None else self.mean.mT,
        )

    def error_curve(self) -> Array:
        """The relative error with only the first k rows and columns, for k = 0, 1, 2 and so on.

        It costs no pass over A. With the optimal core, entry k is the error of
        `from_indices(A, d.rows[:k], d.cols[:k])`, and is as exact as `info.rel_error`. With another
        core it is an estimate of that. For the errors of `truncate`, see `factors.error_curve()`.

        Returns:
            Decreasing errors, of shape (..., max(n_rows, n_cols) + 1), that end in `rel_error`.

        Examples:
            >>> from jaxcur import from_indices
            >>> from_indices(np.ones((3, 4)), [0], [2]).error_curve().round(4).tolist()
            [1.0, 0.0]
        """
        return leading_errors(
            self.factors, densified(self.C), densified(self.R), self.info.rel_error
        )

    def trim(self) -> CUR:
        """Without the padding, or in a batch what all members share of it. Not under a trace."""
        masks, core = jax.device_get(((self.col_mask, self.row_mask), self.factors.core))
        sizes = tuple(int(mask.sum(-1).max()) for mask in masks)
        used = (core != 0).reshape(-1, *core.shape[-2:]).any(0)
        inner = (max(len(np.trim_zeros(used.any(axis), "b")), 1) for axis in (1, 0))
        if not is_sparse(self.C):
            return self._cut(*sizes, *inner)
        cut = dataclasses.replace(self, C=self.factors.left, R=self.factors.right)._cut(
            *sizes, *inner
        )
        return dataclasses.replace(cut, C=self.C[..., : sizes[0]], R=self.R[..., : sizes[1], :])

    @functools.partial(jit, static_argnums=(1, 2, 3, 4))
    def _cut(self, n_cols: int, n_rows: int, height: int, width: int) -> CUR:
        left, core, right = jax.tree.leaves(self.factors)
        return CUR(
            C=self.C[..., :n_cols],
            R=self.R[..., :n_rows, :],
            cols=self.cols[..., :n_cols],
            rows=self.rows[..., :n_rows],
            col_mask=self.col_mask[..., :n_cols],
            row_mask=self.row_mask[..., :n_rows],
            factors=Factors(left[..., :height], core[..., :height, :width], right[..., :width, :]),
            info=self.info,
            row_labels=self.row_labels and self.row_labels[:n_rows],
            col_labels=self.col_labels and self.col_labels[:n_cols],
            mean=self.mean,
        )

    def __repr__(self) -> str:
        return summary(self)
