"""Times a workload through the public interface alone, so that any version can run it.

For each line of its input it trains for a moment and reports the rate. A shared machine's speed
changes from second to second, so two sides can be compared only if they take such short turns.
"""

import sys
import time

import protocol

import trustclip as tc

SECONDS = 0.1

env, steps, values = protocol.settings()
marks = []


def take_turns(metrics):
    """A turn's first iteration only warms the caches."""
    marks.append((time.perf_counter(), metrics.steps))
    (start, first), (now, last) = marks[0], marks[-1]
    if now - start > SECONDS or (last >= steps and last > first):
        protocol.report(rate=(last - first) / (now - start))
        sys.stdout.flush()
        marks.clear()
        if not sys.stdin.readline():
            sys.exit()


while True:
    marks.clear()
    tc.PPO(sys.argv[2] + env, tc.PPOConfig(**values)).learn(steps, callback=take_turns)
