"""The driver that spreads envs over worker processes."""

import multiprocessing
import multiprocessing.util
import pickle
from itertools import chain, pairwise
from typing import Any

import numpy as np
from gymnasium.vector.utils import CloudpickleWrapper

from trustclip.backends.tensors import Array
from trustclip.envs.checks import MASK_COMES_AND_GOES, InterfaceError
from trustclip.envs.drivers import Driver, DriverConfig
from trustclip.envs.requests import Request
from trustclip.envs.stepping.episodes import EpisodeEnd, GameEnd, drained
from trustclip.envs.workers.pool import Pool
from trustclip.envs.workers.process import Share, SharedArray
from trustclip.errors import UsageError


class WorkerDriver(Driver):
    """Its arrays are shared memory, and each worker's own driver writes its rows of them."""

    may_draw_globally = False  # each worker has its own generators

    def __init__(
        self, make_env: Any, env_name: str, n_envs: int, n_workers: int, config: DriverConfig
    ) -> None:
        encoder, codec, roster = config.encoder, config.codec, config.roster
        per_env = roster.rows_per_env
        n_rows = n_envs * per_env
        results = roster.blank_arrays(n_rows, encoder, codec).map(_shared_copy)
        super().__init__(n_rows, encoder, codec, results.map(SharedArray.view), roster)
        actions = _shared_copy(np.zeros((n_rows, codec.action_size), np.float32))
        self._actions = actions.view()
        edges = [n_envs * index // n_workers for index in range(n_workers + 1)]
        shares = [
            Share(
                range(start, stop), slice(start * per_env, stop * per_env), config, actions, results
            )
            for start, stop in pairwise(edges)
        ]
        self._pool = Pool(make_env, env_name, shares)
        self._workers = self._pool.workers
        self._call = self._pool.call
        self.on_close.callback(self._pool.close)
        try:
            self._call("open")
        except BaseException:
            self.close()
            raise

    def reset(self, seed: int | None) -> None:
        masked = self._call("reset", seed)
        for worker, has_masks in zip(self._workers, masked, strict=True):
            if has_masks != masked[0]:
                raise InterfaceError(MASK_COMES_AND_GOES).of(worker.envs[0], "reset")
        self._expect_masks(masked[0])

    def step(self, actions: Array) -> None:
        self._actions[...] = actions
        self._call("step")

    def drain_episodes(self) -> list[EpisodeEnd]:
        return drained([*chain(*self._call("drain_episodes"))])

    def drain_games(self) -> list[GameEnd]:
        return drained([*chain(*self._call("drain_games"))])

    def recorded_scores(self) -> dict[int, float]:
        return {env: score for each in self._call("recorded_scores") for env, score in each.items()}

    def ask(self, request: Request) -> list[Any]:
        try:  # before any worker is told, so that a failure leaves none waiting
            content = pickle.dumps(CloudpickleWrapper(lambda: request))
        except (pickle.PicklingError, TypeError) as error:
            raise UsageError(
                f"what {request.name!r} is given cannot be sent to a worker: {error}"
            ) from error
        for worker in self._workers:
            worker.ask("ask", content)
        return [*chain(*self._pool.all_answers("ask"))]

    def save_generators(self) -> dict[str, Any]:
        return {env: drawn for each in self._call("save_generators") for env, drawn in each.items()}

    def load_generators(self, seed: int, saved: dict[str, Any]) -> None:
        self._call("load_generators", seed, saved)

    def save_state(self) -> Any:
        states = self._call("save_state")
        return None if None in states else [*chain(*states)]

    def load_state(self, state: Any) -> bool:
        if not (isinstance(state, list) and len(state) == self._workers[-1].envs.stop):
            return False
        for worker in self._workers:
            worker.ask("load_state", state[worker.envs.start : worker.envs.stop])
        return all(self._pool.answers("load_state"))


def _shared_copy(array: Array) -> SharedArray:
    shared = SharedArray(multiprocessing.RawArray("b", array.nbytes), array.dtype, array.shape)
    shared.view()[...] = array
    return shared
