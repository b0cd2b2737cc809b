"""PettingZoo envs as transitions: against scripts worked by hand, and a log that the env keeps."""

from functools import partial

import numpy as np
import pytest
from driving import weights
from gymnasium import spaces
from pettingzoo.utils.wrappers import BaseWrapper
from toy_games import Nim, Shifts, Turns
from twins import randomised

import trustclip as tc
from trustclip.errors import UsageError

FROZEN = tc.PPOConfig(learning_rate=0, n_epochs=1, net_arch=[8], gamma=0.5, gae_lambda=1)
LSTM = {"policy": "lstm", "lstm_hidden_size": 6}


def columns(agent, *names):
    """For each column of the last rollout, the named values of its transitions."""
    rollout = agent.core.trainer.rollout
    return [
        list(zip(*(getattr(rollout, name)[valid, at].tolist() for name in names), strict=True))
        for at, valid in enumerate(rollout.valid.T)
    ]


def one_rollout(env, n_steps, **settings):
    return tc.PPO(env, FROZEN.replace(n_steps=n_steps, **settings)).learn(1)


def value_of(agent, observation):
    return agent.predict_batch([np.float32(observation)]).values[0]


def test_agents_that_leave_have_a_transition_for_each_of_their_steps():
    agent = one_rollout(Shifts, 5)
    a, b = columns(agent, "inputs", "terminated")
    assert a == [([0, 0], False), ([0, 1], True)]
    assert b == [([1, time], time == 4) for time in range(5)]
    assert agent.steps == 7


def test_an_agent_that_joins_earns_only_from_then_on():
    agent = one_rollout(partial(Shifts, (1, 5), (3, 5)), 5, gamma=1)
    _, b = columns(agent, "inputs", "starts", "returns")
    assert [each[:2] for each in b] == [([1, 2], True), ([1, 3], False), ([1, 4], False)]
    assert [each[2] for each in b] == pytest.approx([3, 2, 1])
    assert [(e.env, e.score, e.length) for e in agent.core.training.envs.collector.episodes] == [
        (0, 5, 5),
        (1, 3, 3),
    ]
    result = agent.evaluate(2)
    assert [result.seats[name].mean_return for name in "AB"] == [5, 3]
    assert (result.mean_return, result.mean_info, result.rates) == (4, {"is_success": 0.5}, {})


def test_an_agent_that_comes_back_starts_another_episode():
    def call_roll(self):
        self.agents = ["A"] * (self.time != 2 and self.time < 4) + ["B"] * (self.time < 5)

    a, _ = columns(one_rollout(changed(Shifts, _call_roll=call_roll), 5), "starts", "terminated")
    assert a == [(True, False), (False, True), (True, True)]


def test_a_move_that_the_other_player_wins_after_is_terminal_with_the_loss():
    found = columns(one_rollout(Turns, 2), "rewards", "terminated", "returns")
    assert found == [[(-1, True, pytest.approx(-1))], [(1, True, pytest.approx(1))]]


def test_two_moves_in_a_row_are_two_decisions_and_rewards_in_between_are_summed():
    pay = [(1, 0), (2, 0), (4, 10), (8, 20), (16, 40)]
    agent = one_rollout(partial(Turns, "AABBA", pay), 5)
    a, b = columns(agent, "inputs", "rewards", "terminated")
    assert a == [([0, 0], 1, False), ([0, 1], 2 + 4 + 8, False), ([0, 4], 16, True)]
    assert b == [([1, 2], 10, False), ([1, 3], 20 + 40, True)]
    assert agent.core.trainer.rollout.valid.T.tolist() == [[1, 1, 1, 0, 0], [1, 1, 0, 0, 0]]
    returns = agent.core.trainer.rollout.returns[:3, 0]
    assert returns == pytest.approx([1 + 14 / 2 + 16 / 4, 14 + 16 / 2, 16])


@pytest.mark.parametrize(
    ("env", "n_steps", "finals"),
    [
        (partial(Turns, truncates=True), 2, [(-1, [0, 2]), (1, [1, 2])]),
        (partial(Shifts, truncates=True), 5, [(1, [0, 2]), (1, [1, 5])]),
        (partial(Turns, "AABAB", [(3, 0)] * 5), 3, [(6, [0, 3])]),  # the rollout ends first
    ],
)
def test_what_is_cut_short_is_worth_the_agents_own_next_observation(env, n_steps, finals):
    agent = one_rollout(env, n_steps)
    for column, (reward, final) in zip(columns(agent, "returns"), finals, strict=False):
        assert column[-1][0] == pytest.approx(reward + value_of(agent, final) / 2, abs=1e-5)


class Logged(BaseWrapper):
    """Each agent's [observation, action, reward, ended] by PettingZoo's own rules."""

    def __init__(self, env, logs):
        super().__init__(env)
        self.log = {agent: [] for agent in env.possible_agents}
        logs += self.log.values()

    def step(self, action):
        if action is not None:
            self.log[mover := self.agent_selection].append(
                [self.observe(mover).tolist(), [action], 0, False]
            )
        super().step(action)
        for agent in self.agents if action is not None else ():
            if self.log[agent] and not self.log[agent][-1][3]:
                self.log[agent][-1][2] += self.rewards[agent]
                self.log[agent][-1][3] = self.terminations[agent]


@pytest.mark.parametrize("n_steps", [1, 2, 7, 35])
def test_every_decision_is_trained_on_once_wherever_rollouts_end(n_steps):
    logs, found, played_with = [], [[] for _ in range(6)], [[] for _ in range(6)]
    config = tc.PPOConfig(n_envs=3, n_steps=n_steps, learning_rate=0.01, n_epochs=2)
    agent = tc.PPO(lambda: Logged(Nim(), logs), config)
    while agent.steps < 90:
        before, log_probs = [*map(len, logs)], []
        probabilities = agent.predict_batch(np.eye(12)[1:], True, np.tri(11, 3)).probabilities
        agent.learn(1)
        for at, column in enumerate(columns(agent, "inputs", "actions", "rewards", "terminated")):
            found[at] += map(list, column)
        for at, log in enumerate(logs):
            new = log[before[at] if at < len(before) else 0 :]
            played_with[at] += [probabilities[np.argmax(seen) - 1, x] for seen, (x,), *_ in new]
        for at, column in enumerate(columns(agent, "log_probs")):
            own = played_with[at][len(found[at]) - len(column) : len(found[at])]
            log_probs += zip(np.exp(column).ravel(), own, strict=True)
        assert all(x == pytest.approx(y, rel=1e-5) for x, y in log_probs)
    assert agent.steps == sum(map(len, found))
    for column, log in zip(found, logs, strict=True):
        assert column == log[: len(column)]
        assert len(log) - len(column) in (0, 1)


@pytest.mark.parametrize("settings", [{"frame_stack": 3}, LSTM, {**LSTM, "chunk_length": 3}])
def test_a_players_memory_holds_its_own_turns_alone(settings):
    history, config = [], FROZEN.replace(n_envs=2, n_steps=11, batch_size=11, **settings)
    agent = tc.PPO(partial(Turns, "ABBABBBA", [(0, 0)] * 8), config)
    randomised(agent.core.policy.actor)
    agent.learn(40, history.append)
    assert [metrics.approx_kl for metrics in history] == pytest.approx([0, 0], abs=1e-12)

    player, values = agent.player(), {}
    for seat, times in enumerate([(0, 3, 7), (1, 2, 4, 5, 6)]):
        player.reset()
        for time in times:
            player(np.float32([seat, time]))
            values[seat, time] = player._player.values[0]
    decisions = [each for column in columns(agent, "inputs", "values") for each in column]
    assert len(decisions) == 22
    for inputs, value in decisions:
        assert value == pytest.approx(values[tuple(inputs[-2:])], abs=1e-6)


def test_a_long_rollout_keeps_the_memory_before_each_chunk_and_the_value_after_each_turn():
    history, config = [], FROZEN.replace(n_envs=2, n_steps=75, chunk_length=3, **LSTM)
    agent = tc.PPO(partial(Turns, "ABB" * 60, [(0, 0)] * 180), config)
    randomised(agent.core.policy.actor)
    agent.learn(200, history.append)
    assert [metrics.approx_kl for metrics in history] == pytest.approx([0, 0], abs=1e-12)
    for column in columns(agent, "values", "next_values"):
        values, next_values = np.transpose(column)
        assert len(values) >= 25
        np.testing.assert_array_equal(next_values[:-1], values[1:])


def test_the_normalisers_count_decisions_and_not_waiting():
    env = partial(Turns, "ABBB", [(0, 0), (0, 1), (0, 1), (4, 1)])
    policy = one_rollout(env, 4, normalize=True, critic_state=True).core.policy
    decided_on = [[0, 0], [1, 1], [1, 2], [1, 3], [0, 0]]
    assert policy.observation_normalizer.mean == pytest.approx(np.mean(decided_on, 0), rel=1e-3)
    assert policy.state_normalizer.mean == pytest.approx([12, -1, 2], rel=1e-3)
    assert policy.reward_normalizer.mean == pytest.approx(np.mean([4, 1, 1.5, 1.75]), rel=1e-3)


def test_the_order_of_the_envs_dicts_changes_nothing():
    config = tc.PPOConfig(n_envs=2, n_steps=16, n_epochs=2)
    one, other = (tc.PPO(partial(Shifts, backwards=x), config).learn(100) for x in (False, True))
    np.testing.assert_equal(weights(one), weights(other))


def changed(base, **methods):
    return type(base.__name__, (base,), methods)


def wider_for_b(self, agent):
    return spaces.Discrete(2 + (agent == "B"))


def stepping(change):
    return changed(Shifts, step=lambda self, actions: change(Shifts.step(self, actions)))


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (changed(Shifts, possible_agents=()), {}, "no possible_agents"),
        (partial(Turns, "AC"), {}, "env 0, in step: the agent 'C' is not in possible_agents"),
        (stepping(lambda result: result[:4]), {}, "env 0, in step: it gave 4 values"),
        (stepping(lambda x: (x[0], 1.0, *x[2:])), {}, "the rewards are 1.0: return a dict"),
        (stepping(lambda x: (x[0], {"A": 1}, *x[2:])), {}, "'B' has moved, but is not in the rew"),
        (stepping(lambda x: (x[0], {"A": 1, "B": np.nan}, *x[2:])), {}, "for 'B', gave a NaN"),
        (stepping(lambda x: ({}, *x[1:])), {}, "'A' is in agents, but has no observation"),
        (partial(Shifts, (2, 3), (2, 3)), {}, "no agent is ever to move"),
        (changed(Turns, _was_dead_step=lambda *_: None), {}, "_was_dead_step"),
        (changed(Turns, state=lambda _: [np.inf]), {"critic_state": True}, "finite numbers"),
        ("pettingzoo:classic/tictactoe-v3", {"critic_state": True}, "needs a state"),
        ("pettingzoo:classic/tictactoe-v1", {}, "Available version: v3"),
        ("pettingzoo:classic/tictactoe-v3", {"env_kwargs": {"size": 4}}, "cannot make .*size"),
        ("CartPole-v1", {"snapshot_share": 0.5}, "snapshot_share needs a PettingZoo env"),
    ],
)
def test_what_cannot_be_trained_on_is_refused_by_name(env, settings, message):
    with pytest.raises(UsageError, match=message):
        one_rollout(env, 8, **settings)


def test_padded_agents_share_one_policy():
    env = changed(Shifts, action_space=wider_for_b)
    wrapper = "pettingzoo.utils.wrappers.PadActionSpaceParallelV1"
    agent = one_rollout(env, 5, env_wrapper=wrapper)
    assert (agent.steps, agent.config.groups) == (7, None)
    with pytest.raises(UsageError, match="'A' and 'B' share a policy, but their action spaces"):
        tc.PPO(Shifts).evaluate(1, env=env)
