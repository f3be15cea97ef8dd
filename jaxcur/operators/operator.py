"""The interface through which selectors and cores read a matrix."""

from __future__ import annotations

import abc
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcur.base.status import finite_status


class Energies(NamedTuple):
    """Squared norms of the rows and columns of A / unit, where `unit` keeps them in range."""

    unit: Array
    rows: Array
    columns: Array


class SparseRows(NamedTuple):
    """A sparse matrix S, given as the terms of S @ A = sum(weights[t, :, None] * A[sources[t]])."""

    sources: Array
    weights: Array

    def to_dense(self, width: int) -> Array:
        size = self.sources.shape[1]
        zeros = jnp.zeros((size, width), self.weights.dtype)
        return zeros.at[jnp.arange(size), self.sources].add(self.weights)


class Operator(abc.ABC):
    """One m x n matrix. Thin matrices go in and come out wide: their long axis is the last."""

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
