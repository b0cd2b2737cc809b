"""EnvPool, held against a pool that is stepped by hand in its own next-step mode."""

import contextlib
import sys

import gymnasium as gym
import numpy as np
import pytest
from driving import opened

import trustclip as tc
from trustclip.cli.main import run as command
from trustclip.envs.stepping.batch import EnvBatch
from trustclip.errors import UsageError

envpool = pytest.importorskip("envpool")
pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")
SMALL = {"n_envs": 4, "n_steps": 32, "batch_size": 64, "n_epochs": 1}
GO1 = "envpool/Go1JoystickFlatTerrain-v1"


@pytest.fixture
def started():
    def start(env, n_envs, kwargs):
        envs = EnvBatch(stack.enter_context(opened(env, n_envs, env_kwargs=kwargs)), seed=7)
        envs.begin()
        return envs

    with contextlib.ExitStack() as stack:
        yield start


def test_transitions_are_the_pools_own_without_its_idle_steps(started):
    envs = started("envpool/CartPole-v1", 5, kwargs={"max_episode_steps": 9})
    driver, ours = envs.driver, []
    for _ in range(40):
        before = driver.observations.copy()
        envs.step()
        ended = (driver.terminated | driver.truncated)[:, None]
        after = np.where(ended, driver.final_observations, driver.observations)
        ours.append(np.c_[before, after, driver.rewards, driver.terminated, driver.truncated])
    ours = np.array(ours)
    assert ours[..., -2:].any(axis=(0, 1)).all()

    for env in range(5):
        pool = envpool.make_gymnasium("CartPole-v1", seed=7 + env, max_episode_steps=9)
        before, theirs = pool.reset()[0], []
        while len(theirs) < 40:
            after, reward, terminated, truncated, info = pool.step(np.zeros(1, int))
            if info["elapsed_step"]:
                theirs.append(np.c_[before, after, reward, terminated, truncated][0])
            before = after
        np.testing.assert_array_equal(ours[:, env], theirs)


def test_the_seed_repeats_a_run_and_an_evaluation():
    def returns(seed):
        with contextlib.closing(tc.PPO("envpool/CartPole-v1", tc.PPOConfig(**SMALL), seed=1)) as x:
            return x.learn(128).evaluate(12, seed=seed).returns.tolist()

    assert returns(0) == returns(0) != returns(2**40)


@pytest.mark.parametrize("wrap", [lambda x: x, gym.wrappers.vector.RecordEpisodeStatistics])
@pytest.mark.filterwarnings("ignore:EnvPool seeds are fixed")
def test_a_ready_pool_trains_and_is_evaluated(wrap):
    pool = wrap(envpool.make_gymnasium("Pendulum-v1", num_envs=4, max_episode_steps=10))
    agent = tc.PPO(pool, tc.PPOConfig(**SMALL)).learn(128)
    assert agent.evaluate(8).lengths.tolist() == [10] * 8  # two of each env


@pytest.mark.slow
def test_an_atari_game_is_scored_whole_and_unclipped(started):
    kwargs = {"episodic_life": True, "reward_clip": True}
    envs, lives = started("envpool/SpaceInvaders-v5", 1, kwargs=kwargs), 0
    envs.actions[:], clipped = 1, 0
    while not (episodes := envs.drain_episodes()) and lives < 5:
        envs.step()
        lives, clipped = lives + envs.terminated[0], clipped + envs.raw_rewards[0]

    pool = envpool.make_gymnasium("SpaceInvaders-v5", seed=7, episodic_life=True)
    info, score, calls = pool.reset()[1], 0, 0
    while not info["terminated"]:
        _, reward, _, _, info = pool.step(np.ones(1, int))
        score, calls = score + reward[0], calls + 1
    assert lives == 3
    assert episodes[0][1:3] == (score, calls - 2)  # two were the idle steps after a lost life
    assert score > clipped > 0


def test_a_mask_that_spans_two_choices_is_refused():
    with pytest.raises(UsageError, match=r"spans several choices .* one Discrete\(100\)"):
        tc.PPO("envpool/Minesweeper-v0", tc.PPOConfig(**SMALL)).learn(128)


def wrapped_2048():
    return gym.vector.VectorWrapper(envpool.make_gymnasium("Play2048-v1", num_envs=4))


def minesweeper_as_one_choice():
    return gym.wrappers.vector.TransformAction(
        envpool.make_gymnasium("Minesweeper-v0", num_envs=4),
        lambda cells: np.stack(np.divmod(cells, 10), axis=1),
        single_action_space=gym.spaces.Discrete(100),
    )


@pytest.mark.parametrize(
    "env", ["envpool/Play2048-v1", "envpool/Game2048-v1", wrapped_2048, minesweeper_as_one_choice]
)
@pytest.mark.filterwarnings("ignore:EnvPool seeds are fixed")
def test_masks_are_honoured(env):
    agent = tc.PPO(env, tc.PPOConfig(**SMALL)).learn(128)
    rows = agent.core.trainer.rollout.rows
    assert not rows.masks.all()
    assert np.take_along_axis(rows.masks, rows.actions.astype(int), axis=1).all()


def test_vizdoom_trains_and_can_release_its_buttons(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the game writes its settings there
    kwargs = {"img_height": 36, "img_width": 36, "stack_num": 1, "max_episode_steps": 6}
    config = tc.PPOConfig(
        n_envs=1, n_steps=8, batch_size=8, n_epochs=1, policy="mlp", env_kwargs=kwargs
    )
    with contextlib.closing(tc.PPO("envpool/Basic-v1", config)) as agent:
        seen = []
        agent.learn(8, seen.append)
        assert seen[0].episodes == 1
        assert agent.core.policy.codec.batch(np.float32([[-1, 0, 1]])).tolist() == [[0, 0, 1]]


def test_minigrid_needs_no_package_of_that_name(monkeypatch):
    monkeypatch.setitem(sys.modules, "minigrid", None)
    agent = tc.PPO("envpool/MiniGrid-Empty-5x5-v0", tc.PPOConfig(**SMALL, policy="mlp"))
    assert agent.learn(128).steps == 128


@pytest.mark.slow
def test_go1_trains_resumes_and_exports_by_command(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    run, model = str(tmp_path / "run"), tmp_path / "go1.onnx"
    flags = ["--preset", "robot", "--n-envs", "3", "--eval-episodes", "2", "--steps", "72"]
    kwargs = ["--env-kwargs", "max_episode_steps=5", "--info-keys", "reward_pose"]
    assert command(["train", GO1, "--out", run, *flags, *kwargs]) == 0
    with pytest.warns(UserWarning, match="their episodes restart"):
        assert command(["resume", run, "--steps", "144"]) == 0
    assert command(["export", run, "--out", str(model)]) == 0
    metrics = tc.Run(run).metrics
    assert metrics["steps"].tolist() == [72, 144]
    assert (metrics["info/reward_pose"] > 0).all()
    inputs = onnxruntime.InferenceSession(model).get_inputs()
    assert [each.shape[1] for each in inputs] == [48]


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("envpool/Nothing-v0", {}, "EnvPool has no such task"),
        ("envpool/TicTacToe-v1", {}, "several players"),
        ("envpool/CartPole-v1", {"env_kwargs": {"seed": 1}}, "set seed, and leave"),
        ("envpool/CartPole-v1", {"env_kwargs": {"max_episode_steps": "a"}}, "refuses the env_kw"),
        ("envpool/CartPole-v1", {"env_wrapper": ["ClipAction"]}, "needs single envs"),
        (lambda: envpool.make_dm("CartPole-v1"), {}, "make it with make_gymnasium"),
        (lambda: envpool.make_gymnasium("Taxi-v3", num_envs=4, batch_size=2), {}, "asynchronous"),
    ],
)
def test_what_cannot_be_done_gets_one_line(env, settings, message):
    with pytest.raises(UsageError, match=message):
        tc.PPO(env, tc.PPOConfig(**settings))
