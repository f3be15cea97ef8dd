"""Methods that rest on the same selectors and sketches as CUR. Rows are samples throughout."""

from jaxcur.apps.cca import CanonicalPairs, cca
from jaxcur.apps.clustering import Clusters, kmeans, spectral_clustering
from jaxcur.apps.coreset import Coreset, regression_coreset
from jaxcur.apps.encoders import Encoder, LinearModel, eigenfeature_regression, sparse_encoder
from jaxcur.apps.landmarks import Landmarks, landmark_features
from jaxcur.apps.least_squares import truncated_lstsq
from jaxcur.apps.margins import MarginProjection, svm_projection
from jaxcur.apps.online_pca import OnlinePCA
from jaxcur.apps.reduction import Reduction, reduce_for_kmeans
from jaxcur.apps.sketched_pca import Components, PCASketch

__all__ = [
    "CanonicalPairs",
    "Clusters",
    "Components",
    "Coreset",
    "Encoder",
    "Landmarks",
    "LinearModel",
    "MarginProjection",
    "OnlinePCA",
    "PCASketch",
    "Reduction",
    "cca",
    "eigenfeature_regression",
    "kmeans",
    "landmark_features",
    "reduce_for_kmeans",
    "regression_coreset",
    "sparse_encoder",
    "spectral_clustering",
    "svm_projection",
    "truncated_lstsq",
]
