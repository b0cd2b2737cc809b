"""Finds runs, and groups those that differ only in their seed."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trustclip.backends.tensors import Array
from trustclip.errors import UsageError
from trustclip.runs.folder import SEEDS, read_config, seed_folders
from trustclip.runs.logs import METRICS, read_metrics
from trustclip.settings.config import PPOConfig, RunConfig


@dataclass(frozen=True)
class LoggedRun:
    folder: Path
    name: str
    config: RunConfig
    metrics: dict[str, Array]


@dataclass(frozen=True)
class Group:
    name: str
    runs: list[LoggedRun]
    settings: dict[str, Any]


def _load(paths: Sequence[Path]) -> list[tuple[str, LoggedRun]]:
    """Each run that has logged something, with the name of the path that led to it."""
    found: dict[Path, tuple[str, LoggedRun]] = {}
    names = [path.resolve().name for path in paths]
    for path, short in zip(paths, names, strict=True):
        label = short if names.count(short) == 1 else str(path)
        many = (path / SEEDS).exists()
        for folder in seed_folders(path).values() if many else [path]:
            if many and not (folder / METRICS).exists():
                continue
            config = read_config(folder, allow_import=True)  # only read here, never imported
            if (folder / METRICS).exists() and len((metrics := read_metrics(folder))["steps"]):
                name = f"{label}/{folder.name}" if many else label
                found[folder.resolve()] = label, LoggedRun(folder, name, config, metrics)
    if not found:
        raise UsageError("nothing to report yet: no run has finished an iteration")
    return list(found.values())


def load_groups(paths: Sequence[Path]) -> list[Group]:
    groups: list[Group] = []
    for label, run in _load(paths):
        settings = run.config.model_dump(include={"env", "n_timesteps", *PPOConfig.model_fields})
        same = next((group for group in groups if group.settings == settings), None)
        if same is None:
            groups.append(Group(label, [run], settings))
        else:
            same.runs.append(run)
    return groups
