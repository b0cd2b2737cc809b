"""The preset auto, and `check_env`."""

import time

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import trustclip as tc
from trustclip.cli.main import run as command
from trustclip.recipes import auto
from trustclip.recipes.auto import auto_config
from trustclip.runs.records.folder import read_config
from trustclip.settings.config import RunConfig


class Toy(gym.Env):
    """Sound, unless an argument spoils it."""

    steps_taken = 0

    def __init__(self, scale=1.0, reward=None, bounds=(-1, 1), length=20, end="truncated", pause=0):
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,))
        self.action_space = spaces.Box(*bounds, (1,))
        self.scale, self.length, self.end, self.pause = scale, length, end, pause
        self.reward = reward or (lambda rng: rng.normal())

    def observe(self):
        return (self.np_random.normal(size=2) * [1, self.scale]).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        Toy.steps_taken, self.time = Toy.steps_taken + 1, self.time + 1
        if self.pause:
            time.sleep(self.pause)
        ends = [self.time == self.length and self.end == x for x in ("terminated", "truncated")]
        return self.observe(), float(self.reward(self.np_random)), *ends, {}


class Unseeded(Toy):
    def observe(self):
        return np.random.default_rng().normal(size=2).astype(np.float32)


class OldStep(Toy):
    def step(self, action):
        return self.observe(), 0.0, False, {}


class NoOptions(Toy):
    def reset(self, *, seed=None):
        return super().reset(seed=seed)


class Masked(Toy):
    def __init__(self):
        super().__init__()
        self.action_space = spaces.Discrete(4)

    def action_masks(self):
        return np.arange(4) == self.time % 4

    def step(self, action):
        assert action == self.time % 4
        return super().step(action)


class Pictures(Toy):
    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Box(0, 255, (8, 8, 1), np.uint8)

    def observe(self):
        return self.np_random.integers(0, 256, (8, 8, 1), np.uint8)


def about_learning(found):
    """A busy machine can make any env look slow."""
    return [each for each in found if "--n-workers" not in each]


@pytest.mark.parametrize("env", [Toy, Masked, Pictures, "CartPole-v1", "Pendulum-v1"])
def test_a_sound_env_has_no_findings(env):
    assert about_learning(tc.check_env(env)) == []


@pytest.mark.parametrize(
    ("fault", "said", "cure"),
    [
        ({"scale": 1e3}, "observation[1] ran from", {"normalize": True}),
        ({"scale": 1e-4}, "observation[1] ran from", {"norm_obs": True}),
        ({"reward": lambda rng: rng.normal(500)}, "rewards ran from", {"norm_reward": True}),
        ({"end": None}, "no episode", {"env_wrapper": {"TimeLimit": {"max_episode_steps": 9}}}),
        ({"end": "terminated"}, "exactly 20 steps", None),
        ({"reward": lambda rng: 0}, "the reward was 0 at all of", None),
        ({"reward": lambda rng: rng.random() < 0.01}, "are rare", {"noise_correlation": 0.9}),
        ({"reward": lambda rng: np.nan}, "a reward was NaN", None),
    ],
)
def test_each_fault_is_found_alone_and_its_cure_works(fault, said, cure):
    found = about_learning(tc.check_env(Toy, env_kwargs=fault))
    assert said in found[0]
    assert len(found) == 1 or "NaN" in said
    assert cure is None or about_learning(tc.check_env(Toy, env_kwargs=fault, **cure)) == []


@pytest.mark.parametrize(
    ("env", "said"),
    [(Unseeded, "will not repeat"), (OldStep, "gave 4 values"), (NoOptions, "Gymnasium's checker")],
)
def test_a_broken_interface_is_a_finding(env, said):
    assert said in tc.check_env(env)[0]


@pytest.mark.slow
def test_a_slow_env_is_checked_briefly_and_told_of_workers():
    Toy.steps_taken = 0
    assert "--n-workers auto" in tc.check_env(Toy, env_kwargs={"pause": 0.05})[-1]
    assert Toy.steps_taken < 100


def test_the_command_lists_findings_and_refuses_an_unknown_env(capsys):
    command(["check", "MountainCar-v0"])
    assert capsys.readouterr().out.startswith("- the reward was -1 at all of")
    with pytest.raises(ValueError, match="cannot make Nothing-v0"):
        command(["check", "Nothing-v0"])


def chosen(env, **settings):
    config = RunConfig(**{"n_timesteps": 200_000} | settings)
    return auto_config(env, config, has_the_cores=False)[0]


def test_the_choice_follows_what_the_env_does():
    def for_toy(**arguments):
        return chosen(Toy, env_kwargs=arguments)

    short, long, ending = for_toy(), for_toy(length=1000), for_toy(end="terminated")
    assert (short.n_steps % 20, long.n_steps % 1000) == (0, 0)
    assert short.gamma < ending.gamma < long.gamma
    assert [x.center_rewards for x in (short, long, ending)] == [True, True, False]
    rare = for_toy(reward=lambda rng: rng.normal(0, 0.01) + 100 * (rng.random() < 0.002))
    assert rare.noise_correlation == for_toy(reward=lambda rng: -1).noise_correlation > 0
    assert short.noise_correlation == 0
    assert for_toy(bounds=(0, 60)).rescale_actions


def test_images_and_boards_are_not_normalised():
    def board():
        bits = spaces.Box(0, 1, (8, 8, 1), bool)
        return gym.wrappers.TransformObservation(Pictures(), lambda x: x > 127, bits)

    configs = [chosen(env, n_timesteps=1000) for env in (Toy, Pictures, board)]
    assert [each.norm_obs for each in configs] == [None, False, False]
    assert [each.activation for each in configs] == ["tanh", "tanh", "relu"]


def test_the_choice_ignores_units_and_names():
    def settings(env, **arguments):
        return chosen(env, env_kwargs=arguments).replace(env_kwargs={}).stored()

    assert settings(Toy) == settings(Toy, scale=1e3, reward=lambda rng: rng.normal(1e3, 1e-3))
    assert settings("CartPole-v1") == settings(lambda: gym.make("CartPole-v1"))


def test_a_users_settings_win_and_the_rest_fit_them():
    ending = {"env_kwargs": {"end": "terminated"}}
    usual = chosen(Toy, **ending)
    config = chosen(Toy, n_envs=2, gamma=0.5, normalize=False, use_sde=True, **ending)
    assert (config.n_envs, config.gamma, config.normalize) == (2, 0.5, False)
    assert 2 * config.n_steps == usual.n_envs * usual.n_steps
    assert config.log_std_init < usual.log_std_init


def test_a_slow_env_gets_workers_if_there_are_cores_for_them(monkeypatch):
    config = RunConfig(n_timesteps=1000, env_kwargs={"pause": 0.011})
    for cores, has_them, expected in (4, True, "auto"), (4, False, None), (1, True, None):
        monkeypatch.setattr(auto, "usable_cores", lambda cores=cores: cores)
        assert auto_config(Toy, config, has_the_cores=has_them)[0].n_workers == expected


@pytest.mark.parametrize(("env", "steps"), [(Toy, 3000), (Masked, 3000), (Toy, 40)])
def test_every_step_counts_toward_the_budget(tmp_path, capsys, env, steps):
    Toy.steps_taken = 0
    tc.train(env, preset="auto", steps=steps, eval_episodes=0, out=tmp_path)
    assert 0.75 * steps < Toy.steps_taken <= steps
    assert f"gamma={read_config(tmp_path, True).gamma}" in capsys.readouterr().out


@pytest.mark.slow
def test_it_trains_on_images_games_ready_envs_and_in_workers(tmp_path):
    ready = gym.vector.SyncVectorEnv([Toy] * 3)
    cases = (Pictures, {}), ("pettingzoo:classic/tictactoe-v3", {}), (ready, {})
    for index, (env, settings) in enumerate([*cases, (Masked, {"n_workers": 2})]):
        out = tmp_path / str(index)
        run = tc.train(env, preset="auto", steps=2000, eval_episodes=2, out=out, **settings)
        assert 1000 < run.agent.steps < 2500


def same_weights(*runs):
    first, *others = (run.agent.core.policy.weights() for run in runs)
    return all((first[name] == other[name]).all() for other in others for name in first)


def test_a_run_resumes_and_repeats_exactly_from_its_config_or_among_seeds(tmp_path):
    def train(name, *config, **settings):
        out = tmp_path / name
        return tc.train("trustclip/Pendulum-v1", *config, out=out, progress=False, **settings)

    settings = {"preset": "auto", "steps": 12_000, "noise_correlation": 0.5, "n_epochs": 1}
    whole = train("whole", seed=3, **settings)
    assert whole.agent.config.center_rewards
    train("parts", seed=3, callback=lambda metrics: metrics.iteration < 3, **settings)
    train("seeds", seeds=[3], jobs=1, **settings)
    resumed, again = (
        tc.Run(tmp_path / "parts").resume(),
        train("again", whole.folder / "config.yml"),
    )
    assert same_weights(whole, resumed, again, tc.Run(tmp_path / "seeds" / "seed-3"))


def test_tuning_starts_from_the_choice(tmp_path):
    pytest.importorskip("optuna")
    counts = {"trials": 1, "finalists": 1, "final_seeds": 1, "test_seeds": 2, "jobs": 1}
    tuned = tc.tune(Toy, preset="auto", steps=2000, out=tmp_path, eval_episodes=2, **counts)
    assert tuned.config.center_rewards
    assert tuned.config.gamma == chosen(Toy).gamma
