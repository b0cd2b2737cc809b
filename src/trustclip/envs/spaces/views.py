"""Which entries of a Dict observation the actor sees, and which the critic."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from gymnasium import spaces

from trustclip.envs.checks import MASK, shown
from trustclip.envs.spaces.tree import Space, is_image, leaves, only
from trustclip.errors import UsageError
from trustclip.settings.config import PPOConfig

# The actor's entry and the critic's, in rsl_rl, in Isaac Lab and in MuJoCo Playground.
_USUAL_NAMES = (("actor", "critic"), ("policy", "critic"), ("state", "privileged_state"))


class Views(NamedTuple):
    """The spaces that the actor and the critic read."""

    both: Space
    """The entries that either reads, in the env's order. They give the same views again."""
    actor: Space
    critic: spaces.Dict | None
    """None if the critic sees what the actor does."""

    @classmethod
    def of(cls, space: Space, config: PPOConfig) -> Self:
        if not config.chooses_entries:
            return cls(space, space, None)
        if not isinstance(space, spaces.Dict):
            raise UsageError(
                f"actor_keys and critic_keys name entries of a Dict observation, not {shown(space)}"
            )
        actor = _checked("actor_keys", config.actor_keys, space)
        critic = _checked("critic_keys", config.critic_keys, space)
        is_shared = set(actor) - {MASK} == set(critic) - {MASK}
        if MASK in space.spaces and MASK not in actor:  # the actor cannot do without it
            actor.append(MASK)
        both = only(space, [key for key in space if key in actor or key in critic])
        if is_shared:
            return cls(both, only(space, actor), None)
        for leaf in leaves(only(space, critic), "observation"):
            if is_image(leaf.space):
                raise UsageError(
                    f"a critic with a view of its own is an MLP, which cannot read the image "
                    f"{leaf.name!r}: name its other entries in critic_keys"
                )
        return cls(both, only(space, actor), only(space, critic))


def usual_views(space: Space) -> dict[str, tuple[str, ...]]:
    """`actor_keys` and `critic_keys`, if the entries' names say that one is privileged."""
    for actor, critic in _USUAL_NAMES:
        if isinstance(space, spaces.Dict) and {actor, critic} <= set(space):
            return {"actor_keys": (actor,), "critic_keys": (critic,)}
    return {}


def _checked(setting: str, keys: Sequence[str] | None, space: spaces.Dict) -> list[str]:
    for key in keys or ():
        if key not in space.spaces:
            raise UsageError(
                f"{setting} names {shown(key)}, but the observation's entries are "
                f"{', '.join(map(shown, space))}"
            )
    return list(dict.fromkeys(keys or space))
