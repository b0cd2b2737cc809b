"""Where demonstrations come from, and how bad ones are refused."""

import json
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from experts import at_random, balance, demonstrate
from gymnasium import spaces
from processes import assert_same_run
from recorded import Drift
from toy_envs import MIXED_ACTIONS, Sampled

import trustclip as tc
from trustclip.checkpoints.files import read_checkpoint
from trustclip.cli import main

MIXED = partial(Drift, MIXED_ACTIONS, 13)


def with_action(**changes):
    def change(action):
        rest = [changes.get(name, each) for name, each in zip("abc", action["rest"], strict=True)]
        return {"move": changes.get("move", action["move"]), "rest": tuple(rest)}

    return change


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("observations", lambda x: x * np.nan, "NaN or infinity"),
        ("observations", lambda x: x[:2], r"shape \(2,\)"),
        ("observations", lambda x: "up", "give numbers"),
        ("actions", with_action(move=2), "entry 'move' 2 is not in Discrete"),
        ("actions", with_action(move=0.5), "0.5 is not in Discrete"),
        ("actions", with_action(move=None), "None, not a number"),
        ("actions", with_action(a=[0.1, np.inf]), "is not finite"),
        ("actions", with_action(a=[0.1]), r"not numbers of shape \(2,\)"),
        ("actions", with_action(a=[0.1, [0.1]]), r"not numbers of shape \(2,\)"),
        ("actions", with_action(b=[0, 2]), "is not in MultiBinary"),
        ("actions", with_action(c=[1, 4]), "is not in MultiDiscrete"),
        ("actions", lambda action: {"move": 0}, "no entry 'rest.0'"),
        ("actions", with_action(move=1), "illegal"),
        ("action_masks", lambda mask: mask & False, "no legal action"),
        ("action_masks", lambda mask: mask[1:], "has 12 entries"),
        ("rewards", lambda _: np.nan, "reward nan is not finite"),
        ("rewards", lambda _: 1e39, "is not finite"),
        ("terminations", lambda _: True, "split it"),
    ],
)
def test_a_bad_step_is_refused_by_episode_and_step(key, change, message):
    episodes = demonstrate(MIXED, at_random(), 4)
    episodes[2] = max(episodes, key=lambda each: len(each["actions"])).copy()
    values = episodes[2][key] = list(episodes[2][key])
    values[1] = change(values[1])
    with pytest.raises(ValueError, match=f"episode 2, step 1: .*{message}"):
        tc.PPO(MIXED).imitate(episodes)


GOOD = {"observations": np.zeros((4, 4)), "actions": np.zeros(3, int), "rewards": np.ones(3)}
OVERFLOWING = np.array([[0.0] * 4, [0] * 4, [1e39] * 4])


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize(
    ("episodes", "message"),
    [
        ([GOOD, GOOD | {"observations": OVERFLOWING}], "episode 1, step 2: .*infinity"),
        ([GOOD, GOOD | {"actions": np.array([0, 1, -1])}], "episode 1, step 2: .*not in Discrete"),
        ([GOOD, GOOD | {"actions": np.eye(3)}], "episode 1, step 0: .*not a number"),
        ([GOOD | {"observations": np.zeros((5, 4))}], "episode 0: it has 3 actions, but 5 obs"),
        ([GOOD | {"rewards": np.ones(4)}], "3 actions, but 4 rewards"),
        ([GOOD | {"rewards": 3.0}], "a value for each step"),
        ([GOOD | {"actions": []}], "no steps"),
        ([GOOD | {"masks": []}], "'masks' is not one of .*action_masks"),
        ([GOOD | {"actions": None}], "no actions"),
        ([GOOD, GOOD | {"rewards": None}], "episode 1: give rewards in every episode"),
        ([(0, 1)], "episode 0: expected a dict"),
        (GOOD, "a list of episodes, not a dict"),
        (None, "a list of episodes"),
        ([], "two steps or more"),
    ],
)
def test_bad_episodes_are_refused(episodes, message):
    with pytest.raises(ValueError, match=message):
        tc.PPO("CartPole-v1").imitate(episodes)


@pytest.mark.parametrize(
    "bad", [{"epochs": 0}, {"learning_rate": 0}, {"learning_rate": "lin_1"}, {"warmup_steps": -1}]
)
def test_bad_arguments_are_refused(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        tc.PPO("CartPole-v1").imitate([GOOD], **bad)


def test_a_mask_in_a_dict_observation_counts():
    space = spaces.Dict(action_mask=spaces.MultiBinary(3), x=spaces.Box(0, 1))
    shown = {"action_mask": np.array([[1, 1, 0], [1, 0, 1]]), "x": np.zeros((2, 1))}
    agent = tc.PPO(partial(Sampled, space, spaces.Discrete(3)))
    agent.imitate([{"observations": shown, "actions": [1, 2]}], epochs=1)
    with pytest.raises(ValueError, match=r"step 1: .*illegal"):
        agent.imitate([{"observations": shown, "actions": [1, 1]}])


def test_a_run_takes_other_episodes_only_through_an_agent(tmp_path):
    with pytest.raises(ValueError, match=r"agent\.imitate\(episodes\), and pass start_from"):
        tc.train("CartPole-v1", demonstrations=[GOOD], out=tmp_path)


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Writes episodes as a local Minari dataset."""
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "store"))

    def write(name, make, episodes):
        env, buffers = make(), []
        for episode in episodes:
            columns = {key: np.array(each) for key, each in episode.items()}
            for key, space in (
                ("observations", env.observation_space),
                ("actions", env.action_space),
            ):
                steps = episode[key] + episode[key][-1:] * (key == "observations")
                empty = gym.vector.utils.create_empty_array(space, len(steps))
                columns[key] = gym.vector.utils.concatenate(space, steps, empty)
            if (masks := columns.pop("action_masks", None)) is not None:
                columns["infos"] = {"action_mask": np.vstack([masks, masks[-1:]])}
            buffers.append(minari.data_collector.EpisodeBuffer(**columns))
        both = {"observation_space": env.observation_space, "action_space": env.action_space}
        return minari.create_dataset_from_buffers(name, buffers, **both)

    return write


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
def test_a_minari_dataset_clones_as_its_episodes_do(store, tmp_path):
    episodes = demonstrate(MIXED, at_random())
    dataset, states = store("toys/mixed-v0", MIXED, episodes), []
    for given in episodes, dataset, "toys/mixed-v0", tmp_path / "store/toys/mixed-v0":
        agent = tc.PPO(MIXED, tc.PPOConfig(normalize=True))
        agent.imitate(given, epochs=2)
        states.append(agent.core.state())
    for state in states[1:]:
        np.testing.assert_equal(state, states[0])

    with pytest.raises(ValueError, match="Nothing is downloaded"):
        agent.imitate("toys/other-v0")
    data = tmp_path / "store/toys/mixed-v0/data"
    (data / "main_data.hdf5").write_bytes(b"cut")
    with pytest.raises(ValueError, match="cannot be read"):
        agent.imitate("toys/mixed-v0")
    (data / "metadata.json").write_text(json.dumps({"env_spec": "{}"}))
    with pytest.raises(ValueError, match="does not record its spaces"):
        agent.imitate("toys/mixed-v0")


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
def test_a_run_clones_a_dataset_first_and_only_once(store, tmp_path, capsys):
    short = partial(gym.make, "CartPole-v1", max_episode_steps=100)
    store("pole-v0", short, demonstrate(short, balance))
    flags = ["--demonstrations", "pole-v0", "--no-preset", "--n-epochs", "1", "--steps", "8192"]
    main.run(["train", "CartPole-v1", *flags, "--eval-episodes", "2", "--out", f"{tmp_path}/whole"])
    assert "held-out accuracy" in "".join(capsys.readouterr())
    best = read_checkpoint(tmp_path / "whole/best.safetensors")
    assert (best["progress"]["steps"], best["eval_return"]) == (0, 500)

    settings = {"demonstrations": "pole-v0", "n_epochs": 1, "eval_episodes": 2, "preset": False}
    half = tc.train(
        "CartPole-v1", steps=8192, out=tmp_path / "half", callback=lambda _: False, **settings
    )
    with pytest.raises(ValueError, match="episode 0, step 0"):
        tc.train("Acrobot-v1", out=tmp_path / "never", seeds=[0, 1], **settings)
    assert not (tmp_path / "never").exists()
    (tmp_path / "store").rename(tmp_path / "gone")
    assert_same_run(half.resume().folder, tmp_path / "whole")


@pytest.mark.parametrize("rescale", [False, True])
def test_an_action_outside_its_box_is_cloned_as_the_env_clipped_it(rescale):
    def cloned(size):
        seen = np.random.default_rng(0).uniform(-1, 1, (100, 3)).astype(np.float32)
        agent = tc.PPO("Pendulum-v1", tc.PPOConfig(rescale_actions=rescale))
        agent.imitate([{"observations": seen, "actions": size * np.sign(seen[:, :1])}], epochs=20)
        return [agent.predict(each).item() for each in seen]

    assert cloned(3.0) == cloned(2.0) != cloned(1.5)
