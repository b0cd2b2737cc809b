"""rsl_rl's `VecEnv`, which Isaac Lab, mjlab and MuJoCo Playground offer, known by its methods.

It has had three forms, and each is read as the newest.

version         get_observations()   step(actions)
1 (legged_gym)  tensor               tensor, critic's tensor or None, rewards, dones, extras
2               tensor, extras       tensor, rewards, dones, extras
3 and later     groups               groups, rewards, dones, extras

Version 1 gives the critic's first tensor in `get_privileged_observations()`, and version 2 always
in `extras["observations"]["critic"]`.
"""

import contextlib
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from trustclip.backends.tensors import Array, device_of, to_numpy
from trustclip.envs import checks
from trustclip.envs.adapters.base import Adapter
from trustclip.envs.adapters.batched import BatchDriver
from trustclip.envs.checks import InterfaceError
from trustclip.envs.drivers import Driver, DriverConfig
from trustclip.envs.requests import Request
from trustclip.envs.spaces.tree import Space
from trustclip.errors import UsageError, users_code

_INTERFACE = ("get_observations", "step", "num_envs", "num_actions")
_LOGGED = "env/"
Version = Literal[1, 2, 3]
Groups = Mapping[str, Any]

_RESULTS = {
    1: ("observations", "privileged_observations", "rewards", "dones", "extras"),
    2: ("observations", "rewards", "dones", "extras"),
    3: ("observations", "rewards", "dones", "extras"),
}


class RslRlAdapter(Adapter):
    """A batch of robots behind rsl_rl's `VecEnv` interface."""

    is_batch = True
    can_reset = False

    @staticmethod
    def accepts(thing: Any) -> bool:
        return not isinstance(thing, type) and all(hasattr(thing, name) for name in _INTERFACE)

    def spaces(self) -> tuple[Space, Space]:
        """The interface declares no bounds, so actions are not clipped."""
        with checks.calling("get_observations"), _inference_mode():
            _, groups = observe(self.env)
            observation_space = _space_of(groups, self.env.num_envs)
        return observation_space, spaces.Box(-np.inf, np.inf, (int(self.env.num_actions),))

    def views(self, observation_space: Any) -> dict[str, tuple[str, ...]]:
        """As in rsl_rl, a network reads the group of its own name, or else the group `policy`."""
        groups, views = observation_space.spaces, super().views(observation_space)
        for network in "actor", "critic":
            if name := next((each for each in (network, "policy") if each in groups), None):
                views[f"{network}_keys"] = (name,)
        return views

    def time_limit(self) -> int:
        # An evaluation first plays out the episodes that it finds under way.
        longest = getattr(self.env, "max_episode_length", None)
        return 0 if longest is None else 2 * int(min(to_numpy(longest).max(), 2**31))

    def close(self) -> None:
        if hasattr(self.env, "close"):  # it is not part of the interface
            with _inference_mode():
                self.env.close()

    def driver(self, envs: Sequence[Any], config: DriverConfig) -> Driver:
        return RslRlDriver(self.env, config)


class BareSimulator(RslRlAdapter):
    """An env of Isaac Lab or mjlab with no wrapper. It looks like one env, and is a whole batch."""

    def __init__(self, env: Any) -> None:
        raise UsageError(
            f"{type(checks.base_of(env)).__name__} steps a whole batch, as Isaac Lab's envs do: "
            "give it inside its simulator's wrapper for rsl_rl, as RslRlVecEnvWrapper(env)"
        )

    @staticmethod
    def accepts(thing: Any) -> bool:
        base = checks.base_of(thing)
        if isinstance(thing, type) or not getattr(base, "is_vector_env", False):
            return False
        # A wrapper that makes one true env of the batch has an action space of its own.
        is_still_batch = getattr(thing, "action_space", None) is getattr(base, "action_space", None)
        return is_still_batch and not RslRlAdapter.accepts(thing)


def _inference_mode() -> contextlib.AbstractContextManager[Any]:
    """rsl_rl steps an env in this mode, and the tensors made in it can change only in it."""
    import torch

    return torch.inference_mode()


def _space_of(values: Any, n_envs: int) -> Space:
    if isinstance(values, Mapping):
        return spaces.Dict([(key, _space_of(each, n_envs)) for key, each in values.items()])
    array = to_numpy(values)
    if array.shape[:1] != (n_envs,):
        raise InterfaceError(f"a group has shape {array.shape}: give it {n_envs} rows, as num_envs")
    if array.dtype == np.uint8:
        return spaces.Box(0, 255, array.shape[1:], np.uint8)
    return spaces.Box(-np.inf, np.inf, array.shape[1:])


class RslRlDriver(BatchDriver):
    """These envs reset and seed themselves, so training joins the episodes that are under way."""

    def __init__(self, env: Any, config: DriverConfig) -> None:
        import torch

        super().__init__(env, config)
        self._torch = torch
        self._device = getattr(env, "device", None)
        self._version: Version = 3
        self._joined_late = np.zeros(self.n_envs, bool)
        """The env's episode began before our reset, so its return is not known."""

    def reset(self, seed: int | None) -> None:
        self._n_steps = 0
        self._forget_ends()
        with checks.calling("get_observations"), _inference_mode():
            self._version, groups = observe(self.env)
            if self._version == 1 and not self._has_begun(groups):
                self.env.reset()
                _, groups = observe(self.env)
            self.encoder.write_batch(self._leaves(groups), self.observations)
            self._joined_late[:] = self._episode_lengths() > 0
        if self._device is None:  # MuJoCo Playground's wrapper may not say
            self._device = device_of(self.encoder.leaves[0].pick(groups))

    def _has_begun(self, groups: Groups) -> bool:
        """legged_gym leaves the first reset to the runner, and shows only zeros until then."""
        return bool(self._episode_lengths().any() or to_numpy(groups["policy"]).any())

    def _episode_lengths(self) -> Array:
        lengths = getattr(self.env, "episode_length_buf", np.zeros(self.n_envs))
        return self._column("episode_length_buf", lengths)

    def step(self, actions: Array) -> None:
        self._n_steps += 1
        with users_code(), self._torch.inference_mode():
            # NumPy makes the copy, since torch would wake its threads.
            result = self.env.step(self._torch.from_numpy(actions.copy()).to(self._device))
        with checks.calling("step"):
            groups, rewards, dones, extras = read_step(self._version, result)
            self.rewards[:] = self._column("rewards", rewards)
            self._tally([extras])
            self._read_ends(self._column("dones", dones) != 0, extras)
            self.encoder.write_batch(self._leaves(groups), self.observations)
            if not self._evaluating:
                self._log(extras.get("episode", extras.get("log", {})))

    def _log(self, values: Any) -> None:
        """As in rsl_rl, each entry of a tensor counts as one value."""
        if not isinstance(values, Mapping):
            raise InterfaceError(f"the log is {checks.shown(values)}: give a dict of numbers")
        for key, value in values.items():
            name, array = _LOGGED + str(key).lstrip("/"), to_numpy(value)
            if array.dtype.kind not in "biuf":
                message = f"the log's {checks.shown(key)} is not a number, so it is left out"
                warnings.warn(message, stacklevel=1)
            elif array.size == 1 and math.isfinite(number := array.item()):
                self.numbers.average(name, number)
            elif (finite := array[np.isfinite(array)]).size:
                self.numbers.average(name, float(finite.mean(dtype=float)), finite.size)

    def _read_ends(self, dones: Array, extras: Mapping[str, Any]) -> None:
        """Call this while `observations` are still those that were acted on."""
        if self._n_steps == 1 and self._evaluating and not self._episode_lengths().any():
            # Either every episode has just ended, or the env does not count its steps.
            self._joined_late |= not dones.all()
        self.terminated[:], self.truncated[:] = dones, False
        if not len(ended := np.flatnonzero(dones)):
            return
        self._note_ends(ended, [extras], whole=~self._joined_late[ended])
        self._joined_late[ended] = False
        self._restart_tallies(ended)  # of the episodes that were joined late too
        # With no final observation, rsl_rl bootstraps a time-out from the one before it.
        self.final_observations[ended] = self.observations[ended]
        if "time_outs" in extras:
            self.truncated[:] = dones & (self._column("time_outs", extras["time_outs"]) != 0)
            self.terminated &= ~self.truncated
        if extras.get("final_obs") is not None and self.truncated.any():
            self._read_finals(as_groups(extras["final_obs"]), np.flatnonzero(self.truncated))

    def _read_finals(self, groups: Groups, envs: Array) -> None:
        """Groups that no network reads may be left out."""
        for index, leaf in enumerate(self.encoder.leaves):
            if leaf.path[0] in groups:
                if (values := self.encoder.batch_leaf(index, groups, self.n_envs)) is None:
                    raise InterfaceError(f"final_obs must have the shape of the group {leaf.name}")
                self.encoder.write_leaf(index, values[envs], self.final_observations, envs)

    def ask(self, request: Request) -> list[Any]:
        with _inference_mode():
            return super().ask(request)

    def env_to_draw(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)  # Isaac Lab's wrapper does not draw

    def save_state(self) -> Any:
        saved = super().save_state()
        return saved and saved | {"joined_late": self._joined_late.copy()}

    def load_state(self, state: Any) -> bool:
        with _inference_mode():
            is_restored = super().load_state(state)
        if is_restored:
            self._joined_late[:] = state["joined_late"]
        return is_restored


def observe(env: Any) -> tuple[Version, Groups]:
    """The version of the env's interface, and its present observations."""
    given = env.get_observations()
    if isinstance(given, tuple) and len(given) == 2 and isinstance(given[1], Mapping):
        return 2, _named(given[0], _critic_in(given[1]))
    if hasattr(env, "get_privileged_observations") and not isinstance(given, Mapping):
        return 1, _named(given, env.get_privileged_observations())
    return 3, as_groups(given)


def read_step(version: Version, result: Any) -> tuple[Groups, Any, Any, Mapping[str, Any]]:
    """The groups, rewards, dones and extras."""
    if not (isinstance(result, tuple | list) and len(result) == len(_RESULTS[version])):
        raise InterfaceError(f"it must return ({', '.join(_RESULTS[version])})")
    rewards, dones = result[-3:-1]
    extras = checks.as_info("step", result[-1])
    if version == 1:
        groups = _named(result[0], result[1])
    elif version == 2:
        groups = _named(result[0], _critic_in(extras))
    else:
        groups = as_groups(result[0])
    return groups, rewards, dones, extras


def as_groups(observations: Any) -> Groups:
    if not isinstance(observations, Mapping):
        raise InterfaceError(
            f"the observations are a {type(observations).__name__}: return a TensorDict or a dict "
            'of groups, such as {"policy": tensor}, as rsl_rl has asked since version 3'
        )
    return observations


def _named(policy: Any, critic: Any) -> Groups:
    return {"policy": policy} if critic is None else {"policy": policy, "critic": critic}


def _critic_in(extras: Mapping[str, Any]) -> Any:
    return extras.get("observations", {}).get("critic")
