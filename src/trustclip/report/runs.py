"""Finds runs, and groups those that differ only in their seed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from trustclip.backends.tensors import Array
from trustclip.checkpoints.files import read_checkpoint
from trustclip.errors import UsageError
from trustclip.runs.records.folder import SEEDS, read_config, seed_folders
from trustclip.runs.records.logs import METRICS, read_metrics
from trustclip.runs.records.paths import Anchored
from trustclip.runs.run import Run
from trustclip.settings.config import PPOConfig
from trustclip.settings.run_config import RunConfig
from trustclip.settings.traits import Trait

_DEFINING = ("env", "n_timesteps", *RunConfig.names_with(Trait.STARTS), *PPOConfig.model_fields)


@dataclass(frozen=True)
class LoggedRun:
    """One seed's settings and log, as the report shows them."""

    source: str | PathLike[str]
    """Its folder, or a `Run`, which may know an env that no file can name."""
    name: str
    config: RunConfig
    """As it is now, with what callbacks have changed."""
    metrics: dict[str, Array]
    first_config: RunConfig
    """Without what callbacks have changed."""
    changes: dict[str, list[Any]]
    """See `CallbackSnapshot.changes`."""

    def column(self, name: str) -> Array:
        """Runs may have logged different info keys."""
        return self.metrics.get(name, self.metrics["steps"] * math.nan)


@dataclass(frozen=True)
class Group:
    """Runs that the report shows as one, such as the seeds of an experiment."""

    name: str
    runs: list[LoggedRun]
    settings: dict[str, Any]
    """Those that its runs share, before any callback changed them."""


def _with_changes(
    source: str | PathLike[str], name: str, config: RunConfig, metrics: dict[str, Array]
) -> LoggedRun:
    try:
        state = read_checkpoint(Path(source))
    except UsageError:  # a seed's log is worth showing without it
        state = {}
    steered = state.get("callbacks", {"changed_from": {}, "changes": {}})
    now = config
    if steered["changed_from"]:
        saved = PPOConfig.from_stored(state["config"])
        now = config.replace(**{each: getattr(saved, each) for each in steered["changed_from"]})
    return LoggedRun(source, name, now, metrics, config, steered["changes"])


def _load(sources: Sequence[str | PathLike[str]]) -> list[tuple[str, LoggedRun]]:
    """Each run that has logged something, with the name of the path that led to it."""
    found: dict[Path, tuple[str, LoggedRun]] = {}
    names = [Path(source).resolve().name for source in sources]
    for source, short in zip(sources, names, strict=True):
        path = Path(source)
        label = short if names.count(short) == 1 else str(path)
        many = (path / SEEDS).exists()
        for folder in seed_folders(path).values() if many else [path]:
            if many and not (folder / METRICS).exists():
                continue
            config = read_config(folder, allow_import=True)  # only read here, never imported
            if (folder / METRICS).exists() and len((metrics := read_metrics(folder))["steps"]):
                name = f"{label}/{folder.name}" if many else label
                own = source if isinstance(source, Run) and not many else Anchored(folder)
                found[folder.resolve()] = label, _with_changes(own, name, config, metrics)
    if not found:
        raise UsageError("nothing to report yet: no run has finished an iteration")
    return list(found.values())


def load_groups(paths: Sequence[str | PathLike[str]]) -> list[Group]:
    groups: list[Group] = []
    for label, run in _load(paths):
        stored = run.first_config.stored()
        settings = {name: stored[name] for name in _DEFINING}
        # Two functions or two envs without an id look alike in a file, and so do two callbacks.
        # For those, only seeds are trusted.
        known = run.config.env is not None and run.first_config.is_storable()
        same = next(
            (
                each
                for each in groups
                if each.settings == settings
                and (each.name == label or (known and not (run.changes or each.runs[0].changes)))
            ),
            None,
        )
        if same is None:
            groups.append(Group(label, [run], settings))
        else:
            same.runs.append(run)
    return groups
