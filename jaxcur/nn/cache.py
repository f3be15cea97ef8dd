"""Compressing activations inside a forward pass: the keys and values of attention."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxcur.base.numerics import working_dtype
from jaxcur.base.pytree import pytree
from jaxcur.nn.matrix import CURMatrix


@pytree
class KVCache:
    """The keys and values of a prefix, each as the CUR of a (tokens, heads * depth) matrix.

    Arrays are laid out as for `jax.nn.dot_product_attention`: (..., tokens, heads, depth). Each
    cached token draws on all the others, so only queries that come after the prefix may use it.

    Examples:
        >>> k = v = jnp.ones((2, 100, 4, 16))
        >>> cache = KVCache.compress(k, v, rank=8)
        >>> cache.attend(jnp.ones((2, 1, 4, 16))).shape
        (2, 1, 4, 16)
    """

    keys: CURMatrix
    values: CURMatrix
    mask: Array | None

    @classmethod
    def compress(
        cls, keys: Array, values: Array, rank: int, *, mask: Array | None = None
    ) -> KVCache:
        """Differentiable in both arrays. `mask`, of shape (..., tokens), is false on padding."""
        if keys.ndim < 3 or keys.shape != values.shape:
            raise ValueError(
                "keys and values must have one shape, (..., tokens, heads, depth), got "
                f"{keys.shape} and {values.shape}."
            )
        both = jnp.stack([keys, values]).reshape(2, *keys.shape[:-2], -1)
        if mask is not None:
            mask = jnp.broadcast_to(mask, keys.shape[:-2]).astype(bool)
            both = jnp.where(mask[None, ..., None], both, 0)
        factored = CURMatrix.from_dense(both, rank)
        return cls(*(jax.tree.map(lambda x, i=i: x[i], factored) for i in (0, 1)), mask)  # type: ignore[call-arg]

    @jax.jit
    def attend(self, query: Array, keys: Array | None = None, values: Array | None = None) -> Array:
        """Attention over the prefix, which is never expanded.

        Args:
            query: its heads may be a multiple of the cache's, as in grouped-query attention.
            keys, values: exact ones for the tokens since the prefix. The queries are the last of
                those tokens, and attend to them causally.
        """
        *batch, length, query_heads, depth = query.shape
        heads, rest = divmod(self.keys.shape[-1], depth)
        if rest or query_heads % heads or tuple(batch) != self.keys.shape[:-2]:
            raise ValueError(f"query, {query.shape}, does not fit a cache of {self.keys.shape}.")
        if (keys is None) != (values is None):
            raise TypeError("keys and values go together: give both, or neither.")

        def by_head(matrix: CURMatrix) -> Array:
            return (matrix.core @ matrix.right).reshape(*batch, -1, heads, depth)

        q = query.reshape(*batch, length, heads, -1, depth) / math.sqrt(depth)
        reduced = jnp.einsum("...qhgd,...rhd->...hgqr", q, by_head(self.keys))
        scores = jnp.einsum("...hgqr,...tr->...hgqt", reduced, self.keys.left)
        tokens = scores.shape[-1]
        seen = jnp.broadcast_to(
            True if self.mask is None else self.mask[..., None, None, None, :], scores.shape
        )
        if keys is not None:
            recent = jnp.einsum("...qhgd,...thd->...hgqt", q, keys)
            causal = jnp.tri(length, keys.shape[-3], keys.shape[-3] - length, bool)
            scores = jnp.concatenate([scores, recent], -1)
            seen = jnp.concatenate([seen, jnp.broadcast_to(causal, recent.shape)], -1)

        wide = scores.astype(working_dtype(scores.dtype))
        weights = jax.nn.softmax(jnp.where(seen, wide, jnp.finfo(wide.dtype).min)).astype(
            scores.dtype
        )
        reduced = jnp.einsum("...hgqt,...tr->...hgqr", weights[..., :tokens], self.values.left)
        mixed = jnp.einsum("...hgqr,...rhd->...qhgd", reduced, by_head(self.values))
        if values is not None:
            mixed += jnp.einsum("...hgqt,...thd->...qhgd", weights[..., tokens:], values)
        return mixed.reshape(query.shape)
