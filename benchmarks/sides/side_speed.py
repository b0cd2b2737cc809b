"""Times a workload through the public interface alone, so that any version can run it."""

import statistics
import sys
import time

import protocol

import trustclip as tc

SECONDS = 1.5

env, steps, values = protocol.settings()


def rate():
    agent, watch = tc.PPO(sys.argv[2] + env, tc.PPOConfig(**values)), protocol.Stopwatch()
    agent.learn(steps, callback=watch.timing(lambda metrics: None))
    return watch.figures(values)["rate"]


# Some workloads take a tenth of a second, which is too short to show a change of a few percent.
rates, start = [rate()], time.perf_counter()
while time.perf_counter() < start + SECONDS:
    rates.append(rate())
protocol.report(rate=statistics.median(rates), **protocol.so_far())
