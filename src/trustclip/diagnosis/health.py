"""Plain sentences about training figures that look unhealthy. The thresholds are rules of thumb."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.envs.spaces.actions import ActionPart
from trustclip.ppo.metrics import EVAL_INFO
from trustclip.settings.config import RunConfig
from trustclip.settings.kinds import scheduled

_LOW_KL, _HIGH_KL, _HIGH_KL_WITH_SDE = 0.002, 0.05, 0.5
_HIGH_CLIP_FRACTION, _LOW_EXPLAINED_VARIANCE = 0.5, 0.1
_COLLAPSED_SHARE, _FEW_UPDATES, _KEPT_SHARE = 0.02, 10, 0.9
_FEW_EPISODES, _MANY_STEPS, _IDLE_SHARE, _MOST_ADVICE = 10, 10_000, 0.005, 3
_FEW_ROWS = 64  # in a shorter rollout, returns hardly vary and explained variance is noise


class Logged(NamedTuple):
    metrics: Mapping[str, Array]
    config: RunConfig
    n_reals: int

    def column(self, name: str) -> Array:
        return self.metrics.get(name, self.metrics["steps"] * math.nan)

    @property
    def is_contest(self) -> bool:
        """Then the return in training is self-play's, which is about 0."""
        return bool(np.isfinite(self.column(EVAL_INFO + "win_rate")).any())

    @property
    def lower_rate(self) -> str:
        rate = self.config.learning_rate
        if self.config.desired_kl or not isinstance(rate, float | str):
            return "a lower --desired-kl" if self.config.desired_kl else "a lower learning_rate"
        return f"--learning-rate {'lin_' * isinstance(rate, str)}{scheduled(rate, 1.0) / 3:.2g}"

    @property
    def more_entropy(self) -> str:
        return f"--ent-coef {max(0.01, 3 * self.column('ent_coef')[0]):.2g}"


def findings(
    metrics: Mapping[str, Array], config: RunConfig, parts: list[ActionPart]
) -> dict[str, str]:
    """Metric -> a sentence, for the metrics that look wrong. The gravest comes first."""
    run = Logged(metrics, config, sum(size for kind, size in parts if kind == "reals"))
    unrewarded = _no_reward(run)
    found = {
        "mean_return": unrewarded or _no_episode(run),
        "approx_kl": _large_steps(run),
        "clip_fraction": _mostly_clipped(run),
        "entropy": _early_certainty(run),
        "explained_variance": None if unrewarded else _useless_critic(run),
    }
    return {metric: sentence for metric, sentence in found.items() if sentence}


def advice(of_each_seed: Sequence[Mapping[str, str]]) -> list[str]:
    """The lines that end a run, or a folder of seeds."""
    lines = []
    for metric in dict.fromkeys(metric for found in of_each_seed for metric in found):
        sentences = [found[metric] for found in of_each_seed if metric in found]
        share = f" for {len(sentences)} of {len(of_each_seed)} seeds" * (len(of_each_seed) > 1)
        lines.append(f"advice{share}: {sentences[0]}")
    return lines[:_MOST_ADVICE]


def _fifths(values: Array) -> Array:
    """The median of each fifth of the run."""
    known = values[np.isfinite(values)]
    return np.array([np.median(each) for each in np.array_split(known, 5) if len(each)] or [np.nan])


def _mostly_or_lately(values: Array) -> float:
    """A schedule quietens the end of a run, however wild the rest was."""
    return float(max(np.median(fifths := _fifths(values)), fifths[-1]))


def _no_reward(run: Logged) -> str | None:
    # An agent that started from another's weights may have had nothing left to gain.
    had_a_start = run.config.start_from or run.config.demonstrations
    if run.is_contest or had_a_start or not run.column("episodes")[-1] >= _FEW_EPISODES:
        return None
    returns, lengths = _fifths(run.metrics["mean_return"]), _fifths(run.column("mean_length"))
    cure = run.more_entropy
    if run.n_reals and not (run.config.use_sde or run.config.noise_correlation):
        cure = "--noise-correlation 0.9"
    cure = f"It needs more exploration: try {cure}, more --steps, or a reward for progress."
    if len(returns) > 2 and np.ptp(returns) == 0:
        return (
            f"The return has stayed at {returns[0]:.4g}, so the agent has found no reward. {cure}"
        )
    # Where each action costs something, an agent that finds no reward learns to keep still.
    is_idle = abs(run.column("eval_return")[-1]) < _IDLE_SHARE * -returns[0]
    if run.n_reals and is_idle and np.ptp(lengths) == 0 and returns.max() <= 0:
        return (
            "The return has only risen to 0, and every episode ran its full length. If there is a "
            f"goal, the agent has never reached it, and has learned to keep still. {cure}"
        )
    return None


def _no_episode(run: Logged) -> str | None:
    steps = run.metrics["steps"][-1] / run.config.n_envs
    if run.column("episodes")[-1] == 0 and steps >= _MANY_STEPS:
        return (
            f"No episode has ended in {steps:,.0f} steps of each env, so there is no return to "
            'show: try --env-wrapper "TimeLimit: {max_episode_steps: 1000}".'
        )
    return None


def _high_kl(run: Logged) -> float:
    """gSDE's deviations move with the hidden layer, so its healthy runs have a larger KL."""
    return _HIGH_KL_WITH_SDE if run.config.use_sde else _HIGH_KL


def _large_steps(run: Logged) -> str | None:
    if (kl := _mostly_or_lately(run.metrics["approx_kl"])) > _high_kl(run):
        return f"The policy moves far in each update (KL {kl:.2g}): try {run.lower_rate}."
    return None


def _mostly_clipped(run: Logged) -> str | None:
    """Some tuned settings clip most rows, and so take steps of just the usual size."""
    clipped, kl = (_mostly_or_lately(run.metrics[name]) for name in ("clip_fraction", "approx_kl"))
    if clipped > _HIGH_CLIP_FRACTION and not _LOW_KL <= kl <= _high_kl(run):
        cure = "a wider --clip-range" if kl < _LOW_KL else f"{run.lower_rate}, or fewer --n-epochs"
        return f"Most rows are clipped ({clipped:.0%}), so they teach little: try {cure}."
    return None


def _early_certainty(run: Logged) -> str | None:
    """A policy that has learned its task is right to grow certain, so that alone is no fault."""
    entropy = run.metrics["entropy"]
    first, last = entropy[0], _fifths(entropy)[-1]
    # A Gaussian's entropy has no floor: there, it is the deviation that shrinks to that share.
    n_reals = run.n_reals
    floor = first + n_reals * math.log(_COLLAPSED_SHARE) if n_reals else _COLLAPSED_SHARE * first
    is_sudden = (entropy[:_FEW_UPDATES] < floor).any()
    returns = run.metrics["eval_return" if run.is_contest else "mean_return"]
    if last < floor and (is_sudden or not _keeps_its_gains(returns)):
        how = "within a few updates" if is_sudden else "and the return has no gain to show for it"
        return (
            f"Entropy has collapsed, from {first:.2g} to {last:.2g}, {how}. The policy no longer "
            f"explores: try {run.lower_rate}, or {run.more_entropy}."
        )
    return None


def _keeps_its_gains(returns: Array) -> bool:
    """Whether the return has risen, and ends near its best."""
    known, fifths = returns[np.isfinite(returns)], _fifths(returns)
    return len(known) > 0 and bool(fifths[-1] - known[0] > _KEPT_SHARE * (fifths.max() - known[0]))


def _useless_critic(run: Logged) -> str | None:
    """Any critic starts badly, and on a solved task there may be nothing left to explain."""
    steps, best = run.metrics["steps"], _fifths(run.metrics["explained_variance"]).max()
    had_time = len(steps) >= _FEW_UPDATES and steps[-1] >= run.config.n_timesteps / 2
    if (
        had_time
        and run.config.n_envs * run.config.n_steps >= _FEW_ROWS
        and best < _LOW_EXPLAINED_VARIANCE
    ):
        cure = f"--gamma {max(0, 1 - 3 * max(1 - run.config.gamma, 0.003)):.3g}"
        if not run.config.normalizes_rewards:
            cure = f"--norm-reward, or {cure}"
        return (
            f"The critic has never explained much of the returns ({best:.2f} at best): try {cure}."
        )
    return None
