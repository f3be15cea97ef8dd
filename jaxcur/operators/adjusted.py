"""A matrix of any kind without its padding, or less its means. It is never copied."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxcur.base.numerics import working_dtype
from jaxcur.operators.dense import Dense
from jaxcur.operators.operator import Access, Operator, Reader, require
from jaxcur.operators.patched import Patch, Patched


def as_patch(reader: Reader) -> Patch | None:
    """What describes an array in memory, or None for any other kind of matrix."""
    if isinstance(reader, Patched):
        return reader.patch
    return Patch(reader.array) if isinstance(reader, Dense) else None


def both_masks(A: Operator, rows: Array | None, cols: Array | None) -> tuple[Array, Array]:
    """None stands for all true."""
    m, n = A.shape
    return jnp.ones(m, bool) if rows is None else rows, jnp.ones(n, bool) if cols is None else cols


def without_padding(A: Operator, rows: Any, cols: Any) -> Operator:
    """A with zeros in the rows and columns that are not valid."""
    if rows is None and cols is None:
        return A
    valid, patch = both_masks(A, rows, cols), as_patch(A.reader)
    if patch is None:
        return Operator(A.reader.masked(*valid))
    return Operator(dataclasses.replace(patch, valid=valid).open(A.reader.dtype))


def centred(A: Operator, center: Any, rows: Any, cols: Any) -> tuple[Operator, Array]:
    """A less the means of its valid entries, and those means, shaped to broadcast against it."""
    require(A, Access.FEW_PASSES, "center", "an `entry` function that subtracts the means")
    by_rows, patch = center == "rows", as_patch(A.reader)
    valid = both_masks(A, rows, cols)[by_rows]
    weights = (valid / jnp.maximum(valid.sum(), 1)).astype(A.dtype)[None]

    def less(mean: Array) -> Reader:
        offset = (mean, valid) if by_rows else (valid, mean)
        if patch is None:
            return A.reader.minus(*offset)
        return dataclasses.replace(patch, offset=offset).open(working_dtype(A.dtype))

    mean = A.reader.product(weights, by_rows)[0]
    if patch is not None:  # a second pass recovers the digits that a large mean cost the sum
        mean += lax.stop_gradient(less(mean).product(weights, by_rows)[0])
    return Operator(less(mean)), mean[:, None] if by_rows else mean[None]
