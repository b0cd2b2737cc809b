"""When a `VectorEnv` resets an env whose episode has ended: what it declares, and what it shows."""

from collections.abc import Mapping
from typing import Any

from gymnasium.vector import AutoresetMode

from trustclip.backends.tensors import Array
from trustclip.envs.checks import InterfaceError, shown
from trustclip.errors import UsageError

# The names of Gymnasium 1, of Gymnasium 0.29 and ManiSkill, and of Stable-Baselines3.
_FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")
_MOST_COINCIDENCES = 16

NO_FINAL_OBSERVATION = (
    'an episode ended in same-step mode with no info["final_obs"]: return it, or correct '
    'metadata["autoreset_mode"]'
)
NOT_A_RESET = (
    "the step after an episode's end paid a reward or ended an episode, so it was no reset: if "
    'the env resets in the step that ends an episode, return info["final_obs"] and declare '
    "AutoresetMode.SAME_STEP in its metadata. If not, have that step give 0, False, False"
)


def declared_mode(env: Any) -> AutoresetMode | None:
    """A mode may be spelled as its value, "SameStep", or as its name, "same_step"."""
    declared = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode"))
    if declared is None:
        return None
    letters = "".join(filter(str.isalpha, str(declared).rpartition(".")[2])).lower()
    for mode in AutoresetMode:
        if letters == mode.value.lower():
            return mode
    raise UsageError(
        f"the env's autoreset_mode is {shown(declared)}: use a gymnasium.vector.AutoresetMode"
    )


def final_observations_in(info: Mapping[str, Any]) -> Any:
    return next((info[key] for key in _FINAL_KEYS if info.get(key) is not None), None)


def rows_differ(one: Array, other: Array) -> Array:
    differ: Array = (one != other).reshape(len(one), -1).any(axis=1)
    return differ


class OverwriteCheck:
    """Refuses an env whose reset overwrites `final_obs`, which Gymnasium does not copy.

    An episode may also end by chance where the next one starts, but not every time.
    """

    def __init__(self) -> None:
        self.is_cleared = False
        self._n_coincidences = 0

    def check(self, before: Array, final: Array, first: Array) -> None:
        """Takes the last two observations of some truncated episodes, and the next ones' first."""
        self.is_cleared = bool(rows_differ(final, first).any())
        self._n_coincidences += int(rows_differ(final, before).sum())
        if not self.is_cleared and self._n_coincidences >= _MOST_COINCIDENCES:
            raise InterfaceError(
                "every truncated episode's final observation equals the next episode's first: "
                "have the env return copies of its array, or use another autoreset mode"
            )
