"""Gymnasium's MuJoCo tasks of version 5, on the models in its package.

Each draws its random numbers in its original's order, so the same seed gives the same episode.
"""

from pathlib import Path

import gymnasium as gym
import numpy as np

from trustclip.backends.tensors import Array
from trustclip.envs.mujoco.task import MujocoTask

_MODELS = Path(gym.__file__).parent / "envs" / "mujoco" / "assets"
Terms = dict[str, Array]


def _squared(rows: Array) -> Array:
    squares: Array = np.vecdot(rows, rows)
    return squares


def _between(values: Array, bounds: tuple[float, float]) -> Array:
    return (bounds[0] < values) & (values < bounds[1])


def _joined(*parts: Array) -> Array:
    return np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1)


class _GymnasiumTask(MujocoTask):
    """What all of them share."""

    has_alike_envs = True
    observation_dtype = np.float64


class _NoisyStart(_GymnasiumTask):
    """Starts near the model's default pose."""

    reset_noise_scale = 0.1
    _has_normal_speeds = False

    def setup(self) -> None:
        self.qpos, self.qvel, self.ctrl = self.sim.qpos, self.sim.qvel, self.sim.ctrl

    def reset(self, envs: Array) -> None:
        scale, speeds = self.reset_noise_scale, self.qvel[envs].shape
        self.qpos[envs] += self.rng.uniform(-scale, scale, self.qpos[envs].shape)
        if self._has_normal_speeds:
            self.qvel[envs] = scale * self.rng.standard_normal(speeds)
        else:
            self.qvel[envs] = self.rng.uniform(-scale, scale, speeds)


class _Runner(_NoisyStart):
    """Is paid for its speed along x, and pays for its controls."""

    forward_reward_weight = 1.0
    ctrl_cost_weight = 0.0

    def position(self) -> Array:
        x: Array = self.qpos[:, 0]
        return x

    def act(self, actions: Array) -> None:
        self.last_position = self.position().copy()
        self.ctrl[:] = actions

    def velocity(self) -> Array:
        velocity: Array = (self.position() - self.last_position) / self.dt
        return velocity

    def reward(self) -> Terms:
        return {
            "forward": self.forward_reward_weight * self.velocity(),
            "ctrl": -self.ctrl_cost_weight * _squared(self.ctrl),
        }

    def info(self) -> Terms:
        return {"x_position": self.qpos[:, 0], "x_velocity": self.velocity()}


class HalfCheetah(_Runner):
    """A planar cat that cannot fail."""

    model = _MODELS / "half_cheetah.xml"
    substeps = 5
    ctrl_cost_weight = 0.1
    _has_normal_speeds = True

    def observe(self) -> Array:
        return np.concatenate([self.qpos[:, 1:], self.qvel], axis=1)


class Swimmer(_Runner):
    """Three links in a viscous fluid."""

    model = _MODELS / "swimmer.xml"
    substeps = 4
    ctrl_cost_weight = 1e-4

    def observe(self) -> Array:
        return np.concatenate([self.qpos[:, 2:], self.qvel], axis=1)


class _UprightRunner(_Runner):
    """Is also paid for staying up."""

    healthy_reward = 1.0
    healthy_z_range = (0.0, np.inf)
    terminate_when_unhealthy = True

    def is_healthy(self) -> Array:
        return _between(self.qpos[:, 2], self.healthy_z_range)

    def reward(self) -> Terms:
        self.healthy = self.is_healthy()
        return super().reward() | {"survive": self.healthy_reward * self.healthy}

    def terminated(self) -> Array:
        return ~self.healthy & self.terminate_when_unhealthy


class Walker2d(_UprightRunner):
    """Two legs in a plane."""

    model = _MODELS / "walker2d_v5.xml"
    substeps = 4
    ctrl_cost_weight = 1e-3
    reset_noise_scale = 5e-3
    healthy_z_range = (0.8, 2.0)
    healthy_angle_range = (-1.0, 1.0)

    def is_healthy(self) -> Array:
        is_high = _between(self.qpos[:, 1], self.healthy_z_range)
        healthy: Array = is_high & _between(self.qpos[:, 2], self.healthy_angle_range)
        return healthy

    def observe(self) -> Array:
        return np.concatenate([self.qpos[:, 1:], self.qvel.clip(-10, 10)], axis=1)


class Hopper(Walker2d):
    """One leg in a plane."""

    model = _MODELS / "hopper.xml"
    healthy_z_range = (0.7, np.inf)
    healthy_angle_range = (-0.2, 0.2)
    healthy_state_range = (-100.0, 100.0)

    def is_healthy(self) -> Array:
        state = np.concatenate([self.qpos[:, 2:], self.qvel], axis=1)
        healthy: Array = super().is_healthy() & _between(state, self.healthy_state_range).all(1)
        return healthy


class _FeelingRunner(_UprightRunner):
    """Feels the forces on its bodies, and pays for them."""

    substeps = 5
    contact_cost_weight = 0.0
    _keeps_data = True

    def setup(self) -> None:
        super().setup()
        self.forces = np.zeros((self.num_envs, self.sim.model.nbody, 6))

    def reset(self, envs: Array) -> None:
        super().reset(envs)
        self.forces[envs] = 0

    def contact_cost(self) -> Array:
        raise NotImplementedError

    def reward(self) -> Terms:
        self.sim.contact_forces(self.forces)
        return super().reward() | {"contact": -self.contact_cost()}


class Ant(_FeelingRunner):
    """Four legs."""

    model = _MODELS / "ant.xml"
    ctrl_cost_weight = 0.5
    contact_cost_weight = 5e-4
    contact_force_range = (-1.0, 1.0)
    healthy_z_range = (0.2, 1.0)
    _has_normal_speeds = True

    def position(self) -> Array:
        x: Array = self.sim.xpos[:, 1, 0]
        return x

    def felt_forces(self) -> Array:
        return self.forces.reshape(self.num_envs, -1).clip(*self.contact_force_range)

    def contact_cost(self) -> Array:
        return self.contact_cost_weight * _squared(self.felt_forces())

    def observe(self) -> Array:
        return _joined(self.qpos[:, 2:], self.qvel, self.felt_forces()[:, 6:])  # less the world's


class Humanoid(_FeelingRunner):
    """Two legs and two arms."""

    model = _MODELS / "humanoid.xml"
    forward_reward_weight = 1.25
    ctrl_cost_weight = 0.1
    contact_cost_weight = 5e-7
    contact_cost_range = (-np.inf, 10.0)
    healthy_reward = 5.0
    healthy_z_range = (1.0, 2.0)
    reset_noise_scale = 1e-2

    def position(self) -> Array:
        masses = self.sim.model.body_mass
        x: Array = np.vecdot(self.sim.xipos[:, :, 0], masses) / masses.sum()
        return x

    def contact_cost(self) -> Array:
        cost = self.contact_cost_weight * _squared(_joined(self.forces))
        return cost.clip(*self.contact_cost_range)

    def observe(self) -> Array:
        sim = self.sim
        bodies = sim.cinert[:, 1:], sim.cvel[:, 1:], sim.qfrc_actuator[:, 6:], self.forces[:, 1:]
        return _joined(self.qpos[:, 2:], self.qvel, *bodies)


class Reacher(_GymnasiumTask):
    """A planar arm that reaches for a target."""

    model = _MODELS / "reacher.xml"
    substeps = 2
    max_episode_steps = 50
    reward_dist_weight = 1.0
    reward_control_weight = 1.0

    def setup(self) -> None:
        self.qpos, self.qvel = self.sim.qpos, self.sim.qvel
        self.fingertip, self.target = self.sim.body("fingertip").xpos, self.sim.body("target").xpos

    def reset(self, envs: Array) -> None:
        rng, shape = self.rng, (len(envs), 4)
        self.qpos[envs] += rng.uniform(-0.1, 0.1, shape)
        goals = np.ones((len(envs), 2))
        while (too_far := np.linalg.norm(goals, axis=1) >= 0.2).any():
            goals[too_far] = rng.uniform(-0.2, 0.2, (too_far.sum(), 2))
        self.qpos[envs, 2:] = goals
        self.qvel[envs, :2] = rng.uniform(-0.005, 0.005, shape)[:, :2]

    def reward(self) -> Terms:
        return {
            "dist": -self.reward_dist_weight * np.sqrt(_squared(self.fingertip - self.target)),
            "ctrl": -self.reward_control_weight * _squared(self.sim.ctrl),
        }

    def observe(self) -> Array:
        angles, miss = self.qpos[:, :2], (self.fingertip - self.target)[:, :2]
        return _joined(np.cos(angles), np.sin(angles), self.qpos[:, 2:], self.qvel[:, :2], miss)


class InvertedDoublePendulum(_NoisyStart):
    """Two poles on a cart."""

    model = _MODELS / "inverted_double_pendulum.xml"
    substeps = 5
    healthy_reward = 10.0
    _has_normal_speeds = True

    def setup(self) -> None:
        super().setup()
        self.tip = self.sim.site_xpos[:, 0]

    def terminated(self) -> Array:
        has_fallen: Array = self.tip[:, 2] <= 1
        return has_fallen

    def reward(self) -> Terms:
        return {
            "survive": self.healthy_reward * ~self.terminated(),
            "distance": -0.01 * self.tip[:, 0] ** 2 - (self.tip[:, 2] - 2) ** 2,
            "velocity": -1e-3 * self.qvel[:, 1] ** 2 - 5e-3 * self.qvel[:, 2] ** 2,
        }

    def observe(self) -> Array:
        angles, force = self.qpos[:, 1:], self.sim.qfrc_constraint[:, :1].clip(-10, 10)
        speeds = self.qvel.clip(-10, 10)
        return _joined(self.qpos[:, :1], np.sin(angles), np.cos(angles), speeds, force)


TASKS = (HalfCheetah, Hopper, Walker2d, Ant, Humanoid, Swimmer, Reacher, InvertedDoublePendulum)
