"""From scikit-learn's arguments to one call of the library."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.experimental
import numpy as np
import scipy.sparse
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import validate_data

from jaxcur.base.checks import as_count, as_strategy
from jaxcur.base.status import raise_on_failure
from jaxcur.operators.inputs import as_input
from jaxcur.select import METHODS, RidgeGreedy, Selector

# A fit runs once for each shape, so compiling would take longer than all else.
_COMPILE_QUICKLY: dict[str, Any] = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):
    _COMPILE_QUICKLY["xla_cpu_use_fusion_emitters"] = False
_METHODS = METHODS | {"auto": RidgeGreedy(width=3)}  # beside compiling, a wider sketch is free
_LARGE = 2**24  # entries, past which the quicker program pays
_double_precision = getattr(jax if hasattr(jax, "enable_x64") else jax.experimental, "enable_x64")  # noqa: B009


class Estimator(TransformerMixin, BaseEstimator):
    """What the estimators share."""

    method: Any
    random_state: Any

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _validated(self, X: Any, *y: Any, **options: Any) -> Any:
        return validate_data(
            self, X, *y, accept_sparse="csr", dtype=[np.float64, np.float32], **options
        )

    def _count(self, name: str, available: int) -> int:
        """A parameter that is a number, a share, or None for half."""
        wanted = 0.5 if getattr(self, name) is None else getattr(self, name)
        if isinstance(wanted, float | np.floating) and 0 < wanted <= 1:
            return max(int(wanted * available), 1)
        if as_count(wanted, name) > available:
            warnings.warn(f"{name}={wanted}, but there are only {available}.", stacklevel=3)
        return min(int(wanted), available)

    def _run(self, function: Callable[..., Any], X: Any, count: int, **arrays: Any) -> Any:
        """`function(X, count, key, method=..., **arrays)`, which returns indices and a status."""
        method = as_strategy(self.method, "method", Selector, _METHODS)
        seed = None
        if self.random_state is not None or method.is_random:
            seed = check_random_state(self.random_state).randint(2**31)
        double = X.dtype == np.float64
        device = jax.devices("cpu")[0] if double and jax.default_backend() == "tpu" else None
        with _double_precision(double), jax.default_device(device):
            key = None if seed is None else jax.random.key(seed)
            program = _program(function, X.size <= _LARGE)
            indices, status = jax.device_get(
                program(as_input(X, "X"), count, key, method=method, **arrays)
            )
        raise_on_failure(status)
        return indices


@functools.cache
def _program(function: Callable[..., Any], small: bool) -> Callable[..., Any]:
    return jax.jit(function, static_argnums=1, compiler_options=_COMPILE_QUICKLY if small else None)


def centred(X: Any) -> np.ndarray:
    """X less its mean row, which is summed in double precision."""
    if scipy.sparse.issparse(X):
        raise TypeError("Centring would make X dense: pass center=False, or X as an array.")
    return (X - X.mean(0, dtype=np.float64)).astype(X.dtype, copy=False)


def pseudoinverse(M: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """In double precision, with each column at its own scale, down to the rounding of `dtype`."""
    scales = np.where(M.any(0), abs(M).max(0), 1).astype(np.float64)
    return np.linalg.pinv(M / scales, 16 * np.finfo(dtype).eps) / scales[:, None]


def as_dense(X: Any) -> np.ndarray:
    return X.toarray() if scipy.sparse.issparse(X) else X
