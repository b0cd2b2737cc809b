"""Envs that other people wrote: they count their resets, hold libraries, and change their input."""

import random
import warnings
from collections import OrderedDict
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import ClipReward, RecordEpisodeStatistics, TimeLimit
from toy_envs import Counter

import trustclip as tc

SMALL = {"n_envs": 1, "n_steps": 8, "n_epochs": 1}


def agent_on(env, **settings):
    return tc.PPO(env, tc.PPOConfig(**SMALL | settings))


def run_on(env, folder, **settings):
    return tc.train(env, out=folder, progress=False, **SMALL | {"eval_episodes": 1} | settings)


def strictly():
    return warnings.catch_warnings(action="error", category=UserWarning)


class Scenarios(Counter):
    """Each reset takes the next scenario. Scenario k lasts k + 1 steps."""

    def __init__(self, first=None):
        super().__init__()
        self.following = first.pop() if first else 0

    def reset(self, **arguments):
        self.length, self.following = self.following % 4 + 1, self.following + 1
        return super().reset(**arguments)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Scenarios, {}),
        (Scenarios, {"n_workers": 1}),
        (Scenarios(), {}),
        (lambda: gym.vector.VectorWrapper(disabled([Scenarios])), {}),
    ],
)
def test_an_evaluation_resets_once_for_each_episode(env, settings):
    assert agent_on(env, **settings).evaluate(4).returns.tolist() == [1, 2, 3, 4]


def disabled(makers):
    return SyncVectorEnv(makers, autoreset_mode=AutoresetMode.DISABLED)


def test_an_env_that_ends_early_plays_no_uncounted_episodes():
    agent = agent_on(partial(Scenarios, [3, 0]), n_envs=2)
    assert agent.evaluate(4).returns.tolist() == [1, 4, 2, 1]


def long_episodes():
    return TimeLimit(Counter(length=-1), 10_050)


def test_a_run_scores_a_long_time_limit_whole_and_has_a_setting_for_the_cut(tmp_path):
    with strictly():
        assert run_on(long_episodes, tmp_path / "a", steps=8).metrics["eval_return"] == [10_050]
    with pytest.warns(UserWarning, match="cut 1 of 1 episodes at 70 steps"):
        run = run_on(long_episodes, tmp_path / "b", steps=8, eval_max_episode_steps=70)
    assert run.metrics["eval_return"] == [70]


@pytest.mark.parametrize("n_workers", [None, 1])
def test_a_cut_episode_gets_the_score_that_its_recorder_has(n_workers):
    def make():
        return ClipReward(RecordEpisodeStatistics(Counter(length=-1)), 0.0, 0.25)

    with pytest.warns(UserWarning, match="cut"):
        assert agent_on(make, n_workers=n_workers).evaluate(1, max_episode_steps=8).returns == [8]


def test_a_cut_atari_game_gets_its_true_score():
    pytest.importorskip("ale_py")

    def score(**wrapper):
        settings = {"env_wrapper": {"AtariWrapper": {"screen_size": 8, **wrapper}}, "policy": "mlp"}
        agent = agent_on("MsPacmanNoFrameskip-v4", **settings)
        with pytest.warns(UserWarning, match="cut"):
            return agent.evaluate(1, max_episode_steps=120).mean_return

    assert score() == score(clip_reward=False) >= 20


def test_the_atari_preset_starts_each_life_for_an_agent_that_never_fires():
    gym.register_envs(pytest.importorskip("ale_py"))
    config = tc.PPOConfig.preset("ALE/Breakout-v5", policy="mlp", net_arch=[], **SMALL)
    agent = tc.PPO("ALE/Breakout-v5", config.replace(env_wrapper=[*config.env_wrapper, STILL]))
    assert agent.evaluate(1, max_episode_steps=400).cut_episodes == 0


STILL = "test_env_habits:Still"


class Still(gym.ActionWrapper):
    def action(self, action):
        return 0


def library_user():
    class Windowed(Counter):
        """Closing any one shuts the library, and the envs that were made before cannot go on."""

        session = n_open = n_made = 0

        def __init__(self):
            super().__init__()
            self.opened_in = Windowed.session
            Windowed.n_open, Windowed.n_made = Windowed.n_open + 1, Windowed.n_made + 1

        def step(self, action):
            assert self.opened_in == Windowed.session, "the display has quit"
            return super().step(action)

        def close(self):
            Windowed.session, Windowed.n_open = Windowed.session + 1, Windowed.n_open - 1

    return Windowed


@pytest.mark.parametrize("has_eval_env", [False, True])
def test_a_runs_evaluations_close_no_env_while_training_goes_on(has_eval_env, tmp_path):
    kind = library_user()
    other = (lambda: kind()) if has_eval_env else None
    run = run_on(lambda: kind(), tmp_path, steps=40, eval_every=8, eval_env=other)
    assert run.metrics["eval_return"].tolist() == [3] * 5
    assert (kind.n_made, kind.n_open) == (3, 0)  # to train, to evaluate on the way, and at the end


def test_an_evaluation_between_two_learns_closes_no_env():
    agent = agent_on(kind := library_user()).learn(8)
    agent.evaluate(1)
    agent.learn(8).close()
    assert kind.n_open == 0


class Paying(gym.Env):
    """Pays its `wage`, which is part of its saved state."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)
    wage = 1

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.wage, True, False, {}

    def save_state(self):
        return self.wage

    def load_state(self, state):
        self.wage = state


def test_an_evaluation_does_not_undo_a_later_change_to_a_ready_env():
    agent = agent_on(env := Paying()).learn(8)
    agent.evaluate(1)
    env.wage = 5
    assert agent.learn(8).evaluate(1).mean_return == 5


def test_a_runs_evaluation_does_not_undo_a_callbacks_change_to_a_ready_env(tmp_path):
    env = Paying()

    class Raise(tc.Callback):
        def on_iteration(self, training):
            env.wage += 1

    run = run_on(env, tmp_path, steps=24, eval_every=8, callback=Raise())
    assert run.metrics["eval_return"].tolist() == [1, 2, 3]


def test_explaining_resets_once_for_each_episode_and_closes_no_env():
    assert agent_on(Scenarios).rank_features(4, measured_episodes=0).steps == 1 + 2 + 3 + 4
    agent = agent_on(library_user()).learn(8)
    agent.rank_features(1, measured_episodes=0)
    assert agent.learn(8).steps == 16


def test_an_eval_env_keeps_the_closing_evaluation_off_a_log_file(tmp_path):
    class Logged(Counter):
        def __init__(self):
            super().__init__()
            (tmp_path / "log").write_text("")

        def step(self, action):
            with (tmp_path / "log").open("a") as log:
                log.write(".")
            return super().step(action)

    run_on(Logged, tmp_path / "run", steps=16, eval_every=8, eval_env=Counter)
    assert (tmp_path / "log").read_text() == "." * 16


def test_one_env_behind_a_function_is_not_evaluated_under_trainings_feet():
    env = Counter(length=5)
    agent = agent_on(lambda: env).learn(8)
    for given in None, env:
        with pytest.raises(ValueError, match="the Counter that training is using"):
            agent.evaluate(1, env=given)
    assert env.array.tolist() == [3, 2]


class Popping(Counter):
    def __init__(self, options):
        super().__init__(options.pop("length", 1) + options["extra"].pop())


def test_each_env_gets_all_of_its_kwargs():
    agent = agent_on(Popping, n_envs=3, env_kwargs={"options": {"length": 4, "extra": [0, 0, 2]}})
    assert agent.evaluate(3).returns.tolist() == [6, 6, 6]
    assert agent.config.env_kwargs == {"options": {"length": 4, "extra": [0, 0, 2]}}


def test_envs_do_not_share_an_array_or_another_kind_of_dict():
    def make(options):
        options["start"] += 1
        return Counter(int(options.pop("start")[0]))

    kwargs = {"options": OrderedDict(start=np.ones(1))}
    assert agent_on(make, n_envs=3, env_kwargs=kwargs).evaluate(3).returns.tolist() == [2, 2, 2]


class Drawing(Counter):
    def __init__(self, draw):
        super().__init__(length=1)
        self.draw = draw

    def reset(self, *, seed=None, options=None):
        self.draw()
        return super().reset(seed=seed)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.draw(), *rest


@pytest.mark.parametrize("module", [np.random, random])
def test_workers_draw_their_own_global_numbers_and_repeat_them(module):
    def train():
        agent, seen = agent_on(make, n_envs=2, n_steps=2, n_workers=2), []
        agent.learn(4, seen.append).close()
        return agent, seen[0].mean_return

    def make():
        module.seed(0)  # as some envs do, to be "reproducible"
        return Drawing(module.random)

    agent, mean_return = train()
    returns = agent.evaluate(4).returns
    assert len(set(returns)) == 4
    assert returns.mean() != pytest.approx(mean_return)
    assert train()[1] == mean_return


class MaskInside(gym.Env):
    """Only one action is legal, and each step pays 1 if it is taken."""

    action_space = spaces.Discrete(4)

    def __init__(self, space):
        self.observation_space = spaces.Dict(action_mask=space, noise=spaces.Box(0, 1, (1,)))

    def observe(self):
        self.legal = self.np_random.integers(4)
        mask = np.eye(4, dtype=self.observation_space["action_mask"].dtype)[self.legal]
        return {"action_mask": mask, "noise": np.zeros(1, np.float32)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        reward = float(action == self.legal)
        return self.observe(), reward, True, False, {}


@pytest.mark.parametrize(
    "space", [spaces.MultiBinary(4), spaces.Box(0, 1, (4,)), spaces.MultiDiscrete([2] * 4)]
)
@pytest.mark.parametrize("as_vector", [False, True])
def test_a_mask_in_a_dict_observation_is_honoured(space, as_vector, tmp_path):
    make, seen = partial(MaskInside, space), []
    env = gym.vector.VectorWrapper(disabled([make])) if as_vector else make
    agent_on(env, normalize=True).learn(16, seen.append).save(tmp_path / "agent")
    agent = tc.PPO.load(tmp_path / "agent", env=env)
    assert seen[-1].mean_return == agent.evaluate(12, deterministic=False).mean_return == 1
    observations = [make().reset(seed=seed)[0] for seed in range(12)]
    legal = [each["action_mask"].argmax() for each in observations]
    with strictly():
        assert [agent.predict(each, deterministic=False) for each in observations] == legal
        assert agent.predict_batch(observations, deterministic=False).actions.tolist() == legal


def test_a_dicts_mask_goes_with_memory_and_the_export(tmp_path):
    make = partial(MaskInside, spaces.MultiBinary(4))
    agent = agent_on(make, frame_stack=2, policy="lstm", lstm_hidden_size=8).learn(8)
    agent.export(tmp_path / "agent.onnx")
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "agent.onnx")
    state = np.zeros((1, session.get_inputs()[-1].shape[1]), np.float32)
    for observation in (make().reset(seed=seed)[0] for seed in range(8)):
        mask = observation["action_mask"]
        feed = {f"observation.{name}": each[None] for name, each in observation.items()}
        feed |= {"action_mask": mask[None] > 0, "state": state}
        assert agent.player()(observation) == session.run(None, feed)[0] == mask.argmax()


def test_a_mask_may_be_an_attribute():
    class Attribute(Counter):
        action_masks = np.array([False, True])

        def step(self, action):
            assert action == 1
            return super().step(action)

    assert agent_on(Attribute).learn(8).steps == 8


def with_spaces(observation_space, action_space, observation):
    class Fixed(Counter):
        def reset(self, *, seed=None, options=None):
            return observation, {}

        def step(self, action):
            return observation, 0.0, True, False, {}

    Fixed.observation_space, Fixed.action_space = observation_space, action_space
    return Fixed


def test_predict_names_the_mistake_of_passing_an_image_with_its_info():
    image = np.zeros((8, 8, 3), np.uint8)
    env = with_spaces(spaces.Box(0, 255, image.shape, np.uint8), spaces.Discrete(2), image)
    with pytest.raises(ValueError, match=r"all that env.reset\(\) returns"):
        agent_on(env).predict(env().reset())


def test_a_text_entry_is_named_with_a_cure_that_works():
    space = spaces.Dict(errand=spaces.Text(5), place=spaces.Discrete(2))
    env = with_spaces(space, spaces.Discrete(2), {"errand": "milk", "place": 1})
    with pytest.raises(ValueError, match=r"entry 'errand'.*FilterObservation"):
        agent_on(env)
    assert agent_on(env, env_wrapper={"FilterObservation": {"filter_keys": ["place"]}}).learn(8)


@pytest.mark.parametrize(
    "state", [b"\x00\xff", {"at": (1, 2), 7: {b"key"}, "$tensor": np.float32(0.1), "no": b""}]
)
def test_an_envs_state_comes_back_as_it_was_given(state, tmp_path):
    loaded = []

    class Saves(Counter):
        def save_state(self):
            return state

        def load_state(self, given):
            loaded.append(given)

    agent_on(Saves).learn(8).save(tmp_path / "agent")
    tc.PPO.load(tmp_path / "agent", env=Saves).learn(8)
    assert repr(loaded) == repr([state])


@pytest.mark.parametrize("state", [object(), np.array(["text"]), np.array([1j])])
def test_a_state_that_no_file_can_hold_loses_no_training(state, tmp_path):
    class Saves(Counter):
        def save_state(self):
            return {"simulator": state}

        def load_state(self, given):
            raise AssertionError

    with pytest.warns(UserWarning, match="Saves.save_state gave .* which cannot be saved"):
        run = run_on(Saves, tmp_path, steps=8)
    with pytest.warns(UserWarning, match="restart"):
        assert run.resume(Saves, steps=16, progress=False).agent.steps == 16


def test_a_vector_recorder_is_not_believed_where_it_is_wrong():
    inner = disabled([partial(Counter, length) for length in (10, 23, 37, 50)])
    env = gym.wrappers.vector.RecordEpisodeStatistics(inner)
    result = agent_on(env, n_envs=4).evaluate(4)
    assert result.returns.tolist() == result.lengths.tolist() == [10, 23, 37, 50]
