"""Running code written for one matrix on batches and on sharded arrays."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

T = TypeVar("T")


def may_be_sharded() -> bool:
    """Whether a gather or a loop over rows might move data between devices. Tracers do not tell."""
    return jax.device_count() > 1


def for_each_matrix(function: Callable[..., T], A: Any, *others: Any) -> T:
    """Map `function` over the leading axes of A, which the leaves of `others` share."""
    for _ in A.shape[:-2]:
        function = jax.vmap(function)

    if not isinstance(A, jax.Array):
        return function(A, *others)
    mesh = jax.typeof(A).sharding.mesh
    if AxisType.Explicit not in mesh.axis_types:
        return function(A, *others)
    # Explicit axes want a sharding spelled out for each gather and contraction. Let the compiler
    # choose those, and replicate the results, which are small.
    batch_spec = PartitionSpec(*jax.typeof(A).sharding.spec[: A.ndim - 2])
    with jax.sharding.use_abstract_mesh(mesh):
        automatic = jax.sharding.auto_axes(function, out_sharding=NamedSharding(mesh, batch_spec))
        return automatic(A, *others)
