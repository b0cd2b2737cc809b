"""The three forms that rsl_rl's `VecEnv` has had. Each is read as the newest.

version         get_observations()   step(actions)
1 (legged_gym)  tensor               tensor, critic's tensor or None, rewards, dones, extras
2               tensor, extras       tensor, rewards, dones, extras
3 and later     groups               groups, rewards, dones, extras

Version 1 gives the critic's first tensor in `get_privileged_observations()`, and version 2 always
in `extras["observations"]["critic"]`.
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from trustclip.envs import checks
from trustclip.envs.checks import InterfaceError

Version = Literal[1, 2, 3]
Groups = Mapping[str, Any]

_RESULTS = {
    1: ("observations", "privileged_observations", "rewards", "dones", "extras"),
    2: ("observations", "rewards", "dones", "extras"),
    3: ("observations", "rewards", "dones", "extras"),
}


class Step(NamedTuple):
    """What a step gave, in the newest form."""

    groups: Groups
    rewards: Any
    dones: Any
    extras: Mapping[str, Any]


def observe(env: Any) -> tuple[Version, Groups]:
    """The version of the env's interface, and its present observations."""
    given = env.get_observations()
    if isinstance(given, tuple) and len(given) == 2 and isinstance(given[1], Mapping):
        return 2, _named(given[0], _critic_in(given[1]))
    if hasattr(env, "get_privileged_observations") and not isinstance(given, Mapping):
        return 1, _named(given, env.get_privileged_observations())
    return 3, as_groups(given)


def read_step(version: Version, result: Any) -> Step:
    if not (isinstance(result, tuple | list) and len(result) == len(_RESULTS[version])):
        raise InterfaceError(f"it must return ({', '.join(_RESULTS[version])})")
    rewards, dones = result[-3:-1]
    extras = checks.as_info("step", result[-1])
    if version == 1:
        groups = _named(result[0], result[1])
    elif version == 2:
        groups = _named(result[0], _critic_in(extras))
    else:
        groups = as_groups(result[0])
    return Step(groups, rewards, dones, extras)


def as_groups(observations: Any) -> Groups:
    if not isinstance(observations, Mapping):
        raise InterfaceError(
            f"the observations are a {type(observations).__name__}: return a TensorDict or a dict "
            'of groups, such as {"policy": tensor}, as rsl_rl has asked since version 3'
        )
    return observations


def _named(policy: Any, critic: Any) -> Groups:
    return {"policy": policy} if critic is None else {"policy": policy, "critic": critic}


def _critic_in(extras: Mapping[str, Any]) -> Any:
    return extras.get("observations", {}).get("critic")
