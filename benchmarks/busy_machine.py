"""Two workers against one process, while other programs keep every core busy.

python benchmarks/busy_machine.py [--rounds 5] [--write]
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import time

import gymnasium as gym
from reporting import machine, publish, table
from slow_env import Costly

import trustclip as tc

CONFIG = tc.PPOConfig(n_envs=16, n_steps=128, batch_size=256, n_epochs=4)  # workload W
STEPS = 2 * 16 * 128


def make_env():
    return Costly(gym.make("CartPole-v1"), seconds=100e-6)


@contextlib.contextmanager
def other_programs(count):
    """Each has a session of its own, as other programs do: Linux shares out time by session."""
    command = [sys.executable, "-c", f"import os\nwhile os.getppid() == {os.getpid()}: pass"]
    with contextlib.ExitStack() as running:
        for _ in range(count):
            program = running.enter_context(subprocess.Popen(command, start_new_session=True))
            running.callback(program.kill)
        yield


def seconds(n_workers):
    with contextlib.closing(tc.PPO(make_env, CONFIG.replace(n_workers=n_workers))) as agent:
        agent.learn(1)
        started = time.perf_counter()
        agent.learn(STEPS)
        return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--write", action="store_true")
    arguments, rows = parser.parse_args(), []
    for count in 0, len(os.sched_getaffinity(0)):
        with other_programs(count):
            ratios = [seconds(2) / seconds(None) for _ in range(arguments.rounds)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        rows.append([count, f"{statistics.median(ratios):.2f}", spread])
    header = ["busy programs", "time with 2 workers, over one process's", "range"]
    publish("busy-machine", f"On {machine()}.\n\n{table(header, rows)}", arguments.write)


if __name__ == "__main__":
    main()
