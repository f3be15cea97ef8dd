"""Linear and embedding layers on a `CURMatrix`. Each is a pytree of floats with an `apply`."""

from __future__ import annotations

import math

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxcur.base.pytree import pytree
from jaxcur.nn.matrix import CURMatrix, as_weight


def affine(x: ArrayLike, weight: CURMatrix | Array, bias: Array | None) -> Array:
    """x @ weight + bias, for any leading axes of x."""
    y = jnp.asarray(x) @ weight
    return y if bias is None else y + jnp.broadcast_to(bias, y.shape)


@pytree
class CURLinear:
    """x @ weight + bias, for a weight of shape (in_features, out_features).

    Examples:
        >>> import jax
        >>> layer = CURLinear.init(jax.random.key(0), 64, 32, rank=4, dtype=jnp.bfloat16)
        >>> y = layer.apply(jnp.ones((10, 64), jnp.bfloat16))
        >>> y.shape, y.dtype.name
        ((10, 32), 'bfloat16')
    """

    weight: CURMatrix
    bias: Array | None = None

    @classmethod
    def init(
        cls,
        key: Array,
        in_features: int,
        out_features: int,
        rank: int,
        *,
        use_bias: bool = True,
        dtype: DTypeLike = jnp.float32,
    ) -> CURLinear:
        """A random layer that keeps the variance of its input."""
        weight = CURMatrix.init(key, (in_features, out_features), rank, dtype=dtype)
        return cls(weight, jnp.zeros(out_features, dtype) if use_bias else None)

    @classmethod
    def from_dense(
        cls,
        weight: ArrayLike,
        rank: int,
        key: Array | None = None,
        *,
        bias: ArrayLike | None = None,
    ) -> CURLinear:
        """From a trained weight; see `CURMatrix.from_dense`."""
        weight, bias = as_weight(weight, "weight"), None if bias is None else jnp.asarray(bias)
        if bias is not None and bias.shape != weight.shape[1:]:
            raise ValueError(f"bias has shape {bias.shape}, but weight has shape {weight.shape}.")
        return cls(CURMatrix.from_dense(weight, rank, key), bias)

    def apply(self, x: ArrayLike) -> Array:
        return affine(x, self.weight, self.bias)


@pytree
class CUREmbedding:
    """A table of shape (num_embeddings, features), of which only the rows asked for are formed."""

    weight: CURMatrix

    @classmethod
    def init(
        cls,
        key: Array,
        num_embeddings: int,
        features: int,
        rank: int,
        *,
        dtype: DTypeLike = jnp.float32,
    ) -> CUREmbedding:
        """A random table whose rows have unit length on average."""
        w = CURMatrix.init(key, (num_embeddings, features), rank, dtype=dtype)
        return cls(CURMatrix(w.left * math.sqrt(num_embeddings / features), w.core, w.right))

    @classmethod
    def from_dense(cls, table: ArrayLike, rank: int, key: Array | None = None) -> CUREmbedding:
        """From a trained table; see `CURMatrix.from_dense`."""
        return cls(CURMatrix.from_dense(as_weight(table, "table"), rank, key))

    def apply(self, ids: ArrayLike) -> Array:
        return self.weight[ids]

    def attend(self, x: ArrayLike) -> Array:
        """x @ table.T: the logits of a model whose output is tied to its embedding."""
        return x @ self.weight.T
