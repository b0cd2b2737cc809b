"""One choice among several: a softmax, through the losses' own kernel."""

import math
from typing import Any

import numpy as np
from numba.core import types

from trustclip.backends.cpu import rows
from trustclip.backends.cpu.jit import outlined
from trustclip.backends.cpu.loops.bundles import compiled
from trustclip.backends.cpu.loops.calls import FLAT, Routine
from trustclip.backends.ops import ENTROPY, LOG_PROB, PLAIN_MEANS, TABLE_FIELDS, RowOp, RowOptions
from trustclip.backends.tensors import Array, Tensor
from trustclip.policies.kinds.base import ActionArrays, Divergence, Part, Place, Placed

OPTIONS = types.UniTuple(types.float64, len(RowOptions._fields))
FLOAT32_MAX = float(np.finfo(np.float32).max)
_LOG_PROBS, _LOG_PROBS_GRAD = RowOp.LogProbs.value, RowOp.LogProbsGrad.value
_WHOLE, _TABLE = types.int64[::1], types.float64[:, ::1]


class Softmax(Placed):
    """`softmax_rows`, bound to a choice's columns."""

    choices: Array
    # The two operands after the actions, which `OPERANDS` names for each operation.
    first: Array
    second: Array
    gradient: Array
    table: Array
    means: Array
    options: RowOptions
    softmax_rows: Routine

    def __init__(self, arrays: ActionArrays, place: Place, *operands: Array) -> None:
        super().__init__(arrays, place)
        n_rows, logits = len(arrays.outputs), types.float32[:, :, :]
        self.choices = np.zeros(n_rows, np.int64)
        self.first, self.second = operands
        self.gradient = np.zeros(n_rows * place.width, np.float32)
        self.table, self.means = np.zeros((TABLE_FIELDS, n_rows)), np.zeros((1, PLAIN_MEANS))
        self.options = RowOptions()
        kinds = (types.int64, logits, _WHOLE, FLAT, FLAT, FLAT, _TABLE, _TABLE, _WHOLE, OPTIONS)
        self.softmax_rows = Routine.of(rows.softmax_rows, *kinds, types.float64, types.none)

    @compiled
    def run(self, op: int, n_rows: int) -> None:
        for row in range(n_rows):
            self.choices[row] = self.arrays.actions[row, self.first_action]
        self.softmax_rows(
            op,
            self.arrays.outputs[None, :n_rows, self.offset : self.offset + self.width],
            self.choices,
            self.first,
            self.second,
            self.gradient,
            self.table,
            self.means,
            self.choices[:0],  # no tickets: one thread does all the rows
            self.options,
            FLOAT32_MAX,
            None,
        )


class ChoiceDivergence(Divergence):
    """The KL between two softmaxes."""

    @compiled
    def run(self, n_rows: int) -> None:
        first, stop = self.offset, self.offset + self.width
        for row in range(n_rows):
            old = self.old_outputs[self.rows[row]][first:stop]
            new = self.arrays.outputs[row][first:stop]
            old_total, new_total = _log_sum_exp(old), _log_sum_exp(new)
            for at in range(self.width):
                if old[at] > -np.inf:
                    log_prob = old[at] - old_total
                    self.total[0] += math.exp(log_prob) * (log_prob - (new[at] - new_total))


@outlined
def _log_sum_exp(logits: Array) -> Any:
    peak, mass = np.float64(logits[0]), 0.0
    for logit in logits:
        peak = max(peak, np.float64(logit))
    for logit in logits:
        mass += math.exp(logit - peak)
    return peak + math.log(mass)


class Choice(Part):
    """One choice among `width`."""

    divergence = ChoiceDivergence
    fused_loss = Softmax

    softmax: Softmax
    weights: Array

    def __init__(self, arrays: ActionArrays, place: Place) -> None:
        super().__init__(arrays, place)
        self.softmax = Softmax(arrays, place, arrays.grad_log_probs, arrays.grad_entropy)
        self.weights = np.zeros(place.width)

    @staticmethod
    def sizes(width: int) -> tuple[int, int, int, int]:
        return width, 1, width, 0

    @compiled
    def mask(self, n_rows: int) -> None:
        masks, outputs = self.arrays.masks, self.arrays.outputs
        for row in range(n_rows):
            for at in range(self.width):
                if not masks[row, self.first_mask + at]:
                    outputs[row, self.offset + at] = -np.inf

    @compiled
    def choose(self, n_rows: int, step: int) -> None:
        """Inverts the cumulative distribution. An action of probability 0 is never chosen."""
        arrays, noise, weights = self.arrays, self.arrays.noise[step], self.weights
        for row in range(n_rows):
            logits, chosen = arrays.outputs[row][self.offset :], 0
            for at in range(len(weights)):
                chosen = at if logits[at] > logits[chosen] else chosen
            if len(noise):
                peak, mass = np.float64(logits[chosen]), 0.0
                for at in range(len(weights)):
                    weights[at] = 1.0 if at == chosen else math.exp(logits[at] - peak)
                    mass += weights[at]
                remaining = noise[row, self.first_action] * mass
                for at in range(len(weights)):
                    if weights[at] > 0.0 and remaining >= 0.0:
                        chosen, remaining = at, remaining - weights[at]
            arrays.actions[row, self.first_action] = chosen

    @compiled
    def score(self, n_rows: int) -> None:
        self.softmax.run(_LOG_PROBS, n_rows)
        table = self.softmax.table.flat  # the kernel packs `n_rows` to a field
        for row in range(n_rows):
            self.arrays.log_probs[row] += table[LOG_PROB * n_rows + row]
            self.arrays.entropy[row] += table[ENTROPY * n_rows + row]

    @compiled
    def differentiate(self, n_rows: int) -> None:
        self.softmax.run(_LOG_PROBS_GRAD, n_rows)
        gradient, grad_outputs = self.softmax.gradient, self.arrays.grad_outputs
        for row in range(n_rows):
            for at in range(self.width):
                grad_outputs[row, self.offset + at] = gradient[row * self.width + at]

    @staticmethod
    def probabilities(outputs: Array) -> Array:
        found: Array = np.exp(outputs - np.logaddexp.reduce(outputs, axis=1, keepdims=True))
        return found

    @staticmethod
    def torch_score(
        outputs: Tensor, actions: Tensor, masks: Tensor, log_std: Tensor, features: Tensor
    ) -> tuple[Any, Any]:
        from trustclip.torch import log_probs_and_entropy

        logits = outputs.masked_fill(~masks, -math.inf) if masks.shape[1] else outputs
        return log_probs_and_entropy(logits, actions[:, 0].long())

    @staticmethod
    def contrast(entry: int, taken: float, is_free: Array) -> Array:
        """The chosen logit less the mean of the other legal ones, since all may shift freely."""
        weights = np.zeros(len(is_free))
        if (n_others := is_free.sum() - 1) > 0:  # a forced action has no margin
            weights[is_free] = -1 / n_others
            weights[int(taken)] = 1.0
        return weights

    @staticmethod
    def export(graph: Any, outputs: str, mask: str | None, width: int) -> Any:
        return graph.op("ArgMax", legal_logits(graph, outputs, mask), axis=1, keepdims=1)

    @staticmethod
    def export_probabilities(graph: Any, outputs: str, mask: str | None, width: int) -> Any:
        return graph.op("Softmax", legal_logits(graph, outputs, mask), axis=1)


def legal_logits(graph: Any, logits: str, mask: str | None) -> Any:
    return logits if mask is None else graph.op("Where", mask, logits, np.float32(-np.inf))
