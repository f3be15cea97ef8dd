"""`cur_loss` as a regulariser, with its indices reused over many steps."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcur.base.checks import as_array, as_count
from jaxcur.base.programs import jit
from jaxcur.base.pytree import pytree, static
from jaxcur.decompose.cur import cur
from jaxcur.decompose.loss import loss_at_indices
from jaxcur.nn.names import named_leaves


@pytree
class LowRankPenalty:
    """The penalty sum ||W - C U R||_F^2 / ||W||_F^2. Carry it beside the optimizer's state.

    In every method, `weights` is a matrix or a pytree of matrices, such as a list of kernels.

    Attributes:
        indices: the rows and columns selected from each matrix.
        age: the number of steps since they were selected.
        rank: the number of rows, and of columns.
        refresh_every: the number of steps between selections.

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
        """Select the first rows and columns.

        Args:
            weights: the matrices to regularise.
            rank: the rank toward which each is pulled.
            refresh_every: the number of steps between selections.

        Returns:
            The penalty's initial state.

        Raises:
            ValueError: if a leaf is not a finite matrix, or `rank` is out of its range.
        """
        for name, W in named_leaves(weights).items():
            if jnp.ndim(W) < 2:
                raise ValueError(f"weights must hold only matrices, but {name!r} is not one.")
            as_count(rank, f"rank, for {name or 'weights'},", min(W.shape[-2:]))
        every = as_count(refresh_every, "refresh_every")
        return cls(_select(_matrices(weights), rank, None), jnp.int32(0), rank, every)

    def loss(self, weights: Any) -> Array:
        """Return the sum of the matrices' relative squared errors at the current indices."""
        pairs = zip(_matrices(weights), self.indices, strict=True)
        return jnp.stack([loss_at_indices(W, *indices).sum() for W, indices in pairs]).sum()

    def update(self, weights: Any) -> LowRankPenalty:
        """Return the state one step later, whose indices are reviewed every `refresh_every` steps.

        They are a warm start for `cur`, so they stay while they serve, and the loss seldom jumps.
        """
        return _update(self, _matrices(weights))


@jit
def _update(old: LowRankPenalty, matrices: list[Array]) -> LowRankPenalty:
    age = (old.age + 1) % old.refresh_every
    indices = lax.cond(
        age == 0, lambda: _select(matrices, old.rank, old.indices), lambda: old.indices
    )
    return LowRankPenalty(indices, age, old.rank, old.refresh_every)


def _matrices(weights: Any) -> list[Array]:
    return [as_array(W, "weights") for W in jax.tree.leaves(weights)]


def _select(matrices: list[Array], rank: int, starts: Any) -> list[tuple[Array, Array]]:
    pairs = zip(matrices, starts or [None] * len(matrices), strict=True)
    return [(d.rows, d.cols) for d in (cur(W, rank, start=start) for W, start in pairs)]
