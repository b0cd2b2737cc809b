"""Settings from Python, files and flags."""

import gymnasium as gym
import pytest

import trustclip as tc
from trustclip.cli.main import run
from trustclip.errors import UsageError
from trustclip.runs.records.folder import read_config
from trustclip.settings import presets
from trustclip.settings.run_config import RunConfig
from trustclip.settings.yaml_files import read_mapping


@pytest.fixture
def resolved(tmp_path):
    def resolve(content, *flags, env="CartPole-v1"):
        (tmp_path / "settings.yml").write_bytes(content)
        brief = ["--steps", "1", "--eval-episodes", "0", "--out", str(tmp_path / "run")]
        assert run(["train", env, "--config", str(tmp_path / "settings.yml"), *flags, *brief]) == 0
        return read_config(tmp_path / "run", allow_import=True)

    return resolve


def test_defaults_are_stable_baselines3s():
    import inspect

    import stable_baselines3 as sb3

    theirs = inspect.signature(sb3.PPO).parameters
    shared = {name: value for name, value in tc.PPOConfig() if name in theirs and name != "policy"}
    assert len(shared) == 16
    assert shared == {name: theirs[name].default for name in shared}


def test_a_config_is_frozen():
    with pytest.raises(ValueError, match="frozen"):
        tc.PPOConfig().gamma = 0.5


def test_replace_gives_a_validated_copy():
    first = tc.PPOConfig(gamma=0.5, n_steps=8)
    assert first.replace(n_steps="16", activation="LeakyReLU") == tc.PPOConfig(
        gamma=0.5, n_steps=16, activation="leaky_relu"
    )
    assert first.n_steps == 8
    with pytest.raises(UsageError, match="gamma: "):
        first.replace(gamma=2)


def test_every_preset_is_valid():
    for name, values in read_mapping(presets._PRESETS).items():
        assert RunConfig.checked(values | {"env": name}).n_steps == values.get("n_steps", 2048)
    assert tc.PPOConfig.preset("trustclip/CartPole-v1", n_envs=3) == tc.PPOConfig.preset(
        "CartPole-v1", n_envs=3
    )
    assert tc.PPOConfig.preset("envpool/CartPole-v1") == tc.PPOConfig.preset("CartPole-v1")
    assert presets.preset_values("envpool/MiniGrid-DoorKey-5x5-v0") is None
    with pytest.raises(ValueError, match="no preset for Blackjack-v1"):
        tc.PPOConfig.preset("Blackjack-v1")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_write_them(resolved, encoding):
    text = "learning_rate: 1e-3\r\ncheckpoint_every: !!float 1e5\r\n"
    text += "batch_size: 1_000_000\r\nn_epochs: '2'\r\n"
    config = resolved(text.encode(encoding))
    assert (config.learning_rate, config.checkpoint_every) == (0.001, 100_000)
    assert (config.batch_size, config.n_epochs) == (1_000_000, 2)


def test_a_preset_may_be_chosen_by_name(resolved, tmp_path):
    config = resolved(b"n_steps: 4", "--preset", "robot", "--batch-size", "1/2")
    assert (config.gamma, config.n_steps, config.batch_size) == (0.97, 4, "1/2")
    assert config.feature_names is None
    with pytest.raises(UsageError, match="no preset for Lunar; there are"):
        tc.train("CartPole-v1", preset="Lunar", out=tmp_path / "other")
    with pytest.raises(UsageError, match="or from a preset, not both"):
        tc.train(start_from=tmp_path / "run", preset="LunarLander-v3", out=tmp_path / "other")


@pytest.mark.parametrize("settings", [{}, {"policy": "lstm", "lstm_hidden_size": 4}])
def test_a_share_of_the_rollout_follows_the_envs_that_are_given(settings):
    def weights(batch_size):
        config = tc.PPOConfig(n_steps=8, batch_size=batch_size, **settings)
        agent = tc.PPO(gym.make_vec("CartPole-v1", 12, "sync"), config).learn(1)
        return agent.core.policy.parameters.tolist()

    assert weights(" 1 / 3") == weights(32) != weights(48)


@pytest.mark.parametrize(
    ("size", "message"),
    [("1/0", "such as 1/4"), ("2/3", "such as 1/4"), (0, "greater than"), ("a", "valid integer")],
)
def test_a_bad_batch_size_is_explained(size, message):
    with pytest.raises(UsageError, match=f"batch_size: .*{message}"):
        tc.PPOConfig().replace(batch_size=size)


def test_flags_override_the_file_which_overrides_the_preset(resolved):
    zoo = b"base: &base {gamma: 0.5, n_epochs: 3}\n"
    zoo += b"CartPole-v1: {<<: *base, policy: mlp, normalize: true}"
    flags = [
        "--n_epochs",
        "4",
        "--no-normalize",
        "--norm-reward",
        "--net-arch",
        "8",
        "4",
        "--target-kl",
        "1e-2",
    ]
    flags += [
        "--env-kwargs",
        "max_episode_steps=7",
        "--env-wrapper",
        "ClipReward: {max_reward: 0.5}",
    ]
    config = resolved(zoo, *flags)
    assert (config.n_envs, config.gamma, config.n_epochs, config.target_kl) == (8, 0.5, 4, 0.01)
    assert (config.normalize, config.norm_reward, config.net_arch) == (False, True, (8, 4))
    assert tc.PPO("CartPole-v1", config.algorithm()).evaluate(1).mean_return == 3.5


def test_numbers_and_shapes_reach_the_env_and_its_wrappers(resolved):
    wrapper = b"env_wrapper: {ReshapeObservation: {shape: [3, 1]}}"
    config = resolved(wrapper, "--env-kwargs", "g=1e1", env="Pendulum-v1")
    assert (config.env_kwargs, config.feature_names) == ({"g": 10.0}, None)


def test_a_runs_config_can_start_another_run(resolved, tmp_path):
    first = resolved(b"net_arch: {pi: [8], vf: [4, 4]}\nfeature_names: [a, b, 'no', '1e3']")
    (tmp_path / "run").rename(tmp_path / "first")
    assert resolved((tmp_path / "first" / "config.yml").read_bytes()) == first


def test_an_empty_file_gets_a_warning(resolved):
    with pytest.warns(UserWarning, match="holds no settings"):
        assert resolved(b"# gamma: 0.5\n", "--activation", "ReLU").activation == "relu"


BOMB = b"a: &a [1, 1]\n" + b"".join(
    b"%c: &%c [*%c, *%c]\n" % (n + 1, n + 1, n, n) for n in range(97, 121)
)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"learning_rte: 0.1", "'learning_rte'; the nearest is 'learning_rate'"),
        (b"squash_output: true", "unsupported setting 'squash_output'"),
        (b"gamma: 0.9\ngamma: 0.8", "line 2: 'gamma' is given twice"),
        (b"gamma: 0,99", "gamma: .*'0,99'"),
        (b"gamma: 1.5", "gamma: "),
        (b"gamma: .nan", "gamma: "),
        (b"n_envs: yes", "n_envs: expected a number"),
        (b"n_steps: 2.5", "n_steps: "),
        (b"clip_range: lin_2", "clip_range: expected a value between 0 and 1"),
        (b"learning_rate: cos_0.1", "a schedule such as lin_0.001"),
        (b"net_arch: {pi: [4]}", "both pi and vf"),
        (b"gamma: [", "line 1"),
        ("gamma:\xa00.9\nn_envs: 2".encode(), "no-break spaces"),
        (b"- gamma", "name: value"),
        (b"env: Acrobot-v1", "is for the env Acrobot-v1"),
        (b"gamma: !!python/object/apply:os.getpid []", "constructor"),
        (b"env_wrapper: toy_envs.Slow", "asks to import toy_envs"),
        (b"policy: toy_envs:network", "asks to import toy_envs"),
        (b"env_wrapper: NoSuchWrapper", "NoSuchWrapper"),
        (b"env_kwargs: {gravity: 1}", "cannot make CartPole-v1.*gravity"),
        pytest.param(b"gamma: " + b"[" * 5000, "nested more than", id="deep"),
        pytest.param(b"#" * 300_000, "larger than 256 KiB", id="large"),
        pytest.param(b"a: &a " + b"x" * 999 + b"\nb: [" + b"*a," * 30_000, "expands to", id="text"),
        pytest.param(b"env_kwargs: &a {b: *a}", "inside itself", id="cycle"),
        *(
            pytest.param(name + b": " + b"9" * 400, f"{name.decode()}: ", id=f"400-digit {name}")
            for name in (
                b"n_steps",
                b"n_epochs",
                b"seed",
                b"learning_rate",
                b"vf_coef",
                b"target_kl",
            )
        ),
        (b"n_envs: 5000000", "n_envs: .*1048576"),
        (b"banana: 1", "unsupported setting 'banana'$"),
        pytest.param(BOMB, "expands to more than", id="aliases"),
    ],
)
def test_doubtful_files_are_refused_by_name(resolved, tmp_path, content, message):
    with pytest.raises(UsageError, match=message):
        resolved(content)
    assert not (tmp_path / "run").exists()
