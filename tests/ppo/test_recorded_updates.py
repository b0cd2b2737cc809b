"""Training still takes the steps that the first release took."""

import numpy as np
import pytest
from processes import TESTS
from recorded import CASES, three_updates
from safetensors.numpy import load_file

import trustclip as tc


def flat(tensors):
    return np.concatenate([tensor.ravel() for tensor in tensors.values()])


def figures(case):
    agent, history = three_updates(case)
    policy = agent.core.policy
    return {
        "weights": flat(policy.named(policy.parameters)),
        "gradients": flat(policy.named(agent.core.trainer.learner.gradients)),
        "metrics": np.array([m._replace(seconds=0, steps_per_second=0) for m in history]),
    }


@pytest.mark.parametrize("case", CASES)
def test_three_updates_give_the_recorded_gradients_and_weights(case):
    recorded, found = load_file(TESTS / "fixtures" / "updates.safetensors"), figures(case)
    for name, tolerance in ("weights", 1e-5), ("gradients", 1e-4):
        expected = recorded[f"{case}/{name}"].astype(float)
        assert np.linalg.norm(found[name] - expected) <= tolerance * np.linalg.norm(expected)
    # That release averaged over episodes, where each env now weighs the same.
    same = [name not in ("mean_return", "mean_length") for name in tc.Metrics._fields]
    metrics = found["metrics"][:, same], recorded[f"{case}/metrics"][:, same]
    np.testing.assert_allclose(*metrics, rtol=1e-4, atol=1e-6)
