"""`predict_batch` and `player`."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate
from toy_envs import ACTION_SPACES, NESTED_OBSERVATIONS, Counter, Sampled
from twins import randomised, torch_twin

import trustclip as tc


def test_a_batch_gives_torchs_values_and_probabilities():
    agent, rng = tc.PPO("CartPole-v1"), np.random.default_rng(0)
    actor, critic = (
        torch_twin(randomised(each)) for each in (agent.core.policy.actor, agent.core.policy.critic)
    )
    observations, masks = rng.standard_normal((9, 4)), np.array([[1, 1], [0, 1], [1, 0]] * 3)
    found = agent.predict_batch(observations, deterministic=False, action_masks=masks)
    with torch.no_grad():
        logits = actor(torch.tensor(observations)).masked_fill(torch.tensor(masks == 0), -np.inf)
        expected, values = logits.softmax(1).numpy(), critic(torch.tensor(observations))[:, 0]
    np.testing.assert_allclose(found.probabilities, expected, atol=1e-6)
    np.testing.assert_allclose(found.values, values, atol=1e-5)
    np.testing.assert_allclose(np.exp(found.log_probs), expected[range(9), found.actions], 1e-5)
    assert agent.predict_batch(observations).probabilities.all()  # the masks are gone


@pytest.mark.parametrize("name", ACTION_SPACES)
def test_a_batch_may_be_a_list_or_a_vector_envs(name):
    space = ACTION_SPACES[name]
    agent = tc.PPO(Sampled(NESTED_OBSERVATIONS, space), tc.PPOConfig(n_steps=64, normalize=True))
    randomised(agent.learn(64).core.policy.actor)
    batched = batch_space(copy.deepcopy(NESTED_OBSERVATIONS), 5)
    batched.seed(0)
    rows = list(iterate(batched, batch := batched.sample()))
    for given in batch, rows:
        found = agent.predict_batch(given)
        assert found.actions in batch_space(space, 5)
        actions = list(iterate(batch_space(space, 5), found.actions))
        np.testing.assert_equal(actions, [agent.predict(row) for row in rows])
        assert (found.probabilities is None) == (name in ("box", "mixed"))


@pytest.mark.parametrize(
    ("observations", "masks", "message"),
    [
        (np.zeros(4), None, "for one observation, use predict"),
        ([], None, "empty"),
        (np.full((2, 4), np.nan, np.float32), None, "NaN"),
        (np.zeros((2, 4)), [[1, 1]], "expected 2 action masks"),
    ],
)
def test_a_bad_batch_is_named(observations, masks, message):
    with pytest.raises(ValueError, match=message):
        tc.PPO("CartPole-v1").predict_batch(observations, action_masks=masks)


def test_a_vector_envs_batch_given_to_predict_is_named():
    with pytest.raises(ValueError, match="use predict_batch"):
        tc.PPO("CartPole-v1").predict(np.zeros((1, 4)))


def test_a_player_keeps_each_envs_frames_and_predict_refuses():
    wide = spaces.Box(-99, 99, (1,))
    agent = tc.PPO(
        Sampled(wide, wide), tc.PPOConfig(frame_stack=2, net_arch=[], rescale_actions=False)
    )
    agent.core.policy.actor.parameters[:] = [10, 1, 0]  # ten times the older frame, plus the newer
    player = agent.player()
    assert [player([x])[0] for x in (1, 2, 3)] == [1, 12, 23]
    player.reset()
    assert player([4]) == [4]
    both = agent.player(n_envs=2)
    assert both([[1], [2]]).tolist() == [[1], [2]]
    both.reset([True, False])
    assert both([[3], [4]]).tolist() == [[3], [24]]
    for call in agent.predict, lambda x: agent.predict_batch([x]):
        with pytest.raises(ValueError, match=r"agent\.player"):
            call([1.0])


def test_stacked_frames_and_gsde_resume_exactly(tmp_path):
    config = tc.PPOConfig(n_envs=2, n_steps=30, frame_stack=3, use_sde=True, normalize=True)
    whole = tc.PPO("Pendulum-v1", config).learn(120)
    tc.PPO("Pendulum-v1", config).learn(60).save(tmp_path / "half")
    resumed = tc.PPO.load(tmp_path / "half").learn(60)
    np.testing.assert_array_equal(resumed.core.policy.parameters, whole.core.policy.parameters)


def test_threads_may_predict_at_once():
    agent = tc.PPO(Sampled(Counter.observation_space, spaces.Box(-99, 99, (1,))))
    observations = np.random.default_rng(0).random((2000, 2))
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(agent.predict, observations))
    np.testing.assert_array_equal(found, agent.predict_batch(observations).actions)
