"""Our forms of Gymnasium's MuJoCo tasks, against the originals."""

import gymnasium as gym
import numpy as np
import pytest

import trustclip as tc
import trustclip.envs

pytest.importorskip("mujoco.batch")

NAMES = [
    *("HalfCheetah", "Hopper", "Walker2d", "Ant", "Humanoid", "Swimmer", "Reacher"),
    "InvertedDoublePendulum",
]
CAN_FAIL = {"Hopper", "Walker2d", "Ant", "Humanoid", "InvertedDoublePendulum"}


@pytest.mark.parametrize("name", NAMES)
def test_a_single_env_is_its_original_step_for_step(name):
    ours, theirs = gym.make(f"trustclip/{name}-v5"), gym.make(f"{name}-v5")
    assert ours.spec.max_episode_steps == theirs.spec.max_episode_steps
    assert ours.observation_space == theirs.observation_space
    assert ours.action_space == theirs.action_space
    assert ours.metadata["render_fps"] == theirs.metadata["render_fps"]
    ours.action_space.seed(0)
    np.testing.assert_array_equal(ours.reset(seed=3)[0], theirs.reset(seed=3)[0])
    n_failures = 0
    for step in range(5000):
        action = ours.action_space.sample()
        got, wanted = ours.step(action), theirs.step(action)
        np.testing.assert_array_equal(got[0], wanted[0])
        assert got[1] == pytest.approx(wanted[1], abs=1e-6)  # theirs squares actions in float32
        assert got[2:4] == wanted[2:4]
        for key in got[4].keys() & wanted[4].keys():
            assert got[4][key] == pytest.approx(wanted[4][key], abs=1e-6), key
        n_failures += got[2]
        if got[2] or got[3]:
            np.testing.assert_array_equal(ours.reset()[0], theirs.reset()[0])
        if step >= 150 and (n_failures or name not in CAN_FAIL) and not got[2]:
            break
    assert bool(n_failures) == (name in CAN_FAIL)


@pytest.mark.parametrize("name", NAMES)
def test_each_env_of_a_batch_plays_its_originals_first_episode(name):
    ours = gym.make_vec(f"trustclip/{name}-v5", 3, max_episode_steps=30)
    theirs = gym.make_vec(
        f"{name}-v5", 3, vector_kwargs={"autoreset_mode": "SameStep"}, max_episode_steps=30
    )
    np.testing.assert_array_equal(ours.reset(seed=7)[0], theirs.reset(seed=7)[0])
    ours.action_space.seed(1)
    playing = np.ones(3, bool)
    while playing.any():
        actions = ours.action_space.sample()
        got, wanted = ours.step(actions), theirs.step(actions)
        for one, other in zip(got[1:4], wanted[1:4], strict=True):
            np.testing.assert_allclose(one[playing], other[playing], rtol=0, atol=1e-6)
        for env in np.flatnonzero(ended := playing & (got[2] | got[3])):
            np.testing.assert_array_equal(got[4]["final_obs"][env], wanted[4]["final_obs"][env])
        playing &= ~ended
        np.testing.assert_array_equal(got[0][playing], wanted[0][playing])


def test_an_agent_scores_the_same_on_either_form():
    kwargs = {"healthy_reward": 2.0, "reset_noise_scale": 0.01}
    agent = tc.PPO("trustclip/Hopper-v5", tc.PPOConfig(n_envs=3, env_kwargs=kwargs), seed=0)
    ours = agent.evaluate(5, seed=1)
    theirs = agent.evaluate(5, seed=1, env=lambda **_: gym.make("Hopper-v5", **kwargs))
    assert len({*ours.lengths}) > 1
    np.testing.assert_array_equal(ours.lengths, theirs.lengths)
    np.testing.assert_allclose(ours.returns, theirs.returns, rtol=1e-6)
