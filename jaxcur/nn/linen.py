"""Flax linen: the layers, `compress`, and `apply` to run what it returns.

Variables are plain trees, which `jaxcur.save` and `jaxcur.load` take as they are.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxcur.base.lazy import extra
from jaxcur.nn import compression, layers
from jaxcur.nn.matrix import CURMatrix
from jaxcur.nn.report import Report

with extra("flax"):
    import flax.linen as nn

__all__ = ["CURDense", "CUREmbed", "apply", "compress"]


class CURDense(nn.Module):
    """`nn.Dense` with a factored kernel."""

    features: int
    rank: int
    use_bias: bool = True
    dtype: Any = None
    param_dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = x.shape[-1], self.features
        init = functools.partial(CURMatrix.init, dtype=self.param_dtype)
        self.param("kernel", init, shape, self.rank)
        if self.use_bias:
            self.param("bias", nn.initializers.zeros, (self.features,), self.param_dtype)
        return _dense(self, x)


class CUREmbed(nn.Module):
    """`nn.Embed` with a factored table."""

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
        return jnp.asarray(x, self.dtype) @ self.table.T


def _dense(layer: Any, inputs: ArrayLike) -> Array:
    """A dense layer that takes its sizes from its parameters."""
    kernel, bias = (nn.unbox(layer.get_variable("params", name)) for name in ("kernel", "bias"))
    if layer.dtype is not None:
        kernel, bias = (
            kernel.astype(layer.dtype),
            bias if bias is None else bias.astype(layer.dtype),
        )
    return layers.affine(jnp.asarray(inputs, layer.dtype), kernel, bias)


def _run_compressed(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    layer = context.module
    if type(layer) is nn.Dense and context.method_name == "__call__":
        kernel = nn.unbox(layer.get_variable("params", "kernel"))
        x = args[0] if args else kwargs["inputs"]
        if isinstance(kernel, CURMatrix) or kernel.shape != (x.shape[-1], layer.features):
            return _dense(layer, x)
    return call(*args, **kwargs)


def apply(model: nn.Module, variables: Any, *args: Any, **kwargs: Any) -> Any:
    """`model.apply`, for variables whose `nn.Dense` layers may be narrowed or factored."""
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
    """Compressed variables and a report. The options are `jaxcur.nn.compress`'s.

    `apply(variables, batch)` runs the model in inference mode. It is `model.apply` by default.
    Calibration is required: only a run shows which variables belong to an `nn.Dense`.
    """

    def forward(variables: Any, batch: Any) -> Any:
        with nn.intercept_methods(_run_compressed):
            return (apply or model.apply)(variables, batch)

    return compression.compress(variables, budget, forward, calibration, **options)
