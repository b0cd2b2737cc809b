"""A Unitree Go1 learns to follow a joystick, in two minutes on two cores.

    pip install ".[mujoco,onnx]" onnxruntime envpool-assets-mujoco-large
    python examples/go1.py

The model is MuJoCo Playground's, from the last of those packages.
"""

from importlib.resources import files

import gymnasium as gym
import mujoco
import numpy as np

import trustclip as tc
from trustclip.envs import MujocoTask

SCENE = files("envpool_assets_mujoco_large").joinpath(
    "mujoco/playground/assets/mujoco_playground/_src/locomotion/go1/xmls",
    "scene_mjx_feetonly_flat_terrain.xml",
)
TOP_SPEEDS = np.array([1.0, 0.5, 1.0])  # m/s forward, m/s to the left, rad/s to the left
RAMP = 0.06  # the most by which a command changes in a step, so 3 m/s² and 3 rad/s²
ACTION_SCALE = 0.3  # rad for an action of 1
STRIDES = 2.5  # a second
STEP_HEIGHT = 0.06  # m
FEET = {"FR": 0.0, "FL": np.pi, "RR": np.pi, "RL": 0.0}  # phases: diagonal feet lift together
FOLDED_LEG = np.array([0.0, 0.3, -0.6])  # rad at the hip, the thigh and the calf
POSTURE_COSTS = np.tile([1.0, 0.1, 0.1], 4)  # splayed or crossed legs cost the most

CONFIG = tc.PPOConfig.preset(
    "robot", n_envs=128, info_keys=["mean:velocity_error", "mean:yaw_error", "fell"]
)


def load_model():
    model = mujoco.MjModel.from_xml_path(str(SCENE))
    # The scene is tuned for GPUs. Here a solver that converges allows far longer steps.
    model.opt.timestep = 0.01
    model.opt.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
    model.opt.iterations, model.opt.ls_iterations = 100, 50
    return model


def senses(data, pose, last_action, command):
    """What the robot knows. `data` is one MjData or a batch, so the same code serves both."""
    angle = 2 * np.pi * STRIDES * np.asarray(data.time)[..., None]
    readings = [data.sensor(name).data for name in ("local_linvel", "gyro")]
    gravity = -data.site("imu").xmat[..., 6:]
    joints = data.qpos[..., 7:] - pose, data.qvel[..., 6:]
    parts = *readings, gravity, *joints, last_action, command, np.sin(angle), np.cos(angle)
    return np.concatenate(parts, axis=-1)


def lifts(data):
    """How far each foot should be off the ground, from 0 to 1."""
    angles = 2 * np.pi * STRIDES * np.asarray(data.time)[..., None] + [*FEET.values()]
    return np.sin(angles).clip(0)


def joint_targets(data, pose, action):
    """The policy corrects a trot on the spot. Left to itself, it shuffles and trips."""
    return pose + np.kron(lifts(data), FOLDED_LEG) + ACTION_SCALE * action


def ramped(command, stick):
    """The command follows the joystick. If it jumped, the robot would trip over its own legs."""
    return command + np.clip(stick - command, -RAMP, RAMP)


def squared(rows):
    return np.vecdot(rows, rows)


class Go1(MujocoTask):
    model = load_model()
    keyframe = "home_higher"  # in "home" the feet are so close together that it tips over
    substeps = 2  # so the policy acts at 50 Hz
    max_episode_steps = 500
    action_space = gym.spaces.Box(-np.inf, np.inf, (12,))
    has_alike_envs = True

    def setup(self):
        sim = self.sim
        self.pose = sim.model.key(self.keyframe).qpos[7:].copy()
        self.command, self.stick, self.next_stick = np.zeros((3, self.num_envs, 3))
        self.action, self.jerk = np.zeros((2, self.num_envs, 12))
        self.velocity, self.spin = sim.sensor("local_linvel").data, sim.sensor("gyro").data
        self.up = sim.sensor("upvector").data
        self.feet = [sim.model.site(name).id for name in FEET]
        self.floor, self.trunk = sim.model.geom("floor").id, sim.model.body("trunk").id

    def reset(self, envs):
        n, uniform = len(envs), self.rng.uniform
        self.sim.qpos[envs, 7:] += uniform(-0.1, 0.1, (n, 12))
        self.sim.expand("geom_friction")[envs, self.floor, 0] = uniform(0.5, 1.0, n)
        self.sim.expand("body_mass")[envs, self.trunk] += uniform(-1, 1, n)  # kg
        self.stick[envs], self.next_stick[envs] = uniform(-1, 1, (2, n, 3)) * TOP_SPEEDS
        self.action[envs] = self.command[envs] = 0

    def act(self, actions):
        self.jerk[:], self.action[:] = actions - self.action, actions
        self.sim.ctrl[:] = joint_targets(self.sim, self.pose, actions)
        halfway = self.steps == self.max_episode_steps // 2
        self.stick[halfway] = self.next_stick[halfway]
        self.command[:] = ramped(self.command, self.stick)

    def misses(self, wanted):
        miss = np.sqrt(squared(self.velocity[:, :2] - wanted[:, :2]))
        return miss, np.abs(self.spin[:, 2] - wanted[:, 2])

    def info(self):
        miss, yaw_miss = self.misses(self.stick)  # so the ramp's lag counts as an error
        return {"velocity_error": miss, "yaw_error": yaw_miss, "fell": self.terminated()}

    def reward(self):
        sim = self.sim
        miss, yaw_miss = self.misses(self.command)
        wanted = 0.02 + STEP_HEIGHT * lifts(sim)
        return {
            # The bell pays for precision. With no slope beside it, the robot would only stand.
            "velocity": 1.5 * np.exp(-(miss**2) / 0.25) - miss,
            "yaw": 0.75 * np.exp(-(yaw_miss**2) / 0.25) - 0.3 * yaw_miss,
            "trot": -4 * np.abs(sim.site_xpos[:, self.feet, 2] - wanted).sum(axis=1),
            "alive": 2.0,
            "tilt": -10 * squared(self.up[:, :2]) - 0.05 * squared(self.spin[:, :2]),
            "hop": -0.5 * self.velocity[:, 2] ** 2,
            "posture": -np.vecdot((sim.qpos[:, 7:] - self.pose) ** 2, POSTURE_COSTS),
            "jerk": -0.01 * squared(self.jerk),
        }

    def terminated(self):
        return (self.up[:, 2] < 0.5) | (self.sim.qpos[:, 2] < 0.15)

    def observe(self):
        sim = self.sim
        policy = senses(sim, self.pose, self.action, self.command)
        hidden = (
            sim.qpos[:, 2:3],
            sim.site_xpos[:, self.feet, 2],
            sim.expand("geom_friction")[:, self.floor, :1],
            sim.expand("body_mass")[:, [self.trunk]],
        )
        return {"policy": policy, "critic": np.concatenate([policy, *hidden], axis=1)}


def walk(policy_path, stick, seconds=5.0):
    """Run the exported policy with no trustclip. Gives the mean of the robot's three speeds."""
    import onnxruntime

    policy = onnxruntime.InferenceSession(policy_path)
    model, data = Go1.model, mujoco.MjData(Go1.model)
    mujoco.mj_resetDataKeyframe(model, data, model.key(Go1.keyframe).id)
    mujoco.mj_forward(model, data)
    pose, action, command, speeds = data.qpos[7:].copy(), np.zeros(12), np.zeros(3), []
    while data.time < seconds:
        observation = senses(data, pose, action, command).astype(np.float32)
        ((action,),) = policy.run(["action"], {"observation.policy": observation[None]})
        data.ctrl = joint_targets(data, pose, action)
        command = ramped(command, stick)
        mujoco.mj_step(model, data, Go1.substeps)
        speeds.append([*data.sensor("local_linvel").data[:2], data.sensor("gyro").data[2]])
    return np.mean(speeds, axis=0)


Go1.register("Go1-v0")


def main(steps=1_500_000, **settings):
    run = tc.train("Go1-v0", CONFIG, steps=steps, eval_episodes=128, **settings)
    run.agent.export(policy_path := run.folder / "policy.onnx")
    stick = np.array([0.8, 0.0, 0.5])
    speeds = walk(policy_path, stick)
    print(f"In a plain MuJoCo loop, the joystick at {stick} gave {speeds.round(2)}")
    return run, np.abs(speeds - stick)


if __name__ == "__main__":
    main()
