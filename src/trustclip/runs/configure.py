"""Lays a new run's settings over each other: a preset or another run's, a config, then keywords."""

import secrets
from collections.abc import Collection
from os import PathLike
from pathlib import Path
from typing import Any

import gymnasium as gym

from trustclip.agent.fitting import with_enough_envs
from trustclip.agent.ppo import PPO
from trustclip.checkpoints.changes import for_all_groups, kwargs_for
from trustclip.checkpoints.files import read_checkpoint
from trustclip.checkpoints.imports import modules_named, refuse_imports, register_env
from trustclip.checkpoints.sb3.files import Sb3File, is_sb3_file
from trustclip.envs.sources.making import is_env
from trustclip.envs.sources.registrations import modules_that_register
from trustclip.envs.sources.source import EnvLike
from trustclip.errors import UsageError
from trustclip.ppo.ranks import n_launched
from trustclip.runs.records.folder import one_run
from trustclip.settings.config import PPOConfig
from trustclip.settings.files import read_settings
from trustclip.settings.presets import named_preset, preset_values
from trustclip.settings.run_config import RunConfig
from trustclip.settings.stored import first_gap
from trustclip.settings.traits import Trait

Settings = dict[str, Any]
AUTO = "the preset auto"
# A run's config.yml is whole. If it lacks a setting, that is because the setting is newer.
_WRITTEN_BY_A_RUN = {"seed", "checkpoint_every", "async_envs"}
_MINARI = "a Minari dataset: for others, call agent.imitate(episodes), and pass start_from=agent"


def configure(
    env: EnvLike | None,
    config: PPOConfig | str | PathLike[str] | None,
    keywords: Settings,
    section: str | None,
    preset: bool | str,
    allow_import: bool,
    agent: PPO | None = None,
) -> tuple[RunConfig, str]:
    """The run's config, and in words what it starts from. `agent` is in place of `start_from`."""
    env_id, origin = env if isinstance(env, str) else None, "the default settings"
    base: Settings = {}
    use_preset = bool(preset)
    start: Path | str | None = None
    trusts_start = allow_import
    if agent:
        start, own = "the agent", agent.core.envs.record
        source_id, base = own.id, dict(agent.config) | {"env_modules": own.modules()}
        trusts_start |= not (own.untrusted_env or own.untrusted_wrappers)
    elif keywords.get("start_from"):
        start = _path("start_from", keywords, "a run or a checkpoint")
        source_id, base = _saved_settings(start, keywords)
        keywords["start_from"] = str(start.absolute())
    if start and env is None:
        env_id = source_id
        refuse_imports([] if trusts_start else modules_named(env_id, PPOConfig()), start)
        register_env(env_id, base.get("env_modules", ()), allow_import, start)
    if env is None and env_id is None:
        raise UsageError(f"name the env: {start} has no env id" if start else "name the env")

    from_config: Settings = {}
    iterations = None
    if isinstance(config, PPOConfig):
        from_config = config.explicit()
        origin, use_preset = "the config given", False
    elif isinstance(config, str | PathLike):
        found = read_settings(Path(config), env_id, section, _is_atari(env_id))
        from_config, its_origin, iterations = found
        if its_origin:
            origin, use_preset = its_origin, False
            base.setdefault("rescale_actions", False)  # other libraries take actions as they are
        if not allow_import:
            _refuse_imports_of(from_config, keywords, config)
    elif config is not None:
        raise TypeError(f"config must be a PPOConfig or a path, not {type(config).__name__}")
    if section is not None and not isinstance(config, str | PathLike):
        raise UsageError("a section needs a config file")

    if isinstance(preset, str):
        if start:
            raise UsageError(f"a run takes its settings from {start} or from a preset, not both")
        # `auto` fills in what is left open here, once the env has been made.
        base, origin = {} if preset == "auto" else named_preset(preset), f"the preset {preset}"
    elif start:
        origin = f"the weights of {start}"
        if "log_std_init" in keywords:
            base["reset_noise"] = True
        if not trusts_start:
            # Groups that are named again keep their own settings, which may name modules.
            _refuse_imports_of(base, {*from_config, *keywords} - {"groups"}, start)
        if "env_kwargs" not in from_config | keywords:
            base["env_kwargs"] = kwargs_for(env_id, source_id, base["env_kwargs"])
        from_config = {"explore_first": 0.0, "noise_floor": 0.0} | from_config  # it has explored
        earlier = PPOConfig.model_construct(groups=base["groups"])
        if groups := for_all_groups(earlier, from_config | keywords).get("groups"):
            keywords["groups"] = groups
    elif use_preset and env_id and (tuned := preset_values(env_id)):
        base, origin = tuned, f"the preset for {env_id}"
        if "env_wrapper" in from_config | keywords:
            base.pop("feature_names", None)  # other wrappers may give other features
    elif use_preset and not from_config.keys() >= _WRITTEN_BY_A_RUN:
        origin = AUTO
    if "seed" in keywords and keywords["seed"] is None:
        keywords["seed"] = secrets.randbits(32)
    if keywords.get("demonstrations") is not None:
        place = _path("demonstrations", keywords, _MINARI)
        keywords["demonstrations"] = str(place.absolute()) if place.exists() else place.as_posix()
    if keywords.get("teacher") is not None:
        keywords["teacher"] = str(_path("teacher", keywords, "a run or a checkpoint").absolute())
    about_env = {"env": env_id, "env_modules": modules_that_register(env_id)}
    run_config = RunConfig.checked(_merged(base, from_config, keywords) | about_env)
    if iterations and "n_timesteps" not in keywords:
        run_config = run_config.replace(n_timesteps=iterations * _rollout_size(run_config, env))
    if run_config.teacher and not run_config.teacher_steps:  # a longer `resume` must not move it
        run_config = run_config.replace(teacher_steps=max(1, run_config.n_timesteps // 2))
    for name in run_config.names_with(Trait.SCHEDULED) if start else ():
        if gap := first_gap(getattr(run_config, name), name):
            flag = "--" + name.replace("_", "-")
            raise UsageError(f"{gap}, which is not stored: give it again, as {name}= or {flag}")
    return run_config, origin


def as_settings(settings: Settings, steps: int | None, policy: Any) -> Settings:
    """`settings`, with the arguments `steps` and `policy` if those stand for settings too."""
    if steps is not None and "n_timesteps" in settings:
        raise UsageError("give steps or n_timesteps, not both")
    total = {} if steps is None else {"n_timesteps": steps}
    return settings | total | ({"policy": policy} if isinstance(policy, str) else {})


def _rollout_size(config: RunConfig, env: EnvLike | None) -> int:
    """The env steps of one iteration, over all ranks."""
    if config.env or "n_envs" in config.model_fields_set:
        n_envs = with_enough_envs(config).n_envs
    elif is_env(env):
        n_envs = getattr(env, "num_envs", 1)
    else:
        raise UsageError(
            "max_iterations counts rollouts, whose size an env function does not tell: give "
            "n_envs, or steps"
        )
    return n_launched() * n_envs * config.n_steps


def _path(name: str, keywords: Settings, expected: str) -> Path:
    if not isinstance(value := keywords[name], str | PathLike):
        raise UsageError(f"{name} is a {type(value).__name__}, but must name {expected}")
    return Path(value)


def _merged(*layers: Settings) -> Settings:
    """The last layer wins. `env_kwargs` add up key by key, and empty ones clear those below."""
    values: Settings = {}
    for layer in layers:
        below, above = values.get("env_kwargs"), layer.get("env_kwargs")
        values |= layer
        if isinstance(below, dict) and isinstance(above, dict) and above:
            values["env_kwargs"] = below | above
    return values


def _saved_settings(path: Path, keywords: Settings) -> tuple[str | None, Settings]:
    if is_sb3_file(path):
        return None, dict(PPOConfig.checked(Sb3File(path).settings(keywords)))
    state = read_checkpoint(one_run(path))
    modules = {"env_modules": state.get("env_modules", ())}
    return state["env"], dict(PPOConfig.from_stored(state["config"])) | modules


def _refuse_imports_of(layer: Settings, above: Collection[str], origin: object) -> None:
    """A module that the user names is imported. One that only a file names needs consent."""
    shown: Settings = {
        name: layer[name]
        for name in ("policy", "env_wrapper", "groups")
        if name in layer and name not in above
    }
    refuse_imports(modules_named(None, PPOConfig.checked(shown)), origin)


def _is_atari(env_id: str | None) -> bool:
    name = (env_id or "").rpartition(":")[2]
    entry_point = gym.registry[name].entry_point if name in gym.registry else ""
    return name.startswith("ALE/") or "NoFrameskip-" in name or "AtariEnv" in str(entry_point)
