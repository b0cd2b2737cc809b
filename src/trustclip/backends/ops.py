"""The row operations that every backend implements, and what they take and give."""

from enum import IntEnum
from typing import NamedTuple

from trustclip.backends.tensors import Tensor


class RowOp(IntEnum):
    """An operation of `DeviceBackend.rl_rows`. `OPERANDS` lists the arguments of each."""

    PpoGrad = 0
    PolicyGradientGrad = 1
    CrossEntropyGrad = 2
    LogProbsGrad = 3
    LogProbs = 4
    PpoTerms = 5
    PpoClipGrad = 6
    DqnGrad = 7
    MseGrad = 8


OPERANDS = {
    RowOp.PpoGrad: ("new_logits", "actions", "old_log_probs", "advantages"),
    RowOp.PolicyGradientGrad: ("logits", "actions", "returns"),
    RowOp.CrossEntropyGrad: ("logits", "targets"),
    RowOp.LogProbsGrad: ("logits", "actions", "grad_log_probs", "grad_entropy"),
    RowOp.LogProbs: ("logits", "actions"),
    RowOp.PpoTerms: ("logits", "actions", "old_log_probs", "advantages"),
    RowOp.PpoClipGrad: ("log_probs", "old_log_probs", "advantages"),
    RowOp.DqnGrad: ("q_values", "actions", "targets"),
    RowOp.MseGrad: ("predictions", "targets"),
}

TABLE_OPS = frozenset({RowOp.LogProbs, RowOp.PpoTerms})
"""These give a per-row table and no gradient. `LogProbsGrad` takes the table back."""

ELEMENTWISE_OPS = frozenset({RowOp.PpoClipGrad, RowOp.MseGrad})
"""These have no column per action: all their operands are alike."""

# Fields of the float64 table, of shape (TABLE_FIELDS, N). With z = (logits - PEAK) / temperature:
# EXCESS is sum(exp(z)) - 1, which keeps its digits when one action has nearly all the probability;
# MEAN is the mean of z under the softmax; SLOPE is the derivative of TERM by LOG_PROB.
LOG_PROB, ENTROPY, TERM, SLOPE, PEAK, EXCESS, MEAN = range(7)
TABLE_FIELDS = 7

# A ratio this close to a clip bound is on it, as far as the inputs' type can tell.
BOUND_SLACK_FLOAT32 = 2.0**-23
BOUND_SLACK_FLOAT64 = 2.0**-50

WHOLE_NUMBER_TOLERANCE = 1e-4


class RowOptions(NamedTuple):
    """Run-time scalars: changing one never compiles anything."""

    clip_low: float = 0.8
    clip_high: float = 1.2
    dual_clip: float = float("inf")
    entropy_coef: float = 0.0
    temperature: float = 1.0


class RowResult(NamedTuple):
    """What an operation gives. Bad input makes its row of the table, and `means[0]`, NaN.

    `means` holds the loss, the entropy, the approximate KL and the clip fraction. On a GPU it
    is a tensor there, so nothing waits for the device until it is read.
    """

    gradient: Tensor
    table: Tensor
    means: Tensor
