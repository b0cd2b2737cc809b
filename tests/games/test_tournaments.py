"""`compare` on games: its cross-table against plain evaluations, and its ratings by hand."""

import math

import numpy as np
import pytest
from test_groups import QUICK, misses_the_cue, names_the_cue, stands
from toy_games import Hunt, Shifts

import trustclip as tc
from trustclip.diagnosis.tournament import Tournament, bradley_terry
from trustclip.errors import UsageError
from trustclip.runs.comparing import _SEED

RUN = {"eval_episodes": 4, "progress": False}


def test_ratings_give_back_the_odds_that_made_the_points():
    ratings = np.array([0, 100, 400, 1200.0])
    chances = 1 / (1 + 10 ** ((ratings - ratings[:, None]) / 400))
    found = bradley_terry(1e9 * chances)
    assert found - found[0] == pytest.approx(ratings, abs=1e-3)
    sweep = bradley_terry(np.array([[0, 9.5], [0, 0]]))  # the added draw makes it 10 to 0.5
    assert sweep[0] - sweep[1] == pytest.approx(400 * math.log10(20))


def test_a_ratings_interval_holds_the_truth_95_times_in_100():
    rng, hits = np.random.default_rng(0), []
    truth = 400 * math.log10((better := (1 + math.erf(0.25)) / 2) / (1 - better))
    for _ in range(100):
        games = rng.normal(size=(2, 2, 1, 60)) + np.reshape([0.5, 0], (2, 1, 1, 1))
        returns = {"a": games[0, 1], "random": games[1, 1]}
        _, low, high = Tournament(returns, games={"side": games}).ratings["a"]
        hits.append(low < truth < high)
    assert 0.88 <= np.mean(hits) < 1


@pytest.mark.parametrize(("n_episodes", "winner"), [(3, None), (30, "a")])
def test_a_clean_sweep_wins_only_if_it_is_long_enough(n_episodes, winner):
    games = np.zeros((2, 2, 1, n_episodes)) + np.reshape([1, 0], (2, 1, 1, 1))
    returns = {"a": games[0, 1], "random": games[1, 1]}
    assert Tournament(returns, games={"side": games}).winner == winner


def test_runs_checkpoints_and_scripts_meet_on_each_side_that_they_can_play(tmp_path):
    both = tc.train(Hunt, QUICK, steps=1, out=tmp_path / "both", seeds=[0, 1], jobs=1, **RUN)
    sheep = tc.train(Hunt, QUICK, steps=1, out=tmp_path / "s", fixed={"wolf": "random"}, **RUN)
    path = str(sheep.folder / "last.safetensors")
    scripts = {"best": {"wolf": names_the_cue, "sheep": stands}, "blind": {"wolf": misses_the_cue}}
    result = tc.compare([both, path], 20, Hunt, scripts)
    wolves, flock = result.cross_table["wolf"], result.cross_table["sheep"]
    assert wolves.keys() == flock[path].keys() == {str(both.folder), "best", "blind", "random"}
    assert (wolves["best"][path], wolves["blind"]["best"]) == (8, 0)
    assert (flock["best"]["best"], flock["best"]["blind"]) == (-8, 0)
    plain = sheep.agent.evaluate(20, seed=_SEED, fixed={"wolf": names_the_cue}).mean_return
    assert flock[path]["best"] == pytest.approx(plain)
    assert result.returns[str(both.folder)].shape == (2, 20)

    assert result.ranking[0] == "best"
    assert result.ratings["blind"].mean < 0 == result.ratings["random"].mean
    assert result.gain("blind", path).low == -math.inf  # they have no side in common
    assert "mean return as sheep, against:" in str(result)
    assert tc.compare(path, 60, Hunt, scripts).winner == "best"
    with pytest.raises(UsageError, match="half cannot play: it has no whole side"):
        tc.compare(path, 2, Hunt, {"half": {"wolf_0": names_the_cue}})


def test_a_run_enters_without_the_script_that_it_trained_against(tmp_path):
    run = tc.train(Hunt, QUICK, steps=1, out=tmp_path, fixed={"wolf_0": names_the_cue}, **RUN)
    assert run.agent.core.self_play.stakes.is_contest
    assert tc.compare(run, 2).cross_table["sheep"].keys() == {str(tmp_path), "random"}


def test_a_team_is_compared_by_its_return_and_a_script_plays_all_of_it(tmp_path):
    run = tc.train(Shifts, QUICK, steps=1, out=tmp_path, **RUN)
    result = tc.compare(run, 2, baselines={"rule": lambda observation, agent: 0})
    assert [*result.means.values()] == [3.5, 3.5]


def test_the_report_draws_the_ratings_and_the_cross_table(tmp_path):
    runs = [
        tc.train(Hunt, QUICK, steps=1, n_epochs=n, out=tmp_path / f"r{n}", **RUN) for n in (1, 2)
    ]
    page = tc.report.write_report(runs).read_text()
    assert 'alt="Ratings with their intervals"' in page
    assert "<th>return as sheep</th>" in page
    assert "<th>against r2</th>" in page
    assert "No episode was played" not in page
