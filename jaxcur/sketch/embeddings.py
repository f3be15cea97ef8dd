"""Random matrices S, with E[S^H S] = I, that shorten the columns of A."""

import abc
import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxcur.base.checks import as_count, drawing_key
from jaxcur.base.pytree import pytree, static
from jaxcur.linalg.sparse_rows import SparseRows
from jaxcur.operators.inputs import Matrix, as_input, on_inputs
from jaxcur.operators.operator import Operator
from jaxcur.sketch.sparse import sparse_rows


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
        nonzeros = min(self.nonzeros, size)
        sources, weights = sparse_rows(A, size, nonzeros, key)
        return A.premultiply_sparse(SparseRows(sources, jnp.sign(weights) / math.sqrt(nonzeros)))


@pytree
class CountSketch(Embedding):
    """One random sign in each column of S: the cheapest, but k directions can need k^2 rows."""

    def apply(self, A: Operator, size: int, key: Array) -> Array:
        return SparseSign(nonzeros=1).apply(A, size, key)


def embed(A: Matrix, size: int, key: Array, *, kind: Embedding = SparseSign()) -> Array:
    """S @ A for a random S of `size` rows, of shape (..., size, n).

    One key gives one S, so matrices of equal height can be sketched together.

    Examples:
        >>> embed(jnp.ones((1000, 5)), 20, jax.random.key(0), kind=Gaussian()).shape
        (20, 5)
    """
    key = drawing_key(key)
    if not isinstance(kind, Embedding):
        raise TypeError(f"kind must be an embedding object, such as Gaussian(), got {kind!r}.")
    return _embed(as_input(A), key=key, kind=kind, size=as_count(size, "size"))


@on_inputs("size")
def _embed(A: Operator, key: Array, kind: Embedding, size: int) -> Array:
    return kind.apply(A, size, key)
