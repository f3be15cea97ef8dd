"""Which indices on one side must be chosen, and which may be."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from jaxcur.base.pytree import pytree, static
from jaxcur.base.status import Status, first_failure, status_unless
from jaxcur.base.xla import take, top_k
from jaxcur.linalg.random import random_uniform
from jaxcur.select.selector import Choice, Selection


def listed(subset: Array | None) -> int:
    """How many indices a subset is known to hold while tracing. A mask does not tell."""
    return 0 if subset is None or subset.dtype == bool else len(subset)


@pytree
class Limits:
    """`keep`, `avoid` and `valid` for one side, whether they came as indices or as masks.

    Attributes:
        keep: the kept indices in order, padded to the most that there could be.
        kept: false at that padding.
        free: for each index, whether it may be chosen and is not kept.
        status: whether the limits can be met.
        least_kept, most_free: bounds on those two counts that do not depend on values.
        avoids: whether `avoid` was given.
    """

    keep: Array
    kept: Array
    free: Array
    status: Array
    least_kept: int = static()
    most_free: int = static()
    avoids: bool = static()

    @classmethod
    def of(
        cls,
        size: int,
        count: int,
        least: int,
        keep: Array | None = None,
        avoid: Array | None = None,
        valid: Array | None = None,
    ) -> Limits:
        """For a choice of `count` out of `size`. `avoid` must leave at least `least`."""
        (wanted, sound), (avoided, also_sound) = _as_mask(keep, size), _as_mask(avoid, size)
        valid = jnp.ones(size, bool) if valid is None else valid
        allowed = valid & ~avoided
        if keep is None or listed(keep):
            indices = jnp.zeros(0, jnp.int32) if keep is None else jnp.clip(keep, 0, size - 1)
            sound &= ~(wanted & ~allowed).any()
        else:  # a mask may be true at padding, which holds anything
            wanted &= valid
            indices = jnp.nonzero(wanted, size=count)[0].astype(jnp.int32)
            sound &= ~(wanted & avoided).any()
        enough = allowed.sum() >= jnp.clip(valid.sum(), 1, least)
        status = first_failure(
            status_unless(sound & also_sound, Status.BAD_GUIDANCE),
            status_unless(wanted.sum() <= count, Status.TOO_MANY_KEPT),
            status_unless(enough, Status.TOO_FEW_ALLOWED),
        )
        kept, avoids = jnp.arange(len(indices)) < wanted.sum(), avoid is not None
        most_free = max(size - listed(keep) - listed(avoid), 0)
        return cls(indices, kept, allowed & ~wanted, status, listed(keep), most_free, avoids)

    @property
    def steers(self) -> bool:
        """Whether anything is kept or avoided, and not only padding left out."""
        return self.avoids or len(self.keep) > 0

    @property
    def allowed(self) -> Array:
        """For each index, whether it is free or kept."""
        return self.free.at[self.keep].max(self.kept)

    def most_picks(self, count: int) -> int:
        """How many free indices a choice of `count` could need."""
        return min(count - self.least_kept, self.most_free)

    def kept_columns(self, X: Array) -> Array:
        """Those of X, with zeros for the padding."""
        return take(X, self.keep, 1) * self.kept

    def locked(self, count: int) -> Array:
        """Which places in a choice the kept indices take."""
        return jnp.arange(count) < self.kept.sum()

    def imposed_on(self, picks: Selection, count: int, key: Array | None) -> Selection:
        """The kept indices, then the picks that are free, in order, up to `count` in all.

        Free indices at random replace the other picks. Once those run out, padding follows.
        """
        size, first = len(self.free), len(self.keep)
        named = jnp.concatenate([self.keep, picks.indices])
        usable = jnp.concatenate([self.kept, picks.mask & take(self.free, picks.indices)])
        chance = abs(random_uniform(key, 19, (size,), jnp.float32))
        precedence = jnp.arange(len(named) + 1, 1, -1, dtype=jnp.float32)
        scores = jnp.where(self.free, chance, -1).at[named].max(jnp.where(usable, precedence, -1))
        top, indices = top_k(scores, count)
        # A method that pads its own picks wants no more than it made.
        wanted = jnp.where(picks.mask.all(), count, self.kept.sum() + picks.mask.sum())
        mask = (top >= 0) & (jnp.arange(count) < wanted)
        slots = jnp.where(usable[first:], picks.indices, size)
        weights = jnp.ones(size, picks.weights.dtype).at[slots].set(picks.weights, mode="drop")
        status = first_failure(self.status, picks.status)
        return Selection(
            jnp.where(mask, indices, indices[0]), take(weights, indices) * mask, mask, status
        )

    def imposed_on_indices(
        self, picks: Array, count: int, key: Array | None, mask: Array | None = None
    ) -> Selection:
        """`imposed_on`, for picks without weights."""
        ones = jnp.ones(len(picks), jnp.float32)
        return self.imposed_on(
            Selection(picks, ones, ones > 0 if mask is None else mask, self.status), count, key
        )


def imposed_on_both(choice: Choice, rows: Limits, cols: Limits, key: Array | None) -> Choice:
    """For a choice made with zeros as padding, which it takes only once nothing else is left."""
    found = Choice.of(
        rows.imposed_on_indices(choice.rows, len(choice.rows), key, choice.row_mask),
        cols.imposed_on_indices(choice.cols, len(choice.cols), key, choice.col_mask),
    )
    return found._replace(status=first_failure(found.status, choice.status))


def _as_mask(subset: Array | None, size: int) -> tuple[Array, Array]:
    """The mask, and whether any indices were distinct and in range."""
    if subset is None or subset.dtype == bool:
        return jnp.zeros(size, bool) if subset is None else subset, jnp.bool(True)
    mask = jnp.zeros(size, bool).at[subset].set(True, mode="drop")
    return mask, (mask.sum() == len(subset)) & (subset >= 0).all()
