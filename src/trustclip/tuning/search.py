"""`tune`: all that the `tune` command does. It imports Optuna only when called."""

import contextlib
import dataclasses
import shlex
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trustclip.checkpoints.imports import modules_named, refuse_imports
from trustclip.envs.sources.source import EnvLike
from trustclip.errors import UsageError, require_extra
from trustclip.ppo.ranks import Ranks
from trustclip.recipes.auto import Auto
from trustclip.runs.agents import UserObjects, new_agent
from trustclip.runs.configure import AUTO, as_settings, configure
from trustclip.runs.records.folder import STUDY
from trustclip.runs.records.paths import Anchored, new_folder
from trustclip.runs.records.progress import Progress
from trustclip.runs.signals import StopSignals
from trustclip.runs.starts import check_demonstrations
from trustclip.settings.config import PPOConfig
from trustclip.settings.kinds import whole
from trustclip.settings.run_config import RunConfig
from trustclip.settings.traits import Trait
from trustclip.settings.yaml_files import read_mapping

if TYPE_CHECKING:
    from trustclip.tuning.space import Space
    from trustclip.tuning.stages import Tuned

SETTINGS = (*PPOConfig.model_fields, *RunConfig.names_with(Trait.SCORES), "seed")
"""Trials write no run folders, so a run's other settings do not apply."""
_MOST = 10_000


def tune(
    env: EnvLike,
    config: PPOConfig | str | PathLike[str] | None = None,
    *,
    steps: int | None = None,
    trials: int = 30,
    out: str | PathLike[str] | None = None,
    space: Mapping[str, Any] | str | PathLike[str] | None = None,
    prune: bool = True,
    finalists: int = 3,
    final_seeds: int = 3,
    test_seeds: int = 5,
    jobs: int | None = None,
    eval_env: EnvLike | None = None,
    progress: bool = True,
    preset: bool | str = True,
    section: str | None = None,
    allow_import: bool = False,
    **settings: Any,
) -> "Tuned":
    """Search for the settings that score best after `steps` steps: see `docs/tuning.md`.

    Args:
        env: an id, or a function that makes an env.
        config: where the search starts. This and the arguments not listed are as in `train`.
        trials: how many the study is to have in all. The first is the starting config.
        out: the study's folder. If it holds this study already, the search carries on.
        space: changes to the default search space, or a YAML file of them.
        prune: whether a trial stops once it has fallen behind.
        finalists: how many of the best trials are trained again, beside the starting config.
        final_seeds: how many seeds each of those gets. Their mean chooses the winner.
        test_seeds: how many further seeds measure the winner and the starting config.
        jobs: runs at a time. None is one for each core.
        settings: override `config`, and are left out of the default search space.

    Returns:
        The winner's `config`, the `verdict` on it, all the `trials`, and the study's `folder`.
    """
    require_extra("tune", "Tuning", "optuna")
    from trustclip.tuning.jobs import Worker
    from trustclip.tuning.stages import Stages
    from trustclip.tuning.study import Study

    folder = Anchored("runs" if out is None else out)
    space = Anchored(space) if isinstance(space, str | PathLike) else space
    counts = (
        whole("trials", trials, 1, _MOST),
        whole("finalists", finalists, 1, _MOST),
        whole("final_seeds", final_seeds, 1, _MOST),
        whole("test_seeds", test_seeds, 2, _MOST),
    )
    n_jobs = -1 if jobs is None else whole("jobs", jobs, 1, _MOST)
    policy = settings.pop("policy", None)
    keywords = as_settings(settings, steps, policy)
    usable = {*SETTINGS, *RunConfig.names_with(Trait.STARTS)}
    for name in settings.keys() & RunConfig.model_fields.keys() - usable:
        raise UsageError(f"{name} does not apply to tuning, whose trials have no run folders")
    objects = UserObjects(env, None if isinstance(policy, str) else policy, eval_env)
    start, origin = configure(env, config, keywords, section, preset, allow_import)
    objects.refuse_sharing("trials", start)
    reasons: list[str] = []
    begun = Study(Path(folder)) if out is not None and Path(folder, STUDY).exists() else None
    if begun and origin == AUTO and begun.predates_auto:
        start = start.replace(**dict(begun.start.algorithm()) | start.explicit())
    recipe = Auto(reasons.append) if origin == AUTO else None
    first, its_space = dataclasses.replace(objects, recipe=recipe), begun.space if begun else None
    start, searched = _start_and_space(start, first, space, keywords, its_space, allow_import)

    with contextlib.ExitStack() as stack:
        if out is None:
            name = start.env or getattr(env, "__name__", "env")
            folder = stack.enter_context(new_folder(folder, f"{name}-study"))
        study = Study.begin_or_join(Path(folder), start, searched)
    shown = Progress(progress)
    for line in [f"tuning in {folder}, starting from {origin}", *reasons]:
        shown.say(line)
    shown.say(f"each trial trains for {start.n_timesteps:,} steps, and sets {', '.join(searched)}")
    try:
        with StopSignals() as signals, signals.at_once():
            tuned = Stages(Worker(study, start, objects, searched, prune), n_jobs, shown).run(
                *counts
            )
    except KeyboardInterrupt:
        path = shlex.quote(Path(folder).as_posix())
        shown.say(f"stopped; to carry on, tune again with --out {path}")
        raise
    shown.say(_how_to_train(Path(folder), start.replace(**dict(tuned.config))))
    return tuned


def _start_and_space(
    start: RunConfig,
    objects: UserObjects,
    changes: Mapping[str, Any] | str | PathLike[str] | None,
    fixed: Mapping[str, Any],
    begun: Mapping[str, Any] | None,
    allow_import: bool,
) -> "tuple[RunConfig, Space]":
    """`begun` is the space of the study that is carried on, if there is one."""
    from trustclip.tuning.space import changed_space, default_space

    if not start.eval_episodes:
        raise UsageError("a trial's score is its evaluation, so eval_episodes must be above 0")
    start.require_schedules()
    start = start.replace(tensorboard=False, wandb=None, mlflow=None)
    with contextlib.closing(
        new_agent(start, objects, Ranks())
    ) as agent:  # one error, not one a trial
        check_demonstrations(agent, start)
        start = start.replace(**agent.config.explicit())
    may_normalise = not (start.start_from or any(agent.core.policy.encoder.is_image))
    held = {*fixed, *(name for group in start.members for name in start.overrides(group))}
    policies = agent.core.roles.policies.values()
    if "normalize" in fixed or any(each.config.explore_first for each in policies):  # it needs both
        held |= {"norm_obs", "norm_reward"}
    parts = agent.core.policy.codec.parts
    fitting = {"log_std_init" if part.kind == "reals" else "ent_coef" for part in parts}
    fitting.add("explore_first")
    default = default_space(start, start.n_timesteps, may_normalise, begun or fitting)
    default = {name: each for name, each in default.items() if name not in held}
    if not isinstance(changes, str | PathLike):
        return start, changed_space(default, changes or {}, start)

    space = changed_space(default, read_mapping(Path(changes)), start)
    for name in space.keys() & {"policy", "env_wrapper", "groups"} if not allow_import else ():
        for choice in space[name].stored():
            refuse_imports(modules_named(None, PPOConfig.from_stored({name: choice})), changes)
    return start, space


def _how_to_train(folder: Path, config: RunConfig) -> str:
    from trustclip.tuning.study import BEST_CONFIG

    path = shlex.quote((folder / BEST_CONFIG).as_posix())
    if config.env is None or not config.is_storable():
        return f"wrote {path}"
    imports = " --allow-import" * bool(modules_named(None, config))
    return f"to train it: trustclip train {shlex.quote(config.env)} --config {path}{imports}"
