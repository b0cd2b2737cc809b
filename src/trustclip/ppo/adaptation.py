"""The settings that follow the env as training goes, such as `gamma: auto` and `explore_first`.

Random play cannot show how far ahead a task needs to look, so these read training's own episodes.
Nothing here depends on a timing or on the rewards' units, and all ranks hold the same.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trustclip.policies.base import Policy
from trustclip.ppo.collector import Collector
from trustclip.ppo.ranks import Ranks
from trustclip.ppo.rollout import Rollout
from trustclip.settings.config import PPOConfig


class Traces(NamedTuple):
    shortest: float
    first: float
    """A new critic knows nothing of what an action leads to."""
    longest: float


# A horizon is 1 / (1 - gamma), and a trace 1 / (1 - gae_lambda). Both are in steps.
_SHORTEST_HORIZON, _LONGEST_HORIZON = 30.0, 10_000.0
# An agent that can fail, and that looks further ahead than this, learns to stand still.
_HORIZON_WITH_ENDS = 100.0
_TRACES = Traces(10.0, 16.0, 64.0)
# A robot falls long after the step that was at fault, but only a deep rollout holds both.
_TRACES_WITH_FALLS, _DEEP_ROLLOUT = Traces(16.0, 32.0, 128.0), 256
_TRACES_IN_AN_EPISODE = 8
_ADVANTAGE_MEMORY = 50  # rollouts
_AFTER_A_STALL, _AFTER_A_RECORD = 1.3, 0.85
_WINDOW_STEPS, _WINDOW_EPISODES = 10_000, 16  # a window of returns has at least this much of each


def gamma_for(config: PPOConfig, episode_length: float, terminates: bool = False) -> float:
    """The discount. `auto` looks about one episode ahead."""
    if config.gamma != "auto":
        return config.gamma
    longest = _HORIZON_WITH_ENDS if terminates else _LONGEST_HORIZON
    return 1 - 1 / min(max(episode_length, _SHORTEST_HORIZON), longest)


@dataclass
class Adaptation:
    """What training has seen of the env so far. It is plain numbers, which a checkpoint keeps."""

    steps: float = 0.0
    terminations: float = 0.0
    episode_length: float = 0.0
    """The mean of the latest episodes or, before any has ended, the steps of each env."""
    blind_steps: float = 0.0
    """Those taken before anything told one action from another."""
    trace: float = _TRACES.first
    record: float | None = None
    """The highest mean return of a window."""
    window_start: float = 0.0
    window_episodes: float = 0.0
    window_returns: float = 0.0
    advantage_variance: float = 0.0
    advantage_rollouts: int = 0
    """How many that is the mean of."""

    def observe(self, policy: Policy, collector: Collector, ranks: Ranks) -> None:
        """Take in a rollout, if a setting needs that. Every rank must call this."""
        config = policy.config
        is_auto = "auto" in (config.gamma, config.gae_lambda)
        if not (is_auto or config.explore_first or config.center_rewards):
            return
        rollout = collector.rollout
        valid = rollout.valid[: rollout.depth]
        n_terminated = np.count_nonzero(rollout.terminated[: rollout.depth] & valid)
        is_blind = self.blind_steps == self.steps
        if is_blind and len(rewards := rollout.rewards[: rollout.depth][valid]):
            # A steady reward does tell episodes apart, if they terminate.
            is_blind = np.ptp(rewards) == 0 and not (n_terminated and rewards[0])
        lengths = collector.recent.results.means()[:, 1]
        returns = [episode.score for episode in collector.episodes]
        local = [np.count_nonzero(valid), n_terminated, not is_blind, len(returns), sum(returns)]
        ranks.add_up(sums := np.array([*local, len(lengths), lengths.sum()], float))
        steps, terminations, n_seeing, episodes, total_return, n_lengths, length = sums.tolist()

        self.terminations += terminations
        can_fall = policy.codec.has_joints and self.terminations > 0
        traces = _TRACES_WITH_FALLS if can_fall and config.n_steps >= _DEEP_ROLLOUT else _TRACES
        if not self.steps:
            self.trace = traces.first
        self.steps += steps
        if n_lengths:
            self.episode_length = length / n_lengths
        elif not self.terminations:
            self.episode_length = self.steps / (rollout.n_envs * ranks.size)
        if not n_seeing:
            self.blind_steps = self.window_start = self.steps
            return
        self.window_episodes += episodes
        self.window_returns += total_return
        is_long_enough = self.steps - self.window_start >= _WINDOW_STEPS
        if is_long_enough and self.window_episodes >= _WINDOW_EPISODES:
            self._end_window(traces)

    def _end_window(self, traces: Traces) -> None:
        """A short trace learns fast, but leans on the critic. When learning stalls, lean less."""
        mean = self.window_returns / self.window_episodes
        if self.record is None or mean > self.record:
            self.record = mean
            self.trace = max(self.trace * _AFTER_A_RECORD, traces.shortest)
        else:
            self.trace = min(self.trace * _AFTER_A_STALL, traces.longest)
            if not self.terminations:  # with no end to look toward, a longer one is only noise
                longest = max(self.episode_length / _TRACES_IN_AN_EPISODE, traces.first)
                self.trace = min(self.trace, longest)
        self.window_start = self.steps
        self.window_episodes = self.window_returns = 0.0

    def standardise_advantages(self, rollout: Rollout, ranks: Ranks) -> None:
        """In place, by the latest rollouts' deviation. Every rank must call this.

        By its own, a rollout in which nothing happened would move the policy as far as any other.
        """
        advantages = rollout.advantages[: rollout.depth]
        found = advantages[rollout.valid[: rollout.depth]].astype(float)
        ranks.add_up(sums := np.array([len(found), found.sum(), np.square(found).sum()]))
        mean, mean_square = (sums[1:] / max(sums[0], 1)).tolist()
        self.advantage_rollouts = min(self.advantage_rollouts + 1, _ADVANTAGE_MEMORY)
        change = max(mean_square - mean**2, 0) - self.advantage_variance
        self.advantage_variance += change / self.advantage_rollouts
        advantages[...] = (advantages - mean) / (self.advantage_variance**0.5 + 1e-8)

    def for_a_new_run(self) -> "Adaptation":
        """The critic's unit rests on the counts. The returns may be of another task."""
        counts = self.steps, self.terminations, self.episode_length
        return Adaptation(*counts, self.steps, self.trace, window_start=self.steps)

    @property
    def termination_rate(self) -> float:
        return self.terminations / max(self.steps, 1)

    def gamma(self, config: PPOConfig) -> float:
        return gamma_for(config, self.episode_length, self.terminations > 0)

    def gae_lambda(self, config: PPOConfig) -> float:
        return 1 - 1 / self.trace if config.gae_lambda == "auto" else config.gae_lambda

    def exploration(self, config: PPOConfig, total_steps: int) -> float:
        """1 until there is something to learn from, and then falling to 0 over `explore_first`."""
        span = config.explore_first * total_steps
        return max(0.0, 1 - (self.steps - self.blind_steps) / span) if span else 0.0
