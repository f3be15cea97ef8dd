"""The way from whatever the user passed to code that is written for one `Operator`."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxcur.base.checks import as_array, as_key, as_matrix
from jaxcur.base.programs import jit
from jaxcur.base.status import (
    Result,
    first_failure,
    nan_on_failure,
    raise_on_failure,
    settings_status,
)
from jaxcur.base.xla import full_precision
from jaxcur.linalg.factors import Factored
from jaxcur.operators.blocks import BLOCK_BYTES, Blocks
from jaxcur.operators.dense import as_operator
from jaxcur.operators.factored import FactoredSource
from jaxcur.operators.formats import as_triplets, is_instance, is_sparse
from jaxcur.operators.function import HostFunction
from jaxcur.operators.operator import Operator, Source
from jaxcur.operators.tables import is_table, table_values

P = ParamSpec("P")
T = TypeVar("T")

Matrix = Any
"""An array in memory or on disk, a DataFrame, a sparse matrix, a result, or an operator."""

Conversion = Callable[[Any, str, tuple[int, ...]], Any]
"""Takes an argument, its name and A's shape, and returns checked arrays or raises."""


def entry(
    *,
    convert_matrix: Callable[[Any, str], Array] | None = None,
    batched: tuple[str, ...] = (),
    prepare: Callable[[Any, dict[str, Any]], Any] | None = None,
    finish: Callable[..., Any] | None = None,
    raises: bool = True,
    **conversions: Conversion,
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Make a public function from one that is written for a single `Operator`.

    The function's first argument may then be any `Matrix`, with any batch axes. It is compiled, at
    full precision, for each value of its plain Python arguments, which it checks itself. It returns
    `with_status(...)`. A failure fills the result with NaN, and raises unless the call is traced.

    One public function may pass its `Operator` to another. That stands for the user's matrix, so
    the results are in the user's units, not at unit scale.

    Args:
        convert_matrix: in place of `as_input`, for a function that takes only arrays.
        batched: the arguments that have A's batch axes. The others are shared by the batch, and any
            numbers in them but the key are settings, which must be finite and at least zero.
        prepare: called first, with the matrix as given and the other arguments. It may rewrite
            those that depend on the container, such as labels, and returns the matrix to convert.
        finish: called with the result, the matrix as given and the other arguments, unless that
            matrix is a plain array.
        raises: whether a failure raises.
        conversions: by name, for the arguments that hold numbers. An optional one may be None.
    """
    conversions = {"key": lambda key, *_: as_key(key), **conversions}

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(function)
        first = next(iter(signature.parameters))
        required = {name for name, p in signature.parameters.items() if p.default is p.empty}

        @full_precision()
        def run(A: Any, own: Any, shared: Any, fixed: Any) -> tuple[Any, Array]:
            def on_one(A: Any, own: Any) -> tuple[Any, Array]:
                options = {name: value for name, _, value in fixed}
                result, statuses = function(_opened(A), **own, **shared, **options)
                status = first_failure(settings_status(shared | {"key": None}), *statuses)
                if isinstance(result, Result):
                    return result._with_status(status), status
                return nan_on_failure(result, status), status

            return for_each_matrix(on_one, A, own)

        run.__name__ = function.__name__.lstrip("_")
        compiled_run = jit(run, static_argnums=3)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            given = bound.arguments.pop(first)
            A = given if prepare is None else prepare(given, bound.arguments)
            A = A if isinstance(A, Operator) else (convert_matrix or as_input)(A, first)
            own: dict[str, Any] = {}
            shared: dict[str, Any] = {}
            fixed = []
            for name, value in bound.arguments.items():
                if name in conversions and (value is not None or name in required):
                    value = conversions[name](value, name, A.shape)
                    (own if name in batched else shared)[name] = value
                elif _is_static(value):
                    value = value.item() if isinstance(value, Array | np.ndarray) else value
                    fixed.append((name, type(value), value))  # the type tells 1 from True
                else:
                    shared[name] = value
            on_host = getattr(A.reader if isinstance(A, Operator) else A, "on_host", False)
            if on_host and is_traced(own, shared):
                raise TypeError(
                    "A is read by Python, so this call cannot be under jit, vmap or grad. Load an "
                    "array with np.asarray, or describe an operator with operators.Function."
                )
            result, status = (run if on_host else compiled_run)(A, own, shared, tuple(fixed))
            if finish is not None and not isinstance(given, Array | np.ndarray):
                result = finish(result, given, **bound.arguments)
            if raises:
                raise_on_failure(result.status if isinstance(result, Result) else status)
            return result

        return call

    return decorate


def with_status(result: T, *statuses: Array) -> T:
    """What an `entry` function returns. The first status that is not `OK` counts."""
    return cast(T, (result, statuses))


def _opened(A: Array | Source | Operator) -> Operator:
    if isinstance(A, Operator):
        return A
    return Operator(A.open()) if isinstance(A, Source) else as_operator(A)


def _is_static(value: Any) -> bool:
    if isinstance(value, Array | np.ndarray):
        return value.ndim == 0 and not isinstance(value, jax.core.Tracer)
    return value is None or jax.tree_util.all_leaves([value])


def as_input(A: Matrix, name: str = "A") -> Array | Source:
    """A checked matrix, or a batch of them. Nothing large is read."""
    if isinstance(A, Array) or type(A) is np.ndarray:
        return as_matrix(A, name)
    if isinstance(A, Source):
        return A
    if isinstance(A, Factored):
        return FactoredSource(A.factors)
    if is_table(A):
        A = table_values(A, name)
    if is_instance(A, "xarray", "DataArray", "Variable") and A._in_memory:
        return as_input(A.data, name)  # xarray has no public test that does not load a file
    if is_sparse(A):
        return as_triplets(A, name)
    if is_instance(A, "scipy.sparse.linalg", "LinearOperator"):
        return HostFunction.of(A)
    if not _may_be_on_disk(A):
        return as_matrix(A, name)
    if math.prod(A.shape) * A.dtype.itemsize > BLOCK_BYTES:
        return Blocks(A)
    return as_matrix(as_array(A[0 : A.shape[0]], name), name)


def _may_be_on_disk(A: Any) -> bool:
    if isinstance(A, np.ndarray):
        return A.ndim == 2 and isinstance(A, np.memmap) and A.mode is not None  # a copy has none
    sliceable = isinstance(getattr(A, "dtype", None), np.dtype) and hasattr(A, "__getitem__")
    return sliceable and len(getattr(A, "shape", ())) == 2


@jax.jit
def _fresh() -> Array:
    """A tracer under jit. It takes a tenth of the time of an operation outside one."""
    return jnp.zeros(())


def is_traced(*values: Any) -> bool:
    """Whether a transformation is under way. A closed-over array alone would not tell."""
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((values, _fresh())))


def for_each_matrix(function: Callable[..., T], A: Any, *others: Any) -> T:
    """Map `function` over the leading axes of A, which the leaves of `others` share."""
    for _ in A.shape[:-2]:
        function = jax.vmap(function)
    mesh = jax.typeof(A).sharding.mesh if isinstance(A, Array) else None
    if mesh is None or AxisType.Explicit not in mesh.axis_types:
        return function(A, *others)
    # Explicit axes want a sharding spelled out for each gather and contraction. Let the compiler
    # choose those, and replicate the results, which are small.
    batch_spec = PartitionSpec(*jax.typeof(A).sharding.spec[: A.ndim - 2])
    with jax.sharding.use_abstract_mesh(mesh):
        automatic = jax.sharding.auto_axes(function, out_sharding=NamedSharding(mesh, batch_spec))
        return automatic(A, *others)
