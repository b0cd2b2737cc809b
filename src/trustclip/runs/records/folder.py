"""The files of a run folder, and who may write to it."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import filelock

from trustclip.checkpoints.files import (
    BEST,
    GOOD,
    LAST,
    newest,
    pending_name,
    read_checkpoint,
    write_atomically,
)
from trustclip.checkpoints.imports import modules_named, refuse_imports
from trustclip.errors import UsageError
from trustclip.runs.records.held_files import move_into_place
from trustclip.runs.records.logs import METRICS, has_rows
from trustclip.settings.run_config import RunConfig
from trustclip.settings.yaml_files import dump, read_mapping

CONFIG, SEEDS, STUDY = "config.yml", "seeds.yml", "study.yml"
_KEPT = "checkpoints"
_FILES = CONFIG, LAST, BEST, GOOD, SEEDS, METRICS


def is_free(folder: Path) -> bool:
    """Whether a new run would overwrite nothing, or only a run that finished no iteration."""
    found = {name for name in _FILES if (folder / name).exists()}
    if found == {CONFIG, SEEDS}:
        return all(map(is_free, seed_folders(folder).values()))
    if METRICS in found and not has_rows(folder):
        saved = (read_checkpoint(folder / name) for name in found & {LAST, BEST, GOOD})
        return not any(state["progress"]["iteration"] for state in saved)
    return not found


def refuse_existing(folder: Path) -> None:
    if not is_free(folder):
        raise UsageError(f"{folder} already holds a run: resume it, or choose another --out")


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Be the only process that trains in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(folder.absolute() / ".lock", blocking=False).acquire()
    except filelock.Timeout as error:
        raise UsageError(f"another process is training in {folder}") from error
    with held:
        try:
            yield
        finally:
            for name in _FILES:
                move_into_place(folder / name)


def begin_run(folder: Path, config: RunConfig, seeds: list[int] | None = None) -> None:
    """Write the first files, in place of those of a run that never got going."""
    refuse_existing(folder)
    for name in _FILES:
        (folder / name).unlink(missing_ok=True)
        pending_name(folder / name).unlink(missing_ok=True)
    if seeds is None:
        (folder / METRICS).touch()  # an empty log tells our config.yml from a user's own
    write_config(folder, config)
    if seeds is not None:
        write_atomically(folder / SEEDS, dump({"seeds": seeds}))


def write_config(folder: Path, config: RunConfig) -> None:
    write_atomically(folder / CONFIG, dump({"env": config.env} | config.stored()))


def read_config(folder: Path, allow_import: bool) -> RunConfig:
    if not (folder / CONFIG).is_file():
        if (folder / STUDY).exists():
            raise UsageError(f"{folder} holds a study, not a run: to carry on with it, tune again")
        raise UsageError(f"{folder} is not a run folder: it has no {CONFIG}")
    config = RunConfig.from_stored(read_mapping(folder / CONFIG))
    refuse_imports([] if allow_import else modules_named(config.env, config), folder / CONFIG)
    return config


def seed_folders(folder: Path) -> dict[int, Path]:
    seeds = read_mapping(folder / SEEDS).get("seeds")
    if not (isinstance(seeds, list) and all(type(seed) is int and seed >= 0 for seed in seeds)):
        raise UsageError(f"{folder / SEEDS} must hold 'seeds:' and a list of whole numbers")
    return {seed: seed_folder(folder, seed) for seed in seeds}


def seed_folder(parent: Path, seed: int) -> Path:
    return parent / f"seed-{seed}"


def one_run(path: Path) -> Path:
    if (path / SEEDS).exists():
        raise UsageError(f"{path} holds several seeds: name one of its seed-N folders")
    return path


def keep_checkpoint(folder: Path, steps: int, how_many: int) -> None:
    """Copy the last checkpoint to `checkpoints/`, and delete the oldest copies."""
    (kept := folder / _KEPT).mkdir(exist_ok=True)
    write_atomically(kept / f"step-{steps}.safetensors", newest(folder / LAST).read_bytes())
    matches = (re.fullmatch(r"step-(\d+)\.safetensors", path.name) for path in kept.iterdir())
    # Copies with more steps are from before the run was set back, and are not this run's to drop.
    so_far = sorted(
        (int(match[1]), match[0]) for match in matches if match and int(match[1]) <= steps
    )
    for _, name in so_far[:-how_many]:
        with contextlib.suppress(PermissionError):  # it is held open, and goes at a later save
            (kept / name).unlink()
