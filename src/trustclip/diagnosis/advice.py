"""What to try after a run that did not learn. Its baselines say whether, and its log says what."""

from collections.abc import Mapping

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.diagnosis.actors import CONSTANT, RANDOM
from trustclip.diagnosis.verdict import Verdict
from trustclip.envs.spaces.actions import ActionCodec, needs_rescaling
from trustclip.settings.kinds import scheduled
from trustclip.settings.run_config import RunConfig

_MOST_LINES = 3
_NEAR = 0.02  # of the spread of the scores
_ENOUGH_EPISODES = 3  # with fewer, even a large gain is seldom significant
_HIGH_KL, _HIGH_KL_WITH_SDE = 0.05, 0.5


def advise(
    verdict: Verdict, metrics: Mapping[str, Array], config: RunConfig, codec: ActionCodec
) -> list[str]:
    """Nothing for a run that has learned. The tests follow each line, and see the score rise."""
    is_behind, is_idle = _is_behind(verdict), _is_idle(verdict)
    if not (is_behind or is_idle or _is_like_random(verdict)):
        return []
    causes = [
        _unscaled_actions(config, codec),
        _endless_episodes(metrics),
        _large_updates(metrics, config),
        _short_horizon(metrics, config) if is_behind or is_idle else None,
        _white_noise(config, codec) if is_idle else None,
    ]
    lines = [line for line in causes if line]
    lines = lines or [f"It may only need longer: resume it with --steps {4 * config.n_timesteps}."]
    return [*([] if codec.sets else _not_auto(config)), *lines][:_MOST_LINES]


def _is_like_random(verdict: Verdict) -> bool:
    if RANDOM not in verdict.standings:
        return False
    if (result := verdict.result(RANDOM)) == "unclear":
        return verdict.standings[RANDOM].episodes >= _ENOUGH_EPISODES
    return result != "better"


def _is_behind(verdict: Verdict) -> bool:
    """Whether a constant or a rule shows that there is much more to be had."""
    return any(
        verdict.result(name) == "worse" and -each.gain > _NEAR * verdict.spread
        for name, each in verdict.standings.items()
        if name != RANDOM
    )


def _is_idle(verdict: Verdict) -> bool:
    """To match a constant may be all that there is to do. To match doing nothing seldom is."""
    constant = verdict.standings.get(CONSTANT)
    return bool(constant and constant.is_idle and verdict.result(CONSTANT) in ("level", "worse"))


def _not_auto(config: RunConfig) -> list[str]:
    """A run from other weights cannot take a preset."""
    if config.explore_first or config.gamma == "auto" or config.start_from:
        return []
    return ["These settings may not suit this env: try --preset auto in their place."]


def _unscaled_actions(config: RunConfig, codec: ActionCodec) -> str | None:
    if config.rescale_actions or not needs_rescaling(codec.space, config.log_std_init):
        return None
    return "A new policy's actions lie around 0, and miss this env's range: try --rescale-actions."


def _endless_episodes(metrics: Mapping[str, Array]) -> str | None:
    if metrics["episodes"][-1]:
        return None
    return (
        "No episode ended in training, so the agent saw each env start only once: try "
        '--env-wrapper "TimeLimit: {max_episode_steps: 200}".'
    )


def _large_updates(metrics: Mapping[str, Array], config: RunConfig) -> str | None:
    """gSDE's deviations move with the hidden layer, so its healthy runs have a larger KL.

    The mean also shows a few wild updates, after which a policy is too certain to move.
    """
    rate, kl = config.learning_rate, metrics["approx_kl"]
    is_high = np.nansum(kl) / len(kl) > (_HIGH_KL_WITH_SDE if config.use_sde else _HIGH_KL)
    if not is_high or config.desired_kl or not isinstance(rate, float | str):
        return None
    lower = f"{'lin_' * isinstance(rate, str)}{min(scheduled(rate, 1.0) / 3, 1e-3):.2g}"
    return f"The policy moves too far in an update: try --learning-rate {lower}."


def _short_horizon(metrics: Mapping[str, Array], config: RunConfig) -> str | None:
    """Baselines are scored on whole episodes, and the agent learns from 1 / (1 - gamma) steps."""
    length = metrics["mean_length"][-1]
    if config.gamma == "auto" or not (1 - config.gamma) * length > 2.5:
        return None
    gamma = 1 - float(f"{max((1 - config.gamma) / 10, 1 / length):.1g}")
    return f"The agent may not look far enough ahead for its rewards: try --gamma {gamma:.10g}."


def _white_noise(config: RunConfig, codec: ActionCodec) -> str | None:
    if not codec.is_real.any() or config.use_sde or config.noise_correlation:
        return None
    return (
        "The agent has learned to do nothing. If there is a goal, noise that changes at every "
        "step may never reach it: try --noise-correlation 0.9."
    )
