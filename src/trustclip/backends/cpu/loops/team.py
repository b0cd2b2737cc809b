"""Runs the tickets of a short job on several cores.

Waking a thread takes longer than a network's pass over a minibatch. So while they are needed, a
team's helpers stay awake in compiled code, and each watches one word: its hand of tickets. A job
deals the same tickets to the same thread every time, so their data stay in that core's cache. A
thread whose hand is empty takes from the others'. Nobody waits for a thread that holds no ticket,
so a busy machine loses little.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence

import numpy as np

from trustclip.backends.cpu.jit import kernel
from trustclip.backends.cpu.loops.atomics import add, publish, read, swap, wait
from trustclip.backends.cpu.loops.bundles import INTERPRETED, Bundle, compiled
from trustclip.backends.cpu.loops.calls import Task, no_task, try_finally
from trustclip.backends.cpu.threads import in_background, thread_count
from trustclip.backends.cpu.vectors.memory import address
from trustclip.backends.tensors import Array, aligned_zeros

_APART = 16  # words between two threads' own, since cores fetch cache lines in pairs
# A hand packs three numbers: the threads of its job, its first ticket, and how many it has left.
_THREADS, _FIRST, _LIMIT = 40, 20, 1 << 20
# A few milliseconds, which span a short rollout. A sleeping helper can miss much of a short update.
_LOOKS_BEFORE_SLEEP = 16_000
# Teams share one pool of threads. So an idle helper leaves once another team has been woken.
_LAST_WOKEN = aligned_zeros(_APART, np.int64)
_COST_OF_A_THREAD = 10_000  # what each adds to a job, in the time of this many multiply-adds


def threads_for(work: int) -> int:
    """The number, n, at which a job of so many multiply-adds is quickest: work / n + cost * n."""
    return max(1, min(thread_count(), math.isqrt(work // _COST_OF_A_THREAD)))


@kernel
def _deal(hands: Array, n_tickets: int, n_threads: int) -> None:
    for thread in range(n_threads):
        first, stop = thread * n_tickets // n_threads, (thread + 1) * n_tickets // n_threads
        hand = n_threads << _THREADS | first << _FIRST | stop - first
        publish(address(hands) + thread * _APART, hand)


@kernel
def _take(hands: Array, thread: int) -> int:
    """The first ticket of the thread's own hand, or else the last of another's, or else -1."""
    turn, n_threads = 0, thread + 1
    while turn < n_threads:
        word = address(hands) + (thread + turn) % n_threads * _APART
        hand = read(word)
        n_threads, first, left = hand >> _THREADS, (hand >> _FIRST) % _LIMIT, hand % _LIMIT
        if thread >= n_threads:  # it is late, and this job has no place for it
            break
        if not left:
            turn += 1
        elif swap(word, hand, hand - 1 if turn else hand - 1 + _LIMIT):
            ticket: int = first + left - 1 if turn else first
            return ticket
    return -1


@kernel
def _wait_for_hand(hands: Array, thread: int, awake: Array, last_woken: Array, team: int) -> bool:
    """Gives False when it is time to sleep instead."""
    looks = 0
    while thread < read(address(awake)) or (
        looks < _LOOKS_BEFORE_SLEEP and read(address(last_woken)) == team
    ):
        if read(address(hands) + thread * _APART) % _LIMIT:
            return True
        wait(looks)
        looks += 1
    return False


@kernel
def _add_and_wait(count: Array, amount: int, wait_until_zero: bool) -> None:
    add(address(count), amount)
    looks = 0
    while wait_until_zero and read(address(count)):
        wait(looks)
        looks += 1


class Team(Bundle):
    """The threads that help one other, which is thread 0, with one job at a time."""

    hands: Array
    task: Task
    balance: Array  # tickets that helpers have ended, less those that they were left with
    n_kept: int  # the tickets that thread 0 has taken
    is_busy: bool
    has_failed: bool
    raise_error: Task
    n_awake: Array
    last_woken: Array
    identity: int
    # `_serve` clears its own entry, since its return to Python has to wait for the GIL.
    is_serving: Array

    def __init__(self, size: int | None = None) -> None:
        self.size = size or thread_count()
        """The most threads that it can have, thread 0 included."""
        self.hands = aligned_zeros(self.size * _APART, np.int64)
        self.balance, self.n_awake = (aligned_zeros(_APART, np.int64) for _ in range(2))
        self.task, self.last_woken, self.identity = no_task, _LAST_WOKEN, id(self)
        self.raise_error, self.is_serving = self._raise_error, np.zeros(self.size, bool)

    @compiled
    def _serve(self, thread: int) -> None:
        while _wait_for_hand(self.hands, thread, self.n_awake, self.last_woken, self.identity):
            ticket = _take(self.hands, thread)
            while ticket >= 0:
                self.task(ticket, thread)
                _add_and_wait(self.balance, 1, False)
                ticket = _take(self.hands, thread)
        self.is_serving[thread] = False

    def _serve_and_keep_error(self, thread: int) -> None:
        try:
            self._serve(thread)
        except BaseException as error:
            self._error, self.has_failed, self.is_serving[thread] = error, True, False
            _add_and_wait(self.balance, 1, False)

    def _raise_error(self) -> None:
        raise self._error

    @contextlib.contextmanager
    def awake(self, n_threads: int) -> Iterator[None]:
        """Jobs within this block run on up to `n_threads`. Helpers stay for a moment after it."""
        try:
            # A debugger follows one thread, so interpreted tasks all stay on the caller's.
            if n_threads > 1 and not INTERPRETED:
                self.n_awake[0], _LAST_WOKEN[0] = min(n_threads, self.size), id(self)
                for thread in range(1, self.n_awake[0]):
                    if not self.is_serving[thread]:
                        self.is_serving[thread] = True
                        in_background(self._serve_and_keep_error, thread)
            yield
        finally:
            self.n_awake[0] = 0


class Job(Bundle):
    """Calls `task(ticket, thread)` once for each ticket, in any order, on the threads awake.

    So tickets must write to different memory. `thread` is below `n_tickets`, and chooses scratch
    space. If a ticket raises, the exception comes out of `run` once no ticket is running.
    """

    team: Team
    task: Task
    n_tickets: int

    def __init__(self, team: Team, task: Task, n_tickets: int) -> None:
        self.team, self.task, self.n_tickets = team, task, n_tickets

    @compiled
    def run(self) -> None:
        team, n_threads = self.team, min(self.team.n_awake[0], self.n_tickets)
        if n_threads < 2:
            for ticket in range(self.n_tickets):
                self.task(ticket, 0)
            return
        if team.is_busy or self.n_tickets >= _LIMIT:
            raise RuntimeError("a team takes one job at a time, of under a million tickets")
        team.task, team.n_kept, team.is_busy, team.has_failed = self.task, 0, True, False
        _deal(team.hands, self.n_tickets, n_threads)
        try_finally(self._work, self._join)
        if team.has_failed:
            team.raise_error()

    @compiled
    def _work(self) -> None:
        ticket = _take(self.team.hands, 0)
        while ticket >= 0:
            self.team.n_kept += 1
            self.task(ticket, 0)
            ticket = _take(self.team.hands, 0)

    @compiled
    def _join(self) -> None:
        team = self.team
        while _take(team.hands, 0) >= 0:  # some are left only after an exception
            team.n_kept += 1
        _add_and_wait(team.balance, team.n_kept - self.n_tickets, True)
        team.is_busy = False


class _Listed(Bundle):
    """Runs the task whose number is the ticket."""

    tasks: list[Task]

    @compiled
    def run(self, ticket: int, thread: int) -> None:
        self.tasks[ticket]()


def all_of(tasks: Sequence[Task], team: Team | None = None) -> Task:
    """One task that runs these: side by side while the team is awake, and otherwise in order."""
    listed = _Listed()
    listed.tasks = list(tasks)
    return Job(team or Team(), listed.run, len(tasks)).run
