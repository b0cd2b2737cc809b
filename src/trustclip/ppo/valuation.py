"""Values all of a rollout's observations after it has been played.

A step has only a row for each env, so its products wait for their weights. Blocks of rows take a
fraction of that time, and give the same bits. This needs a critic that acting can do without.
"""

import math
from itertools import pairwise

from trustclip.backends.cpu.loops.bundles import Bundle, compiled
from trustclip.backends.cpu.loops.calls import Task
from trustclip.backends.cpu.loops.copying import copy
from trustclip.backends.cpu.loops.team import Team, all_of, threads_for
from trustclip.backends.cpu.networks.dense import BLOCK_ROWS
from trustclip.backends.tensors import Array
from trustclip.policies.base import Policy
from trustclip.policies.layers.base import Batch
from trustclip.ppo.rollout import Columns

# A thread may have to be woken for this one job, so it costs this many times what it usually does.
_THREAD_COST = 100


class _Span(Bundle):
    """Values the rows from `first` to `stop`."""

    rows: Columns
    first: int
    stop: int
    batch: Batch
    run_critic: Task
    values: Array

    def __init__(self, policy: Policy, rows: Columns, first: int, stop: int) -> None:
        self.rows, self.first, self.stop = rows, first, stop
        runner = policy.runner(min(BLOCK_ROWS, stop - first))
        self.batch, self.run_critic, self.values = runner.batch, runner.run_critic, runner.values

    @compiled
    def run(self) -> None:
        rows, batch = self.rows, self.batch
        for first in range(self.first, self.stop, BLOCK_ROWS):
            stop = min(first + BLOCK_ROWS, self.stop)
            batch.n_rows = stop - first
            copy(batch.inputs, rows.inputs[first:stop])
            copy(batch.states, rows.states[first:stop])
            self.run_critic()
            copy(rows.values[first:], self.values[: stop - first])


class Valuation:
    """Fills a rollout's `values` from its `inputs` and `states`, on the team's threads."""

    def __init__(self, policy: Policy, rows: Columns, team: Team) -> None:
        n_rows = len(rows.values)
        work = n_rows * policy.critic_work // _THREAD_COST
        self._team = team
        self._n_threads = min(threads_for(work), math.ceil(n_rows / BLOCK_ROWS))
        edges = [span * n_rows // self._n_threads for span in range(self._n_threads + 1)]
        self._run = all_of([_Span(policy, rows, *each).run for each in pairwise(edges)], team)

    def run(self) -> None:
        with self._team.awake(self._n_threads):
            self._run()
