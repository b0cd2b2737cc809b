"""Agents of PettingZoo envs: matches, snapshots, the critic's state, and the usual features."""

import io
import json
import re
from functools import partial

import numpy as np
import onnxruntime
import pettingzoo
import pytest
import tic_tac_toe
import torch
from driving import weights
from gymnasium import spaces
from processes import assert_same_run
from test_games import FROZEN, LSTM, changed, columns, one_rollout
from toy_games import Nim, Roles, SavedNim, Shifts, Turns, UnseededNim
from twins import lstm_twin, randomised, torch_twin

import trustclip as tc
from trustclip.checkpoints.files import BEST, read_checkpoint
from trustclip.cli.main import run as command
from trustclip.envs.spaces.actions import ActionCodec
from trustclip.errors import UsageError
from trustclip.games.matches import Record
from trustclip.games.opponents import random_action

TICTACTOE = "pettingzoo:classic/tictactoe-v3"
QUICK = tc.PPOConfig(n_envs=4, n_steps=15, batch_size=20, n_epochs=2, net_arch=[16])
EVERYTHING = QUICK.replace(
    **LSTM, normalize=True, frame_stack=2, agent_index=True, critic_state=True,
    snapshot_share=0.5, snapshot_every=70, n_snapshots=2,
)  # fmt: skip


@pytest.fixture(scope="module")
def nim_master():
    config = QUICK.replace(n_envs=8, n_steps=32, batch_size=64, n_epochs=4, learning_rate=0.01)
    return tc.PPO(Nim, config.replace(ent_coef=0.05)).learn(4000)


def test_self_play_finds_the_winning_strategy(nim_master):
    heaps = [1, 2, 3, 5, 6, 7, 9, 10, 11]
    taken = [nim_master.predict(np.eye(12)[x], action_mask=np.arange(3) < x) + 1 for x in heaps]
    assert taken == [heap % 4 for heap in heaps]


def test_a_match_gives_each_seat_its_record(nim_master):
    first_wins = tc.PPO(partial(Turns, "AB", [(0, 0), (1, -1)]))
    result = first_wins.evaluate(10, opponent="random")
    assert result.seats == {"A": Record(5, 0, 0, 1.0), "B": Record(0, 0, 5, -1.0)}
    assert result.rates == {"win_rate": 0.5, "draw_rate": 0, "loss_rate": 0.5}
    assert result.returns.tolist() == [1, -1] * 5
    assert first_wins.evaluate(10).seats == {"A": (10, 0, 0, 1), "B": (0, 0, 10, -1)}

    # Every heap that is dealt is a win for the first player, who here has no luck to wait for.
    assert nim_master.evaluate(22, opponent=nim_master).seats["B"] == (0, 0, 11, -1)
    against_random = nim_master.evaluate(60, opponent="random").seats
    assert against_random["A"] == (30, 0, 0, 1)
    assert 0 < against_random["B"].losses < against_random["B"].wins
    novice = tc.PPO(Nim, QUICK.replace(agent_index=True, n_envs=3))
    assert novice.evaluate(20, opponent=nim_master).seats["B"].losses == 10
    assert nim_master.evaluate(20, opponent=novice).seats["A"].wins == 10


def test_a_seat_that_never_moved_has_a_result_and_a_cut_game_is_counted():
    folds = tc.PPO(partial(Turns, "A", [(-1, 1)]))
    assert folds.evaluate(4, opponent="random").seats["B"] == (2, 0, 0, 1)
    long = tc.PPO(partial(Turns, "AB" * 9, [(0, 0)] * 18))
    with pytest.warns(UserWarning, match="cut 4 of 4"):
        result = long.evaluate(4, opponent="random", max_episode_steps=6)
    assert (result.rates["draw_rate"], result.mean_length) == (1, 3)


@pytest.mark.parametrize(
    ("env", "opponent", "message"),
    [
        ("CartPole-v1", lambda: "random", "needs a PettingZoo env"),
        (Nim, lambda: "best", "must be 'random' or another agent"),
        (Nim, lambda: tc.PPO(Turns), "to play 'B' has the observation space"),
    ],
)
def test_an_opponent_that_cannot_play_is_refused(env, opponent, message):
    with pytest.raises(UsageError, match=message):
        tc.PPO(env).evaluate(2, opponent=opponent())


def test_random_moves_are_uniform_over_what_is_legal():
    space = spaces.Tuple([spaces.Discrete(4), spaces.Box(2, 3, (1,)), spaces.MultiBinary(2)])
    codec, mask = ActionCodec(space), np.array([1, 0, 0, 1, 1, 1, 0, 1], bool)
    rng = np.random.default_rng(0)
    actions = np.array([random_action(codec, mask, rng) for _ in range(400)])
    assert codec.allows(actions, np.tile(mask, (400, 1)))
    assert not codec.allows(np.array([[1, 2.5, 0, 1]]), mask[None])
    assert actions.mean(axis=0) == pytest.approx([1.5, 2.5, 0.5, 1], abs=0.2)


def test_snapshots_play_their_share_with_their_own_weights_and_are_not_trained_on():
    paid = changed(Turns, _play=lambda self, x: ((x, x), "B" if self.time == 1 else None))
    config = FROZEN.replace(n_envs=8, n_steps=100, snapshot_share=0.25)
    agent = tc.PPO(paid, config)
    bias = agent.core.policy.weights()["actor.1.bias"]
    bias[:] = 50, 0
    agent.learn(1)
    bias[:], before = (0, 50), agent.steps
    agent.learn(1)
    transitions = [each for column in columns(agent, "actions", "rewards") for each in column]
    assert len(transitions) == agent.steps - before
    assert all(action == [1] for action, _ in transitions)
    # Each move pays its action to both, so a game pays 1 against a snapshot and 2 otherwise.
    scores = [episode.score for episode in agent.core.training.envs.collector.episodes]
    n_against = 800 - len(transitions)
    assert n_against == pytest.approx(100, abs=30)
    assert sum(scores) < 2 * len(transitions) - n_against + 1
    a_paid = [reward for column in columns(agent, "rewards")[::2] for (reward,) in column]
    assert a_paid.count(1) == pytest.approx(n_against / 2, abs=20)
    assert a_paid.count(2) == 400 - n_against


def test_the_latest_snapshots_are_kept_and_saved(tmp_path):
    config, history = QUICK.replace(snapshot_share=0.3, snapshot_every=1, n_snapshots=3), []
    agent = tc.PPO(Nim, config)
    agent.learn(300, lambda _: history.append(agent.core.policy.parameters.tolist()))
    agent.save(tmp_path / "agent")
    kept = tc.PPO.load(tmp_path / "agent").core.self_play.snapshots
    assert sorted(each.parameters.tolist() for each in kept) == sorted(history[-3:])


def test_only_the_agent_index_lets_one_policy_play_two_roles(tmp_path):
    env, config = partial(Roles, (1, 4), (1, 4)), QUICK.replace(learning_rate=0.02, gamma=0)
    assert tc.PPO(env, config).learn(600).evaluate(2).mean_return == 2
    agent = tc.PPO(env, config.replace(agent_index=True)).learn(600)
    assert agent.evaluate(2).mean_return == 4
    assert [agent.predict([0, 0], agent=name) for name in "AB"] == [0, 1]
    assert agent.predict_batch([[0, 0]] * 2, agents=["B", "A"]).actions.tolist() == [1, 0]
    assert agent.explain([0, 0], agent="B").action == 1
    with pytest.raises(UsageError, match=r"agent must be one of .*'A', 'B'"):
        agent.predict([0, 0])
    with pytest.raises(UsageError, match="several agents' observations"):
        agent.predict(env().reset()[0])
    agent.export(tmp_path / "roles.onnx")
    inputs = {"observation": np.zeros((2, 2), np.float32), "agent": np.arange(2)}
    assert onnxruntime.InferenceSession(tmp_path / "roles.onnx").run(None, inputs)[0].tolist() == [
        0,
        1,
    ]


@pytest.mark.parametrize("settings", [{}, {**LSTM, "chunk_length": 12}])
def test_the_critics_gradient_with_a_state_is_autograds(settings):
    config = FROZEN.replace(n_steps=12, batch_size=24, critic_state=True, max_grad_norm=1e9)
    agent = tc.PPO(Nim, config.replace(**settings))
    policy, rollout = agent.core.policy, agent.learn(1).core.trainer.rollout
    critic, features = torch_twin(policy.critic), torch.tensor(rollout.inputs).double()
    if settings:
        front, memory, steps = (
            lstm_twin(policy.critic_network.layers[0]),
            torch.zeros(2, 1, 2, 6),
            [],
        )
        for row, starts in zip(features, torch.tensor(rollout.starts), strict=True):
            output, memory = front(row[None], [x.double() * ~starts[:, None] for x in memory])
            steps.append(output)
        features = torch.cat(steps)
    heaps = rollout.inputs.argmax(axis=2)
    assert (rollout.states[..., 0] == heaps)[rollout.valid].all()
    values = critic(torch.cat([features, torch.tensor(rollout.states)], 2))[..., 0][rollout.valid]
    np.testing.assert_allclose(values.detach(), rollout.values[rollout.valid], atol=1e-5)
    (0.5 * (values - torch.tensor(rollout.returns[rollout.valid])).square().mean()).backward()
    found = policy.named(agent.core.trainer.learner.gradients)
    np.testing.assert_allclose(found["critic.0.weight"], critic[0].weight.grad.T, atol=1e-5)
    if settings:
        np.testing.assert_allclose(
            found["critic_lstm.0.weight"], front.weight_ih_l0.grad.T, atol=1e-6
        )


def test_a_truncated_episode_is_valued_with_its_final_state():
    agent = one_rollout(partial(Shifts, truncates=True), 5, critic_state=True)
    (*_, (found,)), _ = columns(agent, "returns")
    final = torch_twin(agent.core.policy.critic)(torch.tensor([0, 2, 20, -1, 2]).double())
    assert found == pytest.approx(1 + final.item() / 2, abs=1e-5)


def test_a_torch_critic_learns_from_the_state_and_its_snapshots_are_copies():
    """The observation is always the same, and the reward is a number that only the state holds."""
    coin = changed(
        Turns,
        observe=lambda *_: np.zeros(2, np.float32),
        reset=lambda self, seed: (Turns.reset(self), setattr(self, "coin", seed % 7 - 3)),
        state=lambda self: [self.coin],
        _play=lambda self, _: ((self.coin, 0), None),
    )
    module, history = torch.nn.Linear(2, 4), []
    config = tc.PPOConfig(n_steps=32, learning_rate=0.05, critic_state=True, snapshot_share=0.1)
    agent = tc.PPO(coin, config, policy=module).learn(150, history.append)
    assert history[0].explained_variance < 0.9 < history[-1].explained_variance
    (snapshot,) = agent.core.self_play.snapshots
    assert not torch.equal(snapshot.network.body.bias, module.bias)


def test_the_actor_and_its_export_need_no_state(tmp_path):
    agent = tc.PPO(Nim, QUICK.replace(critic_state=True, normalize=True)).learn(100)
    randomised(agent.core.policy.actor)
    assert agent.evaluate(4, env=changed(Nim, state=None), opponent="random").episodes == 4
    observations, masks = np.eye(12, dtype=np.float32)[1:], np.tri(11, 3, dtype=bool)
    found = agent.predict_batch(observations, True, masks)
    assert np.isnan(found.values).all()
    agent.export(path := tmp_path / "nim.onnx")
    inputs = {"observation": observations, "action_mask": masks}
    assert (onnxruntime.InferenceSession(path).run(None, inputs)[0] == found.actions).all()
    with pytest.raises(UsageError, match="critic_state"):
        agent.export(path, values=True)
    with pytest.raises(UsageError, match="critic_state"):
        agent.explain(observations[0], "value")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("env", [Nim, SavedNim, partial(Shifts, (1, 4), (3, 9))])
def test_resuming_and_workers_give_the_same_run(env, tmp_path):
    whole = tc.PPO(env, EVERYTHING).learn(400)
    tc.PPO(env, EVERYTHING.replace(n_workers=2)).learn(200, total_steps=400).save(tmp_path / "half")
    for n_workers in None, 3:
        resumed = tc.PPO.load(tmp_path / "half", env, settings={"n_workers": n_workers}).learn()
        assert resumed.steps == whole.steps
        np.testing.assert_equal(weights(resumed), weights(whole))
        resumed.close()


def test_a_game_that_cannot_be_played_again_restarts_with_a_warning(tmp_path):
    tc.PPO(UnseededNim, QUICK.replace(n_envs=16)).learn(1).save(tmp_path / "agent")
    with pytest.warns(UserWarning, match="episodes restart"):
        tc.PPO.load(tmp_path / "agent", UnseededNim).learn(1)


def test_predict_takes_an_observation_as_the_env_gives_it(tmp_path):
    tc.PPO(TICTACTOE, QUICK).learn(1).save(tmp_path / "agent")
    agent, env = tc.PPO.load(tmp_path / "agent"), pettingzoo.make("aec", "classic/tictactoe-v3")
    agent.export(tmp_path / "agent.onnx")
    model = onnxruntime.InferenceSession(tmp_path / "agent.onnx")
    env.reset()
    while not env.last()[2]:
        observation = env.last()[0]
        action = agent.predict(observation)
        assert observation["action_mask"][action]
        assert agent.predict_batch([observation]).actions == action
        inputs = {"observation": observation["observation"][None]}
        inputs["action_mask"] = observation["action_mask"][None] > 0
        assert model.run(None, inputs)[0] == action
        env.step(action)
    with pytest.raises(UsageError, match="a dict of observation, action_mask"):
        agent.predict(observation["observation"])


def test_a_zero_sum_run_is_judged_by_its_results_against_random_moves(tmp_path, capsys):
    settings = {"steps": 600, "eval_episodes": 10, "learning_rate": 0.01}
    run = tc.train(Nim, QUICK, out=tmp_path / "whole", **settings)
    assert "steps/s  win_rate 0." in (printed := capsys.readouterr().out)
    assert "return 0.0" not in printed
    metrics = run.metrics
    margins = metrics["eval_info/win_rate"] - metrics["eval_info/loss_rate"]
    assert np.isfinite(margins).sum() == 10
    np.testing.assert_allclose(metrics["eval_return"], margins, atol=1e-6)
    best = read_checkpoint(run.folder / BEST)["progress"]["steps"]
    assert best == metrics["steps"][np.nanargmax(margins.round(6))]

    stopped = tc.train(Nim, QUICK, out=tmp_path / "stopped", callback=lambda _: False, **settings)
    assert_same_run(stopped.resume(Nim).folder, run.folder)
    team = tc.train(Shifts, QUICK, out=tmp_path / "team", steps=100)
    assert team.metrics["eval_return"][-1] == 3.5


def test_the_command_trains_on_an_id_and_sets_two_runs_against_each_other(tmp_path, capsys):
    out = str(tmp_path / "run")
    quick = ["--steps", "64", "--n-envs", "2", "--n-steps", "32", "--eval-episodes", "2"]
    assert not command(["train", "pettingzoo:classic/tictactoe_v3", *quick, "--out", out])
    assert "the preset for" in capsys.readouterr().out
    assert not command(["eval", out, "--episodes", "4"])
    assert "as player_2: " in capsys.readouterr().out
    assert not command(["eval", out, "--episodes", "4", "--opponent", out, "--json"])
    result = json.loads(capsys.readouterr().out)
    first, second = result["seats"].values()
    assert (first["wins"], first["draws"]) == (second["losses"], second["draws"])
    assert result["win_rate"] == result["loss_rate"]
    assert not command(["explain", out, "--episodes", "1"])


def test_a_person_can_play_the_example(tmp_path, monkeypatch, capsys):
    tc.train(TICTACTOE, QUICK, steps=1, eval_episodes=0, out=tmp_path / "run", progress=False)
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(["0", "", *"123456789" * 9])))
    tic_tac_toe.main(tmp_path / "run")
    printed = capsys.readouterr().out
    assert "1 2 3\n4 5 6\n7 8 9\n" in printed
    assert "Choose one of 1, 2, 3" in printed
    assert len(re.findall("You win|A draw|You lose", printed)) >= 2
