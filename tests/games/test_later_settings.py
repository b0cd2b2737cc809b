"""Games whose agents go on under other settings: fine-tuned, resumed, tuned or compared."""

from functools import partial

import numpy as np
import pytest
from test_games import changed
from test_groups import QUICK, WOLVES, Flock
from toy_games import Hunt, Nim, Turns

import trustclip as tc
from trustclip.checkpoints.files import BEST, read_checkpoint
from trustclip.errors import UsageError

RUN = {"eval_episodes": 2, "progress": False}
GROUPS = {"wolf": WOLVES, "sheep": ["sheep"]}


def settings_of(run):
    return {name: policy.config for name, policy in run.agent.core.roles.policies.items()}


@pytest.fixture
def hunt(tmp_path):
    """`auto` gives the wolves an `ent_coef` of their own, and the sheep its noise."""
    return tc.train(Hunt, steps=1, out=tmp_path / "hunt", **RUN)


def test_a_fine_tunes_settings_reach_every_group_and_each_keeps_the_rest(hunt, tmp_path):
    before = settings_of(hunt)
    assert before["sheep"].noise_floor
    given = {"groups": GROUPS, "log_std_init": -3, "learning_rate": 0}
    run = tc.train(Hunt, start_from=hunt, steps=1, out=tmp_path / "later", **given, **RUN)
    after = settings_of(run)
    assert (after["sheep"].noise_floor, after["wolf"].ent_coef) == (0, before["wolf"].ent_coef)
    assert run.agent.core.roles.policies["sheep"].weights()["log_std"] == -3


def test_resume_changes_one_group_or_all(hunt):
    before = settings_of(hunt)["wolf"]
    groups = GROUPS | {"wolf": {"agents": WOLVES, "clip_range": 0.1}}
    after = settings_of(hunt.resume(Hunt, groups=groups, progress=False))
    assert (after["wolf"].clip_range, after["sheep"].clip_range) == (0.1, 0.2)
    assert after["wolf"].ent_coef == before.ent_coef != 0
    after = settings_of(hunt.resume(Hunt, ent_coef=0.5, progress=False))
    assert after["wolf"].ent_coef == after["sheep"].ent_coef == 0.5


def test_resume_refuses_for_a_group_what_it_would_for_the_run(hunt):
    with pytest.raises(UsageError, match="n_epochs cannot change mid-run"):
        hunt.resume(Hunt, groups=GROUPS | {"wolf": {"agents": WOLVES, "n_epochs": 1}})
    with pytest.raises(UsageError, match="or change its place"):
        hunt.resume(Hunt, groups=dict(reversed(GROUPS.items())))


def test_seeds_cannot_share_a_fixed_agent_that_is_in_memory(tmp_path):
    with pytest.raises(UsageError, match="save it, and give the path"):
        tc.train(Hunt, fixed={"wolf": tc.PPO(Hunt)}, seeds=[0, 1], out=tmp_path)


def test_a_fine_tune_can_put_another_group_first(hunt, tmp_path):
    groups = dict(reversed(GROUPS.items()))
    run = tc.train(Hunt, start_from=hunt, groups=groups, steps=1, out=tmp_path / "later", **RUN)
    for name in "mean_return", "eval_return":
        np.testing.assert_array_equal(run.metrics[name], run.metrics[f"sheep/{name}"])


def test_a_search_leaves_out_what_would_do_nothing_or_fail(tmp_path):
    counts = {"trials": 2, "finalists": 1, "final_seeds": 1, "test_seeds": 2, "jobs": 1}
    tuned = tc.tune(Hunt, steps=1, out=tmp_path, **counts, **RUN)
    # The wolves have the first for themselves, and `explore_first` needs the other two.
    assert not {"ent_coef", "norm_obs", "norm_reward"} & tuned.trials[1].settings.keys()
    assert [trial.state for trial in tuned.trials] == ["complete"] * 2


def test_an_agent_with_one_side_has_no_win_rate_where_sides_are_paid_on_different_scales():
    sheep = tc.PPO(Hunt, QUICK.replace(fixed={"wolf": "random"}))
    assert sheep.evaluate(2, opponent="random").rates == {}
    first = tc.PPO(Nim, QUICK.replace(groups={"a": "A", "b": "B"}, fixed={"b": "random"}))
    assert sum(first.evaluate(2, opponent="random").rates.values()) == 1


def test_team_mates_stay_a_side_among_runs_with_other_numbers_of_envs(tmp_path):
    def pay(self, actions):
        lead = int(actions["a"] == self.cue) - int(actions["c"] == self.cue)
        return {"a": lead, "b": lead, "c": -lead, "d": -lead}

    pairs = changed(Hunt, possible_agents=tuple("abcd"), _pay=pay)
    runs = [tc.train(pairs, QUICK, steps=1, n_envs=n, out=tmp_path / f"{n}", **RUN) for n in (3, 2)]
    assert [*tc.compare(runs, 2).cross_table] == ["a and b", "c and d"]


def test_a_contest_stays_one_on_another_env_until_training_has_played_that(tmp_path):
    tc.PPO(Turns, QUICK).learn(1).save(path := tmp_path / "agent")
    agent = tc.PPO.load(path, Turns, settings={"env_kwargs": {"pay": [[0, 0], [1, 1]]}})
    assert agent.core.opponent() == "random"
    agent.learn(1).save(path)
    agent = tc.PPO.load(path, Turns, settings={"env_kwargs": {"pay": [[0, 0], [2, -2]]}})
    assert agent.core.opponent() is None
    assert agent.learn(1).core.opponent() == "random"


def test_a_score_from_before_the_game_proved_a_contest_does_not_keep_the_best_checkpoint(tmp_path):
    pay = [(0, 0), (9, 9)]

    def turn_rivals(metrics):
        pay[1] = (1, 2)

    settings = {"groups": {"a": "A", "b": "B"}, "eval_every": 1, "callback": turn_rivals}
    run = tc.train(partial(Turns, pay=pay), QUICK, steps=40, out=tmp_path, **settings, **RUN)
    assert run.metrics["eval_return"].tolist() == [9, 1]
    assert read_checkpoint(tmp_path / BEST)["eval_return"] == 1


def test_random_moves_pick_no_absent_row_for_a_group_that_has_no_policy():
    groups = GROUPS | {"wolf": {"agents": WOLVES, "pointer": True}}
    config = QUICK.replace(groups=groups, fixed={"wolf": "random"})
    assert tc.PPO(Flock, config).learn(30).evaluate(9).groups["wolf"] > 0  # `Flock` asserts it too
    assert not any("would stop" in each for each in tc.check_env(Flock, config))


def test_a_rule_for_each_group_needs_a_game(tmp_path):
    run = tc.train("trustclip/CartPole-v1", QUICK, steps=1, out=tmp_path, **RUN)
    with pytest.raises(UsageError, match="needs a PettingZoo env"):
        tc.compare(run, 2, baselines={"rule": {"a": lambda observation, agent: 0}})
