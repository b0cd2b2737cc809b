"""A wrapper that keeps running statistics is refused, since a saved agent would lack them."""

import gymnasium as gym
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import ClipAction, NormalizeObservation, NormalizeReward, vector
from processes import TESTS

import trustclip as tc

CURE = "remove it.* normalize=True"


class OwnNormalize(NormalizeObservation):
    pass


def plain():
    return gym.make("Pendulum-v1")


def wrapped():
    return ClipAction(NormalizeObservation(plain()))


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (wrapped, {}),
        (wrapped, {"n_workers": 1}),
        (lambda: ClipAction(NormalizeReward(plain())), {}),
        (lambda: OwnNormalize(plain()), {}),
        ("Pendulum-v1", {"env_wrapper": ["NormalizeObservation", "ClipAction"]}),
        (lambda: SyncVectorEnv([wrapped]), {}),
        (lambda: vector.ClipAction(AsyncVectorEnv([wrapped])), {}),
        (lambda: vector.ClipAction(vector.NormalizeObservation(SyncVectorEnv([plain]))), {}),
        (lambda: vector.NormalizeReward(SyncVectorEnv([plain])), {}),
    ],
)
def test_gymnasiums_wrappers_are_refused_wherever_they_are(env, settings):
    with pytest.raises(ValueError, match=CURE):
        tc.PPO(env, tc.PPOConfig(**settings))


def test_they_are_refused_in_a_vec_env_and_so_is_vec_normalize():
    vec_env = pytest.importorskip("stable_baselines3.common.vec_env")
    normalizing = vec_env.VecNormalize(vec_env.DummyVecEnv([plain]))
    for env in vec_env.VecMonitor(normalizing), vec_env.VecMonitor(vec_env.DummyVecEnv([wrapped])):
        with pytest.raises(ValueError, match=CURE):
            tc.PPO(env)


def test_an_agent_is_not_evaluated_or_trained_on_under_one(tmp_path):
    (agent := tc.PPO(plain)).save(tmp_path / "agent")
    with pytest.raises(ValueError, match=CURE):
        agent.evaluate(1, env=lambda: NormalizeObservation(plain()))
    with pytest.raises(ValueError, match=CURE):
        tc.PPO.load(tmp_path / "agent", lambda: NormalizeObservation(plain())).learn(1)


@pytest.mark.filterwarnings("ignore:the env differs")
def test_an_agent_of_an_older_format_may_keep_its_wrapper(tmp_path):
    def env():
        return NormalizeObservation(plain())

    stored = tc.PPO.load(TESTS / "fixtures" / "version3", env)
    steps = stored.steps
    stored.learn(64).save(tmp_path / "agent")
    agent = tc.PPO.load(tmp_path / "agent", env)
    assert (agent.steps, agent.evaluate(1).mean_length) == (steps + 64, 200)
