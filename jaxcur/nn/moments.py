"""The statistics of activations, gathered batch by batch."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxcur.base.numerics import full_precision, working_dtype
from jaxcur.base.pytree import pytree
from jaxcur.linalg.basics import unit_of
from jaxcur.linalg.products import transposed

_GRAM_BLOCK = 512


@pytree
class Moments:
    """The mean and covariance of samples seen so far. Its size depends on their width alone.

    Attributes:
        count: how many samples.
        unit: a power of two, by which the samples are divided to keep their squares in range.
        mean, covariance: of the divided samples.

    Examples:
        >>> moments = Moments.init(2).update(jnp.array([[1.0, 0]])).update(jnp.array([[3.0, 0]]))
        >>> int(moments.count), (moments.mean * moments.unit).tolist()
        (2, [2.0, 0.0])
    """

    count: Array
    unit: Array
    mean: Array
    covariance: Array

    @classmethod
    def init(cls, width: int, dtype: DTypeLike = jnp.float32) -> Moments:
        """The moments of no samples."""
        if jnp.issubdtype(dtype, jnp.complexfloating):
            raise TypeError(f"Activations must be real, got dtype {jnp.dtype(dtype)}.")
        dtype = working_dtype(dtype)
        smallest = jnp.asarray(jnp.finfo(dtype).tiny, dtype)
        return cls(
            jnp.zeros((), dtype), smallest, jnp.zeros(width, dtype), jnp.zeros((width,) * 2, dtype)
        )

    @classmethod
    def of(
        cls, samples: Moments | ArrayLike | Iterable[ArrayLike], name: str = "samples"
    ) -> Moments:
        """From an array of shape (..., width), or from an iterable of them, which is read once."""
        if isinstance(samples, Moments):
            return samples
        many = isinstance(samples, Iterable) and not hasattr(samples, "shape")
        moments = None
        for batch in map(jnp.asarray, samples if many else [samples]):  # type: ignore[arg-type]
            if batch.ndim == 0:
                raise ValueError(f"{name} must have shape (..., width), got a scalar.")
            moments = moments or cls.init(batch.shape[-1], batch.dtype)
            # Without a wait, every batch would sit in the device's queue at once.
            moments = jax.block_until_ready(moments).update(batch)
        if moments is None:
            raise ValueError(f"{name} holds no batches.")
        return moments

    @jax.jit
    @full_precision()
    def update(self, batch: Array, mask: Array | None = None) -> Moments:
        """Add the samples of a (..., width) batch, or those where a (...) `mask` is true."""
        width, dtype = len(self.mean), self.mean.dtype
        if batch.shape[-1:] != (width,) or jnp.iscomplexobj(batch):
            raise ValueError(
                f"A batch must be real with shape (..., {width}), got {batch.dtype} {batch.shape}."
            )
        if batch.size == 0:
            return self
        used = jnp.broadcast_to(True if mask is None else mask, batch.shape[:-1]).reshape(-1, 1)
        X = jnp.where(used, batch.reshape(-1, width), 0).astype(dtype)
        unit = unit_of(jnp.maximum(abs(X).max(), self.unit))
        X, shrink, added = X * (1 / unit), self.unit / unit, used.astype(bool).sum().astype(dtype)

        # Chan's update: each batch is centred on its own mean, so a large offset costs no digits.
        count = self.count + added
        share = added / jnp.maximum(count, 1)
        mean = X.sum(0) / jnp.maximum(added, 1)
        shift = mean - self.mean * shrink
        X = jnp.vstack([jnp.where(used, X - mean, 0), shift * jnp.sqrt(self.count * share)])
        covariance = self.covariance * ((1 - share) * shrink**2) + _gram(X) / jnp.maximum(count, 1)
        return Moments(count, unit, mean - shift * (1 - share), covariance)

    def second(self, centred: bool) -> Array:
        """The covariance, or else the mean of x x^T."""
        return self.covariance if centred else self.covariance + jnp.outer(self.mean, self.mean)


def _gram(X: Array) -> Array:
    """X^T X. Of a wide X, only the blocks on and above the diagonal are multiplied."""
    parts = jnp.array_split(X, min(-(-X.shape[1] // _GRAM_BLOCK), 4), axis=1)
    parts = lax.optimization_barrier(parts)
    pairs = itertools.combinations_with_replacement(range(len(parts)), 2)
    upper = {(i, j): transposed(parts[i]) @ parts[j] for i, j in pairs}
    span = range(len(parts))
    return jnp.block([[upper[i, j] if i <= j else upper[j, i].T for j in span] for i in span])
