import importlib

import pytest


@pytest.mark.parametrize(
    ("name", "untrained", "trained"),
    [
        ("own_ppo_loop", 40, 200),
        pytest.param("reinforce", 60, 150, marks=pytest.mark.slow),
        ("dqn", 0.5, 0.5),
        pytest.param("clone_policy", 40, 400, marks=pytest.mark.slow),
        ("grid_game", 0.3, 0.8),
    ],
)
def test_the_example_learns(name, untrained, trained):
    before, after = importlib.import_module(name).main()
    assert before < untrained <= trained < after


@pytest.mark.slow
def test_the_scheduler_comes_near_the_optimum(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    as_trained, with_more_jobs = importlib.import_module("scheduling").main()
    assert 1 <= as_trained < 1.02
    assert 1 <= with_more_jobs < 1.05


def test_tag_ends_in_a_tournament_of_both_runs_and_the_scripts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = importlib.import_module("tag").main(steps=100, episodes=10).cross_table
    predators, prey = table["predators"], table["prey"]
    assert (len(predators), len(prey)) == (3, 4)  # the first run has no predators
    assert predators["scripts"]["random"] > predators["random"]["random"]
    assert prey["scripts"]["scripts"] > prey["random"]["scripts"]
