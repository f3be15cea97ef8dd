"""The factored form that every core shares, and the linear algebra that every result offers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcur.base.checks import as_array, as_count, as_positions, as_setting
from jaxcur.base.numerics import abs2, safe_divide, working_dtype
from jaxcur.base.programs import jit
from jaxcur.base.pytree import pytree
from jaxcur.base.status import nan_on_failure, settings_status
from jaxcur.base.xla import full_precision
from jaxcur.linalg import adapters, product
from jaxcur.linalg.svd import SVD


class Factored:
    """A matrix of shape (..., m, n) that is held as `factors` of inner size k.

    Apart from `to_dense`, nothing here forms it, or costs more than O((m + n) k^2). `d @ x` and
    `x @ d` are arrays. `2 * d`, `d / 2`, `-d`, `d + e`, `d - e` and `d @ e` are `Factors`, which
    `cur` takes as it would any matrix. The inner sizes of a sum add up, until it is truncated.
    """

    factors: Factors

    __array_ufunc__ = None  # makes NumPy hand `x @ d` and `x * d` to the methods below

    @property
    def shape(self) -> tuple[int, ...]:
        """(..., m, n)."""
        left, _, right = self.factors._parts
        return (*left.shape[:-1], right.shape[-1])

    @property
    def dtype(self) -> np.dtype:
        """That of the factors, and of `to_dense()`."""
        return np.dtype(jnp.result_type(*self.factors._parts))

    def to_dense(self) -> Array:
        """The approximation as an (..., m, n) array. `np.asarray(d)` gives the same."""
        return _formed(self.factors)

    def svd(self) -> SVD:
        """The thin singular value decomposition.

        Singular vectors have no derivative where their values are equal. Those of `truncate` and
        `lstsq` are exact there.

        Returns:
            U, decreasing s, and Vh, of shapes (..., m, k), (..., k) and (..., k, n). The vectors
            are orthonormal even where s is zero.

        Examples:
            >>> d = Factors(jnp.eye(3, 2), jnp.diag(jnp.array([1.0, 2.0])), jnp.eye(2, 4))
            >>> d.svd()[1].round(4).tolist()
            [2.0, 1.0]
        """
        return _each(product.product_svd, "(m,r),(r),(r,n)", self.factors)

    def truncate(self, rank: int) -> Factors:
        """The best approximation of this matrix at a lower rank.

        It is no longer made of rows and columns of A. For one that is, call `cur(d, rank)`.

        Args:
            rank: at least 1. Static under jit.

        Returns:
            `Factors` of inner size min(rank, k). `left` and `right` are the singular vectors.

        Raises:
            ValueError, TypeError: if `rank` is not a positive integer.

        Examples:
            >>> d = Factors(jnp.eye(3, 2), jnp.diag(jnp.array([1.0, 2.0])), jnp.eye(2, 4))
            >>> (d + d).truncate(1).core.round(4).tolist()
            [[4.0]]
        """
        rank = as_count(rank, "rank")
        return Factors(*_each(product.truncated, "(m,r),(r,r),(r,n)", self.factors, (rank,)))

    def lstsq(self, b: ArrayLike, rtol: ArrayLike | None = None) -> Array:
        """The shortest x that minimises ||d @ x - b||.

        Args:
            b: of shape (m,) or (..., m, t).
            rtol: singular values up to this share of the largest count as zero. The default is 16
                machine epsilons. If it is traced and negative, x is NaN.

        Returns:
            x, of shape (..., n) or (..., n, t).

        Raises:
            ValueError: if b has another height, or `rtol` is negative.

        Examples:
            >>> d = Factors(jnp.eye(3, 2), jnp.diag(jnp.array([1.0, 2.0])), jnp.eye(2))
            >>> d.lstsq(jnp.ones(3)).round(4).tolist()
            [1.0, 0.5]
        """
        b, rtol = as_array(b, "b"), None if rtol is None else as_setting(rtol, "rtol")
        self._check_operand(b, "b", -min(b.ndim, 2), -2)
        return _least_squares(self.factors, b, rtol)

    def entries(self, i: ArrayLike, j: ArrayLike) -> Array:
        """`to_dense()[..., i, j]`, at about k operations for each entry.

        Args:
            i, j: integers, or arrays of them that broadcast together. Negative ones count from the
                end. For a block, pass `rows[:, None]` and `cols`.

        Returns:
            The entries, after any batch axes.

        Raises:
            IndexError: if an index is out of range. Under a trace that entry is NaN instead.
            TypeError: if the indices are not integers.

        Examples:
            >>> d = Factors(jnp.eye(3, 2), jnp.diag(jnp.array([1.0, 2.0])), jnp.eye(2, 4))
            >>> d.entries([0, 1], [0, 1]).tolist()
            [1.0, 2.0]
        """
        m, n = self.shape[-2:]
        return _entries(self.factors, as_positions(i, "i", m), as_positions(j, "j", n))

    def norm(self, ord: int | str = "fro") -> Array:
        """The norm. That of a difference, `(d - e).norm()`, is accurate down to rounding level.

        Args:
            ord: "fro" for the Frobenius norm, 2 for the spectral norm, or "nuc" for the nuclear.

        Returns:
            One value for each matrix of a batch.

        Raises:
            ValueError: for any other `ord`.

        Examples:
            >>> d = Factors(jnp.eye(3, 2), jnp.diag(jnp.array([3.0, 4.0])), jnp.eye(2, 4))
            >>> [round(float(d.norm(ord)), 4) for ord in ("fro", 2, "nuc")]
            [5.0, 4.0, 7.0]
        """
        if ord not in ("fro", 2, "nuc"):
            raise ValueError(f"ord must be 'fro', 2 or 'nuc', got {ord!r}.")
        if ord == "fro":
            return _each(product.frobenius_norm, "()", self.factors)
        s = self.svd()[1]
        return s[..., 0] if ord == 2 else s.sum(-1)

    def to_linear_operator(self) -> Any:
        """This matrix for SciPy's iterative solvers.

        Returns:
            A `scipy.sparse.linalg.LinearOperator`, which holds the factors in NumPy arrays.

        Raises:
            ValueError: for a batch.
            TypeError: under a trace.

        Examples:
            >>> d = Factors(jnp.ones((3, 1)), jnp.eye(1), jnp.ones((1, 2)))
            >>> d.to_linear_operator() @ [1, 2]
            array([3., 3., 3.])
        """
        return adapters.scipy_operator(*self._one_matrix("to_linear_operator"))

    def to_lineax(self) -> Any:
        """This matrix for lineax's solvers, under any transformation. It needs the `lineax` extra.

        Returns:
            A `lineax.AbstractLinearOperator`. Direct solvers would form it, so use iterative ones.

        Raises:
            ValueError: for a batch. Use vmap.
            ModuleNotFoundError: if lineax is not installed.

        Examples:
            >>> Factors(jnp.ones((3, 1)), jnp.eye(1), jnp.ones((1, 2))).to_lineax().in_size()
            2
        """
        return adapters.lineax_operator(*self._one_matrix("to_lineax"))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("A factored matrix cannot become an array without being formed.")
        return np.array(self.to_dense(), dtype)

    def __matmul__(self, x: Any) -> Any:
        if isinstance(x, Factored):
            self._check_operand(x, "The right operand", -2, -1)
            return _composed(self.factors, x.factors)
        x = as_array(x, "x")
        self._check_operand(x, "x", -min(x.ndim, 2), -1)
        return _times(self.factors, x)

    def __rmatmul__(self, x: ArrayLike) -> Array:
        x = as_array(x, "x")
        self._check_operand(x, "x", -1, -2)
        return _after(self.factors, x)

    def __mul__(self, scalar: ArrayLike) -> Factors:
        return _with_core(jnp.multiply, self.factors, _as_scalar(scalar))

    __rmul__ = __mul__

    def __truediv__(self, scalar: ArrayLike) -> Factors:
        return _with_core(jnp.divide, self.factors, _as_scalar(scalar))

    def __neg__(self) -> Factors:
        return self * -1

    def __add__(self, other: Factored) -> Factors:
        return _sum(self.factors, self._as_term(other))

    def __sub__(self, other: Factored) -> Factors:
        return _sum(self.factors, -self._as_term(other))

    def __radd__(self, other: Any) -> Factors:
        starts_a_sum = isinstance(other, int) and other == 0  # as the built-in `sum` does
        return self.factors if starts_a_sum else self + other

    def __rsub__(self, other: Any) -> Factors:
        return -self + other

    def _as_term(self, other: Any) -> Factors:
        if not isinstance(other, Factored):
            raise TypeError(
                f"A sum with {type(other).__name__} would not stay factored. Call to_dense() first."
            )
        if other.shape[-2:] != self.shape[-2:]:
            raise ValueError(f"Matrices of shapes {self.shape} and {other.shape} cannot be added.")
        return other.factors

    def _check_operand(self, x: Any, name: str, axis: int, own_axis: int) -> None:
        if not x.shape or x.shape[axis] != self.shape[own_axis]:
            raise ValueError(
                f"{name}, of shape {x.shape}, does not fit a matrix of shape {self.shape}."
            )

    def _one_matrix(self, who: str) -> product.Product:
        if len(self.shape) > 2:
            raise ValueError(f"{who} takes one matrix, but this is a batch of {self.shape[:-2]}.")
        return self.factors._floating()


@pytree
class Factors(Factored):
    """The approximation `left @ core @ right`: a pytree of floats, fit for `jax.grad` and optax.

    In a CUR, `left` spans the chosen columns and `right` the chosen rows. Both are well
    conditioned, so the product stays accurate where C @ U @ R would cancel.

    Attributes:
        left, core, right: of shapes (..., m, k), (..., k, l) and (..., l, n).
    """

    left: Array
    core: Array
    right: Array

    @property
    def factors(self) -> Factors:  # type: ignore[override]
        """Itself, so that code can treat all results alike."""
        return self

    @property
    def T(self) -> Factors:
        """The approximation of each matrix's transpose."""
        return Factors(self.right.mT, self.core.mT, self.left.mT)

    @property
    def H(self) -> Factors:
        """The approximation of each matrix's conjugate transpose."""
        return Factors(*(X.conj() for X in self.T._parts))

    def error_curve(self) -> Array:
        """The relative Frobenius distance of `truncate(r)` from this matrix, for r = 0, ..., k.

        Returns:
            The distances, of shape (..., k + 1).

        Examples:
            >>> d = Factors(jnp.eye(3, 2), jnp.diag(jnp.array([3.0, 4.0])), jnp.eye(2, 4))
            >>> [round(x, 4) for x in d.error_curve().tolist()]
            [1.0, 0.6, 0.0]
        """
        return _each(_truncation_errors, "(r)", self)

    @property
    def _parts(self) -> product.Product:
        return self.left, self.core, self.right

    def _floating(self) -> product.Product:
        """The parts, in one dtype of at least single precision."""
        dtype = working_dtype(self.dtype)
        left, core, right = (jnp.asarray(X, dtype) for X in self._parts)
        return left, core, right


def _compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    return jit(full_precision()(function), **options)


@functools.partial(_compiled, static_argnums=(0, 1, 3))
def _each(function: Any, gives: str, A: Factors, settings: tuple[Any, ...] = ()) -> Any:
    """`function(left, core, right, *settings)` for each matrix of a batch."""
    signature = f"(m,k),(k,l),(l,n)->{gives}"
    return jnp.vectorize(lambda *X: function(*X, *settings), signature=signature)(*A._floating())


def _truncation_errors(*parts: Array) -> Array:
    s = product.product_svd(*parts)[1]
    tails = product.tail_norms(abs2(jnp.append(safe_divide(s, s[0]), 0)))
    return safe_divide(tails, tails[0])


@_compiled
def _least_squares(A: Factors, b: Array, rtol: Any) -> Array:
    if b.ndim == 1:
        return _least_squares(A, b[:, None], rtol)[..., 0]
    solve = functools.partial(product.least_squares, rtol=rtol)
    x = jnp.vectorize(solve, signature="(m,k),(k,l),(l,n),(m,t)->(n,t)")(*A._floating(), b)
    return nan_on_failure(x, settings_status(rtol))


@_compiled
def _entries(A: Factors, i: Array, j: Array) -> Array:
    jnp.broadcast_shapes(i.shape, j.shape)
    read = functools.partial(product.entries_at, i=i, j=j)
    for _ in A.shape[:-2]:
        read = jax.vmap(read)
    return read(*A._floating())


@_compiled
def _formed(A: Factors) -> Array:
    return A.left @ (A.core @ A.right)


@_compiled
def _times(A: Factors, x: Array) -> Array:
    if x.ndim == 1:
        return _times(A, x[:, None])[..., 0]
    return A.left @ (A.core @ (A.right @ x))


@_compiled
def _after(A: Factors, x: Array) -> Array:
    if x.ndim == 1:
        return _after(A, x[None])[..., 0, :]
    return x @ A.left @ A.core @ A.right


def _as_scalar(x: Any) -> Any:
    if isinstance(x, int | float | complex):
        return float(x) if isinstance(x, int) else x  # Python's numbers leave the dtype as it is
    scalar = x if isinstance(x, Factored) else as_array(x, "The scalar")
    if isinstance(scalar, Factored) or any(size != 1 for size in scalar.shape[-2:]):
        raise TypeError(
            "* and / take a scalar, or for a batch an array of shape (..., 1, 1), got shape "
            f"{scalar.shape}. For a matrix product, use @."
        )
    return scalar


def _batched_alike(*parts: Array) -> list[Array]:
    batch = jnp.broadcast_shapes(*(X.shape[:-2] for X in parts))
    dtype = jnp.result_type(*parts)
    return [jnp.broadcast_to(X.astype(dtype), batch + X.shape[-2:]) for X in parts]


def _with_core(operation: Any, A: Factors, scalar: Any) -> Factors:
    """The long factors are shared with A, unless its dtype or its batch must grow."""
    with full_precision():
        core = operation(A.core, scalar)
        if (core.shape, core.dtype) == (A.core.shape, A.core.dtype):
            return Factors(A.left, core, A.right)
        return Factors(*_batched_alike(A.left, core, A.right))


@_compiled
def _composed(A: Factors, B: Factors) -> Factors:
    return Factors(*_batched_alike(A.left, A.core @ (A.right @ B.left) @ B.core, B.right))


@_compiled
def _sum(A: Factors, B: Factors) -> Factors:
    left, core, right, more_left, more_core, more_right = _batched_alike(*A._parts, *B._parts)
    above = jnp.zeros_like(core, shape=(*core.shape[:-1], more_core.shape[-1]))
    below = jnp.zeros_like(core, shape=(*more_core.shape[:-1], core.shape[-1]))
    return Factors(
        jnp.concatenate([left, more_left], -1),
        jnp.block([[core, above], [below, more_core]]),
        jnp.concatenate([right, more_right], -2),
    )
