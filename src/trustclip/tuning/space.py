"""What a search may change. Each setting gets a list of choices, or a `Range`."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

from optuna import distributions
from pydantic import BaseModel, ConfigDict, ValidationError

from trustclip.errors import UsageError
from trustclip.settings.config import PPOConfig
from trustclip.settings.kinds import Real, scheduled
from trustclip.settings.stored import from_plain
from trustclip.settings.traits import Trait

EXPLORATION = frozenset({"ent_coef", "log_std_init", "explore_first"})
_MOST_CHOICES = 1000
_FORMS = "a list of choices, or a range such as {low: 0.001, high: 0.1, log: true}"


class Range(BaseModel):
    """The numbers from `low` to `high`. With `linear`, they start a schedule that falls to 0."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    low: Real
    high: Real
    log: bool = False
    linear: bool = False
    whole: bool = False

    def distribution(self) -> distributions.BaseDistribution:
        if self.whole:
            return distributions.IntDistribution(int(self.low), int(self.high), self.log)
        return distributions.FloatDistribution(self.low, self.high, self.log)

    def setting(self, drawn: float) -> Any:
        # Three digits are all that a search can tell, and best.yml is for people too.
        value = int(drawn) if self.whole else min(max(_short(drawn), self.low), self.high)
        return f"lin_{value}" if self.linear else value

    def position(self, setting: Any) -> float | None:
        """The reverse of `setting`, or None if this range cannot give it."""
        if not isinstance(setting, str if self.linear else int | float):
            return None
        value = scheduled(setting, 1.0)
        return value if self.low <= value <= self.high else None

    def stored(self) -> Any:
        return self.model_dump(exclude_defaults=True)


@dataclass(frozen=True)
class Choices:
    """Optuna draws an index, since it stores no lists and knows no order among categories."""

    values: list[Any]
    """As `PPOConfig.stored` gives them. Numbers are sorted."""

    def distribution(self) -> distributions.BaseDistribution:
        if _are_numbers(self.values):
            return distributions.IntDistribution(0, len(self.values) - 1)
        return distributions.CategoricalDistribution(range(len(self.values)))

    def setting(self, drawn: float) -> Any:
        return self.values[int(drawn)]

    def position(self, setting: Any) -> float | None:
        return self.values.index(setting) if setting in self.values else None

    def stored(self) -> Any:
        return self.values

    @classmethod
    def of(cls, values: Collection[Any]) -> Self:
        return cls(sorted(set(values)) if _are_numbers(values) else list(values))


Space: TypeAlias = dict[str, Range | Choices]


def _are_numbers(values: Collection[Any]) -> bool:
    return all(type(value) in (int, float) for value in values)


def _short(number: float) -> float:
    return float(f"{number:.3g}")


def effective_settings(config: PPOConfig) -> dict[str, Any]:
    """The stored settings, with the two that may follow `normalize` spelt out."""
    values = config.stored()
    following = [name for name in ("norm_obs", "norm_reward") if values[name] is None]
    return values | dict.fromkeys(following, config.normalize)


def default_space(
    start: PPOConfig,
    steps: int,
    may_normalise_observations: bool,
    exploration: Collection[str] = EXPLORATION,
) -> Space:
    """The settings that most often decide a run. Lists of choices also hold the start's value.

    `exploration` names those of `EXPLORATION` that are to be searched.
    """
    # Runs are rounded up to whole rollouts, so a long rollout would buy extra steps.
    longest_rollout = min(max(4096, 2 * start.n_envs * start.n_steps), steps // 16)
    longest = 2 ** int(math.log2(max(8, longest_rollout / start.n_envs)))
    fewest_rows = max(64, start.minibatch_size(start.n_envs) // 4)
    choices: dict[str, list[Any]] = {
        "n_steps": [n for halvings in range(4) if (n := longest >> halvings) >= 8],
        "batch_size": [fewest_rows << doublings for doublings in range(4)],
        "n_epochs": [4, 10, 20],
        "gamma": [0.9, 0.95, 0.98, 0.99, 0.995, 0.999],
        "gae_lambda": [0.8, 0.9, 0.95, 0.98],
        "clip_range": [0.1, 0.2, 0.3],
        "ent_coef": [0.0, 0.001, 0.01, 0.03],
        "log_std_init": [round(start.log_std_init + step, 2) for step in (-2, -1, 1)],
        "explore_first": [0.0],
        "norm_reward": [False, True],
    }
    for name in EXPLORATION.difference(exploration):
        del choices[name]
    if not start.explore_first:  # the search only asks whether it helps
        choices.pop("explore_first", None)
    if isinstance(start.batch_size, str):
        choices["batch_size"] = ["1/16", "1/8", "1/4", "1/2"]
    if may_normalise_observations:
        choices["norm_obs"] = [False, True]
    own, space = effective_settings(start), Space()
    if isinstance(start.learning_rate, float | str):
        rate = scheduled(start.learning_rate, 1.0) or 3e-4
        low, high = _short(min(rate / 3, 3e-4)), _short(max(rate * 2, 5e-3))
        space["learning_rate"] = Range(low=low, high=high, log=True, linear=True)
    for name, values in choices.items():
        if Trait.SCHEDULED in PPOConfig.traits_of(name) and isinstance(own[name], str):
            values = [f"lin_{value}" for value in values]  # a schedule stays one
        if not isinstance(own[name], dict):  # and the user's function stays as it is
            space[name] = Choices.of(dict.fromkeys([*values, own[name]]))
    return space


def changed_space(space: Space, changes: Mapping[str, Any], start: PPOConfig) -> Space:
    """`space`, with each entry of `changes` added, replaced or, if it is None, taken out."""
    space = dict(space)
    if "normalize" in changes:  # or these would override it
        space = {name: space[name] for name in space.keys() - {"norm_obs", "norm_reward"}}
    for name, entry in changes.items():
        try:
            if name not in PPOConfig.model_fields:
                PPOConfig.checked({name: entry})  # refuses it, and names the nearest
            if entry is None:
                space.pop(name, None)
            else:
                space[name] = _read_entry(name, entry, start)
        except UsageError as error:
            raise UsageError(f"in the search space: {error}") from error
    if not space:
        raise UsageError("the search space is empty: give it a setting to change")
    return {name: space[name] for name in PPOConfig.model_fields if name in space}


def _read_entry(name: str, entry: Any, start: PPOConfig) -> Range | Choices:
    if isinstance(entry, Mapping):
        return _read_range(name, entry, start)
    if not isinstance(entry, list | range):
        raise UsageError(f"{name} must be {_FORMS}, not {entry!r:.80}")
    if not 1 <= len(entry) <= _MOST_CHOICES:
        raise UsageError(f"{name} must have from 1 to {_MOST_CHOICES:,} choices")
    values = [start.replace(**{name: from_plain(each)}).stored()[name] for each in entry]
    if not all(PPOConfig.from_stored({name: value}).is_storable() for value in values):
        raise UsageError(f"the choices of {name} must be values that a file can hold")
    return Choices.of(values)


def _read_range(name: str, entry: Mapping[str, Any], start: PPOConfig) -> Range:
    try:
        span = Range.model_validate(entry)
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"{name} must be {_FORMS} ({first['loc'][0]}: {first['msg']})") from error
    schedules = PPOConfig.names_with(Trait.SCHEDULED)
    if span.linear and name not in schedules:
        raise UsageError(f"{name} cannot be linear: only {', '.join(schedules)} have schedules")
    if span.low > span.high or (span.log and span.low <= 0):
        raise UsageError(f"{name} needs low <= high and, on a log scale, low above 0")
    ends = [getattr(start.replace(**{name: end}), name) for end in (span.low, span.high)]
    if not _are_numbers(ends):
        raise UsageError(f"{name} is not a number, so it takes a list of choices")
    stays_linear = (
        "linear" not in entry
        and name in PPOConfig.names_with(Trait.SCHEDULED)
        and type(getattr(start, name)) is str
    )
    return span.model_copy(
        update={"whole": type(ends[0]) is int, "linear": span.linear or stays_linear}
    )
