"""The preset auto, and `check_env`."""

import itertools
import time

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from processes import TESTS

import trustclip as tc
from trustclip.cli.main import run as command
from trustclip.runs.records.folder import read_config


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
    found = about_learning(tc.check_env(Toy, tc.PPOConfig(), env_kwargs=fault))
    assert said in found[0]
    assert len(found) == 1 or "NaN" in said
    if cure:
        assert about_learning(tc.check_env(Toy, tc.PPOConfig(**cure), env_kwargs=fault)) == []
    if "which --preset auto includes" in found[0]:
        assert about_learning(tc.check_env(Toy, env_kwargs=fault)) == []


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


def test_the_command_advises_normalising_only_where_training_would_not(capsys, monkeypatch):
    spec = gym.envs.registration.EnvSpec("Large-v0", Toy, kwargs={"scale": 1e3})
    monkeypatch.setitem(gym.registry, spec.id, spec)
    command(["check", spec.id])
    assert "--normalize" not in capsys.readouterr().out
    command(["check", spec.id, "--no-normalize"])
    assert "use --normalize" in capsys.readouterr().out


def test_the_command_lists_findings_and_refuses_an_unknown_env(capsys):
    command(["check", "MountainCar-v0"])
    assert capsys.readouterr().out.startswith("- the reward was -1 at all of")
    with pytest.raises(ValueError, match="cannot make Nothing-v0"):
        command(["check", "Nothing-v0"])


@pytest.fixture
def chosen(tmp_path):
    """Gives the settings of a run with no preset and no PPOConfig."""
    folders = (tmp_path / str(number) for number in itertools.count())

    def choose(env, **settings):
        usual = {"steps": 200_000, "eval_episodes": 0, "callback": lambda metrics: False}
        return tc.train(env, out=next(folders), progress=False, **usual | settings).agent.config

    return choose


def test_it_is_the_default_unless_there_is_a_preset_or_a_config(chosen):
    assert chosen(Toy) == chosen(Toy, preset="auto")
    assert chosen(Toy).gamma == "auto"
    assert chosen(Toy, preset=False) == chosen(Toy, config=tc.PPOConfig()) == tc.PPOConfig()
    assert chosen("MountainCar-v0").gamma == 0.99


def test_a_file_starts_from_it_unless_a_run_wrote_that_file(chosen, tmp_path):
    (tmp_path / "mine.yml").write_text("n_epochs: 3")
    assert chosen(Toy, config=tmp_path / "mine.yml") == chosen(Toy).replace(n_epochs=3)
    pendulum = TESTS / "fixtures" / "version1" / "config.yml"
    stored = chosen("Pendulum-v1", config=pendulum, eval_every=None)
    assert (stored.explore_first, stored.center_rewards) == (0, False)


def test_images_and_modules_keep_their_own_shape_and_scale(chosen):
    plain, pictures = chosen(Toy), chosen(Pictures, steps=64)
    module = chosen(Toy, policy=torch.nn.Linear(2, 4), steps=64)
    assert [each.normalizes_observations for each in (plain, pictures)] == [True, False]
    assert [each.activation for each in (plain, pictures, module)] == ["relu", "tanh", "tanh"]


def test_many_real_numbers_get_a_smooth_network(chosen):
    def network(n_readings, n_actions, dtype=np.float32, steps=64):
        class Wide(gym.Env):
            observation_space = gym.spaces.Box(0, 1, (n_readings,), dtype)
            action_space = gym.spaces.Box(-1, 1, (n_actions,))

            def reset(self, *, seed=None, options=None):
                return np.zeros(n_readings, dtype), {}

            def step(self, action):
                return self.reset()[0], 0.0, False, True, {}

        config = chosen(Wide, steps=steps)
        return config.activation, config.noise_floor, config.learning_rate

    assert network(10, 1) == network(50, 1, bool) == ("relu", 1, "lin_0.001")
    assert network(11, 1) == ("elu", 1, "lin_0.001")
    assert network(3, 4) == ("elu", 0.5, "lin_0.001")
    assert network(3, 4, steps=10**6) == ("elu", 0.5, "lin_0.0005")


def test_a_users_settings_win_and_the_rest_fit_them(chosen):
    usual = chosen(Toy)
    config = chosen(Toy, n_envs=2, gamma=0.5, normalize=False, use_sde=True)
    assert (config.n_envs, config.gamma, config.normalize) == (2, 0.5, False)
    assert 2 * config.n_steps == usual.n_envs * usual.n_steps
    assert config.log_std_init < usual.log_std_init


@pytest.mark.parametrize("n_envs", [1, 32, 4096])
def test_a_ready_batch_of_any_size_gets_minibatches_that_fit_it(chosen, n_envs):
    config = chosen(gym.make_vec("trustclip/Pendulum-v1", n_envs), n_epochs=1)
    assert config.n_envs == n_envs
    assert (config.target_kl is not None) == (n_envs == 4096)
    assert 4 <= n_envs * config.n_steps / config.batch_size <= 32


@pytest.mark.parametrize(
    ("env", "steps", "shape"),
    [
        ("Swimmer-v5", 10**6, (4, 256)),
        ("Swimmer-v5", 500_000, (8, 64)),
        ("Pendulum-v1", 10**6, (8, 64)),
    ],
)
def test_a_long_run_with_several_real_actions_gets_deep_rollouts(chosen, env, steps, shape):
    pytest.importorskip("mujoco")
    config = chosen(f"trustclip/{env}", steps=steps)
    assert (config.n_envs, config.n_steps) == shape


@pytest.mark.parametrize(("name", "n_envs"), [("Ant", 8), ("Humanoid", 256)])
def test_a_batched_robot_with_many_joints_gets_many_envs(chosen, name, n_envs):
    pytest.importorskip("mujoco")
    assert chosen(f"trustclip/{name}-v5", n_steps=2, n_epochs=1).n_envs == n_envs


def test_a_fine_tune_does_not_explore_anew(chosen, tmp_path):
    start = tc.train(Toy, steps=64, eval_episodes=0, out=tmp_path / "start")
    assert chosen(Toy, start_from=start) == start.agent.config.replace(
        explore_first=0, noise_floor=0
    )


@pytest.mark.parametrize(("env", "steps", "taken"), [(Toy, 3000, 3072), (Masked, 40, 40)])
def test_it_says_what_it_chose_and_takes_no_step_to_choose(tmp_path, capsys, env, steps, taken):
    Toy.steps_taken = 0
    run = tc.train(env, steps=steps, eval_episodes=0, out=tmp_path)
    assert Toy.steps_taken == run.agent.steps == taken
    assert f"n_steps={read_config(tmp_path, True).n_steps}" in capsys.readouterr().out


def test_it_learns_an_env_that_pays_the_same_until_it_ends(tmp_path):
    run = tc.train("trustclip/CartPole-v1", preset="auto", steps=30_000, out=tmp_path)
    assert run.metrics["eval_return"][-1] > 200  # random play gets 22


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

    settings = {"preset": "auto", "steps": 24_000, "n_epochs": 1}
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
    tuned = tc.tune(Toy, steps=2000, out=tmp_path, eval_episodes=2, **counts)
    assert tuned.config.center_rewards
    assert tuned.config.gamma == "auto"
