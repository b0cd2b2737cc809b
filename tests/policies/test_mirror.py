"""`mirror`: whatever it has learned, the policy acts in the mirror as it does in front of it."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from driving import weights
from experts import demonstrate
from gymnasium import spaces
from processes import assert_same_run
from toy_envs import Glitching, HiddenSpeeds, Sampled
from toy_games import Nim
from toy_robots import Clocks, for_rsl_rl

import trustclip as tc

POLE = {"observation": {"signs": [-1] * 4}, "action": {"order": [1, 0]}}
LINE = spaces.Box(-np.inf, np.inf, (1,))
SMALL = tc.PPOConfig(n_envs=2, n_steps=32, batch_size=24, n_epochs=4, learning_rate=0.01)


def image(values, declared):
    """A batch in the mirror."""
    order = declared.get("order", np.arange(values.shape[-1]))
    return values[..., order] * np.float32(declared.get("signs", 1))


class Lopsided(gym.Env):
    """Nothing about it is symmetric but its bounds. Its readings are far from their images."""

    readings = spaces.Box(-np.inf, np.inf, (3,))
    observation_space = spaces.Dict(policy=readings, critic=readings)
    action_space = spaces.Box(np.float32([-30, -10, -9]), np.float32([10, 30, 9]))

    def _observation(self):
        return {name: self.np_random.normal([1, 2, 3], [1, 2, 3]) for name in ("policy", "critic")}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._observation(), {}

    def step(self, action):
        self.steps += 1
        return self._observation(), float(action @ [1, 2, 3]), False, self.steps == 5, {}


SIDES = {
    "observation.policy": {"order": [1, 0, 2], "signs": [1, 1, -1]},
    "observation.critic": {"order": [0, 2, 1], "signs": [1, -1, -1]},
    "action": {"order": [1, 0, 2], "signs": [-1, -1, 1]},
}
ENDS = {
    "observation.policy": {"signs": [-1, -1, 1]},
    "observation.critic": {"signs": [-1, 1, 1]},
    "action": {"signs": [1, 1, -1]},
}
BOTH = {
    "observation.policy": {"order": [1, 0, 2], "signs": [-1, -1, -1]},
    "observation.critic": {"order": [0, 2, 1], "signs": [-1, -1, -1]},
    "action": {"order": [1, 0, 2], "signs": [-1, -1, -1]},
}


def assert_symmetric(agent, mirror=SIDES):
    """Over the steps of 8 episodes, which are played as they are and in the mirror."""
    rng, players = np.random.default_rng(0), [agent.player(n_envs=8) for _ in range(2)]
    for _ in range(4):
        seen = {name: rng.normal(0, 3, (8, 3)) for name in ("policy", "critic")}
        reflected = {name: image(x, mirror[f"observation.{name}"]) for name, x in seen.items()}
        actions, in_mirror = players[0](seen), players[1](reflected)
        np.testing.assert_allclose(in_mirror, image(actions, mirror["action"]), atol=1e-4)
        assert actions.std(axis=0).min() > 1e-3
    if not agent.core.policy.remembers:
        found, expected = (agent.predict_batch(each) for each in (reflected, seen))
        np.testing.assert_allclose(found.values, expected.values, atol=1e-5)
        np.testing.assert_allclose(found.log_probs, expected.log_probs, atol=1e-4)


LSTM = {"policy": "lstm", "lstm_hidden_size": 6}


@pytest.mark.parametrize("with_torch", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"normalize": False, "net_arch": []},
        {"net_arch": [7, 4], "activation": "relu"},
        {"use_sde": True, "desired_kl": 0.01},
        {"frame_stack": 3},
        LSTM,
        LSTM | {"critic_keys": "policy", "enable_critic_lstm": False},
        LSTM | {"critic_keys": "policy", "enable_critic_lstm": False, "shared_lstm": True},
    ],
)
def test_actions_values_and_noise_are_symmetric(settings, with_torch, on_torch):
    config = SMALL.replace(**{"mirror": SIDES, "normalize": True} | settings)
    agent = on_torch(tc.PPO, Lopsided, config) if with_torch else tc.PPO(Lopsided, config)
    assert_symmetric(agent.learn(128))
    deviations = np.sort(weights(agent)["log_std"], axis=1)
    np.testing.assert_array_equal(deviations[0], deviations[1])
    assert (deviations[0] != deviations[2]).any()


def test_several_mirrors_all_hold():
    agent = tc.PPO(Lopsided, SMALL.replace(mirror=[SIDES, ENDS, BOTH], normalize=True)).learn(128)
    for mirror in SIDES, ENDS, BOTH:
        assert_symmetric(agent, mirror)


def test_a_clone_and_a_student_are_symmetric(tmp_path):
    config = SMALL.replace(mirror=SIDES, normalize=True)
    clone = tc.PPO(Lopsided, config)
    clone.imitate(demonstrate(Lopsided, lambda _, seen: seen["policy"]), epochs=5)
    assert_symmetric(clone)
    options = {"steps": 64, "eval_episodes": 0, "progress": False}
    teacher = tc.PPO(Lopsided, SMALL).learn(1)
    assert_symmetric(tc.train(Lopsided, config, teacher=teacher, out=tmp_path, **options).agent)


def test_every_kind_of_entry_is_reflected_as_declared():
    space = spaces.Dict(a=spaces.Box(-9, 9, (2,)), b=spaces.Discrete(3), c=spaces.MultiBinary(2))
    actions = spaces.Dict(
        bits=spaces.MultiBinary(2), move=spaces.Discrete(3), two=spaces.MultiDiscrete([2, 2])
    )
    mirror = {
        "observation.a": {"signs": np.array([1.0, -1])},
        "observation.b": {"order": np.array([0, 2, 1])},
        "observation.c": {},
        "action.bits": {"order": [1, 0]},
        "action.move": {"order": [2, 1, 0]},
        "action.two": {"order": [3, 2, 1, 0]},
    }
    env = partial(Sampled, space, actions, lambda _, action: float(action["move"]))
    agent = tc.PPO(env, SMALL.replace(mirror=mirror, normalize=True)).learn(128)
    pair = [{"a": [1, 2], "b": 1, "c": [0, 1]}, {"a": [1, -2], "b": 2, "c": [0, 1]}]
    shares, in_mirror = agent.predict_batch(pair).probabilities
    np.testing.assert_allclose(in_mirror, shares[[1, 0, 4, 3, 2, 8, 7, 6, 5]], atol=1e-6)
    assert np.abs(in_mirror - shares).min(where=np.arange(9) != 3, initial=1) > 1e-4


def test_the_normaliser_has_seen_every_reading_and_its_image():
    seen = []

    def env():
        return gym.wrappers.TransformObservation(
            gym.make("CartPole-v1"), lambda x: seen.append(x + 0.05) or x + 0.05, None
        )

    agent = tc.PPO(env, SMALL.replace(n_envs=1, mirror=POLE, normalize=True, norm_epsilon=1e-20))
    history = []
    agent.learn(96, lambda _: history.append(agent.core.trainer.rollout.terminated.copy()))
    # An episode's last observation is not acted on, and so is not counted.
    ends = np.flatnonzero(np.concatenate(history))
    readings = np.delete(seen, ends + 1 + np.arange(len(ends)), axis=0)
    normalizer = agent.core.policy.observation_normalizer
    np.testing.assert_allclose(normalizer.mean, 0, atol=1e-12)
    np.testing.assert_allclose(normalizer.spread, np.std([readings, -readings], (0, 1)), rtol=1e-5)


def test_a_reading_far_from_its_image_is_symmetric_after_every_update():
    """Beside its own small steps, the image looks wild."""
    env = partial(Sampled, spaces.Box(999, 1001, (1,)), spaces.Discrete(2))
    wide = partial(gym.wrappers.TransformObservation, func=np.array, observation_space=LINE)
    mirror = {"observation": {"signs": [-1]}, "action": POLE["action"]}
    agent = tc.PPO(lambda: wide(env()), SMALL.replace(mirror=mirror, normalize=True))
    normalizer = agent.core.policy.observation_normalizer
    for _ in range(3):
        agent.learn(1)
        assert (normalizer.mean, normalizer.spread) == (0, pytest.approx(1000, rel=0.01))


def test_a_wild_first_reading_does_not_stay_in_its_partners_statistics():
    mirror = {"observation": {"order": [1, 0]}, "action": {}}
    config = SMALL.replace(n_envs=1, n_steps=8, batch_size=8, mirror=mirror, normalize=True)
    agent = tc.PPO(partial(Glitching, [3], value=1e9), config).learn(80)
    assert (agent.core.policy.observation_normalizer.spread < 5).all()


class AlwaysRight(gym.Env):
    """Name the side of the reading. In training, it is never on the left."""

    observation_space, action_space = spaces.Box(-2, 2, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(0, 1, 1).astype(np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(action), True, False, {}


def test_what_is_learned_on_one_side_holds_on_the_other():
    mirror = {"observation": {"signs": [-1]}, "action": {"order": [1, 0]}}
    for declared, expected in (mirror, [0, 1]), ((), [1, 1]):
        agent = tc.PPO(AlwaysRight, SMALL.replace(mirror=declared, normalize=True)).learn(1000)
        assert [agent.predict([x]) for x in (-0.2, 0.8)] == expected


def test_a_run_resumes_exactly(tmp_path):
    mirror = {f"observation.{name}": {"signs": [-1, -1]} for name in ("positions", "speeds")}
    config = SMALL.replace(mirror=mirror | {"action": POLE["action"]}, actor_keys=["positions"])

    def env():
        return HiddenSpeeds(gym.make("CartPole-v1"))

    train = partial(tc.train, env, config, normalize=True, eval_episodes=0, progress=False)
    train(steps=192, out=tmp_path / "whole")
    train(steps=64, out=tmp_path / "half")
    tc.Run(tmp_path / "half").resume(env, steps=192, progress=False)
    assert_same_run(tmp_path / "half", tmp_path / "whole")


def test_a_games_state_is_reflected():
    mirror = {"observation": {}, "agent": {}, "action": {}, "state": {"signs": [1, -1]}}
    config = SMALL.replace(mirror=mirror, critic_state=True, agent_index=True)
    runner = tc.PPO(Nim, config).learn(1).core.policy.runner(3)
    runner.batch.states[...] = [[1, 2], [1, -2], [-1, 2]]
    runner.run()
    assert runner.values[1] == pytest.approx(runner.values[0], abs=1e-6)
    assert runner.values[2] != pytest.approx(runner.values[0], abs=1e-2)


def test_trained_weights_cannot_take_another_mirror(tmp_path):
    tc.PPO("CartPole-v1").save(path := tmp_path / "agent.safetensors")
    with pytest.raises(ValueError, match="mirror cannot change"):
        tc.PPO.load(path, settings={"mirror": POLE})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mirror": "left"}, "mirror: expected"),
        ({"mirror": {"action": [1, 0]}}, "action must be a dict"),
        ({"mirror": {"action": {"order": [1, 1]}}}, "each index from 0 to 1 once"),
        ({"mirror": {"action": {"order": [1, 0], "signs": [1]}}}, "2 times 1 or -1"),
        ({"mirror": {"action": {"order": [1, 2, 0]}}}, "reflecting twice"),
        ({"mirror": {"action": {"order": [1, 0], "signs": [1, -1]}}}, "the same sign"),
        ({"mirror": {"action": {}}}, "does not say how 'observation' reflects"),
        ({"mirror": POLE | {"observation": {"signs": [-1]}}}, "which has 4 entries"),
        ({"mirror": POLE | {"action": {"signs": [-1, -1]}}}, "keep the range of entry 0"),
        ({"mirror": POLE | {"observation": {"order": [1, 0, 2, 3]}}}, "keep the range"),
        ({"mirror": POLE, "policy": "networks:small"}, "mirror needs the built-in MLP"),
    ],
)
def test_a_bad_mirror_gets_one_line(settings, message):
    with pytest.raises(ValueError, match=message) as caught:
        tc.PPO("CartPole-v1", SMALL.replace(**settings))
    assert "\n" not in str(caught.value)


def test_values_cannot_move_between_choices():
    env = partial(Sampled, spaces.Discrete(2), spaces.MultiDiscrete([2, 2]))
    with pytest.raises(ValueError, match="mixes the values"):
        tc.PPO(env, SMALL.replace(mirror={"observation": {}, "action": {"order": [0, 2, 1, 3]}}))


def test_mirrors_whose_order_matters_are_refused():
    other = SIDES | {"observation.policy": {"order": [0, 2, 1]}}
    with pytest.raises(ValueError, match="different images in different orders"):
        tc.PPO(Lopsided, SMALL.replace(mirror=[SIDES, other]))


def two_mirrors(env, obs=None, actions=None):
    size, more = len(actions), obs.repeat(3)
    more["policy"][size : 2 * size] = -obs["policy"].flip(1)
    more["critic"][2 * size :] *= -1
    return more, torch.cat([actions, actions.flip(1), -actions])


def from_rsl_rl(env, **symmetry):
    symmetry = {"use_data_augmentation": True, "data_augmentation_func": two_mirrors} | symmetry
    train_cfg = {"num_steps_per_env": 8, "algorithm": {"symmetry_cfg": symmetry}}
    return tc.PPOConfig.from_rsl_rl(train_cfg, env=env, net_arch=[8])


def test_rsl_rls_function_becomes_plain_data():
    env = for_rsl_rl(Clocks())
    config = from_rsl_rl(env, data_augmentation_func=f"{__name__}:two_mirrors")
    assert config.mirror == (
        {
            "observation.policy": {"order": [1, 0], "signs": [-1, -1]},
            "observation.critic": {"order": [0], "signs": [1]},
            "action": {"order": [1, 0], "signs": [1, 1]},
        },
        {
            "observation.policy": {"order": [0, 1], "signs": [1, 1]},
            "observation.critic": {"order": [0], "signs": [-1]},
            "action": {"order": [0, 1], "signs": [-1, -1]},
        },
    )
    assert tc.PPO(env, config).learn(1).core.policy.symmetry
    as_loss = {"use_data_augmentation": False, "use_mirror_loss": True, "mirror_loss_coeff": 0.5}
    assert from_rsl_rl(env, **as_loss).mirror == config.mirror
    assert not from_rsl_rl(None, use_data_augmentation=False).mirror


def shifted(env, obs, actions):
    return obs.repeat(2), torch.cat([actions, 3 - actions])


@pytest.mark.parametrize(
    ("symmetry", "message"),
    [
        ({"data_augmentation_func": shifted}, "only change their places and signs"),
        ({"data_augmentation_func": "this:s"}, "import its module first"),
        ({"data_augmentation_func": "math.mirror"}, "not there"),
    ],
)
def test_a_symmetry_that_cannot_be_honoured_is_refused(symmetry, message):
    with pytest.raises(ValueError, match=message):
        from_rsl_rl(for_rsl_rl(Clocks()), **symmetry)
    with pytest.raises(ValueError, match="needs the env"):
        from_rsl_rl(None, **symmetry)
