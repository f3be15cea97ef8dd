"""`cur_loss` as a regulariser, with its indices reused over many steps."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcur.base.checks import as_count
from jaxcur.base.pytree import pytree, static
from jaxcur.decompose.cur import cur
from jaxcur.decompose.loss import loss_at_indices
from jaxcur.nn.names import named_leaves


@pytree
class LowRankPenalty:
    """Pulls weights toward their CUR of a given rank. Carry it beside the optimizer's state.

    `weights` is always a matrix or a pytree of them, such as a list of kernels.

    Examples:
        >>> W = jnp.diag(jnp.array([2.0, 1.0]))
        >>> penalty = LowRankPenalty.init(W, rank=1, refresh_every=50)
        >>> round(float(penalty.loss(W)), 4)
        0.2
        >>> penalty = penalty.update(W)     # once a step, outside the gradient
    """

    indices: list[tuple[Array, Array]]
    age: Array
    rank: int = static()
    refresh_every: int = static()

    @classmethod
    def init(cls, weights: Any, rank: int, *, refresh_every: int = 20) -> LowRankPenalty:
        for name, W in named_leaves(weights).items():
            if jnp.ndim(W) < 2:
                raise ValueError(f"weights must hold only matrices, but {name!r} is not one.")
            as_count(rank, f"rank, for {name or 'weights'},", min(W.shape[-2:]))
        every = as_count(refresh_every, "refresh_every")
        return cls(_choose(weights, rank), jnp.int32(0), rank, every)

    def loss(self, weights: Any) -> Array:
        """The sum of the matrices' relative squared errors, at the indices now held."""
        pairs = zip(jax.tree.leaves(weights), self.indices, strict=True)
        return jnp.stack([loss_at_indices(W, *indices).sum() for W, indices in pairs]).sum()

    @jax.jit
    def update(self, weights: Any) -> LowRankPenalty:
        """Count a step, and on every `refresh_every`th choose the indices again."""
        age = (self.age + 1) % self.refresh_every
        indices = lax.cond(age == 0, lambda: _choose(weights, self.rank), lambda: self.indices)
        return LowRankPenalty(indices, age, self.rank, self.refresh_every)


def _choose(weights: Any, rank: int) -> list[tuple[Array, Array]]:
    return [(d.rows, d.cols) for d in (cur(W, rank) for W in jax.tree.leaves(weights))]
