"""The Nyström approximation of a positive semidefinite matrix."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxcur.base.checks import as_count, as_key, as_matrix
from jaxcur.base.numerics import epsilon
from jaxcur.base.status import ErrorKind, Status, status_unless
from jaxcur.cores.core import Fit
from jaxcur.cores.factors import Factors
from jaxcur.decompose.cur import assemble
from jaxcur.decompose.result import CUR
from jaxcur.linalg.basics import adjoint, divide, energy, root, take, unit_of
from jaxcur.operators.dense import Dense
from jaxcur.operators.entry import on_arrays
from jaxcur.select.random_pivots import cholesky_pivots, whitened_rows
from jaxcur.select.selector import Choice
from jaxcur.sketch.spectrum import Probes


def nystrom(K: ArrayLike, rank: int, key: Array | None = None) -> CUR:
    """K ~ C W^+ C^H, from `rank` landmarks drawn by accelerated randomly pivoted Cholesky.

    The result is a CUR whose rows and columns are the same. It is positive semidefinite by
    construction: `factors.left` is the adjoint of `factors.right`, and `factors.core` is a multiple
    of the identity. `info.rel_error` is an estimate. Without a `key`, a fixed one is used.

    Raises:
        ValueError: if K is not finite, or what was read of it is not positive semidefinite.

    >>> x = jnp.linspace(0, 1, 100)
    >>> d = nystrom(jnp.exp(-((x[:, None] - x[None]) ** 2)), 6)
    >>> bool(d.info.rel_error < 1e-3)
    True
    """
    K = as_matrix(K, "K")
    if K.shape[-1] != K.shape[-2]:
        raise ValueError(f"K must be square, got shape {K.shape}.")
    return _nystrom(
        K, key=as_key(key), rank=as_count(rank, "rank", K.shape[-1]), dtype=K.dtype
    ).check()


@on_arrays("rank", "dtype")
def _nystrom(K: Dense, key: Array | None, rank: int, dtype: DTypeLike) -> CUR:
    own = lax.stop_gradient(jnp.diagonal(K.array).real)
    unit = unit_of(own)
    own /= unit
    landmarks = cholesky_pivots(K.frozen(), own, unit, rank, key)
    R = K.rows(landmarks) / unit
    W = take(R, landmarks, 1)
    # Entries that were rounded to half precision are that far from semidefinite.
    rounding = float(jnp.finfo(dtype).eps) if jnp.issubdtype(dtype, jnp.inexact) else epsilon(R)
    F = whitened_rows(R, (W + adjoint(W)) / 2, 4 * rounding * take(own, landmarks))

    slack = max(1e-2, 4 * rounding**0.5) * own.max()
    definite = (own - energy(F, 0) >= -slack).all() & (
        abs(R - K.T.rows(landmarks).conj() / unit) <= slack
    ).all()
    status = jnp.where(
        K.status() == Status.OK, status_unless(definite, Status.NOT_DEFINITE), K.status()
    )
    missed = Probes.of(K, key, 32).residuals(F.conj(), F * (unit / K.energies.unit)).sum()
    fit = Fit(
        Factors(adjoint(F), unit * jnp.eye(rank, dtype=F.dtype), F),
        rel_error=root(divide(missed, K.energies.rows.sum())),
        error_kind=ErrorKind.ESTIMATE,
        rank=(energy(F, 1) > 0).sum(dtype=jnp.int32),
        status=status,
    )
    return assemble(K, Choice(landmarks, landmarks, status), fit, dtype)
