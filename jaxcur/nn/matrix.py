"""A factored matrix that stands in for a weight."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxcur.base.checks import as_count, as_matrix
from jaxcur.base.numerics import working_dtype
from jaxcur.base.pytree import pytree
from jaxcur.decompose.cur import cur


@pytree
class CURMatrix:
    """`left @ core @ right`, as a weight: `x @ w`, `w @ x` and `w[ids]` never form the product.

    Its leaves are floats, for optax. Unlike `jaxcur.Factors`, it keeps half precision, and
    multiplies at the precision of the model around it. `left` and `right` start as orthonormal
    bases of C and R, so training is well conditioned even where C, U and R are not.
    """

    left: Array
    core: Array
    right: Array

    __array_ufunc__ = None  # makes NumPy hand `x @ w` to __rmatmul__

    @classmethod
    def init(
        cls, key: Array, shape: tuple[int, int], rank: int, *, dtype: DTypeLike = jnp.float32
    ) -> CURMatrix:
        """A random matrix whose entries have variance 1 / shape[0], as in LeCun's rule."""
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
        """The CUR of a matrix, or of each in a batch, in its own dtype.

        Trained weights are seldom of low rank. `compress` looks at the activations too, and loses
        far less.
        """
        d = cur(weight, rank, key)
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
        return jax.tree.map(lambda leaf: leaf.astype(dtype), self)

    def to_dense(self) -> Array:
        return self.left @ (self.core @ self.right)

    def __rmatmul__(self, x: Any) -> Array:
        self._check_operand(x, -1, self.shape[-2])
        return jnp.matmul(x, self.left) @ self.core @ self.right

    def __matmul__(self, x: Any) -> Array:
        self._check_operand(x, -min(np.ndim(x), 2), self.shape[-1])
        if np.ndim(x) < 2:
            return x @ self.T
        return (x.mT @ self.T).mT

    def __getitem__(self, ids: ArrayLike) -> Array:
        """Rows, for ids of any shape. Ids out of range give NaN, as in `jnp.take`."""
        if isinstance(ids, tuple | slice):
            raise TypeError(f"A CURMatrix is indexed by an array of row ids, got {ids!r}.")
        return jnp.take(self.left, jnp.asarray(ids), axis=-2) @ self.core @ self.right

    __iter__ = None  # or Python would iterate through __getitem__ for ever

    def _check_operand(self, x: Any, axis: int, size: int) -> None:
        if np.ndim(x) == 0 or np.shape(x)[axis] != size:
            raise ValueError(
                f"x, of shape {np.shape(x)}, cannot multiply a CURMatrix of shape {self.shape}."
            )


def as_weight(weight: Any, name: str) -> Array:
    """One matrix of real floats."""
    weight = as_matrix(weight, name)
    if weight.ndim != 2 or jnp.iscomplexobj(weight):
        raise ValueError(f"{name} must be one real matrix, got {weight.dtype} {weight.shape}.")
    floating = jnp.issubdtype(weight.dtype, jnp.floating)
    return weight if floating else weight.astype(working_dtype(weight.dtype))
