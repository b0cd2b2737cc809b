"""A vocabulary that is split over ranks. Only a few numbers for each row cross between them.

Each rank summarises its slice of a row as the kernels summarise a whole one. Every rank then merges
all the summaries, in rank order, so that all have the same table to the bit.
"""

import math

import torch
from torch import Tensor, distributed

from trustclip.backends import RowOp
from trustclip.backends.on_device import indices
from trustclip.backends.ops import EXCESS, LOG_PROB, LOSS, MEAN, PEAK
from trustclip.backends.plain.rows import as_table, terms_of
from trustclip.backends.plain.rules import LogProb, unless_overflowing
from trustclip.backends.plain.softmax import Summary
from trustclip.errors import BadValueError
from trustclip.torch import kernels
from trustclip.torch.arguments import Options, Rows, result_type


class SplitVocabulary:
    """This rank's slice of a vocabulary, and its exchanges with the other ranks."""

    def __init__(self, group_name: str, weight: Tensor) -> None:
        self._group = distributed.distributed_c10d._resolve_process_group(group_name)  # type: ignore[arg-type, attr-defined]
        # These stay on the device, so that nothing waits for it.
        widths = self._from_every_rank(weight.new_full((1,), len(weight), dtype=torch.int64))
        self.first_column = widths[: self._group.rank()].sum()
        self._width = widths.sum()

    def _from_every_rank(self, own: Tensor) -> Tensor:
        parts = own.new_empty(self._group.size(), *own.shape)
        distributed.all_gather(list(parts.unbind()), own, self._group)
        return parts

    def add_up(self, tensor: Tensor) -> None:
        distributed.all_reduce(tensor, group=self._group)

    def tabulate(
        self, logits: Tensor, rows: Rows, options: Options, row_numbers: Tensor
    ) -> tuple[Tensor, Tensor]:
        """As `kernels.tabulate`, for the whole rows of which `logits` are this rank's slice."""
        actions = indices(rows.actions)
        is_valid = (actions >= 0) & (actions < self._width)
        summary, z = self._merge(logits, actions, options)
        summary = summary._replace(excess=summary.excess.where(is_valid, math.nan))
        log_sum = summary.excess.log1p()
        log_prob = LogProb(z - log_sum, 0.0, result_type(logits.dtype))
        terms = terms_of(
            RowOp.LogProbs if rows.advantages is None else RowOp.PpoTerms,
            log_prob, log_sum - summary.mean, kernels.loss_operands(rows),
            options.for_kernels(), kernels.extras_for(rows, options),
        )  # fmt: skip
        term = unless_overflowing(terms.stats[LOSS], terms.slope, logits.dtype)
        terms.stats[LOSS] = term
        # Every rank sees the same bad row, so all raise and none is left waiting.
        if kernels.backend_name(logits) == "cpu" and term.isnan().any():
            row = int(term.isnan().nonzero()[0])
            cause = "the loss is not finite: check each rank's logits, and the per-row inputs"
            if not is_valid[row]:
                cause = f"action {rows.actions[row]} is not one of [0, {self._width})"
            raise BadValueError(f"row {row_numbers[row]}: {cause}")
        return as_table(log_prob.value, terms, summary, actions), terms.stats.sum(1)

    def _merge(self, logits: Tensor, actions: Tensor, options: Options) -> tuple[Summary, Tensor]:
        """The whole rows' summary, and z at their actions."""
        columns = actions - self.first_column
        is_own = (columns >= 0) & (columns < logits.shape[1])
        own = kernels.score(
            RowOp.LogProbs, logits, Rows(columns.where(is_own, 0)), options, may_raise=False
        ).table
        z = (own[LOG_PROB] + own[EXCESS].log1p()).where(is_own, 0.0)
        sent = torch.stack([own[PEAK], own[EXCESS], own[MEAN], z, is_own.to(z.dtype)])
        peaks, excesses, means, zs, owns = self._from_every_rank(sent).unbind(1)

        peak, highest = peaks.max(0, keepdim=True)
        shifts = (peaks - peak) / options.temperature
        masses = shifts.exp() * (1 + excesses)
        # The slice with the peak adds only its excess, which so keeps its digits.
        excess = masses.scatter(0, highest, excesses.gather(0, highest)).sum(0)
        mean = (masses * (means + shifts)).sum(0) / (1 + excess)
        return Summary(peak[0], excess, mean), (zs + shifts * owns).sum(0)
