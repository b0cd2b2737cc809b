"""A study's folder: what it searches, Optuna's journal, and the locks that share out the work."""

import contextlib
import functools
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import optuna
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend
from optuna.trial import FrozenTrial, TrialState

from trustclip.checkpoints.changes import differences
from trustclip.checkpoints.files import FORMAT_VERSION, write_atomically
from trustclip.errors import UsageError
from trustclip.loop.envs import derived_seed
from trustclip.runs.records.folder import STUDY, is_free
from trustclip.settings.run_config import RunConfig
from trustclip.settings.traits import Trait
from trustclip.settings.yaml_files import dump, read_mapping
from trustclip.tuning.space import Space

JOURNAL, BEST_CONFIG, NAME = "journal.log", "best.yml", "trustclip"
SEARCH, FINAL, TEST = STAGES = "search", "final", "test"
START = 0
"""The number of the trial that has the starting config."""


class Job(NamedTuple):
    """One training run of a trial's settings."""

    trial: int
    stage: str = SEARCH
    repeat: int = 0

    @property
    def key(self) -> str:
        return "-".join(map(str, self))

    def seed(self, study_seed: int) -> int:
        """Trials differ in their seed. Afterwards, all that are compared get the same ones."""
        number = self.trial if self.stage == SEARCH else self.repeat
        return derived_seed(study_seed, STAGES.index(self.stage), number)


class Outcome(NamedTuple):
    """How a job ended."""

    score: float | None
    """Of the last evaluation. None if the run failed."""
    steps: int = 0
    training_seconds: float = 0.0
    pruned: bool = False
    error: str | None = None


class Trial(NamedTuple):
    """One set of settings that a study has tried, and how it did."""

    number: int
    state: str
    """complete, pruned, failed or running."""
    seed: int
    settings: dict[str, Any]
    """Those that the search changes."""
    score: float | None
    error: str | None


class Study:
    """A search's folder. Any processes may have it open, on any machines that share it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self._opening = uuid.uuid4()
        plan = read_mapping(folder / STUDY)
        if type(version := plan.get("format_version")) is int and version > FORMAT_VERSION:
            raise UsageError(f"{folder} has format version {version}: upgrade trustclip")
        if not all(isinstance(plan.get(name), dict) for name in ("start", "space")):
            raise UsageError(f"{folder / STUDY} is not as trustclip wrote it")
        self.start = RunConfig.from_stored(plan["start"])
        self.space = plan["space"]
        self.predates_auto = type(version) is not int or version < 4
        """Then it started from SB3's defaults, and goes on from them."""

    @classmethod
    def begin_or_join(cls, folder: Path, start: RunConfig, space: Space) -> "Study":
        stored_space = {name: each.stored() for name, each in space.items()}
        if not (folder / STUDY).exists() and (
            not is_free(folder) or any((folder / name).exists() for name in (JOURNAL, BEST_CONFIG))
        ):
            raise UsageError(f"{folder} holds other work, not a study: choose another --out")
        with _lock(folder, "study"):
            _drop_torn_line(folder)
            if not (folder / STUDY).exists() or cls(folder)._never_got_going():
                plan = {"start": start.stored(), "space": stored_space}
                write_atomically(folder / STUDY, dump({"format_version": FORMAT_VERSION} | plan))
                (folder / JOURNAL).unlink(missing_ok=True)
            study = cls(folder)
        study._refuse_changes(start, stored_space)
        return study

    def _never_got_going(self) -> bool:
        trials = self.trials()
        return bool(trials) and all(trial.state == "failed" for trial in trials)

    def _refuse_changes(self, start: RunConfig, space: dict[str, Any]) -> None:
        saved, cure = self.start.stored(), "give the same again, or choose another --out"
        # Once an agent has been built, none means false.
        saved["rescale_actions"] = bool(saved["rescale_actions"])
        start = start.replace(rescale_actions=bool(start.rescale_actions))
        for name in differences(saved, start):
            traits = start.traits_of(name)
            if traits & (Trait.SCORES | Trait.NEEDS_GAME) or Trait.NEW_ON_RESUME not in traits:
                raise UsageError(f"the study in {self.folder} has {name}={saved[name]!r}: {cure}")
        for name in [*self.space, *space]:
            if self.space.get(name) != space.get(name):
                how = f"searches {name} in {self.space[name]}" if name in self.space else None
                raise UsageError(
                    f"the study in {self.folder} {how or f'does not search {name}'}: {cure}"
                )

    @property
    def storage(self) -> JournalStorage:
        return _storage(self.folder, self._opening)

    def journal(self, **options: Any) -> optuna.Study:
        return optuna.load_study(study_name=NAME, storage=self.storage, **options)

    def locked(self, name: str = "study", wait: bool = True) -> filelock.BaseFileLock:
        """A lock ends with its process, so whoever is killed leaves its work to the others."""
        return _lock(self.folder, name, wait)

    def trial_id(self, number: int) -> int:
        """Optuna's id of a trial, which is made if it is new."""
        journal = self.journal()
        with self.locked():
            for _ in range(len(journal.get_trials(deepcopy=False)), number + 1):
                journal.ask()
        study_id = self.storage.get_study_id_from_name(NAME)
        return self.storage.get_trial_id_from_study_id_trial_number(study_id, number)

    def trials(self) -> list[Trial]:
        return [self._described(each) for each in self.journal().get_trials(deepcopy=False)]

    def _described(self, trial: FrozenTrial) -> Trial:
        state = "failed" if trial.state == TrialState.FAIL else trial.state.name.lower()
        outcome, seed = _outcome_of(trial) or Outcome(None), Job(trial.number).seed(self.start.seed)
        settings = trial.user_attrs.get("settings", {})
        return Trial(trial.number, state, seed, settings, outcome.score, outcome.error)

    def outcome(self, job: Job) -> Outcome | None:
        """None until the job has ended."""
        if job.stage != SEARCH:
            return (stored := self.read(job.key)) and Outcome(**stored)
        trials = self.journal().get_trials(deepcopy=False)
        return _outcome_of(trials[job.trial]) if job.trial < len(trials) else None

    def record(self, job: Job, outcome: Outcome) -> None:
        if job.stage != SEARCH:
            return self.write(job.key, outcome._asdict())
        trial_id = self.trial_id(job.trial)
        self.storage.set_trial_user_attr(trial_id, "outcome", outcome._asdict())
        if outcome.score is None:
            self.storage.set_trial_state_values(trial_id, TrialState.FAIL)
        else:
            state = TrialState.PRUNED if outcome.pruned else TrialState.COMPLETE
            self.storage.set_trial_state_values(trial_id, state, [outcome.score])

    def read(self, key: str) -> Any:
        return self.journal().user_attrs.get(key)

    def write(self, key: str, value: Any) -> None:
        self.journal().set_user_attr(key, value)


def _outcome_of(trial: FrozenTrial) -> Outcome | None:
    return Outcome(**trial.user_attrs["outcome"]) if trial.state.is_finished() else None


def _lock(folder: Path, name: str, wait: bool = True) -> filelock.BaseFileLock:
    return filelock.FileLock(folder / ".locks" / name, blocking=wait, poll_interval=0.005)


@functools.lru_cache(maxsize=4)
def _storage(folder: Path, _opening: uuid.UUID) -> JournalStorage:
    """A worker reads the journal once for each opening, and from then on only what is new."""
    path = folder / JOURNAL
    # Optuna's own lock would outlive a killed process by 30 s.
    backend = JournalFileBackend(str(path), _lock(folder, "journal"))  # type: ignore[arg-type]
    try:
        storage = JournalStorage(backend)
    except (ValueError, LookupError, TypeError) as error:
        raise UsageError(f"{path} is damaged: {error!r:.200}") from error
    if not storage.get_all_studies():
        with contextlib.suppress(optuna.exceptions.DuplicatedStudyError), quiet_optuna():
            storage.create_new_study([optuna.study.StudyDirection.MAXIMIZE], NAME)
    return storage


@contextlib.contextmanager
def quiet_optuna() -> Iterator[None]:
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(before)


def _drop_torn_line(folder: Path) -> None:
    """A full disk or a crash may leave half a line, and the next would be glued to it."""
    journal = folder / JOURNAL
    with (
        _lock(folder, "journal"),
        contextlib.suppress(FileNotFoundError),
        journal.open("r+b") as file,
    ):
        file.truncate(file.read().rfind(b"\n") + 1)
