"""A factored matrix that can take the place of a weight."""

from __future__ import annotations

import math
from types import EllipsisType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxcur.base.checks import as_array, as_count
from jaxcur.base.numerics import working_dtype
from jaxcur.base.pytree import pytree
from jaxcur.decompose.cur import cur
from jaxcur.nn.arguments import as_ids

_LARGEST_FLOAT16_CORE = 2.0**14  # A quarter of float16's range, which leaves room for training.


@pytree
class CURMatrix:
    """The weight `left @ core @ right`. `x @ w`, `w @ x` and `w[ids]` never form that product.

    Its leaves are floats, so optax can train it. Unlike `jaxcur.Factors`, it keeps half precision,
    and it multiplies at the precision of the model around it. A product with one vector costs
    2 k (m + k + n) operations.

    Attributes:
        left: (..., m, k). It starts as an orthonormal basis of C, so that training is well
            conditioned even where C, U and R are not.
        core: (..., k, k).
        right: (..., k, n). It starts as an orthonormal basis of R. In float16, both bases are
            scaled up if the core would otherwise overflow.
    """

    left: Array
    core: Array
    right: Array

    __array_ufunc__ = None  # This makes NumPy hand `x @ w` to __rmatmul__.
    __iter__ = None  # Otherwise Python would iterate through __getitem__ for ever.

    @classmethod
    def init(
        cls, key: Array, shape: tuple[int, int], rank: int, *, dtype: DTypeLike = jnp.float32
    ) -> CURMatrix:
        """Draw a random matrix whose entries have variance 1 / m, as in LeCun's initialisation.

        Args:
            key: a PRNG key.
            shape: (m, n).
            rank: the size k of the core.
            dtype: the dtype of the factors.

        Returns:
            Random orthonormal bases around a multiple of the identity.

        Raises:
            ValueError: if `rank` is not between 1 and min(m, n).
        """
        m, n = shape
        rank = as_count(rank, "rank", min(m, n))
        orthogonal, (first, second) = jax.nn.initializers.orthogonal(), jax.random.split(key)
        return cls(
            orthogonal(first, (m, rank), working_dtype(dtype)),
            jnp.eye(rank) * math.sqrt(n / rank),
            orthogonal(second, (rank, n), working_dtype(dtype)),
        ).astype(dtype)

    @classmethod
    def from_dense(cls, weight: ArrayLike, rank: int, key: Array | None = None) -> CURMatrix:
        """Compute the CUR decomposition of a matrix, or of each matrix in a batch.

        Trained weights are seldom of low rank. `compress` also uses the activations, and loses far
        less.

        Args:
            weight: (..., m, n).
            rank: the number of columns and rows to select.
            key: an optional PRNG key, as for `jaxcur.cur`.

        Returns:
            The factors, in the dtype of `weight` if that is a floating one.

        Raises:
            ValueError: if `rank` is out of range or `weight` is not finite.
        """
        d = cur(as_array(weight, "weight"), rank, key)
        return cls(d.factors.left, d.factors.core, d.factors.right).astype(d.C.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.left.shape[:-1], self.right.shape[-1])

    @property
    def ndim(self) -> int:
        return self.left.ndim

    @property
    def dtype(self) -> np.dtype:
        return self.left.dtype

    @property
    def T(self) -> CURMatrix:
        return CURMatrix(self.right.mT, self.core.mT, self.left.mT)

    def astype(self, dtype: DTypeLike) -> CURMatrix:
        """Return the same matrix with its factors rounded to `dtype`."""
        factors = self.left, self.core, self.right
        if jnp.dtype(dtype) == jnp.float16 != self.core.dtype:
            # The core holds the norm of the matrix, which can overflow although no entry does.
            largest = abs(lax.stop_gradient(self.core)).max((-2, -1), keepdims=True)
            scale = jnp.sqrt(jnp.maximum(largest.astype(jnp.float32) / _LARGEST_FLOAT16_CORE, 1))
            left, core, right = (factor.astype(scale.dtype) for factor in factors)
            factors = left * scale, core / scale**2, right * scale
        return CURMatrix(*(factor.astype(dtype) for factor in factors))

    def to_dense(self) -> Array:
        """Return the product of the factors, of shape (..., m, n)."""
        return _product(self.left, self.core, self.right)

    def __rmatmul__(self, x: Any) -> Array:
        x = as_array(x, "x")
        self._check_operand(x, -1, self.shape[-2])
        return _product(x, self.left, self.core, self.right)

    def __matmul__(self, x: Any) -> Array:
        x = as_array(x, "x")
        self._check_operand(x, -min(x.ndim, 2), self.shape[-1])
        return x @ self.T if x.ndim < 2 else (x.mT @ self.T).mT

    def __getitem__(self, ids: ArrayLike | EllipsisType) -> Any:
        """Return rows, for ids of any shape. An id out of range gives NaN, as in `jnp.take`."""
        if ids is ...:  # Flax NNX code reads a parameter as `layer.kernel[...]`.
            return self
        if isinstance(ids, tuple | slice):
            raise TypeError(f"A CURMatrix is indexed by an array of row ids, got {ids!r}.")
        return _product(jnp.take(self.left, as_ids(ids), axis=-2), self.core, self.right)

    def _check_operand(self, x: Array, axis: int, size: int) -> None:
        if x.ndim == 0 or x.shape[axis] != size:
            raise ValueError(
                f"x, of shape {x.shape}, cannot multiply a CURMatrix of shape {self.shape}."
            )


def intermediate_dtype(dtype: DTypeLike) -> np.dtype:
    """Return the dtype in which to hold the partial products of a result of this dtype.

    They are as large as the norms of the result's rows, which can overflow float16.
    """
    return np.dtype(jnp.float32 if jnp.dtype(dtype) == jnp.float16 else dtype)


def _product(*matrices: Array) -> Array:
    """Multiply from left to right."""
    dtype = jnp.result_type(*matrices)
    result, *factors = (jnp.astype(matrix, intermediate_dtype(dtype)) for matrix in matrices)
    for factor in factors:
        result = result @ factor
    return result.astype(dtype)
