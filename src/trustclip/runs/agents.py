"""Builds a run's agent: a new one, one that starts from other weights, or the saved one."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trustclip.agent.ppo import PPO
from trustclip.checkpoints.changes import differences
from trustclip.envs.source import EnvLike
from trustclip.errors import UsageError, require_extra
from trustclip.ppo.metrics import Metrics
from trustclip.ppo.ranks import Ranks
from trustclip.runs.folder import CONFIG
from trustclip.settings.config import PPOConfig, RunConfig

# The agent's settings that leave the weights as they would have been.
_NEUTRAL = ("device", "async_envs", "n_workers", "info_keys", "feature_names")
MAY_CHANGE_MID_RUN = (
    *(
        name
        for name in RunConfig.model_fields
        if name not in (*PPOConfig.model_fields, "env", "seed", "start_from")
    ),
    *_NEUTRAL,
)


@dataclass(frozen=True)
class Given:
    """What a run is given from Python. No file can hold it, so a resumed run is given it again."""

    env: EnvLike | None = None
    policy: Any = None
    eval_env: EnvLike | None = None
    callback: Callable[[Metrics], Any] | None = None

    def __post_init__(self) -> None:
        if self.callback is not None and not callable(self.callback):
            raise UsageError(
                f"callback must be one function, not {type(self.callback).__name__}: "
                "for evaluations and checkpoints, set eval_every and checkpoint_every"
            )


def new_agent(config: RunConfig, given: Given, ranks: Ranks) -> PPO:
    env = _env_of(config, given)
    if config.start_from is None:
        agent = PPO(env, config.algorithm(), config.seed, given.policy, _ranks=ranks)
    else:
        agent = _load(Path(config.start_from), env, config, given, ranks)
        agent._build(agent._policy, config.seed, ranks)
    return _checked(agent, config)


def resumed_agent(
    folder: Path, state: dict[str, Any], config: RunConfig, given: Given, ranks: Ranks
) -> PPO:
    saved = PPOConfig.from_stored(state["config"]).stored()
    refuse_changes({"env": state["env"], "seed": state["seed"], **saved}, config)
    agent = _load(folder, _env_of(config, given), config, given, ranks)
    agent._env.id = config.env
    return _checked(agent, config)


def refuse_changes(saved: dict[str, Any], config: RunConfig) -> None:
    for name in differences(saved, config):
        if name not in MAY_CHANGE_MID_RUN:
            raise UsageError(
                f"{name} cannot change mid-run: set it back to {saved[name]!r} in {CONFIG}, or "
                "start a new run from this one, with train --from (in Python, start_from=)"
            )


def _env_of(config: RunConfig, given: Given) -> EnvLike:
    if (env := config.env if given.env is None else given.env) is None:
        raise UsageError("this run's env has no id: in Python, use Run(folder).resume(env=...)")
    return env


def _load(path: Path, env: EnvLike, config: RunConfig, given: Given, ranks: Ranks) -> PPO:
    # The config's imports were approved, and it replaces all that the checkpoint could import.
    settings = dict(config.algorithm())
    return PPO.load(
        path, env, settings=settings, policy=given.policy, allow_import=True, _ranks=ranks
    )


def _checked(agent: PPO, config: RunConfig) -> PPO:
    if config.tensorboard:
        require_extra("tensorboard", "TensorBoard logging", "tensorboard")
    if config.eval_opponent != "auto" and agent._policy.seating is None:
        raise UsageError("eval_opponent needs a PettingZoo env")
    if config.feature_names is not None:
        agent._policy.encoder.features(config.feature_names)
    return agent
