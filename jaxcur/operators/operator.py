"""The interface through which selectors and cores read a matrix."""

from __future__ import annotations

import abc
import dataclasses
import enum
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcur.base import loops
from jaxcur.base.numerics import epsilon
from jaxcur.base.status import ErrorKind, finite_status
from jaxcur.linalg.basics import energy, take
from jaxcur.linalg.norms import Energies
from jaxcur.linalg.sparse_rows import SparseRows
from jaxcur.operators.probes import Misfit, Probes, probed_misfit

State = TypeVar("State")


class Access(enum.IntEnum):
    """How freely a matrix can be read. Each level allows all that those before it do."""

    ENTRIES = 0
    FEW_PASSES = 1
    HOST_PRODUCTS = 2
    PRODUCTS = 3
    ARRAY = 4


_NEEDED = {
    Access.FEW_PASSES: "a pass over all of A",
    Access.HOST_PRODUCTS: "more than three passes over A",
    Access.PRODUCTS: "to read A inside a compiled loop",
    Access.ARRAY: "A as a dense array",
}


class Source(abc.ABC):
    """A matrix as the user describes it, before anything has been read."""

    shape: Any
    dtype: Any

    @property
    def on_host(self) -> bool:
        """Whether Python must read it, so that only the steps between the reads can be compiled."""
        return False

    @abc.abstractmethod
    def opened(self) -> Operator:
        """Ready for one call's reads."""


class Operator(Source):
    """One m x n matrix. Thin matrices are passed wide, with their long axis last."""

    error_kind: ClassVar[ErrorKind] = ErrorKind.EXACT
    """How far `energies`, and errors worked out from them, can be trusted."""

    @property
    @abc.abstractmethod
    def access(self) -> Access:
        """What may be asked of it."""

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]:
        """(m, n)."""

    @property
    @abc.abstractmethod
    def dtype(self) -> np.dtype:
        """The dtype of everything that the methods return."""

    @property
    def on_host(self) -> bool:
        return self.access in (Access.FEW_PASSES, Access.HOST_PRODUCTS)

    @property
    def given_dtype(self) -> np.dtype:
        """The floating dtype in which the user gave the entries, and gets C and R back."""
        return self.dtype

    @property
    @abc.abstractmethod
    def T(self) -> Operator:
        """The transpose, without conjugation or copying."""

    @property
    @abc.abstractmethod
    def energies(self) -> Energies:
        """They are finite exactly when what was read of A is."""

    @property
    def total(self) -> Array:
        """The squared Frobenius norm, in A's unit."""
        return self.energies.rows.sum()

    def known_sketch(self, height: int) -> Array | None:
        """Combinations of the rows that are at hand, and as telling as `height` random ones."""
        return None

    def for_rows(self, indices: Array, measure: Callable[[Operator], State]) -> State:
        """`measure(A[indices])`, for a measure whose arrays have A's rows along their last axis."""
        return jax.tree.map(lambda x: take(x, indices, x.ndim - 1), measure(self))

    @abc.abstractmethod
    def premultiply(self, X: Array) -> Array:
        """X @ A."""

    def opened(self) -> Operator:
        return self

    def rows(self, indices: Array) -> Array:
        """A[indices]."""
        return self.premultiply(jax.nn.one_hot(indices, self.shape[0], dtype=self.dtype))

    def columns(self, indices: Array) -> Array:
        """A[:, indices], as a tall matrix."""
        return self.T.rows(indices).T

    def diagonal(self) -> Array:
        """The main diagonal of a square A."""
        raise TypeError("nystrom reads the diagonal, which this input cannot give: use cur.")

    def to_dense(self) -> Array:
        """All of A. Unless A is thin, the caller must `require` an array first."""
        m, n = self.shape
        return self.T.to_dense().T if n < m else self.premultiply(jnp.eye(m, dtype=self.dtype))

    def premultiply_sparse(self, S: SparseRows, then: Array | None = None) -> Array:
        """S @ A, or `then @ S @ A`."""
        X = S.to_dense(self.shape[0])
        return self.premultiply(X if then is None else then @ X)

    def coordinates(self, basis: Array) -> Array:
        """The inner products of A's columns with the rows of `basis`."""
        return self.premultiply(basis.conj())

    def distances(self, basis: Array, inside: Array) -> Array:
        """Each column's squared distance from a basis, given its coordinates in A's unit."""
        total = self.energies.columns
        return jnp.maximum(total * (1 - 8 * epsilon(total)) - energy(inside, 0), 0)

    def probes(self, key: Array | None, count: int, draw: Array | int = 0) -> Probes:
        """Random combinations of the rows. Different draws are independent."""
        mixer = Probes.signs(key, (count, self.shape[0]), self.dtype, draw)
        return Probes(mixer, self.premultiply(mixer) / self.energies.unit)

    def misfit(self, left: Array, right: Array, *, thorough: bool) -> Misfit:
        """Compare A, in its unit, with left @ right: by default from probes."""
        most = 128 if self.access is Access.ENTRIES else 512
        return probed_misfit(self, left, right, most if thorough else 32)

    def repeat(self, times: Array | int, step: Callable[[State], State], state: State) -> State:
        """A loop whose steps may read A."""
        if not self.on_host:
            return loops.fori_loop(times, lambda _, state: step(state), state)
        for _ in range(int(times)):
            state = step(state)
        return state

    def repeat_while(
        self, go: Callable[[State], Array], step: Callable[[State], State], state: State
    ) -> State:
        """A loop of unknown length whose steps may read A."""
        if not self.on_host:
            return loops.while_loop(go, step, state)
        while go(state):
            state = step(state)
        return state

    def with_products(self, rank: int, key: Array | None) -> Operator:
        """A itself, or if it cannot be multiplied a stand-in that is good to about this rank."""
        return self

    def require(self, access: Access, who: str, instead: str) -> None:
        """Refuse, with a way out, what would have to densify A or read it too much."""
        if self.access < access:
            raise TypeError(
                f"{who} needs {_NEEDED[access]}, which this input does not allow. Use {instead}, "
                "or pass A as a dense array in memory."
            )

    def status(self) -> Array:
        """`OK` if all of A is finite."""
        return finite_status(jnp.sqrt(self.total) * self.energies.unit)

    def frozen(self) -> Operator:
        """The same matrix, with no derivative."""
        return lax.stop_gradient(self)


class Flippable(Operator):
    """An operator that is transposed by a flag. It describes the matrix as stored."""

    flipped: bool
    measured: Any  # its `Energies`

    @property
    @abc.abstractmethod
    def stored_shape(self) -> tuple[int, ...]:
        """The shape, before any transposing."""

    @property
    def shape(self) -> tuple[int, int]:
        m, n = self.stored_shape
        return (n, m) if self.flipped else (m, n)

    @property
    def T(self) -> Self:
        return dataclasses.replace(self, flipped=not self.flipped)  # type: ignore[type-var]

    @property
    def energies(self) -> Energies:
        return self.measured.T if self.flipped else self.measured

    @property
    def total(self) -> Array:
        return self.measured.rows.sum()  # an array's are known once its unit is
