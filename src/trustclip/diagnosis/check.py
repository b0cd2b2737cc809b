"""`check_env`: what will hurt learning on an env, and the cure for each."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils import env_checker

from trustclip.diagnosis.probe import MOST_STEPS, Probe, probe
from trustclip.envs.adapters.base import Description
from trustclip.envs.adapters.pettingzoo.seating import Seating
from trustclip.envs.generators import GlobalGenerators
from trustclip.envs.sources.making import make_env
from trustclip.envs.sources.source import EnvLike, EnvSource
from trustclip.envs.spaces.integers import DiscreteAction
from trustclip.errors import UsageError
from trustclip.games.roles import groups_for, learning_groups
from trustclip.loop.envs import EnvOwner
from trustclip.settings.config import PPOConfig

_SECONDS, _STEPS_REPLAYED = 2.0, 300
_LARGE_READING, _SMALL_RANGE, _LARGE_REWARD, _SMALL_REWARD = 50.0, 0.01, 30.0, 0.01
_FEW_EPISODES = 3
# What Gymnasium's checker says that does no harm here, or that is said better below.
_NOT_WORTH_SAYING = re.compile(
    "different from the unwrapped|infinity|symmetric and normalized|unconventional shape"
    "|not within the observation space|NaN|inf value|maximum and minimum values are equal"
    "|precision lowered"
)


def check_env(env: EnvLike, config: PPOConfig | None = None, **settings: Any) -> list[str]:
    """Play an env at random for a few seconds, and say what will hurt learning on it.

    Args:
        env: as in `train`.
        config: the settings that it will train with, or None for the recipe "auto". A finding that
            they cure is left out.
        settings: override `config`, as `env_kwargs` or `normalize` would in `train`.

    Returns:
        The findings, in words. The list is empty if there are none.
    """
    config = _as_under_auto(settings) if config is None else config.replace(**settings)
    envs = EnvOwner.of(env, config)
    source = envs.source_for(config)
    envs.describe(source)  # an env that cannot be made is an error, not a finding
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            findings = _judge_each_group(envs, source, config)
        except UsageError as error:
            findings = [f"training would stop: {error}"]
        finally:
            envs.close()
    said = [_plain(each.message) for each in caught if issubclass(each.category, UserWarning)]
    ours = [each for each in said if not each.startswith("WARN: ")]
    gymnasiums = [
        f"Gymnasium's checker: {each.removeprefix('WARN: ')}"
        for each in said
        if each.startswith("WARN: ") and not _NOT_WORTH_SAYING.search(each)
    ]
    return list(dict.fromkeys([*findings, *ours, *gymnasiums]))


def _as_under_auto(settings: dict[str, Any]) -> PPOConfig:
    """`settings`, with those of that recipe that cure a finding."""
    config = PPOConfig.checked({"normalize": True} | settings)
    can_explore = config.normalizes_observations and config.normalizes_rewards
    return config.replace(**{"explore_first": 0.15} | settings) if can_explore else config


def _plain(message: object) -> str:
    return " ".join(re.sub(r"\x1b\[[\d;]*m", "", str(message)).split())


def _judge_each_group(envs: EnvOwner, source: EnvSource, config: PPOConfig) -> list[str]:
    roster = envs.describe(source).roster
    groups = groups_for(config, roster) if isinstance(roster, Seating) else {}
    if len(groups) < 2:
        return _play_and_judge(envs, source, config.of_group(next(iter(groups), "")))
    config = config.replace(groups=config.groups or groups)
    return [
        f"for {name}, {finding}"
        for name in learning_groups(config, groups)
        for finding in _play_and_judge(envs, source, config, name)
    ]


def _play_and_judge(
    envs: EnvOwner, source: EnvSource, config: PPOConfig, group: str = ""
) -> list[str]:
    about = envs.describe(source)
    n_envs = about.fixed_size or 1
    found = probe(envs, source, config, max(MOST_STEPS, _STEPS_REPLAYED * n_envs), _SECONDS, group)
    unrepeatable: list[str] = []
    if about.can_reset:  # if not, it takes no seed from us, and a second play only carries on
        again = probe(envs, source, config, _STEPS_REPLAYED * n_envs, _SECONDS / 2, group)
        unrepeatable += _seeding(found, again, about)
    return [
        *_observations(found, config.of_group(group)),
        *_rewards(found, config.of_group(group)),
        *_episodes(found),
        *unrepeatable,
        # That checker ignores masks, and stops at its first error.
        *(() if found.has_masks or unrepeatable else _gymnasiums_error(source, about)),
        *_speed(found),
    ]


def _observations(found: Probe, config: PPOConfig) -> Iterator[str]:
    names, entries = found.encoder.features(config.feature_names)
    low, high = found.lowest, found.highest
    is_finite = np.isfinite(low) & np.isfinite(high)
    for at in np.flatnonzero(~is_finite)[:1]:
        yield f"{names[entries[at]]} was NaN or infinite: correct the env, or set on_bad_step=skip"
    if (low == high).all() and found.steps > 1:
        yield "the observation never changed: unless the task has no state, return the new one"
    if config.normalizes_observations:
        return
    is_large = np.maximum(-low, high) > _LARGE_READING
    is_small = (low < high) & (high < low + _SMALL_RANGE)
    for is_odd in is_large, is_small & ~is_large:
        odd = np.flatnonzero(is_odd & is_finite & found.encoder.continuous)
        for at in odd[:1]:
            others = f", and {len(odd) - 1} more are like it" * (len(odd) > 1)
            yield (
                f"{names[entries[at]]} ran from {low[at]:.6g} to {high[at]:.6g}{others}, but a "
                "network needs inputs that vary by about 1, near 0: use --normalize, which "
                "--preset auto includes"
            )


def _rewards(found: Probe, config: PPOConfig) -> Iterator[str]:
    rewards = np.array(found.rewards)
    if not np.isfinite(rewards).all():
        yield "a reward was NaN or infinite: correct the env, or set on_bad_step=skip"
        return
    if found.found_no_reward and found.steps:
        yield (
            f"the reward was {rewards[0]:g} at all of {found.steps:,} random steps, so a new "
            "policy has little to learn from: reward progress towards the goal, start some "
            "episodes nearer to it, or explore more, with --preset auto and more --steps"
        )
    explores_smoothly = config.use_sde or config.noise_correlation or config.explore_first
    if found.has_rare_prizes and found.has_reals and not explores_smoothly:
        yield (
            f"rewards such as {rewards.max():.4g} are rare, and a new policy's jitter may never "
            "find them: use --normalize --explore-first 0.15, which --preset auto includes"
        )
    if config.normalizes_rewards:
        return
    sizes = np.abs(rewards)
    if sizes.any() and (sizes.mean() > _LARGE_REWARD or sizes.max() < _SMALL_REWARD):
        yield (
            f"rewards ran from {rewards.min():.4g} to {rewards.max():.4g}, but a critic needs them "
            "near 1 in size: use --norm-reward, which --preset auto includes"
        )


def _episodes(found: Probe) -> Iterator[str]:
    lengths = found.terminated_after
    if not (lengths or found.truncated_after or found.time_limit):
        yield (
            f"no episode ended in {len(found.seconds):,} steps, and the env declares no time "
            "limit, so a run may never show a return: set truncated, or wrap the env in TimeLimit"
        )
    is_timed = len(lengths) >= _FEW_EPISODES and len(set(lengths)) == 1 and lengths[0] > 1
    if is_timed and not (found.truncated_after or found.is_game):
        yield (
            f"every episode terminated after exactly {lengths[0]:,} steps: unless the observation "
            "shows the time that is left, set truncated instead, since the critic cannot "
            "foresee the end"
        )


def _seeding(found: Probe, again: Probe, about: Description) -> Iterator[str]:
    pairs = enumerate(zip(found.digests, again.digests, strict=False))
    if (step := next((step for step, (a, b) in pairs if a != b), None)) is not None:
        where = f"at step {step}" if step else "at the reset"
        cure = "call super().reset(seed=seed), and draw from self.np_random"
        if about.batch_size:
            cure = "draw only from a generator that is seeded at the reset, and reset all state"
        yield (
            f"two plays with the same seed and actions differed {where}, so runs will not repeat: "
            f"{cure}"
        )


class _AsInTraining(gym.ActionWrapper[Any, Any, Any]):
    """Gymnasium's checker gives NumPy integers, on which an env that trains well may fail."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self.reset = env.reset  # type: ignore[method-assign]  # the checker reads its signature

    def action(self, action: Any) -> Any:
        space = self.action_space
        is_plain_choice = isinstance(space, gym.spaces.Discrete) and space.start == 0
        return DiscreteAction(action) if is_plain_choice else action


def _gymnasiums_error(source: EnvSource, about: Description) -> Iterator[str]:
    if source.in_workers or about.batch_size or about.roster.agents:
        return
    with contextlib.ExitStack() as stack:
        env = source.env
        if not source.is_ready:
            env = stack.enter_context(make_env(env, source.kwargs, source.wrappers).env)
        assert isinstance(env, gym.Env)
        stack.enter_context(GlobalGenerators().in_use())
        try:
            env_checker.check_env(_AsInTraining(env), skip_render_check=True, skip_close_check=True)
        except (AssertionError, gym.error.Error) as error:
            yield f"Gymnasium's checker: {_plain(error):.400}"


def _speed(found: Probe) -> Iterator[str]:
    if found.workers_would_pay:
        yield (
            f"a step takes {found.step_seconds * 1e6:,.0f} µs, which is long enough for worker "
            "processes to pay: on several cores, use --n-envs 16 --n-workers auto"
        )
