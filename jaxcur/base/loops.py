"""JAX's loops, made to work inside `shard_map`.

There, a loop's state must start out as varying between devices as each step leaves it, which a
fresh `zeros` does not.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

State = TypeVar("State")


def _as_varying_as(state: State, trial: Callable[[], Any]) -> State:
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return state
    # Only the trial's types are used, so it never runs.
    never = sum(jnp.zeros_like(leaf, int, shape=()) for leaf in jax.tree.leaves(trial())) > 0
    return jax.tree.map(lambda leaf: lax.select(never, leaf, leaf), state)


def scan(
    step: Callable[[State, Any], tuple[State, Any]],
    state: State,
    xs: Any = None,
    length: int | None = None,
) -> tuple[State, Any]:
    """`lax.scan`."""
    state = _as_varying_as(state, lambda: step(state, jax.tree.map(lambda x: x[0], xs))[0])
    return lax.scan(step, state, xs, length)


def while_loop(go: Callable[[State], Any], step: Callable[[State], State], state: State) -> State:
    """`lax.while_loop`."""
    return lax.while_loop(go, step, _as_varying_as(state, lambda: (go(state), step(state))))


def fori_loop(steps: Any, step: Callable[[Any, State], State], state: State) -> State:
    """`lax.fori_loop`, from zero."""
    return lax.fori_loop(0, steps, step, _as_varying_as(state, lambda: step(jnp.int32(0), state)))
