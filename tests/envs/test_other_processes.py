"""Another process has what this one had: its env ids, and an end when its parent ends."""

import gc
import os
import sys

import psutil
import pytest
from processes import TRUSTCLIP, output_of, run, started
from toy_envs import Counter

import trustclip as tc
from trustclip.report.camera import camera_on


def test_a_simulator_that_starts_once_in_a_process_trains_and_is_evaluated(tmp_path):
    class Simulator(Counter):
        starts = 0

        def __init__(self):
            super().__init__()
            Simulator.starts += 1
            assert Simulator.starts == 1, "it is already running"

    settings = {"n_envs": 2, "n_steps": 4, "async_envs": True, "eval_every": 8, "eval_episodes": 2}
    run = tc.train(Simulator, steps=16, out=tmp_path, progress=False, **settings)
    assert (run.metrics["eval_return"].tolist(), Simulator.starts) == ([3, 3], 0)


def test_a_worker_leaves_its_parents_garbage_alone(tmp_path):
    class Garbage:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            (tmp_path / str(os.getpid())).touch()

    def make():
        gc.collect()
        return Counter()

    gc.disable()
    try:
        Garbage()
        tc.PPO(make, tc.PPOConfig(n_envs=2, n_workers=2)).close()
    finally:
        gc.enable()
    gc.collect()
    assert [path.name for path in tmp_path.iterdir()] == [str(os.getpid())]


def test_a_report_starts_such_a_simulator_only_once(tmp_path):
    class Simulator(Counter):
        starts, metadata = 0, {"render_modes": ["rgb_array"]}

        def __init__(self, render_mode=None):
            super().__init__()
            Simulator.starts += 1

    with camera_on(tc.PPO(Simulator, tc.PPOConfig(async_envs=True))):
        assert Simulator.starts == 1


PACKAGE = """
import gymnasium as gym
from toy_envs import Counter

class Five(Counter):
    pass

gym.register("Packaged-v0", "my_package:Five", kwargs={"length": 5}, disable_env_checker=True)
"""

SCRIPT = """
import gymnasium as gym, numba, pettingzoo, my_package, sys, trustclip as tc
from toy_games import Shifts
from trustclip.envs import CompiledEnv

@numba.njit
def reset(state, rng):
    pass

@numba.njit
def step(state, action, rng):
    state[0] += 1
    return 1.0, state[0] == 5

spaces = {"observation_space": gym.spaces.Box(0, 9, (1,)), "action_space": gym.spaces.Discrete(2)}
CompiledEnv(reset=reset, step=step, state_size=1, **spaces).register("Compiled-v0")
pettingzoo.register("parallel", "Game-v0", Shifts, kwargs={"a": (1, 5)})

if __name__ == "__main__":
    for name in sys.argv[1:]:
        settings = {"n_envs": 1, "n_steps": 8, "eval_episodes": 1, "progress": False}
        tc.train(f"{name}-v0", steps=8, seeds=[0, 1], jobs=2, out=name, preset=False, **settings)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["Packaged", *(pytest.param(x, marks=pytest.mark.slow) for x in ("Compiled", "Game"))]
)
def test_an_id_reaches_parallel_seeds_and_a_later_command(name, tmp_path):
    (tmp_path / "my_package.py").write_text(PACKAGE)
    (tmp_path / "my_script.py").write_text(SCRIPT)
    output_of(sys.executable, "my_script.py", name, cwd=tmp_path)
    with pytest.raises(ValueError, match=r"asks to import my_(package|script)|toy_games"):
        tc.Run(tmp_path / name).resume(steps=32)
    with pytest.raises(ValueError, match="asks to import"):
        tc.PPO.load(tmp_path / name / "seed-1").evaluate(1)
    flags = "--steps", 32, "--jobs", 1, "--allow-import"
    output_of(*TRUSTCLIP, "resume", name, *flags, cwd=tmp_path)
    metrics = tc.Run(tmp_path / name / "seed-1").metrics
    assert (metrics["steps"][-1], metrics["eval_return"][-1]) == (32, 5)


UNGUARDED = """
import gymnasium, multiprocessing, trustclip as tc
multiprocessing.set_start_method("{method}", force=True)
gymnasium.register("Large-v0", "no:where", kwargs=dict(more_than_a_pipe_holds=bytes(10**6)))
tc.PPO("CartPole-v1", tc.PPOConfig(n_envs=2, n_workers=2)).learn(1)
"""


@pytest.mark.parametrize("method", ["forkserver", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_in_an_unguarded_script_get_one_line_that_names_the_guard(method, tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED.format(method=method))
    said = run(sys.executable, tmp_path / "script.py").stderr
    assert said.count("Traceback") == 1
    assert 'if __name__ == "__main__":' in said.splitlines()[-1]


HOLDS_THE_GIL = """
import ctypes, os, subprocess, trustclip as tc
from toy_envs import Counter

class Hangs(Counter):
    def reset(self, **arguments):
        simulator = subprocess.Popen(["sleep", "600"])
        print(os.getpid(), simulator.pid, flush=True)
        ctypes.PyDLL(None).sleep(600)

tc.PPO(Hangs, tc.PPOConfig(n_envs=1, n_workers=1)).learn(1)
"""


@pytest.mark.skipif(os.name != "posix", reason="calls the C library's sleep")
def test_a_worker_that_hangs_holding_the_gil_ends_with_its_parent():
    with started(sys.executable, "-c", HOLDS_THE_GIL) as process:
        children = [psutil.Process(int(pid)) for pid in process.stdout.readline().split()]
        process.kill()
        try:
            process.communicate(timeout=20)  # they hold its output open while they live
        finally:
            for child in filter(psutil.Process.is_running, children):
                child.kill()
    assert len(children) == 2


IDLES = """
import os, time, trustclip as tc
from toy_envs import Counter

class Closes(Counter):
    def close(self):
        os.write(1, b"closed\\n")

agent = tc.PPO(Closes, tc.PPOConfig(n_envs=2, n_workers=2, n_steps=4)).learn(1)
print("idle", flush=True)
time.sleep(600)
"""


def test_idle_workers_close_their_envs_when_their_parent_is_killed():
    with started(sys.executable, "-c", IDLES) as process:
        assert "idle\n" in process.stdout
        process.kill()
        assert process.stdout.read().split() == ["closed"] * 2
