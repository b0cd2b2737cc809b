"""The page about a study."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from trustclip.diagnosis.intervals import estimate
from trustclip.errors import UsageError, printable
from trustclip.report.charts import TICKS, colour, inline, new_chart
from trustclip.report.filling import fill
from trustclip.settings.kinds import scheduled
from trustclip.tuning.study import START, Study, Trial
from trustclip.tuning.verdict import Verdict

_IN_A_ROW = 4
_MARKS: dict[str, dict[str, Any]] = {
    "pruned": {"facecolors": "none", "edgecolors": "0.55", "s": 16},
    "complete": {"color": colour(0), "s": 20},
    "starting config": {"color": "0.1", "marker": "s", "s": 30},
    "winner": {"color": colour(1), "marker": "*", "s": 130},
}


def render_study(folder: Path) -> str:
    study = Study(folder)
    trials, verdict = study.trials(), Verdict.of(study)
    if not any(trial.state != "running" for trial in trials):
        raise UsageError("nothing to report yet: no trial has ended")
    winner = verdict.winner if verdict else None
    scored = [trial for trial in trials if trial.score is not None]
    states = [trial.state for trial in trials]
    return fill(
        "study.html",
        name=folder.resolve().name,
        start=study.start,
        counts={state: states.count(state) for state in sorted(set(states))},
        verdict=verdict,
        history=inline(_history(scored, winner)),
        repeats=verdict and inline(_repeats(verdict, trials)),
        by_setting=inline(_by_setting(scored, study.space, winner)),
        space=study.space,
        trials=trials,
        ranked=sorted(trials, key=lambda each: (each.state != "complete", -_score_or_worst(each))),
    )


def _score_or_worst(trial: Trial) -> float:
    return -math.inf if trial.score is None else trial.score


def _scatter(axes: Any, trials: Sequence[Trial], xs: Sequence[float], winner: int | None) -> None:
    roles = {START: "starting config"} | ({} if winner is None else {winner: "winner"})
    for role, style in _MARKS.items():
        points = [
            (x, trial.score)
            for x, trial in zip(xs, trials, strict=True)
            if roles.get(trial.number, trial.state) == role
        ]
        if points:
            axes.scatter(*zip(*points, strict=True), label=role, **style)


def _history(trials: Sequence[Trial], winner: int | None) -> Figure:
    figure, axes = new_chart(9, 3, "trial", "score")
    complete = [trial for trial in trials if trial.state == "complete"]
    best = np.maximum.accumulate([_score_or_worst(trial) for trial in complete])
    numbers = [trial.number for trial in complete]
    axes.step(numbers, best, where="post", color=colour(0), linewidth=1, label="best so far")
    _scatter(axes, trials, [trial.number for trial in trials], winner)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside right center", frameon=False)
    return figure


def _repeats(verdict: Verdict, trials: Sequence[Trial]) -> Figure:
    """A row for each config in the finals and in the test, with a dot for each seed."""
    tests = {verdict.winner: verdict.scores, START: verdict.start_scores}
    rows = [("finals", *each) for each in verdict.finals.items()]
    rows += [("test", *each) for each in tests.items()]
    figure, axes = new_chart(9, 0.8 + 0.3 * len(rows), "score", "")
    for row, (stage, number, scores) in enumerate(rows):
        known, shade = [x for x in scores if x is not None], colour(number == verdict.winner)
        axes.scatter(known, [row] * len(known), color=shade, s=20)
        if stage == "test" and (found := estimate(scores)):
            axes.hlines(row, found.low, found.high, color=shade, alpha=0.25, linewidth=9)
        if stage == "finals" and (in_search := trials[number].score) is not None:
            axes.scatter(in_search, row, color="0.3", marker="x", s=24, linewidths=1)
    names = [f"{stage}: {'start' if n == START else f'trial {n}'}" for stage, n, _ in rows]
    axes.set_yticks(range(len(rows)), names)
    axes.xaxis.set_major_formatter(TICKS)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.grid(alpha=0.25)
    return figure


def _by_setting(trials: Sequence[Trial], space: dict[str, Any], winner: int | None) -> Figure:
    n_rows = math.ceil(len(space) / _IN_A_ROW)
    figure = Figure(figsize=(9, 1.9 * n_rows), dpi=120, layout="constrained")
    grid = figure.subplots(n_rows, _IN_A_ROW, sharey=True, squeeze=False).ravel()
    for axes in grid[len(space) :]:
        axes.remove()
    for axes, (name, entry) in zip(grid, space.items(), strict=False):
        values = [trial.settings[name] for trial in trials]
        if isinstance(entry, list):
            xs = [entry.index(value) if value in entry else math.nan for value in values]
            labels = [printable(value)[:14] for value in entry]
            axes.set_xticks(range(len(entry)), labels, parse_math=False)
            axes.set_xlim(-0.5, len(entry) - 0.5)
            axes.tick_params("x", labelrotation=45 * (len("".join(labels)) > 20))
        else:
            xs = [
                scheduled(x, 1.0) if isinstance(x, int | float | str) else math.nan for x in values
            ]
            axes.set_xscale("log" if entry.get("log") else "linear")
            axes.tick_params("x", which="minor", labelbottom=False)
        _scatter(axes, trials, xs, winner)
        axes.set_xlabel(name, parse_math=False)
        axes.yaxis.set_major_formatter(TICKS)
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    return figure
