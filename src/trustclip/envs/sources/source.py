"""Where envs come from: an id, a function or a ready env."""

import contextlib
import inspect
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

import gymnasium as gym
from gymnasium.vector import VectorEnv

from trustclip.backends.cpu.threads import thread_count
from trustclip.envs.adapters.base import Adapter, Description
from trustclip.envs.checks import base_of, given_twice, refuse_repeats
from trustclip.envs.drivers import Driver, DriverConfig
from trustclip.envs.roster import Roster
from trustclip.envs.sources.making import WrapperSpec, adapted, import_for, is_env, make_env
from trustclip.envs.sources.sizing import size_argument
from trustclip.envs.sources.training_files import TrainingFiles
from trustclip.envs.spaces.actions import ActionCodec
from trustclip.envs.spaces.observations import ObservationEncoder
from trustclip.envs.spaces.tree import Space, same_layout
from trustclip.errors import UsageError
from trustclip.settings.config import PPOConfig

EnvLike: TypeAlias = str | Callable[..., Any] | VectorEnv[Any, Any, Any] | gym.Env[Any, Any]

_MOST_PYTHON_ENVS, _MOST_WORKERS = 16_384, 1024


@dataclass
class EnvSource:
    """Makes envs and their driver, which closes them. It never closes a user's ready env."""

    env: EnvLike
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    wrappers: Sequence[WrapperSpec] = ()
    in_workers: bool = False
    n_workers: int | Literal["auto"] | None = None
    """If `in_workers`. None gives each env a worker of its own."""
    info_keys: Sequence[str] = ()
    agent_index: bool = False
    in_use: set[int] = field(default_factory=set)
    """The `id` of each env that an open driver steps here. An agent's sources share this."""
    reuses_envs: bool = False
    """Whether an evaluation's envs stay open for the next one, while training's are open.

    Closing an env may shut down a library that the others need, as `pygame.quit` does.
    """
    may_normalise: bool = False
    """Whether the env may have a normalising wrapper."""
    size_argument: str | None = None
    """The argument that tells the env's class or function how many envs to hold, if it has one."""
    first_size: int = 1
    """How many it is told when the first is made, for the description."""
    files: TrainingFiles = field(default_factory=TrainingFiles)
    """Sources of the same env function share this."""
    _description: Description | None = field(default=None, init=False)
    _probe: Adapter | None = field(default=None, init=False)
    """The env that was made for the description. It becomes a driver's first env."""
    _kept: list[Adapter] = field(default_factory=list, init=False)
    """Those of the last evaluation."""
    _hands_over: bool = field(default=False, init=False)
    """The function gives an env that already exists, as `lambda: env` does. It is the user's."""

    def __post_init__(self) -> None:
        if self.is_ready and (self.kwargs or self.wrappers or self.in_workers):
            raise UsageError(
                "env_kwargs, env_wrapper, n_workers and async_envs need an env id or a function"
            )
        if not (self.is_ready or isinstance(self.env, str) or callable(self.env)):
            raise UsageError(f"env must be an id, a function or a VectorEnv, not {self.env!r}")

    @classmethod
    def from_config(cls, env: EnvLike, config: PPOConfig, loading: bool = False) -> Self:
        """When `loading`, a ready env stands in for a saved one, and has its options already."""
        make = partial(cls, env, info_keys=config.info_keys, agent_index=config.agent_index)
        if loading and is_env(env):
            return make()
        in_workers = config.async_envs or config.n_workers is not None
        source = make(config.env_kwargs, config.env_wrapper, in_workers, config.n_workers)
        if not source.is_ready and (name := size_argument(env, config)):
            source.size_argument, source.first_size = name, config.n_envs
        return source

    @property
    def is_ready(self) -> bool:
        """Whether this is one existing env, of which no more can be made."""
        return is_env(self.env)

    @property
    def is_compiled(self) -> bool:
        return self.describe().is_compiled

    def describe(self, critic_state: bool = False) -> Description:
        """It takes one env to learn this. With workers, that env is made in a worker too."""
        if self._description is None or critic_state:
            arguments = self.agent_index, critic_state
            if self.in_workers:
                from trustclip.envs.workers.pool import describe_in_worker

                self._description = describe_in_worker(self._maker(self.files.exist), *arguments)
            else:
                self._probe = self._probe or self._make(self.first_size, self.files.exist)
                self._description = self._probe.describe(*arguments)
        return self._description

    def roster(self, critic_state: bool = False) -> Roster:
        roster = self.describe(critic_state).roster
        if critic_state:
            self.close_probe()  # it was reset for its state, and so is no longer like a new one
        return roster

    def refuse_self_normalising(self) -> None:
        if self.describe().normalises_itself and not self.may_normalise:
            raise UsageError(
                "the env has a NormalizeObservation, NormalizeReward or VecNormalize wrapper, "
                "whose statistics a saved agent would lack: remove it, with any clipping that "
                "follows it, and train with normalize=True"
            )

    def render_modes(self) -> list[str]:
        return self.describe().render_modes

    def identity(self) -> dict[str, str]:
        return self.describe().identity

    def probe(self) -> tuple[Space, Space, int | None]:
        """The policy's observation and action spaces, and the number of envs if that is fixed."""
        found = self.describe()
        observation_space = found.roster.policy_space(found.observation_space)
        n_envs = None if isinstance(self.env, str) or self.size_argument else found.batch_size
        return observation_space, found.action_space, n_envs or (1 if self.is_ready else None)

    def close_probe(self) -> None:
        """Close every env that was made here and that no driver has."""
        idle, self._probe, self._kept = filter(None, [self._probe, *self._kept]), None, []
        with self.files.kept():
            self._close(list(idle))

    def open(
        self,
        n_envs: int,
        encoder: ObservationEncoder,
        codec: ActionCodec,
        state_size: int = 0,
        evaluating: bool = False,
        training: bool = False,
    ) -> Driver:
        """A driver of `n_envs` envs, or of as many as a ready vector env has.

        With a `state_size`, it also reads each game's `state()`.
        """
        found = self.describe()
        observation_space, action_space, fixed_size = self.probe()
        _refuse_other_space("observation", encoder.part_of(observation_space), encoder.space)
        _refuse_other_space("action", action_space, codec.space)
        self.refuse_self_normalising()
        roster = found.roster.with_state_size(state_size)
        config = DriverConfig(encoder, codec, self.info_keys, roster, evaluating=evaluating)
        is_later = self.files.exist and not training
        if training and self.files.exist:
            self.close_probe()  # those envs write to no file
        self.files.exist |= training and not self.is_ready
        if found.batch_size:
            # A compiled env steps in less time than it takes to tell a worker to, so it gets none.
            if self.in_workers and not found.is_compiled:
                raise UsageError("n_workers and async_envs need single envs, not a VectorEnv")
            return self._open_here(1, fixed_size or n_envs, config, is_later)
        if n_envs > _MOST_PYTHON_ENVS:
            raise UsageError(
                f"n_envs is {n_envs:,}, but only a VectorEnv or a compiled env may have more "
                f"than {_MOST_PYTHON_ENVS:,}"
            )
        if self.in_workers:
            return self._open_in_workers(n_envs, config, is_later)
        return self._open_here(fixed_size or n_envs, 1, config, is_later)

    def _maker(
        self, is_later: bool, batch_size: int = 1, lock: Path | None = None
    ) -> Callable[[], Adapter]:
        """An env that `is_later` than training's must leave their files as they are."""
        if isinstance(self.env, str):
            import_for(self.env)  # once here, and not again in each forked worker
        size = {self.size_argument: batch_size} if self.size_argument else {}
        make = partial(make_env, self.env, {**self.kwargs, **size}, self.wrappers, batch_size)
        return partial(self.files.make_later_env, make, lock) if is_later else make

    def _make(self, batch_size: int, is_later: bool) -> Adapter:
        existing = _known_to(self.env)
        adapter = adapted(self.env) if self.is_ready else self._maker(is_later, batch_size)()
        self._hands_over |= any(adapter.env is each for each in existing)
        if _identities(adapter.env) & self.in_use:
            raise UsageError(
                f"evaluation was given the {type(base_of(adapter.env)).__name__} that training is "
                "using: have the env function make a new one, or pass the env itself to both"
            )
        return adapter

    def _take(self, batch_size: int, spare: list[Adapter], is_later: bool) -> Adapter:
        """An env that is already there, if it is of the right size, and else a new one."""
        while spare:
            adapter = spare.pop(0)
            if not adapter.is_batch or adapter.env.num_envs == batch_size:
                return adapter
            self._close([adapter])
        return self._make(batch_size, is_later)

    def _close(self, adapters: list[Adapter]) -> None:
        if not (self.is_ready or self._hands_over):
            with contextlib.ExitStack() as closing:  # all of them, even if one fails
                for adapter in adapters:
                    closing.callback(adapter.close)

    def _open_here(
        self, n_objects: int, batch_size: int, config: DriverConfig, is_later: bool
    ) -> Driver:
        keeps = config.evaluating and self.reuses_envs and bool(self.in_use)
        spare = self._kept if keeps else []
        if self._probe:
            spare.append(self._probe)
        self._probe, adapters = None, list[Adapter]()

        def release() -> None:
            self.in_use -= _identities(*(adapter.env for adapter in adapters))
            if keeps:
                self._kept[:0] = adapters
            else:
                self._close(adapters)

        with contextlib.ExitStack() as made:
            made.callback(release)
            for _ in range(n_objects):
                adapters.append(self._take(batch_size, spare, is_later))
            refuse_repeats(envs := [adapter.env for adapter in adapters])
            driver = adapters[0].driver(envs, config)
            self.in_use |= _identities(*envs)
            driver.on_close.push(made.pop_all())
        return driver

    def _open_in_workers(self, n_envs: int, config: DriverConfig, is_later: bool) -> Driver:
        from trustclip.envs.workers.driver import WorkerDriver

        wanted = usable_cores() if self.n_workers == "auto" else self.n_workers
        n_workers = min(n_envs, wanted or n_envs)
        if n_workers > _MOST_WORKERS:
            raise UsageError(
                f"{n_workers:,} worker processes are more than {_MOST_WORKERS:,}: "
                "set n_workers to auto, or to a smaller number"
            )
        found = self.describe()
        if found.is_only_one and n_envs > 1:
            raise given_twice(found.identity["its class"])
        with contextlib.ExitStack() as made:
            lock = None
            if is_later:
                lock = Path(made.enter_context(tempfile.TemporaryDirectory()), "lock")
            driver = WorkerDriver(
                self._maker(is_later, lock=lock), found.name, n_envs, n_workers, config
            )
            driver.on_close.push(made.pop_all())
        return driver


def _identities(*envs: Any) -> set[int]:
    """The `id` of each env under its wrappers, and of the single envs inside a batch."""
    bases = [*map(base_of, envs)]
    inside = (getattr(base, "__dict__", {}).get("envs") for base in bases)
    singles = [env for each in inside if isinstance(each, list) for env in each if is_env(env)]
    return {*map(id, bases), *(id(base_of(env)) for env in singles)}


def _known_to(function: Any) -> list[Any]:
    """The objects that a function's own names refer to."""
    if not inspect.isfunction(function):
        return []
    known = [*map(function.__globals__.get, function.__code__.co_names)]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the variable has no value yet
            known.append(cell.cell_contents)
    return [*known, *(function.__defaults__ or ())]


def usable_cores() -> int:
    import joblib  # slow to import, but it knows of affinity and of a container's quota

    return min(int(joblib.cpu_count()), thread_count())


def _refuse_other_space(role: str, found: Space, expected: Space) -> None:
    if not same_layout(found, expected, role):
        raise UsageError(f"the env's {role} space is {found}, but the agent's is {expected}")
