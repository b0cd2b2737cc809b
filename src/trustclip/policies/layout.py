"""Where each part of an action lies in a network's outputs, an action row and a mask."""

from typing import Any

import numpy as np

from trustclip.backends.tensors import Array, Tensor
from trustclip.envs.spaces.actions import ActionCodec
from trustclip.policies.kinds import kinds_for
from trustclip.policies.kinds.base import Place
from trustclip.settings.config import PPOConfig


class ActionLayout:
    """An action's parts. They are independent, so their log-probabilities and entropies add up."""

    def __init__(self, codec: ActionCodec, config: PPOConfig) -> None:
        self._config = config
        self.places: list[Place] = []
        ends, kinds = [0, 0, 0, 0], kinds_for(codec, config)
        for kind, (_, width) in zip(kinds, codec.parts, strict=True):
            spans = [slice(at, at + n) for at, n in zip(ends, kind.sizes(width), strict=True)]
            self.places.append(Place(kind, width, *spans))
            ends = [span.stop for span in spans]
        self.n_outputs, self.action_size, self.mask_size, self._n_log_stds = ends
        self.reads_features = any(kind.reads_features for kind in kinds)
        self.fused_loss: Any = kinds[0].fused_loss if len(kinds) == 1 else None

    def log_std_shape(self, n_features: int) -> tuple[int, int]:
        """The rows that the kinds ask for, with a column for each feature that noise reads."""
        return self._n_log_stds, n_features or 1

    def noise_period(self, config: PPOConfig) -> int:
        """The steps from one draw of noise to the next, or 0 if any number will do."""
        return max(int(place.kind.noise_period(config)) for place in self.places)

    def draw_noise(self, rng: np.random.Generator, noise: Array) -> None:
        """Fill `noise`, of shape (steps, envs, action), with what each part is sampled from."""
        for place in self.places:
            place.kind.draw(rng, noise[..., place.actions], self._config)

    def probabilities(self, outputs: Array) -> Array | None:
        """For each masked output, the probability of that choice, or of that bit being 1."""
        each: list[Any] = [
            place.kind.probabilities(outputs[:, place.outputs].astype(float))
            for place in self.places
        ]
        return None if any(part is None for part in each) else np.hstack(each, dtype=np.float32)

    def torch_score(
        self, outputs: Tensor, actions: Tensor, masks: Tensor, log_std: Tensor, features: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The log-probability of each row's action, and the entropy of its distribution."""
        scores = []
        for place in self.places:
            own = outputs[:, place.outputs], actions[:, place.actions], masks[:, place.masks]
            scores.append(place.kind.torch_score(*own, log_std[place.log_std], features))
        log_probs, entropies = zip(*scores, strict=True)
        return sum(log_probs[1:], log_probs[0]), sum(entropies[1:], entropies[0])
