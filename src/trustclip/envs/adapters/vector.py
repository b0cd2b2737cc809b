"""Gymnasium's `VectorEnv`, in any autoreset mode."""

import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import iterate
from gymnasium.wrappers.vector import RecordEpisodeStatistics

from trustclip.backends.tensors import Array, is_torch, to_numpy
from trustclip.envs import checks
from trustclip.envs.adapters.base import Adapter
from trustclip.envs.adapters.batched import BatchDriver, numbers_in
from trustclip.envs.adapters.gymnasium import GymnasiumAdapter, SerialDriver
from trustclip.envs.checks import MASK, InterfaceError
from trustclip.envs.drivers import Driver, DriverConfig, Traits
from trustclip.envs.episodes import SPLITS_GAMES
from trustclip.envs.identity import identity_of
from trustclip.envs.requests import Request
from trustclip.envs.saving import layers_of
from trustclip.envs.spaces.tree import Space, assemble, leaves, row_of

_OVERWRITTEN = (
    "a truncated episode's final_obs equals the next episode's first observation: if the env "
    "reuses its array, have it return copies, or use another autoreset mode"
)


class VectorAdapter(Adapter):
    is_batch = True

    @staticmethod
    def accepts(thing: Any) -> bool:
        return isinstance(thing, gym.vector.VectorEnv)

    @staticmethod
    def make(env_id: str, n_envs: int, kwargs: Mapping[str, Any]) -> Any:
        spec = gym.registry.get(env_id.rpartition(":")[2])
        return gym.make_vec(spec.id, n_envs, **kwargs) if spec and not spec.entry_point else None

    def spaces(self) -> tuple[Space, Space]:
        return checks.declared_spaces(self.env, "single_")

    def identity(self) -> dict[str, str]:
        return identity_of((getattr(self.env, "envs", None) or [self.env])[0])

    def time_limit(self) -> int:
        base = self.layers()[-1]
        if isinstance(first := (getattr(base, "envs", None) or [None])[0], gym.Env):
            return GymnasiumAdapter(first).time_limit()
        if _all_have(self.env, "_max_episode_steps"):
            return int(max(base.call("_max_episode_steps")))
        return getattr(getattr(base, "spec", None), "max_episode_steps", None) or 0

    def single_envs(self) -> Sequence[Any] | None:
        """The envs inside, if nothing is lost by stepping them directly."""
        return self.env.envs if type(self.env) is SyncVectorEnv else None

    def driver(self, envs: Sequence[Any], config: DriverConfig) -> Driver:
        if single_envs := self.single_envs():  # faster, and no autoreset overwrites anything
            checks.refuse_repeats(single_envs)
            return SerialDriver(single_envs, config)
        return VectorDriver(self.env, config)


class VectorDriver(BatchDriver):
    def __init__(self, env: Any, config: DriverConfig) -> None:
        super().__init__(env, config)
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        # Resetting an env ourselves saves next-step mode its idle step. Only this class is known
        # to allow that: others, and wrappers, ignore `reset_mask` or reset everything.
        allows = type(env) is AsyncVectorEnv and env.shared_memory
        self._same_step = mode is AutoresetMode.SAME_STEP
        self.traits = Traits(skips_steps=mode is AutoresetMode.NEXT_STEP and not allows)
        self._ended = np.zeros(self.n_envs, bool)
        # This wrapper forgets every env's sums when some envs are reset. Ours are right.
        is_recorded = any(isinstance(x, RecordEpisodeStatistics) for x in layers_of(env))
        self._wrong_sums = is_recorded and mode is AutoresetMode.DISABLED
        self._ask_masks = _mask_method(env)
        self._splits_games = hasattr(env, SPLITS_GAMES) or _all_have(env, SPLITS_GAMES)
        self._device: Any = None
        """Where the observations are, if they are tensors."""
        self._takes_tensors = not isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        self._first_seed: int | None = None
        """That of the last reset, until a step has shown which kind of action the env takes."""

    def reset(self, seed: int | None) -> None:
        self._ended[:] = False
        self._forget_ends()
        with checks.calling("reset"):
            observations, info = self._reset(seed=None if seed is None else int(seed))
            if self.codec.mask_columns and not (self._ask_masks or MASK in info):
                self._ask_masks = lambda: self.observations[:, self.codec.mask_columns]
            self._expect_masks(self._ask_masks is not None or MASK in info)
            self._read(observations, info, ~self._ended)
            self._check_first("reset", observations)
        first = self.encoder.leaves[0].pick(observations)
        self._device = first.device if is_torch(first) else None
        self._first_seed = seed if is_torch(first) and not self._n_steps else None

    def _reset(self, **arguments: Any) -> tuple[Any, Mapping[str, Any]]:
        observations, info = checks.results_of("reset", self.env.reset(**arguments))
        return observations, _as_info(info)

    def step(self, actions: Array) -> None:
        self._n_steps += 1
        with checks.calling("step"):
            result = checks.results_of("step", self._step_env(actions))
            observations, rewards, terminated, truncated, info = result
            self.rewards[:] = self._column("rewards", rewards)
            self.terminated[:] = self._column("terminated", terminated)
            self.truncated[:] = self._column("truncated", truncated)
            if self.traits.skips_steps:
                self.valid[:] = ~self._ended
            ended = self._ended = self.terminated | self.truncated
            before = self.observations[self.truncated]
            self._read(observations, _as_info(info), ~ended | self._same_step)
            if self._tallies:
                self._tally([info.get("final_info", {}), info])
            if self._n_steps % checks.STEPS_BETWEEN_BOUNDS_CHECKS == 1:
                self._check_first("step", observations)
            if not ended.any():
                return
            self._read_ends(info)
            if self._same_step:
                self._read_final_observations(info, before)
                return
            self.final_observations[ended] = self.observations[ended]
        is_round_over = self._evaluating and ended.all() and not self._splits_games
        if not (self.traits.skips_steps or is_round_over):
            with checks.calling("reset"):
                observations, info = self._reset(options={"reset_mask": ended.copy()})
                self._read(observations, info, ended, only_those=True)

    def _step_env(self, actions: Array) -> Any:
        """An env that gives tensors may take tensors or arrays, and nothing declares which."""
        seed, self._first_seed = self._first_seed, None
        if seed is not None:
            try:
                return self._step_env(actions)
            except (AssertionError, AttributeError, TypeError):
                self._takes_tensors = not self._takes_tensors
                self._reset(seed=int(seed))  # undoes the half step
                return self._step_env(actions)
        batch = self.codec.batch(actions)
        if self._device is not None and self._takes_tensors:
            batch = _on_device(batch, self._device)
        return self.env.step(batch)

    def _check_first(self, method: str, batch: Any) -> None:
        space = self.env.single_observation_space
        if self.encoder.batch_leaves(batch, self.n_envs):
            first = assemble(space, (leaf.pick(batch)[0] for leaf in leaves(space, "observation")))
        else:
            first = self._each(batch)[0]
        self._check_bounds(method, first, space)

    def _read_ends(self, info: Mapping[str, Any]) -> None:
        envs = np.flatnonzero(self._ended & self.valid)
        # Vector wrappers write at the top, and each env's last info is one level down.
        infos = [info.get("final_info", {}), info]
        records = infos[:1] if self._wrong_sums else infos
        scores, lengths = (numbers_in(records, ["episode", key], envs) for key in "rl")
        whole = None
        if self._splits_games:
            whole = ~(np.isnan(scores) & (numbers_in(infos, ["lives"], envs) > 0))
        self._note_ends(envs, infos, whole, scores, lengths)

    def _read_final_observations(self, info: Mapping[str, Any], before: Array) -> None:
        if "final_obs" not in info:
            raise InterfaceError(
                'an episode ended in same-step mode with no info["final_obs"]: return it, or '
                'correct metadata["autoreset_mode"]'
            )
        finals, envs = info["final_obs"], np.flatnonzero(self._ended)
        is_of_objects = isinstance(finals, list | tuple) or getattr(finals, "dtype", 0) == "O"
        if not is_of_objects and (arrays := self.encoder.batch_leaves(finals, self.n_envs)):
            self.encoder.write_batch([x[envs] for x in arrays], self.final_observations, envs)
        else:
            for env in envs.tolist():
                self.encoder.write(row_of(finals, env), self.final_observations[env])
        # Gymnasium does not copy `final_obs`, so a reset that reuses the array destroys it.
        final, first = self.final_observations[self.truncated], self.observations[self.truncated]
        if np.array_equal(final, first) and not np.array_equal(final, before):
            warnings.warn(_OVERWRITTEN, stacklevel=2)

    def _each(self, batch: Any) -> Sequence[Any]:
        try:
            each = list(
                batch if self.encoder.is_box else iterate(self.env.observation_space, batch)
            )
        except (LookupError, TypeError, ValueError):
            each = []
        if len(each) != self.n_envs:
            raise InterfaceError(
                f"the observations are {checks.shown(batch)}: return one for each of "
                f"{self.n_envs} envs, batched as in observation_space"
            )
        return each

    def _read(
        self, batch: Any, info: Mapping[str, Any], acting: Array, only_those: bool = False
    ) -> None:
        """Encode the observations, and the masks of the envs that are `acting` on them."""
        arrays = self.encoder.batch_leaves(batch, self.n_envs)
        if arrays and only_those:
            self.encoder.write_batch([each[acting] for each in arrays], self.observations, acting)
        elif arrays:
            self.encoder.write_batch(arrays, self.observations)
        else:  # there is an object for each env, or a mistake that the encoder will name
            for index, observation in enumerate(self._each(batch)):
                if acting[index] or not only_those:
                    self.encoder.write(observation, self.observations[index])
        if self.masks is None:
            if MASK in info and self.codec.takes_env_masks:
                raise InterfaceError(checks.MASK_COMES_AND_GOES)
            return
        if not only_those:
            self.masks[:] = True
        masks = self._ask_masks() if self._ask_masks else info.get(MASK)
        is_given = True if self._ask_masks else to_numpy(info.get("_" + MASK, MASK in info))
        if (acting & np.logical_not(is_given)).any():
            raise InterfaceError(checks.MASK_COMES_AND_GOES)
        self.masks[acting] = self.codec.flat_masks(masks, np.flatnonzero(acting))

    def ask(self, request: Request) -> list[Any]:
        return request.put_to_batch(self.env)

    def save_state(self) -> Any:
        saved = super().save_state()
        return saved and saved | {"ended": self._ended.copy(), "tensors": self._takes_tensors}

    def load_state(self, state: Any) -> bool:
        if not super().load_state(state):
            return False
        self._ended, self._first_seed = state["ended"].copy(), None
        self._takes_tensors = state.get("tensors", False)
        return True


def _on_device(actions: Any, device: Any) -> Any:
    if isinstance(actions, dict):
        return {key: _on_device(each, device) for key, each in actions.items()}
    if isinstance(actions, tuple):
        return tuple(_on_device(each, device) for each in actions)
    return sys.modules["torch"].from_numpy(actions).to(device)


def _as_info(info: Any) -> Mapping[str, Any]:
    if not isinstance(info, Mapping):
        raise InterfaceError(f"info is {checks.shown(info)}: return a dict, with no DictInfoToList")
    return info


def _all_have(env: Any, name: str) -> bool:
    base = env.unwrapped
    is_of_envs = isinstance(base, SyncVectorEnv | AsyncVectorEnv)
    return is_of_envs and all(base.call("has_wrapper_attr", name))


def _mask_method(env: Any) -> Any:
    """A function that gives every env's `action_masks()`, or None if they have no such method."""
    base = env.unwrapped
    if method := getattr(env, "action_masks", None) or getattr(base, "action_masks", None):
        return method
    return (lambda: base.call("action_masks")) if _all_have(env, "action_masks") else None
