"""The state of training in one process, and one iteration of it."""

import math
import time
import warnings
from typing import Any

import numpy as np

from trustclip.backends.cpu.partner import Partner
from trustclip.backends.tensors import Array
from trustclip.envs.adapters.pettingzoo.seating import refuse_game_settings
from trustclip.envs.batch import EnvBatch, Episode
from trustclip.envs.drivers import Driver
from trustclip.envs.identity import first_difference
from trustclip.envs.source import EnvSource
from trustclip.errors import UsageError
from trustclip.games.matches import Stakes
from trustclip.games.self_play import Snapshots
from trustclip.policies.base import Policy
from trustclip.policies.compiled import MlpPolicy
from trustclip.policies.limits import refuse_if_too_large
from trustclip.policies.player import Player
from trustclip.ppo.collector import Collector
from trustclip.ppo.compiled.learner import CompiledLearner
from trustclip.ppo.learner import Learner, Losses, Rates
from trustclip.ppo.metrics import Metrics
from trustclip.ppo.order import shuffled
from trustclip.ppo.ranks import Ranks
from trustclip.ppo.ratios import sample_ratios
from trustclip.ppo.recent_info import RecentInfo
from trustclip.ppo.rollout import Rollout, rollout_bytes
from trustclip.settings.config import SCHEDULES
from trustclip.settings.kinds import whole

_COUNTERS = ("iteration", "steps", "episodes", "seconds", "planned_steps")


def derived_seed(*keys: int) -> int:
    """Env i is seeded with this plus i. Hashing keeps neighbouring seeds from sharing envs."""
    return int(np.random.SeedSequence([len(keys), *keys]).generate_state(1)[0] >> 1)


class Trainer:
    def __init__(self, policy: Policy, seed: int, ranks: Ranks) -> None:
        self.policy, self.config, self.seed, self.ranks = policy, policy.config, seed, ranks
        self.iteration = self.steps = self.episodes = self.planned_steps = 0
        self.seconds = 0.0
        self.rng, self.partner = np.random.default_rng([seed, ranks.rank, 1]), Partner()
        self.learner = _learner_for(policy, self.partner, seed + (ranks.rank << 40))
        self.envs: EnvBatch | None = None
        self.snapshots, self.stakes = Snapshots(policy), Stakes()
        self.last_episodes: list[Episode] = []
        """Those that ended in this rank's last iteration."""
        self._paused: list[dict[str, Any]] = []
        """Each rank's saved envs, player and generator, while no envs are open."""
        self._identity: dict[str, str] | None = None
        """Of the envs that training was last on."""
        self._envs_broken = self._env_replaced = self._warned_of_schedules = False
        self._last_update: dict[str, Any] | None = None
        self._rates: Rates | None = None
        """Those of the update on `rollout`, once that is complete."""

    def plan(self, steps: int | None, total_steps: int | None) -> int:
        """Set the span of the schedules, and give the step count to train to."""
        if total_steps is not None:
            self.planned_steps = whole("total_steps", total_steps, lowest=1)
        elif steps is None and not self.planned_steps:
            raise UsageError("there is no run to finish: pass the number of steps")
        goal = self.planned_steps if steps is None else self.steps + whole("steps", steps)
        if goal > self.planned_steps and total_steps is None:
            self.planned_steps = goal
            if 0 < self.steps < goal:
                self._warn_of_schedules("jumps back up when learn adds steps: pass total_steps=")
        elif goal > max(self.planned_steps, self.steps):
            self._warn_of_schedules(f"stays at its end after total_steps, {self.planned_steps:,}")
        return goal

    def _warn_of_schedules(self, problem: str) -> None:
        moving = [name for name in SCHEDULES if not isinstance(getattr(self.config, name), float)]
        if moving and not self._warned_of_schedules:
            self._warned_of_schedules = True
            warnings.warn(f"the schedule of {moving[0]} {problem}", stacklevel=4)

    def open(self, source: EnvSource) -> EnvBatch:
        """Start the envs, or carry on with saved ones."""
        self.close_broken_envs()
        if self.envs is not None:
            return self.envs
        if self._identity is None or self._env_replaced:
            self._recognise(source.identity())
        policy, n_envs = self.policy, source.probe()[2] or self.config.n_envs
        refuse_if_too_large(
            rollout_bytes(policy, n_envs), "the rollout buffers", "n_envs, n_steps or n_epochs"
        )
        driver = source.open(n_envs, policy.encoder, policy.codec, policy.state_size)
        try:
            refuse_game_settings(self.config, driver.seating)
            policy.seating, driver = driver.seating, self.snapshots.among(driver)
            envs, exact = self._start(driver)
        except BaseException:
            driver.close()
            raise
        self.envs, self._paused, policy.masked = envs, [], driver.masks is not None
        if not exact:
            warnings.warn(
                "the envs' state could not be restored, so their episodes restart", stacklevel=3
            )
        return envs

    def _recognise(self, identity: dict[str, str]) -> None:
        difference = self._identity and first_difference(self._identity, identity)
        if difference and self._paused:
            message = f"the env differs from the saved one in {difference}, so episodes restart"
            self._paused = []
            warnings.warn(message, stacklevel=4)
        self._identity, self._env_replaced = identity, False

    def _start(self, driver: Driver) -> tuple[EnvBatch, bool]:
        """The envs, and whether they carry on exactly where training stopped."""
        policy, config, ranks = self.policy, self.config, self.ranks
        if driver.traits.skips_steps and ranks.size > 1:
            raise UsageError("several ranks need envs that reset in the step that ends an episode")
        if driver.seating and ranks.size > 1:
            raise UsageError("a PettingZoo env trains on one rank: use n_workers for more cores")
        seed = derived_seed(self.seed, ranks.rank, self.iteration)
        envs = EnvBatch(driver, seed, policy.normalizers, config.gamma)
        saved: dict[str, Any] = {"envs": None}
        if len(self._paused) == ranks.size:
            saved = self._paused[ranks.rank]
        if saved["envs"] is None:
            envs.begin()
        restored = saved["envs"] is not None and envs.load_state(saved["envs"], seed)

        # With a Python env, the second core would only wait, and workers may want it.
        self._acts_on_two_cores = driver.traits.is_compiled and isinstance(policy, MlpPolicy)
        self.player = Player(policy, envs.seen, self.rng, config.n_steps, self.partner)
        self.player.observe()
        if restored and saved["player"]:
            self.player.load_state(saved["player"])
        self._recent_info = RecentInfo(config.info_keys, saved.get("info", ()))
        self.rollout = Rollout(policy, config.n_steps, envs.n_envs, envs.seen.masks.shape[1])
        self.collector, self._rates = Collector(self.player, envs, self.rollout), None
        return envs, restored or not self._paused

    def pause(self) -> None:
        """Close the envs, keeping their state where they can give it."""
        self._paused = self._rank_states()
        if self.envs is not None:
            driver, self.envs, self._envs_broken = self.envs.driver, None, False
            driver.close()

    def distrust_envs(self) -> None:
        """They stopped mid-step, or cannot answer: never ask them for their state."""
        self._envs_broken = self.envs is not None

    def close_broken_envs(self) -> None:
        if self._envs_broken:
            self.pause()

    def iterate(self, envs: EnvBatch) -> Metrics:
        """If this raises, the weights, Adam and the normalisers are as they were."""
        started, steps = time.perf_counter(), envs.steps
        done = min(self.steps, self.planned_steps - 1) / self.planned_steps
        rates = Rates.at(self.config, 1 - done)
        moments = [(each, each.moments.copy()) for each in self.policy.normalizers.values()]
        self._rates = None
        try:
            history = self._collect_and_update(envs, rates)
        except BaseException:
            self.distrust_envs()
            for normalizer, before in moments:
                normalizer.load(before)
            raise
        self._rates = rates
        self.snapshots.take_if_due(self.steps, self.steps + envs.steps - steps)
        return self._count_iteration(envs, envs.steps - steps, history, rates, started)

    def _collect_and_update(self, envs: EnvBatch, rates: Rates) -> Array:
        with self.partner.awake(self._acts_on_two_cores):
            self.collector.collect(self.config)
        self.last_episodes = envs.drain_episodes()
        self.stakes.add(envs.driver.drain_games())
        if self.ranks.size > 1:
            for normalizer in self.policy.normalizers.values():
                normalizer.agree(self.ranks.add_up)
            self.player.renormalise()
        order = shuffled(self.rollout, self.config, self.rng)
        return self.learner.update(self.rollout, order, rates, self.ranks)

    def _count_iteration(
        self, envs: EnvBatch, steps: int, history: Array, rates: Rates, started: float
    ) -> Metrics:
        rollout, (scores, lengths) = self.rollout, envs.recent.sum(axis=0)
        own = {
            "steps": steps,
            "episodes": len(self.last_episodes),
            "n_recent": len(envs.recent),
            "scores": scores,
            "lengths": lengths,
            "unexplained": _squared_deviations(rollout.advantages[rollout.valid]),
            "spread": _squared_deviations(rollout.returns[rollout.valid]),
            "minibatches": len(history),
            **dict(zip(Losses._fields, history.sum(axis=0), strict=True)),
        }
        sums = np.array([*own.values()], float)
        self.ranks.add_up(sums)
        total = dict(zip(own, sums.tolist(), strict=True))

        self._recent_info.add(self.last_episodes)
        info = self._recent_info.means(self.ranks)

        seconds = time.perf_counter() - started
        self.iteration, self.seconds = self.iteration + 1, self.seconds + seconds
        self.steps += int(total["steps"])
        self.episodes += int(total["episodes"])
        metrics = Metrics(
            iteration=self.iteration,
            steps=self.steps,
            episodes=self.episodes,
            seconds=self.seconds,
            steps_per_second=total["steps"] / seconds,
            mean_return=_quotient(total["scores"], total["n_recent"]),
            mean_length=_quotient(total["lengths"], total["n_recent"]),
            explained_variance=1 - _quotient(total["unexplained"], total["spread"]),
            minibatches=len(history),
            **{name: _quotient(total[name], total["minibatches"]) for name in Losses._fields},
            **rates._asdict(),
        )
        metrics.info = info
        return metrics

    def _rank_states(self) -> list[dict[str, Any]]:
        if self.envs is None:
            return self._paused
        own: dict[str, Any] = {"envs": None, "player": None, "random": self.rng.bit_generator.state}
        if self._envs_broken:
            return [own]  # other ranks may be gone, so there is no asking them
        own |= {"envs": self.envs.save_state(), "player": self.player.save_state()}
        return self.ranks.gather(own | {"info": self._recent_info.save_state()})

    def _sample_last_update(self) -> dict[str, Any] | None:
        """Ratios after the last update, against its advantages, for the report."""
        if self._rates and self.rollout.valid.any():
            self._last_update = sample_ratios(self.policy, self.rollout)
            self._last_update["clip_range"] = self._rates.clip_range
        return self._last_update

    def save_state(self) -> dict[str, Any]:
        """Every rank must call this."""
        return {
            "progress": {name: getattr(self, name) for name in _COUNTERS},
            "policy": self.policy.weights(),
            "optimizer": self.learner.save_state(),
            "normalizers": {name: each.moments for name, each in self.policy.normalizers.items()},
            "masked": self.policy.masked,
            "snapshots": self.snapshots.save_state(),
            "stakes": vars(self.stakes),
            "env_identity": self._identity,
            "ranks": self._rank_states(),
            "last_update": self._sample_last_update(),
        }

    def load_state(self, state: dict[str, Any], env_replaced: bool = False) -> None:
        for name in _COUNTERS:
            if not 0 <= state["progress"][name] < 2**64:
                raise ValueError(f"its count of {name} is out of range")
            setattr(self, name, state["progress"][name])
        self.policy.load_weights(state["policy"])
        self.learner.load_state(state["optimizer"])
        for name, normalizer in self.policy.normalizers.items():
            if name != "rewards" or name in state["normalizers"]:  # that one may be turned on later
                normalizer.load(state["normalizers"][name])
        self._identity, self._env_replaced = state.get("env_identity"), env_replaced
        self.policy.masked, self._paused = state["masked"], state["ranks"]
        self._last_update = state["last_update"]
        if "snapshots" in state:
            self.snapshots.load_state(state["snapshots"])
            self.stakes = Stakes(**state["stakes"])
        if self.ranks.rank < len(self._paused):
            self.rng.bit_generator.state = self._paused[self.ranks.rank]["random"]

    def forget_envs(self) -> None:
        """The next envs are known to be others, so they start new episodes."""
        self._paused, self._identity, self.stakes = [], None, Stakes()


def _learner_for(policy: Any, partner: Partner, seed: int) -> Learner:
    if isinstance(policy, MlpPolicy):
        return CompiledLearner(policy, partner)
    from trustclip.ppo.torch.learner import TorchLearner

    return TorchLearner(policy, seed)


def _squared_deviations(values: Array) -> float:
    return float(np.square(values - values.sum(dtype=float) / max(1, len(values))).sum())


def _quotient(total: float, count: float) -> float:
    return total / count if count else math.nan
