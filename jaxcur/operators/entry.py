"""The way from a user's array to code written for one `Operator`."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import Array

from jaxcur.base.mapping import for_each_matrix
from jaxcur.base.numerics import full_precision
from jaxcur.operators.dense import Dense

T = TypeVar("T")


def on_arrays(*static: str) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Compile a function of one operator into a function of an array with any batch axes.

    Positional arguments are mapped along with the array. Keyword arguments are shared by the batch,
    and those named in `static` set shapes.
    """

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        @full_precision()
        def mapped(array: Array, *batched: Any, **shared: Any) -> T:
            return for_each_matrix(
                lambda one, *rest: function(Dense.of(one), *rest, **shared), array, *batched
            )

        mapped.__name__ = function.__name__.lstrip("_")
        return jax.jit(mapped, static_argnames=static)

    return decorate
