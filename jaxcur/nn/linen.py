"""Flax linen: the layers, `compress`, and `apply` to run what it returns.

Variables are plain trees, which `jaxcur.save` and `jaxcur.load` take as they are.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcur.base.checks import as_array
from jaxcur.base.lazy import extra
from jaxcur.nn import compression, layers
from jaxcur.nn.flax_dense import dense
from jaxcur.nn.matrix import CURMatrix
from jaxcur.nn.report import Report

with extra("flax"):
    import flax.linen as nn
    from flax.linen.dtypes import promote_dtype

__all__ = ["CURDense", "CUREmbed", "apply", "compress"]


class CURDense(nn.Module):
    """`nn.Dense` with a factored kernel.

    Attributes:
        features: the width of the output.
        rank: the rank of the kernel.
        use_bias, dtype, param_dtype: as in `nn.Dense`.
        precision, dot_general: as in `nn.Dense`. They apply to the product with each factor.
    """

    features: int
    rank: int
    use_bias: bool = True
    dtype: Any = None
    param_dtype: Any = jnp.float32
    precision: Any = None
    dot_general: Callable[..., Array] | None = None

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = x.shape[-1], self.features
        init = functools.partial(CURMatrix.init, dtype=self.param_dtype)
        self.param("kernel", init, shape, self.rank)
        if self.use_bias:
            self.param("bias", nn.initializers.zeros, (self.features,), self.param_dtype)
        return _dense(self, x)


class CUREmbed(nn.Module):
    """`nn.Embed` with a factored table.

    Attributes:
        num_embeddings: the number of rows.
        features: the length of each row.
        rank: the rank of the table.
        dtype, param_dtype: as in `nn.Embed`.
    """

    num_embeddings: int
    features: int
    rank: int
    dtype: Any = None
    param_dtype: Any = jnp.float32

    def setup(self) -> None:
        def init(key: Array) -> CURMatrix:
            sizes = self.num_embeddings, self.features, self.rank
            return layers.CUREmbedding.init(key, *sizes, dtype=self.param_dtype).weight

        table = self.param("embedding", init)
        self.table = table.astype(self.dtype or table.dtype)

    def __call__(self, ids: ArrayLike) -> Array:
        return self.table[ids]

    def attend(self, x: ArrayLike) -> Array:
        """Return x @ table.T, the logits of a model whose output is tied to its embedding."""
        x = as_array(x, "x")
        return x.astype(self.dtype or x.dtype) @ self.table.T


def _dense(layer: Any, x: ArrayLike) -> Array:
    """Run an `nn.Dense` or a `CURDense`, taking its sizes from its parameters."""
    kernel, bias = (nn.unbox(layer.get_variable("params", name)) for name in ("kernel", "bias"))
    promote = getattr(layer, "promote_dtype", promote_dtype)
    dot_class = getattr(layer, "dot_general_cls", None)
    dot_general = dot_class() if dot_class else layer.dot_general or lax.dot_general
    return dense(layer, x, kernel, bias, lambda xs, dtype: promote(*xs, dtype=dtype), dot_general)


def _run_compressed(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    """Intercept each layer whose kernel no longer has the shape that it declares."""
    layer: Any = context.module
    known = type(layer) in (nn.Dense, CURDense, nn.DenseGeneral, nn.Conv)
    if not (known and context.method_name == "__call__" and layer.has_variable("params", "kernel")):
        return call(*args, **kwargs)
    kernel, declared = nn.unbox(layer.get_variable("params", "kernel")), layer.features
    if isinstance(kernel, CURMatrix) and type(layer) in (nn.Dense, CURDense):
        return _dense(layer, args[0] if args else next(iter(kwargs.values())))
    features = (
        kernel.shape[-len(declared) :] if isinstance(declared, Sequence) else kernel.shape[-1]
    )
    object.__setattr__(layer, "features", features)  # A module is frozen.
    try:
        return call(*args, **kwargs)
    finally:
        object.__setattr__(layer, "features", declared)


def apply(model: nn.Module, variables: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a model on variables whose layers may have been narrowed or factored.

    Args:
        model: the original module.
        variables: the variables that `compress` returned.
        *args, **kwargs: the other arguments of `model.apply`.

    Returns:
        What `model.apply` returns.
    """
    with nn.intercept_methods(_run_compressed):
        return model.apply(variables, *args, **kwargs)


def compress(
    model: nn.Module,
    variables: Any,
    budget: float | int,
    calibration: Iterable[Any],
    *,
    apply: Callable[[Any, Any], Any] | None = None,
    **options: Any,
) -> tuple[Any, Report]:
    """Shrink a model's variables to a budget with `jaxcur.nn.compress`.

    Args:
        model: the module.
        variables: its variables, which are not changed.
        budget: a number of parameters, or a fraction of the present number.
        calibration: an iterable of batches, or one batch. It is required, because only a run shows
            which variables belong to an `nn.Dense`.
        apply: `apply(variables, batch)` runs the model in inference mode. It defaults to
            `model.apply`.
        **options: the keyword arguments of `jaxcur.nn.compress`.

    Returns:
        The compressed variables, which `jaxcur.nn.linen.apply` runs, and a `Report`.

    Raises:
        ValueError: as for `jaxcur.nn.compress`.
    """

    def forward(variables: Any, batch: Any) -> Any:
        with nn.intercept_methods(_run_compressed):
            return (apply or model.apply)(variables, batch)

    return compression.compress(variables, budget, forward, calibration, **options)
