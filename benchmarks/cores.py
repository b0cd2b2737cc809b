"""Measures what more threads give on a compiled env, and how much of an iteration stays serial.

python benchmarks/cores.py [--workloads U C] [--seconds 30] [--write]

For a projection, the work is cut as it would be for that many cores, and one thread runs and times
every ticket. Each job is then scheduled on paper. That leaves out contention for memory, and the
time that cores take to hear from each other.
"""

import argparse
import contextlib
import heapq
import statistics
import subprocess
import sys
import time
from unittest import mock

import numpy as np
from numba.core import types
from numba.extending import intrinsic
from reporting import machine, publish, table
from sides.protocol import WORKLOADS

import trustclip as tc
from trustclip.backends.cpu import threads
from trustclip.backends.cpu.loops import team
from trustclip.backends.cpu.loops.bundles import Bundle, compiled
from trustclip.backends.cpu.loops.calls import Task
from trustclip.backends.cpu.vectors.memory import address
from trustclip.backends.cpu.vectors.simd import I32, call_llvm, emits
from trustclip.backends.tensors import Array

PROJECTED = 2, 8, 32


@intrinsic
def _read_clock(_, target):
    return emits(types.int32, target)(
        lambda context, builder, pointer: call_llvm(
            builder, "clock_gettime", I32, [I32(time.CLOCK_MONOTONIC), pointer]
        )
    )


class Timed(Bundle):
    """Takes the place of a job's task, and notes when each ticket starts and ends."""

    task: Task
    n_awake: Array
    n_threads: int
    times: Array
    count: int

    def __init__(self, owner, task, n_tickets):
        self.task, self.n_awake, self.n_tickets = task, owner.n_awake, n_tickets
        self.times = np.zeros((1 << 16, 2, 2), np.int64)  # seconds and nanoseconds

    @compiled
    def run(self, ticket, thread):
        self.n_threads = self.n_awake[0]
        if self.n_threads < 2:
            self.task(ticket, thread)
            return
        if self.count == len(self.times):
            raise IndexError("an iteration has too many tickets to time")
        _read_clock(address(self.times[self.count, 0]))
        self.task(ticket, thread)
        _read_clock(address(self.times[self.count, 1]))
        self.count += 1

    def drain(self):
        """Since the last call: the seconds in tickets that threads could share, and on paper."""
        times, self.count = self.times[: self.count], 0
        if self.n_tickets < 2:
            return 0.0, 0.0
        runs = ((times[:, 1] - times[:, 0]) @ [1, 1e-9]).reshape(-1, self.n_tickets)
        on_paper = 0.0
        for tickets in runs.tolist():
            ends = [0.0] * self.n_threads
            for seconds in tickets:
                heapq.heapreplace(ends, ends[0] + seconds)
            on_paper += max(ends)
        return runs.sum(), on_paper


def started(workload, n_threads):
    values = dict(WORKLOADS[workload])
    env, _ = values.pop("env", "CartPole-v1"), values.pop("steps")
    with mock.patch.object(threads.config, "NUMBA_NUM_THREADS", n_threads):
        return tc.PPO(f"trustclip/{env}", tc.PPOConfig(**values)).learn(1)


def seconds_of(agent):
    """Of one iteration, from the end of the one before it, which warms the caches."""
    marks, rollout = [], agent.config.n_envs * agent.config.n_steps
    agent.learn(2 * rollout, lambda metrics: marks.append(time.perf_counter()))
    return marks[1] - marks[0]


class Projection:
    def __init__(self, workload, n_cores):
        self.timers, new_job = [], team.Job.__init__

        def timed_job(job, owner, task, n_tickets):
            self.timers.append(Timed(owner, task, n_tickets))
            new_job(job, owner, self.timers[-1].run, n_tickets)

        # No helper ever starts, and the team goes on believing that they serve.
        with (
            mock.patch.object(team.Job, "__init__", timed_job),
            mock.patch.object(team, "in_background"),
        ):
            self.agent = started(workload, n_cores)

    def measure(self):
        """(the serial share, the projected seconds) of an iteration."""
        for timer in self.timers:
            timer.count = 0
        seconds = seconds_of(self.agent)
        for timer in self.timers:  # keep the second of the two iterations
            timer.count //= 2
            timer.times[: timer.count] = timer.times[timer.count : 2 * timer.count]
        shared, on_paper = np.sum([timer.drain() for timer in self.timers], axis=0)
        return 1 - shared / seconds, seconds - shared + on_paper


@contextlib.contextmanager
def busy(n_cores):
    """Another program wants every core. Its processes end with this one at the latest."""
    code = "import os; parent = os.getppid(); print(flush=True)\nwhile os.getppid() == parent: pass"
    command = sys.executable, "-c", code
    with contextlib.ExitStack() as stack:
        for _ in range(n_cores):
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(process.kill)
            process.stdout.readline()
        yield


def measure(workload, seconds):
    """Label -> its figure."""
    n_cores, samples = threads.thread_count(), {}
    one, every = started(workload, 1), started(workload, n_cores)
    projections = {n: Projection(workload, n) for n in PROJECTED}
    deadline = time.perf_counter() + seconds
    while not samples or time.perf_counter() < deadline:
        together, alone = seconds_of(every), seconds_of(one)
        found = {
            ("an iteration on one thread", "{:.1f} ms"): 1000 * alone,
            (f"measured: {n_cores} threads against one", "{:.2f}x"): alone / together,
        }
        with busy(n_cores):
            ratio = seconds_of(one) / seconds_of(every)
        found[f"measured: the same, beside {n_cores} busy processes", "{:.2f}x"] = ratio
        for n, projection in projections.items():
            serial, projected = projection.measure()
            if n == 2:  # it barely depends on how the work is cut
                found["measured: the serial share, cut for 2 cores", "{:.1%}"] = serial
            else:
                found[f"projected: {n} cores against one", "{:.1f}x"] = alone / projected
        for key, value in found.items():
            samples.setdefault(key, []).append(value)
    return {label: form.format(statistics.median(each)) for (label, form), each in samples.items()}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workloads", nargs="+", choices=[*"ABCZU"], default=[*"UC"])
    parser.add_argument("--seconds", type=float, default=30, help="for each workload")
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    found = [measure(workload, options.seconds) for workload in options.workloads]
    labels = sorted(found[0], key=lambda label: label.partition(":")[0])
    rows = [[label, *(each[label] for each in found)] for label in labels]
    text = f"On {machine()}, with `--seconds {options.seconds:g}`.\n\n"
    publish("cores", text + table(["workload", *options.workloads], rows), options.write)


if __name__ == "__main__":
    main()
