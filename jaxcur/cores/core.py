"""What a core is given, and what it gives back."""

from __future__ import annotations

import abc
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxcur.base.numerics import epsilon
from jaxcur.base.status import ErrorKind
from jaxcur.cores.factors import Factors
from jaxcur.linalg.basics import energy, squared
from jaxcur.linalg.orthonormal import Basis, orthonormalize
from jaxcur.operators.operator import Access, Operator


class ColumnFit(NamedTuple):
    """An orthonormal basis of the chosen columns, and the coordinates of A's columns in it."""

    basis: Basis
    coordinates: Array

    @classmethod
    def of(cls, A: Operator, Ct: Array, ridge: Array | None = None) -> ColumnFit:
        basis = orthonormalize(Ct, ridge)
        return cls(basis, A.coordinates(basis.vectors))

    @classmethod
    def for_solving(cls, A: Operator, Ct: Array, most: float) -> tuple[ColumnFit, Array]:
        """A fit whose transform is safe to apply, and each direction's squared rounding error.

        It is in A's unit, or a tiny A's inverse would overflow. Nearly dependent columns have
        coefficients that magnify rounding, so directions with more than `most` are left out.
        """
        unit = A.energies.unit
        basis, coordinates = cls.of(A, Ct / unit)
        blur = lax.stop_gradient(squared(basis.transform * epsilon(Ct)) @ energy(Ct / unit, 1))
        sound = (blur < most)[:, None]
        basis = basis._replace(transform=basis.transform * sound)
        return cls(basis, coordinates / unit * sound), blur


Known = tuple[ColumnFit | None, ColumnFit | None]
"""The fits of A and of A.T, where a selector has made that pass. They carry no derivative."""


class Cross(NamedTuple):
    """The chosen rows and columns of A. `Ct` is C transposed: a chosen column in each row."""

    rows: Array
    cols: Array
    R: Array
    Ct: Array
    known: Known = (None, None)

    def tall_columns(self, A: Operator) -> Array:
        """C. An array gives it more quickly than a transpose would."""
        return A.columns(self.cols) if A.access is Access.ARRAY else self.Ct.T

    @property
    def T(self) -> Cross:
        return Cross(self.cols, self.rows, self.Ct, self.R, self.known[::-1])


class Fit(NamedTuple):
    """A fitted core, with what was learnt on the way."""

    factors: Factors
    rel_error: Array
    error_kind: Array | ErrorKind
    rank: Array
    status: Array


class Core(abc.ABC):
    """A way to fit U to chosen rows and columns. It is differentiable in A and in its settings."""

    needs: ClassVar[Access] = Access.FEW_PASSES
    """What it asks of A."""

    interpolates: ClassVar[bool] = False
    """Whether it inverts A[rows, cols], which selection must then keep well conditioned."""

    def default_rows(self, n_cols: int, usual: int) -> int:
        """How many rows to choose when the caller does not say, given the method's usual count."""
        return usual

    @abc.abstractmethod
    def fit(self, A: Operator, cross: Cross, rank: int, key: Array | None) -> Fit:
        """Fit the core. `rank` is the rank that selection aimed at."""


def real_setting(value: Array | float | None, like: Array) -> Array | None:
    """An optional ridge or tolerance, in the real dtype that goes with `like`."""
    return None if value is None else jnp.asarray(value, like.real.dtype)
