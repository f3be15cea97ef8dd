"""Flax NNX: the layers, `compress(model, budget, calibration)`, `save` and `load`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxcur.base.lazy import extra
from jaxcur.nn import layers
from jaxcur.nn.adapter import Adapter
from jaxcur.nn.matrix import CURMatrix

with extra("flax"):
    from flax import nnx

__all__ = ["CUREmbed", "CURLinear", "compress", "load", "save"]


class _Factored(nnx.Module):
    """Holds a `CURMatrix` as the parameters `left`, `core` and `right`."""

    def _hold(self, matrix: CURMatrix, dtype: Any) -> None:
        self.left, self.core, self.right = map(nnx.Param, jax.tree.leaves(matrix))
        self.dtype = dtype

    @property
    def matrix(self) -> CURMatrix:
        matrix = CURMatrix(self.left[...], self.core[...], self.right[...])
        return matrix.astype(self.dtype or matrix.dtype)


class CURLinear(_Factored):
    """`nnx.Linear` with a factored kernel."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        rank: int,
        *,
        rngs: nnx.Rngs,
        use_bias: bool = True,
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
    ):
        layer = layers.CURLinear.init(
            rngs.params(), in_features, out_features, rank, use_bias=use_bias, dtype=param_dtype
        )
        self._hold(layer.weight, dtype)
        self.bias = nnx.data(None if layer.bias is None else nnx.Param(layer.bias))

    @property
    def in_features(self) -> int:
        return self.left.shape[0]

    @property
    def out_features(self) -> int:
        return self.right.shape[1]

    def __call__(self, x: ArrayLike) -> Array:
        bias = None if self.bias is None else jnp.asarray(self.bias[...], self.dtype)
        return layers.affine(jnp.asarray(x, self.dtype), self.matrix, bias)


class CUREmbed(_Factored):
    """`nnx.Embed` with a factored table."""

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        rank: int,
        *,
        rngs: nnx.Rngs,
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
    ):
        layer = layers.CUREmbedding.init(
            rngs.params(), num_embeddings, features, rank, dtype=param_dtype
        )
        self._hold(layer.weight, dtype)

    def __call__(self, ids: ArrayLike) -> Array:
        return self.matrix[ids]

    def attend(self, x: ArrayLike) -> Array:
        return jnp.asarray(x, self.dtype) @ self.matrix.T


# For each plain layer, the name of its matrix and its factored twin.
_TWINS: dict[type, tuple[str, Any]] = {
    nnx.Linear: ("kernel", CURLinear),
    nnx.Embed: ("embedding", CUREmbed),
}
_MATRIX_NAMES = {twin: name for name, twin in _TWINS.values()}


def _name(*path: Any) -> str:
    return "/".join(map(str, path))


def _paths(model: nnx.Module) -> dict[str, tuple[Any, ...]]:
    return {_name(*path): path for path, _ in nnx.to_flat_state(nnx.state(model))}


def _arrays(model: nnx.Module) -> dict[str, Any]:
    """A factored layer's matrix goes by its plain twin's name, so either can load the other."""
    values = nnx.traversals.flatten_mapping(nnx.to_pure_dict(nnx.state(model)))
    arrays = {_name(*path): value for path, value in values.items()}
    for path, module in nnx.iter_graph(model):
        if isinstance(module, _Factored):
            parts = (arrays.pop(_name(*path, part)) for part in ("left", "core", "right"))
            arrays[_name(*path, _MATRIX_NAMES[type(module)])] = CURMatrix(*parts)
    return arrays


def _rebuilt(model: nnx.Module, arrays: dict[str, Any]) -> nnx.Module:
    model, arrays = nnx.clone(model), dict(arrays)
    for path, module in list(nnx.iter_graph(model)):
        name = (
            _TWINS[type(module)][0] if type(module) in _TWINS else _MATRIX_NAMES.get(type(module))
        )
        if name and isinstance(matrix := arrays[_name(*path, name)], CURMatrix):
            del arrays[_name(*path, name)]
            if type(module) in _TWINS:  # in place, so that every reference to the layer follows
                delattr(module, name)
                object.__setattr__(module, "__class__", _TWINS[type(module)][1])
            module._hold(matrix, module.dtype)
        elif type(module) is nnx.Linear:
            module.in_features, module.out_features = arrays[_name(*path, "kernel")].shape
    paths = _paths(model)
    for name, array in arrays.items():
        if isinstance(array, CURMatrix) or name not in paths:
            raise ValueError(f"The model's layer cannot hold the {type(array).__name__} at {name}.")
    nnx.update(
        model, nnx.traversals.unflatten_mapping({paths[name]: arrays[name] for name in arrays})
    )
    return model


def _factorable(model: nnx.Module) -> set[str]:
    modules = nnx.iter_graph(model)
    return {_name(*path, _TWINS[type(x)][0]) for path, x in modules if type(x) in _TWINS}


_ADAPTER = Adapter(_arrays, _rebuilt, _factorable, lambda model, batch: model(batch))
compress, save, load = _ADAPTER.compress, _ADAPTER.save, _ADAPTER.load
