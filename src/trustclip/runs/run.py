"""`train` and `Run`: all that the `train` and `resume` commands do."""

import contextlib
import dataclasses
import operator
import shlex
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

from trustclip.agent.ppo import PPO
from trustclip.backends.tensors import Array
from trustclip.checkpoints.changes import for_all_groups
from trustclip.checkpoints.imports import modules_named, refuse_imports, register_env
from trustclip.diagnosis.actors import Rule
from trustclip.diagnosis.verdict import baseline_scores, describe
from trustclip.envs.sources.source import EnvLike
from trustclip.errors import UsageError
from trustclip.loop.callbacks.base import CallbackLike, Callbacks
from trustclip.ppo.ranks import Ranks, launched_ranks
from trustclip.recipes.auto import Auto
from trustclip.runs.agents import UserObjects, new_agent, refuse_changes
from trustclip.runs.configure import AUTO, as_settings, configure
from trustclip.runs.loop import RunSetup
from trustclip.runs.records.folder import (
    CONFIG,
    SEEDS,
    claimed,
    one_run,
    read_config,
    refuse_existing,
    write_config,
)
from trustclip.runs.records.logs import read_metrics
from trustclip.runs.records.paths import Anchored, new_folder
from trustclip.runs.records.progress import Progress
from trustclip.runs.records.trackers import anchored_variables, with_variables
from trustclip.runs.records.verdicts import read_verdicts
from trustclip.runs.starts import (
    TEACHER,
    begin_run_of,
    check_demonstrations,
    copy_of_module,
    env_function_of,
    say_groups,
)
from trustclip.runs.training import train_to_the_end
from trustclip.settings.config import PPOConfig
from trustclip.settings.run_config import RunConfig

Backend = Literal["loky", "ray"]


def train(
    env: EnvLike | None = None,
    config: PPOConfig | str | PathLike[str] | None = None,
    *,
    steps: int | None = None,
    out: str | PathLike[str] | None = None,
    start_from: PPO | str | PathLike[str] | None = None,
    vec_normalize: Any = None,
    teacher: PPO | str | PathLike[str] | None = None,
    policy: Any = None,
    eval_env: EnvLike | None = None,
    callback: CallbackLike | None = None,
    baselines: Mapping[str, Rule] | None = None,
    progress: bool = True,
    preset: bool | str = True,
    section: str | None = None,
    seeds: Iterable[int] | None = None,
    jobs: int | None = None,
    backend: Backend | None = None,
    allow_import: bool = False,
    **settings: Any,
) -> "Run":
    """Train in a new run folder, with logs, evaluations and checkpoints: see `docs/runs.md`.

    After Ctrl-C, SIGTERM or SIGHUP, this saves the run and raises KeyboardInterrupt.

    Args:
        env: an id, a function that makes an env, or a ready env. None is that of `start_from`.
        config: a `PPOConfig`, or a YAML file. A file, or None, starts from the env's preset, or
            from "auto" if it has none: see `docs/auto.md`.
        out: the run folder. None is runs/ENV-N.
        start_from: an agent, a run or a checkpoint: its weights, normalisers and settings.
        vec_normalize: if that is SB3's `.zip`, its `VecNormalize`, or {"mean": ..., "var": ...}.
            False says that its observations were not normalised.
        teacher: an agent, a run or a checkpoint. For `teacher_steps`, the new agent learns what
            that would have done in its place, and PPO then goes on: see `docs/teachers.md`.
        policy: a `torch.nn.Module`, or the setting of that name.
        eval_env: the env of evaluations, if it is not one like `env`.
        callback: a `Callback`, a function or a list of those. A function is given the `Metrics`
            of each iteration, and stops the run by returning False.
        baselines: your own functions of the observation, by name. They play the closing
            evaluation's episodes, as random play and the best constant action do.
        progress: False prints nothing.
        preset: False starts from SB3's defaults, and a name, such as "auto", from that preset.
        section: the file's section to read, if it is not the env's own.
        seeds: trains each in a folder of its own, `jobs` at a time, on `backend`.
        allow_import: whether modules that files name may be imported.
        settings: any of the agent's or the run's, such as `eval_every`. They override `config`.

    Returns:
        The `Run`, with its `agent`, `metrics`, `baselines`, `advice` and `folder`.
    """
    place = Anchored("runs" if out is None else out)
    keywords = as_settings(settings, steps, policy)
    agent, module = None, None if isinstance(policy, str) else policy
    if isinstance(start_from, PPO):
        agent, env = start_from, env_function_of(start_from) if env is None else env
        module = copy_of_module(agent) if module is None else module
    elif start_from is not None:
        keywords["start_from"] = start_from
    held_teacher = teacher if isinstance(teacher, PPO) else None
    if teacher is not None:
        keywords["teacher"] = TEACHER if held_teacher else teacher  # the run keeps such a file
    chosen = None if seeds is None else _checked_seeds(seeds, keywords)
    run_config, origin = configure(env, config, keywords, section, preset, allow_import, agent)
    if vec_normalize is not None and (agent or not run_config.start_from):
        raise UsageError("vec_normalize= needs SB3's .zip as start_from=")
    objects = UserObjects(
        env, module, eval_env, callback, baselines, held_teacher, agent, vec_normalize
    )
    name = run_config.env or getattr(env, "__name__", type(env).__name__)

    with launched_ranks() as ranks, contextlib.ExitStack() as stack:
        _check_parallel(chosen is not None, run_config, objects, jobs, backend, ranks)
        stack.enter_context(with_variables(anchored_variables(run_config)))
        if out is None:
            made = stack.enter_context(new_folder(place, name)) if ranks.rank == 0 else None
            place = ranks.gather(made)[0]
        run = Run.__new__(Run)
        run._folder = place
        run._allow_import = True
        shown = Progress(visible=progress and ranks.rank == 0)
        refuse_existing(run.folder)
        ranks.gather(None)  # every rank has looked at the folder before one writes to it
        shown.say(f"training in {run.folder}, starting from {origin}")
        if origin == AUTO:
            objects = dataclasses.replace(objects, recipe=Auto(shown.say))
        if chosen is None:
            return run._train_one(run_config, objects, ranks, shown, new=True)
        (trial := new_agent(run_config, objects, ranks)).close()  # one error, not one for each seed
        check_demonstrations(trial, run_config)
        say_groups(trial, shown)
        run_config = run_config.replace(**trial.config.explicit())
        with claimed(run.folder):
            run_config = begin_run_of(trial, run.folder, run_config, objects, chosen)
            objects = dataclasses.replace(
                objects, teacher=None, start=None, vec_normalize=None, recipe=None
            )
            return run._train_many(run_config, objects, shown, jobs, backend)


class Run:
    """A run folder, or a folder of seeds, to read or to resume. `train` gives one.

    Args:
        folder: its path.
        allow_import: whether modules that the folder's files name may be imported.
    """

    _agent: PPO | None = None

    def __init__(self, folder: str | PathLike[str], *, allow_import: bool = False) -> None:
        self._folder = Anchored(folder)
        self._allow_import = allow_import
        read_config(self.folder, allow_import=True)  # only read here, never imported

    @property
    def folder(self) -> Path:
        """The path as it was given, or an absolute one if the working directory has changed."""
        return Path(self._folder)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def agent(self) -> PPO:
        """The agent that has just trained, or else that of the last checkpoint."""
        self._agent = agent_of(self, self._allow_import)
        return self._agent

    @property
    def metrics(self) -> dict[str, Array]:
        """Each column of `metrics.csv` as it is now, with NaN for unknown values."""
        return read_metrics(one_run(self.folder))

    @property
    def baselines(self) -> dict[str, float]:
        """The mean returns of "random", "constant" and your own, in the closing evaluation.

        One that was left out has no entry. A folder of seeds gives the means over them.
        """
        return baseline_scores(read_verdicts(self.folder))

    @property
    def advice(self) -> list[str]:
        """What to try, if the baselines show that the agent has not learned. Else it is empty."""
        lines = (line for verdict in read_verdicts(self.folder) for line in verdict.advice)
        return list(dict.fromkeys(lines))

    def resume(
        self,
        env: EnvLike | None = None,
        *,
        steps: int | None = None,
        policy: Any = None,
        teacher: PPO | None = None,
        eval_env: EnvLike | None = None,
        callback: CallbackLike | None = None,
        baselines: Mapping[str, Rule] | None = None,
        progress: bool = True,
        jobs: int | None = None,
        backend: Backend | None = None,
        **settings: Any,
    ) -> Self:
        """Carry on from the last checkpoint. The arguments are those of `train`.

        What no file can hold must be given again: an env without an id, a torch module or a
        teacher with one, a function as a schedule, a `Callback` (or `callback=[]`, to do without),
        and `baselines`.

        `steps` is a new total. `settings` may change the run's own, such as `eval_every`, and all
        that a callback can, such as `gamma`. They hold for every group of a game. After a blow-up,
        a new `learning_rate` starts from the good weights. Gives this run.
        """
        saved, many = read_config(self.folder, allow_import=True), (self.folder / SEEDS).exists()
        if not self._allow_import:
            named = modules_named(saved.env if env is None else None, saved)
            refuse_imports(named, self.folder / CONFIG)
        if env is None:
            register_env(saved.env, saved.env_modules, self._allow_import, self.folder / CONFIG)
        keywords = as_settings(settings, steps, policy)
        if keywords.get("eval_episodes") == 0:
            keywords = {"eval_every": None, "target_return": None} | keywords
        about_env = {"env": env} if isinstance(env, str) else {}
        config = saved.replace(**for_all_groups(saved, keywords) | about_env)
        module = None if isinstance(policy, str) else policy
        if teacher is not None and not (saved.teacher and isinstance(teacher, PPO)):
            raise UsageError("resume takes a teacher only as the agent that the run began with")
        objects = UserObjects(env, module, eval_env, callback, baselines, teacher)
        with launched_ranks() as ranks, with_variables(anchored_variables(config)):
            _check_parallel(many, config, objects, jobs, backend, ranks)
            shown = Progress(visible=progress and ranks.rank == 0)
            if not many:
                return self._train_one(config, objects, ranks, shown, new=False)
            refuse_changes(saved.stored(), config)
            with claimed(self.folder):
                if keywords:
                    write_config(self.folder, config)
                return self._train_many(config, objects, shown, jobs, backend)

    def _train_one(
        self, config: RunConfig, objects: UserObjects, ranks: Ranks, shown: Progress, new: bool
    ) -> Self:
        setup = RunSetup(self.folder, config, objects, ranks, shown)
        self._agent, outcome = train_to_the_end(setup, new)
        for line in [*describe(read_verdicts(setup.folder)), outcome.summary]:
            shown.say(line)
        if outcome.status == "interrupted":
            shown.say(f"saved; {self._how_to_resume(config, objects)}")
        if outcome.status == "interrupted" or outcome.signalled:
            raise KeyboardInterrupt
        return self

    def _train_many(
        self,
        config: RunConfig,
        objects: UserObjects,
        shown: Progress,
        jobs: int | None,
        backend: Backend | None,
    ) -> Self:
        from trustclip.runs.seeds import train_seeds

        failed, interrupted = train_seeds(
            self.folder, config, objects, shown, jobs or -1, backend or "loky"
        )
        if failed or interrupted:
            shown.say(f"some seeds are unfinished; {self._how_to_resume(config, objects)}")
        if interrupted:
            raise KeyboardInterrupt
        if failed:
            raise ChildProcessError(f"these seeds failed: {', '.join(map(str, failed))}")
        return self

    def _how_to_resume(self, config: RunConfig, objects: UserObjects) -> str:
        imports = bool(modules_named(config.env, config) or config.env_modules)
        has_objects = objects.policy is not None or Callbacks.of(objects.callback).objects
        if config.env is None or has_objects or not config.is_storable():
            run = f"Run({str(self.folder)!r}{', allow_import=True' * imports})"
            return f"to carry on: trustclip.{run}.resume(...), with the objects that it was given"
        command = f"trustclip resume {shlex.quote(self.folder.as_posix())}"
        return f"to carry on: {command}{' --allow-import' * imports}"


def agent_of(run: str | PathLike[str], allow_import: bool) -> PPO:
    """The agent of a checkpoint or a run folder, or the one that a `Run` holds."""
    if isinstance(run, Run):
        if run._agent is not None:
            return run._agent
        allow_import |= run._allow_import
    return PPO.load(one_run(Path(run)), device="auto", allow_import=allow_import)


def _checked_seeds(seeds: Iterable[int], keywords: dict[str, Any]) -> list[int]:
    if "seed" in keywords:
        raise UsageError("give --seed or --seeds, not both")
    chosen = list(dict.fromkeys(map(operator.index, seeds)))
    if not chosen or min(chosen) < 0:
        raise UsageError("seeds must be whole numbers of 0 or more, such as range(5)")
    return chosen


def _check_parallel(
    many: bool,
    config: RunConfig,
    objects: UserObjects,
    jobs: int | None,
    backend: str | None,
    ranks: Ranks,
) -> None:
    if many and ranks.size > 1:
        raise UsageError("torchrun trains one seed on several ranks; --seeds does not need it")
    if not many and (jobs is not None or backend):
        raise UsageError("--jobs and --backend apply only to several seeds")
    if jobs is not None and not 1 <= jobs <= 10_000:
        raise UsageError("--jobs must be from 1 to 10,000")
    if backend not in (None, "loky", "ray"):
        raise UsageError(f"backend must be loky or ray, not {backend!r}")
    if many:
        objects.refuse_sharing("seeds", config)
