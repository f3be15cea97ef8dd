"""Lloyd's iteration on the columns of a matrix, around points or around lines."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxcur.base import loops
from jaxcur.linalg.basics import adjoint, divide, energy, squared


def lloyd(X: Array, centres: Array, steps: int, *, lines: bool) -> tuple[Array, Array]:
    """Each column's cluster, and the centres as columns.

    With `lines`, each cluster is brought close to rank one, around a unit vector.
    """

    def unit(Y: Array) -> Array:
        return divide(Y, jnp.sqrt(energy(Y, 0))) if lines else Y

    def assign(centres: Array) -> tuple[Array, Array]:
        products = adjoint(centres) @ X
        fit = squared(products) if lines else 2 * products.real - energy(centres, 0)[:, None]
        return fit.argmax(0), products

    def step(_: Array, centres: Array) -> Array:
        labels, products = assign(centres)
        members = jax.nn.one_hot(labels, centres.shape[1], dtype=X.real.dtype, axis=0)
        weights = members * products if lines else divide(members, members.sum(1, keepdims=True))
        return jnp.where(members.any(1), unit(X @ adjoint(weights)), centres)

    centres = loops.fori_loop(steps, step, unit(centres))
    return assign(centres)[0], centres
