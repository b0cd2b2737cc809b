"""What callbacks leave in a checkpoint: their state, and the settings that they have changed."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

from trustclip.envs.saving import UnstorableError, packed, unpacked
from trustclip.errors import UsageError
from trustclip.games.roles import Roles
from trustclip.ppo.metrics import Metrics
from trustclip.ppo.ranks import Ranks
from trustclip.settings.config import PPOConfig
from trustclip.settings.traits import Trait

_LATEST_CHANGES = 4  # of a setting, which a callback may change in every iteration


class CallbackSnapshot(NamedTuple):
    """The callbacks' part of a snapshot. Nothing in it is ever changed, so nothing is copied."""

    config: PPOConfig
    changed_from: Mapping[str, Any]
    """The first value of each setting that they have changed, in stored form."""
    states: list[Any]
    """Each rank's `training.state`, packed."""
    metrics: Metrics | None
    changes: Mapping[str, list[Any]]
    """Each setting's first change and its latest ones, as [its number, steps, from, to]."""

    def save_state(self) -> dict[str, Any]:
        metrics = self.metrics and {"figures": self.metrics._asdict(), **vars(self.metrics)}
        saved = {"changed_from": self.changed_from, "changes": self.changes, "states": self.states}
        return {"config": self.config.stored(), "callbacks": saved | {"metrics": packed(metrics)}}


class Steering:
    """What the callbacks have done so far. `CallbackSnapshot` describes the fields."""

    def __init__(self, roles: Roles, ranks: Ranks) -> None:
        self._roles = roles
        self._ranks = ranks
        self.state: dict[Any, Any] = {}
        self.changed_from: Mapping[str, Any] = {}
        self.metrics: Metrics | None = None
        self._states: list[Any] = []  # as of the last `commit`
        self._changes: Mapping[str, list[Any]] = {}

    def change(self, settings: Mapping[str, Any]) -> None:
        config = self._roles.config.replace(**settings)
        steerable = config.names_with(Trait.STEERABLE)
        for name, value in settings.items():
            if name not in steerable:
                raise UsageError(f"{name} cannot change mid-run; these can: {', '.join(steerable)}")
            if callable(value):
                raise UsageError(
                    f"{name} cannot change to a function, which no checkpoint can hold: change it "
                    "to a number in each iteration"
                )
        before = self._roles.config.stored()
        self.changed_from = {name: before[name] for name in settings} | dict(self.changed_from)
        self._roles.config = config

    def note_changes(self, earlier: PPOConfig, steps: int) -> None:
        """Record, for the report, how the settings differ from `earlier` ones."""
        if earlier is self._roles.config:
            return
        before, after, changes = earlier.stored(), self._roles.config.stored(), dict(self._changes)
        for name in earlier.names_with(Trait.STEERABLE):
            if before[name] != after[name]:
                past = changes.get(name, [])
                past = [*past, [past[-1][0] + 1 if past else 1, steps, before[name], after[name]]]
                changes[name] = [past[0], *past[1:][-_LATEST_CHANGES:]]
        self._changes = changes

    def commit(self) -> None:
        """Take a copy of the state, or refuse it. Every rank must call this."""
        changes = {name: getattr(self._roles.config, name) for name in self.changed_from}
        states, all_changes = zip(*self._ranks.gather((_packed(self.state), changes)), strict=True)
        if any(each != changes for each in all_changes):
            raise UsageError(f"every rank must make the same training.change, not {all_changes}")
        self._states = list(states)

    def snapshot(self) -> CallbackSnapshot:
        config = self._roles.config
        return CallbackSnapshot(
            config, self.changed_from, self._states, self.metrics, self._changes
        )

    def restore(self, earlier: CallbackSnapshot) -> None:
        self._roles.config, self.changed_from, self._states, self.metrics, self._changes = earlier
        states = earlier.states or [{}]
        self.state.clear()
        # A rank that the run did not have before starts from the first one's state.
        own = states[self._ranks.rank if self._ranks.rank < len(states) else 0]
        self.state.update(copy.deepcopy(unpacked(own)))

    def save_state(self) -> dict[str, Any]:
        """A callback may save the agent itself, and then its latest state belongs in the file."""
        states, rank = list(self._states), self._ranks.rank
        if rank < len(states) or self.state:
            states[rank : rank + 1] = [_packed(self.state)]
        return self.snapshot()._replace(states=states).save_state()

    def load_state(self, state: dict[str, Any]) -> None:
        if (saved := state.get("callbacks")) is None:
            return
        metrics = None
        if parts := unpacked(saved["metrics"]):
            metrics = Metrics(**parts["figures"])
            vars(metrics).update({name: parts[name] for name in parts.keys() - {"figures"}})
        changed_from, states = dict(saved["changed_from"]), list(saved["states"])
        config = self._roles.config
        self.restore(CallbackSnapshot(config, changed_from, states, metrics, saved["changes"]))


def _packed(state: dict[Any, Any]) -> Any:
    try:
        return packed(state, exact=True)
    except (UnstorableError, RecursionError) as error:
        what = "itself" if isinstance(error, RecursionError) else error
        raise UsageError(
            f"training.state holds {what}, which a checkpoint cannot give back: use numbers, "
            "text, arrays of numbers, and plain lists, tuples, sets and dicts of those"
        ) from None
