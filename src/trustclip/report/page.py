"""Gathers what the page about runs shows."""

from collections.abc import Iterable, Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from trustclip.checkpoints.files import read_checkpoint
from trustclip.diagnosis.verdict import describe
from trustclip.errors import UsageError
from trustclip.formatting import format_number
from trustclip.ppo.metrics import EVAL_INFO, INFO
from trustclip.report import charts
from trustclip.report.episode import describe_episode
from trustclip.report.filling import fill
from trustclip.report.runs import Group, LoggedRun, load_groups
from trustclip.report.standings import common_baselines, compared, verdicts_of
from trustclip.runs.records.logs import EVAL_BAD, EVAL_CUT, is_logged
from trustclip.runs.run import agent_of
from trustclip.settings.config import PPOConfig
from trustclip.settings.run_config import RunConfig
from trustclip.settings.traits import Trait

_DIAGNOSTICS = {
    "approx_kl": "approximate KL",
    "clip_fraction": "clip fraction",
    "entropy": "entropy",
    "explained_variance": "explained variance",
}
_PHASES = {INFO: " in training", EVAL_INFO: " in evaluation"}
_ANIMATION_BYTES = 2_000_000
_MOST_LOGGED_CHARTS = 40


def render_report(paths: Sequence[str | PathLike[str]], allow_import: bool = False) -> str:
    groups = load_groups(paths)
    info, logged = _info_columns(groups), _logged_columns(groups)
    n_bytes = _ANIMATION_BYTES // len(groups)
    sections = [_section(group, info, allow_import, n_bytes) for group in groups]
    diagnostics = [
        {"label": label, "chart": charts.curves(groups, metric, label)}
        for metric, label in _DIAGNOSTICS.items()
    ]
    differing, shared = _settings(groups)
    return fill(
        "runs.html",
        sections=sections,
        colour=charts.colour,
        comparison=compared(groups, allow_import),
        learning=charts.curves(
            groups, "mean_return", "return", "eval_return", common_baselines(groups)
        ),
        info_labels=[_label(key) + _PHASES[prefix] for prefix, key in info],
        info_charts={
            _label(key): charts.curves(groups, INFO + key, _label(key), EVAL_INFO + key)
            for key in dict.fromkeys(key for _, key in info)
        },
        logged_charts={
            name: charts.curves(groups, name, "") for name in logged[:_MOST_LOGGED_CHARTS]
        },
        not_drawn=logged[_MOST_LOGGED_CHARTS:],
        diagnostics=diagnostics,
        differing=differing,
        shared=shared,
        changes=[line for group in groups for run in group.runs for line in _changes(run)],
    )


def _settings(groups: Sequence[Group]) -> tuple[dict[str, list[Any]], dict[str, Any]]:
    """The settings in which the configs differ, and their common ones that are not the defaults."""
    defaults = PPOConfig().stored() | dict.fromkeys(RunConfig.names_with(Trait.STARTS))
    present = [_shown_run(group).config.stored() for group in groups]
    changed = {name for group in groups for run in group.runs for name in run.changes}
    differing, shared = {}, {}
    for name in sorted(groups[0].settings.keys() - {"feature_names"}):
        first, *others = values = [each[name] for each in present]
        if any(each != first for each in others):
            differing[name] = values
        elif name in changed or name not in defaults or first != defaults[name]:
            shared[name] = first
    return differing, shared


def _shown_run(group: Group) -> LoggedRun:
    """The furthest run stands for its config where a single agent is needed."""
    return max(group.runs, key=lambda run: run.metrics["steps"][-1])


def _changes(run: LoggedRun) -> Iterator[str]:
    """A sentence for each setting that changed during the run."""
    for name, changes in run.changes.items():
        parts, n_told = [], 0
        for number, steps, before, after in changes:
            if number > n_told + 1:
                parts.append(f"{number - n_told - 1:,} more times")
            when = "" if steps is None else f" at {steps:,} steps"
            parts.append(f"from {before} to {after}{when}")
            n_told = number
        yield f"{run.name}: {name} changed {', then '.join(parts)}."


def _info_columns(groups: Sequence[Group]) -> list[tuple[str, str]]:
    """The prefix and the key of each column of info that some env gave."""
    given = {
        (prefix, column.removeprefix(prefix)): None
        for group in groups
        for run in group.runs
        for column, values in run.metrics.items()
        for prefix in _PHASES
        if column.startswith(prefix) and np.isfinite(values).any()
    }
    return list(given)


def _logged_columns(groups: Sequence[Group]) -> list[str]:
    columns = (each for group in groups for run in group.runs for each in run.metrics.items())
    given = (name for name, values in columns if is_logged(name) and np.isfinite(values).any())
    return list(dict.fromkeys(given))


def _label(key: str) -> str:
    return charts.RATE_LABELS.get(key, key)


def _section(
    group: Group, info: Iterable[tuple[str, str]], allow_import: bool, animation_bytes: int
) -> dict[str, Any]:
    """One config."""
    shown = _shown_run(group)
    state = read_checkpoint(Path(shown.source))
    try:
        episode = describe_episode(agent_of(shown.source, allow_import), animation_bytes)
    except (UsageError, gym.error.DependencyNotInstalled) as error:
        episode = {"missing": str(error)}
    return {
        "name": group.name,
        "env": group.settings["env"],
        "n_runs": len(group.runs),
        "steps": int(shown.metrics["steps"][-1]),
        "planned": group.settings["n_timesteps"],
        "training": _latest(group, "mean_return"),
        "evaluation": _latest(group, "eval_return") + _caveats(group),
        "info": [_latest(group, prefix + key, key in charts.RATE_LABELS) for prefix, key in info],
        "verdict": describe(verdicts_of(group)),
        "shown": shown.name,
        "checkpoint_steps": state["progress"]["steps"],
        "clip": _clip(state, shown.metrics["clip_range"][0]),
        "episode": episode,
    }


def _latest(group: Group, metric: str, is_rate: bool = False) -> str:
    columns = [run.column(metric)[np.isfinite(run.column(metric))] for run in group.runs]
    scores = [column[-1] for column in columns if len(column)]
    write = "{:.0%}".format if is_rate else format_number
    if len(scores) < 2:
        return write(scores[0]) if scores else "-"
    return f"{write(float(np.median(scores)))} ({write(min(scores))} to {write(max(scores))})"


def _caveats(group: Group) -> str:
    """The episodes of the runs' latest evaluations that were not played whole."""
    words = ""
    for column, fate in (EVAL_CUT, "cut before their end"), (EVAL_BAD, "left out for a bad step"):
        latest = (
            run.column(column)[np.isfinite(run.column("eval_return"))][-1:] for run in group.runs
        )
        if count := int(sum(map(np.nansum, latest))):
            words += f", with {count} episodes {fate}"
    return words


def _clip(state: dict[str, Any], first_range: float) -> dict[str, Any] | None:
    if (update := state["last_update"]) is None:
        return None
    ratios, advantages, bound = (
        np.exp(update["log_ratios"].clip(max=20), dtype=float),
        update["advantages"],
        update["clip_range"],
    )
    high = state["config"].get("clip_range_high") or bound
    dual = state["config"].get("dual_clip") or np.inf
    held = np.where(advantages >= 0, ratios > 1 + high, (ratios < 1 - bound) | (ratios > dual))
    return {
        "chart": charts.clip_at_work(ratios, advantages, bound, held, high, dual),
        "held": held.mean(),
        "range": bound,
        "first_range": first_range * (1 - 1e-6),  # the log has seven digits
    }
