"""The range finder and the randomised SVD (Halko, Martinsson and Tropp, 2011)."""

from jax import Array

from jaxcur.base.checks import as_count
from jaxcur.base.xla import row_products
from jaxcur.linalg.orthonormal import TIGHT, completed, orthonormalize
from jaxcur.linalg.svd import SVD, svd
from jaxcur.operators.entry import Matrix, entry, with_status
from jaxcur.operators.operator import Operator, with_products
from jaxcur.sketch.iteration import subspace_iteration
from jaxcur.sketch.mixing import mix_rows
from jaxcur.sketch.perturbation import with_stable_derivative


def row_basis(
    A: Operator, size: int, key: Array | None, power_steps: int, slack: float = TIGHT
) -> Array:
    """Orthonormal rows that span Omega A (A^H A)^power_steps, for a random Omega of `size` rows.

    The result has shape (size, n), and takes 1 + 2 power_steps passes over A. Where the sketch has
    fewer independent rows, the others are zero.
    """
    basis = orthonormalize(mix_rows(A, size, key), slack=slack).vectors
    return subspace_iteration(A, basis, power_steps, slack) if power_steps else basis


@entry()
def range_finder(A: Matrix, size: int, key: Array | None = None, *, power_steps: int = 2) -> Array:
    """Find orthonormal columns Q with A ~ Q Q^H A.

    Q spans (A A^H)^q A Omega, for a random Omega and q = `power_steps` (Halko, Martinsson and
    Tropp, 2011, Algorithm 4.4). It takes 1 + 2 q products of A with `size` vectors.

    Args:
        A: (..., m, n), of any kind.
        size: the number of columns, at most min(m, n).
        key: seeds the sketch. Without one, a fixed key is used.
        power_steps: more of them help where the singular values decay slowly.

    Returns:
        Q, of shape (..., m, size).

    Raises:
        ValueError: if A is not finite, or a count is out of range.

    Examples:
        >>> import jax.numpy as jnp
        >>> range_finder(jnp.ones((30, 20)), 4).shape
        (30, 4)
    """
    size = as_count(size, "size", min(A.shape))
    power_steps = as_count(power_steps, "power_steps", least=0)
    A = with_products(A, size, key)
    return with_status(completed(row_basis(A.T, size, key, power_steps)).T, A.status())


def sketched_svd(A: Operator, size: int, key: Array | None, power_steps: int) -> SVD:
    """The singular triplets of A's projection onto a sketched row space."""
    return svd_within(A, row_basis(A, size, key, power_steps), size)


def svd_within(A: Operator, right: Array, rank: int) -> SVD:
    """The leading singular triplets of A Q^H Q, for orthonormal rows Q = `right`.

    This is the Rayleigh-Ritz step. It takes one product with A.
    """
    right = completed(right)
    U, s, Vh = tall_svd(A.T.coordinates(right), rank)
    return U, s, Vh @ right


def tall_svd(columns: Array, rank: int) -> SVD:
    """The leading singular triplets of the m x k matrix columns.T, in O(m k^2) operations.

    It is first reduced to k x k by QR, since LAPACK's SVD alone is slow on a tall matrix.
    """
    left = completed(orthonormalize(columns).vectors)
    U, s, Vh = svd(row_products(columns, left).T)
    return left.T @ U[:, :rank], s[:rank], Vh[:rank]


@entry()
def randomized_svd(
    A: Matrix, rank: int, key: Array | None = None, *, oversample: int = 10, power_steps: int = 2
) -> SVD:
    """Approximate the leading singular triplets, so that A ~ (U * s) @ Vh.

    They are those of A Q^H Q, where the rows of Q span Omega A (A^H A)^q, for a random Omega and
    q = `power_steps` (Halko, Martinsson and Tropp, 2011). It takes 2 + 2 q products of A with
    `rank + oversample` vectors. Derivatives leave out rotations among equal singular values, and
    hold the numerical rank fixed.

    Args:
        A: (..., m, n), of any kind.
        rank: the number of triplets, at most min(m, n).
        key: seeds the sketch. Without one, a fixed key is used.
        oversample: the number of further rows in Omega.
        power_steps: more of them help where the singular values decay slowly.

    Returns:
        U, decreasing s, and Vh, of shapes (..., m, rank), (..., rank) and (..., rank, n).

    Raises:
        ValueError: if A is not finite, or a count is out of range.

    Examples:
        >>> import jax.numpy as jnp
        >>> U, s, Vh = randomized_svd(jnp.diag(jnp.array([1.0, 3.0, 2.0])), 2)
        >>> s.round(4).tolist()
        [3.0, 2.0]
    """
    rank = as_count(rank, "rank", min(A.shape))
    size = rank + as_count(oversample, "oversample", least=0)
    power_steps = as_count(power_steps, "power_steps", least=0)
    A = with_products(A, size, key)
    triplets = sketched_svd(A, min(size, *A.shape), key, power_steps)
    U, s, Vh = with_stable_derivative(A, triplets, rank, power_steps)
    return with_status((U, s * A.scale, Vh), A.status())
