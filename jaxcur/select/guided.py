"""Selection that is told what to keep or avoid, what each column costs, or what to explain."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcur.base.numerics import epsilon, scale_of, squared_norm
from jaxcur.base.status import Status, first_failure, status_unless
from jaxcur.base.xla import take
from jaxcur.linalg.orthonormal import gram_root, orthonormalize
from jaxcur.linalg.regression import forward_selection
from jaxcur.operators.dense import as_operator, with_scale
from jaxcur.operators.operator import Access, Operator
from jaxcur.select.limits import Limits
from jaxcur.select.selector import Selection, Selector, subkey
from jaxcur.sketch.embeddings import SparseSign
from jaxcur.sketch.subspace import row_basis


class Guidance(NamedTuple):
    """The options of `select_columns`. The target's rows match A's."""

    limits: Limits
    costs: Array | None = None
    target: Array | None = None

    @property
    def steers(self) -> bool:
        return self.limits.steers or self.costs is not None or self.target is not None


def choose_guided(
    A: Operator, selector: Selector, guidance: Guidance, count: int, rank: int, key: Array | None
) -> Selection:
    """The kept columns, then a choice among the free ones for what those leave unexplained."""
    limits, costs, _ = guidance
    exact = selector.needs is Access.ARRAY or (
        guidance.target is not None and A.reader.access is Access.ARRAY
    )
    X, target = _in_memory(A, limits, guidance.target, count, key, exact)
    if len(limits.keep):
        Q = orthonormalize(limits.kept_columns(X).T).vectors
        rest = X - Q.T @ (Q.conj() @ X)
        X = rest * (squared_norm(rest, 0) > (16 * epsilon(X)) ** 2 * squared_norm(X, 0))

    # Where a mask hides how many are free, the others stay among the candidates as zeros.
    allowed = jnp.argsort(~limits.free)[: limits.most_free].astype(jnp.int32)
    candidates, more = take(X * limits.free, allowed, 1), limits.most_picks(count)
    if more == 0:
        chosen = Selection._unweighted(allowed[:0], A)
    elif costs is None and target is None:
        aim = min(max(rank - limits.least_kept, 1), *candidates.shape)
        chosen = selector.choose_columns(as_operator(candidates), more, aim, key)
    else:
        prices = None if costs is None else take(costs, allowed).astype(X.real.dtype)
        picks = _supervised(X, allowed, take(limits.free, allowed), target, prices, more, key)
        chosen = Selection._unweighted(picks, A)

    valid = jnp.bool(costs is None or ((costs >= 0) & (costs < jnp.inf)).all())
    valid &= guidance.target is None or jnp.isfinite(guidance.target).all()
    status = first_failure(status_unless(valid, Status.BAD_GUIDANCE), A.status(), chosen.status)
    picked = Selection(take(allowed, chosen.indices), chosen.weights, chosen.mask, status)
    return limits.imposed_on(picked, count, key)


def _in_memory(
    A: Operator, limits: Limits, target: Array | None, count: int, key: Array | None, exact: bool
) -> tuple[Array, Array | None]:
    """A and the target or, if A is tall and need not be exact, a sketch of both.

    Their parts along the kept columns and the target stay exact.
    """
    height = 8 * count + 256
    if exact or A.shape[0] <= 2 * height:
        return A.to_dense(), target
    draw = subkey(key, 3)
    X = SparseSign().apply(A, height, draw)
    known = [A.T.rows(limits.keep) * limits.kept[:, None]] if len(limits.keep) else []
    known += [] if target is None else [target.T]
    if not known:
        return X, None
    Q = orthonormalize(jnp.concatenate([part / scale_of(part) for part in known])).vectors
    along = A.coordinates(Q)
    X = jnp.concatenate([along, X - SparseSign().apply(with_scale(Q.T), height, draw) @ along])
    return X, None if target is None else jnp.pad(Q.conj() @ target, ((0, height), (0, 0)))


def _supervised(
    X: Array,
    allowed: Array,
    free: Array,
    target: Array | None,
    costs: Array | None,
    count: int,
    key: Array | None,
) -> Array:
    if target is not None:
        X = (take(X, allowed, 1) * free).astype(jnp.result_type(X.dtype, target.dtype))
        return forward_selection(X, target.astype(X.dtype), count, costs)
    # The target is all of X, the avoided columns too, which its leading subspace can stand for.
    A = with_scale(X)
    coordinates, distances = A.project(row_basis(A.T, min(4 * count + 10, *X.shape), key, 1))
    candidates, distances = take(coordinates, allowed, 1) * free, take(distances, allowed) * free
    return forward_selection(candidates, gram_root(coordinates), count, costs, distances)
