"""Random matrices S, with E[S^H S] = I, that shorten the columns of A."""

import abc
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxcur.base.checks import as_count, as_key, as_matrix
from jaxcur.base.noise import random_bits, random_uniform
from jaxcur.base.pytree import pytree, static
from jaxcur.operators.entry import on_arrays
from jaxcur.operators.operator import Operator, SparseRows


class Embedding(abc.ABC):
    """A distribution of real matrices S. The draw depends only on the key and S's shape."""

    @abc.abstractmethod
    def apply(self, A: Operator, size: int, key: Array) -> Array:
        """S @ A, for an S of `size` rows."""


@pytree
class Gaussian(Embedding):
    """Independent normal entries: the best guarantees, at a cost of O(size m n)."""

    def apply(self, A: Operator, size: int, key: Array) -> Array:
        S = jax.random.normal(key, (size, A.shape[0]), jnp.finfo(A.dtype).dtype)
        return A.premultiply(S / math.sqrt(size))


@pytree
class SparseSign(Embedding):
    """`nonzeros` random signs in each column of S: O(nonzeros m n) on a CPU, whatever the size."""

    nonzeros: int = static(default=8)

    def __post_init__(self) -> None:
        as_count(self.nonzeros, "nonzeros")

    def apply(self, A: Operator, size: int, key: Array) -> Array:
        return A.premultiply_sparse(
            sparse_signs(key, 0, (size, A.shape[0]), self.nonzeros, A.dtype)
        )


@pytree
class CountSketch(Embedding):
    """One random sign in each column of S: the cheapest, but k directions can need k^2 rows."""

    def apply(self, A: Operator, size: int, key: Array) -> Array:
        return SparseSign(nonzeros=1).apply(A, size, key)


def sparse_signs(
    key: Array | None, stream: int, shape: tuple[int, int], nonzeros: int, dtype: DTypeLike
) -> SparseRows:
    """A sparse sign matrix that reads A in order.

    Each block of `size` consecutive rows is added to the sketch `nonzeros` times, at distinct random
    cyclic shifts and with an independent sign on every row.
    """
    size, m = shape
    nonzeros = min(nonzeros, size)
    blocks = -(-m // size)
    edges = np.arange(nonzeros + 1, dtype=np.int32) * size // nonzeros
    draws = (random_bits(key, 2 * stream, (blocks, nonzeros)) >> 1).astype(np.int32)
    shifts = edges[:-1] + draws % np.diff(edges)
    sources = (
        jnp.arange(blocks)[:, None, None] * size + (jnp.arange(size) + shifts[..., None]) % size
    )
    signs = jnp.where(random_bits(key, 2 * stream + 1, sources.shape) >> 31, 1, -1) * (sources < m)
    weights = signs.astype(jnp.finfo(dtype).dtype) / math.sqrt(nonzeros)
    return SparseRows(jnp.minimum(sources, m - 1).reshape(-1, size), weights.reshape(-1, size))


def sparse_stage(m: int, size: int) -> int | None:
    """The height to which `mix_rows` first shortens A, or None if one product is as quick."""
    between = max(2 * size, 128)
    return between if m >= 4 * between and m * size >= 50_000 else None


def mix_rows(A: Operator, size: int, key: Array | None) -> Array:
    """`size` random combinations of A's rows: the sketch behind the library's own methods.

    It keeps the rank of A even with no oversampling, which a sparse matrix alone would not. So a
    tall A is shortened by sparse signs, and a dense matrix mixes what is left.
    """
    m, real = A.shape[0], jnp.finfo(A.dtype).dtype
    between = sparse_stage(m, size)
    if between is None:
        return A.premultiply(random_uniform(key, 2, (size, m), real))
    signs = sparse_signs(key, 0, (between, m), 4, real)
    return A.premultiply_sparse(signs, then=random_uniform(key, 2, (size, between), real))


def embed(A: ArrayLike, size: int, key: Array, *, kind: Embedding = SparseSign()) -> Array:
    """S @ A for a random S of `size` rows, of shape (..., size, n).

    One key gives one S, so matrices of equal height can be sketched together.

    >>> embed(jnp.ones((1000, 5)), 20, jax.random.key(0), kind=Gaussian()).shape
    (20, 5)
    """
    if key is None:
        raise TypeError("key is required, because the result is a random draw.")
    if not isinstance(kind, Embedding):
        raise TypeError(f"kind must be an embedding object, such as Gaussian(), got {kind!r}.")
    return _embed(as_matrix(A), key=as_key(key), kind=kind, size=as_count(size, "size"))


@on_arrays("size")
def _embed(A: Operator, key: Array, kind: Embedding, size: int) -> Array:
    return kind.apply(A, size, key)
