"""`tc.Callback`: what it is shown, what it can change, and what survives a resume."""

import collections
import os
import signal
import threading
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
from processes import assert_same_run
from steered_envs import Curriculum, Stairs, hooks, wrapped_stairs
from toy_envs import MIXED_ACTIONS, NESTED_OBSERVATIONS, Counter
from toy_games import Nim, SavedNim

import trustclip as tc
from trustclip.checkpoints.files import read_checkpoint
from trustclip.cli import main

SMALL = {"n_envs": 2, "n_steps": 8, "batch_size": 8, "n_epochs": 2}
CONFIG = tc.PPOConfig(**SMALL)
RUN = {"steps": 96, "eval_every": 32, "eval_episodes": 2, "progress": False, "normalize": True}
RUN |= SMALL | {"info_keys": ["is_success", "sum:cost"], "learning_rate": 0.01}


def weights(agent):
    return agent.core.policy.weights()


def test_the_hooks_come_in_order_and_a_function_may_be_among_them(tmp_path):
    calls = []

    def noting(name):
        return lambda t: calls.append((name, t.agent.steps, t.evaluation is not None))

    names = "on_start", "on_rollout", "on_iteration", "on_end"
    callback = [lambda m: calls.append(m.steps), hooks(**{name: noting(name) for name in names})]
    tc.train(Stairs, CONFIG, steps=32, callback=callback, out=tmp_path, progress=False)
    assert calls == [
        ("on_start", 0, False),
        *[("on_rollout", 0, False), ("on_iteration", 16, False), 16],
        *[("on_rollout", 16, False), ("on_iteration", 32, True), 32],
        ("on_end", 32, True),
    ]


def test_a_callback_that_only_reads_changes_no_bit():
    looking = hooks(on_rollout=lambda t: t.rollout.observations)
    plain, watched = (tc.PPO(Stairs, CONFIG).learn(48, each) for each in (None, looking))
    np.testing.assert_equal(weights(plain), weights(watched))


class Screen(gym.Env):
    """Shows its step number in every pixel, and beside the picture."""

    picture, action_space = gym.spaces.Box(0, 255, (48, 48, 3), np.uint8), gym.spaces.Discrete(2)

    def __init__(self, is_dict):
        both = gym.spaces.Dict(picture=self.picture, time=gym.spaces.Box(0, 255))
        self.observation_space, self.is_dict = both if is_dict else self.picture, is_dict

    def observation(self):
        picture = np.full(self.picture.shape, self.time, np.uint8)
        return {"picture": picture, "time": np.float32([self.time])} if self.is_dict else picture

    def reset(self, *, seed=None, options=None):
        self.time = 100
        return self.observation(), {}

    def step(self, action):
        self.time += 1
        return self.observation(), 0.0, False, False, {}


@pytest.mark.parametrize("is_dict", [False, True], ids=["image", "normalised dict"])
def test_a_callback_costs_no_copy_of_the_images_and_can_still_read_them(is_dict):
    def peak_bytes(callback):
        agent = tc.PPO(lambda: Screen(is_dict), config)
        tracemalloc.start()
        agent.learn(1, callback)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    config = tc.PPOConfig(n_steps=128, n_epochs=1, normalize=is_dict, frame_stack=2)
    seen = []
    reading = hooks(on_rollout=lambda t: seen.append(t.rollout.observations))
    tc.PPO(lambda: Screen(is_dict), config).learn(1, reading)
    for each in seen[0].values() if is_dict else seen:
        assert (each.reshape(128, -1) == np.arange(100, 228)[:, None]).all()
    one_copy = 128 * 48 * 48 * 3
    assert peak_bytes(hooks(on_rollout=lambda t: None)) < peak_bytes(None) + one_copy / 2


@pytest.mark.parametrize("workers", [None, 2])
def test_a_resumed_curriculum_equals_the_uninterrupted_one(tmp_path, workers):
    settings = RUN | {"n_workers": workers, "ent_coef": 0.0}
    whole = tc.train(wrapped_stairs, callback=Curriculum(), out=tmp_path / "whole", **settings)
    assert whole.metrics["level"].tolist() == [3, 3, 4, 4, 5, 5]
    np.testing.assert_allclose(whole.metrics["ent_coef"], [0, 0.3, 0.3, 0.4, 0.4, 0.5])
    half = tc.train(wrapped_stairs, callback=Curriculum(3), out=tmp_path / "half", **settings)
    assert half.agent.steps == 48
    assert_same_run(half.resume(wrapped_stairs, callback=Curriculum()).folder, whole.folder)


@pytest.mark.parametrize("fault", ["signal", "crash", "callback"])
def test_an_iteration_that_was_cut_short_before_on_iteration_is_finished_on_resume(tmp_path, fault):
    whole = tc.train(Stairs, callback=Curriculum(), out=tmp_path / "whole", **RUN)

    class Failing(Stairs):
        def step(self, action):
            if fault == "signal":
                os.kill(os.getpid(), signal.SIGINT)
            if fault == "crash":
                raise ZeroDivisionError
            return super().step(action)

    def fail(training):
        if fault == "callback" and training.metrics.iteration == 2:
            training.state["level"] = 99
            training.change(vf_coef=9)
            raise ZeroDivisionError

    given = {"callback": [Curriculum(), hooks(on_iteration=fail)], "eval_env": Failing}
    with pytest.raises((KeyboardInterrupt, ZeroDivisionError)):
        tc.train(Stairs, out=tmp_path / "cut", **given, **RUN)
    resumed = tc.Run(tmp_path / "cut").resume(Stairs, callback=Curriculum(), progress=False)
    assert_same_run(resumed.folder, whole.folder)


def test_an_iteration_is_whole_in_its_row_and_its_checkpoints(tmp_path):
    def note(training):
        training.state["at"] = training.metrics.steps
        training.log("at", training.metrics.steps)

    callback = hooks(on_iteration=note, on_end=lambda t: t.log("last", 1))
    settings = RUN | {"checkpoint_every": 16, "keep_checkpoints": 9}
    run = tc.train(Stairs, callback=callback, out=tmp_path, **settings)
    assert run.metrics["at"].tolist() == run.metrics["steps"].tolist()
    assert run.metrics["last"][-1] == 1
    for path in tmp_path.rglob("*.safetensors"):
        state = read_checkpoint(path)
        (saved,) = state["callbacks"]["states"] or [{}]
        assert saved.get("at", 0) == state["progress"]["steps"], path.name


def test_forgetting_leaves_out_old_episodes_and_those_under_way():
    lengths = []

    def promote(training):
        lengths.append(training.metrics.mean_length)
        if training.metrics.iteration == 1:
            training.envs.set_attr("level", 2)
            training.forget_episodes()

    tc.PPO(lambda: Stairs(5), CONFIG).learn(32, hooks(on_iteration=promote))
    assert lengths == [5, 2]


def sb3_env():
    from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

    return VecMonitor(DummyVecEnv([wrapped_stairs] * 2))


ENVS = {
    "one process": lambda: (wrapped_stairs, {}),
    "workers": lambda: (wrapped_stairs, {"n_workers": 2}),
    "sync": lambda: (gym.vector.SyncVectorEnv([wrapped_stairs] * 2), {}),
    "async": lambda: (gym.vector.AsyncVectorEnv([wrapped_stairs] * 2), {}),
    "wrapped": lambda: (
        gym.vector.VectorWrapper(gym.vector.SyncVectorEnv([wrapped_stairs] * 2)),
        {},
    ),
    "same step": lambda: (
        gym.vector.VectorWrapper(
            gym.vector.SyncVectorEnv([wrapped_stairs] * 2, autoreset_mode="SameStep")
        ),
        {},
    ),
    "sb3": lambda: (sb3_env(), {}),
}


@pytest.mark.parametrize("kind", ENVS)
def test_every_env_is_reached_through_its_wrappers_and_gives_its_info(kind):
    (env, settings), seen = ENVS[kind](), []

    def start(training):
        envs = training.envs
        envs.set_attr("level", 4)
        for mistake in lambda: envs.set_attr("levle", 1), lambda: envs.call("reset"):
            with pytest.raises(ValueError, match=r"has 'levle'|cannot reset"):
                mistake()
        seen.extend([envs.get_attr("level"), envs.call("plus", 2, times=3)])
        training.forget_episodes()

    keys = ["sum:cost", "mean:cost", "mean:odd", "terms.ctrl", "sum:terms.a.b", "cost"]
    agent = tc.PPO(env, CONFIG.replace(info_keys=keys, **settings))
    agent.learn(1, [hooks(on_start=start), lambda m: seen.append((m.mean_length, m.info))])
    agent.close()
    getattr(env, "close", print)()
    assert seen == [[4, 4], [10, 10], (4, dict(zip(keys, [10, 2.5, 2, 0.5, 8, 1], strict=True)))]


def test_a_robots_batch_is_reached_and_its_extras_are_summed():
    from toy_robots import Clocks

    class Costly(Clocks):
        price = 0

        def step(self, actions):
            *results, extras = super().step(actions)
            return *results, extras | {"terms": {"cost": self.price + 0 * self.numbers}}

    seen, env = [], Costly(2)
    env.episode_length_buf += 1  # so the first episodes are joined late, and do not count
    callback = [hooks(on_start=lambda t: t.envs.set_attr("price", 2)), seen.append]
    tc.PPO(env, CONFIG.replace(info_keys="sum:terms.cost")).learn(1, callback)
    assert seen[0].info["sum:terms.cost"] == pytest.approx(2 * (3 + 4) / 2)


def test_workers_outlast_a_request_that_fails():
    def start(training):
        with pytest.raises(ValueError, match="cannot be sent"):
            training.envs.set_attr("level", threading.Lock())
        with pytest.raises(TypeError, match="unsupported operand"):
            training.envs.call("plus", None)
        training.envs.set_attr("plus", lambda: 7)
        training.state["answers"] = training.envs.call("plus")

    agent = tc.PPO(Stairs, CONFIG.replace(n_workers=2)).learn(16, hooks(on_start=start))
    agent.close()
    assert agent.core.training.steering.state == {"answers": [7, 7]}


def test_a_game_is_reached_and_only_its_valid_steps_take_a_bonus():
    from pettingzoo.utils import OrderEnforcingWrapper

    made = []

    def make():
        made.append(Nim())
        made[-1].level = 0
        return OrderEnforcingWrapper(made[-1])

    def pay(training):
        training.envs.set_attr("level", 3)
        rollout = training.rollout
        rollout.rewards = 5.0
        heaps = rollout.observations.argmax(axis=-1)
        assert (rollout.actions < heaps)[rollout.valid].all()

    agent = tc.PPO(make, CONFIG.replace(snapshot_share=0.5)).learn(1, hooks(on_rollout=pay))
    rollout = agent.core.trainer.rollout
    assert [each.level for each in made] == [3, 3]
    assert 0 < rollout.valid.mean() < 1
    np.testing.assert_equal(rollout.rewards, 5.0 * rollout.valid)


@pytest.mark.parametrize("game", [Nim, SavedNim])
def test_a_games_sums_are_for_each_seat_and_survive_a_resume(tmp_path, game):
    class Counted(game):
        def _show_masks(self):
            super()._show_masks()
            for info in self.infos.values():
                info["one"] = 1

    settings = SMALL | {"steps": 60, "info_keys": "sum:one", "eval_episodes": 0, "n_steps": 5}
    whole = tc.train(Counted, out=tmp_path / "whole", **settings)
    np.testing.assert_equal(whole.metrics["info/sum:one"], whole.metrics["mean_length"])
    half = tc.train(Counted, out=tmp_path / "half", callback=lambda m: m.steps < 20, **settings)
    assert_same_run(half.resume(Counted).folder, whole.folder)


def test_a_bonus_is_added_after_normalisation_and_time_limits_still_bootstrap():
    def pay(training):
        training.rollout.rewards += 3

    config, seen = CONFIG.replace(normalize=True, gae_lambda=0), []
    plain, paid = (
        tc.PPO(lambda: Counter(ends=(False, True)), config).learn(1, [*each, seen.append])
        for each in ([], [hooks(on_rollout=pay)])
    )
    before, after = plain.core.trainer.rollout, paid.core.trainer.rollout
    np.testing.assert_allclose(after.rewards, before.rewards + 3)
    assert after.truncated.any()
    np.testing.assert_allclose(after.returns, after.rewards + 0.99 * after.next_values, rtol=1e-6)
    assert [each.mean_return for each in seen] == [3, 3]
    np.testing.assert_equal(*(x.core.policy.reward_normalizer.moments for x in (plain, paid)))


@pytest.mark.parametrize(
    "keys", [{}, {"actor_keys": ["position", "lamps"], "critic_keys": ["lamps", "cards"]}]
)
def test_the_rollout_holds_what_the_env_gave_and_took(keys):
    class Recording(gym.Env):
        observation_space, action_space = NESTED_OBSERVATIONS, MIXED_ACTIONS

        def reset(self, *, seed=None, options=None):
            self.given, self.taken = [self.observation_space.sample()], []
            return self.given[-1], {}

        def step(self, action):
            self.taken.append(action)
            self.given.append(self.observation_space.sample())
            return self.given[-1], 0.0, False, False, {}

    def compare(training):
        rollout, envs = training.rollout, training.envs
        for batch, name, space in [
            (rollout.observations, "given", NESTED_OBSERVATIONS),
            (rollout.actions, "taken", MIXED_ACTIONS),
        ]:
            by_env = gym.vector.utils.batch_space(space, 2)
            steps = gym.vector.utils.iterate(gym.vector.utils.batch_space(by_env, 8), batch)
            found = [list(gym.vector.utils.iterate(by_env, step)) for step in steps]
            np.testing.assert_equal(found, [*map(list, zip(*envs.get_attr(name), strict=True))][:8])
        training.stop()

    config = CONFIG.replace(normalize=True, frame_stack=2, **keys)
    assert tc.PPO(Recording, config).learn(99, hooks(on_rollout=compare)).steps == 16


@pytest.mark.parametrize(
    "policy", ["mlp", "lstm", pytest.param("networks:small", marks=pytest.mark.slow)]
)
def test_a_change_gives_the_update_of_those_settings(policy):
    changes = {"learning_rate": 0.05, "clip_range": 0.01, "clip_range_high": 0.02, "gamma": 0.5}
    changes |= {"dual_clip": 1.01, "clip_range_vf": 0.01, "ent_coef": 0.3, "vf_coef": 2.0}
    changes |= {"max_grad_norm": 0.01, "target_kl": 0.2, "normalize_advantage": False}
    changes |= {"gae_lambda": 0.3}
    config = CONFIG.replace(policy=policy, lstm_hidden_size=8 if policy == "lstm" else 256)
    expected = tc.PPO(Counter, config.replace(**changes)).learn(32)
    changed = tc.PPO(Counter, config).learn(32, hooks(on_rollout=lambda t: t.change(**changes)))
    assert changed.config == expected.config
    np.testing.assert_equal(weights(changed), weights(expected))


def test_a_rate_given_to_resume_overrides_a_callbacks_change(tmp_path):
    callback = hooks(on_start=lambda t: t.change(learning_rate=0.5**10, ent_coef=0.25))
    run = tc.train(
        "CartPole-v1", CONFIG, steps=16, callback=callback, out=tmp_path, eval_episodes=0
    )
    run.resume(steps=32, callback=[]).resume(steps=48, learning_rate=0.5**6).resume(steps=64)
    assert run.metrics["learning_rate"].tolist() == [0.5**10] * 2 + [0.5**6] * 2
    assert run.metrics["ent_coef"].tolist() == [0.25] * 4


def test_a_run_that_had_a_callback_does_not_go_on_without_it_unasked(tmp_path):
    tc.train("CartPole-v1", CONFIG, steps=16, callback=tc.Callback(), out=tmp_path, eval_episodes=0)
    with pytest.raises(ValueError, match="had the callback Callback"):
        main.run(["resume", str(tmp_path), "--steps", "32"])
    main.run(["resume", str(tmp_path), "--steps", "32", "--no-callback"])
    assert tc.PPO.load(tmp_path).steps == 32


def test_the_state_comes_back_as_it_was(tmp_path):
    state = {(1, 2): {3}, "$tensor": [b"x", None, float("inf"), 2**80], "n": np.float32(0.1)}
    state["array"] = np.arange(3, dtype=np.int8)
    tc.PPO(Counter, CONFIG).learn(1, hooks(on_end=lambda t: t.state.update(state))).save(
        path := tmp_path / "agent"
    )
    seen = {}
    tc.PPO.load(path, Counter).learn(0, hooks(on_start=lambda t: seen.update(t.state)))
    assert repr(seen) == repr(state)


MISTAKES = {
    "holds a Counter": lambda t: t.state.update(a=[collections.Counter()]),
    "holds a function": lambda t: t.state.update(a=lambda: 0),
    "training.state holds": lambda t: t.state.update(a=np.array(["text"])),
    "holds itself": lambda t: t.state.update(a=t.state),
    "n_envs cannot change": lambda t: t.change(n_envs=3),
    "nearest is 'ent_coef'": lambda t: t.change(ent_cof=0),
    "gamma: ": lambda t: t.change(gamma=2),
    "to a function": lambda t: t.change(learning_rate=lambda _: 0.1),
    "uses itself": lambda t: t.log("entropy", 1),
    "printable": lambda t: t.log("a\nb", 1),
    "one number": lambda t: t.log("a", "1"),
    r"nan in rewards\[0, 0\]": lambda t: setattr(t.rollout, "rewards", np.nan),
    "have shape": lambda t: setattr(t.rollout, "rewards", np.zeros(2)),
    "read-only": lambda t: t.rollout.terminated.fill(True),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_refused_at_once_and_leaves_nothing_behind(tmp_path, message):
    def mistake(training):
        training.state["count"] = 1
        training.change(vf_coef=2)
        MISTAKES[message](training)

    agent = tc.PPO(Counter, CONFIG)
    config = agent.config
    with pytest.raises(ValueError, match=message):
        agent.learn(16, hooks(on_rollout=mistake))
    assert (agent.steps, agent.core.training.steering.state, agent.config) == (0, {}, config)
    agent.save(tmp_path / "agent")


def test_what_is_not_a_callback_is_refused_before_anything_is_written(tmp_path):
    for given, message in (Curriculum, r"give Curriculum\(\)"), ([print, 3], "not int"):
        with pytest.raises(ValueError, match=message):
            tc.train(Counter, callback=given, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    with pytest.warns(UserWarning, match="does not call Hooks._on_step"):
        tc.PPO(Counter, CONFIG).learn(0, hooks(_on_step=print))


def test_each_seed_gets_a_callback_of_its_own(tmp_path):
    class Counting(tc.Callback):
        calls = 0

        def on_iteration(self, training):
            self.calls += 1
            training.log("calls", self.calls)
            training.log("seed", training.seed)

    tc.train(Stairs, CONFIG, steps=32, seeds=[4, 5], jobs=1, callback=Counting(), out=tmp_path)
    metrics = tc.Run(tmp_path / "seed-5").metrics
    assert (metrics["calls"].tolist(), metrics["seed"].tolist()) == ([1, 2], [5, 5])


def test_a_key_that_never_appears_gets_one_warning(recwarn):
    agent = tc.PPO(Stairs, CONFIG.replace(info_keys=["is_sucess", "cost"])).learn(16).learn(160)
    tc.PPO(Counter, CONFIG).learn(16)
    (warning,) = [str(each.message) for each in recwarn if "info_keys" in str(each.message)]
    assert "names 'is_sucess', which" in warning
    assert agent.steps == 176


def test_metrics_are_those_of_the_latest_update_though_it_had_no_callback(tmp_path):
    tc.PPO("trustclip/CartPole-v1", CONFIG).learn(32).save(tmp_path / "agent")
    seen = []
    callback = hooks(on_start=lambda training: seen.append(training.metrics.steps))
    tc.PPO.load(tmp_path / "agent").learn(0, callback)
    assert seen == [32]
