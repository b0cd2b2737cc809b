"""A Dict's keys, and agents' names, come back from a checkpoint or are refused before training."""

import enum
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from toy_envs import Sampled
from toy_games import Shifts

import trustclip as tc

Side = enum.Enum("Side", "LEFT RIGHT")
Level = enum.IntEnum("Level", "LOW HIGH")
Word = enum.StrEnum("Word", "YES NO")
POINT, CHOICE = spaces.Box(-1, 1, (1,)), spaces.Discrete(5)
CONFIG = tc.PPOConfig(n_steps=8, n_epochs=1)


def keyed(keys, space):
    return spaces.Dict([(key, space) for key in keys])


@pytest.mark.parametrize(
    "keys", [[(0, 1), ("arm", (2, 3))], [2, 1], [np.int64(1), None], [*Level], [*Word]], ids=str
)
@pytest.mark.filterwarnings("ignore:.*episodes restart")
def test_keys_come_back(keys, tmp_path):
    make = partial(Sampled, keyed(keys, POINT), keyed(keys, CHOICE), lambda *_: 0.0)
    agent = tc.PPO(make, CONFIG).learn(8)
    agent.save(tmp_path / "agent")
    loaded = tc.PPO.load(tmp_path / "agent", env=make)
    observation = dict(zip(keys, ([0.5], [-1.0]), strict=True))
    assert loaded.predict(observation) == agent.predict(observation)
    assert list(loaded.predict(observation)) == keys
    assert loaded.learn(8).steps == 16


@pytest.mark.parametrize("key", [Side.LEFT, b"bytes", frozenset(), (1, Side.LEFT)], ids=str)
@pytest.mark.parametrize("role", ["observation", "action"])
def test_a_key_that_no_file_can_hold_is_refused_at_once(key, role):
    odd = spaces.Dict(outer=keyed([key], POINT))
    env = Sampled(odd, CHOICE) if role == "observation" else Sampled(POINT, odd)
    with pytest.raises(ValueError, match=f"the {role} space has the key .*: use text"):
        tc.PPO(env)


@pytest.mark.parametrize("names", [(0, 1), (("red", 0), ("red", 1)), tuple(Side)], ids=str)
def test_agents_may_have_any_names(names, tmp_path):
    class Named(Shifts):
        possible_agents = names

        def __init__(self):
            super().__init__()
            self.shifts = dict(zip(names, self.shifts.values(), strict=True))

        def _each(self, agents, value):
            return {agent: value(agent) for agent in agents}

        def _call_roll(self):
            self.agents = [name for name in names if self.time < self.shifts[name][1]]

    agent = tc.PPO(Named, CONFIG.replace(agent_index=True)).learn(8)
    agent.save(tmp_path / "agent")
    loaded = tc.PPO.load(tmp_path / "agent", env=Named)
    found, expected = (x.predict_batch([[0, 1]] * 2, agents=names) for x in (loaded, agent))
    np.testing.assert_equal(found.values, expected.values)
    assert loaded.learn(8).steps == agent.learn(8).steps
