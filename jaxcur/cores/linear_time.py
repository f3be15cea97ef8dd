"""The core of Drineas, Kannan and Mahoney's LinearTimeCUR (2006)."""

import jax.numpy as jnp
from jax import Array

from jaxcur.base.pytree import pytree
from jaxcur.cores.core import Core, Cross, Fit
from jaxcur.cores.optimal import fit_both, report
from jaxcur.linalg.basics import divide, energy, root, take
from jaxcur.linalg.products import row_products
from jaxcur.linalg.svd import leading_projectors
from jaxcur.operators.operator import Operator


@pytree
class LinearTime(Core):
    """Project onto the leading `rank` directions of C, with the product estimated from the rows.

    C and R are scaled as for draws by squared norm with replacement, in which a repeated index
    counts again. It is never exact, and with few draws it can be worse than zero. The pass over A
    serves only to report its error.
    """

    def fit(self, A: Operator, cross: Cross, rank: int, key: Array | None) -> Fit:
        both, (unit, rows, columns) = fit_both(A, cross), A.energies
        Qc, Qr = both.columns.vectors, both.rows.vectors

        def squared_scales(norms: Array, drawn: Array) -> Array:
            return divide(norms.sum(), len(drawn) * take(norms, drawn))

        C = Qc.conj() @ (cross.Ct / unit).T * root(squared_scales(columns, cross.cols))
        sampled = take(Qc, cross.rows, 1).conj() * squared_scales(rows, cross.rows)
        core = leading_projectors(C, rank)[0] @ sampled @ row_products(cross.R / unit, Qr)
        explained = 2 * jnp.vdot(both.core / unit, core).real - energy(core)
        fit = report(A, both._replace(core=core * unit), explained)
        return fit._replace(rank=jnp.minimum(fit.rank, rank))
