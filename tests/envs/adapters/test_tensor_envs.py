"""An env that gives torch tensors trains to the same weights as its twin that gives arrays."""

import cProfile
import functools
import pstats

import gymnasium as gym
import numpy as np
import pytest
import safetensors.numpy
import torch
from gymnasium import spaces
from toy_games import Nim, Shifts

import trustclip as tc

BOX = spaces.Box(-1, 1, (3,))
SPACES = {
    "box": BOX,
    "discrete": spaces.Discrete(5),
    "image": spaces.Box(0, 255, (8, 8, 3), np.uint8),
    "dict": spaces.Dict(
        a=BOX, b=spaces.Tuple([spaces.MultiBinary(2), spaces.MultiDiscrete([2, 3])])
    ),
}


def tensors(value, requires_grad):
    """Every number and array in `value` as a tensor. Masks become floats, to have a gradient."""
    if isinstance(value, dict):
        value = {key: 1.0 * x if key == "action_mask" else x for key, x in value.items()}
        return {key: tensors(each, requires_grad) for key, each in value.items()}
    if isinstance(value, tuple):
        return tuple(tensors(each, requires_grad) for each in value)
    tensor = torch.tensor(np.asarray(value))
    return tensor.requires_grad_(requires_grad and tensor.is_floating_point())


@pytest.fixture(params=[False, True], ids=["plain", "requires_grad"])
def convert(request):
    return functools.partial(tensors, requires_grad=request.param)


def giving(convert, make_env, *methods):
    """A function that makes the env, with the results of `methods` converted."""

    def call(method, *arguments, **options):
        return convert(method(*arguments, **options))

    def make():
        env = make_env()
        for name in methods:
            setattr(env, name, functools.partial(call, getattr(env, name)))
        return env

    return make


class Noise(gym.Env):
    """Everything but the action's effect on the reward is random, and so is how episodes end."""

    action_space = spaces.Discrete(3)

    def __init__(self, space=BOX):
        self.observation_space = space

    def _observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        mask = np.arange(3) != self.np_random.integers(3)
        return self.observation_space.sample(), {"action_mask": mask, "is_success": float(mask[0])}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe()

    def step(self, action):
        observation, info = self._observe()
        terminated, truncated = self.np_random.random(2) < 0.15
        return observation, action + self.np_random.random(), terminated, truncated, info


@pytest.fixture
def assert_trains_alike(convert, tmp_path):
    def trained(make_env, settings):
        config = tc.PPOConfig(**{"n_envs": 2, "n_steps": 16, "n_epochs": 1} | settings)
        agent = tc.PPO(make_env, config).learn(64)
        agent.save(tmp_path / "agent.safetensors")
        saved = safetensors.numpy.load_file(tmp_path / "agent.safetensors")
        returns = agent.evaluate(3).mean_return
        agent.close()
        weights = {name: each for name, each in saved.items() if name.startswith("policy/")}
        assert weights
        return weights, returns

    def check(make_env, methods=("reset", "step"), **settings):
        found = trained(giving(convert, make_env, *methods), settings)
        np.testing.assert_equal(found, trained(make_env, settings))

    return check


@pytest.mark.parametrize("space", SPACES)
def test_a_gymnasium_env(assert_trains_alike, space):
    assert_trains_alike(functools.partial(Noise, SPACES[space]))


def test_an_env_in_workers(assert_trains_alike):
    assert_trains_alike(Noise, n_workers=2)


@pytest.mark.parametrize("space", ["box", "dict"])
def test_a_vector_env(assert_trains_alike, space):
    def make_env():
        # Without the wrapper, the single envs would be taken out and stepped one by one.
        envs = gym.vector.SyncVectorEnv([functools.partial(Noise, SPACES[space])] * 2)
        return gym.vector.VectorWrapper(envs)

    assert_trains_alike(make_env)


def test_a_game_of_turns(assert_trains_alike):
    assert_trains_alike(Nim, ("last", "state"), critic_state=True)


def test_a_parallel_game(assert_trains_alike):
    make_env = functools.partial(Shifts, truncates=True)
    assert_trains_alike(make_env, ("reset", "step", "state"), critic_state=True)


@pytest.mark.parametrize("space", SPACES)
def test_an_agent_acts_on_tensors_as_on_arrays(convert, space):
    agent = tc.PPO(functools.partial(Noise, SPACES[space]))
    batched = gym.vector.utils.batch_space(SPACES[space], 4)
    batched.seed(0)
    batch, masks = batched.sample(), np.float32([[1, 0, 1], [0, 1, 1], [1, 1, 0], [0, 0, 1]])
    expected = agent.predict_batch(batch, action_masks=masks)
    found = agent.predict_batch(convert(batch), action_masks=convert(masks))
    np.testing.assert_equal(vars(found), vars(expected))

    first = next(iter(gym.vector.utils.iterate(batched, batch)))
    assert agent.predict(convert(first), action_mask=convert(masks[0])) == expected.actions[0]
    player = agent.player(n_envs=4)
    player.reset(convert(masks[:, 0]))
    np.testing.assert_equal(player(convert(batch), convert(masks)), expected.actions)
    np.testing.assert_equal(agent.explain(convert(first)).relevance, agent.explain(first).relevance)


def test_a_tensor_out_of_bounds_is_warned_of(convert):
    def make_env():
        return gym.wrappers.TransformObservation(Noise(), lambda x: convert(x * 0 + 7), BOX)

    with pytest.warns(UserWarning, match="the observation holds 7"):
        tc.PPO(make_env, tc.PPOConfig(n_steps=8)).learn(8)


class Batch(gym.vector.VectorEnv):
    """A simulator of tensors, with a Dict, masks, final observations and recorded episodes."""

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}  # noqa: RUF012
    single_observation_space = spaces.Dict(age=spaces.Discrete(6), x=BOX)
    single_action_space = spaces.Discrete(3)

    def __init__(self, num_envs, read_actions):
        self.num_envs, self.read_actions, self.kinds = num_envs, read_actions, set()

    def _observe(self):
        return {
            "age": self.ages.clone(),
            "x": torch.ones(self.num_envs, 3) / (1 + self.ages[:, None]),
        }

    def _masks(self):
        return {"action_mask": torch.arange(3) != self.ages[:, None] % 3}

    def reset(self, *, seed=None, options=None):
        self.ages = torch.zeros(self.num_envs, dtype=torch.long)
        return self._observe(), self._masks()

    def step(self, actions):
        illegal = self.ages % 3
        self.ages += 1
        assert (self.read_actions(actions) != illegal).all()
        self.kinds.add(type(actions))
        ended = self.ages == 2 + torch.arange(self.num_envs) % 4
        record = {"r": 10.0 * self.ages, "l": self.ages.clone()}
        info = {"final_obs": self._observe(), "episode": record, "age": self.ages.clone()}
        self.ages[ended] = 0
        return (
            self._observe(),
            torch.ones(self.num_envs),
            ended & False,
            ended,
            info | self._masks(),
        )


@pytest.mark.parametrize("read_actions", [torch.as_tensor, torch.clone])
def test_a_simulator_that_gives_tensors_gets_tensors(read_actions):
    env = Batch(4, read_actions)
    agent = tc.PPO(env, tc.PPOConfig(n_steps=6, info_keys=["age"])).learn(24)
    assert env.kinds == {torch.Tensor}
    driver = agent.core.training.envs.batch.driver
    assert driver.final_observations[:, :6].argmax(axis=1).tolist() == [2, 3, 4, 5]
    ages = agent.core.trainer.rollout.inputs[..., :6].argmax(axis=2)
    np.testing.assert_array_equal(ages, np.arange(6)[:, None] % [2, 3, 4, 5])
    evaluation = agent.evaluate(4)
    assert evaluation.returns.tolist() == [20, 30, 40, 50]
    assert evaluation.info["age"].tolist() == [2, 3, 4, 5]


def test_a_simulator_that_rejects_them_is_not_tried_again():
    env = Batch(4, torch.from_numpy)
    with pytest.raises(TypeError, match=r"expected np\.ndarray"):
        tc.PPO(env, tc.PPOConfig(n_steps=6)).learn(24)
    assert env.ages.tolist() == [1] * 4


def test_a_step_takes_no_more_python_for_more_envs():
    def n_calls(n_envs):
        agent = tc.PPO(Batch(n_envs, torch.clone), tc.PPOConfig(n_steps=6, info_keys=["age"]))
        envs = agent.learn(1).core.training.envs.batch
        with cProfile.Profile() as profile:
            for _ in range(6):
                envs.actions[:, 0] = (envs.driver.env.ages + 1) % 3
                envs.step()
        return pstats.Stats(profile).total_calls

    assert n_calls(8) == n_calls(256)
