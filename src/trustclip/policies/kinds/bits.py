"""Independent bits: each is 1 with the sigmoid of its logit. A mask has two entries for each."""

import math
from typing import Any

import numpy as np

from trustclip.backends.cpu.jit import outlined
from trustclip.backends.cpu.loops.bundles import compiled
from trustclip.backends.tensors import Array, Tensor
from trustclip.policies.kinds.base import Divergence, Part
from trustclip.policies.kinds.choice import legal_logits

CERTAIN = 1e4
"""A logit whose sigmoid is exactly 1, and that, unlike infinity, can be multiplied by 0."""


@outlined
def _log_sigmoid(logit: float) -> float:
    return min(logit, 0.0) - math.log1p(math.exp(-abs(logit)))


class BitsDivergence(Divergence):
    """The KL between two sets of Bernoulli distributions."""

    @compiled
    def run(self, n_rows: int) -> None:
        for row in range(n_rows):
            for at in range(self.offset, self.offset + self.width):
                old = np.float64(self.old_outputs[self.rows[row], at])
                new = np.float64(self.arrays.outputs[row, at])
                log_on, log_off = _log_sigmoid(old), _log_sigmoid(-old)
                self.total[0] += math.exp(log_on) * (log_on - _log_sigmoid(new))
                self.total[0] += math.exp(log_off) * (log_off - _log_sigmoid(-new))


class Bits(Part):
    """`width` independent bits."""

    divergence = BitsDivergence

    @staticmethod
    def sizes(width: int) -> tuple[int, int, int, int]:
        return width, width, 2 * width, 0

    @compiled
    def mask(self, n_rows: int) -> None:
        masks, outputs = self.arrays.masks, self.arrays.outputs
        for row in range(n_rows):
            for at in range(self.width):
                if not masks[row, self.first_mask + 2 * at]:
                    outputs[row, self.offset + at] = CERTAIN
                elif not masks[row, self.first_mask + 2 * at + 1]:
                    outputs[row, self.offset + at] = -CERTAIN

    @compiled
    def choose(self, n_rows: int, step: int) -> None:
        arrays, noise = self.arrays, self.arrays.noise[step]
        for row in range(n_rows):
            for at in range(self.width):
                logit = np.float64(arrays.outputs[row, self.offset + at])
                column, is_on = self.first_action + at, logit > 0.0
                if len(noise):
                    is_on = noise[row, column] < math.exp(_log_sigmoid(logit))
                arrays.actions[row, column] = is_on

    @compiled
    def score(self, n_rows: int) -> None:
        arrays = self.arrays
        for row in range(n_rows):
            for at in range(self.width):
                logit = np.float64(arrays.outputs[row, self.offset + at])
                log_on, log_off = _log_sigmoid(logit), _log_sigmoid(-logit)
                is_on = arrays.actions[row, self.first_action + at]
                arrays.log_probs[row] += log_on if is_on else log_off
                arrays.entropy[row] -= math.exp(log_on) * log_on + math.exp(log_off) * log_off

    @compiled
    def differentiate(self, n_rows: int) -> None:
        arrays = self.arrays
        for row in range(n_rows):
            for at in range(self.width):
                logit = np.float64(arrays.outputs[row, self.offset + at])
                on, off = math.exp(_log_sigmoid(logit)), math.exp(_log_sigmoid(-logit))
                by_log_prob = off if arrays.actions[row, self.first_action + at] else -on
                arrays.grad_outputs[row, self.offset + at] = (
                    np.float64(arrays.grad_log_probs[row]) * by_log_prob
                    - arrays.grad_entropy[row] * logit * on * off
                )

    @staticmethod
    def probabilities(outputs: Array) -> Array:
        found: Array = np.exp(-np.logaddexp(0.0, -outputs))
        return found

    @staticmethod
    def torch_score(
        outputs: Tensor, actions: Tensor, masks: Tensor, log_std: Tensor, features: Tensor
    ) -> tuple[Any, Any]:
        from torch.nn.functional import logsigmoid

        if masks.shape[1]:
            outputs = outputs.masked_fill(~masks[:, 1::2], -CERTAIN)
            outputs = outputs.masked_fill(~masks[:, ::2], CERTAIN)
        log_on, log_off = logsigmoid(outputs), logsigmoid(-outputs)
        entropies = -(log_on.exp() * log_on + log_off.exp() * log_off)
        return log_on.where(actions > 0, log_off).sum(1), entropies.sum(1)

    @staticmethod
    def contrast(entry: int, taken: float, is_free: Array) -> Array:
        weights = np.zeros(len(is_free))
        if is_free[entry]:
            weights[entry] = 1.0 if taken else -1.0
        return weights

    @staticmethod
    def export(graph: Any, outputs: str, mask: str | None, width: int) -> Any:
        return graph.op("ArgMax", _pairs(graph, outputs, mask, width), axis=2, keepdims=0)

    @staticmethod
    def export_probabilities(graph: Any, outputs: str, mask: str | None, width: int) -> Any:
        both = graph.op("Softmax", _pairs(graph, outputs, mask, width), axis=2)
        return graph.columns(graph.reshape(both, [2 * width]), range(1, 2 * width, 2))


def _pairs(graph: Any, outputs: str, mask: str | None, width: int) -> Any:
    """A bit is a choice between the logits 0 and its own."""
    doubled = graph.columns(outputs, [at // 2 for at in range(2 * width)])
    pairs = graph.op("Mul", doubled, np.tile(np.array([0, 1], np.float32), width))
    return graph.reshape(legal_logits(graph, pairs, mask), [width, 2])
