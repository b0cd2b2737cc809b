"""Checks and encodes demonstrations. A bad one is refused by its episode and step, from 0."""

from collections.abc import Mapping, Sequence
from functools import partial
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from trustclip.backends.tensors import Array, to_numpy
from trustclip.envs.checks import shown
from trustclip.envs.spaces.encoding import (
    BadStep,
    at_step,
    convert_each,
    encoded_actions,
    finite_rows,
    refuse_unless,
)
from trustclip.errors import UsageError
from trustclip.imitation.datasets import episodes_of
from trustclip.policies.base import Policy

_KEYS = "observations", "actions", "rewards", "terminations", "truncations", "action_masks", "agent"


class Demonstration(NamedTuple):
    """One episode, with a row for each step. Observations are flat, and not normalised."""

    observations: Array
    states: Array | None
    """The entries in `critic_keys`, if the critic has its own and the episode holds them."""
    actions: Array
    masks: Array | None
    rewards: Array | None
    is_cut: bool
    """It ended by truncation alone."""


def read_demonstrations(policy: Policy, given: Any) -> list[Demonstration]:
    if isinstance(given, Mapping) or not (np.iterable(given) or isinstance(given, PathLike)):
        raise UsageError(
            f"expected a Minari dataset or a list of episodes, not a {type(given).__name__}"
        )
    episodes: list[Demonstration] = []
    for number, episode in enumerate(episodes_of(given)):
        try:
            episodes.append(_checked(policy, episode))
            if (episodes[-1].rewards is None) != (episodes[0].rewards is None):
                raise UsageError("give rewards in every episode, or in none")
            if (episodes[-1].states is None) != (episodes[0].states is None):
                raise UsageError("give the entries in critic_keys in every episode, or in none")
        except UsageError as error:
            step = f", step {error.step}" if isinstance(error, BadStep) else ""
            raise UsageError(f"the demonstrations' episode {number}{step}: {error}") from None
    if sum(len(each.actions) for each in episodes) < 2:
        raise UsageError("the demonstrations need two steps or more, since some are held out")
    return episodes


def _checked(policy: Policy, episode: Any) -> Demonstration:
    if not isinstance(episode, Mapping):
        raise UsageError(f"expected a dict of observations and actions, not {shown(episode)}")
    given = {key: value for key, value in episode.items() if value is not None}
    if unknown := [key for key in given if key not in _KEYS]:
        raise UsageError(f"{shown(unknown[0])} is not one of {', '.join(_KEYS)}")
    if missing := [key for key in _KEYS[:2] if key not in given]:
        raise UsageError(f"it has no {missing[0]}")

    actions = _steps(given["actions"], policy.codec.space, "actions")
    if not (n_steps := len(actions)):
        raise UsageError("it has no steps")

    def column(key: str, space: Any = None, may_have_final: bool = False) -> Any:
        values = _steps(given[key], space, key)
        if len(values) not in (n_steps, n_steps + may_have_final):
            raise UsageError(f"it has {n_steps} actions, but {len(values)} {key}")
        return values[:n_steps]

    def numbers(key: str) -> Array:
        return finite_rows(column(key), (), key[:-1]).ravel() if key in given else np.zeros(n_steps)

    masks = column("action_masks", policy.codec.space, True) if "action_masks" in given else None
    steps = column("observations", policy.observation_space, True)
    observations, masks = _encoded_observations(policy, steps, masks, given.get("agent"))
    rows = encoded_actions(policy.codec, actions)

    def refuse_illegal(legal: Array | None, problem: str) -> None:
        if legal is not None and not policy.codec.allows(rows, legal):
            is_legal = [*map(policy.codec.allows, rows[:, None], legal[:, None])]
            refuse_unless(is_legal, actions, "the action", problem)

    refuse_illegal(masks, "is illegal under that step's mask")
    if policy.codec.pointer:
        present = policy.codec.present(observations)
        present[policy.codec.rows_without_action(present)] = True  # an empty set takes any action
        refuse_illegal(present, "picks a row that the set does not have")

    terminated, truncated = numbers("terminations") != 0, numbers("truncations") != 0
    if len(early := np.flatnonzero((terminated | truncated)[:-1])):
        raise BadStep(early[0], "it ends here, but more steps follow: split it into episodes")
    rewards = numbers("rewards") if "rewards" in given else None
    states, is_cut = _encoded_states(policy, steps), truncated[-1] and not terminated[-1]
    rows = policy.codec.in_stored_units(rows)
    return Demonstration(observations, states, rows, masks, rewards, is_cut)


def _steps(values: Any, space: Any, name: str) -> Any:
    """A value for each step. Minari nests a Dict's or a Tuple's arrays, as a vector env does."""
    if isinstance(values, Mapping):
        inner = space.spaces if isinstance(space, spaces.Dict) else {}
        entries = [_steps(each, inner.get(key), name) for key, each in values.items()]
        return [dict(zip(values, step, strict=True)) for step in _side_by_side(entries, name)]
    if isinstance(values, tuple) and isinstance(space, spaces.Tuple) and len(values) == len(space):
        return _side_by_side([*map(partial(_steps, name=name), values, space)], name)
    if isinstance(values, Sequence) and not isinstance(values, str):
        return list(values)
    if not (array := to_numpy(values)).ndim:
        raise UsageError(f"its {name} must have a value for each step, not be {shown(values)}")
    return array


def _side_by_side(entries: list[Any], name: str) -> list[tuple[Any, ...]]:
    if len(lengths := sorted({*map(len, entries)})) > 1:
        raise UsageError(f"the entries of its {name} have different lengths, {lengths}")
    return list(zip(*entries, strict=True))


def _encoded_observations(
    policy: Policy, observations: Any, masks: Any, agent: Any
) -> tuple[Array, Array | None]:
    encoder, n_steps = policy.encoder, len(observations)
    is_plain = isinstance(observations, np.ndarray) and encoder.is_plain(observations[0])
    if is_plain and masks is None and not policy.roster.agents:  # most large datasets are
        with np.errstate(over="ignore"):
            rows = observations.reshape(n_steps, -1).astype(encoder.dtype)
        if np.isfinite(rows).all():
            return rows, None

    rows = np.zeros((n_steps, encoder.size), encoder.dtype)
    legal, has_masks = np.ones((n_steps, policy.codec.mask_size), bool), False
    for step, observation in enumerate(observations):
        with at_step(step):
            seen, mask = policy.as_seen(observation, None if masks is None else masks[step], agent)
            rows[step] = policy.encoded(seen)[0]
            if (mask is not None or policy.codec.mask_columns) and policy.codec.mask_size:
                legal[step], has_masks = policy.masks(mask, rows[step])[0], True
    return rows, legal if has_masks else None


def _encoded_states(policy: Policy, observations: Any) -> Array | None:
    view = policy.critic_encoder
    if view is None or any(leaf.path[0] not in observations[0] for leaf in view.leaves):
        return None
    return np.concatenate(convert_each(partial(policy.encoded, encoder=view), observations))
