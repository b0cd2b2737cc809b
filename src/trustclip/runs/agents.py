"""Builds a run's agent: a new one, one that starts from other weights, or the saved one.

The config's imports were approved, and it replaces all that a checkpoint could import.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from gymnasium.spaces import Dict

from trustclip.agent.core import Core
from trustclip.agent.ppo import PPO
from trustclip.checkpoints.changes import differences, group_states
from trustclip.checkpoints.files import read_checkpoint
from trustclip.diagnosis.actors import Rule, check_rules
from trustclip.envs.adapters.base import Description
from trustclip.envs.sources.source import EnvLike, EnvSource
from trustclip.errors import UsageError, require_extra
from trustclip.loop.callbacks.base import CallbackLike, Callbacks
from trustclip.policies.base import Policy
from trustclip.policies.design import Design
from trustclip.ppo.ranks import ALONE, Ranks
from trustclip.recipes.auto import Auto
from trustclip.runs.records.folder import CONFIG, one_run
from trustclip.settings.config import PPOConfig
from trustclip.settings.run_config import RunConfig
from trustclip.settings.traits import Trait

_START_ANEW = "start a new run from this one, with train --from (in Python, start_from=)"


@dataclass(frozen=True)
class UserObjects:
    """What a run is given from Python. No file can hold it, so a resumed run is given it again."""

    env: EnvLike | None = None
    policy: Any = None
    eval_env: EnvLike | None = None
    callback: CallbackLike | None = None
    baselines: Mapping[str, Rule] | None = None
    teacher: PPO | None = None
    # These two are needed only once: the run keeps the agent that they give.
    start: PPO | None = None
    vec_normalize: Any = None
    recipe: Auto | None = None
    """It too is needed only once: the run's config then holds what it chose."""

    @property
    def shape_the_start(self) -> bool:
        return self.start is not None or self.vec_normalize is not None

    @property
    def teachers_policy(self) -> Policy | None:
        return _only_policy(self.teacher.core) if self.teacher else None

    def refuse_sharing(self, among: str, config: PPOConfig) -> None:
        """Stop if several runs, which are called `among`, would all use one object."""
        if any(isinstance(who, PPO) for who in (config.fixed or {}).values()):
            raise UsageError(f"{among} cannot share an agent in fixed: save it, and give the path")
        envs = [env for env in (self.env, self.eval_env) if env is not None]
        if self.policy is not None or any(EnvSource(env).is_ready for env in envs):
            raise UsageError(
                f"{among} cannot share a ready env or a torch module: give an id or a function as "
                "the env, and module:function as the policy"
            )

    def __post_init__(self) -> None:
        Callbacks.of(self.callback).warn_of_unknown_hooks()
        if self.baselines is not None:
            check_rules(self.baselines)


def new_agent(config: RunConfig, objects: UserObjects, ranks: Ranks) -> PPO:
    env, teacher = _env_of(config, objects), _teacher_of(config, objects)
    if config.start_from is None and objects.start is None:
        # The teacher's entries reach the rollout as the critic's, which they also serve well.
        if teacher and config.critic_keys is None:
            entries = teacher.observation_space
            if isinstance(entries, Dict) and (config.actor_keys or teacher.config.chooses_entries):
                config = config.replace(critic_keys=tuple(entries))
        recipe = objects.recipe and partial(_choose, objects.recipe, config, objects.policy, ranks)
        core = Core.new(env, config.algorithm(), config.seed, objects.policy, ranks, recipe=recipe)
    else:
        start = _starting_agent(env, config, objects, ranks)
        core = Core(start.envs, start.roles, config.seed, ranks)
        for group, earlier in zip(core.trainer.groups, start.trainer.groups, strict=True):
            group.adaptation = earlier.adaptation.for_a_new_run()
        # A clone's critic gets the steps that it still had to itself.
        core.training.easing.begin(start.training.easing.warmup_left)
        # So that its first evaluation meets the same opponent as the later ones.
        core.self_play.stakes = start.self_play.stakes
    if teacher and config.teacher_steps:
        _only_policy(core)
        core.training.teaching.begin(teacher, config.teacher_steps)
        core.training.easing.begin(warmup_steps=0)
    return _checked(core, config)


def _teacher_of(config: RunConfig, objects: UserObjects) -> Policy | None:
    if objects.teacher or not config.teacher:
        return objects.teachers_policy
    path = one_run(Path(config.teacher))
    state = read_checkpoint(path)
    if not Design.of(state["policy_kind"]).is_built_in:
        raise UsageError(
            f"{path} has a torch module of its own: open it with PPO.load, and give that agent as "
            "the teacher of one seed"
        )
    settings = {"device": config.device}
    return _only_policy(Core.from_state(state, path, None, settings, None, False, ALONE))


def _only_policy(core: Core) -> Policy:
    if len(core.roles.policies) > 1:
        raise UsageError("a teacher and its student must each have just one group that learns")
    return core.policy


def _choose(
    recipe: Auto, config: RunConfig, module: Any, ranks: Ranks, env: Description, group: str | None
) -> Mapping[str, Any]:
    if group is not None:
        recipe.say(f"the group {group}:")
    return recipe.choose(config.of_group(group or ""), module, ranks.size, env)


def _starting_agent(env: EnvLike, config: RunConfig, objects: UserObjects, ranks: Ranks) -> Core:
    settings = dict(config.algorithm())
    log_std_init, module = settings.pop("log_std_init"), objects.policy
    if objects.start is None:
        path = Path(config.start_from or "")
        start = Core.load(path, env, settings, module, True, objects.vec_normalize, ranks)
    else:
        state = ranks.gather(objects.start.core.state())[0]
        start = Core.from_state(state, Path("the agent"), env, settings, module, True, ranks)
    if config.reset_noise or log_std_init != start.roles.config.log_std_init:
        start.roles.config = start.roles.config.replace(log_std_init=log_std_init)
        for policy in start.roles.policies.values():
            policy.set_log_std(policy.config.log_std_init)
    return start


def resumed_agent(
    path: Path, state: dict[str, Any], config: RunConfig, objects: UserObjects, ranks: Ranks
) -> PPO:
    saved = _settings_of_run(state)
    of_run = {"env": state["env"], "seed": state["seed"]}
    if teaching := state.get("teaching"):
        of_run["teacher_steps"] = teaching["until"]
    refuse_changes(of_run | saved, config)
    # What a callback has changed stays changed, unless the user has now set it to something new.
    kept = {name: saved[name] for name in _changed_from(state).keys() - differences(saved, config)}
    steered = PPOConfig.from_stored(state["config"])
    settings = config.replace(**{name: getattr(steered, name) for name in kept})
    env, module = _env_of(config, objects), objects.policy
    core = Core.load(path, env, dict(settings.algorithm()), module, allow_import=True, ranks=ranks)
    if [*core.roles.policies] != [*group_states(state)]:
        raise UsageError(f"a group cannot become fixed mid-run, or change its place: {_START_ANEW}")
    core.training.steering.changed_from = kept
    core.training.steering.note_changes(steered, core.trainer.progress.steps)
    core.envs.record.id = config.env
    if core.training.is_taught:
        core.training.teaching.prepare(objects.teachers_policy)
    return _checked(core, config)


def changes_rate(state: dict[str, Any], config: RunConfig) -> bool:
    return bool({"learning_rate", "groups"} & {*differences(_settings_of_run(state), config)})


def _changed_from(state: dict[str, Any]) -> dict[str, Any]:
    return dict(state.get("callbacks", {}).get("changed_from", {}))


def _settings_of_run(state: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's settings without the callbacks' changes, as `config.yml` had them."""
    return PPOConfig.from_stored(state["config"] | _changed_from(state)).stored()


def refuse_changes(saved: dict[str, Any], config: RunConfig) -> None:
    for name in differences(saved, config):
        if not config.traits_of(name) & Trait.MID_RUN:
            raise UsageError(
                f"{name} cannot change mid-run: set it back to {saved[name]!r} in {CONFIG}, or "
                f"{_START_ANEW}"
            )
    if saved.get("groups"):
        before = PPOConfig.from_stored({name: saved[name] for name in PPOConfig.model_fields})
        for group in before.members:
            refuse_changes(before.of_group(group).stored(), config.of_group(group))


def _env_of(config: RunConfig, objects: UserObjects) -> EnvLike:
    if (env := config.env if objects.env is None else objects.env) is None:
        raise UsageError("this run's env has no id: in Python, use Run(folder).resume(env=...)")
    return env


def _checked(core: Core, config: RunConfig) -> PPO:
    if config.tensorboard:
        require_extra("tensorboard", "TensorBoard logging", "tensorboard")
    for tracker in "wandb", "mlflow":
        if getattr(config, tracker):
            require_extra(tracker, f"The setting {tracker}", tracker)
    if config.eval_opponent != "auto" and not core.plays_a_game:
        raise UsageError("eval_opponent needs a PettingZoo env")
    for policy in core.roles.policies.values():
        if policy.config.feature_names is not None:
            policy.encoder.features(policy.config.feature_names)
    core.trainer.ranks.refuse_shared_gpus(getattr(core.policy, "device", None))
    return PPO.from_core(core)
