"""Greedy pivots of a positive semidefinite P = F^H F + diag(p), whose eigenvalues are moderate.

Column j lowers the trace of P's Schur complement by its gain, (P^2)_jj / P_jj. A round takes a
block of columns that have nearly the largest gain and are nearly orthogonal, and eliminates them by
one step of block Cholesky. So many pivots take about seven rounds of products, however many there
are. A few are taken one at a time. Filtering a block in this way is from
Dong, Chen, Martinsson and Pearce (2024).
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxcur.base import xla
from jaxcur.base.numerics import abs2, adjoint, real_dot, safe_divide, squared_norm
from jaxcur.base.xla import argmax, diagonal, row_products, take, thin_product
from jaxcur.linalg.cholesky import inverse_factor
from jaxcur.linalg.random import order_sample, random_uniform

_SINGLY = 64  # up to this many pivots, single ones are as quick, and take less time to compile
_ROUNDS = 6  # if every block is accepted whole
_POOL = 8  # candidates for each place in a block
_ACCEPT = 0.6  # the share of the best gain that a column must keep, given those before it
_JITTER = 0.03  # relative noise in the gains, so that a pool is not filled by one column's copies
_SHIFT = 3e-4  # added to P_jj, relative to its first value, so that rounding cannot win a pick
_PER_PICK = 16  # candidates, so that a sample lacks a given direction once in e^16 tries


def sample_size(n: int, picks: int) -> int:
    """How many of n candidates give nearly as good a choice as all of them."""
    return max(_PER_PICK * picks, 8 * math.isqrt(n), 256)


def sample(leverage: Array, size: int) -> tuple[Array, Array]:
    """Distinct indices, drawn in proportion to leverage, and how many alike each stands for.

    This is priority sampling (Duffield, Lund and Thorup, 2007). It never misses a high leverage.
    """
    uniform = abs(random_uniform(None, 4, leverage.shape, leverage.dtype))
    drawn, priorities = order_sample(leverage, uniform, size)
    return drawn, jnp.maximum(safe_divide(priorities.min(), take(leverage, drawn)), 1)


class _Schur(NamedTuple):
    """The Schur complement F^H M F + diag(p), whose square is F^H G F plus terms in p."""

    MG: Array  # M and G, stacked
    of_square: Array  # the diagonal of the square, or -inf at a chosen column
    of_projector: Array  # the diagonal, plus the shift

    @property
    def gains(self) -> Array:
        return self.of_square / abs(self.of_projector)


def greedy_pivots(F: Array, p: Array, count: int, target: Array | None = None) -> Array:
    """`count` distinct columns of a d x n matrix F, in O(d^2 n) operations.

    With a `target`, they lower the squared residual of its columns, which share F's coordinates.
    Then p is only noise, and explaining it gains nothing.
    """
    G = row_products(F, F) if target is None else row_products(target, target)
    leverage, size = squared_norm(F, 0) + p, max(sample_size(len(p), count), 2048)
    shift = _SHIFT * (leverage + leverage.mean()) + 1e-30
    if len(p) <= 1.5 * size:
        return _in_rounds(F, G, p, shift, count, target is None)
    drawn, _ = sample(leverage, size)
    F, p, shift = take(F, drawn, 1), take(p, drawn), take(shift, drawn)
    return take(drawn, _in_rounds(F, G, p, shift, count, target is None))


def _in_rounds(F: Array, G: Array, p: Array, shift: Array, count: int, explains_p: bool) -> Array:
    (d, n), credited, block = F.shape, p * explains_p, -(-count // _ROUNDS)
    lengths, places = squared_norm(F, 0), jnp.arange(block)

    def eliminated(S: _Schur, u: Array, t: Array, K: Array, taken: Array) -> _Schur:
        """For the columns f and W^H W = P_JJ^-1: u = W f^H M, t = W f^H G, and K = t f W^H."""
        v = t - K @ u / 2
        z, y = jnp.split(thin_product(jnp.concatenate([u, v]), F), 2)
        change = adjoint(u) @ v
        return _Schur(
            S.MG - jnp.concatenate([adjoint(u) @ u, change + adjoint(change)]),
            jnp.where(taken, -jnp.inf, S.of_square - 2 * real_dot(z, y + credited * z)),
            S.of_projector - squared_norm(z, 0),
        )

    def add_one(S: _Schur, _: None) -> tuple[_Schur, Array]:
        j = argmax(S.gains)
        f = take(F, j, 1)
        rows = (S.MG @ f).conj().reshape(2, d)
        pivot, K = (rows @ f).real
        pivot += take(p, j)
        w = jnp.where(pivot > abs(take(S.of_projector, j)) / 32, lax.rsqrt(pivot), 0)
        K = (K * w * w).astype(F.dtype).reshape(1, 1)
        return eliminated(S, w * rows[:1], w * rows[1:], K, jnp.arange(n) == j), j

    def add_block(state: tuple[_Schur, Array, Array]) -> tuple[_Schur, Array, Array]:
        S, chosen, found = state
        pool, merit = _pool(S.gains, min(_POOL * block, n), found)
        f, norms = take(F, pool, 1), abs(take(S.of_projector, pool))
        H = adjoint(f) @ (S.MG[:d] @ f)
        picks, merit = _best(merit, abs2(H) / norms / norms[:, None], block)
        J, f, norms = take(pool, picks), take(f, picks, 1), take(norms, picks)
        W = inverse_factor(take(take(H, picks), picks, 1) + jnp.diag(take(p + shift / 8, J)))

        # The block ends where a column has lost too much to those before it. But once even the
        # best column is in the span of the chosen ones, any others will do.
        spent = norms[0] < 2 * take(shift, J[0])
        good = (merit > _ACCEPT * diagonal(W) ** 2 * norms) | (places == 0) | spent & (merit > 0)
        accepted = (places < jnp.where(good, block, places).min()) & (found + places < count)
        W = jnp.where(accepted[:, None] & jnp.isfinite(W), W, 0)
        fW = f @ adjoint(W)
        u, t = jnp.split(adjoint(S.MG @ fW), 2, axis=1)
        taken = jnp.zeros(n, bool).at[J].set(accepted)
        chosen = lax.dynamic_update_slice_in_dim(chosen, J, found, 0)
        return eliminated(S, u, t, t @ fW, taken), chosen, found + accepted.sum(dtype=jnp.int32)

    S = _Schur(
        jnp.concatenate([jnp.eye(d, dtype=F.dtype), G]),
        real_dot(F, G @ F) + (2 * lengths + p) * credited,
        lengths + p + shift,
    )
    if count <= _SINGLY:
        return xla.scan(add_one, S, length=count)[1]
    start = S, jnp.zeros(count + block, jnp.int32), jnp.int32(0)
    return xla.while_loop(lambda state: state[2] < count, add_block, start)[1][:count]


def _pool(gains: Array, size: int, draw: Array) -> tuple[Array, Array]:
    """The best column in each of `size` interleaved groups, and its share of the largest gain."""
    n, top = len(gains), gains.max()
    merit = jnp.where(gains == -jnp.inf, 0, jnp.fmax(safe_divide(gains, abs(top)), 1e-6))
    jitter = _JITTER * abs(random_uniform(None, 16 + 64 * draw, (n,), gains.dtype))
    noisy = jnp.where(merit > 1 - 1e-5, 2, merit) * (1 - jitter)
    groups = jnp.pad(noisy, (0, -n % size), constant_values=-1).reshape(-1, size)
    pool = groups.argmax(0).astype(jnp.int32) * size + jnp.arange(size, dtype=jnp.int32)
    return pool, take(merit, pool)


def _best(merit: Array, correlations: Array, count: int) -> tuple[Array, Array]:
    """The best few, each discounted by its largest squared correlation with a better one."""
    position = jnp.arange(len(merit))

    def ahead(x: Array) -> Array:
        return (x > x[:, None]) | (x == x[:, None]) & (position < position[:, None])

    merit *= jnp.fmax(1 - jnp.where(ahead(merit), correlations, 0).max(1), 1e-3)
    picks = (position * (ahead(merit).sum(1) == jnp.arange(count)[:, None])).sum(1, dtype=jnp.int32)
    return picks, take(merit, picks)
