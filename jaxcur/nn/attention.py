"""Attention to a compressed prefix and to the exact tokens since, which both caches share."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcur.base.checks import as_array
from jaxcur.base.numerics import working_dtype


def as_keys_and_values(keys: Any, values: Any, mask: Any) -> tuple[Array, Array, Array | None]:
    """Return checked arrays, which are zero on padding, and a boolean mask of their tokens."""
    keys, values = as_array(keys, "keys"), as_array(values, "values")
    if keys.ndim < 3 or keys.shape != values.shape:
        raise ValueError(
            "keys and values must have one shape, (..., tokens, heads, depth), got "
            f"{keys.shape} and {values.shape}."
        )
    if mask is None:
        return keys, values, None
    mask = jnp.broadcast_to(as_array(mask, "mask"), keys.shape[:-2]).astype(bool)
    keys, values = (jnp.where(mask[..., None, None], x, 0) for x in (keys, values))
    return keys, values, mask


def as_recent(keys: Any, values: Any, length: Any) -> tuple[Array, ...]:
    """Return the tokens since the prefix and their number, or nothing."""
    if (keys is None) != (values is None):
        raise TypeError("keys and values go together: give both, or neither.")
    if keys is None:
        return ()
    keys, values, _ = as_keys_and_values(keys, values, None)
    return keys, values, jnp.asarray(keys.shape[-3] if length is None else length)


def by_key_head(query: Array, batch: tuple[int, ...], width: int) -> Array:
    """Scale the queries, and reshape them to (..., queries, key heads, group, depth)."""
    *own, length, query_heads, depth = query.shape
    heads, remainder = divmod(width, depth)
    if remainder or query_heads % heads or tuple(own) != batch:
        raise ValueError(f"query, {query.shape}, does not fit a cache of {(*batch, width)}.")
    return query.reshape(*batch, length, heads, -1, depth) / math.sqrt(depth)


def scores_of(query: Array, keys: Array) -> Array:
    return jnp.einsum("...qhgd,...thd->...hgqt", query, keys)


def mixed(weights: Array, values: Array) -> Array:
    return jnp.einsum("...hgqt,...thd->...qhgd", weights, values)


def softmax(scores: Array, visible: Array) -> Array:
    wide = scores.astype(working_dtype(scores.dtype))
    return jax.nn.softmax(jnp.where(visible, wide, jnp.finfo(wide.dtype).min)) * visible


def attend(
    query: Array,
    scores: Array,
    visible: Array,
    mix: Callable[[Array], Array],
    recent: tuple[Array, ...],
) -> Array:
    """Finish attention, given the prefix's scores and a function that mixes its values."""
    tokens, visible = scores.shape[-1], jnp.broadcast_to(visible, scores.shape)
    if not recent:
        return mix(softmax(scores, visible).astype(query.dtype))
    length = jnp.broadcast_to(recent[2], query.shape[:-4])[..., None]
    ahead = jnp.arange(recent[0].shape[-3]).reshape((1,) * (length.ndim - 1) + (-1,)) - length
    # Slots that are not yet filled may hold anything.
    keys, values = (
        jnp.where(ahead[..., None, None] < 0, x, 0).astype(query.dtype) for x in recent[:2]
    )
    exact = scores_of(query, keys)
    own = jnp.arange(-query.shape[-4], 0).reshape((1,) * (exact.ndim - 2) + (-1, 1))
    causal = jnp.broadcast_to(ahead[..., None, None, None, :] <= own, exact.shape)
    weights = softmax(jnp.concatenate([scores, exact], -1), jnp.concatenate([visible, causal], -1))
    weights = weights.astype(query.dtype)
    return mix(weights[..., :tokens]) + mixed(weights[..., tokens:], values)
