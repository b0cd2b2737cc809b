"""What a kind of action provides, and the arrays that it works on."""

from typing import Any, NamedTuple, cast

import numpy as np

from trustclip.backends.cpu.loops.bundles import Bundle
from trustclip.backends.tensors import Array, Tensor


class Place(NamedTuple):
    """A row of the action layout."""

    kind: str
    offset: int
    """The part has `width` of the network's outputs, from this one on."""
    width: int
    action: int
    """Its first entry in an action row, in a mask, and among the log-deviations."""
    mask: int
    log_std: int


class ActionArrays(Bundle):
    """A row for each decision."""

    # `masks` has no columns if there are none, and nor has `features` without gSDE.
    outputs: Array
    features: Array
    log_std: Array
    masks: Array
    actions: Array
    # What is sampled from: (steps, rows, action), and for gSDE (rows, *log_std.shape).
    noise: Array
    directions: Array
    # What scoring gives.
    log_probs: Array
    entropy: Array
    # What differentiating takes and gives.
    grad_log_probs: Array
    grad_entropy: Array
    grad_outputs: Array
    grad_log_std: Array


class Before(NamedTuple):
    """The distributions that a rollout's actions were drawn from, and the rows to compare with."""

    outputs: Array
    features: Array
    log_std: Array
    rows: Array


class Divergence(Bundle):
    """One part's KL(before || now). `run(n_rows)` adds it up over the rows, into `total[0]`.

    It is a bundle of its own so that only a run with `desired_kl` compiles it.
    """

    arrays: ActionArrays
    old_outputs: Array
    old_features: Array
    old_log_std: Array
    rows: Array  # for each row of `arrays`, its row of the old ones
    offset: int
    width: int
    first_log_std: int
    total: Array

    def __init__(self, arrays: ActionArrays, place: Place, before: Before, total: Array) -> None:
        self.arrays, self.total = arrays, total
        self.old_outputs, self.old_features, self.old_log_std, self.rows = before
        self.offset, self.width, self.first_log_std = place.offset, place.width, place.log_std


class Part(Bundle):
    """One row of the layout, bound to the arrays. Kernels work on their first `n_rows` rows.

    mask(n_rows)           changes the outputs so that illegal actions have probability 0
    choose(n_rows, step)   writes actions by noise[step], or the likeliest if that has no rows
    score(n_rows)          adds to `log_probs` and `entropy`
    differentiate(n_rows)  after `score`, writes its columns of `grad_outputs` and `grad_log_std`
    """

    divergence = cast(Any, None)  # its subclass of `Divergence`

    arrays: ActionArrays
    offset: int
    width: int
    first_action: int
    first_mask: int
    first_log_std: int

    def __init__(self, arrays: ActionArrays, place: Place) -> None:
        self.arrays = arrays
        _, self.offset, self.width, self.first_action, self.first_mask, self.first_log_std = place

    @staticmethod
    def sizes(width: int) -> tuple[int, int, int]:
        """How many entries it has in an action row, in a mask, and among the log-deviations."""
        raise NotImplementedError

    @staticmethod
    def draw(rng: np.random.Generator, noise: Array) -> None:
        noise[...] = rng.random(noise.shape)

    @staticmethod
    def probabilities(outputs: Array) -> Array | None:
        return None

    @staticmethod
    def torch_score(
        outputs: Tensor, actions: Tensor, masks: Tensor, log_std: Tensor, features: Tensor
    ) -> tuple[Any, Any]:
        """`mask` and `score`, on its own entries of each tensor and on any device."""
        raise NotImplementedError
