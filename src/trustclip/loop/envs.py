"""The life of an agent's envs: they are made, lent, paused, saved and closed here alone."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np

from trustclip.checkpoints.changes import kwargs_for
from trustclip.checkpoints.env import EnvRecord, id_of
from trustclip.checkpoints.sb3.wrappers import without_vec_normalize
from trustclip.envs.adapters.base import Adapter, Description, Logs
from trustclip.envs.adapters.pettingzoo.table import Table
from trustclip.envs.checks import refuse_repeats
from trustclip.envs.drivers import Driver, DriverConfig
from trustclip.envs.sources.logs import kept, make_first_env, make_later_env
from trustclip.envs.sources.sharing import close_env, parts_of, refuse_if_taken
from trustclip.envs.sources.source import EnvLike, EnvSource
from trustclip.envs.spaces.actions import ActionCodec
from trustclip.envs.spaces.observations import ObservationEncoder
from trustclip.envs.stepping.batch import EnvBatch
from trustclip.errors import UsageError
from trustclip.games.self_play import SelfPlay
from trustclip.loop.paused import Paused
from trustclip.ppo.collector import Collector
from trustclip.ppo.rollout import refuse_if_rollout_too_large
from trustclip.ppo.trainer import Trainer
from trustclip.settings.config import PPOConfig

_ONLY_ONE_ENV = (
    "This was copy {} of {} of the env. If only one can exist, set n_envs=1 (--n-envs 1)."
)


def derived_seed(*keys: int) -> int:
    """Env i is seeded with this plus i. Hashing keeps neighbouring seeds from sharing envs."""
    return int(np.random.SeedSequence([len(keys), *keys]).generate_state(1)[0] >> 1)


class EnvOwner:
    """Owns every env that is made for one agent. It never closes a user's ready env."""

    collector: Collector
    """Training's. It outlasts the envs, since the report samples its rollout."""

    def __init__(self, source: EnvSource | None, record: EnvRecord) -> None:
        self.source = source
        """Of the training envs. None after loading an agent whose env had no id."""
        self.record = record
        self.reuses_envs = False
        """True in a run. Otherwise each evaluation calls an env function anew, as it may change."""
        self.batch: EnvBatch | None = None
        """The training envs, or None while they are closed."""
        self.is_broken = False
        self.paused = Paused()
        self._in_training: set[int] = set()
        self._descriptions = WeakKeyDictionary[EnvSource, Description]()
        self._idle: dict[EnvSource, list[Adapter]] = {}
        """Envs that were made for a description, or kept from the last evaluation."""
        self._other: tuple[EnvLike, EnvSource] | None = None
        """The last other env that an evaluation was given, and its source."""

    @classmethod
    def of(cls, env: EnvLike, config: PPOConfig) -> Self:
        return cls(EnvSource.from_config(env, config), EnvRecord(id_of(env)))

    def source_for(
        self, config: PPOConfig, env: EnvLike | None = None, kwargs: Mapping[str, Any] | None = None
    ) -> EnvSource:
        """The training env, with whichever of `env` and its `kwargs` is given in its place."""
        given = env
        if env is None:
            if self.source is None:
                raise UsageError("this agent's env had no id to save: pass env= to PPO.load")
            self.record.import_env()
            if kwargs is None:
                return self.record.approved(self.source, config)
            env = self.source.env
        elif self.record.replaces_vec_normalize:
            env = without_vec_normalize(env)
        if given is None or kwargs is not None:
            config = config.replace(env_kwargs=kwargs)
            return self.record.approved(EnvSource.from_config(env, config, not kwargs), config)
        if self._other and self._other[0] is given and self._is_reused(self._other[1]):
            return self._other[1]
        config = config.replace(env_kwargs=kwargs_for(env, self.record.id, config.env_kwargs))
        source = self.record.approved(EnvSource.from_config(env, config, loading=True), config)
        if self._other:
            self.close_idle(self._other[1])
        self._other = given, source
        return source

    def describe(self, source: EnvSource, critic_state: bool = False) -> Description:
        """It takes one env to learn this. With workers, that env is made in a worker too."""
        if source in self._descriptions and not critic_state:
            return self._descriptions[source]
        make = partial(make_first_env, source.maker(source.first_size))
        with self._making(source, make, is_training=False) as guarded:
            if source.in_workers:
                from trustclip.envs.workers.pool import describe_in_worker

                found = describe_in_worker(guarded, source.agent_index, critic_state)
            else:
                if not self._idle.get(source):
                    first = guarded()
                    # Training lends its own ready env, so that one is no mistake.
                    is_lent = self.is_training_env(source)
                    self._idle[source] = [first if is_lent else self._checked(first)]
                found = self._idle[source][0].describe(source.agent_index, critic_state)
        if source is self.source and not source.is_ready:
            self.record.logs = found.logs
        if critic_state:
            self.close_idle(source)  # it was reset for its state, and is no longer like a new one
        self._descriptions[source] = found._replace(fixed_size=source.fixed_size(found))
        return self._descriptions[source]

    def is_training_env(self, source: EnvSource) -> bool:
        """Whether lending this would take the very envs that training steps."""
        return source.is_ready and self._is_own(source)

    @contextlib.contextmanager
    def lend(
        self,
        source: EnvSource,
        n_envs: int,
        encoder: ObservationEncoder,
        codec: ActionCodec,
        evaluating: bool = False,
        table: Table | None = None,
    ) -> Iterator[Driver]:
        """Envs to play in outside training: `n_envs`, or as many as a ready vector env has.

        With a `table`, the rows are of that, and not of this encoder and codec.
        """
        config = DriverConfig(encoder, codec, source.info_keys, evaluating=evaluating)
        with (
            self.set_aside() if self.is_training_env(source) else contextlib.nullcontext(),
            kept(self._guarded_logs(source).reopened),
            contextlib.closing(self._open(source, n_envs, config, table)) as driver,
            driver.playing(),
        ):
            yield driver

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Free training's ready envs for other play. If they are open, every rank must call it."""
        was_open = self.batch is not None
        self.close()
        yield
        # Put back any later, their state would undo what the user has changed in them since.
        if was_open and self.paused.has_envs:
            self.open_training(*self._seed_keys)

    def serve(self, trainer: Trainer, opponents: SelfPlay) -> None:
        """From now on the training envs are for this trainer, and they start afresh."""
        self._trainer = trainer
        self._opponents = opponents
        self.paused = Paused()

    def open_training(self, *seed_keys: int) -> Collector:
        """Start the training envs, or carry on with open or saved ones."""
        self._seed_keys = seed_keys
        self.close_if_broken()
        if self.batch is not None:
            return self.collector
        seed = derived_seed(*seed_keys)  # only now, since every iteration calls this
        policy = self._trainer.policy
        found = self.describe(source := self.source_for(policy.config))
        self.paused.recognise(found.identity)
        n_envs = found.fixed_size or policy.config.n_envs
        for group in self._trainer.groups:
            refuse_if_rollout_too_large(group.policy, n_envs)
        table = self._opponents.table(found)
        policy.codec.ignores_env_masks = False
        if self.record.has_trained:
            self.close_idle(source)  # those write to no log
        self.record.has_trained = True
        config = DriverConfig(policy.training_encoder, policy.codec, source.info_keys)
        driver = self._open(source, n_envs, config, table, policy.state_size, is_training=True)
        try:
            self.collector, is_exact = self.paused.resume(
                driver, self._trainer, self._opponents, seed
            )
        except BaseException:
            driver.close()
            raise
        self.batch = self.collector.envs
        self.paused.ranks = []
        if not is_exact:
            message = "the envs' state could not be restored, so their episodes restart"
            warnings.warn(message, stacklevel=4)
        return self.collector

    def close(self) -> None:
        """Close every env. Training's leave their state, where they can give it."""
        self.paused.ranks = self._rank_states()
        with contextlib.ExitStack() as closing:  # all of them, even if one fails
            for source in self._idle:
                closing.callback(self.close_idle, source)
            if self.batch is not None:
                closing.callback(self.batch.driver.close)
            self.batch = None
            self.is_broken = False

    def close_idle(self, source: EnvSource) -> None:
        with kept(self._guarded_logs(source).reopened):
            _close(source, self._idle.pop(source, []))

    def mark_broken(self) -> None:
        """The envs stopped in the middle of a step, or cannot answer: never ask for their state."""
        self.is_broken = self.batch is not None

    def close_if_broken(self) -> None:
        if self.is_broken:
            self.close()

    def save_state(self) -> dict[str, Any]:
        """Every rank must call this."""
        paused = {"env_identity": self.paused.identity, "ranks": self._rank_states()}
        return self.record.save_state() | paused

    def load_state(self, state: dict[str, Any]) -> None:
        self.paused = Paused(state["ranks"], state.get("env_identity"))
        if (rank := self._trainer.ranks.rank) < len(state["ranks"]):
            self._trainer.rng.bit_generator.state = state["ranks"][rank]["random"]

    def _rank_states(self) -> list[dict[str, Any]]:
        if self.batch is None:
            return self.paused.ranks
        state = {"envs": None, "player": None, "random": self._trainer.rng.bit_generator.state}
        if self.is_broken:
            return [state]  # other ranks may be gone, so there is no asking them
        first, *others = (each.save_state() for each in self.collector.parts)
        return self._trainer.ranks.gather(state | first | {"others": others})

    def _is_own(self, source: EnvSource) -> bool:
        return self.source is not None and source.env is self.source.env

    def _is_reused(self, source: EnvSource) -> bool:
        is_known = source is self.source or (self._other is not None and source is self._other[1])
        return is_known and (self.reuses_envs or isinstance(source.env, str | type))

    def _is_later(self, source: EnvSource) -> bool:
        """Whether this makes envs as training did before, and so may write where those did."""
        return self.record.has_trained and self._is_own(source) and not source.is_ready

    def _guarded_logs(self, source: EnvSource) -> Logs:
        return self.record.logs if self._is_later(source) else Logs()

    @contextlib.contextmanager
    def _making(
        self, source: EnvSource, make: Callable[[], Adapter], is_training: bool
    ) -> Iterator[Callable[[], Adapter]]:
        """Gives what to call in the place of `make`, here or in workers, to spare the logs."""
        if is_training or not self._is_later(source):
            yield make
            return
        logs = self.record.logs
        with kept([*logs.held, *logs.reopened]):
            yield partial(make_later_env, make, logs)

    def _checked(self, adapter: Adapter) -> Adapter:
        refuse_if_taken(adapter.env, self._in_training)
        return adapter

    def _open(
        self,
        source: EnvSource,
        n_envs: int,
        config: DriverConfig,
        table: Table | None,
        state_size: int = 0,
        is_training: bool = False,
    ) -> Driver:
        found = self.describe(source)
        if table:
            config = table.fit(config)
        else:
            found.roster.refuse_different_spaces()
            found.refuse_other_spaces(config.encoder, config.codec)
            config = config._replace(roster=found.roster.with_state_size(state_size))
        self.record.refuse_self_normalising(found)
        n_envs = found.fixed_size or n_envs
        n_workers = source.count_workers(found, n_envs)
        batch_size = n_envs if found.batch_size else 1
        with self._making(source, source.maker(batch_size), is_training) as make:
            if n_workers:
                from trustclip.envs.workers.driver import WorkerDriver

                return WorkerDriver(make, found.name, n_envs, n_workers, config)
            adapters: list[Adapter] = []
            with contextlib.ExitStack() as made:
                made.callback(self._take_back, source, adapters, is_training)
                try:
                    for _ in range(n_envs // batch_size):
                        idle = self._take_idle(source, batch_size)
                        adapters.append(idle or self._checked(make()))
                except Exception as error:
                    if adapters and is_training:
                        error.add_note(_ONLY_ONE_ENV.format(len(adapters) + 1, n_envs))
                    raise
                refuse_repeats(envs := [adapter.env for adapter in adapters])
                driver = adapters[0].driver(envs, config)
                if is_training:
                    self._in_training = {key for env in envs for key in parts_of(env)}
                driver.on_close.push(made.pop_all())
            return driver

    def _take_idle(self, source: EnvSource, batch_size: int) -> Adapter | None:
        """An env that is already there, if it is of the right size."""
        while idle := self._idle.get(source):
            adapter = idle.pop(0)
            if not idle:
                del self._idle[source]
            if not adapter.is_batch or adapter.env.num_envs == batch_size:
                return adapter
            _close(source, [adapter])
        return None

    def _take_back(self, source: EnvSource, adapters: list[Adapter], is_training: bool) -> None:
        """Closing an env may shut down a library that training's need, as `pygame.quit` does."""
        if is_training:
            self._in_training = set()
        if self._in_training and self._is_reused(source):
            self._idle[source] = adapters + self._idle.get(source, [])
        else:
            _close(source, adapters)


def _close(source: EnvSource, adapters: list[Adapter]) -> None:
    if not source.is_ready:
        with contextlib.ExitStack() as closing:  # all of them, even if one fails
            for adapter in adapters:
                closing.callback(close_env, adapter)
