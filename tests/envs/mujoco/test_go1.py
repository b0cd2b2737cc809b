"""examples/go1.py. `benchmarks/mujoco_tasks.py` holds it to its score."""

import importlib

import numpy as np
import pytest

import trustclip as tc


@pytest.fixture
def go1():
    for module in "mujoco.batch", "envpool_assets_mujoco_large", "onnxruntime":
        pytest.importorskip(module)
    return importlib.import_module("go1")


def test_the_exported_policy_moves_a_plain_simulation_as_the_agent_moves_the_task(go1):
    command = np.array([0.5, 0.1, -0.3])

    class Nominal(go1.Go1):
        def reset(self, envs):
            self.stick[envs], self.command[envs], self.action[envs] = command, 0, 0

    agent = tc.PPO(go1.Go1, go1.CONFIG.replace(n_envs=8)).learn(512)
    agent.export("policy.onnx")
    envs, speeds = Nominal.make_vec(1), []
    observations, _ = envs.reset(seed=0)
    for _ in range(10):
        observations, *_ = envs.step(agent.predict_batch(observations).actions)
        speeds.append(observations["policy"][0, [0, 1, 5]])
    assert agent.config.actor_keys == ("policy",)
    walked = go1.walk("policy.onnx", command, seconds=0.19)
    np.testing.assert_allclose(walked, np.mean(speeds, axis=0), atol=1e-5)


@pytest.mark.slow
def test_it_learns_to_follow_a_command(go1):
    run, misses = go1.main(progress=False)
    assert run.metrics["eval_info/mean:velocity_error"][-1] < 0.10
    assert misses.max() < 0.2
