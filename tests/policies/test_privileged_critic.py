"""`actor_keys` and `critic_keys`: each network reads its own entries of a Dict, and no others."""

import contextlib
import copy

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from driving import weights
from gymnasium import spaces
from toy_games import Nim
from twins import as_torchs, randomised, torch_twin

import trustclip as tc
from trustclip.policies import choose

KEYS = {"actor_keys": ["sensor", "gear"], "critic_keys": ["truth", "sensor"]}
SMALL = tc.PPOConfig(n_envs=2, n_steps=16, batch_size=16, n_epochs=2, net_arch=[9], **KEYS)
LSTM = {"policy": "lstm", "lstm_hidden_size": 5, "chunk_length": 4}
ENTRIES = {
    "gear": spaces.Discrete(3),
    "sensor": spaces.Box(-1, 1, (2,)),
    "truth": spaces.Box(100, 104, (3,)),
    "spare": spaces.Box(0, 1, (1,)),
}


class Sensed(gym.Env):
    """Random readings, in episodes that are cut after 5 steps. It keeps what it has shown."""

    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, entries=ENTRIES):
        self.observation_space, self.shown = spaces.Dict(entries), []

    def _observation(self):
        self.observation_space.seed(int(self.np_random.integers(2**30)))
        self.shown.append(self.observation_space.sample())
        return self.shown[-1]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._observation(), {}

    def step(self, action):
        self.steps += 1
        return self._observation(), float(np.sum(action)), False, self.steps == 5, {}

    def save_state(self):
        return {"steps": self.steps}

    def load_state(self, state):
        self.steps = int(state["steps"])


def views(observations):
    actor = [np.r_[each["sensor"], np.eye(3)[each["gear"]]] for each in observations]
    return np.array(actor), np.array(
        [np.r_[each["truth"], each["sensor"]] for each in observations]
    )


def only_actors(observation):
    return {key: observation[key] for key in KEYS["actor_keys"]}


@pytest.mark.filterwarnings("error")
def test_each_network_gets_its_entries_in_the_order_that_they_were_named():
    env = Sensed()
    agent = tc.PPO(env, SMALL.replace(n_envs=1, n_steps=6, learning_rate=0))
    critic = torch_twin(randomised(agent.core.policy.critic))
    rollout = agent.learn(1).core.trainer.rollout

    inputs, states = views(env.shown)
    acted_on = [0, 1, 2, 3, 4, 6]  # the sixth is an episode's last
    np.testing.assert_array_equal(rollout.inputs[:, 0], inputs[acted_on])
    np.testing.assert_array_equal(rollout.states[:, 0], states[acted_on])
    values = critic(torch.tensor(states, dtype=torch.float64)).detach().numpy().ravel()
    np.testing.assert_allclose(rollout.values[:, 0], values[acted_on], atol=1e-5)
    np.testing.assert_allclose(rollout.next_values[:, 0], values[[1, 2, 3, 4, 5, 7]], atol=1e-5)
    np.testing.assert_allclose(agent.predict_batch(env.shown).values, values, atol=1e-5)


def test_each_view_has_its_own_normaliser_and_frames():
    env = Sensed()
    agent = tc.PPO(env, SMALL.replace(n_envs=1, n_steps=6, normalize=True, frame_stack=2)).learn(1)
    inputs, states = (each[[0, 1, 2, 3, 4, 6, 7]] for each in views(env.shown))
    np.testing.assert_allclose(agent.core.policy.observation_normalizer.mean, inputs.mean(0), 1e-4)
    np.testing.assert_allclose(agent.core.policy.state_normalizer.mean, states.mean(0), 1e-4)
    older, newer = np.split(agent.core.trainer.rollout.states[:, 0], 2, axis=1)
    np.testing.assert_array_equal(older[1:5], newer[:4])
    assert newer.all()
    assert not older[[0, 5]].any()


def test_both_engines_take_the_same_steps():
    config = SMALL.replace(normalize=True, learning_rate=0.01)
    compiled, with_torch = (
        tc.PPO(Sensed, config),
        tc.PPO(Sensed, config, policy=torch.nn.Identity()),
    )
    with_torch.core.policy.load_weights(before := copy.deepcopy(as_torchs(compiled)))
    compiled.learn(64), with_torch.learn(64)
    for name, tensor in as_torchs(compiled).items():
        np.testing.assert_allclose(weights(with_torch)[name], tensor, atol=1e-5)
        assert np.abs(tensor - before[name]).max() > 1e-3


def test_a_critic_with_memory_learns_as_it_would_if_it_saw_those_entries_alone():
    """Actions change no reading, and rewards are made alike, so only the views could differ."""

    def paid():
        return gym.wrappers.TransformReward(Sensed(), lambda _: 1.0)

    config = SMALL.replace(max_grad_norm=1e9, learning_rate=0.01, **LSTM)
    privileged = tc.PPO(paid, config)
    plain = tc.PPO(paid, config.replace(actor_keys=KEYS["critic_keys"]))
    critics = {name: each for name, each in weights(plain).items() if name.startswith("critic")}
    privileged.core.policy.load_weights(weights(privileged) | critics)
    start = critics["critic_lstm.0.weight"].copy()
    privileged.learn(64), plain.learn(64)
    for name in critics:
        np.testing.assert_array_equal(weights(privileged)[name], weights(plain)[name])
    assert not np.array_equal(weights(plain)["critic_lstm.0.weight"], start)


@pytest.mark.parametrize("settings", [{}, LSTM])
def test_a_camera_on_the_actor_trains_alike_in_both_engines(settings, monkeypatch):
    def env():
        return Sensed(ENTRIES | {"camera": spaces.Box(0, 255, (6, 6, 1), np.uint8)})

    config = SMALL.replace(actor_keys=["camera", "gear"], **settings)
    compiled = tc.PPO(env, config)
    monkeypatch.setattr(choose, "cnn_needs_torch", lambda _: True)
    with_torch = tc.PPO(env, config)
    with_torch.core.policy.load_weights(weights(compiled))
    compiled.learn(1), with_torch.learn(1)
    for name, tensor in weights(compiled).items():
        np.testing.assert_allclose(weights(with_torch)[name], tensor, atol=1e-5)
    with pytest.raises(ValueError, match="cannot read the image 'camera'"):
        tc.PPO(env, config.replace(critic_keys=None))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("settings", [{}, {"frame_stack": 3, "n_workers": 2}, LSTM])
def test_it_resumes_exactly_and_is_deployed_with_the_actors_entries_alone(settings, tmp_path):
    with contextlib.closing(tc.PPO(Sensed, SMALL.replace(normalize=True, **settings))) as agent:
        agent.learn(1).save(tmp_path / "agent")
        with contextlib.closing(tc.PPO.load(tmp_path / "agent", Sensed)) as loaded:
            np.testing.assert_equal(weights(loaded.learn(1)), weights(agent.learn(1)))
    assert agent.evaluate(1, env=Sensed(only_actors(ENTRIES))).mean_length == 5

    randomised(agent.core.policy.actor)
    agent.export(tmp_path / "actor.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "actor.onnx")
    shapes = {each.name: each.shape[1:] for each in session.get_inputs()}
    state = {"state": np.zeros([1, *shapes.pop("state")], "f4")} if settings else {}
    assert shapes == {"observation.sensor": [2], "observation.gear": []}
    whole, deployed, (observation, _) = (
        agent.player(),
        agent.player(),
        (env := Sensed()).reset(seed=0),
    )
    for _ in range(4):
        given = only_actors(observation)
        feed = {f"observation.{key}": np.array([value]) for key, value in given.items()}
        action, *next_state = session.run(None, feed | state)
        state = dict(zip(state, next_state, strict=True))
        np.testing.assert_array_equal(expected := whole(observation), deployed(given))
        np.testing.assert_allclose(action[0], expected, atol=1e-5)
        observation = env.step(expected)[0]


def test_without_the_critics_entries_there_is_no_value(tmp_path):
    agent, (observation, _) = tc.PPO(Sensed, SMALL), Sensed().reset(seed=0)
    assert agent.predict_batch([only_actors(observation)]).values is None
    assert (
        agent.predict_batch({key: [each] for key, each in observation.items()}).values is not None
    )
    assert agent.explain(only_actors(observation)).feature_names == [
        "sensor[0]",
        "sensor[1]",
        "gear",
    ]
    with pytest.raises(ValueError, match="critic_keys"):
        agent.explain(observation, "value")
    with pytest.raises(ValueError, match="critic_keys"):
        agent.export(tmp_path / "actor.onnx", values=True)


def test_a_mask_in_the_observation_is_honoured_even_if_it_is_not_named():
    class Choosing(Sensed):
        action_space = spaces.Discrete(3)

        def step(self, action):
            assert action == 1
            return super().step(action)

    mask = spaces.Box(np.int8([0, 1, 0]), np.int8([0, 1, 0]), dtype=np.int8)
    assert (
        tc.PPO(lambda: Choosing(ENTRIES | {"action_mask": mask}), SMALL).learn(1).core.policy.masked
    )


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Sensed, {"critic_keys": "truht"}, "critic_keys names 'truht', but .* 'truth'"),
        ("CartPole-v1", {}, "entries of a Dict observation, not Box"),
        (Nim, {}, "see critic_state"),
        (Sensed, LSTM | {"shared_lstm": True, "enable_critic_lstm": False}, "shared_lstm needs"),
    ],
)
def test_views_that_cannot_work_are_refused(env, settings, message):
    with pytest.raises(ValueError, match=message):
        tc.PPO(env, SMALL.replace(**settings))
