"""How a computation reports a failure, in a form that survives jit and vmap."""

import dataclasses
import enum
import functools
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

Tree = TypeVar("Tree")


class Status(enum.IntEnum):
    """Whether a result can be used. With any status but `OK` and `UNREACHED`, it holds NaN."""

    OK = 0
    NOT_FINITE = 1
    BAD_INDEX = 2
    BAD_SETTING = 3
    LAYER_NOT_FINITE = 4
    TOO_FEW_SAMPLES = 5
    BAD_GUIDANCE = 6
    OVER_CAPACITY = 7
    NOT_DEFINITE = 8
    UNREACHED = 9
    OVER_NSE = 10
    BAD_BLOCK = 11
    BAD_MERGE = 12
    RESPONSE_NOT_FINITE = 13
    BAD_AFFINITY = 14
    UNSETTLED = 15
    OVER_NORM = 16
    BLOCK_REFUSED = 17
    BAD_LANDMARK = 18
    TOO_MANY_KEPT = 19
    TOO_FEW_ALLOWED = 20
    BAD_START = 21
    NOTHING_OBSERVED = 22


class ErrorKind(enum.IntEnum):
    """How far a reported error can be trusted."""

    EXACT = 0
    """Computed from all of A."""
    UPPER_BOUND = 1
    """At least the error. Only results that version 0.1 saved have this kind."""
    ESTIMATE = 2
    """Measured on a random sketch of all of A."""
    UNVERIFIED = 3
    """A guess from the part of A that the core read."""


_MESSAGES = {
    Status.NOT_FINITE: (
        "A is not finite: it holds NaN or Inf, or values so large that its norm overflows. "
        "If entries are missing, give cur the mask `observed`, impute them, or drop their rows or "
        "columns; otherwise rescale A"
    ),
    Status.BAD_INDEX: "rows or cols holds an index out of range: use 0 <= index < size",
    Status.BAD_SETTING: "a ridge, tolerance or epsilon is negative or not finite",
    Status.BAD_GUIDANCE: (
        "keep and avoid must hold distinct indices in range, none of them in both, and nothing "
        "kept may be padding; costs must be finite and at least 0, and target must be finite"
    ),
    Status.BAD_LANDMARK: "landmarks holds an index out of range: use 0 <= index < size",
    Status.TOO_MANY_KEPT: (
        "a mask in keep_rows, keep_cols or keep marks more than are to be chosen: keep fewer, or "
        "raise the rank or the count"
    ),
    Status.TOO_FEW_ALLOWED: (
        "too few are left to choose from: avoid_rows, avoid_cols or avoid leaves fewer than the "
        "rank or the count, or valid_rows or valid_cols is all false"
    ),
    Status.BAD_START: "start holds an index out of range: it must come from a matrix of A's shape",
    Status.NOTHING_OBSERVED: "no entry of A is observed",
    Status.OVER_CAPACITY: "more indices were chosen than fit: raise count, or n_cols and n_rows",
    Status.NOT_DEFINITE: "K is not Hermitian and positive semidefinite: use cur for such a matrix",
    Status.UNREACHED: "rtol was not met, nor atol if given: raise one of them, or max_rank",
    Status.OVER_NSE: "the chosen rows or columns hold more entries than nse: raise it, or omit it",
    Status.BAD_BLOCK: "a block's rows lie outside the stream's shape, or have been seen before",
    Status.BAD_MERGE: "streams to merge must share their key and cols, and none of their rows",
    Status.RESPONSE_NOT_FINITE: "the second array (b, y or B) is not finite: it holds NaN or Inf",
    Status.BAD_AFFINITY: "W must be symmetric and non-negative: try (W + W.T) / 2",
    Status.UNSETTLED: "the iteration has not settled: raise most_steps",
    Status.OVER_NORM: "the vectors have outgrown the norm that init was given",
    Status.BLOCK_REFUSED: (
        "an update or merge under a trace was refused, because its data were not finite, were out "
        "of range or repeated rows, or the two states did not match. `refused` counts them"
    ),
    Status.LAYER_NOT_FINITE: "hidden or w_out is not finite: it holds NaN or Inf",
    Status.TOO_FEW_SAMPLES: (
        "hidden has too few calibration samples: there must be more than count, and several times "
        "as many give a better fit"
    ),
}


def status_unless(fine: ArrayLike, failure: Status) -> Array:
    """`OK` where `fine`, else `failure`."""
    return jnp.where(fine, np.int32(Status.OK), np.int32(failure))


def first_failure(*statuses: Array) -> Array:
    """The first status that is not `OK`. So list a cause before its consequences."""
    return functools.reduce(lambda a, b: jnp.where(a == Status.OK, b, a), statuses)


def finite_status(*arrays: Array, failure: Status = Status.NOT_FINITE) -> Array:
    """`OK` if every entry of these arrays is finite."""
    # Zero times an entry is NaN just when that entry is not finite, and a sum is quick to take.
    return status_unless(sum((x * 0).sum() for x in arrays) == 0, failure)


def settings_status(settings: object) -> Array:
    """`OK` if every leaf is finite and at least zero. Traced settings escape the earlier checks."""
    fine = [jnp.all((leaf >= 0) & (leaf < jnp.inf)) for leaf in jax.tree.leaves(settings)]
    return status_unless(jnp.all(jnp.array(fine, bool)), Status.BAD_SETTING)


def nan_on_failure(tree: Tree, status: Array) -> Tree:
    """Fill every floating leaf with NaN after a failure, so that it cannot pass for a result."""
    factor = jnp.where((status == Status.OK) | (status == Status.UNREACHED), 1.0, jnp.nan)

    def fill(x: Array) -> Array:
        if not jnp.issubdtype(x.dtype, jnp.inexact):
            return x
        return x * factor.reshape(factor.shape + (1,) * (x.ndim - factor.ndim))

    return jax.tree.map(fill, tree)


class Result:
    """A result that carries a `Status` code, since a traced call cannot raise."""

    status: Array

    def check(self) -> Self:
        """Return this result, if every status in it is `OK`.

        Call it on what a jitted or vmapped program returns. Under a trace it does nothing.

        Raises:
            ValueError: with the cause of the first failure.
        """
        raise_on_failure(self.status)
        return self

    def _with_status(self, status: Array) -> Self:
        return dataclasses.replace(nan_on_failure(self, status), status=status)  # type: ignore[type-var]


def raise_on_failure(status: ArrayLike) -> None:
    """Raise a ValueError for the first status that is not `OK`. Does nothing under a trace."""
    if isinstance(status, jax.core.Tracer):
        return
    if isinstance(status, Array) and not (
        status.is_fully_addressable or status.is_fully_replicated
    ):
        from jax.experimental.multihost_utils import process_allgather

        status = process_allgather(status, tiled=True)  # so that all the processes raise together
    codes = np.asarray(status)
    if codes.any():
        failed = np.argwhere(codes)
        member = tuple(failed[0].tolist())
        where = f" (batch member {list(member)}; {len(failed)} in all)" if member else ""
        raise ValueError(f"{_MESSAGES[Status(codes[member])]}{where}.")
