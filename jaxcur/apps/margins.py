"""A random projection that keeps the margin of a linear SVM (Paul et al., 2014)."""

import jax.numpy as jnp
from jax import Array

from jaxcur.base.checks import as_count, drawing_key
from jaxcur.base.numerics import epsilon
from jaxcur.base.pytree import pytree, static
from jaxcur.base.status import poison, raise_on_failure
from jaxcur.linalg.basics import adjoint
from jaxcur.linalg.svd import svd
from jaxcur.operators import Access, Dense, Operator
from jaxcur.operators.inputs import Matrix, as_input, on_inputs
from jaxcur.sketch import Embedding, SparseSign, embed, randomized_svd


@pytree
class MarginProjection:
    """A map of `features` dimensions to `size`, drawn without regard to the data."""

    key: Array
    kind: Embedding
    features: int = static()
    size: int = static()

    def transform(self, X: Matrix) -> Array:
        """Rows to train on, or to predict for, in classification and regression alike."""
        projected, status = _transform(self._checked(X), projection=self)
        raise_on_failure(status)
        return projected

    def distortion(self, X: Matrix, rank: int | None = None) -> Array:
        """A certificate: the most, e, that a squared length in the span of X's rows changes.

        If e < 1/2, the squared margin is at least 1 - e / (1 - e) times the original, and the
        squared radius of the enclosing ball at most 1 + e times. A `rank` known to bound X's saves
        time. If X's rank proves larger, the result is infinite.
        """
        X = self._checked(X)
        most = min(*X.shape[-2:], self.size if rank is None else as_count(rank, "rank"))
        distortion, status = _distortion(X, projection=self, most=most)
        raise_on_failure(status)
        return distortion

    def _checked(self, X: Matrix) -> Matrix:
        X = as_input(X, "X")
        if X.shape[-1] != self.features:
            raise ValueError(f"X must have {self.features} columns, got shape {X.shape}.")
        return X


def svm_projection(
    features: int, size: int, key: Array, *, kind: Embedding = SparseSign(4)
) -> MarginProjection:
    """Draw a projection. For data of rank r, the distortion is about 2 sqrt(r / size).

    Examples:
        >>> import jax
        >>> projection = svm_projection(5000, 400, jax.random.key(0))
        >>> X = jax.random.normal(jax.random.key(1), (4, 5000))
        >>> projection.transform(X).shape, bool(projection.distortion(X) < 0.3)
        ((4, 400), True)
    """
    key = drawing_key(key)
    return MarginProjection(key, kind, as_count(features, "features"), as_count(size, "size"))


@on_inputs()
def _transform(X: Operator, projection: MarginProjection) -> tuple[Array, Array]:
    # A sparse sketch of a transposed copy is quicker than a dense product with the original.
    columns = Dense.of(X.T.to_dense()) if X.access is Access.ARRAY else X.T
    projected = embed(columns, projection.size, projection.key, kind=projection.kind).T
    return poison(projected, X.status()), X.status()


@on_inputs("most")
def _distortion(X: Operator, projection: MarginProjection, most: int) -> tuple[Array, Array]:
    _, s, Vh = randomized_svd(X, min(most + 1, *X.shape), power_steps=0)
    spanned = s > 32 * epsilon(s) * s[0]
    image = projection.transform(Vh * spanned[:, None])
    change = svd(image @ adjoint(image) - jnp.diag(spanned))[1][0]
    return poison(jnp.where(spanned[most:].any(), jnp.inf, change), X.status()), X.status()
