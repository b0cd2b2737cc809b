"""The state of training in one process, and one iteration of it."""

import math
import time
import warnings
from typing import Any

import numpy as np

from trustclip.envs.batch import EnvBatch
from trustclip.envs.source import EnvSource
from trustclip.errors import BadValueError, UsageError
from trustclip.policies.model import Model, refuse_if_too_large
from trustclip.ppo import loop
from trustclip.ppo.buffer import RolloutBuffer
from trustclip.ppo.metrics import Metrics
from trustclip.ppo.ranks import Ranks

_COUNTERS = ("iteration", "steps", "episodes", "seconds", "planned_steps")
_MOST_PLOTTED_ROWS = 2048


def derived_seed(*keys: int) -> int:
    """Env i is seeded with this plus i. Hashing keeps neighbouring seeds from sharing envs."""
    return int(np.random.SeedSequence([len(keys), *keys]).generate_state(1)[0] >> 1)


class Trainer:
    def __init__(self, model: Model, seed: int, ranks: Ranks) -> None:
        self.model, self.config, self.seed, self.ranks = model, model.config, seed, ranks
        self.iteration = self.steps = self.episodes = self.planned_steps = 0
        self.seconds = 0.0
        self.rng = np.random.default_rng([seed, ranks.rank, 1])
        self.envs: EnvBatch | None = None
        self._paused: list[dict[str, Any]] = []
        """Each rank's saved envs and generator, while no envs are open."""
        self._last_update: dict[str, Any] | None = None
        self._rates: loop.Rates | None = None
        """Those of the update on the buffer's rollout, once that is complete."""

    def open(self, source: EnvSource) -> EnvBatch:
        """Start the envs, or carry on with saved ones."""
        if self.envs is not None:
            return self.envs
        model, config, rank = self.model, self.config, self.ranks.rank
        n_envs = source.probe()[2] or config.n_envs
        refuse_if_too_large(model.rollout_bytes(n_envs), "the rollout buffers", "n_envs or n_steps")
        driver = source.open(n_envs, model.encoder, model.codec)
        try:
            if driver.skips_steps and self.ranks.size > 1:
                raise UsageError(
                    "several ranks need envs that reset in the step that ends an episode"
                )
            envs = EnvBatch(driver, model.observation_normalizer, model.reward_normalizer)
            seed = derived_seed(self.seed, rank, self.iteration)
            if len(self._paused) != self.ranks.size or self._paused[rank]["envs"] is None:
                envs.reset(seed)
                exact = not self._paused
            else:
                exact = envs.load_state(self._paused[rank]["envs"], seed)
        except BaseException:
            source.close(driver)
            raise
        if not exact:
            warnings.warn(
                "the envs' state could not be restored, so their episodes restart", stacklevel=3
            )
        head, self._rates = model.policy.head, None
        self.buffer = RolloutBuffer(
            config.n_steps,
            n_envs,
            model.encoder.shape,
            (head.action_size,),
            observation_dtype=model.encoder.dtype,
            action_dtype=head.action_dtype,
        )
        self.envs, self._paused, model.masked = envs, [], envs.masks is not None
        return envs

    def pause(self, source: EnvSource) -> None:
        """Close the envs, keeping their state where they can give it."""
        states = self._rank_states()
        self.abandon(source)
        self._paused = states

    def abandon(self, source: EnvSource) -> None:
        """Close the envs and forget their state."""
        if self.envs is not None:
            driver, self.envs = self.envs.driver, None
            self._paused = [{"envs": None, "random": self.rng.bit_generator.state}]
            source.close(driver)

    def iterate(self, envs: EnvBatch) -> Metrics:
        started, policy = time.perf_counter(), self.model.policy
        rates = loop.Rates.at(self.config, 1 - self.steps / self.planned_steps)
        steps, episodes, self._rates = envs.steps, envs.episodes, None

        loop.collect(policy, envs, self.buffer, self.config, self.rng)
        if self.ranks.size > 1:
            for normalizer in self.model.normalizers.values():
                normalizer.agree(self.ranks.add_up)
            envs.observe(update=False)
        try:
            history = loop.update(policy, self.buffer, self.config, rates, self.rng, self.ranks)
        except (BadValueError, FloatingPointError) as error:
            raise FloatingPointError(
                f"training diverged; lower learning_rate or set normalize ({error})"
            ) from error

        self._rates = rates
        rows, recent = self.buffer.rows, envs.recent
        errors, returns = rows.advantages.astype(float), rows.returns.astype(float)
        counts = [envs.steps - steps, envs.episodes - episodes, len(recent), len(history)]
        spreads = [
            np.square(each - each.sum() / max(1, len(each))).sum() for each in (errors, returns)
        ]
        losses = [sum(column) for column in zip(*history, strict=True)] or [0.0] * 5
        sums = np.array([*counts, *spreads, *recent.sum(axis=0), *losses])
        self.ranks.add_up(sums)
        new_steps, new_episodes, n_recent, n_batches, unexplained, spread, *rest = sums.tolist()

        seconds = time.perf_counter() - started
        self.iteration, self.seconds = self.iteration + 1, self.seconds + seconds
        self.steps, self.episodes = self.steps + int(new_steps), self.episodes + int(new_episodes)
        return Metrics._make([
            self.iteration, self.steps, self.episodes, self.seconds, new_steps / seconds,
            *(_quotient(each, n_recent) for each in rest[:2]),
            *(_quotient(each, n_batches) for each in rest[2:]),
            1 - _quotient(unexplained, spread), len(history), *rates,
        ])  # fmt: skip

    def _rank_states(self) -> list[dict[str, Any]]:
        if self.envs is None:
            return self._paused
        return self.ranks.gather(
            {"envs": self.envs.save_state(), "random": self.rng.bit_generator.state}
        )

    def _sample_last_update(self) -> dict[str, Any] | None:
        """Ratios after the last update, against its advantages, for the report."""
        if self._rates and len(self.buffer.rows.actions):
            rows = self.buffer.rows
            at = slice(None, None, math.ceil(len(rows.actions) / _MOST_PLOTTED_ROWS))
            masks = None if rows.masks is None else rows.masks[at]
            new, _ = loop.assess(
                self.model.policy, rows.observations[at], rows.actions[at], masks, self.config
            )
            advantages = rows.advantages.copy()
            if self.config.normalize_advantage:
                loop.standardise_advantages(advantages, len(advantages), Ranks())
            self._last_update = {
                "log_ratios": new - rows.log_probs[at],
                "advantages": advantages[at],
                "clip_range": self._rates.clip_range,
            }
        return self._last_update

    def save_state(self) -> dict[str, Any]:
        """Every rank must call this."""
        return {
            "progress": {name: getattr(self, name) for name in _COUNTERS},
            "policy": self.model.policy.save_state(),
            "normalizers": {name: each.moments for name, each in self.model.normalizers.items()},
            "masked": self.model.masked,
            "ranks": self._rank_states(),
            "last_update": self._sample_last_update(),
        }

    def load_state(self, state: dict[str, Any]) -> None:
        for name in _COUNTERS:
            setattr(self, name, state["progress"][name])
        self.model.policy.load_state(state["policy"])
        for name, normalizer in self.model.normalizers.items():
            normalizer.load(state["normalizers"][name])
        self.model.masked, self._paused = state["masked"], state["ranks"]
        self._last_update = state["last_update"]
        if self.ranks.rank < len(self._paused):
            self.rng.bit_generator.state = self._paused[self.ranks.rank]["random"]


def _quotient(total: float, count: float) -> float:
    return total / count if count else math.nan
