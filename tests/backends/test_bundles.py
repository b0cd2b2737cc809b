"""Bundles: misuse is an error, exceptions cross threads, and the loop also runs as plain Python."""

import importlib
import sys
import threading
from functools import partial
from unittest import mock

import numpy as np
import pytest
from crowded import thread_count
from gymnasium import spaces
from numba.core import types
from numba.core.errors import TypingError
from processes import ROOT, run
from toy_envs import FindTheSquare, Sampled
from toy_games import Shifts

import trustclip as tc
from trustclip.backends.cpu.jit import kernel
from trustclip.backends.cpu.loops import bundles, team
from trustclip.backends.cpu.loops.bundles import Bundle, compiled
from trustclip.backends.cpu.loops.calls import Routine, Task, no_task
from trustclip.backends.cpu.loops.copying import copy, take_rows
from trustclip.backends.tensors import Array
from trustclip.policies.layers import network
from trustclip.policies.layers.dense import stacked


class Tally(Bundle):
    counts: Array
    options: tuple[float, ...]
    total: float
    calls: int
    then: Task

    def __init__(self, then=lambda row: None):
        self.counts, self.options, self.then = np.zeros((2, 3), np.int32), (1.0, 2.0), then

    @compiled
    def add(self, row: int, column: int) -> None:
        self.counts[row, column] += 1
        self.total += 0.5
        self.then(row)


class Outer(Bundle):
    inner: Tally
    tasks: list[Task]

    def __init__(self, inner, *tasks):
        self.inner, self.tasks = inner, list(tasks)

    @compiled
    def run(self, number: int) -> None:
        for at in range(len(self.tasks)):
            self.tasks[at](number)


def test_python_and_kernels_share_a_bundle_and_its_exceptions():
    seen = []
    tally = Tally(seen.append)
    tally.add(1, 2)
    assert (tally.counts.tolist(), tally.total, seen) == ([[0, 0, 0], [0, 0, 1]], 0.5, [1])
    tally.then = {}.__getitem__
    with pytest.raises(KeyError):
        tally.add(0, 0)


def test_a_method_cannot_run_until_every_field_is_set():
    with pytest.raises(AttributeError, match="no value for counts, options, then"):
        Tally.__new__(Tally).add(0, 0)


@pytest.mark.parametrize(
    ("name", "value", "problem"),
    [
        ("counts", np.zeros((2, 3)), "must stay"),
        ("counts", np.zeros((3, 2), np.int32).T, "contiguous"),
        ("counts", np.zeros((1,) * 8, np.int32), "7 axes"),
        ("options", (1.0,) * 9, "8 numbers"),
        ("options", (1.0,) * 3, "must stay"),
        ("options", (5.0, "text"), "text"),
        ("calls", 1.5, "whole number"),
        ("then", 3, "cannot hold"),
        ("then", [np.zeros((1, 1))], "only tasks"),
    ],
)
def test_a_value_that_does_not_fit_is_refused_and_changes_nothing(name, value, problem):
    tally = Tally()
    before = tally._ints.tolist()
    with pytest.raises((TypeError, ValueError), match=problem):
        setattr(tally, name, value)
    assert tally._ints.tolist() == before


def test_the_largest_tuple_and_array_fit_their_slots():
    tally = Tally.__new__(Tally)
    tally.total = 3.0
    tally.options, tally.counts = (7.0,) * 8, np.zeros((1,) * 7)
    assert tally._floats[Tally.options.start : Tally.total.start + 1].tolist() == [7.0] * 8 + [3.0]


def test_a_list_of_tasks_stays_alive_when_the_given_list_is_emptied():
    seen = []
    outer = Outer(Tally(), lambda number: seen.append(number))
    outer.tasks.clear()
    outer.run(4)
    assert seen == [4]


def test_a_subclass_can_replace_a_method_but_has_one_bundle_for_a_parent():
    class Doubled(Tally):
        @compiled
        def add(self, row: int, column: int) -> None:
            self.total += 2.0

    class Caller(Bundle):
        tally: Tally

        @compiled
        def run(self) -> None:
            self.tally.add(0, 0)

    caller = Caller()
    caller.tally = Doubled()
    caller.run()
    assert caller.tally.total == 2.0
    with pytest.raises(TypeError, match="only one bundle"):
        type("Both", (Tally, Outer), {})


@pytest.mark.parametrize("changed", ["array", "task", "bundle", "list", "array behind a task"])
@pytest.mark.parametrize("on_another_thread", [False, True])
def test_nothing_that_a_running_kernel_can_reach_is_replaced(changed, on_another_thread):
    inner, far, refusals = Tally(), Tally(), []
    outer = Outer(inner)
    change = {
        "array": partial(setattr, inner, "counts", inner.counts.copy()),
        "task": partial(setattr, inner, "then", no_task),
        "bundle": partial(setattr, outer, "inner", Tally()),
        "list": partial(setattr, outer, "tasks", []),
        "array behind a task": partial(setattr, far, "counts", far.counts.copy()),
    }[changed]

    def try_change():
        try:
            change()
        except RuntimeError as error:
            refusals.append(str(error))

    def try_on_a_thread():
        thread = threading.Thread(target=try_change)
        thread.start()
        thread.join()

    outer.tasks = [
        Outer(far).run,
        lambda _: try_on_a_thread() if on_another_thread else try_change(),
    ]
    outer.run(0)
    change()
    assert len(refusals) == 1
    assert "cannot be replaced while" in refusals[0]


def test_a_callback_may_change_numbers_contents_and_other_bundles():
    def change(row):
        tally.total, tally.options = 5.0, (3.0, 4.0)
        tally.counts += 1
        other.counts = np.ones((1, 1), np.int32)

    tally, other = Tally(change), Tally()
    tally.add(0, 0)
    assert (tally.total, tally.options, tally.counts.sum()) == (5.0, (3.0, 4.0), 7)
    assert other.counts.tolist() == [[1]]


@pytest.mark.parametrize("numbers", [(), (1,), (1, 1, 1), (1, 0.5), (np.float32(1), 1)])
def test_python_must_give_a_task_its_whole_numbers(numbers):
    tally = Tally()
    with pytest.raises(TypeError):
        tally.add(*numbers)
    assert tally.total == 0


def test_a_kernel_must_give_a_task_as_many_numbers_as_it_takes():
    class Idle(Bundle):
        @compiled
        def run(self) -> None:
            pass

    for task in Tally().add, Idle().run:
        with pytest.raises(TypeError, match="wrong number of arguments, 1"):
            Outer(Tally(), task).run(0)


@kernel
def negated(number):
    return -number


def float_to_task(self):
    self.task(0.5)


def float_to_routine(self):
    self.routine(0.5)


def returning(self):
    return 1.0, 2.0, 3.0


@pytest.mark.parametrize(
    ("method", "problem"),
    [
        (float_to_task, "takes whole numbers"),
        (float_to_routine, r"parameters \(float64\)"),
        (returning, "return nothing"),
    ],
)
def test_a_method_that_would_lose_a_value_is_refused(method, problem):
    class Lossy(Bundle):
        task: Task
        routine: Routine
        run = compiled(method)

    lossy = Lossy()
    lossy.task, lossy.routine = no_task, Routine.of(negated, types.int64)
    with pytest.raises((TypeError, TypingError), match=problem):
        lossy.run()


@kernel
def copy_and_take(target, source, rows):
    copy(target[0], source[0])
    take_rows(target, source, rows)


@pytest.mark.parametrize("shape", [(2, 2), (1, 3)])
def test_a_copy_into_too_short_a_target_is_refused(shape):
    memory = np.zeros(8)
    target = memory[: np.prod(shape)].reshape(shape)
    with pytest.raises(ValueError, match="too short"):
        copy_and_take(target, np.ones((2, 3)), np.arange(2))
    assert not memory[target.size :].any()


def masked_mixed_actions():
    actions = spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(2), spaces.Box(-1, 1, (2,))])
    env = Sampled(spaces.Box(-1, 1, (3,)), actions, lambda seen, action: seen[0] * action[2][0])
    env.action_masks = lambda: np.array([1, 0, 1, 1, 1, 0, 1], bool)
    return env


SMALL = tc.PPOConfig(n_envs=2, n_steps=24, batch_size=20, n_epochs=2, net_arch=[8], normalize=True)
LSTM = {"policy": "lstm", "lstm_hidden_size": 6, "chunk_length": 5}
RUNS = [
    ("trustclip/CartPole-v1", {"frame_stack": 2, "target_kl": 0.1}),
    ("trustclip/Pendulum-v1", {"use_sde": True, "clip_range_vf": 0.01, "desired_kl": 0.01}),
    ("trustclip/CartPole-v1", {"n_envs": 22, "batch_size": 512, "n_epochs": 1}),  # two shards
    (masked_mixed_actions, {"ent_coef": 0.01, "vf_coef": 0.3, "desired_kl": 0.01}),
    (Shifts, {"critic_state": True, **LSTM}),
    (FindTheSquare, {"normalize": False, "enable_critic_lstm": False, **LSTM}),
]


def trained(env, settings):
    logged = []
    agent = tc.PPO(env, SMALL.replace(**settings)).learn(96, logged.append)
    times = {"seconds": 0, "steps_per_second": 0}
    return agent.core.training.save_state()["policy"], [each._asdict() | times for each in logged]


def all_runs():
    """Between them, these must reach every compiled method."""
    results = [trained(*each) for each in RUNS]
    # No built-in network has an activation outside a stack, but one beside a new layer would.
    with mock.patch.object(network, "stacked", lambda layers: [stacked([x])[0] for x in layers]):
        return [*results, trained(*RUNS[0])]


def compiled_methods():
    for file in (ROOT / "src").rglob("*.py"):
        if "@compiled" in file.read_text("utf-8"):
            name = ".".join(file.relative_to(ROOT / "src").with_suffix("").parts)
            for owner in vars(importlib.import_module(name)).values():
                if isinstance(owner, type) and issubclass(owner, Bundle):
                    slots = vars(owner).values()
                    yield from (x.function.__code__ for x in slots if hasattr(x, "function"))


def test_every_compiled_method_runs_as_python_and_gives_the_same_run(monkeypatch):
    expected, called = all_runs(), set()
    monkeypatch.setattr(bundles, "INTERPRETED", True)
    monkeypatch.setattr(team, "INTERPRETED", True)
    sys.setprofile(lambda frame, *_: called.add(frame.f_code))
    try:
        found = all_runs()
        with thread_count(2):  # training leaves its team asleep
            helpers = team.Team()
        tc.PPO("trustclip/CartPole-v1").evaluate(1)
        helpers._serve(1)
        helpers.n_awake[0] = 2
        team.all_of([dict, dict], helpers)()
    finally:
        sys.setprofile(None)
    np.testing.assert_equal(found, expected)
    methods = set(compiled_methods())
    assert len(methods) > 20
    assert [code.co_qualname for code in methods - called] == []


def test_pdb_stops_in_a_compiled_method():
    code = """
import io, pdb, sys, trustclip as tc
from trustclip.backends.cpu.loops.heartbeat import Heartbeat
method = Heartbeat.tick.function.__code__
commands = f"tbreak {method.co_filename}:{method.co_firstlineno + 2}\\nc\\np type(self)\\nc\\n"
agent = tc.PPO("trustclip/CartPole-v1", tc.PPOConfig(n_steps=8))
pdb.Pdb(stdin=io.StringIO(commands), stdout=sys.stdout, readrc=False).runcall(agent.learn, 8)
"""
    finished = run(sys.executable, "-c", code, TRUSTCLIP_INTERPRET="1")
    assert finished.returncode == 0, finished.stderr
    assert "heartbeat.Heartbeat'>" in finished.stdout


def test_numba_disable_jit_gets_a_line_that_names_the_way():
    code = "import trustclip as tc; tc.PPO('CartPole-v1')"
    last_line = run(sys.executable, "-c", code, NUMBA_DISABLE_JIT="1").stderr.splitlines()[-1]
    assert "UsageError" in last_line
    assert "TRUSTCLIP_INTERPRET=1" in last_line
