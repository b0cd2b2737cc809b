"""What an env's last `info` tells about the episode that has just ended."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

from trustclip.envs.atari import AtariWrapper
from trustclip.envs.checks import as_reward
from trustclip.envs.stepping.info_keys import Tally, number_in
from trustclip.errors import printable

RETURN_OF = "return/"
SPLITS_GAMES = "was_real_done"
"""The attribute of the Atari wrappers, ours and SB3's, that end an episode at each lost life."""


class EpisodeEnd(NamedTuple):
    """What a driver knows of an episode that has ended."""

    step: int
    """Calls of the driver's `step` so far."""
    env: int
    whole: bool
    """False if only a life was lost: the game goes on, and its score comes at a later end."""
    score: float | None
    """From `info["episode"]`, where a wrapper records the rewards before others change them."""
    length: int | None
    info: dict[str, float]
    """The values of the `info_keys` that the episode gave."""


@dataclass(slots=True)
class SeatResult:
    """How one seat did in one game."""

    score: float = 0.0
    decisions: int = 0
    info: dict[str, float] = field(default_factory=dict)


class GameEnd(NamedTuple):
    """The end of an episode of a PettingZoo env, after which no agent is left."""

    step: int
    env: int
    results: dict[int, SeatResult]
    """A result for each seat that took part, even if it never got to move."""


_End = TypeVar("_End", EpisodeEnd, GameEnd)


def drained(ends: list[_End]) -> list[_End]:
    """Empty the list, and give what it held, by step and then by env."""
    in_order = sorted(ends, key=itemgetter(0, 1))
    ends.clear()
    return in_order


def return_key(agent: str) -> str:
    """The name under which one agent's return is logged."""
    return RETURN_OF + printable(agent)


def read_end(
    step: int,
    env: int,
    info: Mapping[str, Any],
    keys: Sequence[str],
    splits_games: bool,
    tally: Tally | None = None,
) -> EpisodeEnd:
    """The `tally` has been given this last `info` too."""
    if not info:
        return EpisodeEnd(step, env, True, None, None, tally.take(env) if tally else {})
    recorded = info.get("episode")
    recorded = recorded if isinstance(recorded, Mapping) else {}
    score, length = number_in(recorded, "r"), number_in(recorded, "l")
    score = score if score is None or math.isfinite(score) else None  # a bad step was skipped
    life_lost = splits_games and score is None and info.get("lives", 0) > 0
    chosen = {key: value for key in keys if (value := number_in(info, key)) is not None}
    if tally and not life_lost:
        chosen = tally.take(env) | chosen
    return EpisodeEnd(step, env, not life_lost, score, int(length) if length else None, chosen)


def recorded_score(layers: Sequence[Any]) -> float | None:
    """The score so far of the outermost wrapper that will write `info["episode"]`, if any."""
    for layer in layers:
        match type(layer).__name__, vars(layer):
            case "RecordEpisodeStatistics", {"episode_returns": score}:
                return as_reward(score)
            case "Monitor", {"rewards": rewards}:
                return as_reward(sum(rewards))
    return next((x.game_score for x in layers if isinstance(x, AtariWrapper)), None)
