"""Refuses settings that the machine's memory cannot hold, before anything is allocated."""

import psutil

from trustclip.envs.spaces.tree import Space, leaves
from trustclip.errors import UsageError
from trustclip.settings.config import PPOConfig

_MOST_LAYERS = 1000
BYTES_PER_WEIGHT = 32
"""With its gradient, Adam's moments, and the copies that undo an iteration."""
# The tables that describe one entry of a space, before any network is made.
_BYTES_PER_ENTRY = {"observation": 64, "action": 256}


def refuse_if_too_large(n_bytes: int, what: str, settings: str) -> None:
    if n_bytes > (available := psutil.virtual_memory().available):
        raise UsageError(
            f"{what} would need {n_bytes / 2**30:,.1f} GiB of memory, "
            f"but {available / 2**30:,.1f} GiB is available: lower {settings}"
        )


def refuse_huge_spaces(observation_space: Space, action_space: Space) -> None:
    for role, space in ("observation", observation_space), ("action", action_space):
        n_entries = sum(leaf.size for leaf in leaves(space, role))
        what = f"an {role} of {n_entries:,} entries"
        refuse_if_too_large(n_entries * _BYTES_PER_ENTRY[role], what, f"the {role} space's size")


def refuse_deep_networks(config: PPOConfig) -> None:
    both = config.net_arch.values() if isinstance(config.net_arch, dict) else [config.net_arch]
    if (n_layers := max(map(len, both))) > _MOST_LAYERS:
        raise UsageError(f"net_arch may have {_MOST_LAYERS:,} layers, not {n_layers:,}")


def refuse_huge_noise(n_envs: int, n_weights: int) -> None:
    """Under gSDE, each env draws a number for each action and each feature."""
    what, settings = "gSDE's noise", "n_envs, or the actor's last width in net_arch"
    refuse_if_too_large(4 * n_envs * n_weights, what, settings)
