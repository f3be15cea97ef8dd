"""Small array helpers."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcur.base import loops

Tree = TypeVar("Tree")
WIDE = 2**14  # past this, jax 0.10 on a CPU copies a matrix to sum its rows, at 50 times the cost


def adjoint(X: Array) -> Array:
    """The conjugate transpose."""
    return X.conj().T


def squared(x: Array) -> Array:
    """|x|^2, entry by entry. Unlike `abs(x) ** 2`, it is smooth at zero."""
    return (x * x.conj()).real


def column_sums(X: Array) -> Array:
    """X.sum(0), at any width."""
    return _wide_sums(X) if X.ndim == 2 and X.shape[1] > WIDE else X.sum(0)


@jax.custom_jvp
def _wide_sums(X: Array) -> Array:
    """Two sums in one reduction, which keeps it from the library that is slow on wide rows."""
    zero = np.zeros((), X.dtype)
    return jnp.maximum(
        *lax.reduce((X, X), (zero, zero), lambda a, b: (a[0] + b[0], a[1] + b[1]), (0,))
    )


_wide_sums.defjvps(lambda change, *_: change.sum(0))


def energy(X: Array, axis: int | None = None) -> Array:
    """The sum of |X|^2."""
    return column_sums(squared(X)) if axis == 0 else squared(X).sum(axis)


def inner(X: Array, Y: Array) -> Array:
    """The real part of the inner product of two vectors, or of matching columns."""
    return column_sums((X.conj() * Y).real)


def divide(top: ArrayLike, bottom: Array) -> Array:
    """top / bottom, or zero where bottom is zero, with finite derivatives."""
    return jnp.where(bottom == 0, 0, top / jnp.where(bottom == 0, 1, bottom))


def root(x: Array) -> Array:
    """The square root, with a derivative of zero at zero."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def unit_of(X: Array) -> Array:
    """A power of two near the largest entry. Dividing by it is exact, and makes squares safe."""
    largest = lax.stop_gradient(jnp.abs(X)).max()
    info = jnp.finfo(largest.dtype)
    exponent_bits = lax.bitcast_convert_type(largest, f"int{info.bits}") >> info.nmant << info.nmant
    power = lax.bitcast_convert_type(exponent_bits, largest.dtype)
    return jnp.where(power == 0, 1, jnp.minimum(power, 1 / info.tiny))


def in_square_units(x: Array, unit: Array) -> Array:
    """x / unit^2. XLA would merge two divisions into one, by a square that may overflow."""
    return x * (1 / unit) * (1 / unit)


def take(X: Array, indices: Array, axis: int = 0) -> Array:
    """Index with values known to be in range, without the code that NumPy's rules would add."""
    at = X.at[(slice(None),) * axis + (indices,)]
    return at.get(mode="promise_in_bounds", wrap_negative_indices=False)


def put(X: Array, index: Array, value: Array) -> Array:
    """X with X[index] replaced, for one index known to be in range."""
    return lax.dynamic_update_index_in_dim(X, value, index, 0, allow_negative_indices=False)


def argmax(scores: Array) -> Array:
    """The first entry within rounding of the largest, as int32; in range even with NaNs."""
    # Two plain reductions vectorise, best of all on floats. The paired one in jnp.argmax does not.
    # XLA may compute the scores anew for each, and round otherwise, so a match needs some slack.
    n, top, slack = len(scores), scores.max(), 8 * float(jnp.finfo(scores.dtype).eps)
    near = scores >= jnp.minimum(top * (1 - slack), top * (1 + slack))
    positions = lax.iota(np.float32 if n <= 2**24 else np.int32, n)
    return jnp.where(near, positions, n - 1).min().astype(np.int32)


def diagonal(X: Array) -> Array:
    """The real part of the main diagonal, as a strided slice, which fuses where a gather won't."""
    stride = X.shape[1] + 1
    return lax.slice(X.ravel(), (0,), ((min(X.shape) - 1) * stride + 1,), (stride,)).real


def rarely(needed: Array, redo: Callable[[Tree], Tree], value: Tree) -> Tree:
    """`redo(value)` if needed, else `value`. Unlike `cond`, it is skipped under vmap too."""
    state = loops.while_loop(
        lambda state: state[0], lambda state: (state[0] & False, redo(state[1])), (needed, value)
    )
    return state[1]


def even_blocks(size: int, most: int) -> tuple[int, int]:
    """(count, length) of the fewest equal blocks, no longer than `most`, that cover `size`."""
    count = -(-size // most)
    return count, -(-size // count)
