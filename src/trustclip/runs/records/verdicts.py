"""`verdict.json`: the baselines of a run's closing evaluation, and its advice."""

from pathlib import Path

from pydantic import ValidationError

from trustclip.checkpoints.files import write_atomically
from trustclip.diagnosis.verdict import Verdict
from trustclip.errors import UsageError
from trustclip.runs.records.folder import SEEDS, seed_folders

VERDICT = "verdict.json"


def write_verdict(folder: Path, verdict: Verdict) -> None:
    write_atomically(folder / VERDICT, verdict.model_dump_json(indent=2).encode())


def read_verdicts(folder: Path) -> list[Verdict]:
    """That of a run, or those of a folder's seeds. A run that was not judged has none."""
    if (folder / SEEDS).exists():
        return [each for seed in seed_folders(folder).values() for each in _read(seed / VERDICT)]
    return _read(folder / VERDICT)


def _read(path: Path) -> list[Verdict]:
    try:
        return [Verdict.model_validate_json(path.read_bytes())] if path.exists() else []
    except ValidationError as error:
        raise UsageError(f"{path} is damaged: delete it") from error
