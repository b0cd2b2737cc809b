"""Many seeds of one config, each in a run folder of its own, trained in parallel by joblib."""

import copy
import dataclasses
import traceback
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from trustclip.diagnosis.verdict import describe
from trustclip.errors import needs_traceback
from trustclip.formatting import format_number
from trustclip.loop.callbacks.base import Callback, Callbacks, Function
from trustclip.ppo.ranks import Ranks
from trustclip.runs.agents import UserObjects
from trustclip.runs.loop import RunSetup
from trustclip.runs.parallel import as_finished
from trustclip.runs.records.folder import is_free, seed_folder, seed_folders
from trustclip.runs.records.progress import Progress
from trustclip.runs.records.trackers import variables_for_seeds, with_variables
from trustclip.runs.records.verdicts import read_verdicts
from trustclip.runs.signals import StopSignals
from trustclip.runs.training import Outcome, train_to_the_end
from trustclip.settings.run_config import RunConfig


def train_seeds(
    folder: Path,
    config: RunConfig,
    objects: UserObjects,
    progress: Progress,
    jobs: int,
    backend: str,
) -> tuple[list[int], bool]:
    """Train what is missing of each seed. Gives those that failed, and if any was interrupted."""
    # Workers may be on other machines, so a signal reaches them as a file.
    stop = folder.resolve() / ".stop"
    stop.unlink(missing_ok=True)
    task = partial(
        _train_seed, folder.resolve(), config, objects, stop, variables_for_seeds(config)
    )
    scores, failed, interrupted = [], [], False
    with StopSignals(stop.touch):
        for seed, outcome in as_finished(task, list(seed_folders(folder)), jobs, backend):
            if not isinstance(outcome, Outcome):
                progress.say(f"seed {seed} failed: {' '.join(str(outcome).split())}")
                failed.append(seed)
            else:
                progress.say(f"seed {seed} {outcome.summary}")
                interrupted |= outcome.status == "interrupted"
                if outcome.status != "interrupted" and outcome.eval_return is not None:
                    scores.append(outcome.eval_return)
            if progress.reader_left:
                stop.touch()
    stop.unlink(missing_ok=True)
    for line in describe(read_verdicts(folder)):
        progress.say(line)
    if scores:
        mean, low, high = map(format_number, interquartile_mean(sorted(scores)))
        progress.say(
            f"interquartile mean of {len(scores)} seeds: {mean} "
            f"(95% bootstrap interval {low} to {high})"
        )
    return sorted(failed), interrupted


def _train_seed(
    parent: Path,
    config: RunConfig,
    objects: UserObjects,
    stop: Path,
    variables: dict[str, str],
    seed: int,
) -> Outcome | str:
    """The seed's outcome, or what went wrong: one failure must not end the others."""
    folder, config = seed_folder(parent, seed), config.replace(seed=seed)
    try:
        if stop.exists():
            return Outcome("interrupted", None, "interrupted before its turn")
        if (given := Callbacks.of(objects.callback)).objects:
            # With one job, seeds share a process. Each gets its own copies, as it would with more.
            own: list[Callback | Function] = [*copy.deepcopy(given.objects), *given.functions]
            objects = dataclasses.replace(objects, callback=own)
        setup = RunSetup(folder, config, objects, Ranks(), Progress(visible=False), stop.exists)
        with with_variables(variables):
            _, outcome = train_to_the_end(setup, new=is_free(folder))
        if outcome.status == "interrupted" or outcome.signalled:
            stop.touch()  # with one job, the run has taken the signal that was meant for all
        return outcome
    except Exception as error:
        if needs_traceback(error):
            traceback.print_exc()
        return f"{type(error).__name__}: {error}"


def interquartile_mean(scores: Sequence[float]) -> tuple[float, float, float]:
    """The mean of the middle half, and its 95% bootstrap interval (Agarwal et al. 2021)."""
    n, dropped = len(scores), len(scores) // 4
    resampled = np.random.default_rng(0).choice(scores, (10_000, n))
    means = np.sort([scores, *resampled], axis=1)[:, dropped : n - dropped].mean(axis=1)
    low, high = np.percentile(means[1:], [2.5, 97.5])
    return float(means[0]), float(low), float(high)
