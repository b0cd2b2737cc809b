"""Compiled envs, which step without Python."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from trustclip.backends.cpu.loops.calls import Task
from trustclip.backends.tensors import Array
from trustclip.envs.adapters.vector import VectorAdapter
from trustclip.envs.compiled.kernel import naming_errors
from trustclip.envs.compiled.vector import CompiledEnv, CompiledVectorEnv
from trustclip.envs.drivers import Driver, DriverConfig
from trustclip.envs.requests import Request
from trustclip.envs.stepping.arrays import StepArrays
from trustclip.envs.stepping.info_keys import each_step_key
from trustclip.errors import UsageError


class CompiledAdapter(VectorAdapter):
    """A batch of copies of one `CompiledEnv`."""

    is_compiled = True
    has_single_form = True

    @staticmethod
    def accepts(thing: Any) -> bool:
        return type(thing) is CompiledVectorEnv

    @staticmethod
    def make(env_id: str, n_envs: int, kwargs: Mapping[str, Any]) -> Any:
        spec = gym.registry.get(name := env_id.rpartition(":")[2])
        owner = spec and getattr(spec.vector_entry_point, "__self__", None)
        return gym.make_vec(name, n_envs, **kwargs) if isinstance(owner, CompiledEnv) else None

    def time_limit(self) -> int:
        return max(0, int(self.env.time_limit))

    def driver(self, envs: Sequence[Any], config: DriverConfig) -> Driver:
        return CompiledDriver(self.env, config)


class CompiledDriver(Driver):
    """Its arrays are the simulator's own, so a step needs no Python."""

    is_compiled = True
    may_draw_globally = False

    def __init__(self, env: CompiledVectorEnv, config: DriverConfig) -> None:
        encoder, codec = config.encoder, config.codec
        self.env = env
        self._simulator = env.new_simulator()
        simulator, shape = self._simulator, (env.num_envs, *encoder.shape)
        simulator.scales, simulator.offsets = codec.scales, simulator.offsets + codec.centres
        arrays = dataclasses.replace(
            StepArrays.blank(env.num_envs, encoder, codec),
            observations=simulator.observations.reshape(shape),
            final_observations=simulator.final_observations.reshape(shape),
            rewards=simulator.rewards,
            terminated=simulator.terminated,
            truncated=simulator.truncated,
            masks=simulator.masks,
        )
        super().__init__(env.num_envs, encoder, codec, arrays)
        self._expect_masks(env.mask_size > 0)
        names = list(env.definition.info)
        for key in config.info_keys:
            if key in names:
                self.final_info = simulator.final_info
                self.final_info_columns[key] = names.index(key)
            elif each_step_key(key) in names:
                raise UsageError(
                    f"a compiled env gives info only at an episode's end, so it has no {key!r}: "
                    "add up in its state, and name that entry"
                )

    def reset(self, seed: int | None) -> None:
        self.env.restart(seed, self._simulator)

    def step(self, actions: Array) -> None:
        self.stepper(np.ascontiguousarray(actions, np.float32))()

    def stepper(self, actions: Array) -> Task:
        return self.shard_stepper(actions, slice(None))

    def shard_stepper(self, actions: Array, rows: slice) -> Task:
        if actions.shape != self._simulator.entries.shape:
            raise ValueError(f"actions must have shape {self._simulator.entries.shape}")
        simulator = self._simulator.of_rows(rows)
        simulator.sampled = actions[rows]
        return simulator.take_sampled

    def naming_errors(self) -> Any:
        return naming_errors(self._simulator)

    def ask(self, request: Request) -> list[Any]:
        return [request.put_to(self.env)] * self.n_envs  # they share their parameters

    def env_to_draw(self) -> Any:
        return self.env

    def save_state(self) -> Any:
        return {"compiled": self.env.save_state()}

    def load_state(self, state: Any) -> bool:
        if not (isinstance(state, dict) and "compiled" in state):
            return False
        self.env.load_state(state["compiled"])
        return True
