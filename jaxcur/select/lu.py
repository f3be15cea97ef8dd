"""LU pivots of a sketch (Dong and Martinsson, 2023)."""

import jax.numpy as jnp
from jax import Array

from jaxcur.base.pytree import pytree
from jaxcur.base.status import finite_status
from jaxcur.linalg.lu import lu_pivots
from jaxcur.operators.operator import Operator
from jaxcur.select.selector import Choice, Selector
from jaxcur.sketch.mixing import mix_rows, sparse_stage


@pytree
class LU(Selector):
    """Partial pivoting on a sketch for one side, then on that side's vectors for the other.

    It reads A once. Its pivots are nested, so the shorter list is a prefix of a longer one.
    """

    def choose_columns(
        self, A: Operator, count: int, rank: int, key: Array | None
    ) -> tuple[Array, Array]:
        sketch = mix_rows(A, count, key)
        return lu_pivots(sketch), finite_status(sketch)

    def choose_cross(
        self, A: Operator, n_rows: int, n_cols: int, rank: int, key: Array | None
    ) -> Choice:
        # A sparse sketch is quickest from the left, and a dense one from the right.
        if sparse_stage(A.shape[0], max(n_rows, n_cols)):
            return self._columns_then_rows(A, n_rows, n_cols, key)
        return self._columns_then_rows(A.T, n_cols, n_rows, key).T

    def _columns_then_rows(
        self, A: Operator, n_rows: int, n_cols: int, key: Array | None
    ) -> Choice:
        count = min(max(n_rows, n_cols), A.shape[1])
        cols, status = self.choose_columns(A, count, count, key)
        Ct = A.T.rows(cols[:n_cols])  # the core gathers the same, so XLA does it once
        if n_rows > n_cols:
            Ct = jnp.concatenate([Ct, A.T.rows(jnp.resize(cols, (n_rows,))[n_cols:])])
        return Choice(lu_pivots(Ct[:n_rows]), cols[:n_cols], status)
