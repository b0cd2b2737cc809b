"""An error in the user's own code, during a load or a resume, is never blamed on the checkpoint."""

import sys

import gymnasium as gym
import pytest
import table_envs
import torch
from toy_envs import Reaching

import trustclip as tc
from trustclip.errors import needs_traceback

TINY = {"steps": 8, "n_steps": 8, "batch_size": 8, "n_epochs": 1, "eval_episodes": 0}
HERE = "test_users_errors"
FAULTS = {}
"""What to raise, by place."""


def passing(place):
    if place in FAULTS:
        raise FAULTS[place]("a slip of the user's")


class Network(torch.nn.Linear):
    def forward(self, inputs):
        passing("forward")
        return super().forward(inputs)

    def _load_from_state_dict(self, *arguments):
        passing("load_state_dict")
        super()._load_from_state_dict(*arguments)


def network(shape, n_outputs):
    passing("function")
    return Network(*shape, 4)


class Env(Reaching):
    def __init__(self):
        passing("constructor")
        super().__init__()

    def load_state(self, state):
        passing("load_state")
        super().load_state(state)


class Wrapper(gym.Wrapper):
    def __init__(self, env):
        passing("wrapper")
        super().__init__(env)

    def save_state(self):
        return {}

    def load_state(self, state):
        passing("wrapper's load_state")


class Batch(gym.vector.VectorWrapper):
    def __init__(self):
        super().__init__(table_envs.vector("discrete"))

    def save_state(self):
        return {}

    def load_state(self, state):
        passing("load_state")


class Game(table_envs.Pair):
    """It cannot save its state, so a resumed run plays its moves again."""

    def __init__(self):
        super().__init__("discrete")

    def step(self, actions):
        passing("step")
        return super().step(actions)


WITH_POLICY = {"policy": f"{HERE}:network"}
WRAPPED = {"env_wrapper": [f"{HERE}:Wrapper"]}


@pytest.mark.parametrize("kind", [KeyError, FileNotFoundError])
@pytest.mark.parametrize(
    ("place", "env", "settings"),
    [
        ("function", Env, WITH_POLICY),
        ("forward", Env, WITH_POLICY),
        ("load_state_dict", Env, WITH_POLICY),
        ("constructor", Env, {}),
        ("wrapper", Env, WRAPPED),
        ("wrapper's load_state", Env, WRAPPED),
        ("load_state", Env, {}),
        ("load_state", Env, {"n_workers": 1}),
        ("load_state", Batch, {}),
        ("step", Game, {"n_steps": 3, "batch_size": 6, "steps": 1}),
    ],
)
def test_the_users_error_comes_through_and_the_run_survives(
    tmp_path, monkeypatch, place, env, settings, kind
):
    run = tc.train(env, out=tmp_path, preset=False, **TINY | settings)
    with monkeypatch.context() as patch:
        patch.setitem(FAULTS, place, kind)
        with pytest.raises(kind, match="a slip of the user's") as caught:
            run.resume(env, steps=40)
    assert needs_traceback(caught.value)
    assert run.resume(env, steps=40).agent.steps >= 40  # with no warning that episodes restart


@pytest.mark.parametrize("kind", [TypeError, ValueError, AttributeError, KeyError])
def test_so_does_an_error_in_importing_a_module(tmp_path, monkeypatch, kind):
    monkeypatch.syspath_prepend(tmp_path)
    (module := tmp_path / "slipping.py").write_text(f"from {HERE} import network")
    tc.PPO(Env, tc.PPOConfig(policy="slipping:network")).save(tmp_path / "agent")
    del sys.modules["slipping"]
    module.write_text(f"raise {kind.__name__}('a slip in the module')")
    with pytest.raises(kind, match="a slip in the module") as caught:
        tc.PPO.load(tmp_path / "agent", allow_import=True)
    assert type(caught.value) is kind
