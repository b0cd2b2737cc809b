"""Checkpoints that are very large, or claim to be."""

import json

import pytest
import safetensors.numpy
from toy_envs import Reaching

import trustclip as tc
from trustclip.checkpoints import files as checkpoint


def repeat_a_tensor(state):
    state["extra"] = [state["observation_space"]["low"]] * 30_000


@pytest.mark.parametrize(
    "tamper",
    [
        repeat_a_tensor,
        lambda state: state["config"].update(net_arch=[8000, 8000]),
        lambda state: state["config"].update(net_arch=[1] * 30_000),
        lambda state: state["config"].update(frame_stack=10**8),
        lambda state: state["action_space"].update(n=10**30),
        lambda state: state["action_space"].update(n=10**8),
        lambda state: state.update(observation_space={"kind": "Discrete", "n": 10**9, "start": 0}),
        lambda state: state.update(observation_space={"kind": "MultiBinary", "shape": [10**9]}),
        lambda state: state["progress"].update(steps=10**400),
        lambda state: state["progress"].update(iteration="many"),
    ],
)
def test_a_claim_that_the_file_does_not_back_is_refused(tmp_path, tamper):
    tc.PPO("CartPole-v1").save(path := tmp_path / "agent")
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    tamper(state := json.loads(metadata["state"]))
    tensors = safetensors.numpy.load(path.read_bytes())
    # As version 2, since the checksum would give it away.
    metadata = {"format": "trustclip", "format_version": "2", "state": json.dumps(state)}
    path.write_bytes(safetensors.numpy.save(tensors, metadata))
    with pytest.raises(ValueError, match=r"damaged|does not fit|would need|1,000 layers"):
        tc.PPO.load(path)


class Chronicle(Reaching):
    def save_state(self):
        return super().save_state() | {"story": "x" * 101_000_000}


def test_env_state_that_is_too_long_for_the_header_is_stored(tmp_path):
    tc.PPO(Chronicle, tc.PPOConfig(n_steps=4)).learn(4).save(tmp_path / "agent")
    (saved,) = checkpoint.read_checkpoint(tmp_path / "agent")["ranks"][0]["envs"]["envs"]
    assert len(saved["layers"][0]["state"]["story"]) == 101_000_000
