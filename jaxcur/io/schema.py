"""The names that files use for the library's classes and their fields.

A name in a file never changes, whatever happens to the code:

- To rename a field, map its name in the file to the new one: `renamed={"old": "new"}`.
- To add a field, list it. Older files lack it, so it needs a default in the class, or a function
  in `added` that computes it from the other fields: `added={"new": lambda fields: ...}`.
- To drop a field, move its name to `dropped`. Functions in `added` can still read it.
- If the meaning of a field changes, drop it and add a field of another name.
"""

import dataclasses
import pkgutil
import sys
from collections.abc import Callable, Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Schema:
    """How one class is stored.

    Attributes:
        public_name: the path of the class below `jaxcur`.
        stored: the names of its fields in a file, separated by spaces.
        renamed: the constructor's name for each stored field whose name there differs.
        added: for a stored field that older files lack, a function of the fields that they have.
        dropped: the names that only older files have, separated by spaces.
    """

    public_name: str
    stored: str
    renamed: Mapping[str, str] = dataclasses.field(default_factory=dict)
    added: Mapping[str, Callable[[dict[str, Any]], Any]] = dataclasses.field(default_factory=dict)
    dropped: str = ""

    @property
    def cls(self) -> Any:
        """The class, whose subpackage is imported on first use."""
        return pkgutil.resolve_name(f"jaxcur:{self.public_name}")

    @property
    def fields(self) -> dict[str, str]:
        """The constructor's name for each field, by its name in a file."""
        return {name: self.renamed.get(name, name) for name in self.stored.split()}

    def describes(self, node: Any) -> bool:
        """Whether `node` has exactly this class. Nothing is imported to find out."""
        package = f"jaxcur.{self.public_name}".rpartition(".")[0]
        return package in sys.modules and type(node) is self.cls

    def construct(self, found: dict[str, Any]) -> Any:
        """An instance, from the fields found in a file."""
        if unknown := found.keys() - {*self.fields, *self.dropped.split()}:
            raise ValueError(f"Upgrade jaxcur, whose {self.public_name} lacks {sorted(unknown)}.")
        values = found | {
            name: fill(found) for name, fill in self.added.items() if name not in found
        }
        return self.cls(**{new: values[old] for old, new in self.fields.items() if old in values})


_CUR = "C R cols rows col_mask row_mask factors info row_labels col_labels mean"

SCHEMAS = {
    "CUR": Schema("CUR", _CUR),
    "Factors": Schema("Factors", "left core right"),
    "Info": Schema("Info", "rel_error error_kind rank status errors"),
    "Interpolative": Schema(
        "Interpolative", "left skeleton right rows cols info row_labels col_labels"
    ),
    "Nystrom": Schema("Nystrom", f"{_CUR} eigenvectors eigenvalues"),
    "Selection": Schema("Selection", "indices weights mask status labels"),
    "Stream": Schema(
        "Stream", "sketch lengths pool pool_rows C cols seen position refused key rank"
    ),
    # Embeddings
    "CountSketch": Schema("sketch.CountSketch", ""),
    "Gaussian": Schema("sketch.Gaussian", ""),
    "SparseSign": Schema("sketch.SparseSign", "nonzeros"),
    "Trigonometric": Schema("sketch.Trigonometric", ""),
    # Models
    "CUREmbedding": Schema("nn.CUREmbedding", "weight"),
    "CURLinear": Schema("nn.CURLinear", "weight bias"),
    "CURLoRA": Schema("nn.CURLoRA", "base update"),
    "CURMatrix": Schema("nn.CURMatrix", "left core right"),
    "KVCache": Schema("nn.KVCache", "keys values mask"),
    "LayerReport": Schema(
        "nn.LayerReport", "name route size_before size_after rel_error indices note"
    ),
    "LowRankPenalty": Schema("nn.LowRankPenalty", "indices age rank refresh_every"),
    "Moments": Schema(
        "nn.Moments",
        "count unit mean covariance",
        renamed={"unit": "scale", "mean": "scaled_mean", "covariance": "scaled_covariance"},
    ),
    "Pruned": Schema("nn.Pruned", "indices weight bias rel_error status"),
    "Report": Schema("nn.Report", "layers size_before size_after output_error"),
    "SoftSelector": Schema("nn.SoftSelector", "logits"),
    "TokenCache": Schema("nn.TokenCache", "keys values offsets"),
    # Companion methods
    "CanonicalPairs": Schema("apps.CanonicalPairs", "status correlations a_weights b_weights"),
    "Clusters": Schema("apps.Clusters", "status labels centres points cost"),
    "Components": Schema("apps.Components", "status components variance mean"),
    "Coreset": Schema("apps.Coreset", "status indices weights bound"),
    "Encoder": Schema("apps.Encoder", "status encoder decoder mean loss"),
    "Landmarks": Schema("apps.Landmarks", "status indices variance"),
    "LinearModel": Schema("apps.LinearModel", "status coef intercept"),
    "MarginProjection": Schema("apps.MarginProjection", "key kind features size"),
    "OnlinePCA": Schema(
        "apps.OnlinePCA",
        "basis used piled ceiling step",
        renamed={"piled": "residual_gram", "ceiling": "eigenvalue_bound", "step": "scale"},
    ),
    "PCASketch": Schema("apps.PCASketch", "sketch sums refused key height rank"),
    "Reduction": Schema("apps.Reduction", "status data projection indices"),
}
