"""Columns chosen by a task's loss, through a relaxation that hardens as it cools."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxcur.base import loops
from jaxcur.base.pytree import pytree
from jaxcur.decompose.selection import select_columns
from jaxcur.nn.matrix import as_weight


@pytree
class SoftSelector:
    """Each of `count` slots holds a distribution over the columns, given by a row of `logits`.

    The slots draw in turn from what the earlier ones left, so no two settle on one column.

    Examples:
        >>> X = jnp.diag(jnp.array([1.0, 9.0, 5.0, 0.5]))
        >>> selector = SoftSelector.init(X, 2)
        >>> selector.apply(X, temperature=1.0, key=jax.random.key(0)).shape
        (4, 2)
        >>> sorted(selector.indices().tolist())
        [1, 2]
    """

    logits: Array

    @classmethod
    def init(cls, X: ArrayLike, count: int) -> SoftSelector:
        """Lean toward the pivoted columns of X, which has a sample in each row."""
        X = as_weight(X, "X")
        pivots = select_columns(X, count).indices
        return cls(jax.nn.one_hot(pivots, X.shape[1]))  # a stronger lean keeps slots from moving

    @staticmethod
    def schedule(steps: int, start: float = 10.0, end: float = 0.3) -> optax.Schedule:
        """The temperature as a function of the step: a geometric fall, then constant."""
        return optax.exponential_decay(start, steps, end / start, end_value=end)

    @jax.jit
    def weights(self, temperature: ArrayLike, key: Array | None = None) -> Array:
        """(count, columns), with rows that sum to 1. A key adds Gumbel noise, to explore with."""
        logits = self.logits
        if key is not None:
            logits += jax.random.gumbel(key, logits.shape, logits.dtype)

        def draw(left: Array, row: Array) -> tuple[Array, Array]:
            weights = jax.nn.softmax((row + left) / temperature)
            rest = jnp.log(jnp.maximum(1 - weights, 1e-6))
            return left + jnp.where(weights < 1 - 1e-6, rest, -1e9), weights

        return loops.scan(draw, jnp.zeros_like(logits[0]), logits)[1]

    @jax.jit
    def indices(self) -> Array:
        """The distinct int32 columns that `weights` tends to, without noise, as it cools."""

        def draw(free: Array, row: Array) -> tuple[Array, Array]:
            j = jnp.argmax(jnp.where(free, row, -jnp.inf)).astype(jnp.int32)
            return free.at[j].set(False), j

        return loops.scan(draw, jnp.ones(self.logits.shape[1], bool), self.logits)[1]

    def apply(
        self, x: ArrayLike, temperature: ArrayLike | None = None, key: Array | None = None
    ) -> Array:
        """`count` mixtures of x's last axis or, with no temperature, `x[..., self.indices()]`."""
        x = jnp.asarray(x)
        if x.shape[-1:] != self.logits.shape[1:]:
            raise ValueError(f"x must have shape (..., {self.logits.shape[1]}), got {x.shape}.")
        if temperature is None:
            return x[..., self.indices()]
        weights = self.weights(temperature, key)
        return x @ weights.T.astype(
            x.dtype if jnp.issubdtype(x.dtype, jnp.inexact) else weights.dtype
        )
