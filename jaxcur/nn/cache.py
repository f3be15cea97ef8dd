"""Compressing the keys and values of attention inside a forward pass."""

from __future__ import annotations

import operator

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxcur.base.checks import as_array
from jaxcur.base.programs import jit
from jaxcur.base.pytree import pytree
from jaxcur.nn import attention
from jaxcur.nn.matrix import CURMatrix, intermediate_dtype


@pytree
class KVCache:
    """The keys and values of a prefix, each as the CUR of a (tokens, heads * depth) matrix.

    Arrays are laid out as for `jax.nn.dot_product_attention`: (..., tokens, heads, depth). Each
    cached token depends on all the others, so only queries that come after the prefix may use it.

    Attributes:
        keys, values: (..., tokens, heads * depth).
        mask: (..., tokens), false on padding; or None.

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
        cls, keys: ArrayLike, values: ArrayLike, rank: int, *, mask: ArrayLike | None = None
    ) -> KVCache:
        """Factor the keys and the values of each sequence. It is differentiable in both.

        Args:
            keys, values: (..., tokens, heads, depth).
            rank: the number of tokens, and of features, to select.
            mask: (..., tokens), false on padding.

        Returns:
            The cache, in the dtype of the arrays.

        Raises:
            ValueError: if the shapes differ, `rank` is out of range or an entry is not finite.
        """
        keys, values, mask = attention.as_keys_and_values(keys, values, mask)
        both = jnp.stack([keys, values]).reshape(2, *keys.shape[:-2], -1)
        factored = CURMatrix.from_dense(both, rank)
        first, second = (jax.tree.map(operator.itemgetter(i), factored) for i in (0, 1))
        return cls(first, second, mask)

    def attend(
        self,
        query: ArrayLike,
        keys: ArrayLike | None = None,
        values: ArrayLike | None = None,
        length: ArrayLike | None = None,
    ) -> Array:
        """Compute softmax(Q K^T / sqrt(depth)) V without expanding the prefix.

        At rank k, each query and head costs about 4 k (tokens + depth) operations.

        Args:
            query: (..., queries, query_heads, depth). `query_heads` may be a multiple of the
                cache's heads, as in grouped-query attention.
            keys, values: the exact keys and values of the tokens since the prefix. The queries are
                the last of those tokens, and attend to them causally.
            length: how many of those tokens there are so far, in all or for each sequence, if
                `keys` and `values` are buffers of a fixed size. It may be traced.

        Returns:
            An array with the shape of `query`.

        Raises:
            ValueError: if the shape of `query` does not fit the cache.
            TypeError: if only one of `keys` and `values` is given.
        """
        return _attend(self, as_array(query, "query"), attention.as_recent(keys, values, length))


@jit
def _attend(cache: KVCache, query: Array, recent: tuple[Array, ...]) -> Array:
    dtype = jnp.result_type(query, cache.keys.dtype, *recent[:2], float)
    K, V, q = jax.tree.map(
        lambda x: x.astype(intermediate_dtype(dtype)), (cache.keys, cache.values, query)
    )
    q = attention.by_key_head(q, K.shape[:-2], K.shape[-1])

    def by_head(matrix: CURMatrix) -> Array:
        return (matrix.core @ matrix.right).reshape(*K.shape[:-2], -1, q.shape[-3], q.shape[-1])

    def mix(weights: Array) -> Array:
        return attention.mixed(jnp.einsum("...hgqt,...tr->...hgqr", weights, V.left), by_head(V))

    scores = jnp.einsum("...hgqr,...tr->...hgqt", attention.scores_of(q, by_head(K)), K.left)
    visible = jnp.array(True) if cache.mask is None else cache.mask[..., None, None, None, :]
    return attention.attend(q, scores, visible, mix, recent).reshape(query.shape).astype(dtype)
