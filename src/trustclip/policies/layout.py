"""Where each part of an action lies in a network's outputs, an action row and a mask."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trustclip.backends.tensors import Array, Tensor
from trustclip.envs.spaces.actions import ActionPart
from trustclip.policies.kinds import KINDS
from trustclip.policies.kinds.base import Place


class ActionLayout:
    """The parts are independent, so their log-probabilities and entropies add up."""

    def __init__(
        self, parts: Sequence[ActionPart], state_dependent: bool = False, correlation: float = 0.0
    ) -> None:
        self.places: list[Place] = []
        self.n_outputs = self.action_size = self.mask_size = self.n_reals = 0
        for name, width in parts:
            kind = "state_dependent" if state_dependent and name == "reals" else name
            firsts = self.action_size, self.mask_size, self.n_reals
            self.places.append(Place(kind, self.n_outputs, width, *firsts))
            n_actions, n_masks, n_reals = KINDS[kind].sizes(width)
            self.n_outputs, self.action_size = self.n_outputs + width, self.action_size + n_actions
            self.mask_size, self.n_reals = self.mask_size + n_masks, self.n_reals + n_reals
        self.state_dependent, self._correlation = state_dependent, correlation
        self.is_lone_choice = [place.kind for place in self.places] == ["choice"]

    def draw_noise(self, rng: np.random.Generator, noise: Array) -> None:
        """Fill `noise`, of shape (steps, envs, action), with what each part is sampled from."""
        for place in self.places:
            KINDS[place.kind].draw(rng, drawn := noise[..., _spans(place)[1]])
            if place.kind == "reals" and self._correlation:
                correlate(drawn, self._correlation)

    def probabilities(self, outputs: Array) -> Array | None:
        """For each masked output, the probability of that choice, or of that bit being 1."""
        each: list[Any] = [
            KINDS[place.kind].probabilities(outputs[:, _spans(place)[0]].astype(float))
            for place in self.places
        ]
        return None if any(part is None for part in each) else np.hstack(each, dtype=np.float32)

    def torch_score(
        self, outputs: Tensor, actions: Tensor, masks: Tensor, log_std: Tensor, features: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The log-probability of each row's action, and the entropy of its distribution."""
        scores = []
        for place in self.places:
            output, action, mask, entry = _spans(place)
            entries = outputs[:, output], actions[:, action], masks[:, mask], log_std[entry]
            scores.append(KINDS[place.kind].torch_score(*entries, features))
        log_probs, entropies = zip(*scores, strict=True)
        return sum(log_probs[1:], log_probs[0]), sum(entropies[1:], entropies[0])


def correlate(noise: Array, correlation: float) -> None:
    """Make each step's standard normal noise resemble the last step's. It stays standard normal."""
    fresh = math.sqrt(1 - correlation**2)
    for step in range(1, len(noise)):
        noise[step] = correlation * noise[step - 1] + fresh * noise[step]


def _spans(place: Place) -> list[slice]:
    """The part's entries among the outputs, the actions, the masks and the log-deviations."""
    starts = place.offset, place.action, place.mask, place.log_std
    sizes = place.width, *KINDS[place.kind].sizes(place.width)
    return [slice(start, start + size) for start, size in zip(starts, sizes, strict=True)]
