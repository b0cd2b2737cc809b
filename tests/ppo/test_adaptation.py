"""`gamma: auto`, `gae_lambda: auto` and `explore_first`, on envs whose episodes are scripted."""

import copy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import trustclip as tc
from trustclip.ppo.exploration import reward_novelty
from trustclip.ppo.rollout import Rollout


class Scripted(gym.Env):
    """Pays `reward(its steps so far)`, whatever is done. Each episode has `length` steps."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Box(-9, 9, (1,))

    def __init__(self, length=50, terminates=False, reward=lambda step: step % 2):
        self.length, self.ends, self.reward = length, (terminates, not terminates), reward
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        ends = [each and self.steps % self.length == 0 for each in self.ends]
        return np.zeros(1, np.float32), self.reward(self.steps), *ends, {}


def logged(name, env, steps):
    config = tc.PPOConfig(n_steps=1000, batch_size=1000, n_epochs=1, **{name: "auto"})
    history = []
    tc.PPO(env, config).learn(steps, history.append)
    return np.array([metrics.logged[name] for metrics in history])


@pytest.mark.parametrize(
    ("length", "terminates", "horizons"),
    [
        (250, False, [250, 250]),
        (5, False, [30, 30]),
        (50, True, [50, 50]),
        (250, True, [100, 100]),
        (10**9, False, [1000, 2000]),
    ],
)
def test_gamma_looks_about_one_episode_ahead(length, terminates, horizons):
    gammas = logged("gamma", partial(Scripted, length, terminates), 2000)
    np.testing.assert_allclose(1 / (1 - gammas), horizons)


def test_the_trace_grows_while_returns_stall_and_shrinks_at_a_record():
    env = partial(Scripted, 250, reward=lambda step: step % 2 + (step > 30_000))
    traces = 1 / (1 - logged("gae_lambda", env, 40_000))
    np.testing.assert_allclose(traces[9::10], 16 * np.cumprod([0.85, 1.3, 1.3, 0.85]))


@pytest.mark.parametrize(
    ("n_actions", "n_steps", "falls", "trace"),
    [(2, 256, True, 32), (2, 255, True, 16), (1, 256, True, 16), (2, 256, False, 16)],
)
def test_a_robot_that_falls_gets_a_longer_trace_in_a_deep_rollout(n_actions, n_steps, falls, trace):
    env, history = Scripted(terminates=falls), []
    env.action_space = gym.spaces.Box(-1, 1, (n_actions,))
    config = tc.PPOConfig(n_steps=n_steps, batch_size=n_steps, n_epochs=1, gae_lambda="auto")
    tc.PPO(env, config).learn(1, history.append)
    assert history[0].logged["gae_lambda"] == pytest.approx(1 - 1 / trace)


def test_a_number_given_for_either_is_the_one_that_is_used():
    def advantages(**settings):
        agent = tc.PPO(Scripted, tc.PPOConfig(n_steps=100, **settings)).learn(1)
        return agent.core.trainer.rollout.advantages

    found = advantages(gamma="auto", gae_lambda="auto")
    np.testing.assert_allclose(found, advantages(gamma=0.98, gae_lambda=15 / 16), rtol=1e-6)
    assert not np.allclose(found, advantages(gamma=0.99, gae_lambda=15 / 16))


class Wandering(Scripted):
    """Its observation counts its steps, round a clock of seven."""

    observation_space = gym.spaces.Box(0, 7, (1,))

    def step(self, action):
        return np.float32([self.steps % 7]), *super().step(action)[1:]


@pytest.mark.parametrize(
    ("first_reward", "strengths"), [(0, [0.75, 0.5, 0.25, 0, 0]), (200, [1, 1, 0.75, 0.5, 0.25])]
)
def test_the_bonus_for_new_states_fades_from_the_first_reward_on(first_reward, strengths):
    def rollouts(explore_first):
        env = partial(Wandering, reward=lambda step: step > first_reward and step % 2)
        config = tc.PPOConfig(n_steps=100, learning_rate=0, normalize=True)
        agent, found = tc.PPO(env, config.replace(explore_first=explore_first)), []

        def note(metrics):
            rollout = agent.core.trainer.rollout
            found.append((rollout.rewards[:, 0].copy(), np.abs(rollout.inputs[:, 0, 0])))

        agent.learn(500, note)
        return found

    for (plain, sizes), (rewards, _), strength in zip(
        rollouts(0), rollouts(0.8), strengths, strict=True
    ):
        bonus = 0.06 * strength * (sizes - sizes.mean())
        np.testing.assert_allclose(rewards - plain, bonus, atol=1e-6)


@pytest.mark.parametrize(("terminates", "pull"), [(False, 0.4 * 0.75), (True, 0.0)])
def test_real_actions_are_pulled_to_the_middle_unless_episodes_terminate(terminates, pull):
    class Mixed(Scripted):
        action_space = gym.spaces.Tuple(
            [
                gym.spaces.Discrete(3),
                gym.spaces.Box(np.float32([0, -np.inf, 1]), np.float32([4, 0, 1])),
            ]
        )

    def first_rollout(explore_first):
        config = tc.PPOConfig(n_steps=100, normalize=True, explore_first=explore_first)
        agent, found = tc.PPO(partial(Mixed, terminates=terminates), config), []
        agent.learn(400, lambda _: found.append(copy.deepcopy(columns(agent))))
        return found[0]

    def columns(agent):
        rows = agent.core.trainer.rollout.rows
        return rows.advantages, rows.returns, rows.actions

    (plain, returns, actions), (pulled, returns_with_pull, _) = first_rollout(0), first_rollout(1)
    costs = ((actions[:, 1] - 2) / 2) ** 2  # the only action that has a middle
    expected = plain - pull * plain.std() * (costs - costs.mean())
    np.testing.assert_allclose(pulled, expected, atol=1e-5)
    np.testing.assert_array_equal(returns_with_pull, returns)


def test_the_bonus_finds_a_goal_that_noise_does_not(tmp_path):
    def score(name, **settings):
        options = {"preset": "auto", "steps": 15_000, "eval_episodes": 3, "progress": False}
        run = tc.train("MountainCarContinuous-v0", out=tmp_path / name, **options, **settings)
        return run.agent.evaluate(3).mean_return

    assert score("without", explore_first=0) < 1 < 80 < score("with", explore_first=0.9)


def test_the_bonus_needs_units():
    with pytest.raises(ValueError, match="explore_first needs normalize"):
        tc.PPO(Scripted, tc.PPOConfig(explore_first=0.1, norm_obs=True))


class Still(Scripted):
    """Charges for any action, so that noise is best done away with."""

    def step(self, action):
        return np.zeros(1, np.float32), -abs(float(action[0])), True, False, {}


@pytest.mark.parametrize("policy", ["mlp", "torch"])
def test_deviations_stay_above_a_floor_that_falls_with_the_run(policy):
    def deviations(noise_floor):
        config = tc.PPOConfig(n_steps=64, learning_rate=0.03, log_std_init=-1)
        module = pytest.importorskip("torch").nn.Linear(1, 4) if policy == "torch" else None
        agent, found = tc.PPO(Still, config.replace(noise_floor=noise_floor), policy=module), []
        agent.learn(256, lambda _: found.append(agent.core.policy.weights()["log_std"].item()))
        return np.exp(np.array(found) + 1)

    floor = 0.8 * np.sqrt([1, 0.75, 0.5, 0.25])
    assert deviations(0)[0] < floor[0]
    assert deviations(0.8)[0] == pytest.approx(floor[0])
    assert (deviations(0.8) >= floor * (1 - 1e-6)).all()
    assert deviations(0.8)[-1] < floor[0]


@pytest.mark.parametrize(("terminates", "trace"), [(False, 20), (True, 16 * 0.85 * 1.3**4)])
def test_the_trace_stays_short_beside_episodes_that_only_the_clock_ends(terminates, trace):
    lambdas = logged("gae_lambda", partial(Scripted, 160, terminates), 50_000)
    assert 1 / (1 - lambdas[-1]) == pytest.approx(trace)


def test_running_advantages_are_small_in_a_quiet_rollout():
    def second_rollout(normalize_advantage):
        env = partial(Scripted, reward=lambda step: (step % 7) * (10 if step <= 100 else 1))
        config = tc.PPOConfig(n_steps=100, learning_rate=0, normalize_advantage=normalize_advantage)
        agent, history = tc.PPO(env, config), []
        return [
            agent.learn(1, history.append).core.trainer.rollout.advantages.copy() for _ in "ab"
        ], history

    (loud, quiet), plain = second_rollout(False)
    (_, found), running = second_rollout("running")
    expected = (quiet - quiet.mean()) / np.sqrt((loud.var() + quiet.var()) / 2)
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert running[1].explained_variance == plain[1].explained_variance


@pytest.mark.parametrize(("small", "share"), [(0.0, 1.0), (0.01, 0.15), (1.0, 1.0)])
def test_the_bonus_is_no_larger_than_the_rewards_between_crashes(small, share):
    policy = tc.PPO(Wandering, tc.PPOConfig(normalize=True)).core.policy
    rollout = Rollout(policy, n_steps=4, n_envs=1)
    rewards = np.array([-small, 0, small, -10])
    rollout.rewards[:, 0], rollout.inputs[:, 0, 0] = rewards, [0, -1, 1, 2]
    rollout.valid[:], rollout.terminated[3] = True, True
    reward_novelty(rollout, policy, 1.0, terminates=True)
    bonus = 0.06 * share * np.array([-1, 0, 0, 1])
    np.testing.assert_allclose(rollout.rewards[:, 0] - rewards, bonus, atol=1e-6)
