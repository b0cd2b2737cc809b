"""A new interface is one adapter and one line in the list. This adds one, as CONTRIBUTING says."""

import numpy as np
import pytest
from gymnasium import spaces

import trustclip as tc
from trustclip.envs.adapters.base import Adapter
from trustclip.envs.drivers import Driver
from trustclip.envs.sources.making import ADAPTERS


class Coins:
    """A batched simulator that shares no method with Gymnasium. It pays for naming the side up."""

    def __init__(self, num_envs):
        self.num_envs, self.closed = num_envs, False

    def toss(self, rng):
        self.sides = rng.integers(0, 2, self.num_envs)

    def close(self):
        self.closed = True


class CoinsAdapter(Adapter):
    is_batch = True

    @staticmethod
    def accepts(thing):
        return isinstance(thing, Coins)

    @staticmethod
    def make(env_id, n_envs, kwargs):
        return Coins(n_envs) if env_id == "coins/Fair" else None

    def spaces(self):
        return spaces.Box(-1, 1, (1,)), spaces.Discrete(2)

    def driver(self, envs, config):
        return CoinsDriver(self.env, config)


class CoinsDriver(Driver):
    def __init__(self, coins, config):
        super().__init__(coins.num_envs, config.encoder, config.codec)
        self.coins = coins

    def reset(self, seed):
        self.rng = np.random.default_rng(seed)
        self.toss()

    def step(self, actions):
        self.rewards[:], self.terminated[:] = actions[:, 0] == self.coins.sides, True
        self.toss()

    def toss(self):
        self.coins.toss(self.rng)
        self.observations[:, 0] = 2 * self.coins.sides - 1


@pytest.fixture
def listed():
    ADAPTERS.insert(0, CoinsAdapter)
    yield
    ADAPTERS.remove(CoinsAdapter)


@pytest.mark.parametrize("env", ["coins/Fair", lambda: Coins(8), Coins(8)])
def test_a_listed_adapter_trains_from_an_id_a_function_or_a_ready_env(listed, env):
    agent = tc.PPO(env, tc.PPOConfig(n_envs=8, n_steps=16, learning_rate=0.01), seed=0)
    agent.learn(1280)
    assert agent.evaluate(20).mean_return == 1
    agent.close()
    assert not getattr(env, "closed", False)


def test_an_interface_with_no_adapter_is_refused():
    with pytest.raises(ValueError, match="the env function gave Coins"):
        tc.PPO(lambda: Coins(8))
