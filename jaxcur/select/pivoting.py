"""Classical pivoting rules. Each is a score for the one loop in `linalg.pivoting`."""

import jax.numpy as jnp
from jax import Array

from jaxcur.base.numerics import epsilon
from jaxcur.base.pytree import pytree
from jaxcur.linalg.basics import divide, energy, inner
from jaxcur.linalg.orthonormal import orthonormalize
from jaxcur.linalg.pivoting import longest, pivot
from jaxcur.linalg.products import row_products
from jaxcur.linalg.svd import svd
from jaxcur.select.projected import ProjectedSelector
from jaxcur.sketch.projection import Projection


@pytree
class QR(ProjectedSelector):
    """Column-pivoted QR: take the column with the longest residual."""

    def pick(self, columns: Projection, count: int) -> Array:
        return pivot(columns.inside, count, longest, outside=columns.outside)


@pytree
class Greedy(ProjectedSelector):
    """Take the column that lowers the Frobenius error most (Farahat, Ghodsi and Kamel, 2011)."""

    def pick(self, columns: Projection, count: int) -> Array:
        rounding = columns.rounding()

        def drop_in_error(residual: Array, outside: Array) -> Array:
            # Lifting the residual to unit size keeps its fourth powers in range.
            lift = divide(1, energy(residual) + outside.sum())
            gram = row_products(lift * residual, residual)
            explained = jnp.maximum(inner(residual, gram @ residual), 0) + lift * outside * outside
            return divide(explained, longest(residual, outside) + rounding)

        return pivot(columns.inside, count, drop_in_error, outside=columns.outside)


@pytree
class Osinsky(ProjectedSelector):
    """Take the column with the least tail for its leverage (Osinsky, 2023).

    On an exact SVD, k such columns have at most k + 1 times the best squared error of rank k.
    """

    def pick(self, columns: Projection, count: int) -> Array:
        basis = orthonormalize(columns.inside).vectors
        _, s, rotation = svd(row_products(columns.inside, basis))
        lead = min(count, len(s))
        # The leading singular vectors at unit length, above the rest of A at its true size.
        lengths = jnp.where(jnp.arange(len(s)) < lead, s > epsilon(s) * s[0], s)
        stacked = (lengths[:, None] * rotation) @ basis
        rounding = columns.rounding()

        def leverage_over_tail(residual: Array, outside: Array) -> Array:
            return divide(energy(residual[:lead], 0), longest(residual[lead:], outside) + rounding)

        return pivot(
            stacked, count, leverage_over_tail, outside=columns.outside, projected_rows=slice(lead)
        )
