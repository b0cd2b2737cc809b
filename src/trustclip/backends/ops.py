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

EXTRAS_OPS = frozenset({RowOp.PpoGrad, RowOp.PpoTerms, RowOp.LogProbs, RowOp.LogProbsGrad})
"""These take `RowExtras`. For the last two, leave what describes a loss at its default."""

ELEMENTWISE_OPS = frozenset({RowOp.PpoClipGrad, RowOp.MseGrad})
"""These have no column per action: all their operands are alike."""

# Fields of the table, of shape (TABLE_FIELDS, N). It is float64 wherever the device has that.
# With z = (logits - PEAK) / temperature:
# EXCESS is sum(exp(z)) - 1, which keeps its digits when one action has nearly all the probability;
# MEAN is the mean of z under the softmax; SLOPE and ENTROPY_SLOPE are the derivatives of TERM by
# LOG_PROB and by ENTROPY. The TERM of `LogProbs` is the entropy.
LOG_PROB, ENTROPY, TERM, SLOPE, ENTROPY_SLOPE, PEAK, EXCESS, MEAN, ACTION = range(9)
BOTH_SLOPES = slice(SLOPE, ENTROPY_SLOPE + 1)
TABLE_FIELDS = 9

# Entries of `RowResult.means`. Only a call with `RowExtras` gives the last four.
# CLIPPED_LOW counts ratios below the range with A < 0, and CLIPPED_HIGH those above it with A > 0.
LOSS, MEAN_ENTROPY, APPROX_KL, CLIP_FRACTION, REF_KL, KEPT, CLIPPED_LOW, CLIPPED_HIGH = range(8)
PLAIN_MEANS, ALL_MEANS = 4, 8

# The codes of `RowExtras.surrogate` and `RowExtras.kl_estimator`. `cpu.rules` has their formulas.
CLIP, CISPO, SAPO = range(3)
K3, K3_RATIO, K3_CLAMPED = range(3)
LARGEST_CLAMPED_KL = 10.0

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


class RowExtras(NamedTuple):
    """Optional inputs. Each tensor holds one value per row."""

    mask: Tensor = None
    """0 drops a row, whatever it holds. Its results, its slopes and its gradient are 0."""
    weights: Tensor = None
    """Multiplies each row's term."""
    ref_log_probs: Tensor = None
    kl_coef: float = 0.0
    """Adds this much of the KL estimate against `ref_log_probs` to each row's term."""
    on_policy: bool = False
    """Takes each row's own log-probability for the old one."""
    divisor: float = 0.0
    """What `means` and the gradient are divided by. 0 stands for the number of rows."""
    surrogate: int = CLIP
    sapo_positive: float = 1.0
    """SAPO's temperature where the advantage is positive."""
    sapo_negative: float = 1.05
    kl_estimator: int = K3
    softcap: float = 0.0
    """Unless 0, each logit x is read as softcap * tanh(x / softcap). The CPU backend lacks it."""
    is_slice: bool = False
    """For `LogProbsGrad`: these are some of the columns of the rows that the table describes. An
    action outside them is then no error."""

    def tensors(self) -> dict[str, Tensor]:
        """The per-row inputs that were given, by name."""
        given = {"mask": self.mask, "weights": self.weights, "ref_log_probs": self.ref_log_probs}
        return {name: tensor for name, tensor in given.items() if tensor is not None}


class RowResult(NamedTuple):
    """What an operation gives. Bad input makes its row of the table, and the loss, NaN.

    On a GPU `means` is a tensor there, so nothing waits for the device until it is read.
    """

    gradient: Tensor
    table: Tensor
    means: Tensor
