"""Flax NNX: the layers, `compress(model, budget, calibration)`, `save` and `load`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcur.base.checks import as_array
from jaxcur.base.lazy import extra
from jaxcur.nn import layers
from jaxcur.nn.adapter import Adapter
from jaxcur.nn.flax_dense import dense
from jaxcur.nn.matrix import CURMatrix

with extra("flax"):
    from flax import nnx
    from flax.nnx.nn.dtypes import promote_dtype

__all__ = ["CUREmbed", "CURLinear", "compress", "load", "save"]

_FACTORS = "left", "core", "right"


class _Factored(nnx.Module):
    """A layer that holds a `CURMatrix` as the parameters `left`, `core` and `right`."""

    dtype: Any

    def _set_factors(self, factors: list[nnx.Param]) -> None:
        self.left, self.core, self.right = factors

    def _stored_matrix(self) -> CURMatrix:
        return CURMatrix(self.left[...], self.core[...], self.right[...])

    @property
    def matrix(self) -> CURMatrix:
        """The factored matrix, in the dtype of the layer's computation."""
        return self._stored_matrix().astype(self.dtype or self.left.dtype)


class CURLinear(_Factored):
    """`nnx.Linear` with a factored kernel.

    Args:
        in_features: the width of the input.
        out_features: the width of the output.
        rank: the rank of the kernel.
        rngs: the source of the initial parameters.
        use_bias, dtype, param_dtype: as in `nnx.Linear`.
        precision, dot_general: as in `nnx.Linear`. They apply to the product with each factor.

    Raises:
        ValueError: if `rank` is below 1 or exceeds either width.
    """

    kernel = property(_Factored._stored_matrix)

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
        precision: Any = None,
        dot_general: Callable[..., Array] = lax.dot_general,
    ):
        layer = layers.CURLinear.init(
            rngs.params(), in_features, out_features, rank, use_bias=use_bias, dtype=param_dtype
        )
        self._set_factors(_as_params(layer.weight))
        self.bias = nnx.data(None if layer.bias is None else nnx.Param(layer.bias))
        self.in_features, self.out_features = in_features, out_features
        self.dtype, self.promote_dtype = dtype, promote_dtype
        self.precision, self.dot_general = precision, dot_general

    def __call__(self, x: ArrayLike, out_sharding: Any = None) -> Array:
        bias = None if self.bias is None else self.bias[...]
        return dense(self, x, self.kernel, bias, self.promote_dtype, self.dot_general, out_sharding)


class CUREmbed(_Factored):
    """`nnx.Embed` with a factored table.

    Args:
        num_embeddings: the number of rows.
        features: the length of each row.
        rank: the rank of the table.
        rngs: the source of the initial parameters.
        dtype, param_dtype: as in `nnx.Embed`.

    Raises:
        ValueError: if `rank` is below 1 or exceeds either side.
    """

    embedding = property(_Factored._stored_matrix)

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
        init = layers.CUREmbedding.init
        table = init(rngs.params(), num_embeddings, features, rank, dtype=param_dtype).weight
        self._set_factors(_as_params(table))
        self.dtype = dtype

    def __call__(self, ids: ArrayLike) -> Array:
        return self.matrix[ids]

    def attend(self, x: ArrayLike) -> Array:
        """Return x @ table.T, the logits of a model whose output is tied to its embedding."""
        x = as_array(x, "x")
        return x.astype(self.dtype or x.dtype) @ self.matrix.T


_FACTORED_CLASS: dict[type, type] = {nnx.Linear: CURLinear, nnx.Embed: CUREmbed}
_ATTRIBUTE: dict[type, str] = {
    nnx.Linear: "kernel",
    CURLinear: "kernel",
    nnx.Embed: "embedding",
    CUREmbed: "embedding",
}


def _as_params(matrix: CURMatrix) -> list[nnx.Param]:
    return [nnx.Param(factor) for factor in jax.tree.leaves(matrix)]


def _name(*path: Any) -> str:
    return "/".join(map(str, path))


def _variable_names(model: nnx.Module) -> dict[int, str]:
    """Return the name of each variable, by its id. A shared variable has its first path."""
    names: dict[int, str] = {}
    for path, node in nnx.iter_graph(model):
        if isinstance(node, nnx.Variable):
            names.setdefault(id(node), _name(*path))
    return names


def _layers(model: nnx.Module) -> list[tuple[str, Any]]:
    """Return the linear and embedding layers, each with the name of its matrix.

    Tied layers have the same name. A factored matrix has the name of the dense one, so that a
    checkpoint of a compressed model loads into a fresh one.
    """
    names, factored, found = _variable_names(model), dict[int, str](), []
    for path, layer in nnx.iter_graph(model):
        if attribute := _ATTRIBUTE.get(type(layer)):
            name = _name(*path, attribute)
            if isinstance(layer, _Factored):
                found.append((factored.setdefault(id(layer.left), name), layer))
            else:
                found.append((names.get(id(getattr(layer, attribute)), name), layer))
    return found


def _arrays(model: nnx.Module) -> dict[str, Any]:
    values = nnx.traversals.flatten_mapping(nnx.to_pure_dict(nnx.state(model)))
    arrays, names = {_name(*path): value for path, value in values.items()}, _variable_names(model)
    for name, layer in _layers(model):
        if isinstance(layer, _Factored) and name not in arrays:
            parts = (arrays.pop(names[id(getattr(layer, part))]) for part in _FACTORS)
            arrays[name] = CURMatrix(*parts)
    return arrays


def _rebuild(model: nnx.Module, arrays: dict[str, Any]) -> nnx.Module:
    model = nnx.clone(model)
    factors = {name: _as_params(x) for name, x in arrays.items() if isinstance(x, CURMatrix)}
    placed = set()
    for name, layer in _layers(model):
        if name in factors:
            if type(layer) in _FACTORED_CLASS:  # In place, so that every reference to it follows.
                delattr(layer, _ATTRIBUTE[type(layer)])
                object.__setattr__(layer, "__class__", _FACTORED_CLASS[type(layer)])
            layer._set_factors(factors[name])
            placed.add(name)

    paths = {_name(*path): path for path, _ in nnx.to_flat_state(nnx.state(model))}
    unplaced = {name: x for name, x in arrays.items() if name not in placed}
    for name, x in unplaced.items():
        if name in factors or name not in paths:
            raise ValueError(f"The model's layer cannot hold the {type(x).__name__} at {name}.")
    # A dense matrix remains, under another name, if some other module shared it.
    if extra_names := _arrays(model).keys() - arrays.keys() if placed else None:
        raise ValueError(f"A factored matrix is tied to {min(extra_names)}, which cannot hold it.")
    nnx.update(model, nnx.traversals.unflatten_mapping({paths[n]: x for n, x in unplaced.items()}))
    for _, layer in nnx.iter_graph(model):
        _record_sizes(layer)
    return model


def _record_sizes(layer: Any) -> None:
    """Update the widths that a layer records beside its parameters, which may be stacked."""
    if type(layer) in (nnx.Linear, CURLinear):
        layer.in_features, layer.out_features = layer.kernel.shape[-2:]
    elif type(layer) is nnx.LinearGeneral:
        shape, n_in, n_out = layer.kernel.shape, len(layer.in_features), len(layer.out_features)
        layer.in_features, layer.out_features = shape[-n_out - n_in : -n_out], shape[-n_out:]
    elif type(layer) is nnx.Conv:
        layer.kernel_shape = shape = layer.kernel.shape[-len(layer.kernel_shape) :]
        layer.in_features, layer.out_features = shape[-2] * layer.feature_group_count, shape[-1]
    elif type(layer) is nnx.BatchNorm:
        layer.num_features = layer.mean.shape[-1]
    elif type(layer) is nnx.MultiHeadAttention:
        layer.num_heads, layer.head_dim = layer.query.kernel.shape[-2:]
        layer.num_kv_heads = layer.key.kernel.shape[-2]
        layer.qkv_features = layer.num_heads * layer.head_dim


def _factorable(model: nnx.Module) -> set[str]:
    """Return the names of the matrices that only `nnx.Linear` and `nnx.Embed` layers hold."""
    model, variables = nnx.clone(model), {}
    for name, layer in _layers(model):
        if type(layer) in _FACTORED_CLASS:
            variables[name] = getattr(layer, _ATTRIBUTE[type(layer)])
            delattr(layer, _ATTRIBUTE[type(layer)])
    remaining = _variable_names(model)
    return {name for name, variable in variables.items() if id(variable) not in remaining}


_ADAPTER = Adapter(_arrays, _rebuild, _factorable, lambda model, batch: model(batch))
compress, save, load = _ADAPTER.compress, _ADAPTER.save, _ADAPTER.load
