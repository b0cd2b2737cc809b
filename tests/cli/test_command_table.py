"""Every command, on every interface of env, with every kind of action.

Each cell works, or is refused in the one line that `REFUSED` lists. `table_envs` has the task.
"""

import shutil
import sys
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import table_envs as envs
from PIL import Image, ImageSequence
from processes import assert_same_run
from table_envs import ACTIONS, LENGTH, N_ENVS, numbers_of

import trustclip as tc
from trustclip.diagnosis import check
from trustclip.envs.adapters.rsl_rl import BareSimulator
from trustclip.envs.sources.making import ADAPTERS, make_env
from trustclip.errors import UsageError
from trustclip.report import write_video

EVERY_KIND = list(ACTIONS)
COMPILED_KINDS = [kind for kind in ACTIONS if kind != "mask_in_observation"]
POOLS = {"discrete": "CartPole-v1", "box": "Pendulum-v1", "gsde": "Pendulum-v1"}


def function(make):
    return lambda kind: partial(make, kind)


# Each interface: what `train` is given for a kind of action, and the kinds that it can express.
INTERFACES = {
    "gymnasium": (function(envs.Task), EVERY_KIND),
    "workers": (function(envs.Task), EVERY_KIND),
    "vector": (function(envs.vector), EVERY_KIND),
    "ready_vector": (envs.vector, ["discrete", "masked"]),
    "compiled": (envs.compiled_id, COMPILED_KINDS),
    "ready_compiled": (envs.ready_compiled, ["discrete", "masked"]),
    "sb3": (function(envs.sb3), EVERY_KIND),
    "envpool": (lambda kind: f"envpool/{POOLS[kind]}", list(POOLS)),
    "rsl_rl": (function(envs.Robots), ["box", "gsde"]),
    "mujoco": (lambda kind: partial(envs.Simulated, num_envs=N_ENVS), ["box", "gsde"]),
    "parallel": (function(envs.Pair), EVERY_KIND),
    "turns": (function(envs.in_turns), EVERY_KIND),
}
SAVE_THEIR_STATE = {"gymnasium", "workers", "compiled", "ready_compiled", "parallel", "turns"}
SAVE_THEIR_STATE |= {"mujoco"}
REFUSED = {
    ("compiled", "composite"): "action space must be Discrete or have one dimension",
}
NEED_A_SCREEN = {"mujoco"}


class Row(NamedTuple):
    interface: str
    kind: str
    parent: Path

    def env(self):
        return INTERFACES[self.interface][0](self.kind)

    @property
    def settings(self) -> dict[str, Any]:
        settings = {"n_envs": N_ENVS, "use_sde": self.kind == "gsde"}
        if self.interface == "workers":
            settings["n_workers"] = 1
        if self.interface == "envpool":
            settings["env_kwargs"] = {"max_episode_steps": LENGTH}
        return settings

    def train(self, out, **more):
        size = {"n_steps": 16, "batch_size": 16, "n_epochs": 1, "learning_rate": 0.01}
        size = {} if "preset" in more else size | {"preset": False}
        settings = self.settings | size | more
        return tc.train(self.env(), out=out, eval_episodes=2, progress=False, **settings)

    @cache  # noqa: B019
    def run(self):
        """One iteration, which the commands that need a run share."""
        return self.train(self.parent / f"{self.interface}-{self.kind}", steps=1)

    def agent(self):
        return tc.PPO.load(self.run().folder, self.env())

    def situations(self):
        """The observation and the mask at each step of an episode."""
        if self.interface == "envpool":
            space = gym.make(POOLS[self.kind]).observation_space
            return [(np.full(space.shape, step / 10, np.float32), None) for step in range(LENGTH)]
        shown = [envs.shown(self.kind, step) for step in range(LENGTH)]
        if self.interface == "rsl_rl":
            shown = [({"policy": observation}, info) for observation, info in shown]
        return [(observation, info.get("action_mask")) for observation, info in shown]

    def assert_score(self, agent, score):
        """It must be what the agent's own predictions earn."""
        if self.interface != "envpool":
            actions = [agent.predict(seen, action_mask=mask) for seen, mask in self.situations()]
            assert score == pytest.approx(numbers_of(tuple(actions)).sum(), abs=1e-5)
        elif self.kind == "discrete":
            assert score == LENGTH  # no pole falls so soon
        else:
            assert -16.3 * LENGTH < score < 0  # the range of Pendulum's costs


def train(row, folder):
    run = row.run()
    assert run.metrics["mean_length"].tolist() == [LENGTH]
    assert run.metrics["approx_kl"][0] > 0
    row.assert_score(run.agent, run.metrics["eval_return"][-1])


def auto(row, folder):
    run = row.train(folder, preset="auto", steps=400)
    assert run.agent.steps > 300
    assert run.agent.config.normalize
    row.assert_score(run.agent, run.metrics["eval_return"][-1])


def check_env(row, folder):
    findings = tc.check_env(row.env(), **row.settings)
    findings = [each[:20] for each in findings if not each.startswith("a step takes")]
    is_steady = (row.interface, row.kind) == ("envpool", "discrete")
    assert findings == ["the reward was 1 at "] * is_steady


def resume(row, folder):
    shutil.copytree(row.run().folder, half := folder / "half")
    steps = row.run().agent.steps
    carry_on = partial(tc.Run(half).resume, row.env(), steps=steps + 1, progress=False)
    if row.interface in SAVE_THEIR_STATE:
        carry_on()
        whole = row.train(folder / "whole", steps=steps + 1, eval_every=steps)
        assert_same_run(half, whole.folder)
    else:
        with pytest.warns(UserWarning, match="episodes restart"):
            carry_on()
    assert tc.Run(half).metrics["iteration"].tolist() == [1, 2]
    assert tc.PPO.load(half).steps > steps


def evaluate(row, folder):
    result = (agent := row.agent()).evaluate(4)
    assert result.lengths.tolist() == [LENGTH] * 4
    row.assert_score(agent, result.mean_return)


def video(row, folder):
    with Image.open(write_video(row.agent(), folder / "video.gif")) as film:
        frames = [np.array(frame.convert("L")) for frame in ImageSequence.Iterator(film)]
    if row.interface == "envpool":
        assert 1 < len(frames) <= LENGTH  # a GIF joins frames that are alike
    else:
        assert [frame.tolist() for frame in frames] == [
            envs.picture(step)[..., 0].tolist() for step in range(LENGTH)
        ]


def export(row, folder):
    (agent := row.agent()).export(folder / "agent.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model = onnxruntime.InferenceSession(folder / "agent.onnx", options)
    for observation, mask in row.situations():
        inputs = {"observation": observation}
        if isinstance(observation, dict):
            inputs = {f"observation.{key}": each for key, each in observation.items()}
        if row.kind == "mask_in_observation" and row.interface in ("parallel", "turns"):
            inputs = {"observation": observation["readings"]}  # a game's mask is never an input
        if "mask" in row.kind:
            inputs["action_mask"] = (observation["action_mask"] if mask is None else mask) == 1
        outputs = model.run(None, {name: each[None] for name, each in inputs.items()})
        action = agent.predict(observation, action_mask=mask)
        np.testing.assert_allclose(numbers_of(tuple(outputs)), numbers_of(action), atol=1e-5)


@pytest.mark.parametrize("command", [train, auto, check_env, resume, evaluate, video, export])
@pytest.mark.parametrize(
    ("interface", "kind"),
    [(interface, kind) for interface, (_, kinds) in INTERFACES.items() for kind in kinds],
)
def test_a_command_works_or_is_refused_in_one_line(tmp_path, monkeypatch, interface, kind, command):
    if interface in ("envpool", "mujoco"):
        pytest.importorskip(interface)
    monkeypatch.setattr(check, "MOST_STEPS", 40)
    monkeypatch.setattr(check, "_STEPS_REPLAYED", 20)
    row = Row(interface, kind, tmp_path.parent)
    line = REFUSED.get((interface, kind))
    if command is video and interface in NEED_A_SCREEN:
        if sys.platform != "linux":
            pytest.skip("only Linux can lack a screen")
        for name in "DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL":
            monkeypatch.delenv(name, raising=False)
        line = "with no screen, MuJoCo needs MUJOCO_GL=egl"
    if line is None:
        command(row, tmp_path)
    else:
        with pytest.raises(UsageError, match=rf"\A.*{line}.*\Z"):
            command(row, tmp_path)


@pytest.mark.parametrize(
    ("interface", "kind"),
    [
        (interface, kind)
        for interface, (_, kinds) in INTERFACES.items()
        for kind in kinds
        if interface == "gymnasium" or kind in ("box", "masked")
    ],
)
def test_baselines_play_or_are_left_out(tmp_path, interface, kind):
    """The agent's own predictions, as a rule, must earn the agent's score."""
    if interface in ("envpool", "mujoco"):
        pytest.importorskip(interface)
    row = Row(interface, kind, tmp_path.parent)
    shutil.copytree(row.run().folder, folder := tmp_path / "copy")
    masks = {str(seen): mask for seen, mask in row.situations()}
    agent = row.agent()
    twin = {"twin": lambda seen: agent.predict(seen, action_mask=masks.get(str(seen)))}
    run = tc.Run(folder).resume(row.env(), eval_episodes=24, baselines=twin, progress=False)
    if row.interface == "rsl_rl":  # it cannot be reset
        assert run.baselines == {}
    elif row.interface in ("parallel", "turns"):
        assert [*run.baselines] == ["random", "constant"]
    else:
        assert [*run.baselines] == ["random", "constant", "twin"]
        assert run.baselines["twin"] == pytest.approx(agent.evaluate(24).mean_return, abs=1e-4)


def test_the_table_has_every_adapter():
    pytest.importorskip("envpool")
    given = [make(kinds[0]) for make, kinds in INTERFACES.values()]
    made = [make_env(env, {}, ()) for env in given if isinstance(env, str | partial)]
    assert set(map(type, made)) == set(ADAPTERS) - {BareSimulator}  # which only refuses
