"""What a checkpoint says of its env, and whether that env may be made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from trustclip.checkpoints.imports import refuse_imports, register_env
from trustclip.envs.adapters.base import Description, Logs
from trustclip.envs.sources.making import imports_named
from trustclip.envs.sources.registrations import modules_that_register
from trustclip.envs.sources.source import EnvLike, EnvSource
from trustclip.errors import UsageError
from trustclip.settings.config import PPOConfig


@dataclass
class EnvRecord:
    """The facts about an agent's env that outlast its process."""

    id: str | None = None
    known_modules: Sequence[str] | None = None
    """The modules that register the id. None until a file has named them, or they are asked for."""
    logs: Logs = field(default_factory=Logs)
    has_trained: bool = False
    """Whether envs have been made for training, so that there are logs and films to spare."""
    replaces_vec_normalize: bool = False
    """The agent took its statistics from SB3's wrapper, so that is left out of every env."""
    may_normalise: bool = False
    """The agent was trained elsewhere or earlier, and may depend on a normalising wrapper."""
    allow_import: bool = False
    # Modules that a checkpoint names for its env and its wrappers, and that nobody has approved.
    untrusted_env: Sequence[str] = ()
    untrusted_wrappers: Sequence[str] = ()

    @classmethod
    def load(
        cls,
        state: Mapping[str, Any],
        replacement: EnvLike | None,
        saved_wrappers: Sequence[Any],
        allow_import: bool,
    ) -> Self:
        """`saved_wrappers` are those that the checkpoint names, and the user has not replaced."""
        record = cls(
            state["env"] if replacement is None else id_of(replacement),
            replaces_vec_normalize=bool(state.get("replaces_vec_normalize")),
            may_normalise=bool(state.get("env_may_normalise")),
            allow_import=allow_import,
        )
        if record.id == state["env"]:
            record.known_modules = state.get("env_modules")
            record.logs = Logs(*([*map(str, paths)] for paths in state.get("env_logs", ())))
            # Saved wrappers may also film, into the folder that they did in training.
            record.has_trained = any(record.logs) or bool(saved_wrappers and replacement is None)
        if not allow_import:
            record.untrusted_env = imports_named(record.id if replacement is None else None, ())
            record.untrusted_wrappers = imports_named(None, saved_wrappers)
        return record

    def save_state(self) -> dict[str, Any]:
        return {
            "env": self.id,
            "replaces_vec_normalize": self.replaces_vec_normalize,
            "env_may_normalise": self.may_normalise,
            "env_modules": self.modules(),
            "env_logs": [list(paths) for paths in self.logs],
        }

    def modules(self) -> list[str]:
        """What a new process must import to know the env's id."""
        if self.known_modules is None:
            self.known_modules = modules_that_register(self.id)
        return list(self.known_modules)

    def import_env(self) -> None:
        """Have the id registered, if the user allows the imports that this takes."""
        refuse_imports(self.untrusted_env, "the checkpoint")
        register_env(self.id, self.known_modules or (), self.allow_import, "the checkpoint")

    def approved(self, source: EnvSource, config: PPOConfig) -> EnvSource:
        """The source, unless its wrappers are not trusted or its arguments were not stored."""
        if not source.is_ready:
            refuse_imports(self.untrusted_wrappers, "the checkpoint")
            config.require("env_kwargs", "env_wrapper")
        return source

    def refuse_self_normalising(self, found: Description) -> None:
        if found.normalises_itself and not self.may_normalise:
            raise UsageError(
                "the env has a NormalizeObservation, NormalizeReward or VecNormalize wrapper, "
                "whose statistics a saved agent would lack: remove it, with any clipping that "
                "follows it, and train with normalize=True"
            )


def id_of(env: EnvLike | None) -> str | None:
    return env if isinstance(env, str) else None
