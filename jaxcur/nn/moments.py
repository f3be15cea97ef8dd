"""The mean and covariance of activations, accumulated batch by batch."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxcur.base.checks import as_array
from jaxcur.base.numerics import safe_sqrt, scale_of, working_dtype
from jaxcur.base.programs import jit
from jaxcur.base.pytree import pytree
from jaxcur.base.xla import diagonal, full_precision, stored, stored_transpose

_GRAM_BLOCK = 512


@pytree
class Moments:
    """The mean and covariance of the samples seen so far. Its size depends only on their width.

    Attributes:
        count: the number of samples.
        scale: a power of two by which the samples are divided, to keep their squares in range.
        scaled_mean, scaled_covariance: the moments of the samples after that division.

    Examples:
        >>> moments = Moments.init(2).update(jnp.array([[1.0, 0]])).update(jnp.array([[3.0, 0]]))
        >>> int(moments.count), moments.mean.tolist()
        (2, [2.0, 0.0])
    """

    count: Array
    scale: Array
    scaled_mean: Array
    scaled_covariance: Array

    unit = 1  # `mean * unit` is the mean too.

    @property
    def mean(self) -> Array:
        """The mean of the samples, of shape (width,)."""
        return self.scaled_mean * self.scale[..., None]

    @property
    def covariance(self) -> Array:
        """The covariance, of shape (width, width), with `count` as the denominator."""
        scale = self.scale[..., None, None]
        return self.scaled_covariance * scale * scale

    @classmethod
    def init(cls, width: int, dtype: DTypeLike = jnp.float32) -> Moments:
        """Start with no samples.

        Args:
            width: the length of each sample.
            dtype: the dtype of the samples.

        Returns:
            Empty moments, in at least single precision.

        Raises:
            TypeError: if `dtype` is complex.
        """
        if jnp.issubdtype(dtype, jnp.complexfloating):
            raise TypeError(f"Activations must be real, got dtype {jnp.dtype(dtype)}.")
        dtype = working_dtype(dtype)
        count, mean = jnp.zeros((), dtype), jnp.zeros(width, dtype)
        return cls(count, jnp.ones((), dtype), mean, jnp.zeros((width, width), dtype))

    @classmethod
    def of(
        cls, samples: Moments | ArrayLike | Iterable[ArrayLike], name: str = "samples"
    ) -> Moments:
        """Accumulate the moments of an array, or of a sequence of batches.

        Args:
            samples: an array of shape (..., width), or an iterable of such arrays, which is read
                once and may reuse its buffer.
            name: what error messages call `samples`.

        Returns:
            The moments of all the samples.

        Raises:
            ValueError: if there are no batches, or their widths differ.
        """
        if isinstance(samples, Moments):
            return samples
        is_array = hasattr(samples, "shape") or not isinstance(samples, Iterable)
        batches: Any = [samples] if is_array else samples
        moments = None
        for batch in (as_array(batch, name) for batch in batches):
            if batch.ndim == 0:
                raise ValueError(f"{name} must have shape (..., width), got a scalar.")
            moments = moments or cls.init(batch.shape[-1], batch.dtype)
            # The batch may be a view of a buffer that the loader overwrites when it resumes.
            moments = jax.block_until_ready(moments.update(batch))
        if moments is None:
            raise ValueError(f"{name} holds no batches.")
        return moments

    def update(self, batch: ArrayLike, mask: ArrayLike | None = None) -> Moments:
        """Add a batch by the pairwise update of Chan, Golub and LeVeque (1979).

        Each batch is centred on its own mean, so a large offset costs no digits. Each sample costs
        at most 2 width^2 operations.

        Args:
            batch: (..., width).
            mask: (...), false for samples to leave out, such as padding.

        Returns:
            The moments of the earlier samples and these.

        Raises:
            ValueError: if the batch is complex or has another width.
        """
        mask = None if mask is None else as_array(mask, "mask").astype(bool)
        return add_weighted(self, as_array(batch, "batch"), mask)

    def scaled_second(self, centred: bool) -> Array:
        """Return the scaled samples' covariance if `centred`, and otherwise their mean x x^T."""
        mean, covariance = self.scaled_mean, self.scaled_covariance
        return covariance if centred else covariance + jnp.outer(mean, mean)

    def second(self, centred: bool) -> Array:
        """Return the covariance if `centred`, and otherwise the mean of x x^T."""
        return self.scaled_second(centred) * self.scale * self.scale


@jit
@full_precision()
def add_weighted(old: Moments, batch: Array, weights: Array | None) -> Moments:
    """`Moments.update`, with a weight from 0 to 1 for each sample in place of the mask."""
    width, dtype = len(old.scaled_mean), old.scaled_mean.dtype
    if batch.shape[-1:] != (width,) or jnp.iscomplexobj(batch):
        raise ValueError(
            f"A batch must be real with shape (..., {width}), got {batch.dtype} {batch.shape}."
        )
    if batch.size == 0:
        return old
    weights = jnp.broadcast_to(True if weights is None else weights, batch.shape[:-1])
    weights = weights.reshape(-1, 1).astype(dtype)
    X = jnp.where(weights > 0, batch.reshape(-1, width), 0).astype(dtype)
    # Samples that are all zero set no scale. A tiny one would flush their derivatives to zero.
    nonzero = old.scaled_mean.any() | diagonal(old.scaled_covariance).any()
    scale = scale_of(jnp.maximum(abs(X).max(), old.scale * nonzero))
    X, rescale, added = X * (1 / scale), old.scale / scale, weights.sum()

    count = old.count + added
    fraction = added / jnp.maximum(count, 1)
    mean = (X * weights).sum(0) / jnp.maximum(added, 1)
    shift = mean - old.scaled_mean * rescale
    X = jnp.vstack([(X - mean) * jnp.sqrt(weights), shift * safe_sqrt(old.count * fraction)])
    covariance = old.scaled_covariance * rescale * ((1 - fraction) * rescale)
    covariance += _gram(X) / jnp.maximum(count, 1)
    return Moments(count, scale, mean - shift * (1 - fraction), covariance)


def _gram(X: Array) -> Array:
    """Return X^T X. For a wide X, only the blocks on and above the diagonal are multiplied."""
    parts = jnp.array_split(X, min(-(-X.shape[1] // _GRAM_BLOCK), 4), axis=1)
    parts = stored(parts)
    blocks = range(len(parts))
    pairs = itertools.combinations_with_replacement(blocks, 2)
    upper = {(i, j): stored_transpose(parts[i]) @ parts[j] for i, j in pairs}
    return jnp.block([[upper[i, j] if i <= j else upper[j, i].T for j in blocks] for i in blocks])
