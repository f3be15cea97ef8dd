"""Adapting a frozen weight through its own columns and rows."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxcur.base.checks import as_count, drawing_key
from jaxcur.base.numerics import full_precision, working_dtype
from jaxcur.base.pytree import pytree
from jaxcur.linalg.basics import energy, unit_of
from jaxcur.nn.matrix import CURMatrix, as_weight


@pytree
class CURLoRA:
    """base + C @ U @ R, as a weight (Fawi, 2024). Train U alone, under `train_only`.

    Attributes:
        base: the trained weight.
        update: its columns C as `left`, U as `core`, and its rows R as `right`.

    Examples:
        >>> w = CURLoRA.init(jax.random.key(0), jnp.ones((6, 5)), rank=2)
        >>> (jnp.ones(6) @ w).tolist(), w.merge().shape
        ([6.0, 6.0, 6.0, 6.0, 6.0], (6, 5))
    """

    base: Array
    update: CURMatrix

    __array_ufunc__ = None  # makes NumPy hand `x @ w` to __rmatmul__

    @classmethod
    def init(cls, key: Array, weight: ArrayLike, rank: int) -> CURLoRA:
        """U starts at zero. C and R are drawn by inverse squared norm, to keep updates small."""
        W = as_weight(weight, "weight")
        rank = as_count(rank, "rank", min(W.shape))
        key = drawing_key(key)
        wide = W.astype(working_dtype(W.dtype))

        def draw(key: Array, axis: int) -> Array:
            norms = energy(wide / unit_of(wide), axis)
            # A vector of zeros would be the likeliest draw, and could learn nothing.
            luck = jax.random.gumbel(key, norms.shape, norms.dtype) - jnp.log(norms)
            return jax.lax.top_k(jnp.where(norms > 0, luck, -jnp.inf), rank)[1]

        cols, rows = map(draw, jax.random.split(key), (0, 1))
        return cls(W, CURMatrix(W[:, cols], jnp.zeros((rank, rank), W.dtype), W[rows]))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    @property
    def T(self) -> CURLoRA:
        return CURLoRA(self.base.T, self.update.T)

    @full_precision()
    def merge(self) -> Array:
        """One dense weight in the base's dtype, rounded once."""
        update = self.update.astype(working_dtype(self.base.dtype)).to_dense()
        return (self.base + update).astype(self.base.dtype)

    def __rmatmul__(self, x: Any) -> Array:
        return x @ self.update + jnp.matmul(x, self.base)

    def __matmul__(self, x: Any) -> Array:
        return self.update @ x + self.base @ x
