"""`compare`, on envs whose returns are known."""

import shutil

import gymnasium as gym
import numpy as np
import pytest
from toy_envs import Paid
from toy_games import Nim

import trustclip as tc
from trustclip.cli import main
from trustclip.errors import UsageError

SMALL = tc.PPOConfig(n_steps=32, batch_size=32, net_arch=[4], learning_rate=0.03)


class Tips(Paid):
    """Pays some luck, `pay` for action 1, and with `tip` more luck from NumPy's own generator."""

    def __init__(self, pay=1, tip=0):
        super().__init__()
        self.wage, self.tip = pay, tip

    def step(self, action):
        tip = self.tip * np.random.rand()  # noqa: NPY002
        self.pay = self.np_random.normal(0, 0.1) + self.wage * action + tip
        return super().step(action)


gym.register("Tips-v0", Tips)


def train(out, env="Tips-v0", **settings):
    return tc.train(env, SMALL, out=out, progress=False, **{"steps": 128} | settings)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    train(root / "keen", seeds=range(3), jobs=1)
    train(root / "idle", env_kwargs={"pay": -1}, seeds=[5, 6], jobs=1, n_envs=3)
    train(root / "pole", "CartPole-v1", eval_episodes=0)
    return root


@pytest.fixture
def here(root, monkeypatch):
    monkeypatch.chdir(root)


def test_the_side_that_is_better_on_the_given_env_wins(here, capsys):
    result = tc.compare(["idle", "keen"], 10, env="Tips-v0")
    assert [each.shape for each in result.returns.values()] == [(2, 10), (3, 10)]
    luck = result.returns["idle"][0]
    assert len(set(luck)) == 10
    np.testing.assert_allclose(result.returns["keen"], [luck + 1] * 3, atol=1e-6)
    assert result.winner == "keen"
    main.run(["compare", "idle", "keen", "--episodes", "10", "--env", "Tips-v0"])
    assert (said := capsys.readouterr().out) == f"{result}\n"
    assert "the lead of keen over idle is 1.00 (95% interval 1.00 to 1.00)" in said
    assert "without their own env_kwargs" in said


def test_a_rule_plays_those_episodes_too_and_can_win(here):
    result = tc.compare("idle", 5, baselines={"never": lambda _: 0, "always": lambda _: 1})
    np.testing.assert_array_equal(result.returns["never"], result.returns["idle"][:1])
    np.testing.assert_allclose(result.returns["always"], result.returns["never"] - 1, atol=1e-6)
    assert result.winner is None
    assert tc.compare("idle", 5, Tips, {"always": lambda _: 1}).winner == "idle"  # paid -1
    rule = {"lean": lambda observation: int(observation[2] + observation[3] > 0)}
    assert tc.compare("pole", 10, baselines=rule).winner == "lean"


def test_a_ready_env_is_played_as_it_is(tmp_path):
    wrappers = [], ["gymnasium.wrappers.RecordEpisodeStatistics"]
    runs = [
        train(tmp_path / str(len(each)), env_kwargs={"pay": 5}, env_wrapper=each, steps=32)
        for each in wrappers
    ]
    assert list(tc.compare(runs, 2, Paid(7)).means.values()) == [7, 7]


@pytest.mark.parametrize("tip", [0, 0.1])
def test_the_episodes_are_the_same_whatever_the_runs_seed_envs_and_workers(tmp_path, tip):
    ways = [{"seed": 1}, {"seed": 2, "n_envs": 3}, {"seed": 3, "n_envs": 2, "n_workers": 2}]
    kwargs = {"pay": 0, "tip": tip}
    runs = [train(tmp_path / str(n), Tips, env_kwargs=kwargs, **ways[n]) for n in range(3)]
    result = tc.compare(runs, 7)
    first, *others = result.returns.values()
    np.testing.assert_array_equal(others, [first, first])
    assert first.std() > 0
    assert result.winner is None


@pytest.mark.parametrize(
    ("runs", "options", "words"),
    [
        (["keen", "pole"], {}, "keen and pole have different envs: .* --env"),
        (["keen", "idle"], {}, "different env_kwargs"),
        (["keen", "pole"], {"env": "Tips-v0"}, "pole cannot play: the env's observation space"),
        (["keen", "keen"], {}, "keen is in the comparison twice"),
        (["keen", "keen/seed-0/last.safetensors"], {}, "twice"),
        (["keen"], {"baselines": {"keen": print}}, "twice"),
        (["keen"], {"baselines": {"rule": 1}}, "must name functions"),
        (["keen"], {"baselines": {"rule": lambda _: 7}}, "rule cannot play"),
        (["keen", "."], {}, "not a run folder"),
        (["keen", "lost"], {}, "no checkpoint"),
        (["keen"], {"episodes": 1}, "episodes"),
        ([], {}, "name the runs"),
    ],
)
def test_what_would_not_compare_is_refused(here, runs, options, words):
    with pytest.raises(UsageError, match=words):
        tc.compare(runs, **options)


def test_an_unfinished_run_is_refused_but_not_its_checkpoint(root, tmp_path):
    seeds = shutil.copytree(root / "keen", tmp_path / "seeds")
    config = seeds / "seed-1/config.yml"
    config.write_text(config.read_text().replace("n_timesteps: 128", "n_timesteps: 999"))
    with pytest.raises(UsageError, match="seed-1 is unfinished, at 128 of 999 steps"):
        tc.compare(seeds)
    assert tc.compare(seeds / "seed-1/last.safetensors", 2).means
    shutil.rmtree(seeds / "seed-1")
    with pytest.raises(UsageError, match="seeds that have not trained"):
        tc.compare(seeds)


def test_a_run_that_ended_early_on_purpose_is_finished(tmp_path):
    stopped = train(tmp_path / "a", callback=lambda _: False)
    reached = train(tmp_path / "b", target_return=-5, eval_every=1)
    assert stopped.agent.steps == reached.agent.steps == 32
    assert len(tc.compare([stopped.folder, reached.folder], 2).returns) == 2


def test_a_file_needs_consent_to_import_and_an_env_if_it_names_none(tmp_path):
    named = train(tmp_path / "a", "toy_envs:Counter-v0").folder
    with pytest.raises(UsageError, match="asks to import toy_envs"):
        tc.compare(named, 2)
    assert tc.compare(named, 2, allow_import=True).means
    with pytest.raises(UsageError, match="has no id"):
        tc.compare(train(tmp_path / "b", Tips).folder)


def test_a_games_returns_are_those_against_random_moves(tmp_path):
    runs = [train(tmp_path / str(n), Nim, n_envs=n, eval_episodes=0) for n in (1, 2)]
    result = tc.compare(runs, 20)
    assert set(np.ravel([*result.returns.values()])) == {-1, 1}  # self-play would give 0
    assert [*result.cross_table] == ["A", "B"]
