"""The two steps of a decomposition: select indices, then fit a core to them."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxcur.base.checks import as_count, as_strategy, drawing_key
from jaxcur.base.numerics import scale_of
from jaxcur.base.xla import in_chunks
from jaxcur.cores import CORES
from jaxcur.cores.core import Core, Cross, Fit
from jaxcur.cores.skeleton import Skeleton
from jaxcur.decompose.result import CUR, Info
from jaxcur.operators.dense import Dense
from jaxcur.operators.operator import Access, Operator, require
from jaxcur.select import METHODS
from jaxcur.select.limits import Limits, imposed_on_both, listed
from jaxcur.select.projected import ProjectedSelector
from jaxcur.select.selector import Choice, Selector
from jaxcur.select.steered import choose_steered

_SMALL = 2**18  # entries, up to which selection on a batch gains from running in chunks


def as_selector(method: Any, key: Any) -> Selector:
    """The selector that `method` stands for, with no derivative. A random one needs a key."""
    selector = as_strategy(method, "method", Selector, METHODS)
    if selector.is_random:
        drawing_key(key, f"method={method!r} makes a random draw")
    return lax.stop_gradient(selector)


class Plan(NamedTuple):
    """The checked options of `cur`.

    Attributes:
        limits: those on the rows and on the columns, if there are any.
    """

    selector: Selector
    core: Core
    rank: int
    n_rows: int
    n_cols: int
    limits: tuple[Limits, Limits] | None = None

    @classmethod
    def of(
        cls,
        A: Operator,
        rank: int,
        key: Array | None,
        method: Any,
        core: Any,
        n_cols: Any,
        n_rows: Any,
    ) -> Plan:
        (m, n), rank = A.shape, as_count(rank, "rank", min(A.shape))
        selector = as_selector(method, key)
        core, usual = as_core(core, A, selector.default_core), selector.default_count(rank)
        n_cols = min(usual, n) if n_cols is None else as_count(n_cols, "n_cols", n)
        usual = core.default_rows(n_cols, usual) if core.interpolates else usual
        n_rows = min(usual, m) if n_rows is None else as_count(n_rows, "n_rows", m)
        return cls(selector, core, rank, n_rows, n_cols)

    def limited(self, A: Operator, rows: tuple[Any, ...], cols: tuple[Any, ...]) -> Plan:
        """With (keep, avoid, valid) for each side, unless all of those are None."""
        if all(x is None for x in rows + cols):
            return self

        def side(name: str, size: int, count: int, keep: Any, avoid: Any, valid: Any) -> Limits:
            least = min(count, self.rank)
            if listed(keep) > count:
                raise ValueError(
                    f"keep_{name} holds {len(keep)} indices, but only {count} are to be chosen. "
                    f"Raise rank or n_{name}."
                )
            if valid is None and size - listed(avoid) < least:
                raise ValueError(
                    f"avoid_{name} holds {len(avoid)} of the {size} indices, which leaves fewer "
                    f"than the {least} to be chosen."
                )
            return Limits.of(size, count, least, keep, avoid, valid)

        m, n = A.shape
        return self._replace(
            limits=(side("rows", m, self.n_rows, *rows), side("cols", n, self.n_cols, *cols))
        )

    def choose(self, A: Operator, key: Array | None) -> tuple[Operator, Choice]:
        """The discrete half of `cur`: A as the selector read it, and the indices."""
        selector, core, rank, n_rows, n_cols, limits = self
        (m, n), A = A.shape, selector.prepared(A, max(n_rows, n_cols), key)
        if limits is not None and any(side.steers for side in limits):
            fixed = lax.stop_gradient(A)
            return A, choose_steered(
                fixed, selector, *limits, n_rows, n_cols, rank, key, core.interpolates
            )

        def run(A: Operator, selector: Selector, key: Array | None) -> Choice:
            rule = selector.choose_cross if core.interpolates else selector.choose_both
            return rule(A, n_rows, n_cols, rank, key)

        chunked = isinstance(selector, ProjectedSelector) and isinstance(A.reader, Dense)
        select = in_chunks(run, m * n) if chunked and m * n <= _SMALL else run
        choice = select(lax.stop_gradient(A), selector, key)
        return A, choice if limits is None else imposed_on_both(choice, *limits, key)


def as_core(given: Any, A: Operator, usual: Core) -> Core:
    """The core that `given` stands for, if A allows it."""
    if given is None:
        given = Skeleton() if A.reader.access is Access.ENTRIES else usual
    core = as_strategy(given, "core", Core, CORES)
    require(A, core.needs, f"The {type(core).__name__} core", "core='skeleton'")
    return core


def fit_core(A: Operator, choice: Choice, core: Core, rank: int, key: Array | None) -> CUR:
    """Read the chosen rows and columns, and fit the core to them."""
    R, Ct, C = A.reader.cross(choice.rows, choice.cols)
    if core.needs is Access.ENTRIES:  # it reads only C and R, and A's own scale would take a pass
        A = dataclasses.replace(A, fixed_scale=scale_of(R))
    scaled = R * (1 / A.scale), Ct * (1 / A.scale)
    fit = core.fit(A, Cross(choice.rows, choice.cols, *scaled, choice.projections), rank, key)
    return assemble(A, choice, C, R, fit)


def assemble(A: Operator, choice: Choice, C: Array, R: Array, fit: Fit) -> CUR:
    """The result for the user's matrix, from its own C and R and a fit to the operator."""
    return CUR(
        C=C.astype(A.reader.dtype),
        R=R.astype(A.reader.dtype),
        cols=choice.cols,
        rows=choice.rows,
        col_mask=jnp.ones(len(choice.cols), bool) if choice.col_mask is None else choice.col_mask,
        row_mask=jnp.ones(len(choice.rows), bool) if choice.row_mask is None else choice.row_mask,
        factors=dataclasses.replace(fit.factors, core=fit.factors.core * A.scale),
        info=Info(fit.rel_error, jnp.asarray(fit.error_kind, jnp.int32), fit.rank, fit.status),
    )
