"""`trustclip train` and `trustclip resume`."""

import argparse
import itertools
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from trustclip.agent.ppo import modules_named
from trustclip.cli.main import Parser
from trustclip.cli.progress import Progress
from trustclip.cli.settings import add_setting_flags, parse_seeds, resolve
from trustclip.errors import UsageError
from trustclip.ppo.ranks import Ranks, launched_ranks
from trustclip.runs.run import (
    SEEDS,
    Outcome,
    Run,
    new_agent,
    read_config,
    refuse_existing,
    write_config,
)
from trustclip.settings.config import RunConfig

_INTERRUPTED = 130


def _add_parallel_flags(parser: Parser) -> None:
    parser.add_argument(
        "--jobs", type=int, metavar="N", help="seeds at a time (default: one a core)"
    )
    parser.add_argument(
        "--backend", choices=["loky", "ray"], help="where seeds run (default: loky, this machine)"
    )


def train_command(parser: Parser, arguments: Sequence[str]) -> int:
    parser.usage = "%(prog)s ENV [--steps N] [--seed S] [--out RUN] [--config FILE] [settings]"
    parser.add_argument(
        "env", metavar="ENV", help="a Gymnasium id, or module:Id to import it first"
    )
    parser.add_argument(
        "--out", type=Path, metavar="RUN", help="the run folder (default: runs/ENV-N)"
    )
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="YAML settings; flags override them"
    )
    parser.add_argument("--no-preset", action="store_true", help="start from the defaults")
    parser.add_argument("--seeds", metavar="0-9", help="train each of these seeds, in parallel")
    _add_parallel_flags(parser)
    parser.add_allow_import()
    add_setting_flags(parser)
    options = parser.parse_all(arguments)
    config, from_preset = resolve(options)
    seeds = None if options.seeds is None else parse_seeds(options.seeds)
    if seeds and "seed" in options:
        raise UsageError("give --seed or --seeds, not both")

    folder = options.out or _free_folder(config.env)
    with launched_ranks() as ranks:
        _check_parallel_flags(options, bool(seeds), ranks)
        if ranks.rank == 0:
            refuse_existing(folder)
            origin = f"the preset for {config.env}" if from_preset else "the default settings"
            print(f"training in {folder}, starting from {origin}", flush=True)
        if not seeds:
            return _train_one(folder, config, ranks, new=True)
        from trustclip.runs.seeds import write_seeds

        new_agent(config, ranks)
        write_seeds(folder, config, seeds)
        return _train_many(folder, config, options)


def resume_command(parser: Parser, arguments: Sequence[str]) -> int:
    parser.add_run("a run folder, or a folder of seeds")
    parser.add_argument(
        "--steps", metavar="N", help="a new total of steps; schedules stretch to it"
    )
    _add_parallel_flags(parser)
    options = parser.parse_all(arguments)
    folder, many = options.run, (options.run / SEEDS).exists()
    config = read_config(folder, options.allow_import)
    with launched_ranks() as ranks:
        _check_parallel_flags(options, many, ranks)
        if options.steps:
            config = RunConfig.checked(config.model_dump() | {"n_timesteps": options.steps})
        if options.steps and many:
            write_config(folder, config)
        return (
            _train_many(folder, config, options)
            if many
            else _train_one(folder, config, ranks, new=False)
        )


def _check_parallel_flags(options: argparse.Namespace, many: bool, ranks: Ranks) -> None:
    if many and ranks.size > 1:
        raise UsageError("torchrun trains one seed on several ranks; --seeds does not need it")
    if not many and (options.jobs is not None or options.backend):
        raise UsageError("--jobs and --backend apply only to several seeds")
    if options.jobs is not None and options.jobs < 1:
        raise UsageError(f"--jobs must be at least 1, not {options.jobs}")


def _free_folder(env: str) -> Path:
    stem = re.sub(r"[^\w.-]+", "-", env)
    return next(
        path for n in itertools.count(1) if not (path := Path("runs", f"{stem}-{n}")).exists()
    )


def _describe(outcome: Outcome, config: RunConfig) -> str:
    text = f"{outcome.status} at {outcome.steps:,} steps"
    if outcome.eval_return is None:
        return text
    return f"{text}: mean return {outcome.eval_return:.2f} over {config.eval_episodes} episodes"


def _resume_hint(folder: Path, config: RunConfig) -> str:
    flag = " --allow-import" if modules_named(config.env, config) else ""
    return f"to carry on: trustclip resume {shlex.quote(str(folder))}{flag}"


def _train_one(folder: Path, config: RunConfig, ranks: Ranks, new: bool) -> int:
    if ranks.rank > 0:
        outcome = Run(folder, config, ranks).train(new)
    else:
        with Progress(config.n_timesteps) as progress:
            outcome = Run(folder, config, ranks, progress.show).train(new)
        print(_describe(outcome, config))
        if outcome.status == "interrupted":
            print(f"saved; {_resume_hint(folder, config)}")
    return _INTERRUPTED if outcome.status == "interrupted" else 0


def _train_many(folder: Path, config: RunConfig, options: argparse.Namespace) -> int:
    from trustclip.runs.seeds import interquartile_mean, train_seeds

    scores, status = [], 0
    for seed, outcome in train_seeds(folder, config, options.jobs or -1, options.backend or "loky"):
        if isinstance(outcome, str):
            print(f"seed {seed} failed: {' '.join(outcome.split())}", flush=True)
            status = status or 1
            continue
        print(f"seed {seed} {_describe(outcome, config)}", flush=True)
        if outcome.status == "interrupted":
            status = _INTERRUPTED
        elif outcome.eval_return is not None:
            scores.append(outcome.eval_return)
    if scores:
        mean, low, high = interquartile_mean(sorted(scores))
        print(
            f"interquartile mean of {len(scores)} seeds: {mean:.2f} "
            f"(95% bootstrap interval {low:.2f} to {high:.2f})"
        )
    if status:
        print(f"some seeds are unfinished; {_resume_hint(folder, config)}")
    return status
