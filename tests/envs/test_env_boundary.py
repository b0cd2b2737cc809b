"""Whatever an env returns is used rightly, or named in one line: the same in workers."""

import copy
import inspect
import json
import pickle
import warnings
from decimal import Decimal
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from driving import opened, play, weights
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from toy_envs import Counter, Sampled

import trustclip as tc
from trustclip.envs.saving import packed, unpacked
from trustclip.envs.stepping.episodes import EpisodeEnd
from trustclip.errors import UsageError

POINT, ZEROS = spaces.Box(-1, 1, (1,)), np.zeros(2, np.float32)
IMAGE = spaces.Box(0, 255, (4, 4), np.uint8)
anywhere = pytest.mark.parametrize("n_workers", [None, 2])


class Returns(Counter):
    """The env that is seeded with 1 returns `step` at its second step, or `reset`."""

    def __init__(self, step=..., reset=..., space=Counter.observation_space):
        super().__init__(length=10)
        self.given, self.observation_space = {"step": step, "reset": reset}, space
        self.fine = np.zeros(space.shape, space.dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        odd = self.np_random_seed == 1 and self.given["reset"] is not ...
        return self.given["reset"] if odd else (self.fine, {})

    def step(self, action):
        _, *rest = super().step(action)
        odd = self.np_random_seed == 1 and self.array[0] == 2 and self.given["step"] is not ...
        return self.given["step"] if odd else (self.fine, *rest)


def step_with(observation=ZEROS, reward=0.0, terminated=False, truncated=False, info=..., **more):
    result = observation, reward, terminated, truncated, {} if info is ... else info
    return {"step": result, **more}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"step": (ZEROS, 0.0, False, {})}, r"step: it gave 4 values: return \(observation, rew"),
        ({"step": None}, "step: it gave None: return"),
        ({"reset": ZEROS}, r"reset: it gave array.*: return \(observation, info\)"),
        ({"reset": (0.0, 1.0)}, "reset: info is 1.0: return a dict"),
        ({"reset": (np.zeros(3), {})}, r"reset: an observation of shape \(3,\) is not in Box"),
        (step_with(np.zeros(1)), r"step: an observation of shape \(1,\) .*: reshape it"),
        (step_with(np.zeros(1), terminated=True), r"step: an observation of shape \(1,\)"),
        (step_with(None), "step: the observation None is not in Box.*: give numbers"),
        (step_with(["1", "2"]), r"step: the observation \['1', '2'\] is not in"),
        (step_with(ZEROS + 1j), r"step: the observation array\(\[0.\+1.j"),
        (step_with([1, [2, 3]]), r"step: the observation \[1, \[2, 3\]\] is not in"),
        (step_with(np.full((4, 4), 0.5), space=IMAGE), "step: the image holds 0.5: give whole"),
        (step_with(np.full((4, 4), 256), space=IMAGE), "step: the image holds 256"),
        (step_with(3, space=spaces.Discrete(3)), r"step: the observation 3 is not in Discrete"),
        (step_with(reward=None), "step: the reward is None: return one number"),
        (step_with(reward="1.5"), "step: the reward is '1.5'"),
        (step_with(reward=np.ones(2)), r"step: the reward is array\(\[1., 1.\]\)"),
        (step_with(reward=np.complex64(1j)), "step: the reward is np.complex64"),
        (step_with(terminated="False"), "step: terminated is 'False': return True or False"),
        (step_with(truncated=np.zeros(2, bool)), "step: truncated is array"),
        (step_with(terminated=np.nan), "step: terminated is nan: return True or False"),
        (step_with(terminated=0.5), "step: terminated is 0.5: return True or False"),
        (step_with(info=[{"action_mask": [1, 0]}]), "step: info is .*: return a dict"),
        (step_with(info=None), "step: info is None: return a dict"),
        (step_with(info={"action_mask": [1, 1]}), "step: .* must come with every reset and step"),
    ],
)
def test_a_broken_interface_gets_the_same_line_in_one_process_and_in_workers(given, message):
    lines = []
    for n_workers in None, 2:
        with (
            opened(partial(Returns, **given), n_workers=n_workers) as driver,
            pytest.raises(UsageError, match="^env 1, in " + message) as raised,
        ):
            play(driver, 3)
        lines += str(raised.value).splitlines()
    assert lines == [lines[0]] * 2


class OldStep(Counter):
    def step(self, action):
        return self.array.copy(), 1.0, False, {}


class OldReset(Counter):
    def reset(self):
        return self.array


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("checker", [False, True])
@pytest.mark.parametrize(
    ("env", "message"),
    [(OldStep, r"in step: .*got 4.*: return \(observation"), (OldReset, "declare reset")],
)
def test_an_old_gym_env_is_named_through_gymnasiums_wrappers(env, checker, message):
    spec = gym.envs.registration.EnvSpec("Old-v0", env, max_episode_steps=5)
    with pytest.raises(UsageError, match=message):
        tc.PPO(lambda: gym.make(spec, disable_env_checker=not checker)).learn(1)


def test_an_envs_own_unpacking_error_is_left_alone():
    class Clumsy(Counter):
        def step(self, action):
            _, _, _ = self.array

    with pytest.raises(ValueError, match=r"^not enough values") as raised:
        tc.PPO(Clumsy, tc.PPOConfig(env_wrapper={"TimeLimit": {"max_episode_steps": 5}})).learn(1)
    assert not isinstance(raised.value, UsageError)


@pytest.mark.parametrize(
    ("given", "field", "expected"),
    [
        (step_with([1, 2]), "observations", [1, 2]),
        (step_with(torch.tensor([1.0, 2.0])), "observations", [1, 2]),
        (step_with(np.array([1, 2.5], object)), "observations", [1, 2.5]),
        (step_with(np.full((4, 4), 255.0), space=IMAGE), "observations", [[255] * 4] * 4),
        *(
            (step_with(reward=reward), "rewards", 1)
            for reward in (True, np.int8(1), np.ones((1, 1)), torch.tensor(1.0), Decimal(1))
        ),
        *(
            (step_with(truncated=flag), "truncated", True)
            for flag in (1, np.True_, np.ones(1, bool), torch.tensor(True))
        ),
        ({"step": [ZEROS, 2.0, np.False_, 0, []]}, "rewards", 2),
    ],
)
def test_other_spellings_of_a_value_are_read_in_silence(given, field, expected):
    with warnings.catch_warnings(action="error"), opened(partial(Returns, **given)) as driver:
        assert play(driver, 2)[1][field][1].tolist() == expected


@anywhere
@pytest.mark.parametrize(
    ("given", "message"),
    [
        (step_with(truncated=None), "truncated is None: return True or False.*read as False"),
        (step_with(terminated=2), "terminated is 2.*read as True"),
        ({"reset": (ZEROS - 3, {})}, "in reset: the observation holds -3.0, which is not in Box"),
        ({"reset": ([0.5, 0], {}), "space": spaces.Box(0, 1, (2,), int)}, "holds 0.5"),
    ],
)
def test_what_is_wrong_but_plain_trains_with_a_warning(given, message, n_workers):
    env = partial(Returns, **given)
    with pytest.warns(UserWarning, match=message), opened(env, n_workers=n_workers) as driver:
        play(driver, 3)


def test_an_entry_that_the_space_does_not_declare_is_refused_but_not_by_predict():
    space = spaces.Dict(a=Counter.observation_space)
    env = gym.wrappers.TransformObservation(Counter(), lambda x: {"a": x, "b": 1}, space)
    agent = tc.PPO(env, tc.PPOConfig(n_steps=4))
    with pytest.raises(UsageError, match="2 entries, and the agent would see only the 1"):
        agent.learn(4)
    assert agent.predict({"a": ZEROS, "b": 1}) == agent.predict({"a": ZEROS})


def test_a_mask_made_for_adding_to_logits_is_refused():
    with pytest.raises(UsageError, match="give 1 if legal, and 0 if not"):
        tc.PPO("CartPole-v1").predict(np.zeros(4), action_mask=[0, -np.inf])


def test_a_missing_space_is_named():
    with pytest.raises(UsageError, match="observation_space is None: set it"):
        tc.PPO(Sampled(None, POINT))


class Spoiled(gym.vector.VectorWrapper):
    def __init__(self, spoil):
        super().__init__(SyncVectorEnv([Counter] * 2, autoreset_mode="SameStep"))
        self.spoil = spoil

    def step(self, actions):
        return self.spoil(*self.env.step(actions))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda *result: result[:4], "it gave 4 values"),
        (lambda seen, *rest: (seen[:1], *rest), "return one for each of 2 envs"),
        (lambda seen, *rest: (seen[:, :1], *rest), r"shape \(1,\) is not in Box"),
        (lambda seen, _, *rest: (seen, 1.0, *rest), "rewards is 1.0: return an array of 2"),
        (lambda *result: (*result[:4], {}), r'no info\["final_obs"\]'),
    ],
)
def test_a_vector_env_is_held_to_the_interface_too(spoil, message):
    with pytest.raises(UsageError, match="^the env, in step: .*" + message):
        tc.PPO(Spoiled(spoil), tc.PPOConfig(n_steps=4)).learn(8)


@pytest.mark.parametrize("vector", [False, True])
@pytest.mark.parametrize("space", [spaces.Discrete(2), spaces.Box(-9, 9, (1,))])
def test_an_env_that_changes_its_actions_in_place_changes_nothing(space, vector):
    def trained(scribbles):
        class Scribbler(gym.vector.VectorWrapper if vector else gym.Wrapper):
            def step(self, actions):
                result = self.env.step(np.copy(actions)[()])
                if scribbles and isinstance(actions, np.ndarray):
                    actions[...] = 0
                return result

        make = lambda: Sampled(POINT, space, lambda _, action: np.sum(action))  # noqa: E731
        env = Scribbler(SyncVectorEnv([make], autoreset_mode="SameStep") if vector else make())
        return weights(tc.PPO(env, tc.PPOConfig(n_steps=16, n_epochs=1)).learn(32))

    np.testing.assert_equal(trained(scribbles=True), trained(scribbles=False))


class Contacts(Counter):
    def step(self, action):
        contacts = [np.zeros(self.np_random.integers(4)), 1.5, None][self.np_random.integers(3)]
        return *super().step(action)[:4], {"contacts": contacts, "handle": lambda: None}


@anywhere
def test_info_may_hold_anything(n_workers):
    agent = tc.PPO(Contacts, tc.PPOConfig(n_envs=4, n_steps=8, n_workers=n_workers)).learn(32)
    assert agent.evaluate(4).mean_return == 3
    agent.close()


def test_a_worker_for_each_env_gets_its_own_copy_of_one_env():
    env = Counter()
    agent = tc.PPO(lambda: env, tc.PPOConfig(n_envs=2, n_steps=8, async_envs=True)).learn(1)
    assert agent.evaluate(2).returns.tolist() == [3, 3]
    agent.close()


@pytest.mark.parametrize("settings", [{}, {"n_workers": 2}])
def test_one_env_given_again_and_again_is_refused(settings):
    env = Counter()
    with pytest.raises(UsageError, match="gave the same Counter twice"):
        tc.PPO(lambda: env, tc.PPOConfig(n_envs=4, **settings)).learn(1)
    with pytest.raises(UsageError, match="gave the same Counter twice"):
        tc.PPO(SyncVectorEnv([lambda: env] * 4)).learn(1)


def test_too_many_envs_or_workers_are_refused_before_any_is_made():
    with pytest.raises(UsageError, match="more than 16,384"), opened(Counter, 20_000):
        pass
    with (
        pytest.raises(UsageError, match="2,000 worker processes"),
        opened(Counter, 2000, async_envs=True),
    ):
        pass


def test_a_board_of_bytes_is_learned_like_the_signed_one():
    def trained(dtype):
        score = lambda board, action: float(board[1, 1] == action)  # noqa: E731
        env = Sampled(spaces.Box(0, 1, (3, 3), dtype), spaces.Discrete(2), score)
        return weights(tc.PPO(env, tc.PPOConfig(n_steps=64)).learn(64))

    np.testing.assert_equal(trained(np.uint8), trained(np.int8))


def test_a_box_of_whole_numbers_gets_whole_numbers_up_to_both_bounds():
    env = Sampled(POINT, spaces.Box(-2, 3, (2,), np.int32), lambda _, x: x[0] - x[1])
    agent = tc.PPO(env, tc.PPOConfig(n_steps=128, learning_rate=0.01)).learn(640)
    assert {action.dtype for action in env.seen} == {np.dtype(np.int32)}
    assert [set(column) for column in np.transpose(env.seen)] == [set(range(-2, 4))] * 2
    assert agent.predict(np.zeros(1)).tolist() == [3, -2]


@pytest.mark.skipif("dtype" not in inspect.signature(spaces.Discrete).parameters, reason="too old")
def test_a_discrete_keeps_its_dtype_through_a_checkpoint(tmp_path):
    space = spaces.Discrete(3, start=1, dtype=np.int16)
    make = partial(Sampled, spaces.Discrete(2, dtype=np.uint8), space)
    tc.PPO(make, tc.PPOConfig(n_steps=8)).learn(8).save(tmp_path / "agent")
    with warnings.catch_warnings(action="ignore"):
        loaded = tc.PPO.load(tmp_path / "agent", env=make).learn(8)
    assert type(loaded.predict(0)) is np.int16


class Picky(Counter):
    """It has counted the step by the time it reads the action."""

    def __init__(self, read):
        super().__init__()
        self.read = read

    def reset(self, *, seed=None, options=None):
        self.array[1] *= seed is None
        return super().reset(seed=seed)

    def step(self, action):
        result = super().step(action)
        assert self.read(action) in (0, 1)
        return result

    def save_state(self):
        return {"array": self.array}

    def load_state(self, state):
        self.array[:] = state["array"]


@anywhere
@pytest.mark.parametrize(
    "read",
    [
        lambda action: action.item(),
        lambda action: action.astype(np.uint8),
        lambda action: action.reshape(-1)[0] + len(action.shape),
        lambda action: json.loads(json.dumps(action)) if isinstance(action, int) else None,
    ],
)
def test_a_discrete_action_is_the_kind_of_integer_that_the_env_needs(read, n_workers):
    with opened(partial(Picky, int)) as driver:
        expected = play(driver, 4) + play(driver, 4, seed=None)
    with warnings.catch_warnings(action="error", category=UserWarning):
        with opened(partial(Picky, read), n_workers=n_workers) as driver:
            found, state = play(driver, 4), driver.save_state()
        with opened(partial(Picky, read), n_workers=n_workers) as driver:
            driver.reset(np.int64(9))
            assert driver.load_state(state)
            found += play(driver, 4, seed=None)
    np.testing.assert_equal(found, expected)


def test_check_gives_an_env_the_actions_that_training_would():
    env = Picky(lambda action: action.item() if isinstance(action, int) else None)
    findings = tc.check_env(gym.wrappers.TransformObservation(env, np.copy, None))
    assert not any("checker" in each for each in findings)


def test_a_discrete_action_acts_as_an_int_in_arithmetic_and_in_files():
    action = tc.PPO(Counter).predict(ZEROS)
    assert (ZEROS + action).dtype == (np.float32(2) * action).dtype == np.float32
    assert copy.deepcopy(action).item() == unpacked(packed(action)).item() == action
    assert type(pickle.loads(pickle.dumps(action))) is int
    assert repr(action) in ("0", "1")


@pytest.mark.parametrize("error", [AttributeError, TypeError, AssertionError])
def test_a_step_that_raises_is_never_called_again(error):
    actions = []

    def read(action):
        actions.append(action.item())
        if len(actions) == 65:
            raise error("the env's own")
        return action

    agent = tc.PPO(partial(Picky, read), tc.PPOConfig(n_steps=64)).learn(64)
    assert len(actions) == 64
    with pytest.raises(error, match="the env's own"):
        agent.learn(64)
    assert len(actions) == 65


class Succeeds(Counter):
    """Its even episodes succeed. Only episodes of 3 steps tell their distance."""

    def step(self, action):
        observation, *rest, _ = super().step(action)
        info = {"is_success": observation[1] % 2 == 0, "other": 5}
        return observation.copy(), *rest, info | ({"distance": 0.5} if self.length == 3 else {})

    def reset(self, *, seed=None, options=None):
        self.length = self.length if seed is None else 2 + seed
        return super().reset(seed=seed)[0].copy(), {"is_success": 7}


def recorded_then_scaled():
    recorded = gym.wrappers.RecordEpisodeStatistics(Succeeds())
    return gym.wrappers.TransformReward(recorded, lambda reward: 100 * reward)


@pytest.mark.parametrize("driver", ["serial", "workers", "NextStep", "SameStep", "Disabled"])
def test_each_end_brings_its_recorded_return_and_the_chosen_info(driver):
    env, settings = recorded_then_scaled, {"info_keys": ["is_success", "distance"]}
    if driver[0].isupper():
        env = AsyncVectorEnv([env] * 2, autoreset_mode=driver)
    with opened(env, n_workers=2 if driver == "workers" else None, **settings) as stepped:
        assert play(stepped, 6)[0]["rewards"].tolist() == [100, 100]
        assert stepped.drain_episodes() == [
            EpisodeEnd(2, 0, True, 2, 2, {"is_success": 0}),
            EpisodeEnd(3, 1, True, 3, 3, {"is_success": 0, "distance": 0.5}),
            EpisodeEnd(4, 0, True, 2, 2, {"is_success": 1}),
            EpisodeEnd(6, 0, True, 2, 2, {"is_success": 0}),
            EpisodeEnd(6, 1, True, 3, 3, {"is_success": 1, "distance": 0.5}),
        ]
        assert stepped.drain_episodes() == []
    if driver[0].isupper():
        env.close()


def test_a_vector_wrappers_record_is_read_too():
    env = gym.wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv([Succeeds] * 2))
    with opened(gym.wrappers.vector.TransformReward(env, np.negative)) as driver:
        play(driver, 5)
        ends = [(end.step, end.env, end.score) for end in driver.drain_episodes()]
    assert ends == [(2, 0, 2), (3, 1, 3), (5, 0, 2)]
