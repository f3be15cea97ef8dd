"""The subsampled randomised trigonometric transform."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxcur.base.pytree import pytree
from jaxcur.operators.operator import Operator
from jaxcur.sketch.embeddings import Embedding


@pytree
class Trigonometric(Embedding):
    """A random signed permutation, the Hartley transform, then `size` <= m of the rows.

    The rows of S are exactly orthogonal. They are formed by FFT and applied as one product, which
    needs no m x n temporary and suits sharded input.
    """

    def apply(self, A: Operator, size: int, key: Array) -> Array:
        m, real = A.shape[0], jnp.finfo(A.dtype).dtype
        if size > m:
            raise ValueError(f"size must be from 1 to {m} for a trigonometric sketch, got {size}.")
        for_rows, for_order, for_signs = jax.random.split(key, 3)
        frequencies = jax.random.permutation(for_rows, m)[:size]
        waves = jnp.fft.fft(jax.nn.one_hot(frequencies, m, dtype=real))
        S = (waves.real - waves.imag)[:, jax.random.permutation(for_order, m)]
        return A.premultiply(S * jax.random.rademacher(for_signs, (m,), real) / math.sqrt(size))
