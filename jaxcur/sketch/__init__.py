"""Random embeddings, and the subspaces and singular vectors found through them."""

from jaxcur.sketch.embeddings import CountSketch, Embedding, Gaussian, SparseSign, embed
from jaxcur.sketch.subspace import randomized_svd, range_finder
from jaxcur.sketch.trigonometric import Trigonometric

__all__ = [
    "CountSketch",
    "Embedding",
    "Gaussian",
    "SparseSign",
    "Trigonometric",
    "embed",
    "randomized_svd",
    "range_finder",
]
