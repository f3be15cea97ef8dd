"""A matrix known only through its products."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcur.base.checks import as_array, as_shape
from jaxcur.base.numerics import adjoint, jax_dtype, scale_of, squared_norm, working_dtype
from jaxcur.base.pytree import pytree, static
from jaxcur.base.status import ErrorKind
from jaxcur.operators.operator import Access, Energies, Operator, Reader, Source
from jaxcur.operators.residual import Probes

_PROBES = 16


@pytree
class Function(Source):
    """A matrix given by two JAX functions, which multiply a block of columns.

    Results are differentiable in `params`, any pytree of arrays. The functions are static: define
    them once, and pass what changes, and all large arrays, in `params`.

    Attributes:
        matmat: `matmat(params, X)` is A @ X.
        rmatmat: `rmatmat(params, X)` is A^H @ X.

    Examples:
        >>> from jaxcur import cur
        >>> def matmat(u, X):
        ...     return jnp.outer(u, u @ X)
        >>> cur(Function(matmat, matmat, (5, 5), jnp.float32, jnp.arange(5.0)), 1).C.shape
        (5, 1)
    """

    matmat: Callable[[Any, Array], Array] = static()
    rmatmat: Callable[[Any, Array], Array] = static()
    shape: tuple[int, int] = static()
    dtype: Any = static()
    params: Any = None

    def __post_init__(self) -> None:
        for name in ("matmat", "rmatmat"):
            if not callable(getattr(self, name)):
                raise TypeError(f"{name} must be a function of (params, X).")
        vars(self).update(shape=as_shape(self.shape), dtype=jax_dtype(self.dtype))

    def open(self) -> Reader:
        A = Operator(_Products(self, 1.0, None))
        probes = [Probes.of(side, _PROBES, None) for side in (A, A.T)]
        scale = scale_of(jnp.concatenate([side.GA for side in probes], axis=1))
        return _Products(self, scale, [Probes(G, GA / scale) for G, GA in probes])


@pytree
class HostFunction(Function):
    """SciPy's `LinearOperator`."""

    on_host: ClassVar[bool] = True

    @classmethod
    def of(cls, A: Any) -> HostFunction:
        def matmat(_: None, X: Array) -> Array:
            return as_array(A.matmat(np.array(X)), "A's product")

        def rmatmat(_: None, X: Array) -> Array:
            try:
                product = A.rmatmat(np.array(X))
            except (NotImplementedError, TypeError) as error:
                raise TypeError("A's adjoint failed: it needs rmatvec or rmatmat.") from error
            return as_array(product, "A's product")

        return cls(matmat, rmatmat, A.shape, A.dtype)


@pytree
class _Products(Reader):
    """Norms cannot be read, so they are estimated from probes of A and of A.T."""

    function: Function
    scale: Any
    probes: Any

    error_kind: ClassVar[ErrorKind] = ErrorKind.ESTIMATE

    @property
    def access(self) -> Access:
        return Access.HOST_PRODUCTS if self.function.on_host else Access.PRODUCTS

    @property
    def shape(self) -> tuple[int, int]:
        return self.function.shape

    @property
    def dtype(self) -> np.dtype:
        return working_dtype(self.function.dtype)

    @property
    def energies(self) -> Energies:
        return Energies.of(*(squared_norm(side.GA, 0) for side in self.probes[::-1]))

    def distances(self, A: Operator, basis: Array, coordinates: Array) -> Array:
        return self.probes[A.transposed].residuals(basis, coordinates)

    def product(self, X: Array, transposed: bool, shared: bool = False) -> Array:
        name, operand = ("matmat", X.T) if transposed else ("rmatmat", adjoint(X))
        product = jnp.asarray(getattr(self.function, name)(self.function.params, operand))
        if product.shape != (expected := (self.shape[not transposed], len(X))):
            raise ValueError(
                f"{name} must return shape {expected} for an X of shape {operand.shape}, "
                f"got {product.shape}."
            )
        if jnp.iscomplexobj(product) and not jnp.iscomplexobj(X):
            raise TypeError(f"{name} returned complex numbers, but dtype is {self.dtype}.")
        return (product.T if transposed else adjoint(product)).astype(self.dtype)

    def masked(self, rows: Array, cols: Array) -> Reader:
        def within(multiply: Any, X: Array, outputs: Array, inputs: Array) -> Array:
            return jnp.where(outputs[:, None], multiply(X * inputs[:, None]), 0)

        return self._wrapped(within, rows, cols)

    def minus(self, u: Array, v: Array) -> Reader:
        def less(multiply: Any, X: Array, u: Array, v: Array) -> Array:
            return multiply(X) - jnp.outer(u, v @ X)

        return self._wrapped(less, u.astype(self.dtype), v.astype(self.dtype))

    def _wrapped(self, wrap: Callable[..., Array], u: Array, v: Array) -> Reader:
        """`wrap(multiply, X, u, v)` is the new A @ X. The adjoint swaps the two vectors."""
        inner = self.function

        def matmat(params: Any, X: Array) -> Array:
            own, u, v = params
            return wrap(lambda X: inner.matmat(own, X), X, u, v)

        def rmatmat(params: Any, X: Array) -> Array:
            own, u, v = params
            return wrap(lambda X: inner.rmatmat(own, X), X, v.conj(), u.conj())

        return type(inner)(matmat, rmatmat, inner.shape, inner.dtype, (inner.params, u, v)).open()
