"""The matrix that selectors and cores see, and what each kind of input implements to supply it."""

from __future__ import annotations

import abc
import enum
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcur.base import xla
from jaxcur.base.numerics import divide_by_square, epsilon, squared_norm, working_dtype
from jaxcur.base.pytree import pytree, static
from jaxcur.base.status import ErrorKind, finite_status
from jaxcur.base.xla import take
from jaxcur.linalg.random import SparseEmbedding

State = TypeVar("State")


class Access(enum.IntEnum):
    """How freely a matrix can be read. Each level allows all that those before it do."""

    ENTRIES = 0
    FEW_PASSES = 1
    HOST_PRODUCTS = 2
    PRODUCTS = 3
    ARRAY = 4


class Energies(NamedTuple):
    """The squared norms of the rows, of the columns, and of the whole matrix."""

    rows: Array
    columns: Array
    total: Array

    @classmethod
    def of(cls, rows: Array, columns: Array) -> Energies:
        return cls(rows, columns, rows.sum())

    @property
    def T(self) -> Energies:
        return Energies(self.columns, self.rows, self.total)


@pytree
class Operator:
    """An m x n matrix of any kind, divided by a power of two that brings it to unit scale.

    So its squares neither overflow nor underflow. Thin matrices are passed with their long axis
    last: a basis of k vectors of length m has shape (k, m).
    """

    reader: Reader
    fixed_scale: Array | float | None = None  # in place of the reader's, which takes a pass to find
    transposed: bool = static(default=False)

    @property
    def shape(self) -> tuple[int, int]:
        """(m, n)."""
        m, n = self.reader.shape
        return (n, m) if self.transposed else (m, n)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of everything that the methods return."""
        return working_dtype(self.reader.dtype)

    @property
    def T(self) -> Operator:
        """The transpose, without conjugation or copying."""
        return Operator(self.reader, self.fixed_scale, not self.transposed)

    @property
    def scale(self) -> Array:
        """The user's matrix is this operator times `scale`."""
        scale = self.reader.scale if self.fixed_scale is None else self.fixed_scale
        return lax.stop_gradient(scale)  # type: ignore[return-value]

    @property
    def energies(self) -> Energies:
        """The squared norms `rows`, `columns` and `total`. An implicit matrix estimates them."""
        energies = self.reader.energies
        if self.fixed_scale is not None:
            energies = Energies(
                *(x * lax.stop_gradient(self.reader.scale / self.scale) ** 2 for x in energies)
            )
        return energies.T if self.transposed else energies

    @property
    def max_passes(self) -> float:
        """How many passes over A a method should make at most. It is finite for a file."""
        return 3 if self.reader.access is Access.FEW_PASSES else math.inf

    def status(self) -> Array:
        """The code `Status.OK` if all of A is finite, else `Status.NOT_FINITE`."""
        return finite_status(jnp.sqrt(self.reader.energies.total) * self.reader.scale)

    def rows(self, indices: Array) -> Array:
        """A[indices]."""
        return self.reader.rows(indices, self.transposed) * (1 / self.scale)

    def columns(self, indices: Array) -> Array:
        """A[:, indices]."""
        return self.T.rows(indices).T

    def premultiply(self, X: Array) -> Array:
        """X @ A, for an X that does not depend on A."""
        product = self.reader.product(X.astype(self.dtype), self.transposed, shared=True)
        return product * (1 / self.scale)

    def coordinates(self, basis: Array) -> Array:
        """Q^H A, where the rows of `basis` are the columns of Q."""
        product = self.reader.product(basis.conj().astype(self.dtype), self.transposed)
        return product * (1 / self.scale)

    def distances(self, basis: Array, coordinates: Array) -> Array:
        """Each column's squared distance from an orthonormal basis, given its coordinates there."""
        return self.reader.distances(self, basis, coordinates)

    def project(self, basis: Array, indices: Array | None = None) -> tuple[Array, Array]:
        """The `coordinates` and `distances` of all the columns, or of those at `indices`."""
        if indices is not None:
            return self.reader.project_some(self, basis, indices)
        coordinates = self.coordinates(basis)
        return coordinates, self.distances(basis, coordinates)

    def to_dense(self) -> Array:
        """All of A. Unless A is thin, a method that calls this must need `Access.ARRAY`."""
        return self.reader.to_dense(self.transposed) * (1 / self.scale)

    def repeat(self, times: Array | int, step: Callable[[State], State], state: State) -> State:
        """Apply a step that may read A, `times` times."""
        if not self.reader.on_host:
            return xla.fori_loop(times, lambda _, state: step(state), state)
        return functools.reduce(lambda state, _: step(state), range(int(times)), state)


class Source(abc.ABC):
    """A matrix as the user describes it, before anything has been read."""

    shape: Any
    dtype: Any
    on_host: ClassVar[bool] = False  # whether Python must read it, between compiled steps

    @abc.abstractmethod
    def open(self) -> Reader:
        """A reader for one call."""


class Reader(abc.ABC):
    """One kind of matrix. It gives the user's own numbers, of A or, if `transposed`, of A.T.

    Attributes:
        dtype: the floating dtype in which the user gave the entries, and gets C and R back.
        scale: a power of two near the largest norm of a row.
        energies: those of A / scale. They are finite exactly when what was read of A is.
        error_kind: how far `energies`, and the errors worked out from them, can be trusted.
        row_major: whether combinations of the rows cost less than combinations of the columns.
    """

    shape: Any
    dtype: Any
    scale: Any
    energies: Any
    access: ClassVar[Any] = Access.PRODUCTS
    error_kind: ClassVar[ErrorKind] = ErrorKind.EXACT
    row_major: ClassVar[bool] = False

    @property
    def on_host(self) -> bool:
        return self.access in (Access.FEW_PASSES, Access.HOST_PRODUCTS)

    @abc.abstractmethod
    def product(self, X: Array, transposed: bool, shared: bool = False) -> Array:
        """X @ A. A `shared` X may be the same for a whole batch."""

    def sparse_product(self, S: SparseEmbedding, then: Array | None, transposed: bool) -> Array:
        """S @ A, or `then @ S @ A`."""
        X = S.to_dense(self.shape[transposed])
        X = X if then is None else then @ X
        return self.product(X.astype(working_dtype(self.dtype)), transposed, shared=True)

    def rows(self, indices: Array, transposed: bool) -> Array:
        X = jax.nn.one_hot(indices, self.shape[transposed], dtype=working_dtype(self.dtype))
        return self.product(X, transposed)

    def cross(self, rows: Array, cols: Array) -> tuple[Array, Array, Array]:
        """R, C.T and C."""
        Ct = self.rows(cols, True)
        return self.rows(rows, False), Ct, Ct.T

    def to_dense(self, transposed: bool) -> Array:
        m, n = self.shape
        X = self.rows(jnp.arange(min(m, n)), n < m)
        return X if transposed == (n < m) else X.T

    def diagonal(self) -> Array:
        raise TypeError("nystrom reads the diagonal, which this input cannot give: use cur.")

    def distances(self, A: Operator, basis: Array, coordinates: Array) -> Array:
        norms = A.energies.columns
        return jnp.maximum(norms * (1 - 8 * epsilon(norms)) - squared_norm(coordinates, 0), 0)

    def project_some(self, A: Operator, basis: Array, indices: Array) -> tuple[Array, Array]:
        coordinates, distances = A.project(basis)
        return take(coordinates, indices, 1), take(distances, indices)

    def squared_residual(self, scale: Array, left: Array, right: Array) -> Array | None:
        """||A / scale - left @ right||_F^2, or None if forming the residual would cost too much."""
        return None

    def known_sketch(self, height: int, transposed: bool) -> Array | None:
        """Combinations of the rows that are at hand, and as telling as `height` random ones."""
        return None

    def with_products(self, rank: int, key: Array | None) -> Reader:
        return self

    def masked(self, rows: Array, cols: Array) -> Reader:
        """With zeros wherever either mask is false, whatever A holds there."""
        raise TypeError("valid_rows and valid_cols cannot be used with this kind of A.")

    def minus(self, u: Array, v: Array) -> Reader:
        """A - outer(u, v), where one vector holds means and the other is a boolean mask."""
        raise TypeError("center cannot be used with this kind of A.")


def with_products(A: Operator, rank: int, key: Array | None) -> Operator:
    """A itself or, if it cannot be multiplied, an approximation that is good to about this rank."""
    return Operator(A.reader.with_products(rank, key), None, A.transposed)


def require(A: Operator, access: Access, who: str, instead: str) -> None:
    """Refuse, with a way out, a method that would have to make A dense or read it too often."""
    if A.reader.access < access:
        needed = {
            Access.FEW_PASSES: "a pass over all of A",
            Access.HOST_PRODUCTS: "more than three passes over A",
            Access.PRODUCTS: "to read A inside a compiled loop",
            Access.ARRAY: "A as a dense array",
        }[access]
        raise TypeError(
            f"{who} needs {needed}, which this input does not allow. Use {instead}, "
            "or pass A as a dense array in memory."
        )


def scaled_ridge(A: Operator, ridge: ArrayLike) -> Array:
    """A ridge for the user's matrix, as one for the operator. Beyond the cap, nothing changes."""
    given = jnp.asarray(ridge, jnp.finfo(A.dtype).dtype)
    return jnp.minimum(divide_by_square(given, A.scale), float(jnp.finfo(A.dtype).max) ** 0.75)
