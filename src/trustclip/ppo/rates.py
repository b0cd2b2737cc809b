"""The settings that may change from one iteration to the next."""

from typing import NamedTuple

from trustclip.settings.config import PPOConfig
from trustclip.settings.kinds import scheduled


class Rates(NamedTuple):
    """The values of the scheduled settings in one update."""

    learning_rate: float
    clip_range: float
    ent_coef: float

    @classmethod
    def at(cls, config: PPOConfig, remaining: float) -> "Rates":
        return cls(*(scheduled(getattr(config, name), remaining) for name in cls._fields))
