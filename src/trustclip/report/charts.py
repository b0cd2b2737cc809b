"""Charts of training, as PNG data URIs. Users' names are drawn as plain text."""

import base64
import io
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from trustclip.backends.tensors import Array
from trustclip.diagnosis.intervals import Estimate
from trustclip.errors import printable
from trustclip.report.runs import Group
from trustclip.report.scale import stretch_the_ends

_COLOURS = ["#1f6fb2", "#d95f02", "#1b9e77", "#7570b3", "#e7298a", "#66a61e", "#a6761d", "#666666"]
_DASHES = [":", "-.", (0, (8, 3)), (0, (3, 1, 1, 1, 1, 1))]
TICKS = "{x:z,.10g}"
"""Whole numbers, where matplotlib would put a power of ten in the corner."""
_POINTS = 300
_NARROWEST_CLIP = 1e-7  # ratios come from float32
RATE_LABELS = {
    "is_success": "success rate",
    "win_rate": "win rate",
    "draw_rate": "draw rate",
    "loss_rate": "loss rate",
}


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def data_uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def new_chart(width: float, height: float, x_label: str, y_label: str) -> tuple[Figure, Any]:
    figure = Figure(figsize=(width, height), dpi=120, layout="constrained")
    axes = figure.subplots()
    axes.set_xlabel(x_label)
    axes.set_ylabel(y_label, parse_math=False)
    axes.yaxis.set_major_formatter(TICKS)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def png(figure: Figure) -> bytes:
    figure.savefig(content := io.BytesIO(), format="png", metadata={"Software": None})
    return content.getvalue()


def inline(figure: Figure) -> str:
    return data_uri(png(figure), "png")


def spread_over_seeds(group: Group, metric: str) -> tuple[Array, Array]:
    """Steps, and rows of the lowest, median and highest seed. Long runs are averaged in bins."""
    known = [(run, np.isfinite(run.column(metric))) for run in group.runs]
    points = [(run.metrics["steps"][at], run.column(metric)[at]) for run, at in known if at.any()]
    if not points:
        return np.zeros(0), np.zeros((3, 0))
    longest = max((steps for steps, _ in points), key=lambda steps: (len(steps), steps[-1]))
    grid = longest[np.unique(np.linspace(0, len(longest) - 1, _POINTS).round().astype(int))]
    curves = []
    for steps, values in points:
        bins = np.searchsorted((grid[:-1] + grid[1:]) / 2, steps)
        with np.errstate(invalid="ignore"):
            curves.append(np.bincount(bins, values, len(grid)) / np.bincount(bins, None, len(grid)))
    return grid, np.nanpercentile(curves, [0, 50, 100], axis=0)


def curves(
    groups: Sequence[Group],
    metric: str,
    label: str,
    evaluated: str = "",
    baselines: Mapping[str, float] | None = None,
) -> str:
    """A line for the column `metric`, diamonds for the column `evaluated`, and level baselines."""
    wide = metric == "mean_return"
    figure, axes = new_chart(9 if wide else 4.5, 3.6 if wide else 2.5, "env steps", label)
    for index, group in enumerate(groups):
        steps, (low, median, high) = spread_over_seeds(group, metric)
        axes.fill_between(steps, low, high, color=colour(index), alpha=0.18, linewidth=0)
        marker = "o" if len(steps) < 20 else None
        axes.plot(steps, median, color=colour(index), linewidth=1.4, marker=marker, markersize=3)
        steps, (low, median, high) = spread_over_seeds(group, evaluated)
        axes.vlines(steps, low, high, color=colour(index), linewidth=0.8, alpha=0.7)
        style = {"markersize": 5 if len(steps) < 50 else 2, "markerfacecolor": "white"}
        axes.plot(steps, median, "D--", color=colour(index), linewidth=0.9, **style)
    ends = [line.get_ydata()[-1] for line in axes.lines if len(line.get_ydata())]
    if baselines:
        _draw_baselines(axes, baselines)
    if wide:
        stretch_the_ends(axes, ends)
        axes.yaxis.set_major_formatter(TICKS)
    if metric == "explained_variance" and axes.get_ylim()[0] < -1:
        axes.set_ylim(-1, 1.05)
    if label in RATE_LABELS.values():
        axes.set_ylim(-0.04, 1.04)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.locator_params(axis="x", nbins=8 if wide else 5)
    axes.grid(alpha=0.25)
    return inline(figure)


def _draw_baselines(axes: Any, baselines: Mapping[str, float]) -> None:
    lines = [
        axes.axhline(score, color="0.3", linewidth=1, linestyle=dashes)
        for score, dashes in zip(baselines.values(), itertools.cycle(_DASHES))
    ]
    names = [printable(name)[:40] for name in baselines]
    legend = axes.figure.legend(lines, names, loc="outside upper right", ncols=4, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)


def ratings(estimates: Mapping[str, Estimate], configs: Sequence[str]) -> str:
    """A point and an interval for each entrant. The `configs` have the colours of their curves."""
    figure, axes = new_chart(9, 0.8 + 0.35 * len(estimates), "rating", "")
    for row, (name, (mean, low, high)) in enumerate(estimates.items()):
        own = colour(configs.index(name)) if name in configs else "0.4"
        axes.plot([low, high], [row, row], color=own, linewidth=1.5)
        axes.plot(mean, row, "o", color=own)
    names = [printable(name)[:40] for name in estimates]
    axes.set_yticks(range(len(names)), names, parse_math=False)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.grid(axis="x", alpha=0.25)
    return inline(figure)


def clip_at_work(
    ratios: Array,
    advantages: Array,
    clip_range: float,
    held: Array,
    clip_range_high: float | None = None,
    dual_clip: float = np.inf,
) -> str:
    """Moves are counted in clip ranges, so that the chart is the same however narrow that is."""
    figure, axes = new_chart(4.5, 3.2, f"probability ratio (ε = {clip_range:.2g})", "advantage")
    unit = max(clip_range, _NARROWEST_CLIP)
    moves = (ratios - 1) / unit
    reach = max(2.0, 1.3 * float(np.abs(moves).max()))
    top = 1.1 * float(np.abs(advantages).max()) or 1.0
    high, dual = (min(each / unit, reach) for each in (clip_range_high or unit, dual_clip - 1))
    axes.fill_between([high, reach], 0, top, color="0.85", linewidth=0, label="zero gradient")
    for span in [-reach, -1], [dual, reach]:
        axes.fill_between(span, -top, 0, color="0.85", linewidth=0)
    axes.axhline(0, color="0.6", linewidth=0.6)
    axes.scatter(
        moves, advantages, s=7, c=np.where(held, colour(1), colour(0)), alpha=0.6, linewidths=0
    )
    axes.set_xscale("symlog", linthresh=1, linscale=max(1, np.log10(reach)))
    far = 10 ** int(np.log10(reach))
    ticks = {-far: f"1-{far:,}ε", far: f"1+{far:,}ε"} | {-1: "1-ε", 0: "1", 1: "1+ε"}
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.set(xlim=(-reach, reach), ylim=(-top, top))
    axes.legend(loc="upper left", frameon=False)
    return inline(figure)
