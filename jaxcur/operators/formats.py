"""SciPy's sparse formats and JAX's. They are imported only once one is seen."""

import math
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcur.base.checks import as_matrix, as_shape
from jaxcur.base.numerics import jax_dtype
from jaxcur.linalg.triplets import RUN, Compressed, padded_length
from jaxcur.operators.sparse import Triplets

_MOST_ENTRIES = 2 * 10**9  # with padding, int32 can still count them


def is_instance(x: Any, module: str, *names: str) -> bool:
    """`isinstance`, without the time that importing the classes would take."""
    return module in sys.modules and isinstance(
        x, tuple(getattr(sys.modules[module], name) for name in names)
    )


def is_scipy(x: Any) -> bool:
    return is_instance(x, "scipy.sparse", "sparray", "spmatrix")


def is_sparse(x: Any) -> bool:
    return is_scipy(x) or is_instance(x, "jax.experimental.sparse", "BCOO", "BCSR")


def as_triplets(A: Any, name: str) -> Triplets:
    """From any of those formats. A itself is left as it was."""
    as_shape(A.shape if is_scipy(A) else A.shape[-2:], f"{name}'s shape")
    if (A.nnz if is_scipy(A) else A.nse) > _MOST_ENTRIES:
        raise ValueError(
            f"{name} has more than {_MOST_ENTRIES} stored entries, which is the limit."
        )
    if is_scipy(A):
        return _from_scipy(A, name)
    A = A.to_bcoo() if is_instance(A, "jax.experimental.sparse", "BCSR") else A
    if (A.n_batch, A.n_dense) != (A.ndim - 2, 0):
        A = A.update_layout(n_batch=A.ndim - 2, n_dense=0, on_inefficient=None)
    data, indices = A.data, A.indices
    if A.nse == 0:
        data, indices = jnp.zeros((1,), A.dtype), jnp.zeros((1, 2), jnp.int32)
    listed = (*A.shape[:-2], data.shape[-1])
    data, rows, cols = (
        jnp.broadcast_to(x, listed) for x in (data, indices[..., 0], indices[..., 1])
    )
    return Triplets(data, rows, cols, A.shape)


def _from_scipy(A: Any, name: str) -> Triplets:
    A = A.tocsr()
    if not A.has_canonical_format:
        A = A.copy()
        A.sum_duplicates()
    padding = (0, padded_length(A.nnz) - A.nnz)

    def indices(x: np.ndarray) -> Array:
        return jnp.asarray(np.pad(x.astype(np.int32, copy=False), padding))

    def compressed(B: Any) -> Compressed:
        data = as_matrix(np.pad(B.data, padding)[None], name)[0]
        starts, owners = B.indptr, None
        if np.diff(starts).max() > 2 * RUN:
            starts = np.sort(np.append(starts, np.minimum(np.arange(0, len(data), RUN), B.nnz)))
            owners = jnp.asarray(np.searchsorted(B.indptr, starts[:-1], "right") - 1, np.int32)
        return Compressed(data, indices(B.indices), jnp.asarray(starts, np.int32), owners)

    own, rows = compressed(A), indices(A.tocoo(copy=False).row)
    return Triplets(own.data, rows, own.indices, A.shape, (own, compressed(A.tocsc())))


def sparse_part(
    A: Any,
    part: Array,
    rows: Array | None,
    cols: Array | None,
    nse: int | None,
    distinct: bool,
    altered: bool = False,
) -> tuple[Any, Array | bool]:
    """`part`, which is A at these indices, as a sparse matrix; and whether its entries fit.

    If it was `altered` after it was read, it cannot be read from A again.
    """
    traced = isinstance(part, jax.core.Tracer)
    if is_scipy(A) and not traced:
        A = A.tocsr()
        if altered:
            return type(A)(np.asarray(part)), True
        A = A if rows is None else A[np.asarray(rows)]
        return A if cols is None else A[:, np.asarray(cols)], True

    from jax.experimental.sparse import BCOO

    counts = (part != 0).sum((-2, -1))
    if nse is None and traced:
        stored = A.nnz if is_scipy(A) else math.prod(A.data.shape[A.ndim - 2 :])
        copies = math.prod(x.shape[-1] for x in (rows, cols) if x is not None and not distinct)
        nse = min(math.prod(part.shape[-2:]), stored * copies)
    nse = max(int(counts.max()) if nse is None else nse, 1)
    return BCOO.fromdense(part, nse=nse, n_batch=part.ndim - 2), counts <= nse


def for_jax(part: Any) -> Any:
    """C or R, as a BCOO if it is SciPy's."""
    if not is_scipy(part):
        return part
    from jax.experimental.sparse import BCOO

    return BCOO.from_scipy_sparse(part.astype(jax_dtype(part.dtype)))  # int64 would wrap


def densified(part: Any) -> Array:
    """C or R, whichever way it is stored."""
    if is_scipy(part):
        return as_matrix(part.toarray())
    return part.todense() if is_sparse(part) else part


def conjugated(part: Any) -> Any:
    """The complex conjugate of C or R, or of any tree of arrays."""
    return jax.tree.map(lambda x: x.conj() if x.dtype.kind == "c" else x, part)


def swapped(part: Any) -> Any:
    """C or R, with its last two axes exchanged."""
    *batch, down, across = range(part.ndim)
    return part.transpose((*batch, across, down))
