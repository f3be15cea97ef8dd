"""Greedy selection on the ridge projector.

Let K = A^H A and P = K (K + ridge I)^-1. If the remaining columns were drawn from the determinantal
process with kernel P, the expected squared error would be `ridge` times the trace of P's Schur
complement on the columns chosen so far. Each step takes the column that lowers that trace most, by
(P^2)_jj / P_jj. A large ridge gives plain greedy selection, which wins on slow decay, and a small
one approaches Osinsky's rule, which wins on fast decay. A ridge at the level of the tail does both.

P's eigenvalues lie in [0, 1] however A is conditioned, so its entries can be downdated safely, and
a step reads the candidates only once.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcur.base import loops
from jaxcur.base.noise import random_uniform
from jaxcur.base.pytree import pytree
from jaxcur.linalg.basics import (
    adjoint,
    argmax,
    energy,
    even_blocks,
    inner,
    put,
    skinny_product,
    take,
)
from jaxcur.select.projected import ProjectedSelector
from jaxcur.sketch.projection import Projection

_RIDGE = 3  # times the tail's energy per chosen column; the error varies little from 2 to 10
_GAP_SHARE = 0.3  # the energies along rough directions overstate the smallest singular values
_BLUR = 3e-4  # added to P_jj, relative to its first value, so that rounding cannot win a pick
_POOL = 2048  # the fewest candidates that a wide matrix is thinned to
_RUN = 32  # steps between looks at the gains; on a GPU, each look waits for the host
_SPENT = 0.1  # a pool is drawn again once its best gain falls to this share of its first


@pytree
class RidgeGreedy(ProjectedSelector):
    """Greedy selection that looks ahead to the columns still to come. It needs no SVD."""

    def pick(self, columns: Projection, count: int) -> Array:
        F, p = columns.ridge_projector(_ridge(columns, count))
        G, n = F @ adjoint(F), len(p)
        history = jnp.zeros((count, 2, len(F)), F.dtype)
        pool_size = max(_POOL, n // 16, 4 * count)
        if 2 * n > 3 * pool_size and F.size > 2**19:
            return _pick_from_pools(F, p, G, history, pool_size)

        pool = _Pool(F, G @ F, p)

        def step(state: tuple[Array, _Scores], t: Array) -> tuple[tuple[Array, _Scores], Array]:
            history, scores, j = pool.step(t, *state)
            return (history, scores), j

        return loops.scan(step, (history, pool.first_scores()), jnp.arange(count))[1]


def _ridge(columns: Projection, count: int) -> Array:
    """A ridge at which the process draws no more than `count` columns on average.

    Across a gap in the spectrum, that is where the tail's share of the trace of P equals what the
    head lacks. Any less, and picks would be spent on noise.
    """
    tail = columns.tail(count)
    across_gap = jnp.sqrt(tail / (1 / columns.by_direction[:count]).sum())
    return jnp.where(tail > 0, jnp.maximum(_RIDGE * tail / count, _GAP_SHARE * across_gap), 1)


class _Scores(NamedTuple):
    """The diagonals of P^2 and P, now. The former is -inf at the columns already chosen."""

    of_square: Array
    of_projector: Array

    def gains(self) -> Array:
        return self.of_square / abs(self.of_projector)


class _Pool(NamedTuple):
    """Candidates, with P = F^H F + diag(p) and GF = G F for the Gram matrix G of all of F.

    A step takes u u^H from the identity between F^H and F, and u v^H + v u^H from G. The history
    holds each step's u^H and v^H, and is applied only to the column being picked.
    """

    F: Array
    GF: Array
    p: Array

    def first_scores(self) -> _Scores:
        inside = energy(self.F, 0)
        leverage = inside + self.p
        blur = _BLUR * (leverage + leverage.mean()) + 1e-30
        return _Scores(inner(self.F, self.GF) + (inside + leverage) * self.p, leverage + blur)

    def downdated(self, scores: _Scores, both: Array) -> _Scores:
        """After some steps, given as their part of the history times F."""
        z, y = both[:, 0], both[:, 1]
        return _Scores(
            scores.of_square - 2 * inner(z, y + self.p * z), scores.of_projector - energy(z, 0)
        )

    def step(self, t: Array, history: Array, scores: _Scores) -> tuple[Array, _Scores, Array]:
        j = argmax(scores.gains())
        f = take(self.F, j, 1)
        along = (history.reshape(-1, len(f)) @ f).conj().reshape(-1, 2)
        weights = jnp.stack([along * np.array([1, 0], np.int8), along[:, ::-1]])
        rows = jnp.stack([f, take(self.GF, j, 1)]).conj()
        rows -= skinny_product(weights.reshape(2, -1), history.reshape(-1, len(f)))
        inside, inside_square = (rows @ f).real
        pivot = inside + take(self.p, j)
        usable = pivot > take(scores.of_projector, j) / 32
        scale = jnp.where(usable, lax.rsqrt(pivot), 0)
        u = rows[0] * scale
        pair = jnp.stack([u, (rows[1] - inside_square * scale / 2 * u) * scale])
        of_square, of_projector = self.downdated(scores, skinny_product(pair, self.F)[None])
        of_square = jnp.where(jnp.arange(len(self.p)) == j, -jnp.inf, of_square)
        return put(history, t, pair), _Scores(of_square, of_projector), j


def _pick_from_pools(F: Array, p: Array, G: Array, history: Array, size: int) -> Array:
    """Step within a sample of the columns, drawn by leverage. One pool almost always lasts."""
    count, n = len(history), len(p)
    _, run_length = even_blocks(count, _RUN)
    history = jnp.pad(history, ((0, run_length - 1), (0, 0), (0, 0)))  # a run may overshoot
    luck = abs(random_uniform(None, 4, (n,), p.dtype)) + 1e-9
    first_leverage = energy(F, 0) + p

    def use_pool(outer: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        history, chosen, first = outer
        leverage = lax.cond(
            first == 0,
            lambda: first_leverage,
            lambda: abs(first_leverage - energy(history[:, 0] @ F, 0)),
        )
        priority = (leverage / luck).astype(jnp.float32).at[chosen].set(-1, mode="drop")
        priority, members = lax.top_k(priority, size)
        F_pool = take(F, members, 1)
        pool = _Pool(F_pool, G @ F_pool, take(p, members))
        of_square, of_projector = lax.cond(
            first == 0,
            lambda scores: scores,
            lambda scores: pool.downdated(scores, history @ F_pool),
            pool.first_scores(),
        )
        scores = _Scores(jnp.where(priority < 0, -jnp.inf, of_square), of_projector)
        spent = _SPENT * scores.gains().max()

        def step(state: tuple[Array, _Scores], t: Array) -> Any:
            history, scores, j = pool.step(t, *state)
            return (history, scores), (take(members, j), state[1].gains().max())

        def run(state: tuple[Array, _Scores, Array, Array, Array]) -> Any:
            history, scores, chosen, t, _ = state
            slots = t + jnp.arange(run_length, dtype=jnp.int32)
            (history, scores), (picks, gains) = loops.scan(step, (history, scores), slots)
            exhausted = (gains < spent) & (spent > _BLUR) & (slots > first)
            end = jnp.where(exhausted, slots, t + run_length).min()
            return history, scores, chosen.at[slots].set(picks), end, exhausted.any()

        history, _, chosen, done, _ = loops.while_loop(
            lambda state: (state[3] < count) & ~state[4],
            run,
            (history, scores, chosen, first, jnp.bool_(False)),
        )
        # Forget what the last run picked after the pool was spent.
        valid = jnp.arange(len(history)) < done
        return jnp.where(valid[:, None, None], history, 0), jnp.where(valid, chosen, n), done

    start = history, jnp.full(len(history), n, jnp.int32), jnp.int32(0)
    return loops.while_loop(lambda outer: outer[2] < count, use_pool, start)[1][:count]
