"""Workers give the run of one process, however they are started, and are never left behind."""

import _thread
import multiprocessing
import os
import sys
import threading
import time
from copy import deepcopy
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from driving import opened, play, weights
from gymnasium import spaces
from processes import assert_same_run, python, started
from toy_envs import MIXED_ACTIONS, NESTED_OBSERVATIONS, Counter, FindTheSquare, Masked, Sampled

import trustclip as tc
from trustclip.cli import main
from trustclip.envs.workers.pool import WorkerDiedError


@pytest.fixture(autouse=True)
def no_worker_is_left():
    before = set(multiprocessing.active_children())
    yield
    left = set(multiprocessing.active_children()) - before
    assert not [each for each in left if not each.name.startswith("Loky")]


def nested():
    return Sampled(deepcopy(NESTED_OBSERVATIONS), MIXED_ACTIONS, lambda _, action: action["move"])


@pytest.mark.parametrize(
    "env",
    [
        "CartPole-v1",
        "Taxi-v4",
        nested,
        FindTheSquare,
        partial(Counter, ends=(False, True)),
        lambda: Masked(gym.make("FrozenLake-v1"), by_method=True),
    ],
)
def test_workers_fill_the_arrays_as_one_process_does(env):
    with opened(env, 5) as driver:
        expected = play(driver, 40), driver.drain_episodes()
    with opened(env, 5, n_workers=3) as driver:
        np.testing.assert_equal((play(driver, 40), driver.drain_episodes()), expected)


@pytest.mark.parametrize("env", ["Pendulum-v1", "trustclip/CartPole-v1"])
def test_a_run_may_change_its_workers_midway_and_stays_the_same(env, tmp_path):
    config = tc.PPOConfig(n_envs=3, n_steps=128, n_epochs=1, normalize=True)
    expected = tc.PPO(env, config).learn(768)
    for settings in {"n_workers": "auto"}, {"async_envs": True}:
        agent = tc.PPO(env, config.replace(**settings)).learn(384)
        agent.close()  # the envs' state moves to new workers
        np.testing.assert_equal(weights(agent.learn(384)), weights(expected))
        assert agent.evaluate(3).mean_return == expected.evaluate(3).mean_return
        agent.close()


class Process(Counter):
    """Pays its process id, and shows a draw from NumPy's global generator."""

    def step(self, action):
        return np.random.rand(2), os.getpid(), False, False, {}  # noqa: NPY002


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({"n_workers": 2}, [2, 3]),
        ({"n_workers": 1}, [5]),
        ({"n_workers": 9}, [1] * 5),
        ({"async_envs": True}, [1] * 5),
    ],
)
def test_envs_are_spread_evenly_and_do_not_share_global_random_numbers(settings, shares):
    with opened(Process, 5, **settings) as driver:
        (step,) = play(driver, 1)
    processes, counts = np.unique(step["rewards"], return_counts=True)
    assert (sorted(counts), os.getpid() in processes) == (shares, False)
    assert len(np.unique(step["observations"])) == 10


def test_a_step_pickles_nothing_and_an_idle_worker_sleeps(monkeypatch):
    with opened(Process, n_workers=1) as driver:
        driver.reset(0)
        with monkeypatch.context() as patch:
            patch.setattr(multiprocessing.connection, "_ForkingPickler", None)
            worker = psutil.Process(int(play(driver, 3, seed=None)[0]["rewards"][0]))
        deadline = time.monotonic() + 10
        while worker.status() != psutil.STATUS_SLEEPING:
            assert time.monotonic() < deadline


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_workers_share_out_the_cores_unless_there_are_too_few():
    def cores_of(n_workers):
        with opened(Process, n_workers, n_workers=n_workers) as driver:
            return [os.sched_getaffinity(int(pid)) for pid in play(driver, 1)[0]["rewards"]]

    cores, (first, second) = os.sched_getaffinity(0), cores_of(2)
    assert (first | second, first & second) == (cores, set())
    assert cores_of(len(cores) + 1)[0] == cores


def test_a_cnn_on_several_threads_learns_the_same_with_workers(on_torch):
    config, threads = tc.PPOConfig(n_envs=4, n_steps=8, n_epochs=2), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        agents = [
            on_torch(tc.PPO, FindTheSquare, config.replace(n_workers=n)).learn(64)
            for n in (None, 2)
        ]
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(threads)
    agents[1].close()
    np.testing.assert_equal(*map(weights, agents))


# As in a notebook: the env's class is in `__main__`, which has no file, and so is its id.
AT_RUN_TIME = """
import multiprocessing, gymnasium as gym, numpy as np
from driving import opened, play
from toy_envs import Counter

class Mine(Counter):
    pass

gym.register("Mine-v0", Mine, kwargs={"length": 2}, disable_env_checker=True)
with opened("Mine-v0") as driver:
    expected = play(driver, 5)
for method, env in ("spawn", "Mine-v0"), ("forkserver", lambda: gym.make("Mine-v0")):
    multiprocessing.set_start_method(method, force=True)
    with opened(env, n_workers=1) as driver:
        np.testing.assert_equal(play(driver, 5), expected)
print("same")
"""


def test_an_id_registered_at_run_time_reaches_spawned_workers():
    assert python(AT_RUN_TIME) == "same\n"


def test_workers_work_inside_parallel_seeds(tmp_path):
    train = ["train", "CartPole-v1", "--steps", "256", "--n-envs", "2", "--eval-episodes", "1"]
    flags = ["--seeds", "0-1", "--jobs", "2", "--async-envs", "--out", str(tmp_path / "both")]
    assert main.run([*train, *flags]) == 0
    main.run([*train, "--seed", "1", "--out", str(tmp_path / "one")])
    assert_same_run(tmp_path / "both" / "seed-1", tmp_path / "one")


class Leaves(Counter):
    """The env that is seeded with 2 calls `how` in the method `where`."""

    def __init__(self, where, how):
        super().__init__()
        self.where, self.how = where, how

    def reach(self, place):
        if place == self.where and self.np_random_seed == 2:
            self.how()

    def step(self, action):
        self.reach("step")
        return super().step(action)

    def save_state(self):
        self.reach("save_state")
        return {}

    def load_state(self, state):
        pass


@pytest.mark.parametrize(
    ("where", "how", "n_workers", "line"),
    [
        ("step", partial(sys.exit, 0), 4, "env 2 died with exit code 0 in step"),
        ("step", partial(os._exit, 0), 2, "envs 2 to 3 died with exit code 0 in step"),
        ("save_state", partial(os._exit, 3), 4, "env 2 died with exit code 3 in save_state"),
    ],
)
def test_a_worker_that_dies_is_named_in_one_line(where, how, n_workers, line):
    with opened(partial(Leaves, where, how), 4, n_workers=n_workers) as driver:
        with pytest.raises(WorkerDiedError) as raised:
            play(driver, 1), driver.save_state()
        assert str(raised.value) == f"Leaves: the process of {line}"


class TwoPartError(Exception):
    def __init__(self, what, why):
        super().__init__(f"{what} because {why}")


@pytest.mark.parametrize(
    ("error", "kind", "message"),
    [
        (ConnectionResetError("no simulator"), ConnectionResetError, "^no simulator$"),
        (TwoPartError("it broke", "of this"), RuntimeError, "TwoPartError: it broke because"),
    ],
)
def test_an_envs_exception_comes_with_its_own_traceback(error, kind, message):
    def fail():
        raise error

    with opened(partial(Leaves, "step", fail), 4, n_workers=2) as driver:
        with pytest.raises(kind, match=message) as raised:
            play(driver, 1)
        assert 'self.reach("step")' in str(raised.value.__cause__)


def test_a_step_that_hangs_can_be_interrupted_and_the_other_envs_are_closed(tmp_path):
    class Hangs(Leaves):
        def close(self):
            (tmp_path / str(self.np_random_seed)).touch()

    with opened(partial(Hangs, "step", partial(time.sleep, 600)), 3, async_envs=True) as driver:
        driver.reset(0)
        threading.Timer(0.1, _thread.interrupt_main).start()
        with pytest.raises(KeyboardInterrupt):
            driver.step(np.zeros((3, 1), np.float32))
    assert [(tmp_path / seed).exists() for seed in "012"] == [True, True, False]


HANGING = """
import time
from driving import opened, play
from toy_envs import Counter

class Hangs(Counter):
    def step(self, action):
        if self.np_random_seed == 1:
            print("hanging", flush=True)
            time.sleep(600)
        return super().step(action)

with opened(Hangs, n_workers=2) as driver:
    play(driver, 1)
"""


def test_a_killed_parent_leaves_no_worker_and_no_named_memory():
    with started(sys.executable, "-c", HANGING) as process:
        assert process.stdout.readline() == "hanging\n"
        workers = psutil.Process(process.pid).children()
        maps = Path(f"/proc/{workers[0].pid}/maps").read_text().splitlines()
        process.kill()
        process.communicate(timeout=60)  # the workers hold its output open while they live
    shared = [line for line in maps if " rw-s " in line]
    assert len(workers) == 3  # with their watchdog
    assert shared
    assert all(line.endswith("(deleted)") for line in shared)


def test_an_env_in_a_worker_may_start_processes_and_terminate_them():
    class Simulated(Sampled):
        def step(self, action):
            simulator = psutil.Popen(["sleep", "600"])
            simulator.terminate()
            helper = multiprocessing.Process(target=os._exit, args=(5,))
            helper.start()
            helper.join()
            return self.observation, 100 * helper.exitcode + simulator.wait(10), True, False, {}

    with opened(partial(Simulated, *[spaces.Discrete(2)] * 2), 1, n_workers=1) as driver:
        assert play(driver, 1)[0]["rewards"].tolist() == [500 - 15]
