"""Linear algebra on one product left @ core @ right, in O((m + n) k^2) operations.

The factors may have any scale and any rank. Those of a sum are often dependent.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcur.base.numerics import adjoint, safe_divide, safe_sqrt, scale_of, squared_norm
from jaxcur.base.xla import full_precision, row_products
from jaxcur.linalg.orthonormal import completed, orthonormalize
from jaxcur.linalg.svd import SVD, significant, svd, svd_tangents

Product = tuple[Array, Array, Array]


def balanced(left: Array, core: Array, right: Array) -> Product:
    """The same product, with all of its scale in the core. The powers of two change no digit."""
    down, across = jax.vmap(scale_of, 1)(left), jax.vmap(scale_of)(right)
    return left / down, core * down[:, None] * across, right / across[:, None]


def _span(X: Array, complete: bool) -> tuple[Array, Array]:
    """Orthonormal rows Q, no more of them than fit, and T with X = T Q."""
    if len(X) >= X.shape[1]:
        return jnp.eye(X.shape[1], dtype=X.dtype), X
    Q = orthonormalize(X).vectors
    Q = completed(Q) if complete else Q
    return Q, row_products(X, Q)


def in_orthonormal_bases(left: Array, core: Array, right: Array, complete: bool = False) -> Product:
    """The same product, between orthonormal vectors. Unless `complete`, spare ones are zero."""
    left, core, right = balanced(left, core, right)
    (Ql, Tl), (Qr, Tr) = _span(left.T, complete), _span(right, complete)
    return Ql.T, Tl.T @ core @ Tr, Qr


def frobenius_norm(left: Array, core: Array, right: Array) -> Array:
    """No Gram matrices are multiplied, so the norm of a small difference keeps its digits."""
    M = in_orthonormal_bases(left, core, right)[1]
    scale = scale_of(M)
    return safe_sqrt(squared_norm(M / scale)) * scale


@jax.custom_jvp
def product_svd(left: Array, core: Array, right: Array) -> SVD:
    """The thin SVD. Its derivative needs only the product's, so dependent factors do no harm."""
    Ql, M, Qr = in_orthonormal_bases(left, core, right, complete=True)
    U, s, Vh = svd(M)
    return Ql @ U, s, Vh @ Qr


@product_svd.defjvp
@full_precision()
def _product_svd_jvp(primals: Any, tangents: Any) -> tuple[SVD, SVD]:
    U, _, Vh = triplets = product_svd(*primals)

    def products(left: Array, core: Array, right: Array) -> tuple[Array, Array]:
        left, core, right = balanced(left, core, right)
        return left @ (core @ row_products(right, Vh)), adjoint(adjoint(U) @ left @ core @ right)

    return triplets, svd_tangents(triplets, *jax.jvp(products, primals, tangents)[1])


def _between(U: Array, product: Product, Vh: Array) -> Array:
    """U^H A V. Unlike diag(s), it has the right derivative where singular values repeat."""
    left, core, right = balanced(*product)
    return (adjoint(U) @ left) @ core @ row_products(right, Vh)


def truncated(left: Array, core: Array, right: Array, rank: int) -> Product:
    """The best approximation of this rank, between its singular vectors."""
    U, _, Vh = product_svd(left, core, right)
    return U[:, :rank], _between(U[:, :rank], (left, core, right), Vh[:rank]), Vh[:rank]


def least_squares(left: Array, core: Array, right: Array, B: Array, rtol: Any) -> Array:
    """A^+ B, without the singular values up to `rtol` times the largest, or up to rounding."""
    U, s, Vh = product_svd(left, core, right)
    s, scale = lax.stop_gradient(s), scale_of(s)
    kept = significant(s) if rtol is None else s > rtol * s[0]
    inverse = safe_divide(kept, s / scale)[:, None]
    # E is zero, but carries the tangent. Each term of the Neumann series makes one order exact.
    M = _between(U, (left, core, right), Vh) / scale
    E, first = M - lax.stop_gradient(M), inverse * (adjoint(U) @ B)
    return adjoint(Vh) @ (first - inverse * (E @ (first - inverse * (E @ first)))) / scale


def entries_at(left: Array, core: Array, right: Array, i: Array, j: Array) -> Array:
    """A[i, j] by NumPy's rules, or NaN out of range. The core is applied where that costs least."""

    def picked(X: Array, indices: Array) -> Array:
        return X.at[indices].get(mode="fill", fill_value=jnp.nan)

    if min(j.size, right.shape[1]) < min(i.size, len(left)):
        return entries_at(right.T, core.T, left.T, j, i)
    rows = picked(left, i) @ core if i.size < len(left) else picked(left @ core, i)
    return jnp.einsum("...k,...k->...", rows, picked(right.T, j))


def tail_norms(squares: Array) -> Array:
    """The square roots of the sums from the first term on, from the second on, and so on."""
    return safe_sqrt(jnp.cumsum(squares[::-1])[::-1])
