"""What every selector provides."""

from __future__ import annotations

import abc
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcur.cores.core import ColumnFit
from jaxcur.linalg.lu import lu_pivots
from jaxcur.operators.operator import Operator
from jaxcur.sketch.mixing import mix_rows


class Choice(NamedTuple):
    """Distinct int32 indices on both sides.

    Attributes:
        status: whether what was read of A was finite.
        column_fit: a pass over A that the optimal core need not repeat.
    """

    rows: Array
    cols: Array
    status: Array
    column_fit: ColumnFit | None = None

    @property
    def T(self) -> Choice:
        return Choice(self.cols, self.rows, self.status)


class Selector(abc.ABC):
    """A way to choose indices. Only `choose_columns` is required; rows are columns of A.T."""

    @abc.abstractmethod
    def choose_columns(
        self, A: Operator, count: int, rank: int, key: Array | None
    ) -> tuple[Array, Array]:
        """Columns that span A well, and a status."""

    def choose_both(
        self, A: Operator, n_rows: int, n_cols: int, rank: int, key: Array | None
    ) -> Choice:
        """Rows and columns for a core that projects A onto both."""
        return self.choose_cross(A, n_rows, n_cols, rank, key)

    def choose_cross(
        self, A: Operator, n_rows: int, n_cols: int, rank: int, key: Array | None
    ) -> Choice:
        """Rows and columns with a well-conditioned A[rows, cols]: the rows are pivots of C."""
        if n_rows < n_cols:
            return self.choose_cross(A.T, n_cols, n_rows, rank, key).T
        cols, status = self.choose_columns(A, n_cols, rank, key)
        Ct = A.T.rows(cols)
        if n_rows > n_cols:  # further rows go where C interpolates A worst
            Ct = jnp.concatenate([Ct, mix_rows(A.T, n_rows - n_cols, key)])
        return Choice(lu_pivots(Ct), cols, status)
