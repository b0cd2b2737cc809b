"""How a report's configs stand: against each other, and against baselines."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym

from trustclip.diagnosis.tournament import Tournament
from trustclip.diagnosis.verdict import Verdict, baseline_scores, label
from trustclip.errors import UsageError
from trustclip.report import charts
from trustclip.report.runs import Group
from trustclip.runs.comparing import compare_sides
from trustclip.runs.records.verdicts import read_verdicts

_OF_THE_ENV = ("env", "env_kwargs", "env_wrapper")


def compared(groups: Sequence[Group], allow_import: bool) -> dict[str, Any]:
    """What `compare` says, on as many episodes as an evaluation has, since an env may be slow."""
    episodes = min(run.config.eval_episodes for group in groups for run in group.runs)
    if len(groups) < 2 or episodes < 2:
        return {}
    # A run that was repeated with its seed is no new evidence.
    sides = [(x.name, [*{run.config.seed: run.source for run in x.runs}.values()]) for x in groups]
    try:
        result = compare_sides(sides, episodes, None, {}, allow_import)
    except (UsageError, gym.error.DependencyNotInstalled) as error:
        return {"missing": str(error)}
    shown = {"episodes": episodes, "scores": result.scores(), "verdict": result.verdict()}
    if isinstance(result, Tournament):
        chart = charts.ratings(result.ratings, [group.name for group in groups])
        shown |= {"ratings": chart, "cross_table": result.cross_table}
    return shown


def verdicts_of(*groups: Group) -> list[Verdict]:
    return [each for x in groups for run in x.runs for each in read_verdicts(Path(run.source))]


def common_baselines(groups: Sequence[Group]) -> dict[str, float]:
    """Each baseline's score by its label, unless the configs have different envs."""
    first, *others = ([group.settings[name] for name in _OF_THE_ENV] for group in groups)
    if any(each != first for each in others):
        return {}
    return {label(name): score for name, score in baseline_scores(verdicts_of(*groups)).items()}
