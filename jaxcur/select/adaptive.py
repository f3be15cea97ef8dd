"""Adding columns by what the chosen ones leave unexplained (Deshpande et al., 2006)."""

import jax.numpy as jnp
from jax import Array

from jaxcur.base import loops
from jaxcur.cores.core import ColumnFit
from jaxcur.linalg.basics import adjoint, argmax, divide, energy, inner, take
from jaxcur.linalg.orthonormal import orthonormalize
from jaxcur.operators.operator import Operator
from jaxcur.select.sampling import draw
from jaxcur.select.selector import subkey


def sample_residual(
    A: Operator, chosen: Array, count: int, key: Array | None, sketched: bool
) -> Array:
    """Columns drawn by their squared distance from the chosen ones, or by an estimate of it."""
    probes, basis = A.probes(key, 16), orthonormalize(A.T.rows(chosen)).vectors
    if sketched:
        mixer = probes.mixer - (probes.mixer @ basis.T) @ basis.conj()
        distances = energy(A.premultiply(mixer) / A.energies.unit, 0)
    else:
        distances = probes.distances(A, basis, A.coordinates(basis) / A.energies.unit)
    return draw(subkey(key, 2), distances.at[chosen].set(0), count, replace=False)[0]


def herd_residual(A: Operator, chosen: Array, count: int, V: Array) -> Array:
    """The same without chance, by conditional expectations.

    Sampling works because the mean of X_j = E[:, j] V[:, j]^H / p_j tends to E V^H, for the
    residual E. Each step takes the j that brings the mean closest, which is no worse than a draw.
    """
    basis, coordinates = ColumnFit.of(A, A.T.rows(chosen))
    E = (A.to_dense() - basis.vectors.T @ coordinates) / A.energies.unit
    E = divide(E.at[:, chosen].set(0), jnp.sqrt(energy(E)))
    p = energy(E, 0)
    usable = p > 1e-12
    Z = jnp.where(usable, divide(V, p), 0)
    along_mean = inner(Z, (V @ adjoint(E)) @ E)

    def step(overlaps: Array, _: None) -> tuple[Array, Array]:
        j = argmax(jnp.where(usable, 2 * (along_mean - overlaps) - p * energy(Z, 0), -jnp.inf))
        products = (take(E, j, 1).conj() @ E) * (take(Z, j, 1).conj() @ Z).conj()
        return overlaps + products.real - along_mean, j

    return loops.scan(step, jnp.zeros_like(p), length=count)[1]
