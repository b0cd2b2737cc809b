"""`Callback`, and what else may be given as `callback=`."""

import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeAlias

from trustclip.errors import UsageError
from trustclip.ppo.metrics import Metrics

if TYPE_CHECKING:
    from trustclip.loop.callbacks.controls import Controls

_HOOKS = ("on_start", "on_rollout", "on_iteration", "on_end")


class Callback:
    """Steers training: override any of the four methods. See `docs/steering.md`.

    Keep what must survive a resume in `training.state`, and not on `self`.
    """

    def on_start(self, training: "Controls") -> None:
        """Called at each start and each resume, once the envs are open."""

    def on_rollout(self, training: "Controls") -> None:
        """Called before advantages are estimated. `training.rollout.rewards` may be changed."""

    def on_iteration(self, training: "Controls") -> None:
        """Called after the update and any evaluation, in time for the log and the checkpoint."""

    def on_end(self, training: "Controls") -> None:
        """Called when training finishes or stops, but not when an exception ends it."""


Function: TypeAlias = Callable[[Metrics], Any]
CallbackLike: TypeAlias = Callback | Function | Sequence[Callback | Function]


class Callbacks(NamedTuple):
    """What was given as `callback=`, by its kind."""

    objects: Sequence[Callback] = ()
    functions: Sequence[Function] = ()

    @classmethod
    def of(cls, given: Any) -> Self:
        is_list = isinstance(given, list | tuple) and not callable(given)
        listed = given if is_list else [] if given is None or given is False else [given]
        for each in listed:
            _check(each)
        objects = [each for each in listed if isinstance(each, Callback)]
        return cls(objects, [each for each in listed if not isinstance(each, Callback)])

    def warn_of_unknown_hooks(self) -> None:
        """Such as SB3's `_on_step`, which would do nothing."""
        for each in self.objects:
            for name in dir(type(each)):
                is_hook_like = name.lstrip("_").startswith("on_") and name not in _HOOKS
                if is_hook_like and callable(getattr(type(each), name)):
                    message = f"trustclip does not call {type(each).__name__}.{name}"
                    warnings.warn(f"{message}, only {', '.join(_HOOKS)}", stacklevel=3)

    def functions_stop(self, metrics: Metrics) -> bool:
        """Call each function. One that gives False stops training."""
        verdicts = [function(metrics) for function in self.functions]
        return any(verdict is not None and not verdict for verdict in verdicts)


def _check(given: Any) -> None:
    if isinstance(given, type) and issubclass(given, Callback):
        raise UsageError(f"callback is the class {given.__name__}: give {given.__name__}()")
    if not (isinstance(given, Callback) or callable(given)):
        raise UsageError(
            "callback must be a trustclip.Callback, a function or a list of those, not "
            f"{type(given).__name__}: for evaluations and checkpoints, set eval_every and "
            "checkpoint_every"
        )
