"""Policies with memory: against torch's LSTM, RecurrentPPO, and a state carried by hand."""

import copy
from functools import partial

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from guard_pages import guarded
from oracle import TOLERANCE, relative_error
from recall import trained_agents
from recorded import CASES, Drift
from toy_envs import Counter, FindTheSquare
from twins import lstm_twin, paired, randomised, torch_twin

import trustclip as tc
from trustclip.backends.cpu.networks import lstm
from trustclip.envs.stepping.step_limit import StepLimit
from trustclip.explain.episodes import Decisions
from trustclip.nn import Epsilon
from trustclip.policies.layers.base import Batch
from trustclip.policies.layers.lstm import LSTM
from trustclip.ppo.learner import Rates
from trustclip.ppo.ranks import Ranks
from trustclip.ppo.rollout import Rollout, shuffled
from trustclip.report.camera import camera_on

SMALL = tc.PPOConfig(policy="lstm", lstm_hidden_size=12, net_arch=[9], n_envs=3, n_steps=23)
CRITICS = {
    "own": {},
    "linear": {"enable_critic_lstm": False},
    "shared": {"enable_critic_lstm": False, "shared_lstm": True},
}


def random_lstm(n_inputs, n_units, dtype=np.float32):
    layer = LSTM("lstm", n_inputs, n_units)
    layer.attach(np.zeros(layer.size, dtype))
    return randomised(layer)


def both_passes(layer, x, starts, memory, grad, placed=np.copy):
    """The kernels' outputs, last memory and gradients, with each array `placed` in memory."""
    (n_steps, n_rows), size, dtype = starts.shape, layer.n_units, layer.parameters.dtype

    def rows(values):
        return placed(np.ascontiguousarray(values, dtype).reshape(-1, values.shape[-1]))

    shared = placed(layer.parameters), rows(x), placed(starts.ravel()), n_rows
    memory, outputs = rows(memory), rows(0 * grad)
    kept = rows(np.zeros((n_steps * n_rows, lstm.KEPT_BLOCKS * size)))
    lstm.lstm_forward(*shared, memory, kept, outputs)
    gradients = placed(np.full(layer.size, np.nan, dtype))
    workspace = placed(np.zeros(lstm.workspace_size(n_steps, n_rows, size, x.shape[2]), dtype))
    grad_inputs = rows(np.full(x.shape, np.nan))
    lstm.lstm_backward(*shared, kept, rows(grad), gradients, grad_inputs, workspace)
    return outputs.reshape(grad.shape), memory, gradients, grad_inputs.reshape(x.shape)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("n_steps", "n_rows", "size"), [(1, 1, 1), (40, 8, 64), (7, 15, 19)])
def test_the_gradient_through_time_is_torchs(n_steps, n_rows, size, dtype):
    rng, layer = np.random.default_rng(0), random_lstm(5, size, dtype)
    x, grad = (rng.standard_normal((n_steps, n_rows, n)) for n in (5, size))
    starts, memory = rng.random((n_steps, n_rows)) < 0.1, rng.standard_normal((n_rows, 2 * size))
    twin, state, expected = lstm_twin(layer), torch.tensor(memory)[None].chunk(2, 2), []
    inputs = torch.tensor(x, requires_grad=True)
    for step in range(n_steps):
        state = [each * torch.tensor(~starts[step, :, None]) for each in state]
        output, state = twin(inputs[step : step + 1], state)
        expected.append(output)
    torch.cat(expected).backward(torch.tensor(grad))

    outputs, last, gradients, grad_inputs = both_passes(layer, x, starts, memory, grad)
    assert relative_error(grad_inputs, inputs.grad) <= TOLERANCE[dtype]
    assert relative_error(outputs, torch.cat(expected)) <= TOLERANCE[dtype]
    assert relative_error(last, torch.cat(state, 2)[0]) <= TOLERANCE[dtype]
    for theirs, ours in paired(twin, layer.layers(gradients), "_l0"):
        assert relative_error(ours, theirs.grad) <= TOLERANCE[dtype]


@pytest.mark.parametrize("before", [False, True])
def test_the_kernels_stay_inside_their_arrays(before):
    layer, rng = random_lstm(3, 11), np.random.default_rng(0)
    x, grad = (rng.standard_normal((4, 5, n), np.float32) for n in (3, 11))
    starts, memory = rng.random((4, 5)) < 0.3, np.ones((5, 22), np.float32)
    edged = both_passes(layer, x, starts, memory, grad, partial(guarded, before=before))
    np.testing.assert_equal(edged, both_passes(layer, x, starts, memory, grad))


def sb3_pairs(theirs, ours):
    weights = ours.weights()
    networks = {
        "actor": [*theirs.mlp_extractor.policy_net[::2], theirs.action_net],
        "critic": [*theirs.mlp_extractor.value_net[::2], theirs.value_net],
        "critic_linear": [theirs.critic] if theirs.critic else [],
    }
    for name, layers in networks.items():
        for index, layer in enumerate(layers):
            yield layer.weight, weights[f"{name}.{index}.weight"].T
            yield layer.bias, weights[f"{name}.{index}.bias"]
    lstms = theirs.lstm_actor, theirs.lstm_critic
    for network, layer in zip([ours.actor_network, ours.critic_network], lstms, strict=True):
        yield from paired(layer, network.layers[0].layers(), "_l0") if layer else ()


@pytest.mark.parametrize("critic", CRITICS)
def test_a_whole_rollout_update_equals_recurrent_ppos(critic, monkeypatch):
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.logger import Logger

    settings = {"n_steps": 40, "batch_size": 120, "learning_rate": 3e-3, "ent_coef": 0.02}
    networks = {"lstm_hidden_size": 12, "net_arch": [9], **CRITICS[critic]}
    env = make_vec_env("CartPole-v1", 3, seed=0)
    model = RecurrentPPO("MlpLstmPolicy", env, seed=0, policy_kwargs=networks, **settings)
    model.set_logger(Logger(None, []))
    _, callback = model._setup_learn(240)
    for _ in range(2):  # the second starts from memories that are not empty
        model.collect_rollouts(model.env, callback, played := model.rollout_buffer, 40)

    config = SMALL.replace(chunk_length=40, **settings, **networks)
    trainer = tc.PPO("CartPole-v1", config).core.trainer
    for theirs, ours in sb3_pairs(model.policy, trainer.policy):
        ours[...] = theirs.detach().numpy()
    rollout = Rollout(trainer.policy, 40, 3)
    rollout.inputs[...], rollout.starts[...] = played.observations, played.episode_starts
    for name in "actions", "log_probs", "values", "advantages", "returns":
        getattr(rollout, name)[...] = getattr(played, name)
    states = (
        played.hidden_states_pi,
        played.cell_states_pi,
        played.hidden_states_vf,
        played.cell_states_vf,
    )
    rollout.memories[0] = np.hstack([each[0, 0] for each in states])[
        :, : trainer.policy.memory_size
    ]
    rollout.valid[...], before = True, trainer.policy.parameters.copy()
    assert rollout.starts[1:].any()
    assert rollout.memories.any()

    order = shuffled(rollout, config, np.random.default_rng(0))
    trainer.learner.update(rollout, order, Rates.at(config, 1.0), Ranks())
    monkeypatch.setattr(np.random, "randint", lambda *_: 0)  # or it cuts one sequence in two
    model.train()
    assert np.abs(trainer.policy.parameters - before).max() > 0.02
    for theirs, ours in sb3_pairs(model.policy, trainer.policy):
        np.testing.assert_allclose(ours, theirs.detach().numpy(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("chunk_length", [None, 1, 5, 99])
@pytest.mark.parametrize("case", ["discrete, varied", "mixed, varied"])
def test_a_replayed_rollout_gives_every_ratio_as_1_and_each_row_once(case, chunk_length):
    space, mask_size, settings = CASES[case]
    config = SMALL.replace(learning_rate=0, batch_size=11, chunk_length=chunk_length, **settings)
    config, history = config.replace(use_sde="mixed" in case), []
    agent = tc.PPO(partial(Drift, space, mask_size), config)
    randomised(agent.core.policy.actor)
    rollout = agent.learn(2 * 69, history.append).core.trainer.rollout
    assert [metrics.approx_kl for metrics in history] == [0, 0]
    assert not agent.core.state()["last_update"]["log_ratios"].any()
    order = shuffled(rollout, config, np.random.default_rng(0))
    assert (np.sort(order.rows) == np.arange(69)).all()


class TwoLstms(torch.nn.Module):
    """A torch copy of the built-in policy, through the interface for users' recurrent modules."""

    def __init__(self, policy):
        super().__init__()
        self.memory_size = policy.memory_size
        networks = policy.actor_network, policy.critic_network
        self.lstms = torch.nn.ModuleList(lstm_twin(each.layers[0]) for each in networks)
        self.mlps = torch.nn.ModuleList(map(torch_twin, (policy.actor, policy.critic)))

    def forward(self, observations, memory):
        before, results, after = iter(memory[None].chunk(4, 2)), [], []
        for layer, mlp in zip(self.lstms, self.mlps, strict=True):
            output, state = layer(observations[None], (next(before), next(before)))
            results, after = [*results, mlp(output[0])], [*after, *state]
        return tuple(results), torch.cat(after, 2)[0]


def idling(make):
    """In next-step mode, a step after each episode's end is padding."""
    return gym.vector.VectorWrapper(gym.vector.SyncVectorEnv([make] * 3))


def test_a_users_recurrent_module_takes_the_compiled_learners_steps():
    space, mask_size, _ = CASES["mixed, varied"]
    config = SMALL.replace(batch_size=20, chunk_length=5, n_epochs=2, ent_coef=0.01)
    ours = tc.PPO(idling(partial(Drift, space, mask_size)), config)
    module, plain = TwoLstms(ours.core.policy), {"policy": "auto", "net_arch": [64, 64]}
    config = config.replace(lstm_hidden_size=256, **plain)
    tc.PPO(idling(partial(Drift, space, mask_size)), config, policy=module).learn(100)
    trained = TwoLstms(ours.learn(100).core.policy)
    for found, expected in zip(module.parameters(), trained.parameters(), strict=True):
        np.testing.assert_allclose(found.detach(), expected.detach(), atol=1e-5)


def test_padding_changes_no_gradient_and_no_figure():
    config = SMALL.replace(learning_rate=0, batch_size=69, chunk_length=10, n_epochs=1)
    trainer = tc.PPO(idling(Counter), config).learn(1).core.trainer
    rollout, results = trainer.rollout, []
    assert not rollout.valid.all()
    for padding in 0, 1000:
        for name in "inputs", "actions", "log_probs", "values", "advantages", "returns":
            getattr(rollout, name)[~rollout.valid] = padding
        order = shuffled(rollout, config, np.random.default_rng(0))
        losses = trainer.learner.update(rollout, order, Rates.at(config, 1.0), Ranks())
        results.append([losses.copy(), trainer.learner.gradients.copy()])
    np.testing.assert_equal(*results)


@pytest.mark.parametrize("critic", CRITICS)
def test_a_truncation_is_valued_under_the_memory_from_before_the_reset(critic):
    config = SMALL.replace(n_envs=1, n_steps=4, gamma=0.5, learning_rate=0, **CRITICS[critic])
    agent = tc.PPO(partial(Counter, ends=(False, True)), config)
    policy, episode = agent.core.policy, torch.tensor([[step, 1.0] for step in range(4)]).double()
    front = policy.critic_network.stages[0]
    randomised(policy.critic)
    features = torch_twin(front)(episode) if critic == "linear" else lstm_twin(front)(episode)[0]
    policy.critic.layers()[-1][1][0] += 10 - torch_twin(policy.critic)(features[-1]).item()
    assert agent.learn(4).core.trainer.rollout.returns[2, 0] == pytest.approx(
        1 + 0.5 * 10, abs=1e-5
    )


def test_one_envs_new_episode_clears_its_memory_alone():
    agent, x = tc.PPO("Pendulum-v1", SMALL), np.ones((2, 3), np.float32)
    randomised(agent.core.policy.actor)
    steady, reset = agent.player(n_envs=2), agent.player(n_envs=2)
    fresh, _ = steady(x), reset(x)
    reset.reset([True, False])
    second = steady(x)
    np.testing.assert_array_equal(reset(x), [fresh[0], second[1]])
    assert fresh[0] != second[0]
    with pytest.raises(ValueError, match=r"agent\.player"):
        agent.predict(x[0])


def test_a_mask_with_one_legal_action_gives_log_probability_0():
    class OneWay(Counter):
        def action_masks(self):
            return [False, True]

    agent, history = tc.PPO(OneWay, SMALL), []
    rollout = agent.learn(1, history.append).core.trainer.rollout
    assert rollout.actions.all()
    assert not rollout.log_probs.any()
    assert np.isfinite(history[0].policy_loss)


@pytest.fixture(scope="module")
def example_agents():
    return trained_agents()


def test_in_the_example_only_the_agents_with_memory_succeed(example_agents):
    scores = {name: agent.evaluate(200).mean_return for name, agent in example_agents.items()}
    assert scores == {"MLP": pytest.approx(0.5, abs=0.15), "GRU": 1, "LSTM": 1}


@pytest.fixture(params=["LSTM", "GRU"])
def recalling(request, example_agents):
    return example_agents[request.param]


def test_every_way_of_acting_carries_the_cue_to_the_question(recalling, tmp_path):
    policy = recalling.core.policy
    recalling.export(tmp_path / "agent.onnx", values=True)
    session, player = onnxruntime.InferenceSession(tmp_path / "agent.onnx"), recalling.player()
    for cue in 0, 1:
        episode = np.float32([np.eye(3)[cue], [0, 0, 0], [0, 0, 0], [0, 0, 1]])
        with torch.no_grad():
            if policy.kind == "module":
                memory = torch.zeros(1, policy.memory_size)
                for observation in torch.tensor(episode):
                    features, memory = policy.network.body(observation[None], memory)
                logits, value = (head(features) for head in policy.network.heads)
            else:
                twin, memory = TwoLstms(policy), torch.zeros(1, policy.memory_size).double()
                for observation in torch.tensor(episode).double():
                    (logits, value), memory = twin(observation[None], memory)
        player.reset()
        state = np.zeros((1, policy.memory_size), np.float32)
        for observation in episode:
            action, found, state = session.run(None, {"observation": [observation], "state": state})
            assert action == player(observation)
        assert action == logits.argmax().item() == cue
        np.testing.assert_allclose(state, memory, atol=1e-5)
        assert found[0] == pytest.approx(value.item(), abs=1e-5)

        why = recalling.explain(list(episode))
        assert (why.action, why.by_step.shape) == (cue, (4, 3))
        assert why.output == pytest.approx((logits.max() - logits.min()).item(), rel=1e-4)
        assert not why.by_step[1:3].any()
        assert why.by_step[0, cue] != 0


def test_the_reports_episode_is_explained_as_the_user_would_explain_it(recalling):
    from trustclip.explain.decision import Explainer

    policy = recalling.core.policy
    with camera_on(recalling) as camera:
        *_, last = Decisions(policy, camera.driver, 0, StepLimit(10, 10))
    expected = recalling.explain(list(last.inputs))
    np.testing.assert_array_equal(Explainer(policy)(last).by_step, expected.by_step)
    assert expected.action == last.inputs[0].argmax()
    with pytest.raises(ValueError, match="a list of all of the episode's"):
        recalling.explain(last.inputs[0])


def test_relevance_through_time_is_conserved_where_there_are_no_biases():
    policy = tc.PPO("CartPole-v1", SMALL).core.policy
    layer, batch = randomised(policy.actor_network.layers[0]), Batch(policy, 1, n_steps=9)
    for _, bias in layer.layers():
        bias[...] = 0
    batch.inputs[...] = np.random.default_rng(0).standard_normal((9, 4))
    forward = layer.forward_pass(batch, batch.inputs)
    forward.run(9)
    by_step = layer.relevance(forward, forward.outputs[-1:], Epsilon(1e-12))
    assert by_step.sum() == pytest.approx(forward.outputs[-1].sum(), rel=1e-3)
    assert np.abs(by_step[:-1]).sum() > 0.1 * np.abs(by_step).sum()


@pytest.mark.filterwarnings("error:the envs' state")
@pytest.mark.parametrize(
    ("env", "changes"),
    [
        ("trustclip/PendulumNoVel-v1", {"use_sde": True, "frame_stack": 2}),
        ("CartPole-v1", {"n_workers": 2, **CRITICS["shared"]}),
    ],
)
def test_a_run_with_memory_resumes_exactly(tmp_path, env, changes):
    config = SMALL.replace(normalize=True, **changes)
    whole, half = tc.PPO(env, config).learn(138), tc.PPO(env, config).learn(69)
    half.save(tmp_path / "half")
    resumed = tc.PPO.load(tmp_path / "half").learn(69)
    np.testing.assert_array_equal(resumed.core.policy.parameters, whole.core.policy.parameters)
    for agent in whole, half, resumed:
        agent.close()


class Squares(FindTheSquare):
    """Its episodes last until the first right answer."""

    def step(self, action):
        _, reward, *_ = super().step(action)
        return self.reset()[0], reward, reward > 0, False, {}


@pytest.mark.parametrize("critic", CRITICS)
def test_images_get_a_cnn_before_their_lstm(tmp_path, critic):
    config, history = SMALL.replace(n_steps=7, batch_size=21, n_epochs=1, **CRITICS[critic]), []
    agent = tc.PPO(Squares, config)
    before = copy.deepcopy(agent.core.policy.weights())
    agent.learn(42, history.append).save(tmp_path / "agent")
    after = tc.PPO.load(tmp_path / "agent").core.policy.weights()
    assert max(metrics.approx_kl for metrics in history) < 1e-10
    unchanged = [name for name in after if np.array_equal(after[name], before[name])]
    assert unchanged == ["log_std"]


def test_settings_that_do_not_fit_together_are_named():
    with pytest.raises(ValueError, match="lstm_hidden_size needs policy 'lstm'"):
        tc.PPO("CartPole-v1", tc.PPOConfig(lstm_hidden_size=8))
    with pytest.raises(ValueError, match="shared_lstm needs enable_critic_lstm"):
        SMALL.replace(shared_lstm=True)
