"""Every workaround for JAX and XLA. Each function stands for a plainer call, and says why.

Unless a version is named, the need was seen on jax 0.7.2 to 0.10.2. `benchmarks/workarounds.py`
times each beside its plain form, or names the test that fails without it, to show when it can go.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap, sequential_vmap

State = TypeVar("State")

WIDE = 2**14  # columns, past which jax 0.10 on a CPU copies a matrix to sum its rows
_LARGE, _STRIP = 2**22, 2**17  # numbers that leave a CPU's cache, and that stay well within it
_LONG, _CHUNK = 2**17, 2**13  # likewise, for the length of the rows in a product
_BATCH = 2**20  # numbers in the matrices of one chunk of a batch
_SHORT = 2**12  # terms that one running sum adds with little loss
_THIN = 4  # with a narrower factor, a CPU may add all the terms in one running sum


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Trace with unrounded products and NumPy's promotion rules, whatever the caller has set.

    Rules for jvp and vmap are traced after their caller has returned, so they need this too.
    """
    with (
        jax.default_matmul_precision("highest"),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


def may_be_sharded() -> bool:
    """Whether a gather or a loop over rows might move data between devices. Tracers do not tell."""
    return jax.device_count() > 1


# Loops. Inside shard_map, a loop's state must start out as varying between devices as each step
# leaves it, which a fresh `zeros` does not. With `eager`, Python runs the loop, and so the steps
# may read a file.


def _varying_like(state: State, trial: Callable[[], Any]) -> State:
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
    state = _varying_like(state, lambda: step(state, jax.tree.map(lambda x: x[0], xs))[0])
    return lax.scan(step, state, xs, length)


def fori_loop(steps: Any, step: Callable[[Any, State], State], state: State) -> State:
    """`lax.fori_loop`, from zero."""
    return lax.fori_loop(0, steps, step, _varying_like(state, lambda: step(jnp.int32(0), state)))


def while_loop(
    go: Callable[[State], Any], step: Callable[[State], State], state: State, eager: bool = False
) -> State:
    """`lax.while_loop`."""
    if not eager:
        return lax.while_loop(go, step, _varying_like(state, lambda: (go(state), step(state))))
    while go(state):
        state = step(state)
    return state


def run_if(
    needed: Array, compute: Callable[[Any], State], x: Any, otherwise: State, eager: bool = False
) -> State:
    """`compute(x)` if needed, else `otherwise`. It has no reverse-mode derivative.

    Under vmap, `lax.cond` runs both branches, but this loop is skipped unless a member needs it.
    XLA moves constant work out of a loop, so all costly work must depend on x.
    """

    def once(state: tuple[Array, State]) -> tuple[Array, State]:
        varying = jax.tree.map(lambda leaf: jnp.where(state[0], leaf, jnp.zeros_like(leaf)), x)
        return state[0] & False, compute(varying)

    return while_loop(lambda state: state[0], once, (needed, otherwise), eager)[1]


def one_at_a_time(lapack_call: Callable[..., State]) -> Callable[..., State]:
    """The call, as a loop under vmap. In jax 0.10, two batched ones at once can deadlock a CPU."""
    return sequential_vmap(lapack_call)


def in_chunks(function: Callable[..., State], matrix_size: int) -> Callable[..., State]:
    """`function`. Under vmap on a CPU, it takes as many matrices at a time as the cache holds.

    Each small step would otherwise be a pass over the whole batch in main memory. The arguments
    must carry no derivative.
    """
    whole = jax.jit(function)  # so that it is traced once
    forward = custom_vmap(whole)

    @forward.def_vmap
    @full_precision()
    def over_batch(size: int, batched: list[Any], *args: Any) -> tuple[State, Any]:
        leaves, tree = jax.tree.flatten(args)
        flags = jax.tree.leaves(batched)
        chunks = min(-(-size * matrix_size // _BATCH), size)
        length = -(-size // chunks)

        def mapped(leaves: list[Array]) -> State:
            axes = [0 if flag else None for flag in flags]
            return jax.vmap(lambda *x: whole(*jax.tree.unflatten(tree, x)), axes)(*leaves)

        def add_chunk(i: Array, outputs: State) -> State:
            start = jnp.minimum(i * length, size - length)  # the last chunk slides back to fit
            pairs = zip(leaves, flags, strict=True)
            part = mapped([window(x, start, length) if flag else x for x, flag in pairs])
            write = functools.partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
            return jax.tree.map(write, outputs, part)

        def by_chunks() -> State:
            shapes = jax.eval_shape(mapped, leaves)
            return fori_loop(
                chunks, add_chunk, jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
            )

        if chunks <= 2 or may_be_sharded():
            outputs = mapped(leaves)
        else:
            outputs = lax.platform_dependent(cpu=by_chunks, default=lambda: mapped(leaves))
        return outputs, jax.tree.map(lambda _: True, outputs)

    return forward


# Indexing


def take(X: Array, indices: Array, axis: int = 0) -> Array:
    """Index with values known to be in range, without the code that NumPy's rules would add."""
    at = X.at[(slice(None),) * axis + (indices,)]
    return at.get(mode="promise_in_bounds", wrap_negative_indices=False)


def put(X: Array, index: Array, value: Array) -> Array:
    """`X.at[index].set(value)`, for one index known to be in range."""
    return lax.dynamic_update_index_in_dim(X, value, index, 0, allow_negative_indices=False)


def window(X: Array, start: Array | int, length: int, axis: int = 0) -> Array:
    """`length` slices of X from a `start` that is not negative."""
    return lax.dynamic_slice_in_dim(X, start, length, axis, allow_negative_indices=False)


def take_columns(X: Array, indices: Array) -> Array:
    """`X[:, indices]`. Fused into a concatenation, a CPU's gather runs along the rows."""
    return jnp.concatenate([take(X, half, 1) for half in jnp.array_split(indices, 2)], axis=1)


def diagonal(X: Array) -> Array:
    """The real part of the main diagonal, as a strided slice, which fuses where a gather won't."""
    stride = X.shape[1] + 1
    return lax.slice(X.ravel(), (0,), ((min(X.shape) - 1) * stride + 1,), (stride,)).real


def argmax(scores: Array) -> Array:
    """The first entry within rounding of the largest, as int32, and in range even with NaNs.

    Two plain reductions vectorise on a CPU, and the paired one in `jnp.argmax` does not. XLA may
    compute the scores anew for each, with other rounding, so a match needs some slack.
    """
    n, top, slack = len(scores), scores.max(), 8 * float(jnp.finfo(scores.dtype).eps)
    near = scores >= jnp.minimum(top * (1 - slack), top * (1 + slack))
    positions = lax.iota(np.float32 if n <= 2**24 else np.int32, n)
    return jnp.where(near, positions, n - 1).min().astype(np.int32)


def top_k(scores: Array, count: int) -> tuple[Array, Array]:
    """`lax.top_k`. A CPU sorts everything instead, unless it is float32 and is used whole."""
    values, indices = lax.top_k(scores.astype(jnp.float32), count)
    return values, lax.optimization_barrier(indices)


# Sums


def fused_sum(X: Array, axis: int) -> Array:
    """`X.sum(axis)`, without storing X.

    A plain sum stores its operand in jax 0.7, and in jax 0.10 if that is `WIDE`. A reduction of two
    operands does not, and the unused half costs nothing.
    """
    zero = np.zeros((), X.dtype)
    if axis == 0 and X.shape[1] > WIDE:  # both halves must be used, or XLA makes it a plain sum
        return jnp.maximum(
            *lax.reduce((X, X), (zero, zero), lambda a, b: (a[0] + b[0], a[1] + b[1]), (0,))
        )
    return lax.reduce(
        (X, X), (zero, zero), lambda a, b: (a[0] + b[0], lax.max(a[1], b[1])), (axis,)
    )[0]


_wide_sums = jax.custom_jvp(lambda X: fused_sum(X, 0))
_wide_sums.defjvps(lambda change, *_: change.sum(0))


def column_sums(X: Array) -> Array:
    """`X.sum(0)`, which takes jax 0.10 on a CPU 50 times as long once X is `WIDE`."""
    return _wide_sums(X) if X.ndim == 2 and X.shape[1] > WIDE else X.sum(0)


def column_sums_of(function: Callable[[Array], Array], A: Array) -> Array:
    """`function(A).sum(0)` for an elementwise function. A CPU would walk down each column."""
    m, n = A.shape

    def at_once(A: Array) -> Array:
        return fused_sum(function(A), 0)

    def by_strips(A: Array) -> Array:
        """Each step adds eight strips of rows to one that stays in the cache."""
        steps = max(m // (8 * max(_STRIP // n, 1)), 1)
        height = m // (8 * steps)

        def add(i: Array, total: Array) -> Array:
            return sum((function(window(A, (8 * i + j) * height, height)) for j in range(8)), total)

        total = fori_loop(steps, add, jnp.zeros((height, n), A.real.dtype))
        return column_sums(total) + at_once(A[8 * steps * height :])

    if (n <= WIDE and A.size <= _LARGE) or m < 16 or may_be_sharded():
        sums = at_once(A)
    else:
        sums = lax.platform_dependent(A, cpu=by_strips, default=at_once)
    return lax.optimization_barrier(sums)  # or a sum of these would make XLA store function(A)


# Products


def stored(X: State) -> State:
    """X, in memory. XLA may otherwise compute it anew inside each operation that uses it."""
    return lax.optimization_barrier(X)


def stored_transpose(X: Array) -> Array:
    """`X.T`, in memory. Folded into a product, a transpose can make XLA copy the other operand."""
    return stored(stored(X).T)


def batched_like(X: Array, A: Array) -> Array:
    """X, made to depend on A. Under vmap, `X @ A` copies A if the batch shares X."""
    return jnp.where(jnp.isnan(A[:1, :1]), 0, stored(X))


def thin_product(X: Array, Y: Array) -> Array:
    """`X @ Y`. If X has one or two rows, a GPU does it several times quicker as a reduction."""
    if len(X) > 2:
        return X @ Y
    return lax.platform_dependent(
        X, Y, cuda=lambda X, Y: (X[:, :, None] * Y).sum(1), default=jnp.matmul
    )


def matmul(X: Array, Y: Array) -> Array:
    """`X @ Y`. A very thin factor is padded, or a long sum could lose most of its digits."""
    (m, length), n = X.shape, Y.shape[1]
    if length <= _SHORT or min(m, n) >= _THIN:
        return X @ Y
    X = jnp.pad(X, ((0, max(_THIN - m, 0)), (0, 0)))
    Y = jnp.pad(Y, ((0, 0), (0, max(_THIN - n, 0))))
    return lax.optimization_barrier(X @ Y)[:m, :n]


def row_products(X: Array, Y: Array) -> Array:
    """`X @ Y^H`. With very long rows, jax 0.10 on a CPU is up to five times quicker in chunks."""
    long = X.shape[1] > _LONG and len(Y) > 16 and not may_be_sharded()
    return _long_products(X, Y) if long else _at_once(X, Y)


def _at_once(X: Array, Y: Array) -> Array:
    return matmul(X, Y.conj().T)


def _in_chunks(X: Array, Y: Array) -> Array:
    def add(i: Array, total: Array) -> Array:
        # As a batch of two, the product is shared between threads by jax 0.7 too.
        x, y = (window(Z, i * _CHUNK, _CHUNK, 1).reshape(len(Z), 2, -1) for Z in (X, Y))
        return total + (x.swapaxes(0, 1) @ y.swapaxes(0, 1).conj().mT).sum(0)

    steps = X.shape[1] // _CHUNK
    return fori_loop(steps, add, _at_once(*(Z[:, steps * _CHUNK :] for Z in (X, Y))))


@jax.custom_jvp
def _long_products(X: Array, Y: Array) -> Array:
    return lax.platform_dependent(X, Y, cpu=_in_chunks, default=_at_once)


# The loop's own transpose would build an array of X's size in every step.
_long_products.defjvps(
    full_precision()(lambda dX, _, X, Y: _at_once(dX, Y)),
    full_precision()(lambda dY, _, X, Y: _at_once(X, dY)),
)


# Compilation

COMPILE_QUICKLY: dict[str, Any] = {"xla_backend_optimization_level": 0}
"""Compiler options for a small program that runs once, where compiling takes most of the time."""

if jax.__version_info__ < (0, 11):  # in jax 0.7.2 to 0.10, a CPU's fusion emitters compile slowly
    COMPILE_QUICKLY["xla_cpu_use_fusion_emitters"] = False
