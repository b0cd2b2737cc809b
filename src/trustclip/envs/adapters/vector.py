"""Gymnasium's `VectorEnv`, in any autoreset mode."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import iterate
from gymnasium.wrappers.vector import RecordEpisodeStatistics

from trustclip.backends.tensors import Array, to_numpy
from trustclip.envs import checks
from trustclip.envs.adapters.base import Adapter
from trustclip.envs.adapters.gymnasium import GymnasiumAdapter, SerialDriver
from trustclip.envs.checks import MASK, InterfaceError
from trustclip.envs.drivers import Driver, DriverConfig, Traits
from trustclip.envs.episodes import SPLITS_GAMES, read_end
from trustclip.envs.identity import identity_of
from trustclip.envs.saving import has_protocol, layers_of, own_state, unpacked
from trustclip.envs.spaces.tree import Space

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


class VectorDriver(Driver):
    def __init__(self, env: Any, config: DriverConfig) -> None:
        super().__init__(env.num_envs, config.encoder, config.codec)
        self.env, self._info_keys = env, config.info_keys
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        # Resetting an env ourselves saves next-step mode its idle step. Only this class is known
        # to allow that: others, and wrappers, ignore `reset_mask` or reset everything.
        allows = type(env) is AsyncVectorEnv and env.shared_memory
        self._same_step = mode is AutoresetMode.SAME_STEP
        self.traits = Traits(skips_steps=mode is AutoresetMode.NEXT_STEP and not allows)
        self._ended, self._evaluating = np.zeros(self.n_envs, bool), config.evaluating
        # This wrapper forgets every env's sums when some envs are reset. Ours are right.
        is_recorded = any(isinstance(x, RecordEpisodeStatistics) for x in layers_of(env))
        self._wrong_sums = is_recorded and mode is AutoresetMode.DISABLED
        self._ask_masks = _mask_method(env)
        self._splits_games = hasattr(env, SPLITS_GAMES) or _all_have(env, SPLITS_GAMES)

    def reset(self, seed: int | None) -> None:
        self._ended[:], self._episodes = False, []
        with checks.calling("reset"):
            observations, info = self._reset(seed=None if seed is None else int(seed))
            if self.codec.mask_columns and not (self._ask_masks or MASK in info):
                self._ask_masks = lambda: self.observations[:, self.codec.mask_columns]
            self._expect_masks(self._ask_masks is not None or MASK in info)
            self._read(observations, info, ~self._ended)
            self._check_first("reset", observations)

    def _reset(self, **arguments: Any) -> tuple[Any, Mapping[str, Any]]:
        observations, info = checks.results_of("reset", self.env.reset(**arguments))
        return observations, _as_info(info)

    def step(self, actions: Array) -> None:
        self._n_steps += 1
        with checks.calling("step"):
            result = checks.results_of("step", self.env.step(self.codec.batch(actions)))
            observations, rewards, terminated, truncated, info = result
            self.rewards[:] = self._column("rewards", rewards)
            self.terminated[:] = self._column("terminated", terminated)
            self.truncated[:] = self._column("truncated", truncated)
            if self.traits.skips_steps:
                self.valid[:] = ~self._ended
            ended = self._ended = self.terminated | self.truncated
            before = self.observations[self.truncated]
            self._read(observations, _as_info(info), ~ended | self._same_step)
            if self._n_steps % checks.STEPS_BETWEEN_BOUNDS_CHECKS == 1:
                self._check_first("step", observations)
            if not ended.any():
                return
            self._note_ends(info)
            if self._same_step:
                self._read_final_observations(info, before)
                return
            self.final_observations[ended] = self.observations[ended]
        is_round_over = self._evaluating and ended.all() and not self._splits_games
        if not (self.traits.skips_steps or is_round_over):
            with checks.calling("reset"):
                observations, info = self._reset(options={"reset_mask": ended.copy()})
                self._read(observations, info, ended, only_those=True)

    def _column(self, name: str, values: Any) -> Array:
        column = to_numpy(values)
        if column.size != self.n_envs or column.dtype.kind not in "biuf":
            raise InterfaceError(
                f"{name} is {checks.shown(values)}: return an array of {self.n_envs} numbers"
            )
        return column.reshape(-1)

    def _check_first(self, method: str, observations: Any) -> None:
        self._check_bounds(method, self._each(observations)[0], self.env.single_observation_space)

    def _note_ends(self, info: Mapping[str, Any]) -> None:
        keys = ("episode", "lives", *self._info_keys)
        for index in np.flatnonzero(self._ended & self.valid).tolist():
            # Vector wrappers write at the top, and each env's last info is one level down.
            entries = _entries(info, index, keys)
            if self._wrong_sums:
                entries.pop("episode", None)
            entries |= _entries(info.get("final_info", {}), index, keys)
            self._episodes.append(
                read_end(self._n_steps, index, entries, self._info_keys, self._splits_games)
            )

    def _read_final_observations(self, info: Mapping[str, Any], before: Array) -> None:
        if "final_obs" not in info:
            raise InterfaceError(
                'an episode ended in same-step mode with no info["final_obs"]: return it, or '
                'correct metadata["autoreset_mode"]'
            )
        for index in np.flatnonzero(self._ended).tolist():
            self.encoder.write(_row(info["final_obs"], index), self.final_observations[index])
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
        plain = type(batch) is np.ndarray and batch.dtype in self.encoder.plain_dtypes
        if plain and not only_those and batch.shape == (self.n_envs, *self.encoder.plain_shape):
            self.observations[...] = batch.reshape(self.observations.shape)
        else:
            for index, observation in enumerate(self._each(batch)):
                if acting[index] or not only_those:
                    self.encoder.write(observation, self.observations[index])
        if self.masks is None:
            if MASK in info and self.codec.takes_env_masks:
                raise InterfaceError(checks.MASK_COMES_AND_GOES)
            return
        if not only_those:
            self.masks[:] = True
        asked = self._ask_masks() if self._ask_masks else None
        for index in np.flatnonzero(acting).tolist():
            if asked is None and not (MASK in info and info.get("_" + MASK, acting)[index]):
                raise InterfaceError(checks.MASK_COMES_AND_GOES)
            self.masks[index] = self.codec.flat_mask(
                _row(info[MASK] if asked is None else asked, index)
            )

    def save_state(self) -> Any:
        saved = own_state(self.env) if has_protocol(self.env) else None
        return saved and {"vector": saved["state"], "ended": self._ended.copy()}

    def load_state(self, state: Any) -> bool:
        if not (has_protocol(self.env) and isinstance(state, dict) and "vector" in state):
            return False
        self.env.load_state(unpacked(state["vector"]))
        self._ended = state["ended"].copy()
        return True


def _as_info(info: Any) -> Mapping[str, Any]:
    if not isinstance(info, Mapping):
        raise InterfaceError(f"info is {checks.shown(info)}: return a dict, with no DictInfoToList")
    return info


def _row(batch: Any, index: int) -> Any:
    """One env's entry of a vector env's info, in which dicts are batched key by key."""
    if isinstance(batch, dict):
        return {key: _row(value, index) for key, value in batch.items()}
    return batch[index] if isinstance(batch, list | tuple) or np.ndim(batch) else None


def _entries(info: Any, index: int, keys: Sequence[str]) -> dict[str, Any]:
    """Those of `keys` that env `index` gave, from a batched info or a list of each env's."""
    if not isinstance(info, Mapping):
        return dict(info[index] or {})
    given = [
        key for key in keys if key in info and ("_" + key not in info or info["_" + key][index])
    ]
    return {key: _row(info[key], index) for key in given}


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
