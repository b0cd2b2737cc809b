"""Scores that are set side by side come from the same episodes."""

from processes import TESTS
from toy_envs import Paid

import trustclip as tc
from trustclip.loop.envs import derived_seed

SMALL = tc.PPOConfig(n_steps=8, n_epochs=1, net_arch=[4])


class Lottery(Paid):
    """What an episode pays depends only on its seed."""

    def step(self, action):
        self.pay = self.np_random.normal()
        return super().step(action)


def test_the_seeds_of_a_run_are_scored_on_the_same_episodes(tmp_path):
    tc.train(Lottery, SMALL, steps=8, seeds=[1, 2], jobs=1, out=tmp_path)
    first, second = (tc.Run(tmp_path / f"seed-{n}").metrics["eval_return"][-1] for n in (1, 2))
    assert first == second != 0


def test_trials_share_episodes_and_the_winner_is_measured_on_new_ones(tmp_path):
    brief = {"steps": 8, "trials": 3, "jobs": 1, "final_seeds": 2, "test_seeds": 2}
    tuned = tc.tune(Lottery, SMALL, out=tmp_path, **brief)
    (in_search,) = {trial.score for trial in tuned.trials}
    (in_finals,) = set(map(tuple, tuned.verdict.finals.values()))
    assert len({in_search, *in_finals, *tuned.verdict.scores}) == 5


def test_a_stored_run_keeps_the_episodes_that_chose_its_best(tmp_path):
    """It scored 63 on the one episode of its seed. Other episodes would give another score."""
    stored = tc.PPO.load(TESTS / "fixtures/version1-seeds/seed-1")
    stored.save(tmp_path / "again")
    for agent in stored, tc.PPO.load(tmp_path / "again"):
        assert agent.evaluate(1).mean_return == 63
    assert stored.evaluate(1, seed=derived_seed(0)).mean_return != 63
