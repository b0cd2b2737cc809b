"""Many seeds of one config, each in a run folder of its own, trained in parallel by joblib."""

from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor
from pathlib import Path
from typing import Any

import joblib
import numpy as np

from trustclip.agent.checkpoint import write_atomically
from trustclip.errors import UsageError, require_extra
from trustclip.ppo.ranks import Ranks
from trustclip.runs.run import CONFIG, SEEDS, Outcome, Run, on_stop_signal, write_config
from trustclip.settings.config import RunConfig
from trustclip.settings.yaml_files import dump, read_mapping


def write_seeds(folder: Path, config: RunConfig, seeds: Sequence[int]) -> None:
    write_config(folder, config)
    write_atomically(folder / SEEDS, dump({"seeds": list(seeds)}))


def seed_folders(folder: Path) -> dict[int, Path]:
    seeds = read_mapping(folder / SEEDS).get("seeds")
    if not (isinstance(seeds, list) and all(type(seed) is int and seed >= 0 for seed in seeds)):
        raise UsageError(f"{folder / SEEDS} must hold 'seeds:' and a list of whole numbers")
    return {seed: folder / f"seed-{seed}" for seed in seeds}


def _train_seed(folder: Path, config: RunConfig, stop: Path) -> tuple[int, Outcome | str]:
    """The seed and its outcome, or what went wrong: one failure must not end the others."""
    try:
        if stop.exists():
            return config.seed, Outcome("interrupted", 0, None)
        run = Run(folder, config, Ranks(), should_stop=stop.exists)
        outcome = run.train(new=not (folder / CONFIG).exists())
        if outcome.status == "interrupted":
            stop.touch()  # with one job, the run has taken the signal that was meant for all
        return config.seed, outcome
    except Exception as error:
        return config.seed, f"{type(error).__name__}: {error}"


def train_seeds(
    folder: Path, config: RunConfig, jobs: int, backend: str
) -> Iterator[tuple[int, Outcome | str]]:
    """Train what is missing of each seed, and give the results as they come."""
    # Workers may be on other machines, so a signal reaches them as a file.
    stop = folder.resolve() / ".stop"
    stop.unlink(missing_ok=True)
    pending = {
        seed: joblib.delayed(_train_seed)(each, config.model_copy(update={"seed": seed}), stop)
        for seed, each in seed_folders(folder.resolve()).items()
    }
    with on_stop_signal(stop.touch):
        try:
            for seed, outcome in _in_parallel(list(pending.values()), jobs, backend):
                del pending[seed]
                yield seed, outcome
        except BrokenExecutor:
            # A worker that dies takes its pool with it. Alone, each seed can only lose itself.
            for seed, task in pending.items():
                try:
                    yield from _in_parallel([task], 2, backend)
                except BrokenExecutor:
                    yield seed, "its process died"
    stop.unlink(missing_ok=True)


def _in_parallel(tasks: list[Any], jobs: int, backend: str) -> Any:
    if backend != "ray":
        return joblib.Parallel(jobs, backend, batch_size=1, return_as="generator_unordered")(tasks)
    require_extra("ray", "The Ray back end", "ray")
    from ray.util.joblib import register_ray

    register_ray()
    with joblib.parallel_config(backend="ray"):
        return joblib.Parallel(jobs, batch_size=1)(tasks)


def interquartile_mean(scores: Sequence[float]) -> tuple[float, float, float]:
    """The mean of the middle half, and its 95% bootstrap interval (Agarwal et al. 2021)."""
    n, dropped = len(scores), len(scores) // 4
    resampled = np.random.default_rng(0).choice(scores, (10_000, n))
    means = np.sort([scores, *resampled], axis=1)[:, dropped : n - dropped].mean(axis=1)
    low, high = np.percentile(means[1:], [2.5, 97.5])
    return float(means[0]), float(low), float(high)
