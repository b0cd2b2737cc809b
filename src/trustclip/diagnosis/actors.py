"""Actors that have learned nothing: random play, a constant action, and a user's rule.

Each is made for envs whose codec takes actions in the env's own units.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.envs.checks import shown
from trustclip.envs.spaces.actions import UNBOUNDED, ActionCodec
from trustclip.envs.spaces.encoding import encoded_actions
from trustclip.envs.spaces.tree import map_leaves
from trustclip.envs.stepping.batch import EnvBatch
from trustclip.errors import UsageError, users_code
from trustclip.games.rounds import Actor

RANDOM, CONSTANT = "random", "constant"
Rule: TypeAlias = Callable[[Any], Any]
"""Is given one observation, and gives an action as the env takes it."""


def check_rules(rules: object, taken_names: Sequence[str] = (RANDOM, CONSTANT)) -> None:
    """Refuse a `baselines=` that could never be played, before any time is spent."""
    if not (isinstance(rules, Mapping) and all(map(_is_rule, rules.values()))):
        raise UsageError('baselines must name functions of the observation, as in {"rule": rule}')
    for name in rules:
        if not isinstance(name, str) or name in taken_names:
            raise UsageError(f"a baseline of your own cannot be named {shown(name)}: rename it")


def _is_rule(rule: object) -> bool:
    """In a game, it may be a function for each group."""
    return all(map(callable, rule.values())) if isinstance(rule, Mapping) else callable(rule)


def unscaled(codec: ActionCodec) -> ActionCodec:
    """A rule's 1 would come back from a policy's units as 0.999999, which an env may round down."""
    plain = ActionCodec(codec.space)
    plain.mask_columns = codec.mask_columns
    plain.point(codec.pointer, codec.sets)
    return plain


def ranges(codec: ActionCodec) -> tuple[Array, Array]:
    """The lowest and the highest value of each column of an action, which may be infinite."""
    low, high = np.zeros((2, codec.action_size))
    bounds = codec.real_bounds()
    low[codec.is_real], high[codec.is_real] = np.where(
        abs(bounds) < UNBOUNDED, bounds, [[-np.inf], [np.inf]]
    )
    high[~codec.is_real] = np.diff([*codec.mask_starts, codec.mask_size]) - 1
    return low, high


def _choose(envs: EnvBatch, liking: Array, actions: Array) -> Array:
    """Write into `actions` the legal choices that are liked most. `liking` is from 0 to below 1."""
    codec, masks = envs.driver.codec, envs.driver.masks
    if codec.mask_size:
        liking = liking + codec.present(envs.seen.observations) if codec.pointer else liking
        groups = np.split(liking if masks is None else liking + 2 * masks, codec.mask_starts[1:], 1)
        actions[:, ~codec.is_real] = np.stack([each.argmax(axis=1) for each in groups], axis=1)
    return actions


def random_actor(seed: int, envs: EnvBatch) -> Actor:
    """Uniform over what is legal. A number that lacks a bound is drawn as its Box draws it."""
    codec, rng = envs.driver.codec, np.random.default_rng(seed)
    low, high = ranges(codec)
    has_low, has_high = np.isfinite(low), np.isfinite(high)
    is_open = ~(has_low & has_high)
    edge = np.where(has_low, low, np.where(has_high, high, 0))
    width = np.where(is_open, 0, high - low)

    def act() -> Array:
        actions = edge + width * rng.random(envs.actions.shape)
        if is_open.any():
            inward = np.where(has_low, 1, -1) * rng.exponential(size=actions.shape)
            actions += is_open * np.where(has_low | has_high, inward, rng.normal(size=inward.shape))
        return _choose(envs, rng.random((envs.n_envs, codec.mask_size)), actions)

    return act


def constant_actor(action: Array, envs: EnvBatch) -> Actor:
    """Where a mask forbids a choice, it makes the first one that is legal."""
    codec = envs.driver.codec
    actions = np.tile(action, (envs.n_envs, 1))
    if envs.driver.masks is None and not codec.pointer:
        return lambda: actions
    liking = np.zeros((1, codec.mask_size))
    liking[0, (codec.mask_starts + action[~codec.is_real]).astype(int)] = 0.5
    return partial(_choose, envs, liking, actions)


def rule_actor(rule: Rule, envs: EnvBatch) -> Actor:
    """The rule is never shown the observation that ends an episode."""
    driver, codec = envs.driver, envs.driver.codec
    if driver.roster.agents:
        raise UsageError("a rule needs an env of one agent")
    if not callable(rule):
        raise UsageError("a function for each group needs a PettingZoo env: give one function")
    for_the_others = constant_actor(np.zeros(codec.action_size), envs)

    def act() -> Array:
        actions = for_the_others().copy()
        if rows := [env for env in sorted(envs.waited_for) if not envs.idle[env]]:
            batch = driver.encoder.decode(envs.seen.observations[rows])
            with users_code():
                given = [rule(map_leaves(itemgetter(at), batch)) for at in range(len(rows))]
            actions[rows] = encoded_actions(codec, given)
            if driver.masks is not None and not codec.allows(actions[rows], driver.masks[rows]):
                raise UsageError("the rule chose an action that the mask forbids")
        return actions

    return act
