"""Greedy selection on the ridge projector, in blocks.

Let K = A^H A and P = K (K + ridge I)^-1. If the remaining columns were drawn from the determinantal
process with kernel P, the expected squared error would be `ridge` times the trace of P's Schur
complement on the columns chosen so far. Each step takes the column that lowers that trace most, by
(P^2)_jj / P_jj. A large ridge gives plain greedy selection, which wins on slow decay, and a small
one approaches Osinsky's rule, which wins on fast decay. A ridge at the level of the tail does both.

P's eigenvalues lie in [0, 1] however A is conditioned, so its entries can be downdated safely. That
lets several steps run on a shortlist before all scores are brought up to date by one product.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxcur.base.pytree import pytree
from jaxcur.linalg.basics import adjoint, argmax, energy, even_blocks, squared, take
from jaxcur.select.projected import ProjectedSelector
from jaxcur.sketch.projection import Projection

_RIDGE = 2  # times the tail's energy per chosen column; the error varies little from 1 to 10
_SHORTLIST = 64
_BLOCK = 16
_GOOD_ENOUGH = 0.8  # a round ends once its best gain falls below this share of the best left out
_BLUR = 1e-3  # added to P_jj, relative to its first value, so that rounding cannot win a pick


@pytree
class RidgeGreedy(ProjectedSelector):
    """Greedy selection that looks ahead to the columns still to come. It needs no SVD."""

    def pick(self, columns: Projection, count: int) -> Array:
        tail = columns.tail(count)
        F, p = columns.ridge_projector(jnp.where(tail > 0, _RIDGE * tail / count, 1))
        G = F @ adjoint(F)
        inside = energy(F, 0)
        norms = (F.conj() * (G @ F)).real.sum(0) + (2 * inside + p) * p
        diagonal = inside + p
        blurred = diagonal + _BLUR * (diagonal + diagonal.mean())
        if len(p) <= max(_SHORTLIST, count):
            K, H = _kernels(F, F, G @ F, p)
            return _steps(K, H, norms, blurred, jnp.ones(len(p), bool), -1, count).picks
        return _in_rounds(F, p, G, norms, blurred, count)


class _Block(NamedTuple):
    """The steps of one round. Row t of `weights` combines P's columns into Cholesky vector t."""

    picks: Array
    weights: Array
    count: Array


def _gains(norms: Array, diagonal: Array, free: Array) -> Array:
    return jnp.where(free, jnp.maximum(norms, 0) / (abs(diagonal) + 1e-30), -1)


def _kernels(F: Array, NF: Array, GNF: Array, p: Array) -> tuple[Array, Array]:
    """P and P^2 among some columns, for P = F^H N F + diag(p) and G = F F^H."""
    inside = adjoint(NF) @ F
    return inside + jnp.diag(p), adjoint(NF) @ GNF + inside * (p + p[:, None]) + jnp.diag(p * p)


def _steps(
    K: Array, H: Array, norms: Array, diagonal: Array, free: Array, least: Array | float, count: int
) -> _Block:
    """Up to `count` steps among the columns on which P is K and P^2 is H.

    A step turns K into K - z^H z and H into H - z^H y - y^H z. Only the vectors are stored, and
    only the row of each pick is brought up to date.
    """
    size = len(K)
    position = jnp.arange(size)

    def step(t: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        Z, Y, norms, diagonal, free, picks = state
        gains = _gains(norms, diagonal, free)
        j = argmax(gains)
        accepted = (take(gains, j) >= least) | (t == 0)
        z_j, y_j = take(Z, j, 1).conj(), take(Y, j, 1).conj()
        k_row = jnp.concatenate([take(K, j), position == j]) - z_j @ Z
        h_row = take(H, j) - z_j @ Y - y_j @ Z[:, :size]
        pivot = take(k_row, j).real
        usable = accepted & (pivot > _BLUR * take(diagonal, j))
        scale = jnp.where(usable, lax.rsqrt(pivot), 0)
        z = k_row * scale
        y = (h_row - take(h_row, j) * scale / 2 * z[:size]) * scale
        return (
            Z.at[t].set(z),
            Y.at[t].set(y),
            norms - 2 * (z[:size].conj() * y).real,
            diagonal - squared(z[:size]),
            free & ~(accepted & (position == j)),
            picks.at[t].set(jnp.where(accepted, j, -1)),
        )

    Z, Y = jnp.zeros((count, 2 * size), K.dtype), jnp.zeros((count, size), K.dtype)
    Z, *_, picks = lax.fori_loop(
        0, count, step, (Z, Y, norms, diagonal, free, jnp.zeros(count, jnp.int32))
    )
    return _Block(picks, Z[:, size:], jnp.sum(picks >= 0, dtype=jnp.int32))


class _Rounds(NamedTuple):
    """Among free columns, the Schur complement is P = F^H N F + diag(p), and G = F F^H."""

    N: Array
    G: Array
    norms: Array
    diagonal: Array
    free: Array
    chosen: Array
    done: Array


def _in_rounds(F: Array, p: Array, G: Array, norms: Array, diagonal: Array, count: int) -> Array:
    n, (_, block) = len(p), even_blocks(count, _BLOCK)

    def one_round(state: _Rounds) -> _Rounds:
        N, G, norms, diagonal, free, chosen, done = state
        gains, listed = lax.top_k(_gains(norms, diagonal, free), _SHORTLIST)
        F_listed, p_listed = take(F, listed, 1), take(p, listed)
        NF = N @ F_listed
        GNF = G @ NF
        K, H = _kernels(F_listed, NF, GNF, p_listed)
        least = _GOOD_ENOUGH * jnp.maximum(gains.min(), 0)
        picks, weights, found = _steps(
            K, H, take(norms, listed), take(diagonal, listed), take(free, listed), least, block
        )

        # The block's z and y over all columns are U F and V F + p z.
        U = weights @ adjoint(NF)
        V = (
            weights @ adjoint(GNF) @ N
            + (weights * p_listed) @ adjoint(NF)
            - weights @ H @ adjoint(weights) @ U / 2
        )
        Z, Y = jnp.split(jnp.concatenate([U, V]) @ F, 2)
        explained = energy(Z, 0)
        indices = jnp.where(picks >= 0, take(listed, jnp.maximum(picks, 0)), n)
        taken = take(F_listed, jnp.maximum(picks, 0), 1) * (picks >= 0)
        return _Rounds(
            N - adjoint(U) @ U,
            G - taken @ adjoint(taken),
            norms - 2 * ((Z.conj() * Y).real.sum(0) + p * explained),
            diagonal - explained,
            free.at[indices].set(False, mode="drop"),
            lax.dynamic_update_slice(chosen, indices, (done,)),
            done + found,
        )

    start = _Rounds(
        jnp.eye(len(F), dtype=F.dtype),
        G,
        norms,
        diagonal,
        jnp.ones(n, bool),
        jnp.zeros(count + block, jnp.int32),
        jnp.int32(0),
    )
    return lax.while_loop(lambda state: state.done < count, one_round, start).chosen[:count]
