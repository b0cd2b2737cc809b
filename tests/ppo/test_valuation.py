"""Values that are found after a rollout are those that each step would have found."""

import numpy as np
import pytest
from crowded import thread_count

import trustclip as tc


@pytest.mark.parametrize("n_threads", [1, 2, 3])
def test_each_row_gets_the_value_that_it_has_alone(n_threads):
    """There are more blocks than tickets, and the last block is short."""
    config = tc.PPOConfig(n_envs=7, n_steps=500, n_epochs=1, normalize=True, frame_stack=2)
    with thread_count(n_threads):
        agent = tc.PPO("trustclip/Pendulum-v1", config).learn(1)
    collector, runner = agent.core.training.envs.collector, agent.core.trainer.policy.runner(1)
    rows = collector.collect().rows
    assert collector._valuation._n_threads == n_threads

    expected = []
    for inputs in rows.inputs:
        runner.batch.inputs[0] = inputs
        runner.run()
        expected.append(runner.values[0])
    np.testing.assert_array_equal(rows.values, expected)
