"""Values all of a rollout's observations after it has been played.

A step has only a row for each env, so its products wait for their weights. Blocks of rows take a
fraction of that time, and give the same bits. This needs a critic that acting can do without.
"""

import math

from trustclip.backends.cpu.loops.bundles import Bundle, compiled
from trustclip.backends.cpu.loops.calls import Task
from trustclip.backends.cpu.loops.copying import copy
from trustclip.backends.cpu.loops.team import Job, Team, threads_for
from trustclip.backends.cpu.networks.dense import BLOCK_ROWS
from trustclip.backends.tensors import Array
from trustclip.policies.base import Policy
from trustclip.policies.layers.base import Batch
from trustclip.ppo.rollout import Columns

# A thread may have to be woken for this one job, so it costs this many times what it usually does.
_THREAD_COST = 100
# A thread that has been idle starts slowly, so the others should be able to take its rows.
_TICKETS_FOR_A_HELPER = 16


class _Critic(Bundle):
    """One thread's copy of the critic's passes."""

    rows: Columns
    batch: Batch
    run_critic: Task
    values: Array

    def __init__(self, policy: Policy, rows: Columns) -> None:
        runner = policy.runner(min(BLOCK_ROWS, len(rows.values)))
        self.rows = rows
        self.batch, self.run_critic, self.values = runner.batch, runner.run_critic, runner.values

    @compiled
    def value(self, block: int) -> None:
        rows, batch, first = self.rows, self.batch, block * BLOCK_ROWS
        stop = min(first + BLOCK_ROWS, len(rows.values))
        batch.n_rows = stop - first
        copy(batch.inputs, rows.inputs[first:stop])
        copy(batch.states, rows.states[first:stop])
        self.run_critic()
        copy(rows.values[first:], self.values[: stop - first])


class _Blocks(Bundle):
    """A ticket is some of the blocks of rows."""

    critics: list[Task]
    n_blocks: int
    n_tickets: int

    @compiled
    def run(self, ticket: int, thread: int) -> None:
        for block in range(ticket, self.n_blocks, self.n_tickets):
            self.critics[thread](block)


class Valuation:
    """Fills a rollout's `values` from its `inputs` and `states`, on the team's threads."""

    def __init__(self, policy: Policy, rows: Columns, team: Team) -> None:
        blocks, n_rows = _Blocks(), len(rows.values)
        blocks.n_blocks = math.ceil(n_rows / BLOCK_ROWS)
        work = n_rows * policy.critic_work // _THREAD_COST
        self._n_threads = n_threads = min(threads_for(work), blocks.n_blocks)
        # A lone ticket stays on this thread, even if the rollout has woken others.
        blocks.n_tickets = min(1 + _TICKETS_FOR_A_HELPER * (n_threads - 1), blocks.n_blocks)
        blocks.critics = [_Critic(policy, rows).value for _ in range(n_threads)]
        self._team = team
        self._job = Job(team, blocks.run, blocks.n_tickets)

    def run(self) -> None:
        with self._team.awake(self._n_threads):
            self._job.run()
