"""The compiled rollout and update: their threads, their signals, and what a failure leaves."""

import copy
import signal
import sys
import time

import numpy as np
import pytest
import torch
from processes import python, started

import trustclip as tc
from trustclip.ppo.ranks import Ranks

SMALL = tc.PPOConfig(n_envs=2, n_steps=64, n_epochs=2, normalize=True)


def test_an_iteration_enters_python_far_less_often_than_it_steps():
    agent, calls = tc.PPO("trustclip/Pendulum-v1", tc.PPOConfig(n_steps=8192)).learn(1), []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        agent.learn(1)
    finally:
        sys.setprofile(None)
    assert len(calls) < 640  # of 8,192 steps and 1,280 minibatches


def test_training_works_in_a_thread_that_outlives_the_main_one():
    code = """
import threading, trustclip as tc
def train():
    threading.main_thread().join()
    print(tc.PPO("trustclip/CartPole-v1", tc.PPOConfig(n_steps=256)).learn(512).steps)
threading.Thread(target=train).start()
"""
    assert python(code).strip() == "512"


@pytest.mark.parametrize("settings", ["n_epochs=40_000, n_steps=64", "n_steps=400_000"])
def test_ctrl_c_comes_out_of_a_long_compiled_call(settings):
    code = f"""
import sys, traceback, trustclip as tc
tc.PPO("trustclip/CartPole-v1", tc.PPOConfig(n_steps=8)).learn(8)
agent = tc.PPO("trustclip/CartPole-v1", tc.PPOConfig(net_arch=[1024, 1024], {settings}))
before = agent.core.policy.parameters.copy()
print("ready", flush=True)
try:
    agent.learn(1)
except KeyboardInterrupt:
    is_unchanged = (agent.core.policy.parameters == before).all()
    print("_plan_next_beat" in traceback.format_exc(), is_unchanged)
"""
    with started(sys.executable, "-c", code) as process:
        assert process.stdout.readline() == "ready\n"
        time.sleep(1.5)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=30)[0] == "True True\n"


class FailingRanks(Ranks):
    """Takes the place of a second rank, which is lost in the middle of an update."""

    size, calls = 2, 0

    def average(self, tensor):
        self.calls += 1
        if self.calls == 7:
            raise ConnectionError


@pytest.mark.parametrize("use_torch", [False, True])
@pytest.mark.parametrize("fault", ["interrupted", "diverged"])
def test_a_failed_update_leaves_the_last_finished_iteration(fault, use_torch):
    module = torch.nn.Linear(3, 8) if use_torch else None
    config = SMALL.replace(
        learning_rate=lambda left: 1e30 if fault == "diverged" and left < 1 else 0.01
    )
    agent = tc.PPO("Pendulum-v1", config, policy=module)
    agent.core.trainer.ranks = FailingRanks() if fault == "interrupted" else Ranks()
    agent.learn(1024, lambda metrics: False)

    def trained():
        state = agent.core.training.save_state()
        return [state[name] for name in ("policy", "optimizer", "normalizers", "progress")]

    before = copy.deepcopy(trained())
    with pytest.raises(ConnectionError if fault == "interrupted" else FloatingPointError):
        agent.learn()
    np.testing.assert_equal(trained(), before)


def test_actions_that_overflow_are_not_blamed_on_the_env():
    agent = tc.PPO("trustclip/Pendulum-v1", SMALL.replace(activation="relu"))
    agent.core.policy.parameters[:] *= 1e30
    with pytest.raises(FloatingPointError, match=r"diverged.*the actions are not finite"):
        agent.learn(1)
