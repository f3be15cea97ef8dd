"""A sparse random matrix that reads A in order."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcur.base.noise import random_bits, random_uniform
from jaxcur.base.numerics import compiled
from jaxcur.linalg.sparse_rows import SparseRows
from jaxcur.operators.operator import Operator


def sparse_rows(A: Operator, size: int, nonzeros: int, key: Array | None) -> SparseRows:
    """An S of `size` rows to multiply A by, with `nonzeros` <= `size` entries in each column.

    Each block of `size` consecutive rows of A is added to the sketch at `nonzeros` distinct, random
    cyclic shifts. The weights have random signs, and random sizes from 1/4 to 1/2, so that two rows
    stay independent even if they land in all the same places.
    """
    return _drawn(key, A.shape[0], size, nonzeros, jnp.finfo(A.dtype).dtype)


@compiled("m", "size", "nonzeros", "dtype")
def _drawn(key: Array | None, m: int, size: int, nonzeros: int, dtype: np.dtype) -> SparseRows:
    blocks = -(-m // size)
    edges = np.arange(nonzeros + 1, dtype=np.int32) * size // nonzeros
    draws = (random_bits(key, 0, (blocks, nonzeros)) >> 1).astype(np.int32)
    shifts = edges[:-1] + draws % np.diff(edges)
    within_block = (jnp.arange(size) + shifts[..., None]) % size
    sources = jnp.arange(blocks)[:, None, None] * size + within_block
    uniform = random_uniform(key, 1, sources.shape, dtype)
    weights = (uniform + jnp.where(uniform < 0, -1, 1)) / 4
    return SparseRows(jnp.minimum(sources, m - 1), weights * (sources < m))
