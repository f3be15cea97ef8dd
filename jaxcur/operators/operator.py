"""The interface through which selectors and cores read a matrix."""

from __future__ import annotations

import abc

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcur.base.status import finite_status
from jaxcur.linalg.norms import Energies
from jaxcur.linalg.sparse_rows import SparseRows


class Operator(abc.ABC):
    """One m x n matrix. Thin matrices are passed wide, with their long axis last."""

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]:
        """(m, n)."""

    @property
    @abc.abstractmethod
    def dtype(self) -> np.dtype:
        """The dtype of everything that the methods return."""

    @property
    @abc.abstractmethod
    def T(self) -> Operator:
        """The transpose, without conjugation or copying."""

    @property
    @abc.abstractmethod
    def energies(self) -> Energies:
        """They are finite exactly when A is."""

    @abc.abstractmethod
    def rows(self, indices: Array) -> Array:
        """A[indices]."""

    @abc.abstractmethod
    def premultiply(self, X: Array) -> Array:
        """X @ A."""

    def columns(self, indices: Array) -> Array:
        """A[:, indices], as a tall matrix."""
        return self.T.rows(indices).T

    def to_dense(self) -> Array:
        """All of A, for the methods that are exact."""
        return self.rows(jnp.arange(self.shape[0]))

    def premultiply_sparse(self, S: SparseRows, then: Array | None = None) -> Array:
        """S @ A, or `then @ S @ A`."""
        X = S.to_dense(self.shape[0])
        return self.premultiply(X if then is None else then @ X)

    def coordinates(self, basis: Array) -> Array:
        """The inner products of A's columns with the rows of `basis`."""
        return self.premultiply(basis.conj())

    def status(self) -> Array:
        """`OK` if all of A is finite."""
        unit, rows, _ = self.energies
        return finite_status(jnp.sqrt(rows.sum()) * unit)

    def frozen(self) -> Operator:
        """The same matrix, with no derivative."""
        return lax.stop_gradient(self)
