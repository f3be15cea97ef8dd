"""The driver shared by selectors that work on a projection of A."""

import abc
import math

import jax.numpy as jnp
from jax import Array, lax

from jaxcur.base.checks import as_count
from jaxcur.base.pytree import pytree, static
from jaxcur.cores.optimal import fit_rows
from jaxcur.linalg.basics import adjoint
from jaxcur.linalg.orthonormal import ROUGH, orthonormalize
from jaxcur.operators.operator import Operator
from jaxcur.select.selector import Choice, Selector
from jaxcur.select.swaps import improve_by_swaps
from jaxcur.sketch.projection import Projection
from jaxcur.sketch.subspace import row_basis

_SPARE = 8  # directions beyond the count, which show a rule what each choice leaves behind


@pytree
class ProjectedSelector(Selector):
    """Choose rows from their coordinates in a sketched row space, then columns to match them.

    What the rows explain is A R^+ R, so the columns are chosen from their coordinates in its range.
    Those cost only one more pass over A, as the optimal core needs A R^+ anyway.

    Attributes:
        width: the sketch has `width * count + 8` directions.
        power_steps: each sharpens the sketch with two more passes over A.
        swap_sweeps: how often to improve each side by exchanging indices.
    """

    width: float = static(default=1.5)
    power_steps: int = static(default=0)
    swap_sweeps: int = static(default=0)

    def __post_init__(self) -> None:
        if not (isinstance(self.width, int | float) and 1 <= self.width < math.inf):
            raise ValueError(f"width must be a finite number of at least 1, got {self.width!r}.")
        as_count(self.power_steps, "power_steps", least=0)
        as_count(self.swap_sweeps, "swap_sweeps", least=0)

    @abc.abstractmethod
    def pick(self, columns: Projection, count: int) -> Array:
        """The rule itself: `count` distinct columns."""

    def choose_rows(
        self, A: Operator, count: int, rank: int, key: Array | None
    ) -> tuple[Array, Array]:
        candidates = Projection.of(A.T, A.T.coordinates(self._basis(A, max(count, rank), key)))
        rows = self.pick(candidates, count)
        if self.swap_sweeps:
            everything = candidates.inside @ adjoint(orthonormalize(candidates.inside).vectors)
            rows = lax.fori_loop(
                0,
                self.swap_sweeps,
                lambda _, rows: improve_by_swaps(candidates, everything, rows),
                rows,
            )
        return rows, A.status()

    def choose_both(
        self, A: Operator, n_rows: int, n_cols: int, rank: int, key: Array | None
    ) -> Choice:
        right = self._basis(A, max(n_rows, n_cols, rank), key)
        left = A.T.coordinates(right)
        rows = self.pick(Projection.of(A.T, left), n_rows)
        spare = left[n_rows : max(n_rows, n_cols) + _SPARE]
        cols = self.pick(_facing(A, rows, spare)[0], n_cols)

        def sweep(_: Array, indices: tuple[Array, Array]) -> tuple[Array, Array]:
            rows, cols = indices
            rows = improve_by_swaps(*_facing(A.T, cols, right), rows)
            return rows, improve_by_swaps(*_facing(A, rows, left), cols)

        if self.swap_sweeps:
            rows, cols = lax.fori_loop(0, self.swap_sweeps, sweep, (rows, cols))
        return Choice(rows, cols, A.status())

    def _basis(self, A: Operator, count: int, key: Array | None) -> Array:
        size = min(int(self.width * count) + _SPARE, *A.shape)
        return row_basis(A, size, key, self.power_steps, slack=ROUGH)


def _facing(A: Operator, rows: Array, spare: Array) -> tuple[Projection, Array]:
    """A's columns, and the part of A that `rows` explain, in a basis of that part and `spare`."""
    explained = fit_rows(A, A.rows(rows)).coordinates
    basis = orthonormalize(jnp.concatenate([explained, spare]), slack=ROUGH).vectors
    return Projection.of(A, A.coordinates(basis)), basis.conj() @ explained.T / A.energies.unit
