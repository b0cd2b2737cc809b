"""Gymnasium's single envs, which are stepped one after another."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from trustclip.backends.tensors import Array
from trustclip.envs import checks
from trustclip.envs.adapters.base import Adapter
from trustclip.envs.checks import MASK, PLAIN_NUMBERS, InterfaceError
from trustclip.envs.drivers import Driver, DriverConfig
from trustclip.envs.saving import all_or_none, is_known, layers_of, load_env, save_env
from trustclip.envs.spaces.tree import Space
from trustclip.envs.stepping.episodes import SPLITS_GAMES, read_end, recorded_score
from trustclip.envs.stepping.info_keys import Tally


class GymnasiumAdapter(Adapter):
    """A single `gymnasium.Env`."""

    registries = ("gymnasium:registry",)

    @staticmethod
    def accepts(thing: Any) -> bool:
        return isinstance(thing, gym.Env)

    @staticmethod
    def make(env_id: str, n_envs: int, kwargs: Mapping[str, Any]) -> Any:
        return gym.make(env_id.rpartition(":")[2], **kwargs)

    def spaces(self) -> tuple[Space, Space]:
        return checks.declared_spaces(self.env)

    def time_limit(self) -> int:
        limits = [getattr(layer, "_max_episode_steps", 0) for layer in self.layers()]
        if hasattr(self.env.unwrapped, "ale"):  # a step is at least one frame
            limits.append(self.env.unwrapped.ale.getInt("max_num_frames_per_episode"))
        return min((each for each in limits if isinstance(each, int) and each > 0), default=0)

    def driver(self, envs: Sequence[Any], config: DriverConfig) -> Driver:
        return SerialDriver(envs, config)


class SerialDriver(Driver):
    """Steps single envs in turn, and resets each in the step that ends its episode."""

    def __init__(self, envs: Sequence[gym.Env[Any, Any]], config: DriverConfig) -> None:
        super().__init__(len(envs), config.encoder, config.codec, config.arrays)
        self.envs = envs
        self._info_keys = config.info_keys
        self._first = config.first
        self._tally = Tally(config.info_keys)
        self._steps: list[Callable[[Any], Any]] = [env.step for env in envs]
        self._rows = [row.reshape(self.encoder.plain_shape) for row in self.observations]
        self._reward_view: Any = self.rewards.data  # assigns in a third of NumPy's time
        self._mask_methods = [*map(_mask_method, envs)]
        self._splits_games = envs[0].has_wrapper_attr(SPLITS_GAMES)
        self._any_ended = False
        self._evaluating = config.evaluating
        self._finished: set[int] = set()
        """In an evaluation, the envs that have played their episode."""
        # Gymnasium's cheapest envs would notice the cost of habits that they do not have.
        self.may_draw_globally = not all(map(is_known, envs))
        self._decode = self.codec.each if self.may_draw_globally else self.codec.each_plain

    def reset(self, seed: int | None) -> None:
        self._episodes = []
        self._finished = set()
        self._any_ended = True
        self._tally.clear()
        for index in range(self.n_envs):
            seeding = {"seed": None if seed is None else int(seed) + self._first + index}
            observation = self._reset_one(index, seeding)
        self._check_bounds("reset", observation, self.envs[-1].observation_space)

    def step(self, actions: Array) -> None:
        # This loop is most of what we add to a cheap env, so the usual types skip the checks.
        if self._any_ended:
            self.terminated.fill(False)
            self.truncated.fill(False)
            self.rewards.fill(0)
            self._any_ended = False
        self._n_steps += 1
        shape, dtypes = self.encoder.plain_shape, self.encoder.plain_dtypes
        finished, observation, tallies = self._finished, None, bool(self._tally)
        for index, action in enumerate(self._decode(actions)):
            if index in finished:
                continue
            try:
                result = self._steps[index](action)
                if type(result) is not tuple or len(result) != 5:
                    result = checks.results_of("step", result)
                observation, reward, terminated, truncated, info = result

                if type(reward) not in PLAIN_NUMBERS:
                    reward = checks.as_reward(reward)
                self._reward_view[index] = reward
                if type(info) is not dict:
                    info = checks.as_info("step", info)
                if tallies:
                    self._tally.add(self._first + index, info)
                if terminated is not False or truncated is not False:
                    terminated, truncated = checks.as_flags(terminated, truncated)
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
            except BaseException:  # a `with` around every step would cost too much
                with checks.calling("step", self._first + index):
                    raise
        if self._n_steps % checks.STEPS_BETWEEN_BOUNDS_CHECKS == 1 and observation is not None:
            self._check_bounds("step", observation, self.envs[-1].observation_space)

    def _end(
        self, index: int, final: Any, terminated: bool, truncated: bool, info: Mapping[str, Any]
    ) -> Any:
        """Note the end of an episode, and start the next. Gives its first observation."""
        self.terminated[index] = terminated
        self.truncated[index] = truncated
        self._any_ended = True
        self.encoder.write(final, self.final_observations[index])
        self._episodes.append(
            read_end(
                self._n_steps,
                self._first + index,
                info,
                self._info_keys,
                self._splits_games,
                self._tally,
            )
        )
        if self._evaluating and self._episodes[-1].whole:
            self._finished.add(index)
            return final
        return self._reset_one(index, {})

    def _reset_one(self, index: int, seeding: Mapping[str, Any]) -> Any:
        with checks.calling("reset", self._first + index):
            observation, info = checks.results_of("reset", self.envs[index].reset(**seeding))
            info = checks.as_info("reset", info)
            if self.codec.mask_columns and not (self._mask_methods[index] or MASK in info):
                row = self.observations[index]
                self._mask_methods[index] = partial(row.take, self.codec.mask_columns)
            self._expect_masks(self._mask_methods[index] is not None or MASK in info)
            self.encoder.write(observation, self.observations[index])
            self._read_mask(index, info)
        return observation

    def _read_mask(self, index: int, info: Mapping[str, Any]) -> None:
        method = self._mask_methods[index]
        given = method is not None or MASK in info
        if given and self.masks is not None:
            self.codec.write_mask(method() if method else info[MASK], self.masks[index])
        elif self.masks is not None or (given and self.codec.takes_env_masks):
            raise InterfaceError(checks.MASK_COMES_AND_GOES)

    def recorded_scores(self) -> dict[int, float]:
        scores = enumerate(map(recorded_score, map(layers_of, self.envs)), self._first)
        return {env: score for env, score in scores if score is not None}

    def save_state(self) -> Any:
        states = [save_env(env) for env in self.envs]
        for index, state in enumerate(states):
            if state is not None and self._tally:
                state["tally"] = self._tally.save_state(self._first + index)
        return all_or_none(states)

    def load_state(self, state: Any) -> bool:
        if not (isinstance(state, list) and all(map(load_env, self.envs, state))):
            return False
        for index, each in enumerate(state):
            self._tally.load_state(self._first + index, each.get("tally", ()))
        return True


def _mask_method(env: Any) -> Callable[[], Any] | None:
    """Some envs keep their mask in an attribute of that name, and not behind a method."""
    if not env.has_wrapper_attr("action_masks"):
        return None
    found = env.get_wrapper_attr("action_masks")
    return found if callable(found) else partial(env.get_wrapper_attr, "action_masks")
