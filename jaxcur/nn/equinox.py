"""Equinox: the layers, `compress(model, budget, calibration)`, `save` and `load`.

Equinox's own layers use their weight through `@` or an index, so they hold a `CURMatrix` as it is.
By default `compress` maps the model over each batch's first axis.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxcur.base.lazy import extra
from jaxcur.nn import layers
from jaxcur.nn.adapter import Adapter
from jaxcur.nn.matrix import CURMatrix
from jaxcur.nn.names import named_leaves

with extra("equinox"):
    import equinox as eqx

__all__ = ["CUREmbedding", "CURLinear", "compress", "load", "save"]


class CURLinear(eqx.Module):
    """`eqx.nn.Linear` with a factored weight, of shape (out_features, in_features).

    Args:
        in_features: the width of the input.
        out_features: the width of the output.
        rank: the rank of the weight.
        use_bias, dtype, key: as in `eqx.nn.Linear`.

    Raises:
        ValueError: if `rank` is below 1 or exceeds either width.
    """

    weight: CURMatrix
    bias: Array | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        rank: int,
        use_bias: bool = True,
        dtype: DTypeLike = jnp.float32,
        *,
        key: Array,
    ):
        layer = layers.CURLinear.init(
            key, in_features, out_features, rank, use_bias=use_bias, dtype=dtype
        )
        self.weight, self.bias = layer.weight.T, layer.bias

    def __call__(self, x: Array, *, key: Array | None = None) -> Array:
        return layers.CURLinear(self.weight.T, self.bias).apply(x)


class CUREmbedding(eqx.Module):
    """`eqx.nn.Embedding` with a factored table.

    Args:
        num_embeddings: the number of rows.
        embedding_size: the length of each row.
        rank: the rank of the table.
        dtype, key: as in `eqx.nn.Embedding`.

    Raises:
        ValueError: if `rank` is below 1 or exceeds either side.
    """

    weight: CURMatrix

    def __init__(
        self,
        num_embeddings: int,
        embedding_size: int,
        rank: int,
        dtype: DTypeLike = jnp.float32,
        *,
        key: Array,
    ):
        init = layers.CUREmbedding.init
        self.weight = init(key, num_embeddings, embedding_size, rank, dtype=dtype).weight

    def __call__(self, x: Array, *, key: Array | None = None) -> Array:
        return self.weight[x]


def _is_factored(node: Any) -> bool:
    return isinstance(node, CURMatrix)


def _arrays(model: eqx.Module) -> dict[str, Any]:
    leaves = named_leaves(model, _is_factored)
    return {name: leaf for name, leaf in leaves.items() if eqx.is_array(leaf) or _is_factored(leaf)}


def _rebuild(model: eqx.Module, arrays: dict[str, Any]) -> eqx.Module:
    leaves = named_leaves(model, _is_factored) | arrays
    model = jax.tree.unflatten(jax.tree.structure(model, _is_factored), leaves.values())
    return _with_true_sizes(model)


def _with_true_sizes(tree: Any) -> Any:
    """Update the widths that layers record. In `eqx.nn.Shared`, a layer may have no weight."""
    sizes = {}
    if type(tree) is eqx.nn.Linear and hasattr(tree.weight, "shape"):
        sizes = dict(zip(("out_features", "in_features"), tree.weight.shape[-2:], strict=True))
    elif isinstance(tree, eqx.nn.Conv) and hasattr(tree.weight, "shape"):
        outputs, inputs = tree.weight.shape[-tree.num_spatial_dims - 2 :][:2]
        sizes = {"out_channels": outputs, "in_channels": inputs * tree.groups}
    elif type(tree) is eqx.nn.MultiheadAttention:
        weights = {"qk_size": tree.query_proj.weight, "vo_size": tree.value_proj.weight}
        shapes = {field: w.shape for field, w in weights.items() if hasattr(w, "shape")}
        sizes = {field: shape[-2] // tree.num_heads for field, shape in shapes.items()}

    def is_inner_layer(node: Any) -> bool:
        return node is not tree and isinstance(node, eqx.Module)

    # This makes a copy, whose static fields can then be set.
    result = jax.tree.map(
        lambda x: _with_true_sizes(x) if is_inner_layer(x) else x, tree, is_leaf=is_inner_layer
    )
    for field, size in sizes.items():
        if getattr(result, field) != "scalar":
            object.__setattr__(result, field, size)
    return result


def _factorable(model: eqx.Module) -> set[str]:
    def is_plain(node: Any) -> bool:
        return type(node) in (eqx.nn.Linear, eqx.nn.Embedding)

    nodes = named_leaves(model, is_plain).items()
    return {f"{name}/weight".lstrip("/") for name, node in nodes if is_plain(node)}


_ADAPTER = Adapter(_arrays, _rebuild, _factorable, lambda model, batch: jax.vmap(model)(batch))
compress, save, load = _ADAPTER.compress, _ADAPTER.save, _ADAPTER.load
