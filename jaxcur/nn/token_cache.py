"""Shortening the keys and values of attention by selecting tokens.

The attention weights form a matrix with a column for each token. The latest columns are kept, and
those of most weight (Zhang et al., 2023). The others are interpolated from them on the latest rows,
which changes the values of the kept tokens and adds an offset to their scores.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcur.base.checks import as_array, as_count
from jaxcur.base.numerics import squared_norm, working_dtype
from jaxcur.base.programs import jit
from jaxcur.base.pytree import pytree
from jaxcur.base.xla import full_precision
from jaxcur.linalg.cholesky import whitener
from jaxcur.nn import attention
from jaxcur.nn.matrix import intermediate_dtype

_MOST_QUERIES = 512  # that rank the tokens, so that the cost is linear in their number
_RIDGE = 0.003  # times the squared attention to all the dropped tokens


@pytree
class TokenCache:
    """Some of a prefix's tokens, chosen for each head, which stand in for all of them.

    Arrays are laid out as for `jax.nn.dot_product_attention`: (..., tokens, heads, depth). Only
    queries that come after the prefix may use it.

    Attributes:
        keys, values: (..., count, heads, depth). The keys are those of the chosen tokens.
        offsets: (..., count, heads), added to the scores. It is -inf where a slot is empty.

    Examples:
        >>> q = k = v = jnp.ones((2, 100, 4, 16))
        >>> cache = TokenCache.compress(q, k, v, count=20)
        >>> cache.keys.shape, cache.attend(jnp.ones((2, 1, 4, 16))).shape
        ((2, 20, 4, 16), (2, 1, 4, 16))
    """

    keys: Array
    values: Array
    offsets: Array

    @classmethod
    def compress(
        cls,
        queries: ArrayLike,
        keys: ArrayLike,
        values: ArrayLike,
        count: int,
        *,
        mask: ArrayLike | None = None,
    ) -> TokenCache:
        """Keep the latest tokens of each sequence, and the older ones that got most attention.

        Args:
            queries: (..., tokens, query_heads, depth), the prefix's own.
            keys, values: (..., tokens, heads, depth).
            count: the number of tokens to keep, at least 2. It is static under jit.
            mask: (..., tokens), false on padding, which may lie anywhere.

        Returns:
            The cache, in the dtype of the arrays. It is exact for a sequence of at most `count`
            tokens. Derivatives flow through the fit at the chosen tokens.

        Raises:
            ValueError: if the shapes disagree or `count` is out of range.
        """
        keys, values, mask = attention.as_keys_and_values(keys, values, mask)
        queries, count = (
            as_array(queries, "queries"),
            as_count(count, "count", keys.shape[-3], least=2),
        )
        if queries.shape[:-2] != keys.shape[:-2] or queries.shape[-1] != keys.shape[-1]:
            raise ValueError(f"queries, {queries.shape}, do not fit keys of shape {keys.shape}.")
        mask = jnp.ones(keys.shape[:-2], bool) if mask is None else mask
        return cls(*_compress(queries, keys, values, mask, count))

    def attend(
        self,
        query: ArrayLike,
        keys: ArrayLike | None = None,
        values: ArrayLike | None = None,
        length: ArrayLike | None = None,
    ) -> Array:
        """Attend to the prefix and to the tokens since, with the arguments of `KVCache.attend`."""
        return _attend(self, as_array(query, "query"), attention.as_recent(keys, values, length))


@functools.partial(jit, static_argnames="count")
@full_precision()
def _compress(queries: Array, keys: Array, values: Array, mask: Array, count: int) -> list[Array]:
    queries = attention.by_key_head(queries, keys.shape[:-3], keys.shape[-2] * keys.shape[-1])
    function: Any = jax.vmap(functools.partial(_one_head, count=count), (1, 1, 1, None), 1)
    for _ in keys.shape[:-3]:
        function = jax.vmap(function)
    dtype = jnp.result_type(keys, values, float)
    wide = (x.astype(working_dtype(dtype)) for x in (queries, keys, values))
    return [x.astype(dtype) for x in function(*wide, mask)]


def _one_head(q: Array, k: Array, v: Array, mask: Array, count: int) -> list[Array]:
    positions, n_recent = jnp.arange(len(k)), count // 2
    in_order = jnp.argsort(mask, stable=True)  # Padding comes first.
    recent, older = in_order[-n_recent:], mask.at[in_order[-n_recent:]].set(False)

    def attention_of(tokens: Array) -> Array:
        """The weights that the queries of these tokens give to the older tokens."""
        queries = jnp.where(mask[tokens, None, None], q[tokens], 0)
        visible = mask & mask[tokens, None] & (positions <= tokens[:, None])
        return attention.softmax(queries @ k.T, visible[:, None]).reshape(-1, len(k)) * older[None]

    received = attention_of(in_order[:: -(-len(k) // _MOST_QUERIES)]).sum(0)
    priority = jnp.where(older, lax.stop_gradient(received), -1).at[recent].set(-2)
    A = attention_of(recent)
    kept = lax.top_k(priority, count - n_recent)[1]
    C, dropped = A[:, kept], A.at[:, kept].set(0)
    # The column of ones carries each token's share of the softmax's denominator.
    V = jnp.hstack([v, jnp.ones_like(v[:, :1])])
    # Later queries differ from these, so the fit stays near the tokens' own values.
    ridge = _RIDGE * squared_norm(dropped.sum(1)) + squared_norm(C, 0)
    Z = whitener(C.T @ C + jnp.diag(ridge))
    folded = V[kept] + Z.T @ (Z @ (C.T @ (dropped @ V)))
    weights = jnp.maximum(folded[:, -1], 0.5)

    offsets = jnp.concatenate([jnp.log(weights), jnp.zeros(n_recent, A.dtype)])
    values = jnp.vstack([folded[:, :-1] / weights[:, None], v[recent]])
    tokens = jnp.concatenate([kept, recent])
    return [k[tokens], values, jnp.where(mask[tokens], offsets, -jnp.inf)]


@jit
def _attend(cache: TokenCache, query: Array, recent: tuple[Array, ...]) -> Array:
    dtype = jnp.result_type(query, cache.keys, *recent[:2], float)
    cache, q = jax.tree.map(lambda x: x.astype(intermediate_dtype(dtype)), (cache, query))
    *batch, _, heads, depth = cache.keys.shape
    q = attention.by_key_head(q, tuple(batch), heads * depth)
    offsets = cache.offsets.mT[..., None, None, :]
    scores = attention.scores_of(q, cache.keys) + offsets
    mix = functools.partial(attention.mixed, values=cache.values)
    output = attention.attend(q, scores, offsets != -jnp.inf, mix, recent)
    return output.reshape(query.shape).astype(dtype)
