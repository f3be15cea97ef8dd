"""The explicit U, regularised so that C @ U @ R survives the rounding of its products.

In orthonormal bases of C and R, the term that joins directions i and j enters U multiplied by the
inverse lengths of both. Past 1 / epsilon, its rounding error outweighs what it explains, so it is
filtered out. Pivoting first makes those lengths track the singular values, with no SVD.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcur.base.mapping import for_each_matrix
from jaxcur.base.numerics import epsilon, full_precision
from jaxcur.cores.factors import Factors
from jaxcur.linalg.basics import adjoint, divide, energy, unit_of
from jaxcur.linalg.orthonormal import orthonormalize
from jaxcur.linalg.pivoting import qr_pivots
from jaxcur.linalg.products import row_products

_BFLOAT16, _TF32, _BFLOAT16_3X = 2.0**-7, 2.0**-10, 2.0**-15

# The epsilon of a float32 product on (CPU, GPU, TPU). Zero stands for the dtype's own.
_EPSILONS = {
    "default": (0, _TF32, _BFLOAT16),
    "high": (0, _TF32, _BFLOAT16_3X),
    "highest": (0, 0, 0),
    "float32": (0, 0, 0),
    "bfloat16": (_BFLOAT16,) * 3,
    "tensorfloat32": (_TF32,) * 3,
    "bfloat16_3x": (_BFLOAT16_3X,) * 3,
}


def product_epsilons(precision: Any) -> tuple[float, ...]:
    """The epsilons on (CPU, GPU, TPU) for one of JAX's ways to name a precision."""
    if precision is None:
        precision = jax.config.jax_default_matmul_precision or "default"  # type: ignore[attr-defined]
    name = getattr(precision, "name", precision)
    if isinstance(name, str) and name.lower() in _EPSILONS:
        return _EPSILONS[name.lower()]
    if name in lax.DotAlgorithmPreset.__members__:
        operand, *_, last = name.split("_")
        bits = {"BF16": 8, "F16": 11, "TF32": 11, "F32": 24, "F64": 53}.get(operand, 3)
        pieces = {"X3": 2, "X6": 3, "X9": 3}.get(last, 1)
        return (2.0 ** (1 - bits * pieces),) * 3
    names = ", ".join(map(repr, _EPSILONS))
    raise ValueError(
        f"precision must be one of {names}, a lax.Precision or a lax.DotAlgorithmPreset, "
        f"got {precision!r}."
    )


@jax.jit
@full_precision()
def explicit_core(
    C: Array, R: Array, masks: tuple[Array, Array], factors: Factors, epsilons: tuple[float, ...]
) -> Array:
    """The U for which C @ U @ R comes closest to `factors`, given the products' epsilons."""
    real = factors.core.real.dtype
    rounding = jnp.asarray(epsilon(factors.core), real)
    if real == jnp.float32:
        on_platform = lax.platform_dependent(cpu=lambda: 0, tpu=lambda: 2, default=lambda: 1)
        rounding = jnp.maximum(rounding, jnp.array(epsilons, real)[on_platform])

    def one(C: Array, R: Array, factors: Factors) -> Array:
        left, to_columns, column_gain, column_unit = _pivoted_basis(C.T, factors.left.T)
        right, to_rows, row_gain, row_unit = _pivoted_basis(R, factors.right)
        M = left.T @ (factors.core / column_unit) @ right
        damage = lax.stop_gradient(column_gain[:, None] * row_gain * (rounding / 8))
        # U is as large as A is small, so a term can also be out of range.
        sizes = jnp.sqrt(energy(to_columns, 1))[:, None] * abs(M) * jnp.sqrt(energy(to_rows, 1))
        M = jnp.where(sizes > row_unit * (jnp.finfo(real).max / M.size), 0, M)
        return to_columns.T @ (M / (1 + damage**4)) @ to_rows / row_unit

    C, R = jnp.where(masks[0][..., None, :], C, 0), jnp.where(masks[1][..., None], R, 0)
    return for_each_matrix(one, C, R, factors)


def _pivoted_basis(X: Array, spanning: Array) -> tuple[Array, Array, Array, Array]:
    """A rank-revealing orthonormal basis W X / unit of X's rows.

    Returns `spanning` in that basis, W, how much each row of W amplifies X's rounding, and unit.
    """
    X = X.astype(spanning.dtype)
    unit = unit_of(X)
    X /= unit
    outer = orthonormalize(X).vectors
    small = row_products(X, outer)
    lengths = lax.stop_gradient(jnp.sqrt(energy(small, 1)))
    order = qr_pivots(divide(lax.stop_gradient(small.T), lengths), len(X))
    inner = orthonormalize(small[order])
    W = inner.transform[:, jnp.argsort(order)]
    gain = jnp.sqrt(energy(lax.stop_gradient(W) * lengths, 1))
    return row_products(spanning, outer) @ adjoint(inner.vectors), W, gain, unit
