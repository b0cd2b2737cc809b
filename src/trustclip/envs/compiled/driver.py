"""The driver of compiled envs."""

from typing import Any

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.envs.actions import ActionCodec
from trustclip.envs.compiled.vector import CompiledVectorEnv
from trustclip.envs.drivers import Driver
from trustclip.envs.observations import ObservationEncoder


class CompiledDriver(Driver):
    """Has a compiled env write straight into the driver's arrays: one kernel call a step."""

    def __init__(
        self, env: CompiledVectorEnv, encoder: ObservationEncoder, codec: ActionCodec
    ) -> None:
        super().__init__(env.num_envs, encoder, codec)
        self.env = env
        self._expect_masks(env.mask_size > 0)
        masks = np.zeros((self.n_envs, 0), bool) if self.masks is None else self.masks
        both, flags = (
            np.zeros((2, *self.observations.shape), np.float32),
            np.zeros((2, self.n_envs), bool),
        )
        (self.observations, self.final_observations), (self.terminated, self.truncated) = (
            both,
            flags,
        )
        self._results = (both.reshape(2, self.n_envs, -1), self.rewards, flags, masks)

    def reset(self, seed: int | None) -> None:
        self.env.restart(seed, self._results)

    def step(self, actions: Array) -> None:
        self.env.advance(self.codec.batch(actions), self._results, same_step=True)

    def save_state(self) -> Any:
        return {"compiled": self.env.save_state()}

    def load_state(self, state: Any) -> bool:
        if not (isinstance(state, dict) and "compiled" in state):
            return False
        self.env.load_state(state["compiled"])
        return True
