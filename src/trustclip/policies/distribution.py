"""The distributions over actions that a batch of network outputs stands for."""

import numpy as np

from trustclip.backends.cpu.loops.bundles import Bundle, compiled
from trustclip.backends.cpu.loops.calls import Task
from trustclip.backends.tensors import Array
from trustclip.policies.kinds.base import ActionArrays
from trustclip.policies.layout import ActionLayout
from trustclip.policies.limits import refuse_huge_noise


class Distribution(Bundle):
    """Runs each part's kernels in turn: see `Part`. Only the layout's kinds are compiled."""

    arrays: ActionArrays
    maskers: list[Task]
    choosers: list[Task]
    scorers: list[Task]
    differentiators: list[Task]

    def __init__(
        self, layout: ActionLayout, outputs: Array, features: Array, log_std: Array
    ) -> None:
        """`log_std` has a row for each real number, with a column for each feature under gSDE."""
        n_rows, arrays = len(outputs), ActionArrays()
        arrays.outputs, arrays.features, arrays.log_std = outputs, features, log_std
        arrays.masks = np.zeros((n_rows, 0), bool)
        arrays.actions = np.zeros((n_rows, layout.action_size), np.float32)
        arrays.noise = np.zeros((1, 0, layout.action_size))
        arrays.directions = np.zeros((0, *log_std.shape), np.float32)
        arrays.log_probs, arrays.entropy = np.zeros((2, n_rows))
        arrays.grad_log_probs, arrays.grad_entropy = np.zeros((2, n_rows), np.float32)
        arrays.grad_outputs, arrays.grad_log_std = np.zeros_like(outputs), np.zeros_like(log_std)

        parts = [place.kind(arrays, place) for place in layout.places]
        self.arrays = arrays
        self.maskers = [part.mask for part in parts if hasattr(part, "mask")]
        self.choosers = [part.choose for part in parts]
        self.scorers = [part.score for part in parts]
        self.differentiators = [part.differentiate for part in parts]

    def allocate_noise(self, n_steps: int, n_rows: int) -> None:
        """Until this is called with some rows, `choose` takes the likeliest actions."""
        arrays = self.arrays
        arrays.noise = np.zeros((n_steps, n_rows, arrays.actions.shape[1]))
        if arrays.features.shape[1]:
            refuse_huge_noise(n_rows, arrays.log_std.size)
            arrays.directions = np.zeros((n_rows, *arrays.log_std.shape), np.float32)

    @compiled
    def mask(self, n_rows: int) -> None:
        if self.arrays.masks.shape[1]:
            for part in range(len(self.maskers)):
                self.maskers[part](n_rows)

    @compiled
    def choose(self, n_rows: int, step: int) -> None:
        for part in range(len(self.choosers)):
            self.choosers[part](n_rows, step)

    @compiled
    def score(self, n_rows: int) -> None:
        for row in range(n_rows):
            self.arrays.log_probs[row] = self.arrays.entropy[row] = 0.0
        for part in range(len(self.scorers)):
            self.scorers[part](n_rows)

    @compiled
    def differentiate(self, n_rows: int) -> None:
        for part in range(len(self.differentiators)):
            self.differentiators[part](n_rows)
