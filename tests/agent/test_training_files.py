"""What training's envs wrote stays as it is, and an env is never used once it is closed."""

from functools import partial
from pathlib import Path

import gymnasium as gym
import pytest
from gymnasium.vector import SyncVectorEnv
from test_scores import CONFIG, TINY, Errand

import trustclip as tc


class Logged(gym.Wrapper):
    """Writes a row for each episode, as SB3's `Monitor` does."""

    def __init__(self, env, path, mode="w"):
        super().__init__(env)
        self.file = open(path, mode)  # noqa: SIM115

    def step(self, action):
        result = super().step(action)
        if result[2]:
            self.write("row\n")
        return result

    def write(self, row):
        self.file.write(row)

    def close(self):
        self.file.close()


class Reopening(Logged):
    def __init__(self, env, path):
        super().__init__(env, path)
        self.file.close()

    def write(self, row):
        with Path(self.file.name).open("a") as file:
            file.write(row)


def logged(wrapper, path):
    return wrapper(Errand(), path)


@pytest.mark.parametrize("wrapper", [Logged, partial(Logged, mode="a"), Reopening])
@pytest.mark.parametrize("eval_every", [None, 24])
def test_a_log_keeps_trainings_rows(wrapper, eval_every, tmp_path):
    env = partial(logged, wrapper, tmp_path / "log")
    run = tc.train(env, steps=72, eval_every=eval_every, out=tmp_path / "run", **TINY)
    assert run.agent.evaluate(3, env_kwargs={}).mean_return == 1
    run.agent.close()
    assert (tmp_path / "log").read_text() == "row\n" * 18


def test_workers_keep_a_log_that_they_all_open(tmp_path):
    env = partial(logged, partial(Logged, mode="a"), tmp_path / "log")
    tc.train(env, steps=96, n_envs=2, n_workers=2, eval_every=48, out=tmp_path / "run", **TINY)
    assert (tmp_path / "log").read_text() == "row\n" * 24


def test_sb3s_monitor_keeps_trainings_rows(tmp_path):
    monitor = pytest.importorskip("stable_baselines3.common.monitor").Monitor
    env = partial(logged, monitor, str(tmp_path / "log"))
    tc.train(env, steps=72, eval_every=24, out=tmp_path / "run", **TINY)
    assert len((tmp_path / "log.monitor.csv").read_text().splitlines()) == 2 + 18


def test_a_saved_wrapper_leaves_its_log_alone_until_it_trains_again(tmp_path):
    wrapper = {"test_training_files:Logged": {"path": str(log := tmp_path / "log")}}
    tc.PPO("CartPole-v1", CONFIG.replace(env_wrapper=wrapper)).save(tmp_path / "agent")
    log.write_text("of training")
    agent = tc.PPO.load(tmp_path / "agent", allow_import=True)
    agent.evaluate(1)
    assert log.read_text() == "of training"
    agent.learn(200).close()
    assert set(log.read_text().split()) == {"row"}


def test_an_evaluations_env_reads_the_file_that_it_has_just_written(tmp_path):
    def make(pay=1):
        (tmp_path / "model").write_text(str(pay))
        return Errand(at_end=float((tmp_path / "model").read_text()))

    assert tc.PPO(make, CONFIG).learn(24).evaluate(1, env_kwargs={"pay": 7}).mean_return == 7


def test_only_training_is_filmed(tmp_path, monkeypatch):
    filmed = []

    class RecordVideo(gym.Wrapper):
        """Gymnasium's needs MoviePy, and asks its trigger in the same way."""

        def __init__(self, env):
            super().__init__(env)
            self.episode_trigger = lambda episode: True

        def reset(self, **arguments):
            if self.episode_trigger(episode := self.unwrapped.episodes):
                filmed.append(episode)
            return super().reset(**arguments)

    tc.train(lambda: RecordVideo(Errand()), steps=24, out=tmp_path, **TINY)
    assert filmed == list(range(7))


class Closable(Errand):
    is_closed = False

    def step(self, action):
        assert not self.is_closed
        return super().step(action)

    def close(self):
        self.is_closed = True


def test_an_env_that_a_function_hands_over_is_refused_once_it_is_closed():
    env = Closable()
    agent = tc.PPO(lambda: env, CONFIG)
    assert agent.evaluate(1).mean_return == 1
    with pytest.raises(ValueError, match=r"Closable that was closed .* pass the env itself"):
        agent.learn(24)


@pytest.mark.parametrize("env", [Closable(), lambda env=Errand(): env])  # noqa: B008
def test_a_ready_env_and_one_with_nothing_to_close_serve_again(env, tmp_path):
    agent = tc.PPO(env, CONFIG)
    assert agent.evaluate(1).mean_return == 1
    agent.learn(24).close()
    assert tc.train(env, steps=24, out=tmp_path, **TINY).metrics["eval_return"] == [1]


def test_a_loaded_agent_spares_the_log_of_its_run(tmp_path):
    env = partial(logged, Logged, tmp_path / "log")
    tc.train(env, steps=72, out=tmp_path / "run", **TINY)
    agent = tc.PPO.load(tmp_path / "run", env)
    agent.evaluate(3)
    agent.close()
    assert (tmp_path / "log").read_text() == "row\n" * 18


def test_one_env_inside_each_new_batch_is_not_evaluated_under_trainings_feet():
    env = Closable(length=5)
    agent = tc.PPO(lambda: SyncVectorEnv([lambda: env]), CONFIG).learn(24)
    with pytest.raises(ValueError, match="that training is using"):
        agent.evaluate(1)
    agent.learn(24)
    assert (env.steps, env.age) == (48, 3)
