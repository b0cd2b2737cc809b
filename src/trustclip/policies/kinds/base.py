"""What a kind of action provides, and the arrays that it works on."""

from typing import Any, NamedTuple, cast

import numpy as np

from trustclip.backends.cpu.loops.bundles import Bundle
from trustclip.backends.tensors import Array, Tensor
from trustclip.errors import UsageError
from trustclip.settings.config import PPOConfig


class Place(NamedTuple):
    """A part of an action: its kind, its size, and its entries in each array."""

    kind: Any  # a subclass of `Part`
    width: int
    outputs: slice
    actions: slice
    masks: slice
    log_std: slice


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


class Placed(Bundle):
    """The arrays, and where one part's entries start in them."""

    arrays: ActionArrays
    width: int
    offset: int  # among the outputs
    first_action: int
    first_mask: int
    first_log_std: int

    def __init__(self, arrays: ActionArrays, place: Place) -> None:
        self.arrays = arrays
        self.width = place.width
        self.offset, self.first_action = place.outputs.start, place.actions.start
        self.first_mask, self.first_log_std = place.masks.start, place.log_std.start


class Divergence(Placed):
    """One part's KL(before || now). `run(n_rows)` adds it up over the rows, into `total[0]`.

    It is a bundle of its own so that only a run with `desired_kl` compiles it.
    """

    old_outputs: Array
    old_features: Array
    old_log_std: Array
    rows: Array  # for each row of `arrays`, its row of the old ones
    total: Array

    def __init__(self, arrays: ActionArrays, place: Place, before: Before, total: Array) -> None:
        super().__init__(arrays, place)
        self.old_outputs, self.old_features, self.old_log_std, self.rows = before
        self.total = total


class Part(Placed):
    """A kind of action. An instance is one part, whose kernels work on the first `n_rows` rows.

    mask(n_rows)           changes the outputs so that illegal actions have probability 0
    choose(n_rows, step)   writes actions by noise[step], or the likeliest if that has no rows
    score(n_rows)          adds to `log_probs` and `entropy`
    differentiate(n_rows)  after `score`, writes its columns of `grad_outputs` and `grad_log_std`

    The static methods are given only the part's own entries of each array.
    """

    divergence = cast(Any, None)  # its subclass of `Divergence`
    fused_loss = cast(Any, None)  # all of PPO's loss in one kernel, for an action of one part
    reads_features = False  # whether its noise depends on the actor's last hidden layer
    explained = "margin"  # the name of the number that `contrast` gives

    @staticmethod
    def sizes(width: int) -> tuple[int, int, int, int]:
        """Its numbers of outputs, of entries in an action and in a mask, and of log-deviations."""
        raise NotImplementedError

    @staticmethod
    def draw(rng: np.random.Generator, noise: Array, config: PPOConfig) -> None:
        """Fill `noise`, of shape (steps, envs, entries), with what `choose` samples from."""
        noise[...] = rng.random(noise.shape)

    @staticmethod
    def noise_period(config: PPOConfig) -> int:
        """The steps from one draw of its noise to the next, or 0 if any number will do."""
        return 0

    @staticmethod
    def probabilities(outputs: Array) -> Array | None:
        """One for each masked output, or None if the kind has a density instead."""
        return None

    @staticmethod
    def torch_score(
        outputs: Tensor, actions: Tensor, masks: Tensor, log_std: Tensor, features: Tensor
    ) -> tuple[Any, Any]:
        """`mask` and `score`, for autograd and on any device."""
        raise NotImplementedError

    @staticmethod
    def contrast(entry: int, taken: float, is_free: Array) -> Array:
        """Weights on the outputs, whose weighted sum is what explains this entry of the action.

        `is_free` is false for the outputs that the mask has changed.
        """
        raise NotImplementedError

    @staticmethod
    def export(graph: Any, outputs: str, mask: str | None, width: int) -> str:
        """`mask` and a greedy `choose`, as nodes of an ONNX graph."""
        raise NotImplementedError

    @staticmethod
    def export_probabilities(graph: Any, outputs: str, mask: str | None, width: int) -> str:
        raise UsageError("continuous actions have no probabilities to export")
