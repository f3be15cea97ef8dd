"""The sketches inside the library's own methods. They keep A's rank, but not its scale."""

import jax.numpy as jnp
from jax import Array

from jaxcur.base.noise import random_uniform
from jaxcur.operators.dense import Dense
from jaxcur.operators.operator import Access, Operator
from jaxcur.sketch.sparse import sparse_rows

_NONZEROS = 3  # with 2, a few rows that hold all the energy are sometimes merged


def shortened(A: Operator, height: int, key: Array | None) -> Operator:
    """A sparse sketch with `height` rows, in A's unit; or A itself, if it is not much taller."""
    if (known := A.known_sketch(height)) is not None:
        return Dense.in_unit(known, A.energies.unit)
    if A.shape[0] <= 2 * height:
        return A if A.access is Access.ARRAY else Dense.in_unit(A.to_dense(), A.energies.unit)
    sketch = A.premultiply_sparse(sparse_rows(A, height, _NONZEROS, key))
    return Dense.in_unit(sketch, A.energies.unit)


def sparse_stage(m: int, size: int) -> int | None:
    """The height to which `mix_rows` first shortens A, or None if one product is as quick."""
    height = max(2 * size, 64)
    return height if m >= 4 * height and size > 16 else None


def mix_rows(A: Operator, size: int, key: Array | None) -> Array:
    """`size` random combinations of A's rows.

    A sparse matrix alone would lose rank with so little oversampling. So a tall A is shortened by
    one, and a dense matrix mixes what is left.
    """
    height = sparse_stage(A.shape[0], size)
    mixer = random_uniform(key, 2, (size, height or A.shape[0]), jnp.finfo(A.dtype).dtype)
    if height is None:
        return A.premultiply(mixer)
    return A.premultiply_sparse(sparse_rows(A, height, _NONZEROS, key), then=mixer)
