"""Clean batched transitions from a driver: checked, counted and, in training, normalised."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from trustclip.backends.cpu.loops.bundles import Bundle, compiled
from trustclip.backends.cpu.loops.calls import Task
from trustclip.backends.tensors import Array
from trustclip.envs.drivers import Driver
from trustclip.envs.stepping.normalize import (
    RunningMoments,
    Statistics,
    add_row,
    count_reward,
    scale_rewards,
)
from trustclip.envs.stepping.numbers import Stopwatch
from trustclip.envs.stepping.screen import Screen
from trustclip.errors import users_code


class Episode(NamedTuple):
    """An episode that has ended."""

    env: int
    score: float
    """Its return, before any normalisation."""
    length: int
    info: dict[str, float]


class Observed(Bundle):
    """What a player is shown of each env. Observations are flat, and not normalised."""

    observations: Array
    masks: Array  # with no columns if there are none
    starts: Array  # the observation is an episode's first
    cut: Array  # the last step ended an episode by truncation alone
    final_observations: Array  # of those episodes
    # The critic's own view is the columns of these from `first_state` on.
    states: Array
    final_states: Array
    first_state: int

    def __init__(self, observations: Array, masks: Array | None, finals: Array | None) -> None:
        n_envs = len(observations)
        self.observations = observations.reshape(n_envs, -1)
        self.final_observations = (observations if finals is None else finals).reshape(n_envs, -1)
        self.masks = np.zeros((n_envs, 0), bool) if masks is None else masks
        self.starts, self.cut = np.ones(n_envs, bool), np.zeros(n_envs, bool)
        self.states = self.final_states = np.zeros((n_envs, 0), np.float32)

    def of_rows(self, rows: slice) -> "Observed":
        """A view of some of the envs."""
        view = Observed(self.observations[rows], self.masks[rows], self.final_observations[rows])
        for name in "starts", "cut", "states", "final_states":
            setattr(view, name, getattr(self, name)[rows])
        view.first_state = self.first_state
        return view


class EnvBatch(Bundle):
    """A driver's envs, screened and counted. After `begin`, write `actions` and call `step`."""

    actions: Array
    step_driver: Task
    seen: Observed
    raw_rewards: Array
    rewards: Array
    terminated: Array
    truncated: Array
    valid: Array
    deciding: Array
    idle: Array
    statistics: Statistics
    screen: Screen
    sanitize_actions: Task  # call it with a range of envs before a step, if `screen.n_bad`
    # Counts, each env's (return, length) so far, and (env, return, length) of ended episodes.
    calls: int
    steps: int
    running: Array
    ended: Array  # each row goes on with its env's row of `final_info`
    final_info: Array
    n_ended: int
    take_ended: Task

    def __init__(
        self,
        driver: Driver,
        seed: int | None,
        normalizers: dict[str, RunningMoments] | None = None,
        on_bad_step: str = "stop",
    ) -> None:
        """Resets the driver. Only training has `normalizers`, which every step updates."""
        driver.start(seed)
        self._seed = seed
        self.driver = driver
        self.n_envs = n_envs = driver.n_envs
        self.actions = np.zeros((n_envs, driver.codec.action_size), np.float32)
        stepper = driver.stepper(self.actions)
        self.stopwatch = Stopwatch(stepper)
        """It does not see compiled envs, whose steps need no Python."""
        self.step_driver = stepper if driver.is_compiled else self.stopwatch.run
        self.idle = driver.idle
        self.seen = seen = Observed(driver.observations, driver.masks, driver.final_observations)
        self.raw_rewards, self.rewards = driver.rewards, np.zeros(n_envs, np.float32)
        self.terminated, self.truncated = driver.terminated, driver.truncated
        self.screen = screen = Screen(driver, on_bad_step == "skip", self._locate)
        self.valid, self.deciding = screen.valid, driver.deciding
        self.sanitize_actions = partial(screen.sanitize_actions, self.actions)
        if normalizers is not None:
            screen.on_skip = self._spoil_episodes
        seen.states, seen.final_states = driver.arrays.states, driver.arrays.final_states
        if driver.encoder.first_state < driver.encoder.size:
            seen.states, seen.final_states = seen.observations, seen.final_observations
            seen.first_state = driver.encoder.first_state
        self.statistics = Statistics(normalizers or {}, n_envs)

        self.running = np.zeros((n_envs, 2))
        self.final_info = driver.final_info
        self.ended = np.zeros((n_envs + 1024, 3 + self.final_info.shape[1]))
        self.take_ended = self._take_ended
        self._undrained: list[Episode] = []
        self.waited_for = set[int]()
        """In a `Round`, the envs whose episodes count and have not ended."""

    def reset(self, seed: int | None) -> None:
        self.driver.start(seed)
        self._seed = seed
        self.begin()

    def begin(self) -> None:
        """Take the observations of a reset."""
        self.terminated[:] = self.truncated[:] = self.seen.cut[:] = False
        self.seen.starts[:] = True
        self.driver.valid[:] = False  # a reset is no step to skip
        self.running[:] = self.statistics.discounted[:] = self.raw_rewards[:] = self.n_ended = 0
        self.screen.mark_bad(False)
        self.screen.run()
        self.driver.valid[:] = True
        self._update_observation_moments()

    @compiled
    def step(self) -> None:
        if self.screen.n_bad:
            self.sanitize_actions(0, len(self.actions))
        self.step_driver()
        self.count_step()

    @compiled
    def count_step(self) -> None:
        """What follows the driver's step, for a caller that has stepped it shard by shard."""
        self.calls += 1
        self.screen.run()
        self._update_observation_moments()
        seen, running = self.seen, self.running
        for env in range(len(running)):
            ends = self.terminated[env] or self.truncated[env]
            if ends or self.screen.completed[env]:
                seen.starts[env] = ends or not self.valid[env]
            seen.cut[env] = ends and not self.terminated[env]
            if self.valid[env]:
                self.steps += 1
                running[env, 0] += self.raw_rewards[env]
                running[env, 1] += 1.0
            if ends:
                record = self.ended[self.n_ended]
                record[0], record[1], record[2] = env, running[env, 0], running[env, 1]
                for at in range(self.final_info.shape[1]):
                    record[3 + at] = self.final_info[env, at]
                running[env, 0] = running[env, 1] = 0.0
                self.n_ended += 1
        self._scale_rewards()
        if self.n_ended + len(running) > len(self.ended):
            self.take_ended()

    def _spoil_episodes(self, skipped: Array) -> None:
        """Their returns are not known, so they will not be counted."""
        self.running[skipped, 0] = math.nan

    def _locate(self, env: int) -> tuple[str, int]:
        return self.driver.roster.name_of(env), self.calls

    @compiled
    def _update_observation_moments(self) -> None:
        statistics, observations = self.statistics, self.seen.observations
        if not statistics.observations.shape[1]:
            return
        for env in range(len(observations)):
            # An observation that only an idle step follows is not one that the policy acts on.
            if self.deciding[env] and not self.idle[env] and not self.screen.is_bad[env]:
                state = self.seen.states[env][self.seen.first_state :]
                add_row(statistics.observations, observations[env], len(observations))
                add_row(statistics.states, state, len(observations))

    @compiled
    def _scale_rewards(self) -> None:
        """By the running deviation of the discounted return, as Stable-Baselines3 does."""
        statistics, raw = self.statistics, self.raw_rewards
        if statistics.rewards.shape[1]:
            for env in range(len(raw)):
                if self.valid[env]:
                    count_reward(statistics, env, raw[env])
                if self.seen.starts[env]:
                    statistics.discounted[env] = 0.0
        scale_rewards(statistics, raw, self.rewards)

    def _take_ended(self) -> None:
        records, self.n_ended = self.ended[: self.n_ended], 0
        counted = records[:, :3].tolist()
        episodes = [Episode(int(env), score, int(length), {}) for env, score, length in counted]
        for key, column in self.driver.final_info_columns.items():
            for episode, value in zip(episodes, records[:, 3 + column].tolist(), strict=True):
                episode.info[key] = value
        if told := self.driver.drain_episodes():
            episodes = [
                Episode(
                    episode.env,
                    episode.score if end.score is None else end.score,
                    end.length or episode.length,
                    end.info,
                )
                for episode, end in zip(episodes, told, strict=True)
                if end.whole and not math.isnan(episode.score)
            ]
        episodes = [episode for episode in episodes if not math.isnan(episode.score)]
        self._undrained += episodes

    def drain_episodes(self) -> list[Episode]:
        """The whole episodes since the last call."""
        if self.n_ended:
            self._take_ended()
        episodes, self._undrained = self._undrained, []
        return episodes

    def save_state(self) -> dict[str, Any]:
        driver = self.driver
        return {
            "steps": self.steps,
            "running": self.running.copy(),
            "discounted": self.statistics.discounted[:, None].copy(),
            "starts": self.seen.starts.copy(),
            "is_bad": self.screen.is_bad.copy(),
            "observations": driver.observations.copy(),
            "masks": None if driver.masks is None else driver.masks.copy(),
            "envs": driver.save_state(),
            "seed": self._seed,
            "generators": driver.save_generators(),
        }

    def load_state(self, state: dict[str, Any], seed: int) -> bool:
        """Carry on from `state`. If the envs cannot, episodes restart and this gives False."""
        self.steps = state["steps"]
        self.calls = self.steps // self.n_envs
        with self.driver.playing():
            fits = len(state["running"]) == self.n_envs and self.driver.load_state(state["envs"])
        if not fits:
            with users_code():
                self.reset(seed)
            return False
        self._seed = state.get("seed", seed)
        self.driver.load_generators(self._seed, state.get("generators", {}))
        self.running[:] = state["running"]
        self.statistics.discounted[:] = state["discounted"][:, 0]
        self.seen.starts[:] = state.get("starts", self.running[:, 1] == 0)
        self.screen.mark_bad(state.get("is_bad", False))
        self.driver.observations[...] = state["observations"]
        if self.driver.masks is not None:
            self.driver.masks[...] = state["masks"]
        return True
