"""Gymnasium's `VectorEnv`, in any autoreset mode."""

import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import iterate
from gymnasium.wrappers.vector import RecordEpisodeStatistics

from trustclip.backends.tensors import Array, is_torch, to_numpy
from trustclip.envs import checks
from trustclip.envs.adapters import autoreset
from trustclip.envs.adapters.base import NORMALISER_MARK, Adapter, identity_of
from trustclip.envs.adapters.batched import BatchDriver, numbers_in
from trustclip.envs.adapters.envpool import LEGAL_ACTIONS
from trustclip.envs.adapters.gymnasium import GymnasiumAdapter, SerialDriver
from trustclip.envs.checks import MASK, InterfaceError
from trustclip.envs.drivers import Driver, DriverConfig
from trustclip.envs.requests import Request
from trustclip.envs.saving import layers_of
from trustclip.envs.spaces.tree import Space, assemble, leaves, map_leaves, row_of
from trustclip.envs.stepping.episodes import SPLITS_GAMES


class VectorAdapter(Adapter):
    """A `gymnasium.vector.VectorEnv`."""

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

    def normalises_itself(self) -> bool:
        return super().normalises_itself() or _all_have(self.env, NORMALISER_MARK)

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
    """Steps a `VectorEnv`, and reads the ends of episodes as its autoreset mode gives them."""

    def __init__(self, env: Any, config: DriverConfig) -> None:
        super().__init__(env, config)
        self._declared = mode = autoreset.declared_mode(env)
        holds_envs = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        # Resetting an env ourselves saves next-step mode its idle step. Only this class is known
        # to allow that: others, and wrappers, ignore `reset_mask` or reset everything.
        allows = type(env) is AsyncVectorEnv and env.shared_memory
        is_next_step = mode in (None, AutoresetMode.NEXT_STEP)
        self.skips_steps = is_next_step and not allows
        self._same_step = mode is AutoresetMode.SAME_STEP
        # Gymnasium's own classes do as they declare, and a wrapper may pay for a reset.
        self._may_be_same_step = not holds_envs
        self._checks_resets = mode is None or (env is env.unwrapped and not holds_envs)
        self._overwrite_check = autoreset.OverwriteCheck()
        self._ended = np.zeros(self.n_envs, bool)
        # This wrapper forgets every env's sums when some envs are reset. Ours are right.
        is_recorded = any(isinstance(x, RecordEpisodeStatistics) for x in layers_of(env))
        self._wrong_sums = is_recorded and mode is AutoresetMode.DISABLED
        self._ask_masks = _mask_method(env)
        self._splits_games = hasattr(env, SPLITS_GAMES) or _all_have(env, SPLITS_GAMES)
        self._device: Any = None
        """Where the observations are, if they are tensors. The actions then go there too."""
        self._takes_tensors = not holds_envs

    def reset(self, seed: int | None) -> None:
        self._ended[:] = self.idle[:] = False
        self._forget_ends()
        with checks.calling("reset"):
            observations, info = self._reset(seed=None if seed is None else int(seed))
            if self.codec.mask_columns and not (self._ask_masks or MASK in info):
                self._ask_masks = lambda: self.observations[:, self.codec.mask_columns]
            self._expect_masks(self._ask_masks is not None or MASK in info)
            self._read_observations(observations)
            self._read_masks(info, ~self._ended)
            self._check_first("reset", observations)
        first = self.encoder.leaves[0].pick(observations)
        self._device = first.device if is_torch(first) and self._takes_tensors else None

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
            ended = self._ended = self.terminated | self.truncated
            if self._checks_resets and (self.rewards[self.idle].any() or ended[self.idle].any()):
                raise InterfaceError(autoreset.NOT_A_RESET)
            self.valid[:] = ~self.idle
            before = self.observations[ended]
            self._read_observations(observations)
            info = _as_info(info)
            if ended.any():
                self._read_final_observations(info, before)
            self._read_masks(info, ~ended | self._same_step)
            if self.skips_steps:
                self.idle[:] = ended
            if self._tallies:
                self._tally([info.get("final_info", {}), info])
            if self._n_steps % checks.STEPS_BETWEEN_BOUNDS_CHECKS == 1:
                self._check_first("step", observations)
            if not ended.any():
                return
            self._read_ends(info)
        is_round_over = self._evaluating and ended.all() and not self._splits_games
        if not (self._same_step or self.skips_steps or is_round_over):
            with checks.calling("reset"):
                observations, info = self._reset(options={"reset_mask": ended.copy()})
                self._read_observations(observations, ended)
                self._read_masks(info, ended, keep_rest=True)

    def _step_env(self, actions: Array) -> Any:
        batch = self.codec.batch(actions)
        if self._device is not None:
            from_numpy = sys.modules["torch"].from_numpy
            batch = map_leaves(lambda each: from_numpy(each).to(self._device), batch)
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
        """`before` is what the envs that have ended acted on."""
        ended, finals = self._ended, autoreset.final_observations_in(info)
        if finals is None and self._same_step:
            raise InterfaceError(autoreset.NO_FINAL_OBSERVATION)
        if finals is None or not (self._same_step or self._may_be_same_step):
            self.final_observations[ended] = self.observations[ended]
            return
        self._write_finals(finals, np.flatnonzero(ended))
        if not self._same_step and self._has_reset(before):
            self._use_same_step()
        is_checked = self._same_step and not (self._evaluating or self._overwrite_check.is_cleared)
        if is_checked and (cut := self.truncated).any():
            last_two = before[cut[ended]], self.final_observations[cut]
            self._overwrite_check.check(*last_two, self.observations[cut])

    def _write_finals(self, finals: Any, envs: Array) -> None:
        """`finals` has a row or an object for every env, or a row for each of `envs`."""
        if not (isinstance(finals, list | tuple) or getattr(finals, "dtype", 0) == "O"):
            if arrays := self.encoder.batch_leaves(finals, self.n_envs):
                arrays = [each[envs] for each in arrays]
            arrays = arrays or self._leaves(finals, len(envs))
            self.encoder.write_batch(arrays, self.final_observations, envs)
            return
        for env in envs.tolist():
            self.encoder.write(row_of(finals, env), self.final_observations[env])

    def _has_reset(self, before: Array) -> bool:
        """Whether the step gave first observations, whatever mode the env declares."""
        given = self.observations[self._ended]
        if not np.array_equal(given, self.final_observations[self._ended], equal_nan=True):
            return True
        # An observation that never changes shows nothing. Then a final one in `info` decides.
        return self._declared is None and np.array_equal(given, before)

    def _use_same_step(self) -> None:
        self._same_step = True
        self.skips_steps = False
        self.idle[:] = False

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

    def _read_observations(self, batch: Any, only: Array | None = None) -> None:
        arrays = self.encoder.batch_leaves(batch, self.n_envs)
        if arrays and only is not None:
            self.encoder.write_batch([each[only] for each in arrays], self.observations, only)
        elif arrays:
            self.encoder.write_batch(arrays, self.observations)
        else:  # there is an object for each env, or a mistake that the encoder will name
            for index, observation in enumerate(self._each(batch)):
                if only is None or only[index]:
                    self.encoder.write(observation, self.observations[index])

    def _read_masks(self, info: Mapping[str, Any], acting: Array, keep_rest: bool = False) -> None:
        """Those of the envs that are `acting` on their observations."""
        if self.masks is None:
            if MASK in info and self.codec.takes_env_masks:
                raise InterfaceError(checks.MASK_COMES_AND_GOES)
            return
        if not keep_rest:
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
        return saved and saved | {"ended": self._ended.copy(), "same_step": self._same_step}

    def load_state(self, state: Any) -> bool:
        if not super().load_state(state):
            return False
        if state.get("same_step"):
            self._use_same_step()
        self._ended = state["ended"].copy()
        self.idle[:] = self._ended & self.skips_steps
        return True


def _as_info(info: Any) -> Mapping[str, Any]:
    if not isinstance(info, Mapping):
        raise InterfaceError(f"info is {checks.shown(info)}: return a dict, with no DictInfoToList")
    if LEGAL_ACTIONS in info:  # from an EnvPool inside a wrapper
        return {MASK: info[LEGAL_ACTIONS], **info}
    return info


def _all_have(env: Any, name: str) -> bool:
    base = env.unwrapped
    is_of_envs = isinstance(base, SyncVectorEnv | AsyncVectorEnv)
    return is_of_envs and all(base.call("has_wrapper_attr", name))


def _mask_method(env: Any) -> Any:
    """A function that gives every env's `action_masks()`, or None if they have no such method."""
    base = env.unwrapped
    for layer in *layers_of(env), base:
        if (found := getattr(layer, "action_masks", None)) is not None:
            return found if callable(found) else partial(getattr, layer, "action_masks")
    return (lambda: base.call("action_masks")) if _all_have(env, "action_masks") else None
