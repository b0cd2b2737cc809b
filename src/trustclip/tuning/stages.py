"""A search from start to end: the trials, the finals that choose a winner, and its test."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from trustclip.checkpoints.files import write_atomically
from trustclip.errors import UsageError
from trustclip.formatting import format_number
from trustclip.runs.parallel import as_finished
from trustclip.runs.records.progress import Progress
from trustclip.settings.config import PPOConfig
from trustclip.settings.run_config import RunConfig
from trustclip.settings.traits import Trait
from trustclip.settings.yaml_files import dump
from trustclip.tuning.jobs import Worker
from trustclip.tuning.study import BEST_CONFIG, FINAL, SEARCH, START, TEST, Job, Outcome, Trial
from trustclip.tuning.verdict import Scores, Verdict, choose


@dataclass(frozen=True)
class Tuned:
    """What `tune` gives: the winning settings, and the evidence for them."""

    folder: Path
    config: PPOConfig
    """The winner's settings."""
    verdict: Verdict
    trials: list[Trial]

    def __fspath__(self) -> str:
        return str(self.folder)


class Stages:
    """Runs a search's three stages, and shares out their jobs."""

    def __init__(self, worker: Worker, jobs: int, progress: Progress) -> None:
        self._worker = worker
        self._study = worker.study
        self._jobs = jobs
        self._progress = progress

    def run(self, n_trials: int, n_finalists: int, final_seeds: int, test_seeds: int) -> Tuned:
        trials = self._search(n_trials)
        candidates = [each for each in trials if each.state == "complete" and each.number != START]
        best = sorted(candidates, key=lambda each: each.score or 0.0, reverse=True)[:n_finalists]
        finals = self._repeat([START, *(each.number for each in best)], FINAL, final_seeds)
        winner = choose(finals)
        tests = self._repeat([*{START, winner}], TEST, test_seeds)

        verdict = Verdict(winner, finals, tests[winner], tests[START])
        config = self._worker.config_of(winner)
        with self._study.locked():
            write_atomically(self._study.folder / BEST_CONFIG, _as_config_file(config))
            verdict.save(self._study)
        for sentence in verdict.sentences():
            self._progress.say(sentence)
        return Tuned(self._study.folder, config.algorithm(), verdict, trials)

    def _search(self, n_trials: int) -> list[Trial]:
        before = self._study.trials()
        n_trials = max(n_trials, len(before))
        if n_ended := sum(each.state != "running" for each in before):
            more = ": for more, raise --trials" if n_ended == n_trials else ""
            self._progress.say(f"{n_ended} of {n_trials} trials have ended already{more}")
        self._finish([Job(number) for number in range(n_trials)])
        trials = self._study.trials()[:n_trials]
        if all(each.state == "failed" for each in trials):
            raise UsageError(f"all {n_trials} trials failed, the first with {trials[0].error}")
        return trials

    def _repeat(self, trials: Sequence[int], stage: str, n_seeds: int) -> dict[int, Scores]:
        purpose = "to choose the winner" if stage == FINAL else "to measure the winner"
        self._progress.say(f"training on new seeds, {purpose}")
        jobs = {trial: [Job(trial, stage, at) for at in range(n_seeds)] for trial in trials}
        outcomes = self._finish([job for each in jobs.values() for job in each])
        return {trial: [outcomes[job].score for job in jobs[trial]] for trial in trials}

    def _finish(self, jobs: Sequence[Job]) -> dict[Job, Outcome]:
        """First do the jobs that nobody else has claimed, and then wait for the others."""
        outcomes = {job: found for job in jobs if (found := self._study.outcome(job))}
        for wait in False, True:
            task, left = partial(self._worker.do, wait=wait), [j for j in jobs if j not in outcomes]
            for job, result in as_finished(task, left, self._jobs):
                if result is not None:
                    outcomes[job] = self._recorded(job, result)
                    self._progress.say(self._describe(job, outcomes[job]))
                if self._progress.reader_left:
                    raise KeyboardInterrupt
        return outcomes

    def _recorded(self, job: Job, result: Outcome | ChildProcessError) -> Outcome:
        """A worker that died could not say so itself."""
        if isinstance(result, Outcome):
            return result
        with self._study.locked(job.key):
            if (outcome := self._study.outcome(job)) is None:
                self._study.record(job, outcome := Outcome(None, error=str(result)))
            return outcome

    def _describe(self, job: Job, outcome: Outcome) -> str:
        name = f"trial {job.trial}{' (the starting config)' * (job.trial == START)}"
        if job.stage != SEARCH:
            name = f"  {name}, seed {job.seed(self._worker.start.seed)}"
        if outcome.score is None:
            return f"{name} failed: {outcome.error}"
        pruned = f", pruned at {outcome.steps:,} steps" * outcome.pruned
        return f"{name}: {format_number(outcome.score)}{pruned}"


def _as_config_file(config: RunConfig) -> bytes:
    """Every setting of the agent, since `train` would fill a gap from the env's preset."""
    stored = config.stored()
    starts = [name for name in config.names_with(Trait.STARTS) if stored[name]]
    names = [*config.names_with(Trait.SCORES), *starts, *PPOConfig.model_fields]
    return dump({name: stored[name] for name in names})
