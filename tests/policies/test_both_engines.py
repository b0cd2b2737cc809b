"""The built-in networks, held equal in the two engines, and moved between them."""

from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch
from driving import weights
from gymnasium import spaces
from gymnasium.spaces import Box, Discrete
from processes import TESTS
from toy_envs import FindTheSquare, Masked, Sampled
from toy_games import Shifts

import trustclip as tc
from trustclip import nn
from trustclip.checkpoints.files import read_checkpoint
from trustclip.policies.compiled import CompiledPolicy
from trustclip.policies.layers.dense import stacked


def image(*shape):
    return Box(0, 255, shape, np.uint8)


class Slides(Sampled):
    """Episodes of five random observations, which are cut short. Rewards follow the action."""

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return super().reset(seed=seed)

    def step(self, action):
        self.time += 1
        reward = float(np.sum(action)) - self.time
        return self.observation_space.sample(), reward, False, self.time == 5, {}


class PictureShifts(Shifts):
    observations = image(5, 4, 2)

    def observe(self, agent):
        return np.random.default_rng([self.time, ord(agent)]).integers(0, 256, (5, 4, 2), np.uint8)


CHOICE, REALS = Discrete(4), Box(-1, 1, (2,))
MIXED = spaces.Dict(a=Discrete(3), b=image(37, 36, 3), c=Box(-1, 1, (2,)), d=image(2, 5, 4))
LSTM = {"policy": "lstm", "lstm_hidden_size": 9, "chunk_length": 5}
# Name -> (env, settings).
CASES = {
    "large, masked": (lambda: Masked(Slides(image(2, 36, 41), CHOICE)), {"target_kl": 1.0}),
    "stacked, gSDE": (
        partial(Slides, image(2, 5, 6, 3), REALS),
        {"frame_stack": 2, "use_sde": True, "net_arch": {"pi": [7], "vf": [5, 6]}},
    ),
    "floats": (partial(Slides, Box(-2, 2, (6, 7)), REALS), {"policy": "cnn", "normalize": True}),
    "dict": (partial(Slides, MIXED, CHOICE), {"frame_stack": 2, "norm_obs": True}),
    "critic_state": (PictureShifts, {"critic_state": True, "desired_kl": 0.01}),
    "lstm": (partial(Slides, image(4, 5), CHOICE), LSTM),
    "shared lstm": (
        partial(Slides, spaces.Tuple([image(4, 5), CHOICE]), REALS),
        LSTM | {"enable_critic_lstm": False, "shared_lstm": True},
    ),
    "linear critic": (partial(Slides, image(4, 5), CHOICE), LSTM | {"enable_critic_lstm": False}),
}
FLAT = Box(-1, 1, (3,))
SENSED = partial(Slides, spaces.Dict(sensor=FLAT, truth=Box(2, 4, (5,))), REALS)
PRIVILEGED = {"actor_keys": ["sensor"], "critic_keys": ["truth"], "normalize": True}
LINEAR_CRITIC = LSTM | {"enable_critic_lstm": False}
MLP_CASES = {
    "mlp, masked": (lambda: Masked(Slides(FLAT, CHOICE)), {"activation": "gelu"}),
    "mlp, gSDE": (partial(Slides, FLAT, REALS), {"use_sde": True, "frame_stack": 2}),
    "mlp, flat image": (partial(Slides, image(3, 2), CHOICE), {"policy": "mlp", "normalize": True}),
    "mlp, privileged": (SENSED, PRIVILEGED | {"net_arch": {"pi": [], "vf": [5, 6]}}),
    "mlp, critic_state": (Shifts, {"critic_state": True}),
    "mlp lstm": (partial(Slides, FLAT, CHOICE), LSTM),
    "mlp lstm, shared": (partial(Slides, FLAT, REALS), LINEAR_CRITIC | {"shared_lstm": True}),
    "mlp lstm, linear critic": (partial(Slides, FLAT, CHOICE), LINEAR_CRITIC),
    "mlp lstm, privileged": (SENSED, LSTM | PRIVILEGED),
    "mlp lstm, privileged, no critic's": (SENSED, LINEAR_CRITIC | PRIVILEGED),
    "mlp lstm, critic_state": (Shifts, LSTM | {"critic_state": True}),
}
CASES |= MLP_CASES
SMALL = tc.PPOConfig(n_envs=2, n_steps=12, batch_size=10, n_epochs=2, ent_coef=0.01)


def trained(case, tmp_path):
    env, settings = CASES[case]
    agent = tc.PPO(env, SMALL.replace(**settings)).learn(1)
    assert isinstance(agent.core.policy, CompiledPolicy)
    agent.save(tmp_path / "agent")
    return agent, env


@pytest.mark.filterwarnings("ignore:the envs' state could not be restored")
@pytest.mark.parametrize("case", CASES)
def test_from_one_checkpoint_both_engines_take_the_same_steps(case, tmp_path, on_torch):
    agent, env = trained(case, tmp_path)
    history, states = [], []
    for load in tc.PPO.load, partial(on_torch, tc.PPO.load):
        load(tmp_path / "agent", env).learn(1, history.append).save(tmp_path / "next")
        states.append(read_checkpoint(tmp_path / "next"))
    timeless = [metrics._replace(seconds=0, steps_per_second=0) for metrics in history]
    # A CNN's ReLUs, which round to either side of 0, make its updates differ more.
    share = 1e-4 if case in MLP_CASES else 1e-3
    np.testing.assert_allclose(*timeless, rtol=share, atol=1e-5)

    def assert_near(found, expected, share):
        assert found.shape == expected.shape
        assert np.linalg.norm(found - expected) <= share * np.linalg.norm(expected)

    ours, theirs = states
    assert ours["policy"].keys() == theirs["policy"].keys()
    for name, before in weights(agent).items():
        if before.size:
            assert (ours["policy"][name] != before).any()
            assert_near(ours["policy"][name] - before, theirs["policy"][name] - before, 2 * share)
            for moment in ours["optimizer"].keys() - {"steps"}:
                assert_near(*(each["optimizer"][moment][name] for each in states), share)
            assert theirs["optimizer"]["steps_of"][name] == ours["optimizer"]["steps"]

    back = tc.PPO.load(tmp_path / "next", env).core.state()  # torch's file, in the compiled engine
    np.testing.assert_equal(back["policy"], theirs["policy"])
    for name, expected in theirs["optimizer"]["square"].items():
        np.testing.assert_array_equal(back["optimizer"]["square"][name], expected)


@pytest.mark.parametrize("env", [FindTheSquare, "CartPole-v1"])
def test_an_untrained_agent_of_torchs_trains_in_the_compiled_engine(env, tmp_path, on_torch):
    on_torch(tc.PPO, env, SMALL).save(tmp_path / "agent")  # Adam has no moments yet
    assert tc.PPO.load(tmp_path / "agent", env).learn(24).steps == 24


def test_an_lstm_on_torch_resumes_bit_for_bit(tmp_path, on_torch):
    agent = on_torch(tc.PPO, "CartPole-v1", SMALL.replace(**LSTM)).learn(24)
    agent.save(tmp_path / "agent")
    resumed = on_torch(tc.PPO.load, tmp_path / "agent")
    np.testing.assert_equal(weights(resumed.learn(24)), weights(agent.learn(24)))


@pytest.mark.parametrize("case", ["mlp, gSDE", "mlp lstm, shared", "mlp lstm, privileged"])
def test_an_mlp_on_torch_acts_and_is_exported_as_the_compiled_one(case, tmp_path, on_torch):
    agent, env = trained(case, tmp_path)
    twin, space = on_torch(tc.PPO.load, tmp_path / "agent"), env().observation_space
    twin.export(tmp_path / "twin.onnx")
    agent.export(tmp_path / "agent.onnx")
    sessions = [onnxruntime.InferenceSession(tmp_path / f"{n}.onnx") for n in ("twin", "agent")]
    name, state = sessions[1].get_inputs()
    state, players = np.zeros((1, state.shape[1]), np.float32), (twin.player(), agent.player())
    space.seed(0)
    for _ in range(3):
        observation = space.sample()
        seen = observation["sensor"] if isinstance(observation, dict) else observation
        feed = {name.name: seen[None], "state": state}
        (action, state), (_, expected_state) = (each.run(None, feed) for each in sessions)
        np.testing.assert_allclose(state, expected_state, atol=1e-6)
        for player in players:
            np.testing.assert_allclose(player(observation), action[0], atol=1e-6)


@pytest.mark.parametrize("case", ["mlp lstm", "mlp lstm, linear critic"])
@pytest.mark.parametrize("target", ["action", "value"])
def test_an_mlp_on_torch_is_explained_by_integrated_gradients(case, target, tmp_path, on_torch):
    agent, _ = trained(case, tmp_path)
    twin = on_torch(tc.PPO.load, tmp_path / "agent")
    episode = np.random.default_rng(0).uniform(-1, 1, (3, 3)).astype(np.float32)
    found, expected = twin.explain([*episode], target), agent.explain([*episode], target)
    assert found.output == pytest.approx(expected.output, rel=1e-4)
    assert found.relevance.any()
    if target == "value":  # the rest is the value of an episode of zeros
        at_zero = agent.explain([*0 * episode], target).output
        assert found.absorbed == pytest.approx(at_zero, abs=1e-5)


@pytest.mark.parametrize("activation", ["tanh", "gelu"])
def test_layers_run_one_by_one_give_their_stacks_numbers(activation, monkeypatch):
    config = SMALL.replace(activation=activation, net_arch=[7, 5])
    expected = tc.PPO("CartPole-v1", config)
    monkeypatch.setattr(
        "trustclip.policies.layers.network.stacked",
        lambda layers: [stacked([x])[0] for x in layers],
    )
    found = tc.PPO("CartPole-v1", config)
    assert len(found.core.policy.actor_network.stages) == 5
    found.core.policy.load_weights(weights(expected))
    found.learn(24), expected.learn(24)
    for name, tensor in weights(expected).items():
        np.testing.assert_allclose(weights(found)[name], tensor, atol=1e-7)
    shares = [each.explain([0.1, -0.2, 0.3, 0.4]).relevance for each in (found, expected)]
    np.testing.assert_allclose(*shares, rtol=1e-3)


def test_weights_start_orthogonal_or_as_torchs_do():
    first = weights(tc.PPO(FindTheSquare))
    for name in "body.layers.0.weight", "body.layers.2.weight", "body.layers.5.weight":
        rows = first[name].reshape(len(first[name]), -1)
        np.testing.assert_allclose(rows @ rows.T, 2 * np.eye(len(rows)), atol=1e-5)
    plain = weights(tc.PPO(FindTheSquare, SMALL.replace(ortho_init=False)))
    assert np.abs(plain["body.layers.2.weight"]).max() == pytest.approx(1 / 12, rel=0.01)


@pytest.mark.parametrize("case", ["stacked, gSDE", "floats", "dict", "lstm", "linear critic"])
def test_the_export_acts_as_the_agent_does(case, tmp_path):
    agent, env = trained(case, tmp_path)
    agent.export(tmp_path / "agent.onnx", values=True)
    session, space = onnxruntime.InferenceSession(tmp_path / "agent.onnx"), env().observation_space
    names = [each.name for each in session.get_outputs()]
    player, feed = agent.player(), {}
    for each in session.get_inputs():
        feed |= {"state": np.zeros((1, each.shape[1]), np.float32)} if each.name == "state" else {}
    space.seed(0)
    for _ in range(3):
        observation = space.sample()
        parts = observation.items() if isinstance(observation, dict) else [("", observation)]
        feed |= {f"observation.{key}".strip("."): np.array([part]) for key, part in parts}
        found = dict(zip(names, session.run(None, feed), strict=True))
        np.testing.assert_allclose(found["action"][0], player(observation), atol=1e-6)
        np.testing.assert_allclose(found["value"], player._player.values, atol=1e-5)
        feed |= {"state": found["next_state"]} if "state" in feed else {}


@pytest.mark.parametrize("rule", [nn.Epsilon(), nn.Gamma(), nn.AlphaBeta()], ids=str)
@pytest.mark.parametrize("case", ["large, masked", "stacked, gSDE", "dict"])
def test_relevance_matches_zennit(case, rule, zennit_rules, tmp_path, on_torch):
    env, settings = CASES[case]
    agent = tc.PPO(env, SMALL.replace(**settings, ortho_init=False, activation="relu"))
    agent.save(tmp_path / "agent")
    twin = on_torch(tc.PPO.load, tmp_path / "agent").core.policy
    network = twin.network.double()
    network.input_type = torch.float64
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
            getattr(zennit_rules, type(rule).__name__)(**vars(rule)).register(layer)
        elif isinstance(layer, torch.nn.ReLU):
            layer.inplace = False

    space = env().observation_space
    space.seed(0)
    observation = space.sample()
    inputs = np.zeros((twin.n_frames, twin.encoder.size))
    inputs[-1] = twin.encoded(observation)[0]
    leaf = torch.tensor(inputs, requires_grad=True)
    seen = []
    network.heads[1].register_forward_hook(lambda _, inputs, output: seen.append(output))
    network(leaf.view(1, *twin.input_shape))
    (value,) = seen  # in float64
    # Zennit's hooks turn gradients into relevance, which dividing pixels by 255 must not shrink.
    (expected,) = torch.autograd.grad(value, leaf, value.detach())
    expected[:, np.repeat(twin.encoder.is_image, twin.encoder.sizes)] *= 255
    expected = np.bincount(twin.encoder.features(None)[1], expected[-1])
    found = agent.explain([observation] if twin.remembers else observation, "value", rule=rule)
    assert found.output == pytest.approx(value.item(), rel=1e-4)
    assert np.linalg.norm(found.relevance - expected) < 1e-3 * np.linalg.norm(expected)


def test_relevance_reaches_earlier_images_through_an_lstm():
    agent = tc.PPO(CASES["lstm"][0], SMALL.replace(**LSTM))
    state = weights(agent)
    for name in state:
        state[name] = state[name] * ("bias" not in name)
    agent.core.policy.load_weights(state)
    found = agent.explain(
        [*np.random.default_rng(0).integers(0, 256, (3, 4, 5), np.uint8)], "value"
    )
    assert found.by_step.shape == (3, 20)
    assert np.abs(found.by_step).sum(axis=1).all()
    assert found.relevance.sum() == pytest.approx(found.output, rel=1e-2)  # only biases absorb


@pytest.mark.filterwarnings("ignore:the envs' state could not be restored")
@pytest.mark.parametrize("engine", ["compiled", "torch"])
def test_a_cnn_of_version_2_acts_as_it_did_and_trains_on(engine, on_torch):
    """The action and the value are what that version gave."""
    env = partial(Sampled, spaces.Dict(a=image(3, 2), b=Discrete(2)), Box(-1, 1, (1,)))
    load = partial(on_torch, tc.PPO.load) if engine == "torch" else tc.PPO.load
    agent = load(path := TESTS / "fixtures" / "version2-cnn.safetensors", env)
    found = agent.predict_batch([{"a": [[0, 50], [100, 150], [200, 250]], "b": 1}])
    assert found.actions.item() == pytest.approx(0.06089428, rel=1e-4)
    assert found.values.item() == pytest.approx(-0.03790103, rel=1e-4)
    np.testing.assert_equal(agent.core.state()["optimizer"], read_checkpoint(path)["optimizer"])
    assert agent.learn(16).steps == 48
