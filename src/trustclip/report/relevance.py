"""Pictures of relevance: over an episode, and over an image."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from trustclip.backends.tensors import Array
from trustclip.errors import printable
from trustclip.explain.ranking import Ranking
from trustclip.explain.survey import Moment

_MOST_FEATURES, _IN_A_ROW = 10, 4


def relevance_over_time(ranking: Ranking) -> Figure:
    """The first episode: a row for each leading feature, and under them the action taken."""
    steps, by_name, actions = ranking.first_episode
    names = list(ranking.shares)[:_MOST_FEATURES]
    relevance, heights = np.array([by_name[name] for name in names]), [0.3 * len(names), 0.7]
    figure = Figure(figsize=(9, 0.8 + sum(heights)), dpi=120, layout="constrained")
    above, below = figure.subplots(2, sharex=True, height_ratios=heights)

    half = (steps[1] - steps[0] if len(steps) > 1 else 1) / 2
    extent = (steps[0] - half, steps[-1] + half, len(names) - 0.5, -0.5)
    limit = float(np.percentile(np.abs(relevance), 99)) or 1.0
    image = above.imshow(relevance, "RdBu_r", aspect="auto", interpolation="nearest", extent=extent)
    image.set_clim(-limit, limit)
    above.set_yticks(range(len(names)), [printable(name)[:40] for name in names], parse_math=False)
    figure.colorbar(image, ax=[above, below], label="relevance", pad=0.02)

    is_discrete = type(actions[0]) is int
    style = "none" if is_discrete else "-"
    size = 4 if len(steps) < 150 else 1.5
    below.plot(steps, actions, "o", color="0.2", linestyle=style, linewidth=0.8, markersize=size)
    below.set(xlabel="step of the episode", ylabel="action")
    below.margins(y=0.15)
    below.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    below.yaxis.set_major_locator(MaxNLocator(3, integer=is_discrete, min_n_ticks=1))
    below.spines[["top", "right"]].set_visible(False)
    return figure


def saliency(moments: Sequence[Moment]) -> Figure:
    """Each image as the agent saw it, and under it its pixels' relevance."""
    n_columns, n_pairs = min(len(moments), _IN_A_ROW), math.ceil(len(moments) / _IN_A_ROW)
    figure = Figure(figsize=(2.25 * n_columns, 4.6 * n_pairs), dpi=120, layout="constrained")
    grid = figure.subplots(2 * n_pairs, n_columns, squeeze=False)
    for axes in grid.flat:
        axes.set_axis_off()
    several = len({moment.name for moment in moments}) > 1
    for index, moment in enumerate(moments):
        pair, column = divmod(index, _IN_A_ROW)
        seen, marked = grid[2 * pair : 2 * pair + 2, column]
        title = f"episode {moment.episode}, step {moment.step}: action {moment.action:.3g}"
        seen.set_title(f"{printable(moment.name)}\n" * several + title, size=8, parse_math=False)
        frame = _displayed(moment.frame)
        seen.imshow(frame, "gray", interpolation="nearest")
        marked.imshow(frame if frame.ndim == 2 else frame.mean(axis=2), "gray")
        marked.imshow(moment.saliency, "inferno", vmin=0, alpha=0.8, interpolation="nearest")
    return figure


def _displayed(frame: Array) -> Array:
    """Three channels are colours. Any others are planes, of which the last is the newest."""
    shown = (frame if frame.shape[2] == 3 else frame[..., -1]).astype(float)
    scaled: Array = (shown - shown.min()) / (np.ptp(shown) or 1.0)
    return scaled
