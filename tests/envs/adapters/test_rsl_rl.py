"""Envs with rsl_rl's interface."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from toy_robots import Clocks, for_rsl_rl, their_algorithm

import trustclip as tc
from trustclip.errors import UsageError

SMALL = {"n_steps": 12, "batch_size": 48, "n_epochs": 1}


def trained(env, steps=48, **settings):
    return tc.PPO(env, tc.PPOConfig(**SMALL | settings), seed=0).learn(steps)


def test_groups_become_a_dict_and_actions_are_new_unclipped_tensors():
    env = Clocks()
    agent = trained(env, log_std_init=3.0)
    rollout = agent.core.trainer.rollout
    assert (agent.config.actor_keys, agent.config.critic_keys) == (("policy",), ("critic",))
    assert agent.core.policy.encoder.space["policy"] == spaces.Box(-np.inf, np.inf, (2,))
    steps = np.arange(12)[:, None] % (3 + np.arange(4))
    expected = np.stack(np.broadcast_arrays(steps, np.arange(4), 10 * steps), axis=2)
    np.testing.assert_array_equal(np.dstack([rollout.inputs, rollout.states]), expected)
    np.testing.assert_array_equal(torch.stack(env.actions), rollout.actions)
    assert np.abs(rollout.actions).max() > 10


class Renamed(Clocks):
    def __init__(self, names):
        super().__init__()
        self.names = names

    def get_observations(self):
        return dict.fromkeys(self.names, super().get_observations()["policy"])


@pytest.mark.parametrize(
    ("groups", "settings", "actor", "critic"),
    [
        (["policy"], {}, ("policy",), ("policy",)),
        (["critic", "actor"], {}, ("actor",), ("critic",)),
        (["state", "privileged_state"], {}, ("state",), ("privileged_state",)),
        (["policy", "critic"], {"critic_keys": ["policy"]}, ("policy",), ("policy",)),
        (["a", "b"], {}, None, None),
    ],
)
def test_each_network_reads_its_usual_group(groups, settings, actor, critic):
    config = tc.PPO(Renamed(groups), tc.PPOConfig(**settings)).config
    assert (config.actor_keys, config.critic_keys) == (actor, critic)


def test_a_group_that_nobody_reads_is_refused_until_the_user_chooses():
    with pytest.raises(ValueError, match="no network would read the entry 'camera'"):
        tc.PPO(Renamed(["policy", "camera"]))
    assert tc.PPO(Renamed(["policy", "camera"]), tc.PPOConfig(actor_keys=["policy"]))


def test_check_does_not_ask_for_a_reset_that_the_interface_lacks():
    assert not any("repeat" in finding for finding in tc.check_env(Clocks(7)))


def test_a_share_of_the_rollout_gets_enough_envs_unless_their_number_is_given():
    robot = tc.PPOConfig.preset("robot")  # a minibatch is 4 rows of each env
    assert tc.PPO("Pendulum-v1", robot).config.n_envs == 16
    assert tc.PPO("Pendulum-v1", robot.replace(n_envs=1)).config.n_envs == 1
    assert tc.PPO(gym.make("Pendulum-v1"), robot).config.n_envs == 1


@pytest.mark.parametrize("policy", ["mlp", "lstm"])
def test_the_preset_trains_through_a_robot_that_blows_up(policy):
    class Blowing(Clocks):
        def get_observations(self):
            groups = super().get_observations()
            groups["critic"][1] = torch.nan if len(self.actions) == 2 else groups["critic"][1]
            return groups

    env, seen = Blowing(), []
    config = tc.PPOConfig.preset("robot", net_arch=[8], policy=policy, normalize=True)
    with pytest.warns(UserWarning, match="env 1 gave a NaN"):
        agent = tc.PPO(env, config).learn(1, seen.append)
    assert seen[0].logged["bad_steps"] == 2
    assert env.actions[2].any(dim=1).tolist() == [True, False, True, True]
    assert all(np.isfinite(each).all() for each in agent.core.policy.weights().values())


def test_advantages_are_rsl_rls_own():
    rollout = trained(for_rsl_rl(Clocks()), gamma=0.9, gae_lambda=0.8).core.trainer.rollout
    config = {
        "num_steps_per_env": 12,
        "obs_groups": {"actor": ["policy"], "critic": ["critic"]},
        "algorithm": {"class_name": "PPO", "gamma": 0.9, "lam": 0.8},
        "actor": {
            "class_name": "MLPModel",
            "distribution_cfg": {"class_name": "GaussianDistribution"},
        },
        "critic": {"class_name": "MLPModel"},
    }
    env = for_rsl_rl(Clocks())
    theirs = their_algorithm(env, config)
    # Their critic answers with our values. Our last column is 0 where the episode has ended.
    values = iter(torch.tensor(np.vstack([rollout.values, rollout.next_values[-1:]]))[..., None])
    theirs.critic.forward = lambda observations: next(values)
    observations = env.get_observations()
    for _ in range(12):
        observations, rewards, dones, extras = env.step(theirs.act(observations))
        extras["time_outs"] = extras["time_outs"] & dones.bool()
        theirs.process_env_step(observations, rewards, dones, extras)
    theirs.compute_returns(observations)
    assert rollout.truncated.any()
    assert rollout.terminated.any()
    np.testing.assert_allclose(rollout.returns, theirs.storage.returns[..., 0], rtol=1e-5)


@pytest.mark.parametrize("groups", [("policy", "critic"), ("critic",)])
def test_a_time_out_is_bootstrapped_from_the_final_observation_if_there_is_one(groups):
    class Some(Clocks):
        def step(self, actions):
            *rest, extras = super().step(actions)
            return *rest, extras | {"final_obs": {key: extras["final_obs"][key] for key in groups}}

    agent = trained(Some(final_obs=True), learning_rate=0.0)
    rollout = agent.core.trainer.rollout
    for env, length in (0, 3), (2, 5):
        step = length if "policy" in groups else length - 1
        final = {"policy": np.float32([[step, env]]), "critic": np.float32([[10 * length]])}
        assert rollout.truncated[length - 1, env]
        assert rollout.next_values[length - 1, env] == agent.predict_batch(final).values[0]


@pytest.mark.parametrize("counts_steps", [True, False])
def test_episodes_that_were_under_way_are_not_scored(counts_steps):
    class Uncounted:
        def __init__(self, env):
            self.num_envs, self.num_actions = env.num_envs, env.num_actions
            self.step, self.get_observations = env.step, env.get_observations

    agent = trained(Clocks() if counts_steps else Uncounted(Clocks()), n_steps=7, steps=28)
    evaluation = agent.evaluate(8)
    assert evaluation.returns.tolist() == [3, 8, 15, 24] * 2
    assert evaluation.lengths.tolist() == [3, 4, 5, 6] * 2


def test_training_leaves_out_first_episodes_of_random_length():
    env, seen = Clocks(), []
    env.episode_length_buf[:] = torch.tensor([0, 1, 2, 3])
    tc.PPO(env, tc.PPOConfig(**SMALL)).learn(48, callback=seen.append)
    assert seen[0].episodes == 4 + 2 + 1 + 1
    assert seen[0].mean_return == (3 + 8 + 15 + 24) / 4


def test_the_log_reaches_the_metrics_and_the_csv_even_with_late_names(tmp_path):
    def log(calls):
        late = {"late, and\nodd": torch.tensor([1.0, 2.0, torch.nan])} if calls > 20 else {}
        return {"/calls": torch.tensor(calls), "plain": 0.5, "text": "a"} | late

    seen, env = [], Clocks(log=log)
    with pytest.warns(UserWarning, match="the log's 'text' is not a number"):
        run = tc.train(env, steps=144, out=tmp_path, preset=False, callback=seen.append, **SMALL)
    assert seen[0].logged == {"env/calls": 6.5, "env/plain": 0.5}
    assert run.metrics["env/calls"].tolist() == [6.5, 18.5, 30.5]
    np.testing.assert_array_equal(run.metrics[r"env/late, and\nodd"], [np.nan, 1.5, 1.5])
    assert np.isfinite(run.metrics["eval_return"][-1])


def test_a_function_may_make_the_env_and_a_run_resumes(tmp_path):
    run = tc.train(Clocks, steps=48, out=tmp_path, eval_episodes=4, **SMALL)
    with pytest.warns(UserWarning, match="could not be restored"):
        run = run.resume(env=Clocks, steps=96)
    assert run.metrics["eval_return"].tolist() == [12.5, 12.5]


def test_values_that_are_not_finite_reach_the_batchs_own_check():
    env = Clocks()
    step = env.step
    env.step = lambda actions: (lambda o, r, *rest: (o, r / (r - 3), *rest))(*step(actions))
    with pytest.raises(UsageError, match="env 2 gave a NaN or infinite reward at its step 1"):
        trained(env)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda o, r, d, x: (o["policy"], r, d, x), "return a TensorDict or a dict of groups"),
        (lambda o, r, d, x: ({"policy": o["policy"]}, r, d, x), "the entries and shapes of"),
        (lambda o, r, d, x: (o, r[:2], d, x), "rewards is .*: return an array of 4 numbers"),
        (lambda o, r, d, x: (o, None, r, d, x), r"return \(observations, rewards, dones, extras"),
        (lambda o, r, d, x: (o, r, d, x | {"log": [1]}), "give a dict of numbers"),
        (lambda o, r, d, x: (o, r, d, x | {"final_obs": {"policy": r}}), "shape of the group"),
    ],
)
def test_a_broken_interface_gets_one_line(spoil, message):
    env = Clocks()
    step = env.step
    env.step = lambda actions: spoil(*step(actions))
    with pytest.raises(UsageError, match=f"the env, in step: .*{message}"):
        trained(env)
