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
