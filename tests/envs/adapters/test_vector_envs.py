"""Vector envs that people write by hand: their resets, sizes, entries and random numbers."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from driving import weights
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

import trustclip as tc

BOX = spaces.Box(0, 9, (1,))
SAME_STEP, NEXT_STEP = AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP


class Stairs(VectorEnv):
    """Steps pay 1, 10 and 100, and then time is up. The observation is the number of steps."""

    single_observation_space, single_action_space = BOX, spaces.Discrete(2)

    def __init__(self, num_envs, mode=None, key="final_obs", same_step=True, scale=1):
        self.num_envs, self.key, self.same_step, self.scale = num_envs, key, same_step, scale
        self.metadata = {} if mode is None else {"autoreset_mode": mode}
        self.observation_space = batch_space(self.single_observation_space, num_envs)

    def observe(self):
        return np.full((self.num_envs, 1), self.scale * self.age, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.observe(), {}

    def step(self, actions):
        reward, self.age = [1.0, 10.0, 100.0, 0.0][self.age], (self.age + 1) % 4
        ended = np.full(self.num_envs, self.age == 3)
        info = {self.key: self.observe()} if self.age == 3 and self.key else {}
        if self.age == 3 and self.same_step:
            self.age = 0
        return self.observe(), np.full(self.num_envs, reward), ended & False, ended, info

    def save_state(self):
        return self.age

    def load_state(self, state):
        self.age = state


def trained(env, steps=28, **settings):
    agent, history = tc.PPO(env, tc.PPOConfig(n_steps=7, normalize=True, **settings)), []
    agent.learn(steps, history.append)
    return agent, (history[-1].mean_return, history[-1].mean_length)


@pytest.mark.parametrize("scale", [1, 0])
@pytest.mark.parametrize("key", ["final_obs", "final_observation", "terminal_observation"])
def test_a_final_observation_shows_that_an_env_has_reset(key, scale):
    agent, episodes = trained(Stairs(2, key=key, scale=scale))
    assert episodes == (111, 3)
    np.testing.assert_equal(weights(agent), weights(trained(Stairs(2, SAME_STEP, scale=scale))[0]))
    result = agent.evaluate(4)
    assert (result.returns.tolist(), result.lengths.tolist()) == ([111] * 4, [3] * 4)


@pytest.mark.parametrize(
    "mode", ["SameStep", "same_step", "AutoresetMode.SAME_STEP", NEXT_STEP, "disabled"]
)
def test_a_mode_may_be_spelled_otherwise_or_be_wrong(mode):
    agent, episodes = trained(Stairs(2, mode))
    assert episodes == (111, 3)
    np.testing.assert_equal(weights(agent), weights(trained(Stairs(2, SAME_STEP))[0]))


@pytest.mark.parametrize("mode", [None, NEXT_STEP])
@pytest.mark.parametrize("key", [None, "terminal_observation"])
def test_an_env_that_spends_a_step_on_its_reset_is_still_read_so(mode, key):
    assert trained(Stairs(2, mode, key, same_step=False))[1] == (111, 3)


@pytest.mark.parametrize("mode", [None, NEXT_STEP])
def test_an_env_that_resets_with_no_sign_of_it_is_refused(mode):
    with pytest.raises(ValueError, match=r"was no reset.*AutoresetMode.SAME_STEP"):
        trained(Stairs(2, mode, key=None))


def test_an_unknown_mode_is_refused():
    with pytest.raises(ValueError, match="autoreset_mode is 'soon'"):
        trained(Stairs(2, "soon"))


class Noisy(Stairs):
    def observe(self):
        return super().observe() + self.np_random.random((self.num_envs, 1), np.float32)


class Bonus(gym.vector.VectorWrapper):
    bonus = 0

    def step(self, actions):
        observations, rewards, *rest = self.env.step(actions)
        self.bonus += 1
        return observations, rewards + self.bonus, *rest

    def save_state(self):
        return self.bonus

    def load_state(self, state):
        self.bonus = state


@pytest.mark.parametrize("make", [partial(Noisy, 2), lambda: Bonus(Noisy(2, SAME_STEP))])
@pytest.mark.parametrize("pause", [14, 42])
def test_an_env_that_draws_from_its_np_random_resumes_exactly(make, pause, tmp_path):
    trained(make(), pause)[0].save(tmp_path / "agent")
    resumed = tc.PPO.load(tmp_path / "agent", env=make()).learn(56 - pause)
    np.testing.assert_equal(weights(resumed), weights(trained(make(), 56)[0]))


def four_by_default(num_envs=4):
    return Stairs(num_envs)


@pytest.mark.parametrize(
    ("env", "settings", "expected"),
    [
        (Stairs, {"n_envs": 16}, 16),
        (lambda n_envs: Stairs(n_envs), {"n_envs": 16}, 16),
        (four_by_default, {"n_envs": 16}, 16),
        (four_by_default, {}, 4),
        (partial(Stairs, num_envs=3), {}, 3),
        (Stairs, {"env_kwargs": {"num_envs": 5}}, 5),
    ],
)
def test_a_class_that_takes_num_envs_is_given_n_envs(env, settings, expected, tmp_path):
    run = tc.train(env, steps=1, n_steps=6, out=tmp_path, progress=False, **settings)
    assert (run.agent.config.n_envs, run.agent.steps) == (expected, 6 * expected)
    assert run.resume(env, steps=12 * expected, progress=False).agent.steps == 12 * expected
    assert set(run.agent.evaluate(20).returns) == {111}


class Groups(Stairs):
    def __init__(self, names):
        self.single_observation_space = spaces.Dict(dict.fromkeys(names, BOX))
        super().__init__(2)

    def observe(self):
        return dict.fromkeys(self.single_observation_space, super().observe())


@pytest.mark.parametrize(
    "names", [("policy", "critic"), ("actor", "critic"), ("state", "privileged_state")]
)
@pytest.mark.parametrize("is_vector", [True, False])
def test_the_actor_never_reads_an_entry_that_is_named_for_the_critic(names, is_vector):
    def single():
        space, env = Groups(names).single_observation_space, gym.make("CartPole-v1")
        return gym.wrappers.TransformObservation(env, lambda _: dict.fromkeys(names, (1,)), space)

    agent, _ = trained(Groups(names) if is_vector else single)
    assert (agent.config.actor_keys, agent.config.critic_keys) == (names[:1], names[1:])
    assert agent.predict({names[0]: [1.0]}) in (0, 1)


def test_an_entry_beside_those_two_needs_a_choice():
    names = "policy", "critic", "camera"
    with pytest.raises(ValueError, match="no network would read the entry 'camera': set actor_k"):
        trained(Groups(names))
    assert trained(Groups(names), actor_keys=["policy", "camera"])[1] == (111, 3)
    assert trained(Groups(["policy", "camera"]))[0].config.actor_keys is None
