"""One product left @ core @ right, as the linear operator of another library."""

from typing import Any

import jax
import numpy as np

from jaxcur.base.lazy import extra


def scipy_operator(left: Any, core: Any, right: Any) -> Any:
    """NumPy does the products, so a solver's float64 vectors keep their precision."""
    from scipy.sparse.linalg import LinearOperator

    if any(isinstance(X, jax.core.Tracer) for X in (left, core, right)):
        raise TypeError("SciPy cannot run under jit, vmap or grad: use to_lineax there.")
    left, core, right = map(np.asarray, (left, core, right))

    def times(x: np.ndarray) -> np.ndarray:
        return left @ (core @ (right @ x))

    def adjoint_times(x: np.ndarray) -> np.ndarray:
        return (right.T @ (core.T @ (left.T @ x.conj()))).conj()

    return LinearOperator(
        (len(left), right.shape[1]),
        matvec=times,
        rmatvec=adjoint_times,
        matmat=times,
        rmatmat=adjoint_times,
        dtype=np.result_type(left, core, right),
    )


def lineax_operator(left: Any, core: Any, right: Any) -> Any:
    """A composition of three matrices, which lineax can transpose and differentiate."""
    with extra("lineax"):
        from lineax import MatrixLinearOperator

    return MatrixLinearOperator(left) @ (MatrixLinearOperator(core) @ MatrixLinearOperator(right))
