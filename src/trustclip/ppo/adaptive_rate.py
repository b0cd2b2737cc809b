"""`desired_kl`: the learning rate follows how far the policy has moved (Rudin et al. 2022).

The KL is the exact one between the distributions, not the estimate from the sampled actions that
`approx_kl` and `target_kl` use. Both engines measure it here.
"""

import numpy as np

from trustclip.backends.cpu.jit import inlined
from trustclip.backends.cpu.loops.bundles import Bundle, compiled
from trustclip.backends.cpu.loops.calls import Task
from trustclip.backends.tensors import Array
from trustclip.policies.kinds.base import ActionArrays, Before
from trustclip.policies.layout import ActionLayout
from trustclip.ppo.rollout import Rollout

_FACTOR, _LOWEST_RATE, _HIGHEST_RATE = 1.5, 1e-5, 1e-2


@inlined
def adapted_rate(rate: float, kl: float, desired_kl: float) -> float:
    if kl > 2.0 * desired_kl:
        rate /= _FACTOR
    elif kl < 0.5 * desired_kl:
        rate *= _FACTOR
    return min(max(rate, _LOWEST_RATE), _HIGHEST_RATE)


class MeanDivergence(Bundle):
    """Write `rows`, the rollout's rows that `arrays` holds, and call `run`. It sets `mean[0]`."""

    parts: list[Task]
    mean: Array

    def __init__(self, layout: ActionLayout, arrays: ActionArrays, rollout: Rollout) -> None:
        self.rows, self.mean = np.zeros(len(arrays.outputs), np.int64), np.zeros(1)
        before = Before(rollout.rows.outputs, rollout.rows.features, rollout.log_std, self.rows)
        self.parts = [
            place.kind.divergence(arrays, place, before, self.mean).run for place in layout.places
        ]

    @compiled
    def run(self, n_rows: int) -> None:
        self.mean[0] = 0.0
        for part in range(len(self.parts)):
            self.parts[part](n_rows)
        self.mean[0] /= n_rows
