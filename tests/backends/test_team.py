"""A team of threads: each ticket runs once, nobody waits for an absent thread, and errors cross."""

import sys
import threading
import time
from functools import partial

import numpy as np
import pytest
from crowded import comes_true, thread_count

from trustclip.backends.cpu.loops.bundles import Bundle, compiled
from trustclip.backends.cpu.loops.calls import Task, no_task
from trustclip.backends.cpu.loops.team import Job, Team, all_of
from trustclip.backends.cpu.threads import in_background, share_work
from trustclip.backends.tensors import Array


@pytest.fixture
def team():
    with thread_count(5):
        yield Team()


class Counts(Bundle):
    by_thread: Array  # and by ticket

    def __init__(self):
        self.by_thread = np.zeros((5, 16), np.int64)

    @compiled
    def add(self, ticket: int, thread: int) -> None:
        self.by_thread[thread, ticket] += 1


def wait_for(event):
    assert event.wait(60)


def test_every_ticket_runs_once_and_on_a_thread_that_its_job_has_room_for(team):
    counts, rng = Counts(), np.random.default_rng(0)
    job = Job(team, counts.add, 0)
    for n_threads, job.n_tickets in rng.integers([1, 0], [6, 17], (3000, 2)).tolist():
        counts.by_thread[...] = 0
        with team.awake(n_threads):
            job.run()
        assert (counts.by_thread.sum(axis=0) == (np.arange(16) < job.n_tickets)).all()
        assert not counts.by_thread[min(n_threads, job.n_tickets) :].any()


def test_all_the_threads_work_at_once_and_then_go_to_sleep(team):
    meeting = threading.Barrier(5, timeout=60)
    with team.awake(99):
        all_of([meeting.wait] * 5, team)()
    assert comes_true(lambda: time.sleep(0.01) or not team.is_serving.any())


def test_nobody_waits_for_a_thread_that_never_comes(team):
    counts, is_done = Counts(), threading.Event()
    others = [in_background(wait_for, is_done) for _ in range(4)]  # these fill the pool
    with team.awake(5):
        Job(team, counts.add, 16).run()
    is_done.set()
    assert counts.by_thread[0].all()
    assert [each.result() for each in others] == [None] * 4


def test_a_helper_that_left_while_python_held_the_gil_is_woken_again(team):
    counts = Counts()
    job = Job(team, counts.add, 16)

    def takes_a_ticket():
        counts.by_thread[...] = 0
        with team.awake(2):
            return comes_true(lambda: job.run() or counts.by_thread[1].any())

    usual = sys.getswitchinterval()
    sys.setswitchinterval(100)  # so its thread cannot get back to Python
    try:
        assert takes_a_ticket()
        team.last_woken[0] = 0  # as if another team were wanted, so it does not linger
        assert comes_true(lambda: not team.is_serving[1])
        assert takes_a_ticket()
    finally:
        sys.setswitchinterval(usual)


def test_a_job_within_a_job_is_refused(team):
    inner = all_of([no_task] * 2, team)
    with team.awake(2), pytest.raises(RuntimeError, match="one job at a time"):
        all_of([inner, inner], team)()


class Failing(Bundle):
    first: Task

    @compiled
    def run(self) -> None:
        self.first()
        raise IndexError("in a kernel")


def failing_in_a_kernel(first):
    failing = Failing()
    failing.first = first
    return failing.run


def failing_in_python(first):
    return lambda: (first(), [][0])


@pytest.mark.parametrize("failing", [failing_in_a_kernel, failing_in_python])
def test_an_exception_on_a_helper_reaches_the_caller(team, failing):
    has_started = threading.Event()
    with team.awake(2), pytest.raises(IndexError):
        all_of([partial(wait_for, has_started), failing(has_started.set)], team)()

    has_started.clear()
    with team.awake(2):  # this ends only if the helper serves again
        all_of([partial(wait_for, has_started), has_started.set], team)()


@pytest.mark.parametrize("failing", [failing_in_a_kernel, failing_in_python])
@pytest.mark.parametrize("both_fail", [False, True])
def test_the_callers_exception_waits_for_the_helpers(team, failing, both_fail):
    has_started, has_returned, ended = threading.Event(), threading.Event(), []

    def there():
        has_started.set()
        ended.append(not has_returned.wait(0.1))
        if both_fail:
            raise KeyError

    with team.awake(2):
        with pytest.raises(IndexError):
            all_of([failing(partial(wait_for, has_started)), there], team)()
        has_returned.set()
        assert ended == [True]
        all_of([ended.clear, lambda: None], team)()
    assert ended == []


def test_tickets_that_were_not_started_are_withdrawn_when_the_caller_raises(team):
    team.n_awake[0] = 3  # but no helper has come yet
    with pytest.raises(IndexError):
        all_of([[].pop, *[no_task] * 6], team)()
    team.n_awake[0], team.last_woken[0] = 0, team.identity
    team._serve(1)  # would run `no_task`, which raises
    assert team.balance[0] == 0


def test_shared_work_ends_on_every_thread_before_an_exception_comes_out():
    has_started, ended = threading.Event(), []

    def work():
        if threading.current_thread().name != "trustclip":
            failing_in_python(partial(wait_for, has_started))()
        has_started.set()
        ended.append(threading.Event().wait(0.1))

    with pytest.raises(IndexError):
        share_work(work, (), 2)
    assert ended == [False]
