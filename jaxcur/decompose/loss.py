"""The relative squared error of an approximation, accurate and differentiable to second order."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcur.base.checks import as_indices
from jaxcur.base.numerics import abs2, adjoint
from jaxcur.base.xla import full_precision, fused_sum, stored_transpose
from jaxcur.cores.core import Core
from jaxcur.cores.optimal import Optimal, TwoSidedFit
from jaxcur.decompose.result import Decomposition
from jaxcur.decompose.steps import Plan, fit_core
from jaxcur.linalg.factors import Factors
from jaxcur.operators.dense import Dense, as_operator
from jaxcur.operators.entry import Matrix, entry, with_status
from jaxcur.operators.operator import Operator
from jaxcur.operators.residual import measure_residual
from jaxcur.select.selector import Choice, Selector


def _as_factors(approx: Any, name: str, shape: tuple[int, ...]) -> Factors:
    factors = approx.factors if isinstance(approx, Decomposition) else approx
    if not isinstance(factors, Factors):
        raise TypeError(f"{name} must be a CUR, an Interpolative or Factors, got {type(approx)}.")
    if factors.shape != shape:
        raise ValueError(f"{name} has shape {factors.shape}, but A has shape {shape}.")
    return factors


@entry(batched=("approx",), approx=_as_factors)
def reconstruction_loss(A: Matrix, approx: Decomposition | Factors) -> Array:
    """||A - approx||_F^2 / ||A||_F^2. Where A is zero, the denominator is taken as 1.

    It is accurate down to rounding level, and its value needs no m x n temporary. If both sides
    exceed 1024, it is estimated from probes for an operator, and for a sparse matrix where the
    error is too small for the exact formula.

    Args:
        A: a matrix of shape (..., m, n).
        approx: a `CUR`, an `Interpolative`, or their `factors`. To train it, pass the factors.

    Returns:
        One value for each matrix of a batch.

    Raises:
        ValueError: if the shapes differ, or A is not finite. Under a trace, the latter gives NaN.

    Examples:
        >>> from jaxcur import cur
        >>> A = jnp.diag(jnp.array([2.0, 1.0]))
        >>> round(float(reconstruction_loss(A, cur(A, 1))), 4)
        0.2
    """
    return with_status(_loss(A, _as_factors(approx, "approx", A.shape)), A.status())


@entry()
def cur_loss(
    A: Matrix,
    rank: int,
    key: Array | None = None,
    *,
    method: str | Selector = "auto",
    core: str | Core | None = None,
    n_cols: int | None = None,
    n_rows: int | None = None,
) -> Array:
    """The `reconstruction_loss` of A's own `cur`.

    Derivatives are exact at the chosen indices while C and R have full numerical rank. Elsewhere
    they are finite, and hold the rank fixed.

    Args:
        A: a matrix of shape (..., m, n).
        rank, key, method, core, n_cols, n_rows: as in `cur`.

    Returns:
        One value for each matrix of a batch.

    Raises:
        ValueError: as `cur` does. Under a trace, a failure gives NaN.

    Examples:
        >>> gradient = jax.grad(cur_loss)(jnp.diag(jnp.array([2.0, 1.0])), 1)
        >>> [round(x, 4) for x in gradient.diagonal().tolist()]
        [-0.16, 0.32]
    """
    plan = Plan.of(A, rank, key, method, core, n_cols, n_rows)
    (A, choice), core = plan.choose(A, key), plan.core
    plain = isinstance(core, Optimal) and core.ridge is None and not core.truncate
    if plain and isinstance(A.reader, Dense):
        return with_status(_optimal_loss(A.reader.array, choice), choice.status, A.status())
    d = fit_core(A, choice, core, rank, key)
    return with_status(_loss(A, d.factors), choice.status, d.status, A.status())


@entry(batched=("rows", "cols"), rows=as_indices, cols=as_indices)
def loss_at_indices(A: Matrix, rows: Array, cols: Array) -> Array:
    """`cur_loss` of an array with the optimal core, at indices known to be in range."""
    return with_status(_optimal_loss(A.reader.array, Choice(rows, cols, A.status())), A.status())


def _loss(A: Operator, factors: Factors) -> Array:
    scaled = Factors(factors.left, factors.core / A.scale, factors.right)
    return measure_residual(A, scaled, precise=True).loss


@jax.custom_jvp
def _optimal_loss(array: Array, choice: Choice) -> Array:
    A = as_operator(array)
    return measure_residual(A, TwoSidedFit.of(A, choice.cross(A)).factors).loss


@_optimal_loss.defjvp
@full_precision()
def _optimal_loss_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """With E = A - C U R, half the change in ||E||^2 is <E, dA - dC U R - C U dR>.

    U is optimal, so its own change drops out and no factorisation is differentiated.
    """
    array, choice = primals
    A = as_operator(array)
    (Qc, Wc, _), (Qr, Wr, _), M = TwoSidedFit.of(A, choice.cross(A))
    total = jnp.where(A.energies.total == 0, 1, A.energies.total)

    # E (U R)^H transposed, and (C U)^H E, for U = Wc^T M Wr. They need E only in the two bases.
    on_columns = adjoint(Wc) @ M.conj() @ (A.T.coordinates(Qr) - M.T @ Qc)
    on_rows = adjoint(M @ Wr) @ (A.coordinates(Qc) - M @ Qr)
    E = array / A.scale - stored_transpose(Qc) @ (M @ Qr)
    loss = fused_sum(abs2(E), 1).sum() / total
    weight = 2 / total * (1 / A.scale)
    gradient = weight * (E - array * (loss / A.scale))
    gradient = gradient.at[choice.rows].add(-weight * on_rows)
    # On a tall A, a CPU scatters single entries in half the time of whole columns.
    gradient = gradient.at[jnp.arange(len(E))[:, None], choice.cols].add(-weight * on_columns.T)
    return loss, (gradient.conj() * tangents[0]).real.sum()
