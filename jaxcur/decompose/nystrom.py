"""The Nyström approximation of a positive semidefinite matrix."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcur.base import xla
from jaxcur.base.checks import as_array, as_count, as_indices
from jaxcur.base.numerics import adjoint, safe_sqrt, scale_of, squared_norm
from jaxcur.base.programs import jit
from jaxcur.base.pytree import pytree
from jaxcur.base.status import ErrorKind, Status, finite_status, status_unless
from jaxcur.base.xla import full_precision, take
from jaxcur.cores.core import Fit
from jaxcur.decompose.curves import landmark_errors
from jaxcur.decompose.formats import in_input_format
from jaxcur.decompose.result import CUR
from jaxcur.decompose.steps import assemble
from jaxcur.linalg.cholesky import whitener
from jaxcur.linalg.factors import Factors
from jaxcur.linalg.lu import complete_pivots
from jaxcur.linalg.shifted import shifted_logdet, shifted_solve
from jaxcur.operators.entry import Matrix, entry, with_status
from jaxcur.operators.residual import estimate_residual
from jaxcur.operators.tables import positions_of
from jaxcur.select.random_pivots import cholesky_pivots
from jaxcur.select.selector import Choice
from jaxcur.sketch.subspace import tall_svd


@pytree
class Nystrom(CUR):
    """K ~ F F^H, from some landmarks: a `CUR` whose rows and columns are the same.

    `factors.left` is the adjoint of `factors.right`, and `factors.core` is a multiple of the
    identity.

    Attributes:
        eigenvectors: the orthonormal (..., n, rank) eigenvectors of F F^H.
        eigenvalues: its decreasing (..., rank) eigenvalues.
    """

    eigenvectors: Array = dataclasses.field(kw_only=True)
    eigenvalues: Array = dataclasses.field(kw_only=True)

    _fitted = ("factors", "eigenvectors", "eigenvalues")

    @property
    def F(self) -> Array:
        """The (..., n, rank) partial Cholesky factor of K.

        No row is longer than the root of K's diagonal entry, beyond rounding, so F F^H is accurate
        however ill conditioned the landmarks are. A landmark that adds nothing gets a zero column.
        """
        return _cholesky_factor(self.factors)

    def solve(self, b: ArrayLike, shift: ArrayLike) -> Array:
        """Solve (F F^H + shift I) x = b, in O(n rank) operations for each right-hand side.

        That makes it a cheap preconditioner for K + shift I.

        Args:
            b: of shape (n,) or (..., n, t).
            shift: a positive scalar, or one for each matrix of a batch. It may be traced.

        Returns:
            x, with b's shape after any batch axes.

        Raises:
            ValueError: if b has another height, or the shift is not positive. Under a trace, the
                latter gives NaN.

        Examples:
            >>> nystrom(jnp.ones((3, 3)), 1).solve(jnp.ones(3), 1.0).round(4).tolist()
            [0.25, 0.25, 0.25]
        """
        b = as_array(b, "b")
        self._check_operand(b, "b", -min(b.ndim, 2), -2)
        return _solve(self.factors, self.eigenvectors, self.eigenvalues, _as_shift(shift), b)

    def logdet(self, shift: ArrayLike) -> Array:
        """log det(F F^H + shift I).

        Args:
            shift: as in `solve`.

        Returns:
            One value for each matrix of a batch.

        Raises:
            ValueError: if the shift is not positive. Under a trace, that gives NaN.

        Examples:
            >>> round(float(jnp.exp(nystrom(jnp.ones((3, 3)), 1).logdet(1.0))), 4)
            4.0
        """
        return _logdet(self.factors, self.eigenvectors, self.eigenvalues, _as_shift(shift))

    def error_curve(self) -> Array:
        """A bound on the relative error with only the first k landmarks, for k = 0, ..., rank.

        It costs no pass over K. If `info.rel_error` is right, it is at most 1.42 times the error.

        Returns:
            Decreasing errors, of shape (..., rank + 1). The last is `info.rel_error`.

        Examples:
            >>> nystrom(jnp.ones((3, 3)), 1).error_curve().round(4).tolist()
            [1.0, 0.0]
        """
        return landmark_errors(self.factors.left, self.cols, self.info.rel_error)

    @property
    def T(self) -> Nystrom:
        """The approximation of K's transpose."""
        U = self.eigenvectors.conj()
        return Nystrom(**vars(super().T), eigenvectors=U, eigenvalues=self.eigenvalues)

    def trim(self) -> Nystrom:
        """Itself, since it has no padding."""
        return self

    __repr__ = CUR.__repr__


def _with_landmark_positions(K: Any, arguments: dict[str, Any]) -> Any:
    arguments["landmarks"] = positions_of(K, 1, arguments["landmarks"], "landmarks")
    return K


def _in_input_format(d: Nystrom, K: Any, landmarks: Any, **_: Any) -> Nystrom:
    return in_input_format(d, K, distinct=landmarks is None)


@entry(
    batched=("landmarks",),
    prepare=_with_landmark_positions,
    finish=_in_input_format,
    landmarks=as_indices,
)
def nystrom(
    K: Matrix, rank: int | None = None, key: Array | None = None, *, landmarks: Any = None
) -> Nystrom:
    """K ~ C W^+ C^H, where C = K[:, landmarks] and W = C[landmarks]. It costs O(rank^2 n).

    Landmarks are drawn by accelerated randomly pivoted Cholesky (Epperly, Tropp and Webber, 2024).
    Fix them to train a kernel's parameters, so that the loss is smooth.

    Args:
        K: a Hermitian positive semidefinite matrix of shape (..., n, n).
        rank: how many landmarks to draw.
        key: seeds the draw. Without one, a fixed key is used.
        landmarks: indices or labels to use instead, shared by a batch or with its leading axes.
            They may be traced, and may repeat.

    Returns:
        A `Nystrom`, with K's batch axes. Its error is an estimate.

    Raises:
        ValueError: if K is not finite, what was read of it is not positive semidefinite, or the
            landmarks are out of range or are not `rank` in number.

    Examples:
        >>> x = jnp.linspace(0, 1, 100)
        >>> K = jnp.exp(-((x[:, None] - x[None]) ** 2))
        >>> bool(nystrom(K, 6).info.rel_error < 1e-3)
        True
    """
    n = K.shape[0]
    if n != K.shape[1]:
        raise ValueError(f"K must be square, got shape {K.shape}.")
    if landmarks is not None and rank not in (None, len(landmarks)):
        raise ValueError(f"rank is {rank}, but there are {len(landmarks)} landmarks.")
    if landmarks is None:
        rank = as_count(rank, "rank", n)
    else:
        rank = as_count(len(landmarks), "The number of landmarks", n)
    d = lax.stop_gradient(K.reader.diagonal().real)
    K = dataclasses.replace(K, fixed_scale=scale_of(d))
    d /= K.scale
    wanted = cholesky_pivots(lax.stop_gradient(K), d, rank, key) if landmarks is None else landmarks
    chosen = jnp.clip(wanted, 0, n - 1)
    given_R, Ct, C = K.reader.cross(chosen, chosen)
    R = given_R / K.scale
    pivots, pivot_rows, pivot_columns = chosen, R, Ct / K.scale
    if landmarks is not None:  # in the user's order, close neighbours would lose all the digits
        order = complete_pivots(lax.stop_gradient(take(R, chosen, 1)), rank)[0]
        pivots, pivot_rows, pivot_columns = (take(X, order) for X in (chosen, R, pivot_columns))
    # Entries that were rounded to half precision are that far from semidefinite.
    eps = float(jnp.finfo(K.reader.dtype).eps)
    Fh, definite = _factor(pivot_rows, pivots, d, eps, pivot_columns)
    factors = Factors(adjoint(Fh), jnp.eye(rank, dtype=Fh.dtype), Fh)
    residual = estimate_residual(K, factors)
    found_rank = (squared_norm(Fh, 1) > 0).sum(dtype=jnp.int32)
    kind = max(K.reader.error_kind, ErrorKind.ESTIMATE)
    fit = Fit(factors, safe_sqrt(residual.loss), kind, found_rank, K.status())
    U, s, _ = tall_svd(Fh.conj(), rank)
    parts = vars(assemble(K, Choice(chosen, chosen, fit.status), C, given_R, fit))
    return with_status(
        Nystrom(**parts, eigenvectors=U, eigenvalues=s * s * K.scale),
        status_unless((chosen == wanted).all(), Status.BAD_LANDMARK),
        fit.status,
        finite_status(d, R),
        status_unless(definite, Status.NOT_DEFINITE),
    )


def _as_shift(shift: Any) -> Any:
    if not isinstance(shift, jax.core.Tracer):
        values = np.asarray(shift)
        if values.dtype.kind not in "fiu" or not ((values > 0) & (values < np.inf)).all():
            raise ValueError(f"shift must be real, finite and positive, got {shift!r}.")
    return float(shift) if isinstance(shift, int | float) else as_array(shift, "shift")


@jit
@full_precision()
def _cholesky_factor(factors: Factors) -> Array:
    return factors.left * jnp.sqrt(factors.core[..., :1, :1].real)


@jit
@full_precision()
def _solve(factors: Factors, U: Array, values: Array, shift: Array, b: Array) -> Array:
    if b.ndim == 1:
        return _solve(factors, U, values, shift, b[:, None])[..., 0]
    solve = jnp.vectorize(shifted_solve, signature="(n,k),(n,k),(k),(),(n,t)->(n,t)")
    return solve(_cholesky_factor(factors), U, values, _positive(shift, values), b)


@jit
@full_precision()
def _logdet(factors: Factors, U: Array, values: Array, shift: Array) -> Array:
    logdet = jnp.vectorize(shifted_logdet, signature="(n,k),(n,k),(k),()->()")
    return logdet(_cholesky_factor(factors), U, values, _positive(shift, values))


def _positive(shift: Array, like: Array) -> Array:
    return (shift * jnp.where((shift > 0) & (shift < jnp.inf), 1, jnp.nan)).astype(like.dtype)


def _factor(R: Array, landmarks: Array, d: Array, eps: float, Ct: Array) -> tuple[Array, Array]:
    """F with F^H F = R^H (W + shift I)^+ R, and whether K, with diagonal d, looks semidefinite.

    If K + shift I is semidefinite, no diagonal entry of the residual is below -shift. The least
    such shift measures the noise in K's entries, which an unshifted W would amplify.
    """
    slack = max(1e-2, 4 * eps**0.5) * d.max()

    def factor(R: Array, shift: Array) -> Array:
        W = take(R, landmarks, 1)
        shifted = (W + adjoint(W)) / 2 + shift * jnp.eye(len(W), dtype=W.dtype)
        return whitener(shifted, 4 * eps * take(d, landmarks) + 2 * shift, 1) @ R

    def try_shift(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        shift = state[1]
        overshoot = (squared_norm(factor(lax.stop_gradient(R), shift), 0) - d).max()
        enough = overshoot <= shift + eps**0.5 / 4 * d.max()
        return shift, jnp.maximum(4 * shift, 16 * eps * d.max()), enough

    start = 0 * slack - 1, 0 * slack, jnp.bool(False)
    shift, _, enough = xla.while_loop(lambda s: ~s[2] & (s[0] < slack / 4), try_shift, start)
    return factor(R, shift), enough & (abs(R - Ct.conj()) <= slack).all()
