"""The statistics of a comparison, against SciPy's and by simulation."""

import numpy as np
import pytest
from scipy import stats

from trustclip.diagnosis.comparison import Comparison
from trustclip.errors import UsageError


def test_two_agents_get_the_paired_interval_over_episodes():
    a, b = np.random.default_rng(0).normal([[[1]], [[0]]], 1, (2, 1, 30))
    result = Comparison({"b": b, "a": a})
    expected = stats.ttest_rel(a[0], b[0]).confidence_interval()
    assert result.gain("a", "b")[1:] == pytest.approx(expected, rel=1e-6)
    assert result.winner == "a"
    assert "about the trained agents and not their settings" in str(result)


@pytest.mark.parametrize("n_others", [0, 2])
def test_seeds_get_welchs_interval_which_widens_with_the_pairs(n_others):
    a, b, luck = np.array([9.0, 12, 10]), np.array([1.0, 8, 3, 9, 4]), np.arange(50) * 100
    sides = {"a": a, "b": b} | {str(n): b - 100 for n in range(n_others)}
    result = Comparison({name: seeds[:, None] + luck for name, seeds in sides.items()})
    level = 1 - 0.05 / 6 if n_others else 0.95
    expected = stats.ttest_ind(a, b, equal_var=False).confidence_interval(level)
    assert result.gain("a", "b")[1:] == pytest.approx(expected, rel=1e-5)
    assert result.winner == (None if n_others else "a")
    assert "one seed" not in str(result)


def test_many_episodes_do_not_make_up_for_few_seeds():
    noise = np.random.default_rng(0).normal(0, 0.1, (2, 2, 10_000))
    result = Comparison({"a": noise[0] + [[10], [20]], "b": noise[1] + [[8], [16]]})
    assert result.winner is None
    assert "these seeds cannot tell a from b" in str(result)


@pytest.mark.parametrize(
    ("n_seeds", "of_seeds", "of_episodes", "at_least"),
    [((4, 4), 1, 0, 5), ((4, 4), 0, 3, 5), ((4, 1), 0, 0, 5), ((3, 3, 3, 3), 1, 1, 0)],
)
def test_equal_sides_get_a_winner_one_time_in_20_at_most(n_seeds, of_seeds, of_episodes, at_least):
    """A true 5% gives from 5 to 25 winners in 300, 99% of the time."""
    normal = np.random.default_rng(0).normal

    def side(n):
        return normal(0, of_seeds, (n, 1)) + normal(0, of_episodes, 20) + normal(0, 1, (n, 20))

    sides = ({str(at): side(n) for at, n in enumerate(n_seeds)} for _ in range(300))
    assert at_least <= sum(Comparison(each).winner is not None for each in sides) <= 25


def test_an_episode_with_a_bad_step_is_left_out_for_all():
    result = Comparison({"a": np.array([[2, np.nan, 2]]), "b": np.array([[1.0, 90, 1]])})
    assert (result.means, result.winner) == ({"a": 2, "b": 1}, "a")
    assert "1 episodes had a bad step" in str(result)
    with pytest.raises(UsageError, match="nearly every episode"):
        Comparison({"a": np.array([[2, np.nan]]), "b": np.ones((1, 2))})


def test_a_tie_has_no_winner_and_nor_has_one_side():
    assert Comparison({"a": np.ones((3, 5)), "b": np.ones((2, 5))}).winner is None
    assert Comparison({"a": np.ones((3, 5))}).winner is None
