"""k-means, and spectral clustering (Boutsidis, Kambadur and Gittens, 2015)."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcur.apps.common import centred, unscaled
from jaxcur.base.checks import as_array, as_count, as_matrix
from jaxcur.base.numerics import safe_divide, safe_sqrt, squared_norm
from jaxcur.base.pytree import pytree
from jaxcur.base.status import (
    Result,
    Status,
    status_unless,
)
from jaxcur.base.xla import take
from jaxcur.linalg.clustering import kmeans_plus_plus, lloyd
from jaxcur.linalg.orthonormal import completed, orthonormalize
from jaxcur.linalg.random import random_uniform
from jaxcur.operators.entry import Matrix, entry, with_status
from jaxcur.operators.function import Function
from jaxcur.operators.operator import Access, Operator, require
from jaxcur.select.selector import subkey
from jaxcur.sketch.iteration import dominant_subspace
from jaxcur.sketch.perturbation import singular_subspace

_ANGLE = 0.01  # The tolerance on each eigenvector, in radians.


@pytree
class Clusters(Result):
    """A partition of m points in d dimensions.

    Attributes:
        status: a `Status` code.
        labels: (m,), the cluster of each point.
        centres: (clusters, d).
        points: (m, d), the rows that were clustered. For a graph, they are its spectral embedding.
        cost: the sum of the squared distances from the points to their centres.
    """

    status: Array
    labels: Array
    centres: Array
    points: Array
    cost: Array


# The result holds X, so it needs its own copy.
@entry(convert_matrix=lambda X, name: as_matrix(as_array(X, name), name))
def kmeans(
    X: Matrix, clusters: int, key: Array | None = None, *, restarts: int = 4, steps: int = 25
) -> Clusters:
    """Minimise sum_i ||x_i - centres[labels[i]]||^2, by the best of several local searches.

    Each search starts from k-means++ (Arthur and Vassilvitskii, 2007) and runs Lloyd's iteration.
    It takes O(restarts steps m d clusters) operations, so reduce wide data first.

    Args:
        X: (..., m, d).
        clusters: the number of centres, at most m.
        key: seeds the starting centres. Without one, a fixed key is used.
        restarts: the number of searches.
        steps: the number of Lloyd steps in each.

    Returns:
        The partition of least cost. Its derivatives hold the labels fixed.

    Raises:
        ValueError: if X is not finite, or a count is out of range.

    Examples:
        >>> float(kmeans(jnp.array([[0.0], [1.0], [10.0], [11.0]]), 2).cost)
        1.0
    """
    clusters = as_count(clusters, "clusters", X.shape[0])
    restarts, steps = as_count(restarts, "restarts"), as_count(steps, "steps")
    deviations, mean = centred(X, True)
    points, scale = deviations.T.to_dense(), deviations.scale

    def run(key: Array) -> tuple[Array, Array, Array]:
        labels, centres = lloyd(points, kmeans_plus_plus(points, clusters, key), steps, lines=False)
        return squared_norm(points - take(centres, labels, 1)), labels.astype(jnp.int32), centres

    runs = lax.map(run, jax.random.split(subkey(key, 0), restarts))
    cost, labels, centres = (x[runs[0].argmin()] for x in runs)
    found = labels, mean + scale * centres.T, unscaled(X).to_dense(), cost * scale * scale
    return with_status(Clusters(X.status(), *found), X.status())


@entry()
def spectral_clustering(
    W: Matrix, clusters: int, key: Array | None = None, *, most_steps: int = 2000
) -> Clusters:
    """Cluster the nodes of a graph by the leading eigenvectors of D^(-1/2) W D^(-1/2).

    D holds the row sums of W. The eigenvectors come from subspace iteration with a Chebyshev
    filter, to about 0.01 radians. Their rows are scaled to unit length and clustered by `kmeans`
    (Ng, Jordan and Weiss, 2001). Each step multiplies W by
    clusters + max(6, clusters // 2) vectors.

    Args:
        W: (..., n, n), symmetric and non-negative affinities, dense or sparse.
        clusters: the number of clusters, and of eigenvectors.
        key: seeds the iteration and k-means. Without one, a fixed key is used.
        most_steps: a limit on the number of steps.

    Returns:
        The partition. Its `points` are determined only up to a rotation.

    Raises:
        ValueError: if W is not finite, real, symmetric and non-negative, or if the iteration does
            not converge.
        TypeError: if W is read by Python, or given by its entries.

    Examples:
        >>> W = jnp.kron(jnp.eye(2), jnp.ones((3, 3)))
        >>> labels = spectral_clustering(W, 2).labels
        >>> (labels == labels[0]).tolist()
        [True, True, True, False, False, False]
    """
    n = W.shape[0]
    if W.shape != (n, n) or jnp.issubdtype(W.dtype, jnp.complexfloating):
        raise ValueError(f"W must be real and square, got {W.dtype} {W.shape}.")
    clusters, most_steps = as_count(clusters, "clusters", n), as_count(most_steps, "most_steps")
    require(W, Access.PRODUCTS, "Spectral clustering", "a sparse matrix or a Function")
    start = random_uniform(key, 10, (min(clusters + max(6, clusters // 2), n), n), W.dtype)
    probes = jnp.stack([jnp.ones(n, W.dtype), start[0]])
    products, transposed = W.premultiply(probes), W.T.premultiply(probes)
    degrees = products[0]
    params = W, safe_divide(1, safe_sqrt(abs(degrees)))
    affinity = Function(_shifted_affinity, _shifted_affinity, W.shape, W.dtype, params)
    shifted = Operator(affinity.open(), fixed_scale=1.0)
    basis, values, converged = dominant_subspace(
        shifted, orthonormalize(start).vectors, clusters, _ANGLE, most_steps, semidefinite=True
    )
    symmetric = squared_norm(products - transposed) <= 1e-6 * squared_norm(products)
    valid = symmetric & (degrees >= 0).all() & (values[0] < 2.01)
    # The shift annihilates the last eigenvector of a bipartite graph, which leaves a row of zeros.
    vectors = completed(singular_subspace(shifted, basis[:clusters], values[:clusters]))
    return with_status(
        kmeans(safe_divide(vectors, safe_sqrt(squared_norm(vectors, 0))).T, clusters, key),
        W.status(),
        status_unless(valid, Status.BAD_AFFINITY),
        status_unless(converged, Status.UNSETTLED),
    )


def _shifted_affinity(params: tuple[Operator, Array], X: Array) -> Array:
    """(D^(-1/2) W D^(-1/2) + I) X. That matrix has its eigenvalues in [0, 2]."""
    W, weights = params
    return (W.premultiply(X.T * weights) * weights).T + X
