"""Drivers step a batch of envs and leave the results, encoded, in arrays of their own.

Whatever the env's autoreset mode, after a step `observations` is what the policy acts on next, and
`final_observations` holds the last observation of each episode that has just ended.
"""

import copy
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import iterate

from trustclip.backends.tensors import Array
from trustclip.envs.actions import ActionCodec
from trustclip.envs.observations import ObservationEncoder
from trustclip.envs.saving import all_or_none, has_protocol, load_env, save_env
from trustclip.errors import UsageError

_MASK = "action_mask"
_MASK_COMES_AND_GOES = f'info["{_MASK}"] must come with every reset and step, or with none'
_OVERWRITTEN = (
    "a truncated episode's final_obs equals the next episode's first observation: if the env "
    "reuses its array, have it return copies, or use another autoreset mode"
)


class Driver(ABC):
    def __init__(self, n_envs: int, encoder: ObservationEncoder, codec: ActionCodec) -> None:
        self.n_envs, self.encoder, self.codec = n_envs, encoder, codec
        self.both_observations = np.zeros((2, n_envs, *encoder.shape), encoder.dtype)
        self.observations, self.final_observations = self.both_observations
        self.rewards = np.zeros(n_envs)
        self.flags = np.zeros((3, n_envs), bool)
        # `valid` is False for the step that only resets an env in next-step mode.
        self.terminated, self.truncated, self.valid = self.flags
        self.valid[:] = True
        self.masks: Array | None = None
        self.skips_steps = False

    @abstractmethod
    def reset(self, seed: int | None) -> None: ...

    @abstractmethod
    def step(self, actions: Array) -> None: ...

    @abstractmethod
    def save_state(self) -> Any:
        """The envs' own state, or None if they cannot give it."""

    @abstractmethod
    def load_state(self, state: Any) -> bool:
        """Restore what `save_state` gave, after a reset. Gives whether that worked."""

    def _expect_masks(self, found: bool) -> None:
        wanted = found and self.codec.mask_size > 0
        self.masks = np.ones((self.n_envs, self.codec.mask_size), bool) if wanted else None


class SerialDriver(Driver):
    """Steps Python envs one after another, without the bookkeeping of `SyncVectorEnv`."""

    def __init__(
        self, envs: Sequence[gym.Env[Any, Any]], encoder: ObservationEncoder, codec: ActionCodec
    ) -> None:
        super().__init__(len(envs), encoder, codec)
        self.envs, self._rows = envs, list(self.observations)
        self._mask_methods = [
            env.get_wrapper_attr("action_masks")
            for env in envs
            if env.has_wrapper_attr("action_masks")
        ]

    def reset(self, seed: int | None) -> None:
        for index, env in enumerate(self.envs):
            observation, info = env.reset(seed=None if seed is None else seed + index)
            if index == 0:
                self._expect_masks(bool(self._mask_methods) or _MASK in info)
            self.encoder.write(observation, self._rows[index])
            self._read_mask(index, info)

    def step(self, actions: Array) -> None:
        envs, rewards, rows, write = self.envs, self.rewards, self._rows, self.encoder.write
        masked = self.masks is not None
        self.flags[:2] = False
        for index, action in enumerate(self.codec.each(actions)):
            observation, reward, terminated, truncated, info = envs[index].step(action)
            rewards[index] = reward.item() if type(reward) is np.ndarray else reward
            if terminated or truncated:
                self.terminated[index], self.truncated[index] = terminated, truncated
                write(observation, self.final_observations[index])
                observation, info = envs[index].reset()
            write(observation, rows[index])
            if masked or _MASK in info:
                self._read_mask(index, info)

    def _read_mask(self, index: int, info: dict[str, Any]) -> None:
        if self.masks is not None and self._mask_methods:
            self.masks[index] = self.codec.flat_mask(self._mask_methods[index]())
        elif self.masks is not None and _MASK in info:
            self.masks[index] = self.codec.flat_mask(info[_MASK])
        elif self.masks is not None or (_MASK in info and self.codec.mask_size):
            raise UsageError(_MASK_COMES_AND_GOES)

    def save_state(self) -> Any:
        return all_or_none([save_env(env) for env in self.envs])

    def load_state(self, state: Any) -> bool:
        return isinstance(state, list) and all(map(load_env, self.envs, state))


class VectorDriver(Driver):
    """Steps any `VectorEnv`, in any autoreset mode."""

    def __init__(self, env: Any, encoder: ObservationEncoder, codec: ActionCodec) -> None:
        super().__init__(env.num_envs, encoder, codec)
        self.env = env
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        # Resetting an env ourselves saves next-step mode its idle step. Only this class is known
        # to allow that: others, and wrappers, ignore `reset_mask` or reset everything.
        allows = type(env) is AsyncVectorEnv and env.shared_memory
        self._same_step = mode is AutoresetMode.SAME_STEP
        self.skips_steps = mode is AutoresetMode.NEXT_STEP and not allows
        self._ended = np.zeros(self.n_envs, bool)
        self._ask_masks = _mask_method(env)

    def reset(self, seed: int | None) -> None:
        observations, info = self.env.reset(seed=seed)
        if not isinstance(info, dict):
            raise UsageError("a vector env's info must be a dict: remove DictInfoToList")
        self._expect_masks(self._ask_masks is not None or _MASK in info)
        self._ended[:] = False
        self._read(observations, info, ~self._ended)

    def step(self, actions: Array) -> None:
        observations, rewards, terminated, truncated, info = self.env.step(
            self.codec.batch(actions)
        )
        self.rewards[:], self.terminated[:], self.truncated[:] = rewards, terminated, truncated
        if self.skips_steps:
            self.valid[:] = ~self._ended
        ended = self._ended = self.terminated | self.truncated
        before = self.observations[self.truncated]
        self._read(observations, info, ~ended | self._same_step)
        if not ended.any():
            return
        if self._same_step:
            for index in np.flatnonzero(ended).tolist():
                self.encoder.write(info["final_obs"][index], self.final_observations[index])
            self._warn_if_overwritten(before)
            return
        self.final_observations[ended] = self.observations[ended]
        if not self.skips_steps:
            observations, info = self.env.reset(options={"reset_mask": ended.copy()})
            self._read(observations, info, ended, only_those=True)

    def _warn_if_overwritten(self, before: Array) -> None:
        """Gymnasium does not copy `final_obs`, so a reset that reuses the array destroys it."""
        final, first = self.final_observations[self.truncated], self.observations[self.truncated]
        if np.array_equal(final, first) and not np.array_equal(final, before):
            warnings.warn(_OVERWRITTEN, stacklevel=2)

    def _read(
        self, batch: Any, info: dict[str, Any], acting: Array, only_those: bool = False
    ) -> None:
        """Encode the observations, and the masks of the envs that are `acting` on them."""
        if self.encoder.is_box and not only_those:
            self.observations[...] = np.reshape(batch, self.observations.shape)
        else:
            for index, observation in enumerate(iterate(self.env.observation_space, batch)):
                if acting[index] or not only_those:
                    self.encoder.write(observation, self.observations[index])
        if self.masks is None:
            if _MASK in info and self.codec.mask_size:
                raise UsageError(_MASK_COMES_AND_GOES)
            return
        if not only_those:
            self.masks[:] = True
        asked = self._ask_masks() if self._ask_masks else None
        for index in np.flatnonzero(acting).tolist():
            if asked is None and not (_MASK in info and info.get("_" + _MASK, acting)[index]):
                raise UsageError(_MASK_COMES_AND_GOES)
            self.masks[index] = self.codec.flat_mask(
                _row(info[_MASK] if asked is None else asked, index)
            )

    def save_state(self) -> Any:
        if has_protocol(self.env):
            return copy.deepcopy({"vector": self.env.save_state(), "ended": self._ended})
        return None

    def load_state(self, state: Any) -> bool:
        if not (has_protocol(self.env) and isinstance(state, dict) and "vector" in state):
            return False
        self.env.load_state(state["vector"])
        self._ended = state["ended"].copy()
        return True


def _row(batch: Any, index: int) -> Any:
    """One env's entry of a vector env's info, in which dicts are batched key by key."""
    if isinstance(batch, dict):
        return {key: _row(value, index) for key, value in batch.items()}
    return batch[index]


def _mask_method(env: Any) -> Any:
    """A function that gives every env's `action_masks()`, or None if they have no such method."""
    base = env.unwrapped
    if method := getattr(env, "action_masks", None) or getattr(base, "action_masks", None):
        return method
    if isinstance(base, SyncVectorEnv | AsyncVectorEnv) and all(
        base.call("has_wrapper_attr", "action_masks")
    ):
        return lambda: base.call("action_masks")
    return None
