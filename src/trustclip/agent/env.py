"""The env that an agent trains on, and whether it may be made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from trustclip.checkpoints.changes import differences, warn_of_kwargs
from trustclip.checkpoints.imports import refuse_imports
from trustclip.checkpoints.sb3.wrappers import without_vec_normalize
from trustclip.envs.making import imports_named
from trustclip.envs.source import EnvLike, EnvSource
from trustclip.errors import UsageError
from trustclip.settings.config import PPOConfig


@dataclass
class AgentEnv:
    id: str | None
    """What a checkpoint can keep of it."""
    source: EnvSource | None
    """None after loading an agent whose env had no id."""
    # Modules that a checkpoint names for its env and its wrappers, and that nobody has approved.
    untrusted_env: Sequence[str] = ()
    untrusted_wrappers: Sequence[str] = ()
    is_known_to_differ: bool = False
    """From the envs whose state the checkpoint holds."""
    replaces_vec_normalize: bool = False
    """The agent took its statistics from SB3's wrapper, so that is left out of every env."""

    @classmethod
    def given(cls, env: EnvLike, config: PPOConfig) -> Self:
        return cls(_id_of(env), EnvSource.from_config(env, config))

    @classmethod
    def saved(
        cls,
        state: Mapping[str, Any],
        replacement: EnvLike | None,
        config: PPOConfig,
        settings: Mapping[str, Any],
        allow_import: bool,
    ) -> Self:
        """A checkpoint's env. `config` is the checkpoint's, with the user's `settings` on top."""
        changed = differences(PPOConfig.from_stored(state["config"]).stored(), config)
        remade = bool({"env_kwargs", "env_wrapper"}.intersection(changed))
        env = state["env"] if replacement is None else replacement
        replaces = bool(state.get("replaces_vec_normalize"))
        env = without_vec_normalize(env) if replaces else env
        source = None if env is None else EnvSource.from_config(env, config, loading=not remade)
        agent_env = cls(_id_of(env), source, replaces_vec_normalize=replaces)
        has_other_id = None not in (agent_env.id, state["env"]) and agent_env.id != state["env"]
        agent_env.is_known_to_differ = has_other_id or remade or "n_envs" in changed
        if not allow_import:
            agent_env.untrusted_env = imports_named(
                state["env"] if replacement is None else None, ()
            )
            named = () if "env_wrapper" in settings else config.env_wrapper
            agent_env.untrusted_wrappers = imports_named(None, named)
        if "env_kwargs" not in settings:
            warn_of_kwargs(config, state["env"], replacement)
        return agent_env

    def for_training(self, config: PPOConfig) -> EnvSource:
        if self.source is None:
            raise UsageError("this agent's env had no id to save: pass env= to PPO.load")
        refuse_imports(self.untrusted_env, "the checkpoint")
        return self._checked(self.source, config)

    def for_evaluation(
        self, config: PPOConfig, env: EnvLike | None, env_kwargs: Mapping[str, Any] | None
    ) -> EnvSource:
        """The training env, with whichever of `env` and `env_kwargs` is given in its place."""
        if env is None:
            if env_kwargs is None or self.source is None:
                return self.for_training(config)
            refuse_imports(self.untrusted_env, "the checkpoint")
            env = self.source.env
        elif self.replaces_vec_normalize:
            env = without_vec_normalize(env)
        if env_kwargs is None:
            warn_of_kwargs(config, self.id, env)
        else:
            config = config.replace(env_kwargs=env_kwargs)
        return self._checked(EnvSource.from_config(env, config, loading=not env_kwargs), config)

    def is_taken_by(self, source: EnvSource) -> bool:
        """Whether that would step the very envs that training does."""
        return source.is_ready and self.source is not None and source.env is self.source.env

    def _checked(self, source: EnvSource, config: PPOConfig) -> EnvSource:
        if not source.is_ready:
            refuse_imports(self.untrusted_wrappers, "the checkpoint")
            config.require("env_kwargs", "env_wrapper")
        return source


def _id_of(env: EnvLike | None) -> str | None:
    return env if isinstance(env, str) else None
