"""Learning, repeating, saving and resuming through the Python interface."""

import copy
import gc
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
import safetensors.numpy
from gymnasium import spaces
from processes import python
from toy_envs import Counter, Faulty, Sampled

import trustclip as tc

SCHEDULED = {
    "n_steps": 64,
    "n_epochs": 2,
    "learning_rate": "lin_0.01",
    "clip_range": "lin_0.3",
    "ent_coef": "lin_0.1",
}


def weights(agent):
    return agent.core.policy.parameters.tolist()


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 5))]
)
def test_the_preset_solves_cartpole(seed):
    agent = tc.PPO("CartPole-v1", tc.PPOConfig.preset("CartPole-v1"), seed).learn(100_000)
    assert agent.evaluate(100).mean_return >= 475


def test_a_seed_gives_the_same_weights_whatever_the_threads_and_without_torch():
    code = """
import hashlib, sys, trustclip as tc
config = tc.PPOConfig(n_envs=16, n_steps=128, batch_size=2048, n_epochs=2, net_arch=[128, 128])
for seed in 0, 1:
    agent = tc.PPO("CartPole-v1", config, seed).learn(4096)
    print(hashlib.sha1(agent.core.policy.parameters).hexdigest())
assert "torch" not in sys.modules
"""
    first, second = (
        python(code, NUMBA_NUM_THREADS=n, OPENBLAS_NUM_THREADS=n).split() for n in "12"
    )
    assert first == second
    assert first[0] != first[1]


def test_schedules_are_read_at_the_start_of_an_iteration_and_a_callback_can_stop():
    agent, history = tc.PPO("CartPole-v1", tc.PPOConfig(**SCHEDULED)), []
    assert agent.learn(256, lambda metrics: history.append(metrics) or metrics.steps < 128) is agent
    assert agent.steps == 128
    agent.learn(callback=history.append)
    assert [m.clip_range for m in history] == pytest.approx([0.3, 0.225, 0.15, 0.075])
    assert (history[-1].learning_rate, history[-1].ent_coef) == pytest.approx((0.0025, 0.025))


@pytest.mark.filterwarnings("error:the envs' state")
@pytest.mark.parametrize(
    ("env", "changes"),
    [
        *((name, {}) for name in ("CartPole-v1", "Acrobot-v1", "MountainCar-v0", "Pendulum-v1")),
        ("MountainCarContinuous-v0", {}),
        ("trustclip/Pendulum-v1", {}),
        ("trustclip/CartPole-v1", {"env_wrapper": "FlattenObservation"}),
        ("CartPole-v1", {"async_envs": True}),
        (lambda: gym.make_vec("CartPole-v1", 2, "sync"), {}),
        (lambda: gym.make_vec("trustclip/CartPole-v1", 2), {}),
    ],
)
def test_a_resumed_run_equals_the_uninterrupted_one(tmp_path, env, changes):
    config = tc.PPOConfig(n_envs=2, normalize=True, **SCHEDULED, **changes)
    expected, found = [], []
    whole = tc.PPO(env, config).learn(1024, expected.append)
    half = tc.PPO(env, config).learn(1024, lambda metrics: metrics.steps < 512)
    half.evaluate(1)
    half.save(tmp_path / "half")
    tc.PPO.load(tmp_path / "half").save(tmp_path / "copy")
    resumed = tc.PPO.load(tmp_path / "copy", None if isinstance(env, str) else env).learn(
        512, found.append
    )
    assert weights(resumed) == weights(whole)
    np.testing.assert_equal(
        *([m._replace(seconds=0, steps_per_second=0) for m in ms] for ms in (found, expected[4:]))
    )
    for agent in whole, half, resumed:
        agent.close()


class SavedCounter(Counter):
    def save_state(self):
        return {"array": self.array}

    def load_state(self, state):
        self.array[:] = state["array"]


def test_an_env_resumes_if_it_has_the_protocol_and_otherwise_says_so(tmp_path):
    for env in SavedCounter, Counter:
        tc.PPO(env, tc.PPOConfig(n_steps=4)).learn(4).save(tmp_path / env.__name__)
    agent = tc.PPO.load(tmp_path / "SavedCounter", SavedCounter).learn(4)
    assert agent.core.trainer.rollout.inputs[0].tolist() == [[1, 2]]
    with pytest.warns(UserWarning, match="episodes restart"):
        agent = tc.PPO.load(tmp_path / "Counter", Counter).learn(4)
    assert (agent.steps, agent.core.trainer.learner.steps) == (8, 20)
    with pytest.raises(ValueError, match="pass env="):
        tc.PPO.load(tmp_path / "Counter").learn(4)
    with pytest.raises(ValueError, match="the env's observation space is"):
        tc.PPO.load(tmp_path / "Counter", "CartPole-v1").learn(4)


@pytest.mark.parametrize("named", [False, True])
def test_evaluating_on_the_agents_only_env_does_not_disturb_training(named):
    env = SavedCounter()
    agent = tc.PPO(env, tc.PPOConfig(n_steps=4)).learn(4)
    agent.evaluate(1, env=env if named else None)
    assert agent.learn(4).core.trainer.rollout.inputs[:, 0].tolist() == [
        [1, 2],
        [2, 2],
        [0, 3],
        [1, 3],
    ]


def test_another_env_must_fit_and_replaces_the_saved_id(tmp_path):
    tc.PPO("Pendulum-v1").save(path := tmp_path / "agent")
    weaker = Sampled(gym.make("Pendulum-v1").observation_space, spaces.Box(-0.1, 0.1, (1,)))
    with pytest.raises(ValueError, match="the env's action space is"):
        tc.PPO.load(path, weaker).evaluate(1)
    tc.PPO.load(path, lambda: gym.make("Pendulum-v1", g=1.0)).save(path)
    with pytest.raises(ValueError, match="pass env="):
        tc.PPO.load(path).evaluate(1)


def test_an_agent_whose_env_failed_can_be_saved_and_says_that_episodes_restart(tmp_path):
    agent = tc.PPO(lambda: Faulty("raise", when=6), tc.PPOConfig(n_steps=4))
    with pytest.raises(KeyError):
        agent.learn(100)
    agent.save(tmp_path / "agent")
    with pytest.warns(UserWarning, match="episodes restart"):
        assert tc.PPO.load(tmp_path / "agent", Counter).learn().steps == 100
    with pytest.raises(TypeError, match=r"use save\(\)"):
        copy.deepcopy(agent)


def test_normalisation_is_saved_and_frozen_outside_training(tmp_path):
    def make():
        return Sampled(
            spaces.Box(999, 1001, (1,)), spaces.Discrete(2), lambda o, a: float(a == (o[0] > 1000))
        )

    agent = tc.PPO(make, tc.PPOConfig(n_steps=256, normalize=True)).learn(2048)
    before = agent.core.policy.observation_normalizer.moments.copy()
    assert agent.evaluate(100).mean_return > 0.85
    np.testing.assert_array_equal(agent.core.policy.observation_normalizer.moments, before)
    agent.save(tmp_path / "agent")
    code = f"import trustclip as tc; a = tc.PPO.load({str(tmp_path / 'agent')!r})\n"
    assert python(code + "print([a.predict([x]) for x in (999.2, 1000.8)])").strip() == "[0, 1]"


def test_truncated_foreign_and_newer_files_are_refused(tmp_path):
    path = tmp_path / "file"
    tc.PPO("CartPole-v1").save(path)
    whole, marked = path.read_bytes(), {"format": "trustclip", "format_version": "1"}
    tensors = {"w": np.ones(2)}
    for content, message in [
        (whole[:-10], "damaged"),
        (whole[:100], "damaged"),
        (b"", "damaged"),
        (b"PK\x03\x04 a zip file from elsewhere", "not a checkpoint"),
        (safetensors.numpy.save(tensors), "not a trustclip checkpoint"),
        (safetensors.numpy.save(tensors, marked | {"state": "{}"}), "damaged"),
        (safetensors.numpy.save(tensors, marked | {"format_version": "5"}), "version 5, newer"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            tc.PPO.load(path)


def test_a_checkpoint_imports_nothing_unless_allowed(tmp_path):
    tc.PPO("toy_envs:Counter-v0").save(tmp_path / "env")
    tc.PPO("CartPole-v1", tc.PPOConfig(env_wrapper="toy_envs:Slow")).save(tmp_path / "wrapper")
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match="asks to import toy_envs"):
            tc.PPO.load(path).evaluate(1)
        assert tc.PPO.load(path, allow_import=True).evaluate(1).mean_return >= 3


@pytest.mark.parametrize(
    "settings", [{"n_envs": 10**6, "n_steps": 10**6}, {"net_arch": [10**6] * 2}]
)
def test_what_cannot_fit_is_refused_with_its_size(settings):
    with pytest.raises(ValueError, match=r"would need [\d,.]+ GiB"):
        tc.PPO("CartPole-v1", tc.PPOConfig(**settings))


def test_settings_that_would_be_ignored_are_refused():
    with pytest.raises(ValueError, match="n_envs is 8, but the env that was given has 2"):
        tc.PPO(gym.make_vec("CartPole-v1", 2), tc.PPOConfig(n_envs=8))
    with pytest.raises(ValueError, match="need an env id or a function"):
        tc.PPO(gym.make_vec("CartPole-v1", 2), tc.PPOConfig(async_envs=True))
    with pytest.raises(ValueError, match="torch finds no device cuda:99"):
        tc.PPO("CartPole-v1", tc.PPOConfig(device="cuda:99"))
    env = Counter()
    with pytest.raises(ValueError, match="a new env each time"):
        tc.PPO(lambda: env, tc.PPOConfig(n_envs=2)).learn(1)


def test_memory_is_flat_over_a_run_ten_times_as_long():
    agent = tc.PPO("trustclip/CartPole-v1", tc.PPOConfig(n_envs=8, n_steps=32, n_epochs=1)).learn(
        256
    )
    tracemalloc.start()
    sizes = []
    for steps in 10_000, 90_000:
        agent.learn(steps)
        gc.collect()
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] - sizes[0] < 10_000
