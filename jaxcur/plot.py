"""Plots of decompositions, leverage scores, errors and compressed models, with Matplotlib."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcur.base.checks import as_count, as_host_array, as_matrix
from jaxcur.base.lazy import extra
from jaxcur.cores import Factors
from jaxcur.decompose.cur import cur
from jaxcur.decompose.loss import reconstruction_loss
from jaxcur.decompose.result import CUR
from jaxcur.nn.report import Report
from jaxcur.operators.entry import Matrix, as_input
from jaxcur.operators.formats import densified
from jaxcur.operators.tables import is_table, table_values
from jaxcur.select import Selector
from jaxcur.sketch import randomized_svd

with extra("plot"):
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes

__all__ = ["compression", "decomposition", "error_curve", "leverage"]

_PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # labels may hold $ and _
_MAX_LABELS = 30
_MAX_PIXELS = 10**8


def decomposition(
    A: Matrix, d: CUR, ax: Axes | Sequence[Axes] | None = None, *, cmap: str = "gray"
) -> Any:
    """Show A with its selected rows and columns, beside C U R and the residual A - C U R.

    Args:
        A: an (m, n) array, DataFrame or sparse matrix. Complex entries are shown by their modulus.
        d: a decomposition of A.
        ax: three axes, one to divide into three, or None for a new figure.
        cmap: the colour map of A and of C U R.

    Returns:
        The three axes.

    Raises:
        ValueError: if A and d differ in shape, are a batch, or have more than 10^8 entries.
    """
    if len(d.shape) != 2 or np.shape(A) != d.shape or np.prod(d.shape, dtype=float) > _MAX_PIXELS:
        raise ValueError(
            f"A and d must be one matrix of up to 10^8 entries, got {np.shape(A)} and {d.shape}."
        )
    if ax is None:
        ax = plt.subplots(1, 3, figsize=(11, 4.2), layout="constrained")[1]
    elif isinstance(ax, Axes):
        ax.set_axis_off()
        ax = [ax.inset_axes((0.34 * i, 0, 0.3, 1)) for i in range(3)]
    axes, approximation = list(np.ravel(np.asarray(ax))), np.asarray(d.to_dense())
    dense = np.asarray(
        as_matrix(densified(table_values(A, "A") if is_table(A) else A)), approximation.dtype
    )
    dense = dense if d.mean is None else dense - np.asarray(d.mean)
    images = [
        abs(x) if np.iscomplexobj(x) else x for x in (dense, approximation, dense - approximation)
    ]
    # The residual is on A's scale, so that it looks no larger than it is.
    low, high = float(images[0].min()), float(images[0].max())
    styles = 2 * [(cmap, low, high)] + [("RdBu_r", (low - high) / 2, (high - low) / 2)]
    rows, cols = (
        np.asarray(d.rows)[np.asarray(d.row_mask)],
        np.asarray(d.cols)[np.asarray(d.col_mask)],
    )
    error = float(reconstruction_loss(dense, d)) ** 0.5
    titles = f"A: {len(cols)} columns, {len(rows)} rows", "C U R", f"residual: {error:.3g} of A"
    interpolation = "nearest" if min(d.shape) < 100 else None  # keeps a few columns distinct
    for panel, image, (colors, vmin, vmax), title in zip(axes, images, styles, titles, strict=True):
        aspect = "equal" if 0.5 <= image.shape[0] / image.shape[1] <= 2 else "auto"
        drawn = panel.imshow(
            image, cmap=colors, vmin=vmin, vmax=vmax, aspect=aspect, interpolation=interpolation
        )
        panel.set(title=title, xticks=[], yticks=[])
    axes[2].figure.colorbar(drawn, cax=axes[2].inset_axes((1.03, 0, 0.04, 1)))
    axes[0].vlines(cols, -0.5, d.shape[0] - 0.5, "C1", linewidth=0.7)
    axes[0].hlines(rows, -0.5, d.shape[1] - 0.5, "deepskyblue", linewidth=0.7)
    if d.col_labels and len(cols) <= _MAX_LABELS:
        axes[0].set_xticks(
            np.asarray(d.cols), map(str, d.col_labels), rotation=90, fontsize=8, **_PLAIN_TEXT
        )
    if d.row_labels and len(rows) <= _MAX_LABELS:
        axes[0].set_yticks(np.asarray(d.rows), map(str, d.row_labels), fontsize=8, **_PLAIN_TEXT)
    return ax


def leverage(
    scores: ArrayLike, labels: Sequence[Any] | None = None, ax: Axes | None = None, *, top: int = 15
) -> Axes:
    """Draw the largest leverage scores as bars, with a line at the mean of all the scores.

    Args:
        scores: a vector, such as the result of `jaxcur.leverage_scores`.
        labels: a name for each score, or None for its index.
        ax: the axes to draw on, or None for a new figure.
        top: how many scores to show.

    Returns:
        The axes.

    Raises:
        ValueError: if `scores` is not a vector with one label each, or has masked entries.
    """
    values = as_host_array(scores, "scores").astype(float)
    names = list(range(values.size) if labels is None else labels)
    if values.shape != (len(names),):
        raise ValueError(
            f"scores must be a vector with one label each, got {values.shape} and {len(names)}."
        )
    order = np.argsort(-values)[: as_count(top, "top")]
    ax = _bar_axes(ax, [names[i] for i in order])
    ax.barh(range(len(order)), values[order])
    ax.axvline(values.mean(), color="0.2", linestyle="--", label=f"mean of all {len(values)}")
    ax.set_xlabel("leverage score")
    ax.legend(loc="lower right")
    return ax


def error_curve(
    A: Matrix,
    ranks: int | Sequence[int],
    ax: Axes | None = None,
    *,
    key: Array | None = None,
    method: str | Selector = "auto",
) -> Axes:
    """Plot ||A - C U R||_F / ||A||_F against the rank, beside the error of the truncated SVD.

    Each rank takes one call of `jaxcur.cur`, which compiles anew. The SVD is a randomised one, with
    four steps of subspace iteration (Halko, Martinsson and Tropp, 2011).

    Args:
        A: an (m, n) matrix of any kind that `jaxcur.cur` takes.
        ranks: the ranks, or an integer k for up to six evenly spaced ranks from 1 to k.
        ax: the axes to draw on, or None for a new figure.
        key, method: as in `jaxcur.cur`.

    Returns:
        The axes.

    Raises:
        ValueError: if A is a batch, or a rank is not between 1 and min(m, n).
    """
    A = as_input(A)
    if len(A.shape) != 2:
        raise ValueError(f"A must be one matrix, got shape {A.shape}.")
    ranks_shown = [as_count(rank, "ranks", min(A.shape)) for rank in np.atleast_1d(ranks)]
    ranks_shown = sorted(
        set(
            ranks_shown if np.ndim(ranks) else np.linspace(1, ranks_shown[0], 6, dtype=int).tolist()
        )
    )
    U, s, Vh = randomized_svd(A, ranks_shown[-1], power_steps=4)
    truncated = (Factors(U, np.diag(s * (np.arange(len(s)) < rank)), Vh) for rank in ranks_shown)  # type: ignore[arg-type]
    ax = ax or plt.subplots(figsize=(5.5, 3.8), layout="constrained")[1]
    decompositions = (cur(A, rank, key, method=method) for rank in ranks_shown)
    for label, style, results in ("CUR", "o-", decompositions), ("SVD", "k.--", truncated):
        ax.semilogy(
            ranks_shown,
            [float(reconstruction_loss(A, d)) ** 0.5 for d in results],
            style,
            label=label,
        )
    ax.set(xlabel="rank", ylabel="relative error")
    ax.locator_params(axis="x", integer=True)
    ax.legend()
    return ax


def compression(report: Report, ax: Axes | None = None) -> Axes:
    """Draw each layer's parameter count before and after compression, with its route and error.

    Args:
        report: as `jaxcur.nn.compress` returns it.
        ax: the axes to draw on, or None for a new figure.

    Returns:
        The axes.
    """
    layers = list(report.layers.values())
    ax, positions = _bar_axes(ax, [layer.name for layer in layers]), range(len(layers))
    before = ax.barh(
        positions, [layer.size_before for layer in layers], color="0.85", label="before"
    )
    ax.barh(positions, [layer.size_after for layer in layers], label="after")
    notes = [x.route + f", error {x.rel_error:.2g}" * (x.route != "kept") for x in layers]
    ax.bar_label(before, notes, padding=3, fontsize=8)
    ax.margins(x=0.45)
    ax.set(xlabel="parameters", title=f"{report.size_before:,} to {report.size_after:,} parameters")
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def _bar_axes(ax: Axes | None, names: list[Any]) -> Axes:
    """Axes with one row for each name, from the top down."""
    ax = ax or plt.subplots(figsize=(7, 1.3 + 0.25 * len(names)), layout="constrained")[1]
    ax.set_yticks(range(len(names)), map(str, names), **_PLAIN_TEXT)
    ax.set_ylim(len(names) - 0.4, -0.6)
    return ax
