"""Narrowing a hidden layer to a skeleton of its activations.

The kept units are columns of the activations H, and the rest are interpolated from them. With each
row of the next weight W at unit length, the fit minimises

    mean ||H W - H[:, kept] V - b||^2 + ridge ||W - V||^2,

so it moves away from the trained weight only as far as the samples justify.
"""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcur.base.checks import as_count
from jaxcur.base.numerics import epsilon, full_precision
from jaxcur.base.pytree import pytree
from jaxcur.base.status import Status, finite_status, poison, raise_on_failure, status_unless
from jaxcur.linalg.basics import diagonal, divide, energy, inner, root, take, unit_of
from jaxcur.linalg.cholesky import whitener
from jaxcur.linalg.regression import backward_elimination
from jaxcur.nn.matrix import as_weight
from jaxcur.nn.moments import Moments

_RIDGE = 0.5  # times a dropped unit's unexplained variance, times units per sample


@pytree
class Pruned:
    """hidden @ w_out ~ hidden[..., indices] @ weight + bias.

    Attributes:
        indices: the kept units, ascending, as int32.
        weight, bias: in the dtype of `w_out`. Add `bias` to the one that the layer had.
        rel_error: on the calibration samples.
        status: a `Status` code. If it is not `OK`, the floats are NaN.
    """

    indices: Array
    weight: Array
    bias: Array
    rel_error: Array
    status: Array


def prune_neurons(
    hidden: ArrayLike | Iterable[ArrayLike] | Moments,
    w_out: ArrayLike,
    count: int,
    *,
    bias: bool = True,
) -> Pruned:
    """Keep `count` hidden units, and fold the others into the next layer.

    Take the same `indices` from whatever makes the units: the first weight and its bias, and in a
    gated MLP the gate's too. Derivatives flow through the fit at the chosen units.

    Args:
        hidden: what `w_out` multiplies, on more than `count` calibration samples: an array of shape
            (..., units), an iterable of such batches, or their `Moments`.
        w_out: the next weight, of shape (units, outputs).
        count: how many units to keep. Static under jit.
        bias: false if the next layer cannot take a bias. The result's is then zero.

    Examples:
        >>> x = jax.random.normal(jax.random.key(0), (200, 3))
        >>> hidden, w_out = jnp.hstack([x, 2 * x + 1]), jnp.ones((6, 4))
        >>> p = prune_neurons(hidden, w_out, 3)
        >>> output = hidden[:, p.indices] @ p.weight + p.bias[None]
        >>> bool(jnp.allclose(output, hidden @ w_out, atol=0.03))
        True
    """
    w_out, moments = as_weight(w_out, "w_out"), Moments.of(hidden, "hidden")
    if len(moments.mean) != len(w_out):
        raise ValueError(
            f"hidden has {len(moments.mean)} units, but w_out has shape {w_out.shape}: it must be "
            "(units, outputs)."
        )
    pruned = _prune(moments, w_out, as_count(count, "count", len(w_out)), bias)
    raise_on_failure(pruned.status)
    return pruned


@functools.partial(jax.jit, static_argnames=("count", "bias"))
def _prune(moments: Moments, w_out: Array, count: int, bias: bool) -> Pruned:
    return refit(moments, w_out, rank_units(moments, w_out, count, bias)[0][:count], bias)


class _Regression(NamedTuple):
    """A layer with rows of unit length, W = w_out / (unit * lengths), and its units' moments G."""

    G: Array
    W: Array
    lengths: Array
    unit: Array
    samples: Array

    @classmethod
    def of(cls, moments: Moments, w_out: Array, bias: bool) -> "_Regression":
        W = w_out.astype(moments.mean.dtype)
        unit = unit_of(W)
        lengths = lax.stop_gradient(root(energy(W / unit, 1)))
        lengths = jnp.maximum(lengths, 1e-6)  # a unit that nothing reads can still predict others
        G = moments.second(centred=bias) * lengths * lengths[:, None]
        return cls(G, W / unit / lengths[:, None], lengths, unit, moments.count)

    def whitener(self, kept: Array, ridge: Array | float) -> Array:
        """Z, with Z^T Z the inverse of G[kept, kept] + diag(ridge), less any dependent units."""
        G = take(take(self.G, kept), kept, 1) + ridge * jnp.eye(len(kept), dtype=self.G.dtype)
        return whitener(G)

    def ridge(self, kept: Array) -> Array:
        """Empirical Bayes. It vanishes with ample samples, and where `kept` explains the rest."""
        units, count = len(self.G), len(kept)
        missed = diagonal(self.G).sum() - energy(self.whitener(kept, 0) @ take(self.G, kept))
        spare = jnp.maximum(self.samples - count, 1)
        unexplained = jnp.maximum(missed, 0) / max(units - count, 1) * self.samples / spare
        return _RIDGE * unexplained * units / self.samples


@functools.partial(jax.jit, static_argnames=("aim", "bias"))
@full_precision()
def rank_units(moments: Moments, w_out: Array, aim: int, bias: bool) -> tuple[Array, Array]:
    """The units, most useful first, and what each takes off the mean squared error in that order.

    The ridge is the one that suits keeping `aim` of them.
    """
    layer = _Regression.of(*lax.stop_gradient((moments, w_out)), bias)
    variances = diagonal(layer.G)
    # The floor leaves the inverse half of its digits.
    ridge = layer.ridge(jnp.argsort(-variances)[:aim]) + epsilon(variances) ** 0.5 / 4 * variances
    ridge += jnp.finfo(variances.dtype).tiny ** 0.5
    sizes = jnp.sqrt(variances + ridge)
    Z = layer.whitener(jnp.arange(len(sizes)), ridge) * sizes
    order, costs = backward_elimination(Z.T @ Z, layer.W * sizes[:, None])
    return order[::-1], costs[::-1] * (layer.unit * moments.unit) ** 2


@functools.partial(jax.jit, static_argnames="bias")
@full_precision()
def refit(moments: Moments, w_out: Array, ranked: Array, bias: bool) -> Pruned:
    """Fold all other units into the `ranked` ones, which are best given most useful first."""
    layer = _Regression.of(moments, w_out, bias)
    Z = layer.whitener(ranked, layer.ridge(ranked))
    dropped = layer.W.at[ranked].set(0)
    folded = Z.T @ (Z @ (take(layer.G, ranked) @ dropped))
    change = dropped.at[ranked].set(-folded)

    mean = moments.mean * layer.lengths
    total = inner(layer.W, layer.G @ layer.W).sum() + bias * energy(mean @ layer.W)
    rel_error = root(divide(jnp.maximum(inner(change, layer.G @ change).sum(), 0), total))
    weight = take(w_out, ranked) + folded * (take(layer.lengths, ranked) * layer.unit)[:, None]
    offset = bias * (mean @ change) * moments.unit * layer.unit

    enough = (moments.count > len(ranked)) | (len(ranked) == len(w_out))
    status = jnp.maximum(
        finite_status(moments.covariance, w_out, trouble=Status.LAYER_NOT_FINITE),
        status_unless(enough, Status.TOO_FEW_SAMPLES),
    )
    ascending = jnp.argsort(ranked)
    weight, offset, rel_error = poison((take(weight, ascending), offset, rel_error), status)
    dtype = w_out.dtype
    return Pruned(
        take(ranked, ascending), weight.astype(dtype), offset.astype(dtype), rel_error, status
    )
