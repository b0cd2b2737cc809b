import importlib

import pytest


@pytest.mark.parametrize(
    ("name", "untrained", "trained"),
    [
        ("own_ppo_loop", 40, 200),
        ("reinforce", 60, 150),
        ("dqn", 0.5, 0.5),
        ("clone_policy", 40, 400),
        ("grid_game", 0.3, 0.8),
    ],
)
def test_the_example_learns(name, untrained, trained):
    before, after = importlib.import_module(name).main()
    assert before < untrained <= trained < after
