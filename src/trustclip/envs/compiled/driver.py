"""The driver of compiled envs."""

from typing import Any

import numpy as np

from trustclip.backends.cpu.calls import Task
from trustclip.backends.tensors import Array
from trustclip.envs.compiled.vector import CompiledVectorEnv
from trustclip.envs.drivers import Driver, StepArrays, Traits
from trustclip.envs.spaces.actions import ActionCodec
from trustclip.envs.spaces.observations import ObservationEncoder


class CompiledDriver(Driver):
    """Its arrays are the simulator's own, so a step needs no Python."""

    def __init__(
        self, env: CompiledVectorEnv, encoder: ObservationEncoder, codec: ActionCodec
    ) -> None:
        self.env, self._simulator = env, env.new_simulator()
        own, shape = self._simulator, (env.num_envs, *encoder.shape)
        arrays = StepArrays.blank(env.num_envs, encoder, codec)._replace(
            observations=own.observations.reshape(shape),
            final_observations=own.final_observations.reshape(shape),
            rewards=own.rewards,
            terminated=own.terminated,
            truncated=own.truncated,
            masks=own.masks,
        )
        super().__init__(env.num_envs, encoder, codec, arrays)
        self.traits = Traits(is_compiled=True)
        self._expect_masks(env.mask_size > 0)

    def reset(self, seed: int | None) -> None:
        self.env.restart(seed, self._simulator)

    def step(self, actions: Array) -> None:
        self.stepper(np.ascontiguousarray(actions, np.float32))()

    def stepper(self, actions: Array) -> Task:
        if actions.shape != self._simulator.entries.shape:
            raise ValueError(f"actions must have shape {self._simulator.entries.shape}")
        self._simulator.sampled = actions
        return self._simulator.take_sampled

    def save_state(self) -> Any:
        return {"compiled": self.env.save_state()}

    def load_state(self, state: Any) -> bool:
        if not (isinstance(state, dict) and "compiled" in state):
            return False
        self.env.load_state(state["compiled"])
        return True
