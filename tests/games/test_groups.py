"""A policy for each group, `fixed`, and scores by group: against the env's own log."""

import json
from collections import Counter
from functools import partial

import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from pettingzoo.utils.wrappers import BaseParallelWrapper
from processes import assert_same_run
from steered_envs import hooks
from test_games import LSTM, changed
from toy_games import Hunt, Nim, Shifts, Turns, UnevenNim

import trustclip as tc
from trustclip.checkpoints.files import BEST, read_checkpoint
from trustclip.cli.main import run as command
from trustclip.errors import UsageError

QUICK = tc.PPOConfig(n_envs=3, n_steps=10, batch_size=20, n_epochs=2, net_arch=[16])
WOLVES = ["wolf_0", "wolf_1"]
AHEAD = np.float32([0, 0])  # what a wolf sees of cue 1


def names_the_cue(observation, agent):
    return int(observation[0]) + 1


def misses_the_cue(observation, agent):
    return (int(observation[0]) + 2) % 3


def stands(observation, agent):
    return np.float32([10 + 2 * observation])


def all_weights(agent):
    return {name: policy.weights() for name, policy in agent.core.roles.policies.items()}


@pytest.fixture(scope="module")
def hunt(tmp_path_factory):
    config = QUICK.replace(n_envs=4, n_steps=16, batch_size=32, n_epochs=4, gamma=0.0)
    out = tmp_path_factory.mktemp("hunt")
    settings = {"learning_rate": 0.02, "log_std_init": -1, "eval_episodes": 4}
    return tc.train(Hunt, config, steps=6000, out=out, **settings)


def test_groups_form_by_their_spaces_and_each_learns_its_own_task(hunt, tmp_path):
    agent = tc.PPO.load(hunt.folder, Hunt)
    assert agent.config.members == {"wolf": WOLVES, "sheep": ["sheep"]}
    assert agent.config.overrides("sheep") == {"rescale_actions": True}
    result = agent.evaluate(10)
    assert result.groups["wolf"] == result.mean_return == 8
    assert -10 < result.groups["sheep"] < -8
    assert agent.predict(AHEAD, agent="wolf_1") == agent.player()(AHEAD, agent="wolf_0") == 1
    assert agent.explain(AHEAD, agent="wolf_0").action == 1
    steps = agent.predict_batch([0, 1, 2], agents=["sheep"] * 3).actions
    assert steps.ravel() == pytest.approx([10, 12, 14], abs=0.5)
    assert [*agent.rank_features(1, group="sheep", measured_episodes=2).shares] == ["observation"]

    agent.export(tmp_path / "sheep.onnx", group="sheep")
    model = onnxruntime.InferenceSession(tmp_path / "sheep.onnx")
    assert model.run(None, {"observation": np.arange(3)})[0] == pytest.approx(steps, abs=1e-4)
    for call, message in [
        (lambda: agent.predict(AHEAD), "agent must be one of"),
        (lambda: agent.export(tmp_path / "x.onnx"), r"group must be one .*'wolf', 'sheep'"),
        (lambda: agent.predict_batch([AHEAD, 1], agents=["wolf_0", "sheep"]), "for one policy"),
    ]:
        with pytest.raises(UsageError, match=message):
            call()


def test_a_run_logs_each_group_and_is_scored_by_the_first_against_random_moves(hunt):
    metrics = hunt.metrics
    assert metrics["steps"][0] == 3 * 4 * 16
    for name in "mean_return", "eval_return", "value_loss":
        np.testing.assert_array_equal(metrics[name], metrics[f"wolf/{name}"])
        assert metrics[f"sheep/{name}"][-1] != metrics[name][-1]
    assert metrics["sheep/mean_return"][-1] == pytest.approx(metrics["info/return/sheep"][-1])
    # Random wolves hit a third of the time. The trained ones would cost the sheep 8.
    assert -6 < metrics["sheep/eval_return"][-1] < -1
    best = read_checkpoint(hunt.folder / BEST)["progress"]["steps"]
    assert best == metrics["steps"][np.nanargmax(metrics["wolf/eval_return"])]
    assert 1 < hunt.baselines["random"] < 5


def test_each_groups_rollout_holds_what_the_env_saw_of_its_agents():
    log, seen = [], {}

    def note(training):
        for name, rollout in training.rollouts.items():
            columns = rollout.observations, rollout.actions, rollout.rewards
            seen.setdefault(name, []).append([each.copy() for each in columns])
        with pytest.raises(UsageError, match="rollouts"):
            training.rollout  # noqa: B018

    config = QUICK.replace(n_envs=1, n_steps=35)
    tc.PPO(lambda: Hunt(log), config).learn(200, hooks(on_rollout=note))
    for name, seat, agent in ("wolf", 0, "wolf_0"), ("wolf", 1, "wolf_1"), ("sheep", 0, "sheep"):
        cues, actions, rewards = (np.concatenate(x)[:, seat] for x in zip(*seen[name], strict=True))
        found = np.column_stack([cues if name == "sheep" else cues[:, 0] + 1, actions, rewards])
        np.testing.assert_allclose(found, [x[1:] for x in log if x[0] == agent], atol=1e-5)


class WithoutWolves(BaseParallelWrapper):
    """What one would write without `fixed`."""

    possible_agents = ("sheep",)
    agents = property(lambda self: self.env.agents[1:2])

    def reset(self, seed=None, options=None):
        self._seen, infos = self.env.reset(seed)
        return self._seen, infos

    def step(self, actions):
        wolves = {agent: names_the_cue(self._seen[agent], agent) for agent in WOLVES}
        self._seen, *rest = self.env.step(actions | wolves)
        return self._seen, *rest


@pytest.mark.parametrize("settings", [{}, {**LSTM, "critic_state": True, "normalize": True}])
def test_a_fixed_script_gives_the_weights_that_it_would_from_inside_the_env(settings):
    config = QUICK.replace(**settings)
    inside = tc.PPO(lambda: WithoutWolves(Hunt()), config).learn(90)
    agent = tc.PPO(Hunt, config.replace(fixed={"wolf": names_the_cue})).learn(90)
    assert agent.steps == inside.steps == 90
    np.testing.assert_equal(all_weights(agent), all_weights(inside))
    assert agent.evaluate(3).groups == {"wolf": 8, "sheep": inside.evaluate(3).mean_return}


def test_scripts_stored_agents_and_chance_can_take_any_seats_in_an_evaluation(hunt):
    novice, rules = tc.PPO(Hunt, QUICK), {"wolf": misses_the_cue, "sheep": stands}
    assert novice.evaluate(2, fixed=rules).groups == {"wolf": 0, "sheep": 0}
    assert novice.evaluate(2, fixed=rules | {"wolf_1": names_the_cue}).groups["sheep"] == -4
    own = hunt.agent.evaluate(5).groups["sheep"]
    for who in hunt, hunt.agent, hunt.folder / "last.safetensors":
        assert (
            novice.evaluate(5, fixed={"wolf": names_the_cue, "sheep": who}).groups["sheep"] == own
        )
    result = hunt.agent.evaluate(50, fixed={"wolf": "random"})
    assert result.groups["wolf"] == pytest.approx(8 / 3, abs=0.6)
    assert (result.mean_return, result.rates) == (pytest.approx(result.groups["sheep"]), {})


def test_a_win_is_of_a_side_against_a_side(hunt):
    novice = tc.PPO(Hunt, QUICK)
    assert hunt.agent.evaluate(10, opponent=hunt.agent).rates["draw_rate"] == 1
    wins, losses = (
        hunt.agent.evaluate(10, opponent=novice),
        novice.evaluate(10, opponent=hunt.agent),
    )
    assert wins.seats["wolf_0"] == wins.seats["wolf_1"]
    assert wins.seats["wolf_0"][2:] == (0, 8)
    assert wins.rates["win_rate"] == losses.rates["loss_rate"] > 0.9


def test_team_mates_that_share_a_policy_are_found_to_be_a_side():
    def pay(self, actions):
        """Whichever pair names the cue more often wins."""
        a, b, c, d = (int(actions[agent] == self.cue) for agent in "abcd")
        return dict(zip("abcd", [lead := a + b - c - d, lead, -lead, -lead], strict=True))

    pairs = changed(
        Hunt,
        possible_agents=tuple("abcd"),
        _pay=pay,
    )
    agent = tc.PPO(pairs, QUICK.replace(learning_rate=0.02, gamma=0)).learn(1500)
    # With a random partner, it would gain 2/3 a step, and not 4/3.
    assert agent.evaluate(60, opponent="random").mean_return == pytest.approx(16 / 3, abs=0.6)


def test_turns_masks_and_memory_of_groups_resume_exactly_and_in_workers(tmp_path):
    own = {"agents": ["B"], **LSTM, "critic_state": True, "agent_index": True, "n_epochs": 1}
    config = QUICK.replace(
        groups={"first": {"agents": "A", "frame_stack": 2}, "second": own},
        normalize=True, snapshot_share=0.5, snapshot_every=40, n_snapshots=2,
    )  # fmt: skip
    settings = {"steps": 240, "eval_episodes": 2, "progress": False}
    whole = tc.train(UnevenNim, config, out=tmp_path / "whole", **settings)
    assert whole.agent.core.roles.policies["second"].memory_size
    assert not whole.agent.core.policy.memory_size
    stop = {"callback": lambda metrics: metrics.steps < 120}
    half = tc.train(UnevenNim, config, out=tmp_path / "half", **settings, **stop)
    half.resume(UnevenNim, n_workers=2, progress=False)
    np.testing.assert_equal(all_weights(half.agent), all_weights(whole.agent))
    np.testing.assert_array_equal(half.metrics["second/entropy"], whole.metrics["second/entropy"])
    assert len(tc.PPO.load(whole.folder / "good.safetensors").core.roles.policies) == 2


def test_a_run_against_a_script_needs_it_again_and_then_resumes_exactly(tmp_path):
    def takes_one(observation, agent):
        assert (agent, [*observation]) == ("B", ["heap", "action_mask"])
        return 0

    settings = {"steps": 90, "eval_episodes": 4, "progress": False, "fixed": {"B": takes_one}}
    whole = tc.train(UnevenNim, QUICK, out=tmp_path / "whole", **settings)
    half = tc.train(UnevenNim, QUICK, out=tmp_path / "half", callback=lambda _: False, **settings)
    with pytest.raises(UsageError, match=r"fixed\['B'\] was a function"):
        half.resume(UnevenNim, progress=False)
    half.resume(UnevenNim, fixed={"B": takes_one}, progress=False)
    assert_same_run(half.folder, whole.folder)
    assert sum(whole.agent.evaluate(4).rates.values()) == 1  # it is zero-sum


def test_a_run_does_not_resume_against_a_stored_agent_that_has_changed(tmp_path):
    wolves, path = tc.PPO(Hunt, QUICK), tmp_path / "wolves.safetensors"
    wolves.save(path)
    settings = {"steps": 120, "eval_episodes": 0, "progress": False, "fixed": {"wolf": path}}
    whole = tc.train(Hunt, QUICK, out=tmp_path / "whole", **settings)
    half = tc.train(Hunt, QUICK, out=tmp_path / "half", callback=lambda _: False, **settings)
    wolves.save(earlier := tmp_path / "earlier.safetensors")
    wolves.learn(1).save(path)
    with pytest.raises(UsageError, match="which plays 'wolf_0', has changed"):
        half.resume(Hunt, progress=False)
    with pytest.raises(UsageError, match="has changed"):
        tc.PPO.load(half.folder, Hunt).learn(1)
    tc.train(Hunt, start_from=half.folder, steps=1, out=tmp_path / "new", progress=False)
    half.resume(Hunt, fixed={"wolf": earlier}, progress=False)
    np.testing.assert_equal(all_weights(half.agent), all_weights(whole.agent))


def test_a_fine_tune_can_fix_a_group_that_had_learned(hunt, tmp_path):
    settings = {"steps": 1, "eval_episodes": 2, "progress": False, "learning_rate": 1e-30}
    run = tc.train(Hunt, start_from=hunt, fixed={"wolf": hunt}, out=tmp_path, **settings)
    assert [*all_weights(run.agent)] == ["sheep"]
    assert run.agent.evaluate(3).groups == pytest.approx(hunt.agent.evaluate(3).groups)
    with pytest.raises(UsageError, match="'wolf' has no policy"):
        tc.PPO.load(run.folder, settings={"fixed": None})
    with pytest.raises(UsageError, match="cannot become fixed mid-run"):
        hunt.resume(Hunt, fixed={"wolf": "random"})


@pytest.mark.parametrize(("hard_snapshots", "share"), [(None, 5 / 6), (False, 1 / 2)])
def test_the_snapshots_that_a_group_does_worst_against_play_it_most(hard_snapshots, share):
    log, config = [], QUICK.replace(n_envs=4, n_steps=200, n_epochs=1, learning_rate=0)
    config = config.replace(snapshot_share=1, snapshot_every=10**6, hard_snapshots=hard_snapshots)
    agent = tc.PPO(lambda: Hunt(log), config.replace(log_std_init=-9))
    self_play, policies = agent.core.self_play, agent.core.roles.policies
    # The first snapshot's wolves always say 0, and the second's 1. Only a 0 costs the sheep.
    for bias in (50, 0, 0), (0, 50, 0):
        policies["wolf"].weights()["actor.1.bias"][:] = bias
        self_play._take_snapshot(0)
    policies["wolf"].weights()["actor.1.bias"][:] = 0, 0, 50
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Hunt, "_pay", lambda _, x: dict.fromkeys(x, -float(x["wolf_0"] == 0)))
        agent.learn(2000)
    counts = Counter(action for name, _, action, _ in log if name == "wolf_0")
    assert counts[0] / (counts[0] + counts[1]) == pytest.approx(share, abs=0.1)
    assert counts[2] / counts.total() == pytest.approx(0.5, abs=0.1)


def test_auto_chooses_for_each_group_and_a_callback_changes_all_that_do_not_differ(
    tmp_path, capsys
):
    groups = {"flock": {"agents": ["sheep"], "clip_range": 0.1}, "pack": WOLVES}
    steer = hooks(on_iteration=lambda training: training.change(clip_range=0.3))
    run = tc.train(Hunt, steps=300, groups=groups, callback=steer, out=tmp_path, eval_episodes=2)
    printed = capsys.readouterr().out
    assert "groups: flock (sheep); pack (wolf_0, wolf_1)" in printed
    assert " for flock over 2 episodes against random moves" in printed
    flock, pack = (x.config for x in tc.PPO.load(run.folder).core.roles.policies.values())
    assert (flock.clip_range, pack.clip_range) == (0.1, 0.3)
    assert (flock.rescale_actions, pack.rescale_actions) == (True, None)
    assert {"flock/gamma", "pack/gamma"} <= run.metrics.keys()


class Flock(Hunt):
    """A wolf sees a set of two or three rows, and must point at the one that holds a 1."""

    def observation_space(self, agent):
        rows = spaces.Sequence(spaces.Box(0, 1, (1,), np.float32), stack=True)
        return super().observation_space(agent) if agent == "sheep" else rows

    def _deal(self):
        seen = super()._deal()
        return seen | dict.fromkeys(
            WOLVES, np.eye(3, dtype="f4")[: max(2, self.cue + 1), [self.cue]]
        )

    def _pay(self, actions):
        assert all(actions[agent] < max(2, self.cue + 1) for agent in WOLVES)
        return super()._pay(actions)


def test_a_group_can_point_at_rows_while_another_has_an_mlp(tmp_path):
    groups = {"wolf": {"agents": WOLVES, "pointer": True}, "sheep": ["sheep"]}
    config = QUICK.replace(groups=groups, n_steps=20, batch_size=60, gamma=0, learning_rate=0.01)
    tc.PPO(Flock, config).learn(900).save(tmp_path / "agent")
    agent = tc.PPO.load(tmp_path / "agent", Flock)
    assert [each.kind for each in agent.core.roles.policies.values()] == ["attention", "mlp"]
    assert agent.evaluate(4, opponent="random").groups["wolf"] == 8
    assert agent.evaluate(4, fixed={"wolf": lambda rows, _: rows.argmax()}).groups["wolf"] == 8
    assert agent.predict(np.float32([[0], [1]]), agent="wolf_0") == 1


def test_a_group_that_has_no_turn_in_a_rollout_waits_for_one():
    env = partial(Turns, "A" * 7 + "B", [(0, 0)] * 7 + [(1, 2)])
    history, config = [], QUICK.replace(n_steps=2, groups={"a": "A", "b": "B"})
    assert tc.PPO(env, config).learn(24, history.append).steps == 24
    assert [np.isnan(x.logged["b/value_loss"]) for x in history] == [True] * 3 + [False]
    assert history[-1].logged["b/mean_return"] == 2


def test_groups_that_are_paid_alike_are_scored_together(tmp_path):
    env, settings = partial(Shifts, (1, 3), (1, 3)), {"eval_episodes": 2, "progress": False}
    run = tc.train(env, QUICK, groups={"a": "A", "b": "B"}, steps=1, out=tmp_path, **settings)
    assert np.isnan(run.metrics["eval_info/win_rate"]).all()
    assert run.metrics["eval_return"][-1] == run.metrics["b/eval_return"][-1] == 3


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Hunt, {"groups": {"a": WOLVES, "b": ["sheep", "wolf_1"]}}, "^the agent 'wolf_1' is in bo"),
        (Hunt, {"groups": {"a": WOLVES}}, "^the agent 'sheep' is in no group"),
        (Hunt, {"groups": {"a": WOLVES, "b": ["shep"]}}, "'b' has 'shep', but the env's agents"),
        (Hunt, {"groups": {"a": [*WOLVES, "sheep"]}}, "'wolf_0' and 'sheep' share a policy"),
        (Nim, {"groups": {"a": []}}, "'a' must list its agents"),
        (Nim, {"groups": {"a": {"agents": "A", "n_envs": 2}}}, "n_envs is the same for all"),
        (Nim, {"groups": {"a": {"agents": "A", "gama": 1}}}, "group 'a', .*nearest is 'gamma'"),
        (Hunt, {"fixed": {"fox": "random"}}, r"neither a group \(wolf, sheep\) nor an agent"),
        (Hunt, {"fixed": {"wolf": 3}}, "expected a function"),
        (Hunt, {"fixed": {"wolf": "randon"}}, "no checkpoint at .*randon"),
        (Hunt, {"fixed": {"wolf": "random", "sheep": "random"}}, "none is left to learn"),
        (Hunt, {"fixed": {"wolf": lambda *_: 3}}, "script that plays 'wolf_0': the action 3 is no"),
        (Nim, {"fixed": {"B": lambda *_: 2}}, "chose what its mask forbids"),
        ("CartPole-v1", {"fixed": {"a": "random"}}, "fixed needs a PettingZoo env"),
    ],
)
def test_a_mistake_gets_one_clear_line(env, settings, message):
    with pytest.raises(UsageError, match=message):
        tc.PPO(env, QUICK.replace(**settings)).learn(100)


def test_a_groups_policy_is_imported_only_with_consent(tmp_path):
    (path := tmp_path / "c.yml").write_text("groups: {a: {agents: [A, B], policy: 'evil:net'}}")
    with pytest.raises(UsageError, match="asks to import evil"):
        tc.train(Nim, path, out=tmp_path / "run")


def test_the_commands_take_groups(tmp_path, capsys):
    out, env = str(tmp_path / "run"), "pettingzoo:classic/tictactoe-v3"
    quick = ["--steps", "20", "--n-envs", "2", "--n-steps", "16", "--eval-episodes", "2"]
    assert not command(
        ["train", env, *quick, "--out", out, "--groups", "x=player_1", "o=[player_2]"]
    )
    capsys.readouterr()
    assert not command(["eval", out, "--episodes", "4", "--fixed", "x=random", "--json"])
    result = json.loads(capsys.readouterr().out)
    assert result["mean_return"] == result["groups"]["o"] == -result["groups"]["x"]
    assert not command(["eval", out, "--episodes", "4", "--fixed=x=random", "--opponent=random"])
    assert "as player_2" in (shown := capsys.readouterr().out)
    assert "nan" not in shown
    assert not command(["export", out, "--group", "o", "--out", str(tmp_path / "o.onnx")])


def test_an_env_is_checked_group_by_group():
    far = changed(Hunt, _pay=lambda _, x: {agent: 1e4 * (agent == "sheep") for agent in x})
    findings = tc.check_env(far, QUICK, fixed={"wolf": "random"})
    assert any(each.startswith("for sheep, rewards ran from 1e+04") for each in findings)
    assert not any("wolf" in each or "would stop" in each for each in findings)
