"""What a run can start from besides a file: an agent in memory, and demonstrations."""

import copy
from pathlib import Path
from typing import Any

from trustclip.agent.ppo import PPO
from trustclip.envs.sources.source import EnvLike
from trustclip.games.roles import describe_groups
from trustclip.imitation.cloning import Imitation
from trustclip.imitation.episodes import read_demonstrations
from trustclip.runs.agents import UserObjects
from trustclip.runs.records.folder import begin_run
from trustclip.runs.records.progress import Progress
from trustclip.settings.run_config import RunConfig

START, TEACHER = "start.safetensors", "teacher.safetensors"


def env_function_of(agent: PPO) -> EnvLike | None:
    """An id is among the agent's settings, and a ready env may be in the middle of its episodes."""
    envs = agent.core.envs
    return None if envs.record.id or not envs.source or envs.source.is_ready else envs.source.env


def copy_of_module(agent: PPO) -> Any:
    """The run trains a copy of a user's module, so the agent stays as it is."""
    policy: Any = agent.core.policy
    if policy.kind != "module":
        return None
    # Only in training mode does a module show which of its layers were left in evaluation mode.
    return copy.deepcopy(policy.network).train().body


def begin_run_of(
    agent: PPO, folder: Path, config: RunConfig, objects: UserObjects, seeds: list[int] | None
) -> RunConfig:
    """A start that came from objects is kept as a file, for each seed and for `resume`."""
    if objects.shape_the_start:
        config = config.replace(start_from=str(folder.absolute() / START))
    if objects.teacher:
        config = config.replace(teacher=str(folder.absolute() / TEACHER))
    begin_run(folder, config, seeds)
    if objects.teacher:
        objects.teacher.save(folder / TEACHER)
    if objects.shape_the_start:
        agent.save(folder / START)
    return config


def say_groups(agent: PPO, progress: Progress) -> None:
    if agent.core.plays_a_game:
        groups = agent.config.members or agent.core.roles.groups(agent.core.policy.roster.agents)
        progress.say(describe_groups(groups, agent.config.fixed))


def check_demonstrations(agent: PPO, config: RunConfig) -> None:
    if config.demonstrations:
        read_demonstrations(agent.core.policy, config.demonstrations)


def clone(agent: PPO, config: RunConfig) -> Imitation | None:
    return agent.imitate(config.demonstrations) if config.demonstrations else None
