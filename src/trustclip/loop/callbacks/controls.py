"""The `training` that a callback is given."""

from collections.abc import Callable, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

from trustclip.envs.checks import InterfaceError, as_reward
from trustclip.envs.requests import Request
from trustclip.errors import UsageError
from trustclip.loop.callbacks.rollout import RolloutView
from trustclip.loop.callbacks.steering import Steering
from trustclip.policies.base import Policy
from trustclip.ppo.collector import Collector
from trustclip.ppo.metrics import Metrics, check_logged_name


class Envs:
    """The training envs, wherever they run. A name is looked for from the outermost wrapper in."""

    __slots__ = ("_open",)

    def __init__(self, open_envs: Callable[[], Collector]) -> None:
        self._open = open_envs

    def call(self, name: str, /, *arguments: Any, **keywords: Any) -> list[Any]:
        """Call a method of each env, and give the results."""
        if name in ("reset", "step", "close"):
            raise UsageError(f"a callback cannot {name} the envs, since training would not know")
        return self._ask(Request("call", name, arguments, keywords))

    def get_attr(self, name: str) -> list[Any]:
        """The attribute `name` of each env."""
        return self._ask(Request("get_attr", name, (), {}))

    def set_attr(self, name: str, value: Any) -> None:
        """Give every env a copy of `value`. The attribute must exist."""
        self._ask(Request("set_attr", name, (value,), {}))

    def _ask(self, request: Request) -> list[Any]:
        driver = self._open().envs.driver
        with driver.playing():
            return driver.ask(request)


class CallbackContext:
    """What the callbacks' `Controls` and the loop both read and write."""

    def __init__(self, steering: Steering, open_envs: Callable[[], Collector]) -> None:
        self.steering = steering
        self.open_envs = open_envs
        self.rollouts: dict[str, RolloutView] = {}
        """By group."""
        self.evaluation: Any = None
        self.logged: dict[str, float] = {}
        """What is not yet in an iteration's `Metrics`."""
        self.stops = False
        self.forgot_episodes = False
        self.reads_rollout_late = False
        """Whether a hook has read the rollout after its update."""

    def save_rollout(self) -> dict[str, Any] | None:
        """What a resumed run needs besides the agent, to call an `on_iteration` that is due."""
        if not (self.rollouts and self.reads_rollout_late):
            return None
        first, *others = (each.save_state() for each in self.rollouts.values())
        return first | {"others": others}

    def load_rollout(self, policies: Mapping[str, Policy], saved: dict[str, Any] | None) -> None:
        if saved:
            states = zip(policies.items(), [saved, *saved.get("others", ())], strict=False)
            self.rollouts = {name: RolloutView.from_state(x, own) for (name, x), own in states}
            self.reads_rollout_late = True


class Controls:
    """What a callback can read and do. `docs/steering.md` describes each."""

    __slots__ = ("_context", "agent", "envs", "folder", "seed")

    def __init__(
        self, context: CallbackContext, agent: Any, seed: int, folder: Path | None
    ) -> None:
        self._context = context
        self.envs = Envs(context.open_envs)
        self.agent = agent
        self.seed = seed
        self.folder = folder

    @property
    def metrics(self) -> Metrics | None:
        """The metrics of the latest update, or None before the first."""
        return self._context.steering.metrics

    @property
    def evaluation(self) -> Any:
        """In a run, the `Evaluation` that has just followed the update, or None."""
        return self._context.evaluation

    @property
    def rollout(self) -> RolloutView:
        """The latest rollout's observations, actions and rewards."""
        first, *others = self.rollouts.values()
        if others:
            raise UsageError("each group has a rollout of its own: read training.rollouts[group]")
        return first

    @property
    def rollouts(self) -> Mapping[str, RolloutView]:
        """The same for each group of a game that learns, by its name."""
        if not (rollouts := self._context.rollouts):
            raise UsageError("there is no rollout at this point: read it in on_rollout")
        is_late = not any(each.rewards.flags.writeable for each in rollouts.values())
        self._context.reads_rollout_late |= is_late
        return rollouts

    @property
    def state(self) -> dict[Any, Any]:
        """A dict that is saved with the agent, and that all the callbacks share."""
        return self._context.steering.state

    @state.setter
    def state(self, values: dict[Any, Any]) -> None:
        values = dict(values)
        self.state.clear()
        self.state.update(values)

    def log(self, name: str, value: float) -> None:
        """Put a number in this iteration's row of the log."""
        check_logged_name(name)
        try:
            number = int(value) if isinstance(value, Integral) else as_reward(value)
        except InterfaceError:
            raise UsageError(f"{name!r} must be logged as one number, not {value!r:.80}") from None
        self._context.logged[name] = number

    def change(self, **settings: Any) -> None:
        """Use other settings from the next update on, and after a resume too."""
        self._context.steering.change(settings)

    def forget_episodes(self) -> None:
        """Leave the episodes so far, and those under way, out of the means in `metrics`."""
        self._context.open_envs().forget_episodes()
        self._context.forgot_episodes = True

    def stop(self) -> None:
        """End training once this iteration is complete."""
        self._context.stops = True
