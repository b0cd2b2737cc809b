"""What the library does for a `MujocoTask`, on a puck whose motion can be worked by hand."""

import sys
from collections import defaultdict, deque

import gymnasium as gym
import numpy as np
import pytest
from processes import TRUSTCLIP, output_of

import trustclip as tc
from trustclip.cli.main import run as command
from trustclip.envs import MujocoTask
from trustclip.errors import UsageError

mujoco = pytest.importorskip("mujoco")

PUCK = """
<mujoco>
  <option timestep="0.05"/>
  <visual><global offwidth="64" offheight="48"/></visual>
  <worldbody>
    <camera pos="0 0 4"/>
    <body name="puck"><joint name="x" type="slide" axis="1 0 0"/><geom size="0.2" mass="1"/></body>
  </worldbody>
  <actuator><motor joint="x" ctrlrange="-2 2"/></actuator>
  <keyframe><key name="right" qpos="0.5"/></keyframe>
</mujoco>
"""
SMALL = {"n_envs": 4, "n_steps": 8, "batch_size": 16, "n_epochs": 1, "net_arch": [8]}
QUIET = {"progress": False, "preset": False, "eval_episodes": 0}


class Puck(MujocoTask):
    model, substeps, max_episode_steps = PUCK, 2, 12

    def reset(self, envs):
        self.sim.qpos[envs, 0] += self.rng.uniform(-1, 1, len(envs))

    def observe(self):
        return np.concatenate([self.sim.qpos, self.sim.qvel], axis=1)

    def reward(self):
        return {"near": -np.abs(self.sim.qpos[:, 0]), "alive": 1.0}

    def info(self):
        return {"steps": self.steps}


class Busy(Puck):
    """Has all kinds of state: model fields, views, aliases, containers, stale outputs and noise."""

    def setup(self):
        self.both = np.zeros((self.num_envs, 2))
        self.goal, self.places = self.both[:, 0], [self.sim.body("puck").xpos]
        self.now = self.before = np.zeros(self.num_envs)
        self.n_resets, self.puck = 0, self.sim.body("puck")
        self.read_only = np.broadcast_to(1.0, self.num_envs)
        self.nested = {"forces": [np.zeros((self.num_envs, 1))]}
        self.push = self.nested["forces"][0][:, 0]

    def reset(self, envs):
        super().reset(envs)
        self.sim.expand("body_mass")[envs, 1] *= self.rng.uniform(0.5, 2, len(envs))
        self.goal[envs] = self.rng.uniform(-1, 1, len(envs))
        self.n_resets += len(envs)
        self.push[envs] = self.rng.uniform(-0.1, 0.1, len(envs))
        self.wind = np.broadcast_to(self.rng.uniform(-0.1, 0.1), (self.num_envs, 1))

    def act(self, actions):
        self.before, self.now = self.now, self.places[0][:, 0].copy()
        self.sim.ctrl[:] = actions + 0.01 * self.n_resets * (self.wind + self.nested["forces"][0])

    def observe(self):
        seen = super().observe() + self.rng.normal(0, 0.1, (self.num_envs, 2))
        hidden = np.column_stack([self.both, self.before, self.puck.mass])
        return {"policy": seen, "critic": hidden}

    def terminated(self):
        return np.abs(self.sim.qpos[:, 0]) > 1


def varied(**members):
    return type("Varied", (Puck,), members)


def weights_of(agent):
    return np.concatenate([each.ravel() for each in agent.core.policy.weights().values()])


class Rollouts(tc.Callback):
    def __init__(self):
        self.seen = []

    def on_rollout(self, training):
        rollout = training.rollout
        self.seen.append({name: getattr(rollout, name).copy() for name in ("truncated", "rewards")})


def test_a_step_is_its_substeps_under_the_envs_own_mass():
    envs = Busy.make_vec(3)
    envs.reset(seed=0)
    masses, start = envs.task.puck.mass[:, 0].copy(), envs.task.sim.qpos[:, 0].copy()
    envs.task.n_resets = 0
    _, rewards, *_, info = envs.step(np.ones((3, 1), np.float32))
    place = start + (1 + 2) * 0.05**2 / masses
    assert len({*masses}) == 3
    np.testing.assert_allclose(rewards, 1 - np.abs(place))
    np.testing.assert_allclose(info["reward_near"], -np.abs(place))
    np.testing.assert_allclose(envs.task.sim.expanded("body_subtreemass")[:, 1], masses)


def test_each_episode_starts_from_the_keyframe_and_from_the_fields_that_setup_left():
    def setup(self):
        self.sim.expand("body_mass")[:, 1] = [1, 3]

    def reset(self, envs):
        self.sim.expand("body_mass")[envs, 1] *= 2

    envs = varied(setup=setup, reset=reset, keyframe="right").make_vec(2, max_episode_steps=1)
    envs.reset(seed=0)
    for _ in range(3):
        observations, *_, info = envs.step(np.ones((2, 1)))
        assert observations.tolist() == [[0.5, 0], [0.5, 0]]
        np.testing.assert_allclose([each[1] for each in info["final_obs"]], [0.1 / 2, 0.1 / 6])


def test_a_field_is_right_the_first_time_that_it_is_read():
    task = Puck(2, keyframe="right")
    np.testing.assert_array_equal(task.sim.geom_xpos[:, 0, 0], task.sim.qpos[:, 0])


def test_dt_follows_the_substeps_that_setup_chose():
    task = varied(setup=lambda self: setattr(self, "substeps", 4))(2)
    assert task.dt == pytest.approx(task.sim.time[1])  # it has rehearsed one step


def test_first_episodes_are_staggered_but_no_score_counts_a_short_one():
    rollouts, seen = Rollouts(), []
    agent = tc.PPO(Puck, tc.PPOConfig(**SMALL, info_keys=["steps", "sum:reward_alive"]))
    agent.learn(96, [rollouts, seen.append])
    truncated = np.concatenate([each["truncated"] for each in rollouts.seen])
    ends = [(np.flatnonzero(column) + 1).tolist() for column in truncated.T]
    assert ends == [[12, 24], [6, 18], [9, 21], [3, 15]]
    assert [each.episodes for each in seen] == [0, 2, 5]
    assert seen[-1].info == {"steps": 12, "sum:reward_alive": 12}
    assert agent.evaluate(6).lengths.tolist() == [12] * 6
    for rollout, metrics in zip(rollouts.seen, seen, strict=True):
        assert metrics.logged["reward/alive"] == 1
        assert metrics.logged["reward/near"] == pytest.approx(rollout["rewards"].mean() - 1, 1e-5)


def test_the_first_scores_stand_for_all_rows_when_those_are_laid_out_by_index():
    task = varied(reward=lambda self: (np.arange(self.num_envs) < self.num_envs // 2) / 12)
    seen = []
    tc.PPO(task, tc.PPOConfig(**SMALL | {"n_envs": 240, "n_steps": 3})).learn(240 * 24, seen.append)
    returns = [each.mean_return for each in seen if each.episodes]
    assert returns == pytest.approx([0.5] * 5, abs=0.1)


def test_it_trains_as_the_same_task_does_through_gymnasiums_interface():
    """With one env nothing is staggered. So the final observations must be the same too."""
    config = tc.PPOConfig(**SMALL | {"n_envs": 1})
    ours = tc.PPO(Puck(1), config).learn(64)
    for env in gym.vector.VectorWrapper(Puck.make_vec(1)), Puck.make_vec(1):
        np.testing.assert_array_equal(weights_of(tc.PPO(env, config).learn(64)), weights_of(ours))


def test_an_episode_depends_on_its_seed_and_not_on_how_the_others_go():
    few, many = Busy.make_vec(2), Busy.make_vec(5)
    np.testing.assert_array_equal(
        few.reset(seed=3)[0]["critic"][:, [0, 3]], many.reset(seed=1)[0]["critic"][2:4, [0, 3]]
    )
    assert (Puck.make_vec(2).reset()[0][:, 0] != Puck.make_vec(2).reset()[0][:, 0]).all()

    def second_envs_return(first_ends_at):
        task = varied(
            reward=lambda self: self.rng.random(2),
            terminated=lambda self: self.steps == [first_ends_at, 0],
        )
        evaluation = tc.PPO(task(2), tc.PPOConfig()).evaluate(2, seed=0)
        assert evaluation.lengths.tolist() == [first_ends_at, 12]
        return evaluation.returns[1]

    assert second_envs_return(3) == second_envs_return(9)


@pytest.mark.parametrize("is_ready", [False, True])
def test_a_run_resumes_exactly_also_around_evaluations(tmp_path, is_ready):
    def env():
        return Busy(4) if is_ready else Busy

    whole = tc.train(env(), steps=160, out="whole", **SMALL, **QUIET)
    evaluating = QUIET | {"eval_episodes": 2, "eval_every": 32}
    part = tc.train(env(), steps=64, out="part", **SMALL, **evaluating)
    resumed = tc.Run(part.folder).resume(env=env(), steps=160, progress=False)
    assert whole.agent.config.actor_keys == ("policy",)
    assert whole.agent.config.critic_keys == ("critic",)
    np.testing.assert_array_equal(weights_of(resumed.agent), weights_of(whole.agent))


def test_a_run_resumes_exactly_when_each_env_has_a_model_of_its_own():
    def setup(self):
        texts = [PUCK.replace('mass="1"', f'mass="{1 + env}"') for env in range(self.num_envs)]
        self.sim.set_models([*map(mujoco.MjModel.from_xml_string, texts)])

    task = varied(setup=setup)
    whole = tc.train(task, steps=64, out="whole", **SMALL, **QUIET)
    part = tc.train(task, steps=32, out="part", **SMALL, **QUIET)
    resumed = tc.Run(part.folder).resume(env=task, steps=64, progress=False)
    np.testing.assert_array_equal(weights_of(resumed.agent), weights_of(whole.agent))


@pytest.mark.parametrize(
    "value",
    [
        lambda sim: deque([1]),
        lambda sim: [sim.qpos, np.zeros(1)],
        lambda sim: np.poly1d([1]),
        lambda sim: defaultdict(int),
    ],
    ids=["deque", "mixed", "callable-object", "subclass"],
)
def test_state_that_cannot_be_saved_gets_a_warning(value):
    task = varied(setup=lambda self: setattr(self, "kept", value(self.sim)))
    with pytest.warns(UserWarning, match="cannot be saved, so a resumed run will restart"):
        tc.PPO(task, tc.PPOConfig(**SMALL)).learn(1).save("agent")


@pytest.mark.parametrize(
    ("field", "value"),
    [("qvel", 1e5), ("qvel", 1e11), ("qvel", np.nan), ("ctrl", np.nan)],
    ids=["fast", "reset-by-mujoco", "nan", "nan-control"],
)
def test_a_simulation_that_blows_up_is_left_out_and_restarted(field, value):
    def act(self, actions):
        self.sim.bind(field)[(self.steps == 4) & (np.arange(self.num_envs) == 1)] = value

    agent, seen = tc.PPO(varied(act=act), tc.PPOConfig(**SMALL, normalize=True)), []
    with pytest.warns(UserWarning, match="blew up|left out") as caught:
        agent.learn(64, seen.append)
    with pytest.warns(UserWarning, match="blew up|1 of 4 episodes had a bad step"):
        evaluation = agent.evaluate(4)
    assert "Varied blew up" in str(caught[0].message)
    assert [each.logged["bad_steps"] for each in seen[:2]] == [1, 2]
    assert all(-1 <= each.logged["reward/near"] < 0 for each in seen)
    assert all(each.logged["reward/alive"] == 1 for each in seen)
    assert evaluation.is_sound.tolist() == [True, False, True, True]
    assert evaluation.lengths.tolist() == [12] * 3
    stopping = tc.PPO(varied(act=act), tc.PPOConfig(**SMALL, on_bad_step="stop"))
    with pytest.warns(UserWarning, match="blew up"), pytest.raises(UsageError, match="env 1 gave"):
        stopping.learn(1)


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"model": None}, "model cannot be used: it is None, not a path"),
        ({"model": "missing.xml"}, "model cannot be used: .*missing.xml"),
        ({"model": "<mujoco><arm/></mujoco>"}, "model cannot be used: .*'arm', line 1"),
        ({"model": "<mujoco/>", "reset": MujocoTask.reset}, "model has no actuators"),
        ({"keyframe": "left"}, r"no keyframe 'left', but \['right'\]"),
        ({"substeps": 0.5}, "substeps must be a whole number above 0"),
        ({"observation_dtype": np.uint8}, "observation_dtype must be np.float32 or"),
        ({"setup": lambda self: self.sim.model.dof_damping.fill(1)}, r"expand\('dof_damping'\)"),
        ({"reset": lambda self, _: self.sim.model.opt.gravity.fill(0)}, "sim.model.opt.gravity"),
        ({"action_space": gym.spaces.Discrete(3)}, "action_space is not for 1 controls"),
        ({"observe": MujocoTask.observe}, r"needs a method observe\(self\)"),
        ({"observe": lambda self: None}, "observe gave None"),
        ({"observe": lambda self: {"x": self.sim.qpos.T}}, r"shape \(1, 4\) for 'x'.* 4 envs"),
        ({"observe": lambda self: self.sim.qpos * np.nan}, "observe gave NaN"),
        ({"observe": lambda self: np.ones((self.num_envs, self.steps[0] + 1))}, "in observe: the"),
        ({"reward": lambda self: self.sim.qpos}, r"reward gave an array of shape \(\d, 1\)"),
        ({"reward": lambda self: {"x": self.sim.qpos.sum()}}, "reward gave .* for 'x'"),
        ({"reward": lambda self: (self.steps, self.steps > 0)}, r"reward gave \(array"),
        ({"terminated": lambda self: False}, "terminated gave False"),
        ({"info": lambda self: {"x": self.sim.qpos}}, "info gave an array .* for 'x'"),
        ({"reset": lambda self, envs: self.sim.qpos.__iadd__(1)}, "reset changed other envs"),
    ],
)
def test_a_mistake_gets_one_line(members, words):
    with pytest.raises(UsageError, match=words) as caught:
        tc.PPO(varied(**members), tc.PPOConfig(**SMALL)).learn(1)
    assert "\n" not in str(caught.value)


def test_settings_reach_the_task_and_a_misspelt_one_is_refused():
    agent = tc.PPO(Puck, tc.PPOConfig(env_kwargs={"max_episode_steps": 3}))
    assert agent.evaluate(1).mean_length == 3
    with pytest.raises(UsageError, match="Puck has no attribute 'sub_steps'"):
        tc.PPO(Puck, tc.PPOConfig(env_kwargs={"sub_steps": 3}))


@pytest.mark.parametrize("env", [Puck, "trustclip/Reacher-v5"])
def test_workers_are_refused_in_one_line(env):
    with pytest.raises(UsageError, match="n_workers and async_envs need single envs"):
        tc.PPO(env, tc.PPOConfig(**SMALL, n_workers=2)).learn(1)


@pytest.mark.parametrize("form", [mujoco.MjSpec.from_string, mujoco.MjModel.from_xml_string])
def test_a_model_may_be_an_object(form):
    assert Puck(1, model=form(PUCK)).action_space == gym.spaces.Box(-2, 2, (1,))


def test_actions_may_be_choices_with_a_mask():
    taken = set()

    def act(self, actions):
        taken.update(actions[self.steps > 0].tolist())
        self.sim.ctrl[:, 0] = actions - 1

    def observe(self):
        return {"x": self.sim.qpos, "action_mask": np.tile([False, True, True], (self.num_envs, 1))}

    task = varied(action_space=gym.spaces.Discrete(3), act=act, observe=observe)
    tc.PPO(task, tc.PPOConfig(**SMALL)).learn(64)
    assert taken == {1, 2}


def test_an_id_trains_resumes_and_takes_wrappers_by_command():
    flags = ["--no-preset", "--n-envs", "2", "--n-steps", "32", "--eval-episodes", "2"]
    for name, more in ("batch", []), ("wrapped", ["--env-wrapper", "ClipAction"]):
        train = ["train", "trustclip/Reacher-v5", *flags, *more]
        assert command([*train, "--out", f"{name}-whole", "--steps", "192"]) == 0
        assert command([*train, "--out", name, "--steps", "64"]) == 0
        assert command(["resume", name, "--steps", "192"]) == 0
        whole, resumed = tc.Run(f"{name}-whole"), tc.Run(name)
        np.testing.assert_array_equal(weights_of(resumed.agent), weights_of(whole.agent))
        assert ("reward/dist" in resumed.metrics) == (name == "batch")


def test_check_finds_only_a_generator_that_is_not_the_tasks():
    assert tc.check_env(Busy, normalize=True) == []
    stray = np.random.default_rng()
    (finding,) = tc.check_env(varied(reward=lambda self: stray.random(self.num_envs)))
    assert "will not repeat: draw only from a generator that is seeded" in finding


@pytest.mark.slow  # it needs Mesa's EGL, which CI does not install
@pytest.mark.skipif(sys.platform != "linux", reason="EGL draws with no screen")
def test_a_video_shows_the_whole_first_episode():
    from PIL import Image, ImageSequence

    tc.train("trustclip/Reacher-v5", steps=1, out="run", **SMALL, **QUIET)
    output_of(*TRUSTCLIP, "video", "run", "--out", "arm.gif", MUJOCO_GL="egl")
    frames = ImageSequence.all_frames(Image.open("arm.gif"))
    assert sum(frame.info["duration"] for frame in frames) == 1000
    assert frames[0].size == (640, 480)
    assert len(frames) > 10  # a GIF merges frames that are equal
