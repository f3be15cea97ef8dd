"""Matrix products of shapes that XLA, left to itself, does slowly or loosely."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcur.base import loops
from jaxcur.base.mapping import may_be_sharded
from jaxcur.base.numerics import full_precision
from jaxcur.linalg.basics import adjoint

_LONG, _STRETCH = 2**17, 2**13  # row lengths: that leave a CPU's cache, and that stay well within
_SHORT = 2**12  # terms that one running sum adds with little loss
_THIN = 4  # with a narrower factor, a CPU may add all the terms in one running sum


def transposed(X: Array) -> Array:
    """X.T in memory. Folded into a product, a transpose can make XLA copy the other operand."""
    return lax.optimization_barrier(lax.optimization_barrier(X).T)


def skinny_product(X: Array, Y: Array) -> Array:
    """X @ Y for an X of very few rows. A GPU does it several times quicker as a plain reduction."""
    return lax.platform_dependent(
        X, Y, cuda=lambda X, Y: (X[:, :, None] * Y).sum(1), default=jnp.matmul
    )


def accurate_product(X: Array, Y: Array) -> Array:
    """X @ Y. A very thin factor is padded, or a long sum could lose most of its digits."""
    (m, length), n = X.shape, Y.shape[1]
    if length <= _SHORT or min(m, n) >= _THIN:
        return X @ Y
    X = jnp.pad(X, ((0, max(_THIN - m, 0)), (0, 0)))
    Y = jnp.pad(Y, ((0, 0), (0, max(_THIN - n, 0))))
    return lax.optimization_barrier(X @ Y)[:m, :n]


def row_products(X: Array, Y: Array) -> Array:
    """X @ Y^H. With very long rows, a CPU does it up to five times quicker in stretches."""
    long = X.shape[1] > _LONG and len(Y) > 16 and not may_be_sharded()
    return _long_products(X, Y) if long else _at_once(X, Y)


def product_energy(left: Array, right: Array) -> Array:
    """||left @ right||_F^2, without forming the product."""
    Lh = adjoint(left)
    return jnp.vdot(row_products(Lh, Lh), row_products(right, right)).real


def _at_once(X: Array, Y: Array) -> Array:
    return accurate_product(X, adjoint(Y))


def _in_stretches(X: Array, Y: Array) -> Array:
    def add(i: Array, total: Array) -> Array:
        # As a batch of two, the product is shared between threads by jax 0.7 too.
        x, y = (
            lax.dynamic_slice_in_dim(Z, i * _STRETCH, _STRETCH, 1, allow_negative_indices=False)
            .reshape(len(Z), 2, -1)
            .swapaxes(0, 1)
            for Z in (X, Y)
        )
        return total + (x @ y.conj().mT).sum(0)

    steps = X.shape[1] // _STRETCH
    return loops.fori_loop(steps, add, _at_once(*(Z[:, steps * _STRETCH :] for Z in (X, Y))))


@jax.custom_jvp
def _long_products(X: Array, Y: Array) -> Array:
    return lax.platform_dependent(X, Y, cpu=_in_stretches, default=_at_once)


# The loop's own transpose would build an array of X's size in every step.
_long_products.defjvps(
    full_precision()(lambda dX, _, X, Y: _at_once(dX, Y)),
    full_precision()(lambda dY, _, X, Y: _at_once(X, dY)),
)
