"""The driver shared by selectors that work on a projection of A."""

import abc
import math

import jax.numpy as jnp
from jax import Array

from jaxcur.base import loops
from jaxcur.base.checks import as_count
from jaxcur.base.numerics import compiled, epsilon
from jaxcur.base.pytree import pytree, static
from jaxcur.base.status import ErrorKind
from jaxcur.cores.core import ColumnFit
from jaxcur.linalg.basics import adjoint, rarely, take
from jaxcur.linalg.orthonormal import orthonormalize, rough_basis
from jaxcur.linalg.pivoting import qr_pivots
from jaxcur.operators.low_rank import LowRank
from jaxcur.operators.operator import Access, Operator
from jaxcur.select.selector import Choice, Selection, Selector
from jaxcur.select.swaps import improve_by_swaps
from jaxcur.sketch.mixing import mix_rows, shortened
from jaxcur.sketch.projection import Projection
from jaxcur.sketch.spectrum import Spectrum


def _rows_go_first(A: Operator) -> bool:
    """The second side costs less, so it should be the long one. But an array's rows sketch best."""
    m, n = A.shape
    return n > 4 * m and (m <= 1024 or A.access is not Access.ARRAY)


def _with_spare(count: int) -> int:
    """A few more directions show a rule what each choice leaves behind. Products like eights."""
    return (count + 13) // 8 * 8


@pytree
class ProjectedSelector(Selector):
    """Choose columns on a sketch of A, then the rows that best complete them.

    What the columns explain is C C^+ A, so the rows are chosen from their coordinates in its row
    space. Those cost only one more pass over A, as the optimal core needs C^+ A anyway.

    Attributes:
        width: the rule sees about `width * count + 8` directions, from a sketch twice as tall.
        swap_sweeps: how often to improve each side by exchanging indices.
        exact: apply the rule to A itself, and to each side on its own.
    """

    width: float = static(default=1)
    swap_sweeps: int = static(default=0)
    exact: bool = static(default=False)

    def __post_init__(self) -> None:
        if not (isinstance(self.width, int | float) and 1 <= self.width < math.inf):
            raise ValueError(f"width must be a finite number of at least 1, got {self.width!r}.")
        as_count(self.swap_sweeps, "swap_sweeps", least=0)

    @property
    def is_distinct(self) -> bool:
        return True

    @property
    def needs(self) -> Access:
        return super().needs if self.exact or self.swap_sweeps else Access.FEW_PASSES

    @abc.abstractmethod
    def pick(self, columns: Projection, count: int) -> Array:
        """The rule itself: `count` distinct columns."""

    def pick_rows(
        self, A: Operator, columns: Projection, fit: ColumnFit, spare: Array, count: int
    ) -> Array:
        """`count` rows to go with the columns in `fit`. By default, by the same rule."""
        rows, _ = rows_facing(A, fit, spare)
        return leading_first(rows, self.pick(rows, count))

    def choose_columns(self, A: Operator, count: int, rank: int, key: Array | None) -> Selection:
        columns, _ = self._sketched_columns(A, max(count, rank), key)
        cols = _pick(self, columns, count)
        if self.swap_sweeps:
            target = columns.inside @ adjoint(orthonormalize(columns.inside).vectors)
            cols = loops.fori_loop(
                self.swap_sweeps, lambda _, cols: improve_by_swaps(columns, target, cols), cols
            )
        return Selection._unweighted(leading_first(columns, cols), A)

    def choose_both(
        self, A: Operator, n_rows: int, n_cols: int, rank: int, key: Array | None
    ) -> Choice:
        if self.exact:
            return super().choose_both(A, n_rows, n_cols, rank, key)
        # With no pass to spare, A is read by rows, and C C^+ A stands for it once C is chosen.
        scarce = A.access is Access.FEW_PASSES
        if _rows_go_first(A) and not scarce:
            return self.choose_both(A.T, n_cols, n_rows, rank, key).T
        columns, right = self._sketched_columns(A, max(n_rows, n_cols, rank), key)
        cols = leading_first(columns, _pick(self, columns, n_cols))
        fit = ColumnFit.of(A, A.T.rows(cols))
        spare = right[n_cols : _with_spare(max(n_rows, n_cols))]
        if scarce:
            seen = LowRank(fit.basis.vectors, fit.coordinates, A.energies, False)
            columns = Projection.bounded(fit.coordinates / A.energies.unit, columns.outside, n_cols)
        rows = _pick_rows(self, seen if scarce else A, columns, fit, spare, n_rows)
        if not self.swap_sweeps:
            return Choice(rows, cols, A.status(), known=(fit, None))

        left = A.T.coordinates(right) / A.energies.unit

        def improve_rows(A: Operator, rows: Array, cols: Array, spare: Array) -> Array:
            candidates, target = rows_facing(A, ColumnFit.of(A, A.T.rows(cols)), spare)
            return leading_first(candidates, improve_by_swaps(candidates, target, rows))

        def sweep(indices: tuple[Array, Array]) -> tuple[Array, Array]:
            rows, cols = indices
            cols = improve_rows(A.T, cols, rows, left)
            return improve_rows(A, rows, cols, right), cols

        rows, cols = A.repeat(self.swap_sweeps, sweep, (rows, cols))
        return Choice(rows, cols, A.status())

    def _sketched_columns(
        self, A: Operator, count: int, key: Array | None
    ) -> tuple[Projection, Array]:
        """A model of the columns from one pass over A, and a rough basis of the leading rows."""
        if self.exact:
            whole = Spectrum.of(A, count, key, exact=True)
            inside = whole.values[:, None] * whole.right
            return Projection(inside, jnp.zeros_like(inside[0].real), whole.values**2), whole.right
        wanted = int(self.width * count)
        sketch = shortened(A, max(2 * wanted + 32, min(96, A.shape[0] // 4)), key)
        # The true norms are cheap, and on a flat spectrum they matter more than the sketch.
        norms = A.energies.columns if A.error_kind is not ErrorKind.ESTIMATE else None
        return _projected(sketch, norms, min(_with_spare(wanted), *sketch.shape), key)


@compiled("count")
def _pick(selector: ProjectedSelector, columns: Projection, count: int) -> Array:
    return selector.pick(columns, count)


@compiled("count")
def _pick_rows(
    selector: ProjectedSelector,
    A: Operator,
    columns: Projection,
    fit: ColumnFit,
    spare: Array,
    count: int,
) -> Array:
    return selector.pick_rows(A, columns, fit, spare, count)


@compiled("size")
def _projected(
    sketch: Operator, norms: Array | None, size: int, key: Array | None
) -> tuple[Projection, Array]:
    scale = 1 / sketch.energies.unit
    right = rough_basis(mix_rows(sketch, size, key) * scale).vectors
    left = rough_basis(sketch.T.coordinates(right) * scale).vectors
    return Projection.of(sketch, left, sketch.coordinates(left), norms), right


@compiled()
def leading_first(columns: Projection, chosen: Array) -> Array:
    """Reorder a nearly exact choice by pivoting, so that the core's bases lose no digits."""
    count = len(chosen)
    nearly_exact = columns.tail(count) < epsilon(columns.inside) * columns.by_direction.sum()

    def reorder(chosen: Array) -> Array:
        return take(chosen, qr_pivots(take(columns.inside, chosen, 1), count))

    return rarely(nearly_exact, reorder, chosen)


def rows_facing(
    A: Operator, fit: ColumnFit, spare: Array, members: Array | None = None
) -> tuple[Projection, Array]:
    """A's rows, or some, and what the chosen columns explain, in a basis of that and of `spare`."""
    explained = fit.coordinates / A.energies.unit
    basis = rough_basis(jnp.concatenate([explained, spare])).vectors

    def measured(A: Operator) -> tuple[Array, Array]:
        inside = A.T.coordinates(basis) * (1 / A.energies.unit)
        return inside, A.T.distances(basis, inside)

    inside, outside = measured(A) if members is None else A.for_rows(members, measured)
    rows = Projection.bounded(inside, outside, min(A.shape))
    return rows, basis.conj() @ explained.T
