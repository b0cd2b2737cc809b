"""The preset `auto`: plain settings, from the spaces, the budget and a probe of the env."""

import math
import warnings
from typing import Any, NamedTuple

from gymnasium import spaces

from trustclip.diagnosis.probe import MOST_STEPS, Probe, probe
from trustclip.envs.sources.source import EnvLike, usable_cores
from trustclip.envs.spaces.tree import Space, is_image, leaves
from trustclip.envs.spaces.views import Views
from trustclip.loop.envs import EnvOwner
from trustclip.policies.design import Design
from trustclip.ppo.ranks import ALONE, Ranks
from trustclip.settings.config import RunConfig

_PROBES_SHARE = 0.02
_N_ENVS, _FEWEST_STEPS = 16, 16
_N_UPDATES, _SMALLEST_ROLLOUT, _LARGEST_ROLLOUT, _LARGE_BUDGET = 400, 512, 8192, 400_000
_LONG_EPISODE, _LONGEST_STRETCH = 500, 1000
_WORTH_STARTING_WORKERS = 10.0  # seconds that the envs will take in all


class Choice(NamedTuple):
    reason: str
    settings: dict[str, Any]


def auto_config(
    env: EnvLike, given: RunConfig, ranks: Ranks = ALONE, has_the_cores: bool = True
) -> tuple[RunConfig, list[str]]:
    """`given` with the settings that it leaves open filled in, and lines that say why."""
    # Only one rank plays, since an env that ignores its seed could lead them to differ.
    may_start_workers = has_the_cores and ranks.size == 1
    answer = _choose(env, given, ranks.size, may_start_workers) if ranks.rank == 0 else None
    settings, lines = ranks.gather(answer)[0]
    return given.replace(**settings), lines


def _choose(
    env: EnvLike, given: RunConfig, n_ranks: int, may_start_workers: bool
) -> tuple[dict[str, Any], list[str]]:
    envs = EnvOwner.of(env, given)
    source = envs.source_for(given)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # training will give them
        found = probe(envs, source, min(MOST_STEPS, int(_PROBES_SHARE * given.n_timesteps)))
    own, budget = given.explicit(), given.n_timesteps - found.steps
    n_envs = own.get("n_envs") or envs.describe(source).fixed_size
    updates = _updates(found, given, n_envs, budget // n_ranks)
    choices = [
        _units(found),
        _inputs(found, given),
        _horizon(found),
        _exploration(found, given),
        updates,
    ]
    n_envs, is_long = (
        updates.settings["n_envs"],
        found.step_seconds * budget > _WORTH_STARTING_WORKERS,
    )
    if (
        may_start_workers
        and found.workers_would_pay
        and is_long
        and min(n_envs, usable_cores()) > 1
    ):
        choices.append(Choice(f"{found.step_seconds * 1e6:,.0f} µs a step", {"n_workers": "auto"}))

    chosen, lines = dict[str, Any](), list[str]()
    for reason, settings in choices:
        if left_open := {name: value for name, value in settings.items() if name not in own}:
            chosen |= left_open
            lines.append(f"  {reason}: {', '.join(f'{k}={v}' for k, v in left_open.items())}")
    # A run takes whole rollouts, and must not take more than the budget.
    rollout = n_envs * (own | chosen)["n_steps"] * n_ranks
    steps = budget // rollout * rollout or budget
    spent = f"auto played {found.steps:,} random steps, and leaves {steps:,} to train"
    return chosen | {"n_timesteps": steps}, [spent, *lines]


def _units(found: Probe) -> Choice:
    settings: dict[str, Any] = {"normalize": True, "norm_epsilon": 1e-20}
    if found.codec.is_rescaled:
        settings["rescale_actions"] = True
    return Choice("for any units", settings)


def _inputs(found: Probe, given: RunConfig) -> Choice:
    space = Views.of(found.encoder.space, given).actor
    has_images = any(is_image(leaf.space) for leaf in leaves(space, "observation"))
    if has_images and not Design.of(given.policy).is_mlp:
        unscaled = {"norm_obs": False} if is_image(space) else {}
        return Choice("images", {"learning_rate": "lin_0.00025", **unscaled})
    if _is_board(space):
        settings = {"learning_rate": "lin_0.003", "activation": "relu", "norm_obs": False}
        return Choice("a board of bits", settings)
    if _may_fall(found):  # one large step can undo its balance
        return Choice("plain observations, and it may fall", {"learning_rate": "lin_0.0005"})
    return Choice("plain observations", {"learning_rate": "lin_0.001"})


def _is_board(space: Space) -> bool:
    if not isinstance(space, spaces.Box) or space.dtype.kind == "f" or len(space.shape) < 2:
        return False
    return bool((space.low == 0).all() and (space.high == 1).all())


def _endless_length(found: Probe) -> int | None:
    """The length of an episode, if rewards are dense and only the clock seems to end one."""
    saw_enough = bool(found.truncated_after) or len(found.seconds) >= _LONG_EPISODE
    if found.terminated_after or not saw_enough or _is_sparse(found):
        return None
    return min(max(found.truncated_after, default=_LONGEST_STRETCH), _LONGEST_STRETCH)


def _is_sparse(found: Probe) -> bool:
    return found.found_no_reward or found.has_rare_prizes


def _may_fall(found: Probe) -> bool:
    """Continuous actions earn dense rewards until the episode terminates, as a robot's do."""
    return found.has_reals and not _is_sparse(found) and _endless_length(found) is None


def _horizon(found: Probe) -> Choice:
    if (length := _endless_length(found)) is None:
        # A robot that may fall, and that looks too far ahead, learns to stand still.
        return Choice("episodes may terminate", {"gamma": 0.99 if _may_fall(found) else 0.995})
    # Only how rewards differ counts here. Once they are centred, a discount near 1 costs little.
    if length >= _LONG_EPISODE:
        settings = {"center_rewards": True, "gamma": 0.9999, "gae_lambda": 0.98}
        return Choice("long episodes, and none terminated", settings)
    gamma = round(max(0.9, 1 - 10 / length), 3)
    return Choice("short episodes, and none terminated", {"center_rewards": True, "gamma": gamma})


def _exploration(found: Probe, given: RunConfig) -> Choice:
    if not found.has_reals:
        return Choice("discrete actions", {"ent_coef": 0.01})
    if given.use_sde:  # its noise is a sum over a hidden layer
        return Choice("gSDE", {"log_std_init": -2.0})
    if _is_sparse(found):
        return Choice("rewards are rare", {"log_std_init": -0.7, "noise_correlation": 0.9})
    return Choice("continuous actions", {"log_std_init": -0.7 if _endless_length(found) else 0.0})


def _updates(found: Probe, given: RunConfig, n_envs: int | None, budget: int) -> Choice:
    """`n_envs` is None unless the user or the env has fixed it."""
    rows = 2 ** round(math.log2(max(1, budget / _N_UPDATES)))
    rows = min(max(rows, _SMALLEST_ROLLOUT), _LARGEST_ROLLOUT)
    n_epochs = 8 if found.has_reals or budget < _LARGE_BUDGET else 4
    if length := _endless_length(found):
        # Such envs keep in step, so a shorter rollout would show only one phase of an episode.
        rows *= 2
        n_envs = n_envs or min(max(round(rows / length), 1), _N_ENVS)
    n_envs = n_envs or _N_ENVS
    n_steps = max(rows // n_envs, _FEWEST_STEPS)
    if length and 2 * n_steps > length:
        n_steps = length * round(n_steps / length)
    n_steps = max(1, min(n_steps, budget // n_envs))
    settings = {
        "n_envs": n_envs,
        "n_steps": n_steps,
        "batch_size": max(256, n_envs * given.explicit().get("n_steps", n_steps) // 32),
        "n_epochs": n_epochs,
    }
    return Choice("for this budget", settings)
