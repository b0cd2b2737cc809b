"""Envs in worker processes, one each, that can be saved and are never left behind."""

import contextlib
import copy
import multiprocessing.util
import os
import signal
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode

from trustclip.backends.tensors import Array
from trustclip.envs.drivers import VectorDriver
from trustclip.envs.saving import all_or_none, load_env, save_env


class _InWorker(gym.Wrapper[Any, Any, Any, Any]):
    """Lets `AsyncVectorEnv.call` reach the state of the env."""

    trustclip_saved: dict[str, Any] | None = None

    def __init__(self, make_env: Callable[[], Any], parent: int) -> None:
        if os.getpid() != parent:
            # A terminal or scheduler signals the whole group. Workers must outlive the save.
            for number in signal.SIGINT, signal.SIGTERM:
                signal.signal(number, signal.SIG_IGN)
        super().__init__(make_env())

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        # The worker resets before it sends the final observation, and the env may reuse the array.
        observation = copy.deepcopy(observation) if terminated or truncated else observation
        return observation, np.asarray(reward).item(), terminated, truncated, info

    def trustclip_save(self) -> dict[str, Any] | None:
        return save_env(self.env)

    def trustclip_load(self) -> bool:
        return load_env(self.env, self.trustclip_saved)


class Workers(AsyncVectorEnv):
    def __init__(self, make_env: Callable[[], Any], n_envs: int) -> None:
        make = partial(_InWorker, make_env, os.getpid())
        super().__init__([make] * n_envs, copy=False, autoreset_mode=AutoresetMode.SAME_STEP)
        # At exit multiprocessing would send SIGTERM and wait for ever. A priority runs this first.
        self._stop = multiprocessing.util.Finalize(
            self, _stop_workers, (self.parent_pipes, self.processes), exitpriority=0
        )

    def close_extras(self, *args: Any, **kwargs: Any) -> None:
        _stop_workers(getattr(self, "parent_pipes", ()), getattr(self, "processes", ()))


def _stop_workers(pipes: Sequence[Any], processes: Sequence[Any]) -> None:
    """Ask the workers to stop, and kill those that do not: after a failure some cannot answer."""
    for pipe in filter(None, pipes):
        with contextlib.suppress(OSError):
            pipe.send(("close", None))
    for process in processes:
        process.join(timeout=2)
        process.kill()
        process.join()


class WorkerDriver(VectorDriver):
    def _warn_if_overwritten(self, before: Array) -> None:
        """These workers copy final observations."""

    def step(self, actions: Array) -> None:
        try:
            super().step(actions)
        except (EOFError, ConnectionError) as error:
            self.env.close()
            for index, process in enumerate(self.env.processes):
                if process.exitcode:
                    message = f"the process of env {index} died with exit code {process.exitcode}"
                    raise ChildProcessError(message) from error
            raise

    def save_state(self) -> Any:
        return all_or_none(list(self.env.call("trustclip_save")))

    def load_state(self, state: Any) -> bool:
        if not isinstance(state, list):
            return False
        self.env.set_attr("trustclip_saved", state)
        return all(self.env.call("trustclip_load"))
