"""The statistics that `compress` takes from a layer's samples."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcur.base.numerics import safe_divide, scale_of, squared_norm, working_dtype
from jaxcur.base.programs import jit
from jaxcur.base.xla import diagonal, full_precision
from jaxcur.linalg.cholesky import whitener
from jaxcur.nn.matrix import CURMatrix
from jaxcur.nn.moments import Moments, add_weighted
from jaxcur.nn.routes import Samples

_OUTLIER = 16  # No sample counts for more than this many times the median squared norm.
_LEAST_SHRINKAGE = 0.1
_MEASURED = 1000  # samples, which are enough to measure an error


def moments_of(batches: Iterable[Samples], weight: Array | None = None) -> Moments | None:
    """Return the moments of a layer's inputs, or None if it has no samples.

    Given the layer's weight, each sample is followed by the error that its output inherits.
    """
    moments = None
    for batch in batches:
        rows, weights = _weighted(batch, weight)
        moments = moments or Moments.init(rows.shape[1], rows.dtype)
        moments = jax.block_until_ready(add_weighted(moments, rows, weights))
    return moments


@jit
@full_precision()
def _weighted(batch: Samples, weight: Array | None) -> tuple[Array, Array]:
    """A transformer's first token can be a thousand times larger than others, but matters no more.

    So large samples are weighted down, as in robust regression.
    """
    x = batch.inputs.astype(working_dtype(batch.inputs.dtype))
    parts = [x]
    if weight is not None:
        inherited = (batch.original - x) @ weight.astype(x.dtype)
        parts.append(inherited if batch.drift is None else inherited + batch.drift)
    weights = batch.used.astype(x.dtype)
    for part in parts:
        part = jnp.where(batch.used[:, None], part, 0)
        sizes = squared_norm(part / scale_of(part), 1)
        most = _OUTLIER * jnp.nanmedian(jnp.where(sizes > 0, sizes, jnp.nan))
        weights = jnp.where(sizes > most, jnp.minimum(most / sizes, weights), weights)
    return jnp.hstack(parts), weights


@jit
@full_precision()
def metric_of(cotangents: Moments) -> Array:
    """Return L with L L^T the sum of the cotangents' outer products, shrunk toward isotropy."""
    S = cotangents.scaled_second(centred=False)
    n, mean = len(S), diagonal(S).mean()
    shrinkage = _LEAST_SHRINKAGE + (1 - _LEAST_SHRINKAGE) * n / (n + 2 * cotangents.count)
    S = (1 - shrinkage) * S + shrinkage * mean * jnp.eye(n, dtype=S.dtype)
    return (whitener(S) @ S).T * cotangents.scale * jnp.sqrt(cotangents.count)


def measured_error(batches: Iterable[Samples], W: Array, fitted: Any, offset: Any) -> float:
    """Return the relative error of x @ fitted + offset as x @ W, on the first samples."""
    norms, seen = [], 0
    for batch in batches:
        norms.append(_norms(batch.inputs, batch.used, W, fitted, offset).tolist())
        if (seen := seen + int(batch.used.sum())) >= _MEASURED:
            break
    error, total = (math.hypot(*column) for column in np.transpose(norms))
    return error / total if total else 0.0


@jit
@full_precision()
def _norms(x: Array, used: Array, W: Array, fitted: Any, offset: Any) -> Array:
    W = as_dense(W)
    outputs = jnp.stack([x @ (W - as_dense(fitted)) - offset, x @ W])
    outputs = jnp.where(used[:, None], outputs, 0)
    scale = scale_of(outputs)
    return jnp.sqrt(squared_norm(safe_divide(outputs, scale).reshape(2, -1), 1)) * scale


@jit
@full_precision()
def as_dense(weight: CURMatrix | Array) -> Array:
    """Return a weight as a dense matrix in at least single precision."""
    weight = weight.astype(working_dtype(weight.dtype))
    return weight.to_dense() if isinstance(weight, CURMatrix) else weight
