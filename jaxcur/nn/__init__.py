"""CUR inside learned models. The adapters `nnx`, `linen` and `equinox` load on first use."""

from jaxcur.base.lazy import lazy_submodules
from jaxcur.nn.cache import KVCache
from jaxcur.nn.compression import compress
from jaxcur.nn.layers import CUREmbedding, CURLinear
from jaxcur.nn.lora import CURLoRA
from jaxcur.nn.matrix import CURMatrix
from jaxcur.nn.moments import Moments
from jaxcur.nn.penalty import LowRankPenalty
from jaxcur.nn.pruning import Pruned, prune_neurons
from jaxcur.nn.report import LayerReport, Report
from jaxcur.nn.selection import SoftSelector
from jaxcur.nn.token_cache import TokenCache
from jaxcur.nn.training import train_only

__getattr__ = lazy_submodules(__name__, "nnx", "linen", "equinox")

__all__ = [
    "CUREmbedding",
    "CURLinear",
    "CURLoRA",
    "CURMatrix",
    "KVCache",
    "LayerReport",
    "LowRankPenalty",
    "Moments",
    "Pruned",
    "Report",
    "SoftSelector",
    "TokenCache",
    "compress",
    "prune_neurons",
    "train_only",
]
