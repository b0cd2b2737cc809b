"""Behaviour cloning through PPO's own learners, and all that lets PPO go on from the clone.

The normalisers take the data's statistics. The actor is fitted to the actions, and explores by as
much as it errs. The critic is fitted to the returns, and then has the first rollouts to itself.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from trustclip.backends.cpu.loops.team import Team
from trustclip.backends.tensors import Array
from trustclip.errors import UsageError
from trustclip.imitation.episodes import Demonstration, read_demonstrations
from trustclip.imitation.likeness import Likeness
from trustclip.imitation.normalizing import add_to_normalizers
from trustclip.imitation.replay import Played, Replay, as_rollout
from trustclip.policies.base import Policy
from trustclip.ppo.group import learner_for
from trustclip.ppo.learner import Rates
from trustclip.ppo.ranks import ALONE
from trustclip.ppo.rollout import chunks_in_a_minibatch, shuffled
from trustclip.ppo.trainer import Trainer
from trustclip.settings.kinds import whole

_PLAIN_DESCENT: dict[str, Any] = {"clip_range_vf": None, "target_kl": None, "desired_kl": None}
_LARGEST_MINIBATCH = 256
_HELD_OUT, _FEWEST_TO_SPARE_ONE = 0.1, 5  # the second is a number of episodes
# The held-out loss is measured after each round, which is whole epochs.
_MINIBATCHES_IN_A_ROUND, _MOST_ROUNDS = 100, 200
# After some rounds without a real gain the rate is cut, and after some cuts the fit ends.
_PATIENCE, _CUT, _MOST_CUTS = 5, 1 / 3, 2
_LEAST_GAIN, _LEAST_SHARE_GAINED = 1e-4, 0.005
_WARMUP_ROLLOUTS, _FEWEST_WARMUP_STEPS = 3, 5000


@dataclass(frozen=True)
class Imitation:
    """What `PPO.imitate` gives: how the clone's actions compare with the expert's, where known."""

    episodes: int
    steps: int
    held_out_steps: int
    epochs: int
    expert_return: float | None
    error: float | None
    """The root mean square over the real numbers of the held-out actions."""
    training_error: float | None
    accuracy: float | None
    """The share of the held-out choices and bits that are the expert's."""
    training_accuracy: float | None
    deviations: Array
    """Of the noise that each real number now explores with."""
    warmup_steps: int

    def __str__(self) -> str:
        text = (
            f"cloned {self.steps:,} steps of {self.episodes:,} episodes in {self.epochs:,} epochs"
        )
        if self.error is not None:
            text += f"; held-out error {self.error:.3g} (in training {self.training_error:.3g})"
        if self.accuracy is not None:
            text += f"; held-out accuracy {self.accuracy:.1%}"
            text += f" (in training {self.training_accuracy:.1%})"
        if self.expert_return is not None:
            text += f"; the expert's mean return is {self.expert_return:.2f}"
        if self.warmup_steps:
            text += f"; only the critic learns for the next {self.warmup_steps:,} steps"
        return text


def imitate(
    trainer: Trainer,
    demonstrations: Any,
    seed: int,
    epochs: int | None = None,
    learning_rate: float = 1e-3,
    warmup_steps: int | None = None,
) -> Imitation:
    """Fit the policy to the demonstrations. Every rank must call this."""
    policy, config, ranks = trainer.policy, trainer.policy.config, trainer.ranks
    epochs = None if epochs is None else whole("epochs", epochs, lowest=1)
    if not (isinstance(learning_rate, Real) and 0 < learning_rate < math.inf):
        raise UsageError(f"learning_rate must be a number above 0, not {learning_rate!r:.80}")
    in_a_rollout = config.n_steps * config.n_envs * policy.rows_per_env * ranks.size
    if warmup_steps is None:
        warmup_steps = max(_WARMUP_ROLLOUTS * in_a_rollout, _FEWEST_WARMUP_STEPS)
    warmup_steps = whole("warmup_steps", warmup_steps)
    episodes = read_demonstrations(policy, demonstrations)

    student = _student(policy, episodes)
    for episode in episodes:
        policy.look_at_images(episode.observations, ALONE.gather)
    add_to_normalizers(policy, episodes, in_a_rollout)
    cloning = Cloning(student, trainer.team, episodes, seed, epochs, float(learning_rate))
    result = cloning.run(warmup_steps)
    if ranks.size > 1:  # their devices need not round alike
        policy.load_weights(ranks.gather(policy.weights())[0])
        policy.set_brightest(ranks.gather(policy.brightest)[0])
    if not trainer.progress.steps:  # later, the env itself has said whether it has masks
        policy.masked |= student.masked
    return result


def _student(policy: Policy, episodes: list[Demonstration]) -> Policy:
    """The same weights and normalisers, under the settings of cloning."""
    student, config = copy.copy(policy), policy.config
    batch_size = min(config.minibatch_size(config.n_envs), _LARGEST_MINIBATCH)
    student.config = config.model_copy(update=_PLAIN_DESCENT | {"batch_size": batch_size})
    student.masked = any(each.masks is not None for each in episodes)
    return student


class Cloning:
    """Fits a policy to demonstrations, of which it holds some out."""

    def __init__(
        self,
        policy: Policy,
        team: Team,
        episodes: list[Demonstration],
        seed: int,
        most_epochs: int | None,
        learning_rate: float,
    ) -> None:
        self._policy = policy
        self._team = team
        self._episodes = episodes
        self._seed, self._rng = seed, np.random.default_rng([seed, 0, 3])
        self._most_epochs = most_epochs
        self._learning_rate = learning_rate
        rollout, rows_of = as_rollout(policy, episodes)
        self._replay, self._columns = Replay(policy, rollout), rollout.rows
        self._trained, self._held_out = _split(rows_of, self._rng)
        self._columns.valid[self._trained] = True
        self._likeness = Likeness(self._replay, self._trained)

    def run(self, warmup_steps: int) -> Imitation:
        self._columns.advantages[...] = 1
        epochs = self._fit(self._actor_loss, of_critic=False)
        played, likeness = self._replay.play(), self._likeness
        deviations = likeness.noise(played, self._held_out)
        self._explore_by(deviations, played)

        returns = [each.rewards.sum() for each in self._episodes if each.rewards is not None]
        lacks_states = self._policy.state_size and self._episodes[0].states is None
        # Centred values are relative to the agent's own play, so only the warm-up can teach them.
        if returns and not (lacks_states or self._policy.config.center_rewards):
            self._columns.advantages[...] = 0
            self._fit(self._critic_loss, of_critic=True)
        return Imitation(
            episodes=len(self._episodes),
            steps=len(self._trained) + len(self._held_out),
            held_out_steps=len(self._held_out),
            epochs=epochs,
            expert_return=float(np.mean(returns)) if returns else None,
            error=likeness.error(played, self._held_out),
            training_error=likeness.error(played, self._trained),
            accuracy=likeness.accuracy(played, self._held_out),
            training_accuracy=likeness.accuracy(played, self._trained),
            deviations=(deviations * likeness.scales)[likeness.has_log_std],
            warmup_steps=warmup_steps,
        )

    def _fit(self, held_out_loss: Callable[[], float], of_critic: bool) -> int:
        """Ends with the weights whose held-out loss was least, and gives the number of epochs."""
        rollout, config = self._replay.rollout, self._policy.config
        learner = learner_for(self._policy, self._team, self._seed)  # PPO's Adam is left alone
        learner.imitates, learner.holds_actor = True, of_critic
        self._policy.config = config.model_copy(update={"vf_coef": float(of_critic)})
        minibatches = len(rollout.chunk_rows) / chunks_in_a_minibatch(rollout, config)
        in_a_round = math.ceil(_MINIBATCHES_IN_A_ROUND / minibatches)
        most_epochs = self._most_epochs or _MOST_ROUNDS * in_a_round

        least = milestone = held_out_loss()
        best = learner.snapshot()
        epochs = idle_rounds = cuts = 0
        while epochs < most_epochs and cuts <= _MOST_CUTS:
            n_epochs = min(in_a_round, most_epochs - epochs)
            order = shuffled(rollout, config.model_copy(update={"n_epochs": n_epochs}), self._rng)
            rates = Rates(self._learning_rate * _CUT**cuts, clip_range=0.2, ent_coef=0.0)
            learner.update(rollout, order, rates, ALONE)  # every ratio is 1, so nothing is clipped
            epochs += n_epochs
            idle_rounds += 1
            loss = held_out_loss()
            if loss < least:
                least, best = loss, learner.snapshot()
            if loss < milestone - max(_LEAST_GAIN, _LEAST_SHARE_GAINED * milestone):
                milestone, idle_rounds = loss, 0
            if idle_rounds == _PATIENCE:
                idle_rounds, cuts = 0, cuts + 1
        learner.restore(best)
        return epochs

    def _actor_loss(self) -> float:
        """The negative log-likelihood, less a constant, with the deviations set to the spread.

        They are set back each time. Left to shrink, they would make the loss rise while the
        actions are still getting closer, and real numbers would drown out choices.
        """
        played, likeness, rows = self._replay.play(), self._likeness, self._held_out
        self._explore_by(likeness.spread, played)
        squares = likeness.squared_errors(played, rows) / likeness.spread**2
        return float(squares[likeness.has_log_std].sum() / 2 - played.log_probs[rows].mean())

    def _critic_loss(self) -> float:
        errors = (self._replay.play().values - self._columns.returns)[self._held_out]
        return float(np.square(errors).mean() / (self._columns.returns[self._trained].var() or 1))

    def _explore_by(self, deviations: Array, played: Played) -> None:
        if self._likeness.has_log_std.any():
            self._policy.set_log_std(self._likeness.log_std_for(deviations, played))


def _split(rows_of: list[Array], rng: np.random.Generator) -> tuple[Array, Array]:
    """The rows to train on, and those to hold out.

    A step is much like its neighbours, so whole episodes are held out if there are enough.
    """
    groups = rows_of if len(rows_of) >= _FEWEST_TO_SPARE_ONE else np.concatenate(rows_of)[:, None]
    drawn = [groups[index] for index in rng.permutation(len(groups))]
    n_held_out = math.ceil(_HELD_OUT * len(drawn))
    return np.concatenate(drawn[n_held_out:]), np.concatenate(drawn[:n_held_out])
