"""The env that an agent trains on, and whether it may be made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from trustclip.checkpoints.changes import differences, kwargs_for
from trustclip.checkpoints.imports import refuse_imports, register_env
from trustclip.checkpoints.sb3.wrappers import without_vec_normalize
from trustclip.envs.sources.making import imports_named
from trustclip.envs.sources.registrations import modules_that_register
from trustclip.envs.sources.source import EnvLike, EnvSource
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
    may_normalise: bool = False
    """The agent was trained elsewhere or earlier, and may depend on a normalising wrapper."""
    allow_import: bool = False
    reuses_envs: bool = False
    """True in a run. Otherwise each evaluation calls an env function anew, as it may change."""
    _modules: Sequence[str] | None = None
    _other_source: EnvSource | None = None
    _other_env: EnvLike | None = None
    """The source of the last evaluation on another env, and that env as it was given."""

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
        agent_env.allow_import = allow_import
        agent_env.may_normalise = bool(state.get("env_may_normalise"))
        if source and replacement is None and config.env_wrapper:
            source.files.exist = True  # the wrappers name the files that they did in training
        if agent_env.id == state["env"]:
            agent_env._modules = state.get("env_modules")
        has_other_id = None not in (agent_env.id, state["env"]) and agent_env.id != state["env"]
        agent_env.is_known_to_differ = has_other_id or remade or "n_envs" in changed
        if not allow_import:
            agent_env.untrusted_env = imports_named(
                state["env"] if replacement is None else None, ()
            )
            named = () if "env_wrapper" in settings else config.env_wrapper
            agent_env.untrusted_wrappers = imports_named(None, named)
        return agent_env

    def modules(self) -> list[str]:
        """What a new process must import to know the env's id."""
        if self._modules is None:
            self._modules = modules_that_register(self.id)
        return list(self._modules)

    def join_run(self, modules: Sequence[str]) -> None:
        """A run knows the `modules` even if this process is not the one that imported them."""
        self.reuses_envs, self._modules = True, modules or self._modules

    def for_training(self, config: PPOConfig) -> EnvSource:
        if self.source is None:
            raise UsageError("this agent's env had no id to save: pass env= to PPO.load")
        self._import_env()
        return self._reusing(self._checked(self.source, config))

    def for_evaluation(
        self, config: PPOConfig, env: EnvLike | None, env_kwargs: Mapping[str, Any] | None
    ) -> EnvSource:
        """The training env, with whichever of `env` and `env_kwargs` is given in its place."""
        given = env
        if env is None:
            if env_kwargs is None or self.source is None:
                return self.for_training(config)
            self._import_env()
            env = self.source.env
        elif self.replaces_vec_normalize:
            env = without_vec_normalize(env)
        if env_kwargs is None:
            config = config.replace(env_kwargs=kwargs_for(env, self.id, config.env_kwargs))
            if (last := self._other_source) and last.reuses_envs and self._other_env is given:
                return last
        else:
            config = config.replace(env_kwargs=env_kwargs)
        source = self._checked(EnvSource.from_config(env, config, loading=not env_kwargs), config)
        source.in_use = self.source.in_use if self.source else set()
        if self.source and env is self.source.env:
            source.files = self.source.files
        if env_kwargs is None:
            if self._other_source:
                self._other_source.close_probe()
            self._other_source, self._other_env = self._reusing(source), given
        return source

    def close(self) -> None:
        """Close the envs that no driver has."""
        for source in filter(None, (self.source, self._other_source)):
            source.close_probe()

    def _reusing(self, source: EnvSource) -> EnvSource:
        source.reuses_envs = self.reuses_envs or isinstance(source.env, str | type)
        return source

    def _import_env(self) -> None:
        refuse_imports(self.untrusted_env, "the checkpoint")
        register_env(self.id, self._modules or (), self.allow_import, "the checkpoint")

    def is_taken_by(self, source: EnvSource) -> bool:
        """Whether that would step the very envs that training does."""
        return source.is_ready and self.source is not None and source.env is self.source.env

    def _checked(self, source: EnvSource, config: PPOConfig) -> EnvSource:
        if not source.is_ready:
            refuse_imports(self.untrusted_wrappers, "the checkpoint")
            config.require("env_kwargs", "env_wrapper")
        source.may_normalise = self.may_normalise
        return source


def _id_of(env: EnvLike | None) -> str | None:
    return env if isinstance(env, str) else None
