"""Selectors built on dual-set sparsification."""

import math

import jax.numpy as jnp
from jax import Array

from jaxcur.base.checks import as_choice, as_count
from jaxcur.base.numerics import real_dot, squared_norm
from jaxcur.base.pytree import pytree, static
from jaxcur.base.xla import argmax, take
from jaxcur.cores import Core, RankK, Sketched
from jaxcur.linalg.barrier import dual_set
from jaxcur.linalg.orthonormal import completed, orthonormalize
from jaxcur.linalg.svd import svd
from jaxcur.operators.operator import Access, Operator
from jaxcur.operators.residual import Probes
from jaxcur.select.adaptive import herd_residual, sample_residual
from jaxcur.select.sampling import draw
from jaxcur.select.selector import Choice, Selection, Selector, subkey
from jaxcur.select.spectral import SpectralSelector
from jaxcur.sketch.mixing import sketch_rows
from jaxcur.sketch.spectrum import Spectrum


def _sparsify(V: Array, second: Array | None, count: int) -> tuple[Array, Array]:
    """`dual_set`, which needs more steps than vectors: for fewer, on the leading count - 1."""
    if count == V.shape[1]:
        return jnp.arange(count, dtype=jnp.int32), jnp.ones(count, V.real.dtype)
    if count == 1:
        return argmax(abs(V[0]))[None], jnp.ones(1, V.real.dtype)
    return dual_set(V[: count - 1], second, count)


def _with_more(A: Operator, chosen: Array, squares: Array, more: Array) -> Selection:
    squares = jnp.concatenate([squares, ~jnp.isin(more, chosen)])
    return Selection._merged(jnp.concatenate([chosen, more]), squares, A)


@pytree
class BSS(SpectralSelector):
    """Dual-set sparsification (Boutsidis, Drineas and Magdon-Ismail, 2014), of 4 rank columns.

    With r columns, an exact SVD and g = 1 - sqrt(rank / r), the squared error is at most
    1 + 1 / g^2 times the SVD's. A column may be picked twice, which leaves padding.

    Attributes:
        norm: "frobenius", or "spectral" to bound that norm. This takes all of an exact SVD.
            "weights" bounds each weight instead, by 1 + sqrt(n / r), as k-means needs.
        adaptive: draw this many of the columns by residual norm instead, with weight 1. That is the
            paper's near-optimal column reconstruction.
    """

    norm: str = static(default="frobenius")
    adaptive: int = static(default=0)

    def __post_init__(self) -> None:
        as_choice(self.norm, "norm", ("frobenius", "spectral", "weights"))
        as_count(self.adaptive, "adaptive", least=0)
        object.__setattr__(self, "exact", self.exact or self.norm == "spectral")

    @property
    def is_random(self) -> bool:
        return self.adaptive > 0

    def default_count(self, rank: int) -> int:
        return 4 * rank + self.adaptive

    def default_rank(self, count: int) -> int:
        return max((count - self.adaptive) // 4, 1)

    def pick(
        self, A: Operator, spectrum: Spectrum, count: int, k: int, key: Array | None
    ) -> Selection:
        adaptive = min(self.adaptive, max(count - k - 1, 0))
        spectral = self.norm == "spectral" and k < len(spectrum.right)
        second = spectrum.right[k:] if spectral else spectrum.tails(A, k)
        bounded = None if self.norm == "weights" else second
        chosen, squares = _sparsify(spectrum.right[:k], bounded, count - adaptive)
        if not adaptive:
            return Selection._merged(chosen, squares, A)
        return _with_more(A, chosen, squares, sample_residual(A, chosen, adaptive, key, False))


@pytree
class OptimalCUR(Selector):
    """Dual-set and adaptive columns, then rows, and a rank-k core (Boutsidis & Woodruff, 2014).

    Attributes:
        variant: "randomized"; "deterministic", on an exact SVD; or "input_sparsity", which reads A
            only through sparse sketches and a few probes.
        epsilon: unless counts are given, each side gets 4 rank + rank / epsilon indices, for a
            squared error near 1 + epsilon times the SVD's. The proof's constants are over 1000.
    """

    variant: str = static(default="randomized")
    epsilon: float = static(default=0.5)

    def __post_init__(self) -> None:
        as_choice(self.variant, "variant", ("randomized", "deterministic", "input_sparsity"))
        if not (isinstance(self.epsilon, int | float) and 0 < self.epsilon < math.inf):
            raise ValueError(f"epsilon must be a positive number, got {self.epsilon!r}.")

    @property
    def is_random(self) -> bool:
        return self.variant != "deterministic"

    @property
    def needs(self) -> Access:
        return Access.HOST_PRODUCTS if self.is_random else Access.ARRAY

    @property
    def default_core(self) -> Core:
        return (
            Sketched(oversample=8, truncate=True) if self.variant == "input_sparsity" else RankK()
        )

    def default_count(self, rank: int) -> int:
        return 4 * rank + math.ceil(rank / self.epsilon)

    def choose_columns(self, A: Operator, count: int, rank: int, key: Array | None) -> Selection:
        spectrum = Spectrum.of(self._seen(A, rank, key), rank, key, not self.is_random)
        return self._spanning(A, spectrum.right[:rank], count, key)

    def choose_both(
        self, A: Operator, n_rows: int, n_cols: int, rank: int, key: Array | None
    ) -> Choice:
        cols = self.choose_columns(A, n_cols, rank, key)
        key = subkey(key, 1)
        # The rows aim at the best subspace of dimension `rank` that the columns can express.
        Q = orthonormalize(A.T.rows(cols.indices)).vectors
        within = svd(self._seen(A.T, n_cols, key).T.coordinates(Q))[0][:, :rank]
        Z = completed(orthonormalize(within.T @ Q).vectors)
        return Choice.of(self._spanning(A.T, Z, n_rows, key), cols)

    def _seen(self, A: Operator, size: int, key: Array | None) -> Operator:
        return sketch_rows(A, 8 * size + 32, key) if self.variant == "input_sparsity" else A

    def _spanning(self, A: Operator, Z: Array, count: int, key: Array | None) -> Selection:
        """Columns for the row space Z."""
        k, n, sketched = *Z.shape, self.variant == "input_sparsity"
        adaptive = count - min(count, max(min(4 * k, 2 * count // 3), k + 1))
        if sketched:
            mixed = Probes.of(A, 16, key).GA
            tails = squared_norm(mixed - (mixed @ Z.conj().T) @ Z, 0)
        else:
            # ||A - A Z^H Z||^2 by columns, expanded so that no m x n residual is formed.
            left = A.T.coordinates(Z)
            cross = A.coordinates(left)
            overlap = real_dot(Z, 2 * cross - (left.conj() @ left.T) @ Z)
            tails = jnp.maximum(A.energies.columns - overlap, 0)

        size = math.ceil(16 * k * math.log(20 * k))
        if self.is_random and count < size < n:
            sample, scales = draw(subkey(key, 0), squared_norm(Z, 0), size, replace=True)
            V = completed(orthonormalize(take(Z, sample, 1) * jnp.sqrt(scales)).vectors)
            picks, squares = _sparsify(V, take(tails, sample) * scales, count - adaptive)
            chosen, squares = take(sample, picks), squares * take(scales, picks)
        else:
            chosen, squares = _sparsify(Z, tails, count - adaptive)

        if not adaptive:
            return Selection._merged(chosen, squares, A)
        if self.is_random:
            return _with_more(
                A, chosen, squares, sample_residual(A, chosen, adaptive, key, sketched)
            )
        return _with_more(A, chosen, squares, herd_residual(A, chosen, adaptive, Z))
