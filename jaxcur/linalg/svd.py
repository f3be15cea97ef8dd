"""The SVD of small matrices, made safe under vmap, on non-finite input and in derivatives."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcur.base.numerics import adjoint, epsilon, safe_divide, scale_of
from jaxcur.base.programs import compiled
from jaxcur.base.xla import full_precision, one_at_a_time

SVD = tuple[Array, Array, Array]

# Up to this many entries, QR iteration leaves OpenBLAS's threads asleep. Once woken, they spin for
# a tenth of a second and halve the speed of XLA's products.
_ONE_THREAD = 8192


@jax.custom_jvp
def svd(M: Array) -> SVD:
    """The thin SVD M = (U * s) @ Vh of an m x n matrix, in O(m n min(m, n)) operations.

    If M is not finite, s is NaN. Derivatives leave out rotations among equal singular values.
    """

    def factor(M: Array, algorithm: lax.linalg.SvdAlgorithm | None = None) -> SVD:
        U, s, Vh = lax.linalg.svd(M, full_matrices=False, algorithm=algorithm)
        return U, s, Vh

    scale = scale_of(M)
    finite = jnp.isfinite(M).all()
    M = jnp.where(finite, M / scale, 0)  # LAPACK never returns from an Inf
    algorithm = lax.linalg.SvdAlgorithm.QR if M.size <= _ONE_THREAD else None
    on_cpu = one_at_a_time(lambda M: factor(M, algorithm))
    U, s, Vh = lax.platform_dependent(M, cpu=on_cpu, default=factor)
    return U, jnp.where(finite, s * scale, jnp.nan), Vh


def _divide_by_gaps(top: Array, s: Array) -> Array:
    """top[i, j] / (s[j]^2 - s[i]^2), or zero where rounding hides the gap."""
    gap, total = s - s[:, None], s + s[:, None]
    resolved = abs(gap) > epsilon(s) * (8 * s[0] + 64 * total)
    return safe_divide(top, jnp.where(resolved, gap * total, 0))


def significant(s: Array) -> Array:
    """Which of the decreasing singular values s stand above the rounding error of the first."""
    return s > 16 * epsilon(s) * s[0]


def rotation_tangents(P: Array, s: Array) -> tuple[Array, Array]:
    """The skew-Hermitian U^H dU and V^H dV of an SVD, given P = U^H dM V (Townsend, 2016).

    Singular values s must be near one in size. The change of phase is given to U.
    """
    inverse = safe_divide(1, jnp.where(s > epsilon(s) * s[0], s, 0))
    phase = jnp.diag(P.diagonal() - P.diagonal().conj()) * inverse / 2
    left, right = P * s, s[:, None] * P
    return _divide_by_gaps(left + adjoint(left), s) + phase, _divide_by_gaps(
        right + adjoint(right), s
    )


def svd_tangents(triplets: SVD, dM_V: Array, dMh_U: Array) -> SVD:
    """The change in a thin SVD that holds all of M's rank, given dM @ V and dM^H @ U."""
    U, values, Vh = triplets
    scale = scale_of(values)
    s, dM_V, dMh_U, V = values / scale, dM_V / scale, dMh_U / scale, adjoint(Vh)
    inverse = safe_divide(1, jnp.where(s > epsilon(s) * s[0], s, 0))
    P = adjoint(U) @ dM_V
    left, right = rotation_tangents(P, s)
    dU = U @ left + (dM_V - U @ P) * inverse
    dV = V @ right + (dMh_U - V @ adjoint(P)) * inverse
    return dU, jnp.diagonal(P).real * scale, adjoint(dV)


@svd.defjvp
@full_precision()
def _svd_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[SVD, SVD]:
    U, _, Vh = triplets = svd(*primals)
    return triplets, svd_tangents(triplets, tangents[0] @ adjoint(Vh), adjoint(tangents[0]) @ U)


@compiled("most")
def leading_projectors(M: Array, most: int, rtol: Array | float = 0) -> tuple[Array, Array]:
    """Projectors onto the left and right singular vectors of M's `most` largest singular values.

    Values up to `rtol` times the largest are left out too. First and second derivatives are exact
    if there is a gap at the cut, even where values repeat on either side of it.
    """
    (m, n), size = M.shape, max(M.shape)
    M = jnp.pad(M / scale_of(M), ((0, size - m), (0, size - n)))
    U, s, Vh = svd(lax.stop_gradient(M))
    keep = (jnp.arange(size) < most) & (s > rtol * s[0])
    kept, off_diagonal = jnp.diag(keep).astype(M.dtype), ~keep[:, None] & keep

    # D is diagonal, yet carries M's tangent. Each Newton step for the Riccati equations of its
    # two singular subspaces leaves X and Y at zero, and makes one more order of derivative exact.
    D = jnp.diag(s) + adjoint(U) @ (M - lax.stop_gradient(M)) @ adjoint(Vh)
    X = Y = jnp.zeros_like(D)
    for _ in range(2):
        F, G = D @ (kept + Y), adjoint(D) @ (kept + X)
        F, G = off_diagonal * (F - X @ F), off_diagonal * (G - Y @ G)
        X += _divide_by_gaps(F * s + s[:, None] * G, s)
        Y += _divide_by_gaps(G * s + s[:, None] * F, s)

    def projector(vectors: Array, tangent: Array) -> Array:
        basis = vectors @ (kept + tangent)
        return basis @ (kept - adjoint(tangent) @ tangent) @ adjoint(basis)

    return projector(U[:m], X), projector(adjoint(Vh)[:n], Y)
