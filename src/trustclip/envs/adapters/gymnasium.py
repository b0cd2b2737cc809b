"""The driver that steps Python envs in this process."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from trustclip.backends.tensors import Array
from trustclip.envs import checks
from trustclip.envs.checks import MASK, PLAIN_NUMBERS, InterfaceError
from trustclip.envs.drivers import Driver, StepArrays
from trustclip.envs.episodes import DEFAULT_INFO_KEYS, SPLITS_GAMES, read_end
from trustclip.envs.saving import all_or_none, load_env, save_env
from trustclip.envs.spaces.actions import ActionCodec
from trustclip.envs.spaces.observations import ObservationEncoder


class SerialDriver(Driver):
    """Steps Python envs one after another. In a worker, they are those from `first` on."""

    def __init__(
        self,
        envs: Sequence[gym.Env[Any, Any]],
        encoder: ObservationEncoder,
        codec: ActionCodec,
        info_keys: Sequence[str] = DEFAULT_INFO_KEYS,
        arrays: StepArrays | None = None,
        first: int = 0,
    ) -> None:
        super().__init__(len(envs), encoder, codec, arrays)
        self.envs, self._info_keys, self._first = envs, info_keys, first
        self._steps: list[Callable[[Any], Any]] = [env.step for env in envs]
        self._rows = [row.reshape(encoder.plain_shape) for row in self.observations]
        self._reward_view: Any = self.rewards.data  # assigns in a third of NumPy's time
        self._mask_methods = [
            env.get_wrapper_attr("action_masks") if env.has_wrapper_attr("action_masks") else None
            for env in envs
        ]
        self._splits_games = envs[0].has_wrapper_attr(SPLITS_GAMES)
        self._n_steps = self._next_bounds_check = 0
        self._any_ended = False
        self._fresh_seed: tuple[int, int] | None = None
        """(`_n_steps`, seed) at the last seeded reset."""

    def reset(self, seed: int | None) -> None:
        self._episodes, self._any_ended = [], True
        self._fresh_seed = None if seed is None else (self._n_steps, int(seed) + self._first)
        for index in range(self.n_envs):
            seeding = {"seed": None if seed is None else int(seed) + self._first + index}
            observation = self._reset_one(index, seeding)
        self._check_bounds("reset", observation, again_in=1)

    def step(self, actions: Array) -> None:
        # This loop is most of what we add to a cheap env, so the usual types are known on sight.
        if self._any_ended:
            self.terminated.fill(False)
            self.truncated.fill(False)
            self._any_ended = False
        self._n_steps += 1
        shape, dtypes = self.encoder.plain_shape, self.encoder.plain_dtypes
        for index, action in enumerate(self.codec.each(actions)):
            try:
                try:
                    result = self._steps[index](action)
                except Exception as error:
                    checks.refuse_if_interface("step", error)
                    if not (isinstance(error, AttributeError) and _is_about_int(error, action)):
                        raise
                    result = self._step_again_with_numpy(index, action)
                if type(result) is not tuple or len(result) != 5:
                    result = checks.results_of("step", result)
                observation, reward, terminated, truncated, info = result

                if type(reward) not in PLAIN_NUMBERS:
                    reward = checks.as_reward(reward)
                self._reward_view[index] = reward
                if type(info) is not dict:
                    info = checks.as_info("step", info)
                if terminated is not False or truncated is not False:
                    terminated = checks.as_flag("terminated", terminated)
                    truncated = checks.as_flag("truncated", truncated)
                    if terminated or truncated:
                        observation = self._end(index, observation, terminated, truncated, info)
                        continue

                plain = type(observation) is np.ndarray and observation.dtype in dtypes
                if plain and observation.shape == shape:
                    self._rows[index][...] = observation
                else:
                    self.encoder.write(observation, self.observations[index])
                if self.masks is not None or MASK in info:
                    self._read_mask(index, info)
            except InterfaceError as error:
                raise error.of(self._first + index, "step") from None
        if self._n_steps == self._next_bounds_check:
            self._check_bounds("step", observation, checks.STEPS_BETWEEN_BOUNDS_CHECKS)

    def _end(
        self, index: int, final: Any, terminated: bool, truncated: bool, info: Mapping[str, Any]
    ) -> Any:
        """Note the end of an episode, and start the next. Gives its first observation."""
        self.terminated[index], self.truncated[index], self._any_ended = terminated, truncated, True
        self.encoder.write(final, self.final_observations[index])
        self._episodes.append(
            read_end(self._n_steps, self._first + index, info, self._info_keys, self._splits_games)
        )
        return self._reset_one(index, {})

    def _reset_one(self, index: int, seeding: Mapping[str, Any]) -> Any:
        try:
            try:
                result = self.envs[index].reset(**seeding)
            except Exception as error:
                checks.refuse_if_interface("reset", error)
                raise
            observation, info = checks.results_of("reset", result)
            info = info if type(info) is dict else checks.as_info("reset", info)
            self._expect_masks(self._mask_methods[index] is not None or MASK in info)
            self.encoder.write(observation, self.observations[index])
            self._read_mask(index, info)
        except InterfaceError as error:
            raise error.of(self._first + index, "reset") from None
        return observation

    def _read_mask(self, index: int, info: Mapping[str, Any]) -> None:
        method = self._mask_methods[index]
        given = method is not None or MASK in info
        if given and self.masks is not None:
            self.codec.write_mask(method() if method else info[MASK], self.masks[index])
        elif self.masks is not None or (given and self.codec.mask_size):
            raise InterfaceError(checks.MASK_COMES_AND_GOES)

    def _check_bounds(self, method: str, observation: Any, again_in: int) -> None:
        if self._next_bounds_check >= 0:
            space = self.envs[-1].observation_space
            warned = checks.warn_if_out_of_bounds(method, observation, space)
            self._next_bounds_check = -1 if warned else self._n_steps + again_in

    def _step_again_with_numpy(self, index: int, action: int) -> Any:
        """Some envs need a Python int, and others call `action.item()`. Only a failure tells."""
        self._give_numpy_actions(index)
        if self._fresh_seed and self._fresh_seed[0] + 1 == self._n_steps:
            self._reset_one(index, {"seed": self._fresh_seed[1] + index})  # undoes the half step
        else:
            warnings.warn(
                "the env's step failed on a Python int, and was called again with a NumPy one. "
                "If it had changed anything by then, begin it with action = np.int64(action)",
                stacklevel=1,
            )
        return self._steps[index](action)

    def _give_numpy_actions(self, index: int) -> None:
        self._steps[index] = _NumpyStep(self.envs[index])

    def save_state(self) -> Any:
        states = [save_env(env) for env in self.envs]
        for state, step in zip(states, self._steps, strict=True):
            if state is not None and isinstance(step, _NumpyStep):
                state["numpy_actions"] = True
        return all_or_none(states)

    def load_state(self, state: Any) -> bool:
        if not (isinstance(state, list) and all(map(load_env, self.envs, state))):
            return False
        self._fresh_seed = None
        for index, each in enumerate(state):
            if each.get("numpy_actions"):
                self._give_numpy_actions(index)
        return True


@dataclass
class _NumpyStep:
    env: gym.Env[Any, Any]

    def __call__(self, action: int) -> Any:
        return self.env.step(self.env.action_space.dtype.type(action))  # type: ignore[union-attr]


def _is_about_int(error: AttributeError, action: Any) -> bool:
    return type(action) is int and error.obj is action and hasattr(np.int64, error.name or "")
