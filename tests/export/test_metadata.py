"""What an ONNX file says of its inputs, its actions and its source."""

import json
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from toy_envs import MIXED_ACTIONS, Sampled

import trustclip as tc

onnxruntime = pytest.importorskip("onnxruntime")


def metadata_of(agent, folder):
    agent.export(folder / "policy.onnx")
    session = onnxruntime.InferenceSession(folder / "policy.onnx")
    found = {k: json.loads(x) for k, x in session.get_modelmeta().custom_metadata_map.items()}
    assert [*found["input_names"]] == [each.name for each in session.get_inputs()]
    assert [*found["action_bounds"]] == [each.name for each in session.get_outputs()]
    return found


def test_a_run_is_named_whether_it_has_just_trained_or_is_loaded(tmp_path):
    config = tc.PPOConfig(n_steps=64, feature_names=["cos", "sin", "speed"])
    options = {"steps": 64, "seed": 3, "eval_episodes": 0, "progress": False}
    run = tc.train("Pendulum-v1", config, out=tmp_path / "runs" / "swing", **options)
    for agent in run.agent, tc.PPO.load(run.folder):
        assert metadata_of(agent, tmp_path) == {
            "input_names": {"observation": ["cos", "sin", "speed"]},
            "action_bounds": {"action": {"low": [-2], "high": [2]}},
            "source": {"run": "runs/swing", "env": "Pendulum-v1", "seed": 3, "steps": 64},
        }


def test_each_part_of_nested_spaces_has_its_own(tmp_path):
    pair = spaces.Box(-1, 1, (2,))
    observations = spaces.Dict(joints=pair, gear=spaces.Discrete(3), secret=pair)
    actions = spaces.Tuple([MIXED_ACTIONS, spaces.Box(0, np.inf, (1,))])
    config = tc.PPOConfig(actor_keys=["joints", "gear"])
    found = metadata_of(tc.PPO(partial(Sampled, observations, actions), config), tmp_path)
    assert [*found["input_names"].values()] == [["joints[0]", "joints[1]"], ["gear"]]
    assert [(each["low"], each["high"]) for each in found["action_bounds"].values()] == [
        ([-1], [1]),
        ([-0.5, -0.5], [0.5, 0.5]),
        ([0, 0], [1, 1]),
        ([0, 0], [1, 3]),
        ([0], [None]),
    ]
    assert found["source"] == {"run": None, "env": None, "seed": 0, "steps": 0}
