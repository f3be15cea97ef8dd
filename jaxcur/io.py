"""Saving and loading results and parameter trees, as safetensors files.

The file's metadata holds the format's version, and the tree as JSON. In it, each node is an object
with one key: "array", "key", "value", "dict", "list", "tuple", "csr", "bcoo", a kind of date, or
the public name of a class.
"""

import datetime
import json
import os
import pkgutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcur.operators.formats import is_instance, is_scipy

_VERSION = 1
_RESULTS = "CUR", "Info", "Factors", "Interpolative", "Selection", "Stream"
_LAYERS = "CURMatrix", "CURLinear", "CUREmbedding", "CURLoRA", "KVCache", "SoftSelector"
_STATES = "LowRankPenalty", "Moments", "Pruned"
_APPS = (
    *("Encoder", "LinearModel", "Landmarks", "Reduction", "Coreset", "CanonicalPairs"),
    *("Clusters", "Components", "PCASketch", "OnlinePCA"),
)
_CLASSES = (
    {name: name for name in _RESULTS}
    | {name: f"nn.{name}" for name in _LAYERS + _STATES}
    | {name: f"apps.{name}" for name in _APPS}
)


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Write arrays, the library's results and layers, and dicts, lists and tuples of them.

    The file is replaced in one step, so a save that fails leaves the old one whole.
    """
    import safetensors.numpy

    arrays: dict[str, np.ndarray] = {}
    metadata = {"jaxcur.tree": json.dumps(_encode(tree, arrays)), "jaxcur.format": str(_VERSION)}
    path = Path(path).resolve()
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".jaxcur") as folder:
        draft = Path(folder, path.name)
        draft.touch()
        mode = (path if path.exists() else draft).stat().st_mode  # safetensors makes files private
        safetensors.numpy.save_file(arrays, draft, metadata)
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        draft.replace(path)


def load(path: str | os.PathLike[str]) -> Any:
    """Read what `save` wrote, bit for bit. No code in the file is run.

    Arrays come back as JAX's, except that 64-bit ones stay NumPy's unless x64 is on.
    """
    import safetensors

    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            version = metadata.get("jaxcur.format")
            if version is None:
                raise ValueError(f"{path} was not written by jaxcur.save.")
            if version != str(_VERSION):
                raise ValueError(f"{path} has format {version}: upgrade jaxcur to read it.")
            return _decode(json.loads(metadata["jaxcur.tree"]), file)
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError) as error:
        raise ValueError(f"{path} is damaged, or is not a safetensors file: {error}") from error


def _class_named(name: str) -> type:
    return pkgutil.resolve_name(f"jaxcur:{_CLASSES[name]}")


def _encode(node: Any, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    kind = type(node).__name__
    if isinstance(node, jax.Array) and jax.dtypes.issubdtype(node.dtype, jax.dtypes.prng_key):
        return {"key": [_encode(jax.random.key_data(node), arrays), str(jax.random.key_impl(node))]}
    if (
        isinstance(node, jax.Array | np.ndarray | np.generic)
        and np.dtype(node.dtype).kind not in "OUSMm"
    ):
        # Plain bytes, since safetensors lacks some of JAX's dtypes.
        host = np.asarray(node, node.dtype.newbyteorder("<"))
        arrays[str(len(arrays))] = host.ravel().view(np.uint8)
        return {"array": [str(len(arrays) - 1), host.dtype.name, host.shape]}
    if is_scipy(node) and node.format == "csr":
        parts = [_encode(x, arrays) for x in (node.data, node.indices, node.indptr)]
        return {"csr": [kind.endswith("matrix"), parts, node.shape]}
    if is_instance(node, "jax.experimental.sparse", "BCOO"):
        parts = [_encode(x, arrays) for x in (node.data, node.indices)]
        return {"bcoo": [parts, node.shape, node.indices_sorted, node.unique_indices]}
    if is_instance(node, "pandas", "Timestamp"):
        zone = getattr(node.tz, "key", None) or getattr(node.tz, "zone", None)
        return {"timestamp": [node.isoformat(), node.unit, zone]}
    if is_instance(node, "pandas", "Period"):
        return {"period": [node.ordinal, node.freqstr]}
    if is_instance(node, "pandas", "Timedelta"):
        return {"timedelta": [int(node.asm8.astype(np.int64)), node.unit]}
    if is_instance(node, "pandas", "Interval"):
        ends = [x.item() if isinstance(x, np.generic) else x for x in (node.left, node.right)]
        return {"interval": _encode([*ends, node.closed], arrays)}
    if type(node) in (datetime.date, datetime.datetime):
        return {kind: node.isoformat()}
    if node is None or isinstance(node, bool | int | float | str):
        return {"value": node}
    if isinstance(node, Mapping):
        return {"dict": [[_encode(x, arrays) for x in item] for item in node.items()]}
    if type(node) in (list, tuple):
        return {kind: [_encode(child, arrays) for child in node]}
    if kind in _CLASSES and type(node) is _class_named(kind):
        return {kind: {name: _encode(child, arrays) for name, child in vars(node).items()}}
    raise TypeError(
        f"Cannot save a {kind}: use arrays, jaxcur's own types, and dicts, lists or tuples of them."
    )


def _host_array(content: Any, file: Any) -> np.ndarray:
    name, dtype, shape = content
    return file.get_tensor(name).view(jnp.dtype(dtype)).reshape(shape)


def _pandas_label(kind: str, content: Any) -> Any:
    import pandas

    match kind:
        case "timestamp":
            moment = pandas.Timestamp(content[0]).as_unit(content[1])
            return moment.tz_convert(content[2]) if content[2] else moment
        case "period":
            return pandas.Period(ordinal=content[0], freq=content[1])
        case "timedelta":
            return pandas.Timedelta(np.timedelta64(*content))
    return pandas.Interval(*content)


def _decode(node: dict[str, Any], file: Any) -> Any:
    [(kind, content)] = node.items()
    match kind:
        case "array":
            host = _host_array(content, file)
            fits = jax.dtypes.canonicalize_dtype(host.dtype) == host.dtype
            return jnp.asarray(host) if fits else host
        case "csr":
            import scipy.sparse

            is_matrix, parts, shape = content
            make = scipy.sparse.csr_matrix if is_matrix else scipy.sparse.csr_array
            matrix = make(tuple(_host_array(part["array"], file) for part in parts), shape)
            matrix.check_format()  # SciPy's kernels trust the indices
            return matrix
        case "bcoo":
            from jax.experimental.sparse import BCOO

            parts, shape, is_sorted, unique = content
            data, indices = (_decode(part, file) for part in parts)
            matrix = BCOO(
                (data, indices), shape=shape, indices_sorted=is_sorted, unique_indices=unique
            )
            matrix.data = data  # which may be wider than JAX would keep
            return matrix
        case "timestamp" | "period" | "timedelta" | "interval":
            return _pandas_label(kind, _decode(content, file) if kind == "interval" else content)
        case "date" | "datetime":
            return getattr(datetime, kind).fromisoformat(content)
        case "key":
            return jax.random.wrap_key_data(_decode(content[0], file), impl=content[1])
        case "value":
            return content
        case "dict":
            return {_decode(key, file): _decode(child, file) for key, child in content}
        case "list" | "tuple":
            return (list if kind == "list" else tuple)(_decode(child, file) for child in content)
    return _class_named(kind)(**{name: _decode(child, file) for name, child in content.items()})
