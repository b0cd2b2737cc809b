"""No single value matters to a normaliser, and rare honest values still count."""

import copy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import trustclip as tc
from trustclip.checkpoints.files import read_checkpoint
from trustclip.envs.stepping.normalize import ObservationNormalizer, add_row

SMALL = tc.PPOConfig(n_steps=250, batch_size=250, n_epochs=1, normalize=True, net_arch=[4])
ANY_UNITS = {"norm_epsilon": 1e-20}
LARGEST = float(np.finfo(np.float32).max)
ANYTHING = spaces.Box(-np.inf, np.inf, (2,), np.float32)


def noise(step):
    return np.sin(step**2)


class Scripted(gym.Env):
    """Its reading and its reward are functions of the number of its step."""

    observation_space, action_space = ANYTHING, spaces.Discrete(2)

    def __init__(self, reading=noise, reward=noise):
        self.reading, self.reward, self.steps = reading, reward, 0

    def observe(self):
        return np.array([0.5, self.reading(self.steps)], np.float32)

    def reset(self, *, seed=None, options=None):
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        return self.observe(), float(self.reward(self.steps)), False, False, {}


def except_at(steps, value, usual=noise):
    return lambda now: value if now in steps else usual(now)


def deviations(steps=3000, config=SMALL, **script):
    """Of the reading and of the discounted return, as the agent has learned them."""
    policy = tc.PPO(partial(Scripted, **script), config).learn(steps).core.policy
    return np.array([policy.observation_normalizer.spread[1], policy.reward_normalizer.spread[0]])


@pytest.mark.parametrize("value", [-1e6, LARGEST])
@pytest.mark.parametrize("steps", [[0, 1], [2], [40], [95], [2500], range(2500, 2510)], ids=str)
@pytest.mark.parametrize("centred", [False, True])
def test_wild_readings_and_rewards_leave_the_scale(steps, value, centred):
    config, wild = SMALL.replace(center_rewards=centred, gamma=0.9), except_at(steps, value)
    found = deviations(config=config, reading=wild, reward=wild)
    # Ten values of 10 deviations, among 3,000, add a fifth to the scale.
    np.testing.assert_allclose(found, deviations(config=config), rtol=0.25)


@pytest.mark.parametrize("step", [0, 95])
@pytest.mark.parametrize(("unit", "origin"), [(1e-8, 0), (1e12, 0), (1, 1e5)])
def test_a_wild_value_is_one_in_any_units(step, unit, origin):
    wild = except_at([step, step + 1], origin - 1e4 * unit, lambda now: origin + unit * noise(now))
    config = SMALL.replace(center_rewards=True, **ANY_UNITS)
    found = deviations(config=config, reading=wild, reward=wild)
    np.testing.assert_allclose(found, unit * 0.5**0.5, rtol=0.1)


@pytest.mark.parametrize("step", [1, 95])
def test_a_wild_reward_leaves_the_scale_of_constant_ones(step):
    wild = except_at([step], 1e30, lambda _: 1)
    found = deviations(config=SMALL.replace(gamma=0.9), reward=wild)[1]
    assert 0.2 < found < 3  # the return settles at 10, from 1


def test_a_sensor_that_fails_again_and_again_leaves_the_scale():
    found = deviations(reading=except_at(range(0, 3000, 400), 1e6))[0]
    assert found == pytest.approx(0.5**0.5, rel=0.25)


@pytest.mark.parametrize("constant", [0, 9.81])
@pytest.mark.parametrize("glitch", [(), (0,), (95,)])
@pytest.mark.parametrize("unit", [1e-4, 1, 1e6])
def test_a_column_that_starts_to_vary_becomes_usable(constant, glitch, unit):
    reading = except_at(glitch, 1e30, lambda now: constant + unit * noise(now) * (now > 1000))
    found = deviations(config=SMALL.replace(**ANY_UNITS), reading=reading)[0]
    assert 0.5 * unit < found < unit


def test_a_lasting_change_of_scale_is_followed():
    found = deviations(reading=lambda now: noise(now) * (1e6 if now > 300 else 1))
    assert found[0] == pytest.approx(1e6 * np.sqrt(0.5 * 0.9), rel=0.05)


@pytest.mark.parametrize(
    ("reading", "reward"),
    [
        (except_at([2500], 1e7, lambda _: 0), except_at([2500], 1e7, lambda _: 0)),
        (lambda t: t % 70 == 69, lambda t: 1e6 * (t % 70 == 69)),
        (lambda t: (t % 50 == 0) * 1e3 * noise(t), lambda t: 100 if t % 500 == 0 else -1),
        (lambda t: 1e18 + 1e15 * t, lambda t: 1e9 * (t > 3)),
    ],
    ids=["the first move", "seldom on", "contacts and a goal", "huge from the start"],
)
def test_honest_rare_values_count_in_full(reading, reward):
    readings, returns = np.float32([*map(reading, range(3001))]).astype(float), [0.0]
    for step in range(1, 3001):
        returns.append(0.99 * returns[-1] + reward(step))
    found = deviations(reading=reading, reward=reward)
    np.testing.assert_allclose(found, [readings.std(), np.std(returns[1:])], rtol=1e-3)


def test_a_prize_that_comes_again_outweighs_small_change():
    prizes = except_at(range(200, 6000, 200), 1e4)
    found = deviations(6000, SMALL.replace(gamma=0), reward=prizes)[1]
    assert found == pytest.approx(1e4 / 200**0.5, rel=0.25)


class Robots(gym.vector.VectorEnv):
    """In one step, every reading and reward is wild. Only the critic is shown `secret`."""

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}  # noqa: RUF012
    single_observation_space = spaces.Dict(seen=ANYTHING, secret=ANYTHING)
    single_action_space, num_envs = spaces.Discrete(2), 512

    def __init__(self, wild_step):
        self.wild_step, self.steps = wild_step, 0

    def draw(self, *shape):
        unit = 1e30 if self.steps == self.wild_step else 1
        return (unit * self.np_random.normal(size=(self.num_envs, *shape))).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return {"seen": self.draw(2), "secret": self.draw(2)}, {}

    def step(self, actions):
        self.steps += 1
        ended = np.zeros(self.num_envs, bool)
        return {"seen": self.draw(2), "secret": self.draw(2)}, self.draw(), ended, ended, {}


@pytest.mark.parametrize("step", [0, 1, 30, 60])
def test_all_the_envs_may_go_wild_in_one_step(step):
    keys = {"actor_keys": ["seen"], "critic_keys": ["secret"]}
    config = SMALL.replace(n_steps=24, batch_size=24 * 512, gamma=0, **keys)
    policy = tc.PPO(Robots(step), config).learn(96 * 512).core.policy
    # At worst, step 60 multiplies the variance by (1 + 1 / 60) ** 100, and 36 steps dilute that.
    for normalizer in policy.normalizers.values():
        assert 0.5 < normalizer.spread.min() <= normalizer.spread.max() < 2


def test_ranks_judge_a_trial_together():
    """One rank's column is 0 but for a wild value, so only the other's can finish the trial."""
    ranks = [ObservationNormalizer(np.ones(2, bool)) for _ in range(2)]
    for step in range(100):
        add_row(ranks[0].table, np.array([1e30 * (step == 7), 1]), 1)
        add_row(ranks[1].table, np.array([noise(step), 2]), 1)
    tables, news = [each.table.copy() for each in ranks], []
    for each in copy.deepcopy(ranks):
        each.agree(news.append)
    for each in ranks:
        each.agree(lambda sums: np.copyto(sums, sum(news)))
        each.pool_trials(lambda _: tables)
        assert each.judge_trials()
        assert 0.3 < each.spread[0] < 1.5
        assert not each.is_constant[1]
    np.testing.assert_array_equal(ranks[0].trial, ranks[1].trial)


class Guess(gym.Env):
    """It pays 1 for naming the sign of its first reading. The second is a function of the step."""

    observation_space, action_space = ANYTHING, spaces.Discrete(2)

    def __init__(self, wild_steps=(), other=lambda _: 0, asleep=0):
        self.wild_steps, self.other, self.asleep, self.steps = wild_steps, other, asleep, 0

    def observe(self):
        self.reading = self.np_random.normal() * (self.steps >= self.asleep)
        shown = 1e6 if self.steps in self.wild_steps else self.reading
        return np.array([shown, self.other(self.steps)], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        reward = float(action == (self.reading > 0))
        return self.observe(), reward, self.steps % 10 == 0, False, {}


QUICK = tc.PPOConfig(n_steps=256, n_epochs=4, learning_rate=3e-3, normalize=True, gamma=0.5)


@pytest.mark.parametrize(("step", "asleep"), [(0, 0), (95, 0), (95, 500)])
def test_guess_is_learned_despite_a_wild_reading(step, asleep):
    agent = tc.PPO(partial(Guess, [step], asleep=asleep), QUICK).learn(4096)
    assert agent.evaluate(20, env=Guess).mean_return > 9.5


@pytest.mark.parametrize("step", [5, 900])
def test_a_wild_value_is_resumed_past_bit_for_bit(tmp_path, step):
    class Resumable(Scripted):
        def save_state(self):
            return {"steps": self.steps}

        def load_state(self, state):
            self.steps = state["steps"]

    wild, config = except_at([step], 1e30), SMALL.replace(n_steps=20, batch_size=20)
    env = partial(Resumable, wild, wild)
    tc.PPO(env, config).learn(1000).save(tmp_path / "whole")
    agent = tc.PPO(env, config)
    for steps in 40, 40, 840, 80:
        agent.learn(steps).save(tmp_path / "parts")
        agent = tc.PPO.load(tmp_path / "parts", env)
    whole, parts = read_checkpoint(tmp_path / "whole"), read_checkpoint(tmp_path / "parts")
    for part in "policy", "normalizers":
        np.testing.assert_equal(parts[part], whole[part])


@pytest.mark.parametrize("step", [0, 500])
def test_a_wild_value_in_demonstrations_leaves_the_scale(step):
    wild = except_at([step], 1e30)
    values = np.array([*map(wild, range(2000))])
    shown = np.stack([np.where(values == 1e30, 1e30, 7), values], axis=1)
    agent = tc.PPO(Scripted, SMALL.replace(gamma=0))
    agent.imitate([{"observations": shown, "actions": [0] * 2000, "rewards": values}], epochs=1)
    for normalizer in agent.core.policy.normalizers.values():
        assert normalizer.spread[-1] == pytest.approx(0.5**0.5, rel=0.1)
    assert agent.core.policy.observation_normalizer.mean[0] == 7


def test_a_clones_constant_column_becomes_usable_in_tiny_units():
    agent = tc.PPO(partial(Scripted, lambda now: 1e-6 * noise(now)), SMALL.replace(**ANY_UNITS))
    agent.imitate([{"observations": [[0.5, 0]] * 50, "actions": [0] * 50}], epochs=1)
    assert agent.predict_batch([[0.5, 0]]).values == agent.predict_batch([[0.5, 7]]).values
    assert 0.3e-6 < agent.learn(250).core.policy.observation_normalizer.spread[1] < 2e-6


@pytest.mark.parametrize("engine", ["compiled", "torch"])
@pytest.mark.parametrize("flickers", [(), (0,), (95,)])
def test_a_column_that_was_constant_in_training_is_ignored_in_play(tmp_path, engine, flickers):
    runtime = pytest.importorskip("onnxruntime")
    twins = pytest.importorskip("twins") if engine == "torch" else None
    gravity = except_at(flickers, 9.810001, lambda _: 9.81)
    config = QUICK.replace(n_epochs=1, **ANY_UNITS)
    module = twins and twins.TwoNetworks(tc.PPO(Guess).core.policy)
    trained = tc.PPO(partial(Guess, other=gravity), config, policy=module).learn(256)
    trained.save(tmp_path / "agent")
    agent = tc.PPO.load(tmp_path / "agent", policy=module)
    agent.export(tmp_path / "agent.onnx", probabilities=True)
    exported = runtime.InferenceSession(tmp_path / "agent.onnx")

    def behaviour(gravity):
        seen = np.float32([[reading, gravity] for reading in np.linspace(-2, 2, 9)])
        played = agent.evaluate(5, env=partial(Guess, other=lambda _: gravity))
        return [
            agent.predict_batch(seen).values,
            [agent.player()(each) for each in seen],
            agent.explain(seen[0]).relevance,
            exported.run(None, {"observation": seen}),
            played.mean_return,
        ]

    usual = behaviour(9.81)
    for other in 9.810001, 9.80665, -1e6:
        np.testing.assert_equal(behaviour(other), usual)


def test_a_pendulum_that_is_told_gravity_plays_the_same_under_another(tmp_path):
    def pendulum(gravity=9.81):
        space = spaces.Box(-np.inf, np.inf, (4,), np.float32)
        told = partial(np.append, values=np.float32(gravity))
        return gym.wrappers.TransformObservation(gym.make("Pendulum-v1"), told, space)

    tc.train(pendulum, preset="auto", steps=4000, out=tmp_path / "run", progress=False)
    agent = tc.PPO.load(tmp_path / "run", pendulum)
    assert agent.config.norm_epsilon == 1e-20
    envs = [partial(pendulum, gravity) for gravity in (9.81, 9.810001, 9.80665, 1.62)]
    assert len({agent.evaluate(1, env=env).mean_return for env in envs}) == 1
