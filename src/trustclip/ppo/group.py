"""A policy, with the rollout that it learns from and the learner that updates it."""

import dataclasses
import math
from typing import Any

from trustclip.backends.cpu.loops.team import Team
from trustclip.envs.stepping.normalize import load_normalizers, save_normalizers
from trustclip.errors import UsageError
from trustclip.policies.base import Policy
from trustclip.policies.compiled import CompiledPolicy
from trustclip.ppo.adaptation import Adaptation
from trustclip.ppo.compiled.learner import CompiledLearner
from trustclip.ppo.learner import Learner, Rates
from trustclip.ppo.metrics import Metrics
from trustclip.ppo.rollout import Rollout
from trustclip.settings.kinds import scheduled


class Group:
    """The agents that share a policy. `policy.config` is the one copy of their settings."""

    rollout: Rollout
    """The latest. There is none before the first iteration."""
    metrics: Metrics
    """Its own figures of the latest iteration."""

    def __init__(self, name: str, policy: Policy, team: Team, seed: int) -> None:
        has_units = policy.observation_normalizer and policy.reward_normalizer
        if policy.config.explore_first and not has_units:
            raise UsageError("explore_first needs normalize, for observations and rewards")
        self.name = name
        self.policy = policy
        self.learner = learner_for(policy, team, seed)
        self.adaptation = Adaptation()
        self.adapted_rate: tuple[float, float] | None = None
        """With `desired_kl`, the learning rate that was set, and the one that it has become."""
        self.rate_share: float | None = None
        """While it is eased in, the share of the learning rate to try next."""

    def rates_at(self, remaining: float) -> Rates:
        """The values for an update, when this share of the planned steps is still to come."""
        config = self.policy.config
        rates = Rates.at(config, remaining)
        if not config.desired_kl:
            return rates
        # A user who sets another rate, as after a divergence, gets that one.
        start = scheduled(config.learning_rate, 1.0)
        started_from, rate = self.adapted_rate or (start, start)
        return rates._replace(learning_rate=rate if started_from == start else start)

    def keep_rate(self) -> float:
        """Gives the rate that the update ended with. Under `desired_kl`, the next starts there."""
        config, rate = self.policy.config, self.learner.learning_rate
        if config.desired_kl:
            self.adapted_rate = scheduled(config.learning_rate, 1.0), rate
        return rate

    def keep_noise_up(self, remaining: float) -> None:
        """`noise_floor`. An agent whose noise dies early sees few states, and forgets the rest."""
        config = self.policy.config
        if config.noise_floor:
            share = config.noise_floor * math.sqrt(remaining)
            self.policy.raise_log_std(config.log_std_init + math.log(share))

    def save_state(self) -> dict[str, Any]:
        return {
            "policy": self.policy.weights(),
            "optimizer": self.learner.save_state(),
            "adapted_rate": self.adapted_rate,
            "rate_share": self.rate_share,
            "adaptation": dataclasses.asdict(self.adaptation),
            "normalizers": save_normalizers(self.policy.normalizers),
            "masked": self.policy.masked,
            "brightest": self.policy.brightest,
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self.policy.load_weights(state["policy"])
        self.learner.load_state(state["optimizer"])
        if adapted := state.get("adapted_rate"):
            self.adapted_rate = float(adapted[0]), float(adapted[1])
        self.rate_share = state.get("rate_share")
        self.adaptation = Adaptation(**state.get("adaptation", {}))
        load_normalizers(self.policy.normalizers, state["normalizers"])
        self.policy.masked = state["masked"]
        self.policy.set_brightest(state.get("brightest"))


def learner_for(policy: Any, team: Team, seed: int) -> Learner:
    if isinstance(policy, CompiledPolicy):
        return CompiledLearner(policy, team)
    from trustclip.ppo.torch.learner import TorchLearner

    return TorchLearner(policy, seed)
