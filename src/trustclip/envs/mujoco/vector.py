"""Gymnasium envs, vector and single, around a task's episodes."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from trustclip.backends.tensors import Array
from trustclip.envs.mujoco.episodes import Episodes
from trustclip.envs.spaces.tree import map_leaves, row_of


class MujocoVectorEnv(VectorEnv[Any, Any, Any]):
    """A `MujocoTask` as a `VectorEnv`, which resets an env in the step that ends its episode.

    A simulation that blows up is truncated with a reward of NaN.
    """

    def __init__(self, episodes: Episodes, render_mode: str | None = None) -> None:
        self.episodes = episodes
        self.task = task = episodes.task
        self.num_envs = task.num_envs
        self.render_mode = render_mode
        self.metadata = {
            "autoreset_mode": AutoresetMode.SAME_STEP,
            "render_modes": ["rgb_array"],
            "render_fps": round(1 / task.dt),
        }
        self.single_observation_space, self.single_action_space = episodes.spaces
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return self._copied(self.episodes.start(seed)), {}

    def advance(self, actions: Any) -> tuple[Any, Array, Array, Array, dict[str, Any]]:
        """A step with no time limit and no reset."""
        observations, rewards, terminated = self.episodes.step(actions)
        rewards, terminated = rewards.astype(float), terminated.astype(bool)
        truncated = np.zeros(self.num_envs, bool)
        if (blown := self.episodes.blown_up) is not None:
            rewards[blown], terminated[blown], truncated[blown] = np.nan, False, True
        info = map_leaves(np.array, self.episodes.info())
        return self._copied(observations), rewards, terminated, truncated, info

    def step(self, actions: Any) -> tuple[Any, Array, Array, Array, dict[str, Any]]:
        observations, rewards, terminated, truncated, info = self.advance(actions)
        truncated |= self.task.steps >= self.task.max_episode_steps
        ended = terminated | truncated
        if ended.any():
            finals = np.full(self.num_envs, None)
            for env in (envs := np.flatnonzero(ended)):
                finals[env] = self._copied(row_of(observations, int(env)))
            _copy_rows(self.episodes.restart(envs), observations, envs)
            info |= {"final_obs": finals, "_final_obs": ended}
        return observations, rewards, terminated, truncated, info

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        return tuple(self.task.sim.picture(env, self.task.camera) for env in range(self.num_envs))

    def close_extras(self, **options: Any) -> None:
        self.task.sim.close_renderer()

    def save_state(self) -> Any:
        return self.task.save_state()

    def load_state(self, state: Any) -> None:
        self.task.load_state(state)

    def _copied(self, observations: Any) -> Any:
        """A task may give views of its simulations."""
        return map_leaves(lambda each: np.array(each, self.task.observation_dtype), observations)


class SingleMujocoEnv(gym.Env[Any, Any]):
    """For wrappers. `gymnasium.make` adds the time limit."""

    def __init__(self, vector: MujocoVectorEnv) -> None:
        self._vector = vector
        self.task = vector.task
        self.observation_space, self.action_space = vector.episodes.spaces
        self.metadata = {key: vector.metadata[key] for key in ("render_modes", "render_fps")}
        self.render_mode = vector.render_mode

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return row_of(self._vector.reset(seed=seed)[0], 0), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        actions = map_leaves(lambda each: np.asarray(each)[None], action)
        results = self._vector.advance(actions)
        observation, reward, terminated, truncated, info = (row_of(each, 0) for each in results)
        return observation, float(reward), bool(terminated), bool(truncated), info

    def render(self) -> Any:
        return (frames := self._vector.render()) and frames[0]

    def close(self) -> None:
        self._vector.close()

    def save_state(self) -> Any:
        return self.task.save_state()

    def load_state(self, state: Any) -> None:
        self.task.load_state(state)


def _copy_rows(source: Any, target: Any, rows: Array) -> None:
    if isinstance(target, dict):
        for key, each in target.items():
            _copy_rows(source[key], each, rows)
    else:
        target[rows] = source[rows]
