"""The report's figures, as PNG data URIs. Users' names are drawn as plain text."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from trustclip.backends.tensors import Array
from trustclip.errors import printable
from trustclip.report.runs import Group

_COLOURS = ["#1f6fb2", "#d95f02", "#1b9e77", "#7570b3", "#e7298a", "#66a61e", "#a6761d", "#666666"]
_POINTS = 300


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def data_uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _new(width: float, height: float, x_label: str, y_label: str) -> tuple[Figure, Any]:
    figure = Figure(figsize=(width, height), dpi=120, layout="constrained")
    axes = figure.subplots()
    axes.set_xlabel(x_label)
    axes.set_ylabel(y_label, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _png(figure: Figure) -> str:
    figure.savefig(content := io.BytesIO(), format="png", metadata={"Software": None})
    return data_uri(content.getvalue(), "png")


def spread_over_seeds(group: Group, metric: str) -> tuple[Array, Array]:
    """Steps, and rows of the lowest, median and highest seed. Long runs are averaged in bins."""
    longest = max((run.metrics["steps"] for run in group.runs), key=lambda steps: steps[-1])
    grid = longest[np.unique(np.linspace(0, len(longest) - 1, _POINTS).round().astype(int))]
    curves = []
    for run in group.runs:
        known = np.isfinite(run.column(metric))
        bins = np.searchsorted(grid, run.metrics["steps"][known])
        with np.errstate(invalid="ignore"):
            curves.append(
                np.bincount(bins, run.column(metric)[known], len(grid))
                / np.bincount(bins, None, len(grid))
            )
    seen = np.isfinite(curves).any(axis=0)
    spread = np.nanpercentile(np.array(curves)[:, seen], [0, 50, 100], axis=0)
    return grid[seen], spread.reshape(3, -1)


def curves(groups: Sequence[Group], metric: str, label: str, wide: bool = False) -> str:
    figure, axes = _new(9 if wide else 4.5, 3.2 if wide else 2.5, "env steps", label)
    for index, group in enumerate(groups):
        steps, (low, median, high) = spread_over_seeds(group, metric)
        axes.fill_between(steps, low, high, color=colour(index), alpha=0.18, linewidth=0)
        axes.plot(
            steps,
            median,
            color=colour(index),
            linewidth=1.4,
            marker="o" if len(steps) < 20 else None,
        )
    if metric == "explained_variance" and axes.get_ylim()[0] < -1:
        axes.set_ylim(-1, 1.05)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.25)
    return _png(figure)


def clip_at_work(ratios: Array, advantages: Array, clip_range: float, held: Array) -> str:
    figure, axes = _new(4.5, 3.2, "probability ratio", "advantage")
    reach = max(1.6 * clip_range, 1.05 * float(np.abs(ratios - 1).max()))
    left, right, top = max(0.0, 1 - reach), 1 + reach, 1.1 * float(np.abs(advantages).max()) or 1.0
    axes.fill_between(
        [1 + clip_range, right], 0, top, color="0.85", linewidth=0, label="zero gradient"
    )
    axes.fill_between([left, 1 - clip_range], -top, 0, color="0.85", linewidth=0)
    axes.axhline(0, color="0.6", linewidth=0.6)
    axes.scatter(
        ratios, advantages, s=7, c=np.where(held, colour(1), colour(0)), alpha=0.6, linewidths=0
    )
    axes.set(xlim=(left, right), ylim=(-top, top))
    # A schedule ends with a tiny range, whose labels are long.
    axes.locator_params(axis="x", nbins=4)
    axes.ticklabel_format(axis="x", useOffset=False)
    axes.legend(loc="upper left", frameon=False)
    return _png(figure)


def relevance_over_time(steps: Sequence[int], relevance: Array, names: Sequence[str]) -> str:
    """`relevance` has a row for each name."""
    figure, axes = _new(9, 1.0 + 0.3 * len(names), "step of the episode", "")
    limit = float(np.percentile(np.abs(relevance), 99)) or 1.0
    extent = (steps[0] - 0.5, steps[-1] + 0.5, len(names) - 0.5, -0.5)
    image = axes.imshow(relevance, "RdBu_r", aspect="auto", interpolation="nearest", extent=extent)
    image.set_clim(-limit, limit)
    axes.set_yticks(range(len(names)), [printable(name)[:40] for name in names], parse_math=False)
    figure.colorbar(image, label="relevance")
    return _png(figure)
