"""LU pivots of a sketch (Dong and Martinsson, 2023)."""

import jax.numpy as jnp
from jax import Array

from jaxcur.base.pytree import pytree
from jaxcur.base.status import finite_status
from jaxcur.linalg.lu import lu_pivots
from jaxcur.operators.operator import Operator
from jaxcur.select.selector import Choice, Selector
from jaxcur.sketch.embeddings import mix_rows, sparse_stage


@pytree
class LU(Selector):
    """Partial pivoting on a sketch for one side, then on that side's vectors for the other.

    It reads A once. Its pivots are nested, so the shorter list is a prefix of a longer one.
    """

    def choose_rows(
        self, A: Operator, count: int, rank: int, key: Array | None
    ) -> tuple[Array, Array]:
        sketch = mix_rows(A.T, count, key)
        return lu_pivots(sketch), finite_status(sketch)

    def choose_cross(
        self, A: Operator, n_rows: int, n_cols: int, rank: int, key: Array | None
    ) -> Choice:
        # A sparse sketch is quickest from the left, and a dense one from the right.
        if sparse_stage(A.shape[0], max(n_rows, n_cols)):
            return self._rows_then_columns(A.T, n_cols, n_rows, key).T
        return self._rows_then_columns(A, n_rows, n_cols, key)

    def _rows_then_columns(
        self, A: Operator, n_rows: int, n_cols: int, key: Array | None
    ) -> Choice:
        count = min(max(n_rows, n_cols), A.shape[0])
        rows, status = self.choose_rows(A, count, count, key)
        R = A.rows(jnp.resize(rows, n_cols))
        return Choice(rows[:n_rows], lu_pivots(R), status)
