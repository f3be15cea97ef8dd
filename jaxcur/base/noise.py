"""Cheap random numbers for inner sketches.

On a CPU, `jax.random` takes longer to fill a sketch than the product takes to apply it, and each
call adds a tenth of a second of compilation. A sketch needs far less than its guarantees.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxcur.base.numerics import compiled


def _scramble(x: Array) -> Array:
    """MurmurHash3's finaliser: a bijection on 32 bits in which each bit affects all others."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def random_bits(key: Array | None, stream: Array | int, shape: tuple[int, ...]) -> Array:
    """Random uint32s. Streams of one key are independent; no key means `jax.random.key(0)`."""
    return bits_at(key, stream, lax.iota(np.uint32, math.prod(shape)).reshape(shape))


def bits_at(key: Array | None, stream: Array | int, positions: Array) -> Array:
    """Some of a stream's numbers."""
    seed = jnp.uint32(stream + 1)
    for word in np.zeros(2, np.uint32) if key is None else jax.random.key_data(key):
        seed = _scramble(seed) ^ word
    return _scramble(positions.astype(np.uint32) * np.uint32(0x9E3779B9) ^ _scramble(seed))


@compiled("shape", "dtype")
def random_uniform(
    key: Array | None, stream: Array | int, shape: tuple[int, ...], dtype: DTypeLike
) -> Array:
    """Uniform numbers in [-1, 1]."""
    signed = lax.bitcast_convert_type(random_bits(key, stream, shape), np.int32)
    return signed.astype(dtype) * 2.0**-31
