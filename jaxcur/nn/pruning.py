"""Narrowing a hidden layer by an interpolative decomposition of its activations.

The kept units are columns of the activations H, and the others are interpolated from them. With
each row of the next weight W normalised, the new weight V and the bias b minimise

    mean ||H W - H[:, kept] V - b||^2 + ridge ||W[kept] - V||^2,

so V moves away from the trained weight only as far as the samples justify. The units are chosen by
backward elimination on the Gram matrix of H, as in Optimal Brain Surgeon (Hassibi and Stork, 1992).
With d units and n outputs, that costs O(d^2 (d + n)) operations, whatever the number of samples.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcur.base.checks import as_count
from jaxcur.base.numerics import epsilon, real_dot, safe_divide, safe_sqrt, scale_of, squared_norm
from jaxcur.base.programs import jit
from jaxcur.base.pytree import pytree
from jaxcur.base.status import (
    Status,
    finite_status,
    nan_on_failure,
    raise_on_failure,
    status_unless,
)
from jaxcur.base.xla import diagonal, full_precision, take
from jaxcur.linalg.cholesky import whitener
from jaxcur.linalg.regression import backward_elimination, block_elimination
from jaxcur.nn.arguments import as_weight
from jaxcur.nn.moments import Moments

_RIDGE = 0.5  # It multiplies a dropped unit's residual variance and the units per sample.
_INHERITED_RIDGE = 1.5  # It multiplies the units' own variances and the units per sample.


@pytree
class Pruned:
    """The approximation hidden @ w_out ~ hidden[..., indices] @ weight + bias.

    Attributes:
        indices: (count,), the kept units in ascending order, as int32.
        weight: (count, outputs), in the dtype of `w_out`.
        bias: (outputs,), to be added to the bias that the layer had.
        rel_error: the relative error of the output on the calibration samples.
        status: a `Status` code. If it is not `OK`, the floats are NaN.
    """

    indices: Array
    weight: Array
    bias: Array
    rel_error: Array
    status: Array

    def check(self) -> Pruned:
        """Check the result of a jitted or vmapped program. Under a trace this does nothing.

        Returns:
            This result, if every status is `OK`.

        Raises:
            ValueError: naming the cause of the first failure.
        """
        raise_on_failure(self.status)
        return self


def prune_neurons(
    hidden: ArrayLike | Iterable[ArrayLike] | Moments,
    w_out: ArrayLike,
    count: int,
    *,
    bias: bool = True,
) -> Pruned:
    """Keep `count` hidden units, and fold the others into the next layer.

    Take the same `indices` from whatever produces the units: the first weight and its bias and, in
    a gated MLP, those of the gate. Derivatives flow through the fit at the chosen units.

    Args:
        hidden: what `w_out` multiplies, on more than `count` calibration samples: an array of shape
            (..., units), an iterable of such batches, or their `Moments`.
        w_out: the next weight, of shape (units, outputs).
        count: the number of units to keep. It is static under jit.
        bias: false if the next layer cannot take a bias. The result's bias is then zero.

    Returns:
        The kept units, and the weight and bias that replace `w_out`.

    Raises:
        ValueError: if the shapes disagree, `count` is out of range, there are too few samples, or
            an entry is not finite. Under a trace, the last two set the status instead.

    Examples:
        >>> import jax
        >>> x = jax.random.normal(jax.random.key(0), (200, 3))
        >>> hidden, w_out = jnp.hstack([x, 2 * x + 1]), jnp.ones((6, 4))
        >>> p = prune_neurons(hidden, w_out, 3)
        >>> output = hidden[:, p.indices] @ p.weight + p.bias[None]
        >>> bool(jnp.allclose(output, hidden @ w_out, atol=0.03))
        True
    """
    w_out, moments = as_weight(w_out, "w_out"), Moments.of(hidden, "hidden")
    if (units := len(moments.scaled_mean)) != len(w_out):
        raise ValueError(
            f"hidden has {units} units, but w_out has shape {w_out.shape}, not (units, outputs)."
        )
    return _prune(moments, w_out, as_count(count, "count", len(w_out)), bias).check()


@functools.partial(jit, static_argnames=("count", "bias"))
@full_precision()
def _prune(moments: Moments, w_out: Array, count: int, bias: bool) -> Pruned:
    layer, dtype = _Regression.of(moments, w_out, bias), w_out.dtype
    kept = rank_units(moments, w_out, count, bias).order[0, :count]
    trained = take(w_out, kept)
    folded = layer.folded(kept, count, layer.ridge(kept))
    weight = (trained + folded * take(layer.row_scales, kept)).astype(dtype)

    # The bias and the error are those of the weight after its rounding to the model's dtype.
    change = (trained.astype(layer.W.dtype) - weight) / take(layer.row_scales, kept)
    residual, mean = layer.W.at[kept].set(change), moments.scaled_mean * layer.norms
    total = real_dot(layer.W, layer.G @ layer.W).sum() + bias * squared_norm(mean @ layer.W)
    rel_error = safe_sqrt(
        safe_divide(jnp.maximum(real_dot(residual, layer.G @ residual).sum(), 0), total)
    )
    offset = bias * (mean @ residual) * moments.scale * layer.scale

    enough = (moments.count > count) | (count == len(w_out))
    status = jnp.maximum(
        finite_status(moments.scaled_covariance, w_out, failure=Status.LAYER_NOT_FINITE),
        status_unless(enough, Status.TOO_FEW_SAMPLES),
    )
    ascending = jnp.argsort(kept)
    weight, offset, rel_error = nan_on_failure((take(weight, ascending), offset, rel_error), status)
    return Pruned(
        take(kept, ascending), weight.astype(dtype), offset.astype(dtype), rel_error, status
    )


class _Regression(NamedTuple):
    """A layer with normalised rows, W = w_out / (scale * norms), and the Gram matrix G to match.

    Its methods take some units, most useful first, of which only the first `count` are kept. That
    count may be traced, so that layers of one shape share their compiled code.
    """

    G: Array
    W: Array
    norms: Array
    scale: Array
    samples: Array

    @classmethod
    def of(cls, moments: Moments, w_out: Array, bias: bool) -> _Regression:
        W = w_out.astype(moments.scaled_mean.dtype)
        scale = scale_of(W)
        # A unit with no outgoing weight can still predict the others.
        norms = jnp.maximum(safe_sqrt(squared_norm(W / scale, 1)), 1e-6)
        G = moments.scaled_second(centred=bias) * norms * norms[:, None]
        return cls(G, W / scale / norms[:, None], norms, scale, moments.count)

    @property
    def row_scales(self) -> Array:
        return (self.norms * self.scale)[:, None]

    def whitener(self, units: Array, count: Array | int, ridge: Array | float) -> Array:
        """Return Z with Z^T Z = (G[kept, kept] + diag(ridge))^-1, leaving out dependent units."""
        kept = jnp.arange(len(units)) < count
        G = take(take(self.G, units), units, 1) + ridge * jnp.eye(len(units), dtype=self.G.dtype)
        return whitener(jnp.where(kept & kept[:, None], G, 0))

    def ridge(self, kept: Array) -> Array:
        """Return an empirical Bayes ridge, which vanishes with ample samples or a zero residual."""
        n, count = len(self.G), len(kept)
        explained = squared_norm(self.whitener(kept, count, 0) @ take(self.G, kept))
        residual = jnp.maximum(diagonal(self.G).sum() - explained, 0)
        return _RIDGE * residual / max(n - count, 1) * n / jnp.maximum(self.samples - count, 1)

    def folded(self, units: Array, count: Array | int, ridge: Array) -> Array:
        """Return what the rows of W at `units` gain by standing in for those that are dropped."""
        Z = self.whitener(units, count, ridge)
        dropped = self.W.at[units].multiply((jnp.arange(len(units)) >= count)[:, None])
        return Z.T @ (Z @ (take(self.G, units) @ dropped))


class Ranking(NamedTuple):
    """The result of backward elimination.

    Attributes:
        order: for each group, its units or blocks, most useful first.
        gains: the decrease in the mean squared error due to each place in that order, over the
            squared scales of the moments and of the weight.
        ridge: the ridge that was used, over the mean variance.
    """

    order: Array
    gains: Array
    ridge: Array


@functools.partial(jit, static_argnames=("count", "bias"))
@full_precision()
def rank_units(
    moments: Moments,
    w_out: Array,
    count: int,
    bias: bool,
    blocks: Array | None = None,
    caution: float = 1.0,
) -> Ranking:
    """Order the units by backward elimination, with the ridge that suits keeping `count` of them.

    Args:
        blocks: if units must go together, as `block_elimination` takes them.
        caution: a factor for the ridge.
    """
    layer = _Regression.of(*lax.stop_gradient((moments, w_out)), bias)
    variances, n = diagonal(layer.G), len(layer.G)
    shared = caution * layer.ridge(jnp.argsort(-variances)[:count])
    # The second term bounds the condition number, so that the inverse keeps half of its digits.
    ridge = shared + epsilon(shared) ** 0.5 / 4 * variances + jnp.finfo(shared.dtype).tiny ** 0.5
    deviations = jnp.sqrt(variances + ridge)
    Z = layer.whitener(jnp.arange(n), n, ridge) * deviations
    P, W = Z.T @ Z, layer.W * deviations[:, None]
    order, costs = backward_elimination(P, W) if blocks is None else block_elimination(P, W, blocks)
    return Ranking(
        jnp.atleast_2d(order)[:, ::-1], costs[::-1], safe_divide(shared, variances.mean())
    )


@functools.partial(jit, static_argnames="bias")
@full_precision()
def refit(
    joint: Moments, w_out: Array, units: Any, count: int, bias: bool, ridge: Array
) -> list[tuple[Array, Array]]:
    """Fit a layer to the first `count` of `units`, and make up for the errors of earlier layers.

    Args:
        joint: the moments of the layer's inputs, followed by the errors that its outputs inherit.
        ridge: as `rank_units` gives it.

    Returns:
        A weight, which is zero at the dropped units, and a change in the bias: first without the
        correction of inherited errors, and then with it.
    """
    n = len(w_out)
    inputs = Moments(
        joint.count, joint.scale, joint.scaled_mean[:n], joint.scaled_covariance[:n, :n]
    )
    layer, kept = _Regression.of(inputs, w_out, bias), jnp.arange(len(units)) < count
    second, variances = joint.scaled_second(centred=bias), diagonal(layer.G)
    row_scales = take(layer.row_scales, units)
    folded = layer.folded(units, count, ridge * variances.mean()) * row_scales
    # Inherited errors are mostly noise to this layer, so their fit needs a far larger ridge.
    sizes = take(variances, units) + variances.mean()
    Z = layer.whitener(units, count, _INHERITED_RIDGE * sizes * count / joint.count)
    overlaps = take(second[:n, n:] * layer.norms[:, None], units)
    correction = Z.T @ (Z @ overlaps) * take(layer.norms, units)[:, None]

    def padded(change: Array, inherited: Array | float) -> tuple[Array, Array]:
        rows = jnp.where(kept[:, None], take(w_out, units) + change, 0).astype(w_out.dtype)
        weight = jnp.zeros_like(w_out).at[units].set(rows)
        lost = joint.scaled_mean[:n] @ (w_out.astype(second.dtype) - weight)
        return weight, bias * (lost + inherited) * joint.scale

    return [padded(folded, 0), padded(folded + correction, joint.scaled_mean[n:])]
