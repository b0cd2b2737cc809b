"""Four classic-control tasks, compiled. Dynamics, rewards and limits are Gymnasium's defaults."""

import dataclasses
import math
from functools import cache, partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from trustclip.backends.tensors import Array
from trustclip.envs.compiled.kernel import cached, uniform
from trustclip.envs.compiled.vector import CompiledEnv

_TILT_LIMIT, _TRACK_LIMIT = math.radians(12), 2.4
_SHOULDER_SPEED_LIMIT, _ELBOW_SPEED_LIMIT = 4 * math.pi, 9 * math.pi


@cached
def _clip(value: float, limit: float) -> float:
    return min(max(value, -limit), limit)


@cached
def _wrap(angle: float) -> float:
    return (angle + math.pi) % math.tau - math.pi


@cached
def cart_pole_reset(state: Array, rng: Array) -> None:
    for index in range(4):
        state[index] = uniform(rng, -0.05, 0.05)


@cached
def cart_pole_step(state: Array, action: int, rng: Array) -> tuple[float, bool]:
    """Barto, Sutton and Anderson 1983, without friction, by Euler steps."""
    pole_mass, mass, half_length, dt = 0.1, 1.1, 0.5, 0.02
    sin, cos = math.sin(state[2]), math.cos(state[2])
    push = ((10.0 if action else -10.0) + pole_mass * half_length * state[3] ** 2 * sin) / mass
    turn = (9.8 * sin - cos * push) / (half_length * (4 / 3 - pole_mass * cos**2 / mass))
    state[0] += dt * state[1]
    state[1] += dt * (push - pole_mass * half_length * turn * cos / mass)
    state[2] += dt * state[3]
    state[3] += dt * turn
    return 1.0, abs(state[0]) > _TRACK_LIMIT or abs(state[2]) > _TILT_LIMIT


@cached
def acrobot_reset(state: Array, rng: Array) -> None:
    for index in range(4):
        state[index] = uniform(rng, -0.1, 0.1)


@cached
def _acrobot_rates(state: Array, nudge: Any, dt: float, torque: float) -> Any:
    """Derivatives at state + dt * nudge: Sutton and Barto's equations, with unit links put in."""
    shoulder, elbow = state[0] + dt * nudge[0], state[1] + dt * nudge[1]
    shoulder_speed, elbow_speed = state[2] + dt * nudge[2], state[3] + dt * nudge[3]
    inertia, coupling = 3.5 + math.cos(elbow), 1.25 + 0.5 * math.cos(elbow)
    swing, lower_weight = 0.5 * math.sin(elbow), 4.9 * math.sin(shoulder + elbow)
    load = (
        14.7 * math.sin(shoulder)
        + lower_weight
        - swing * elbow_speed * (elbow_speed + 2 * shoulder_speed)
    )
    drive = torque + coupling / inertia * load - swing * shoulder_speed**2 - lower_weight
    elbow_rate = drive / (1.25 - coupling**2 / inertia)
    return shoulder_speed, elbow_speed, -(coupling * elbow_rate + load) / inertia, elbow_rate


@cached
def acrobot_step(state: Array, action: int, rng: Array) -> tuple[float, bool]:
    """One fourth-order Runge-Kutta step."""
    dt, torque = 0.2, action - 1.0
    k1 = _acrobot_rates(state, (0.0, 0.0, 0.0, 0.0), 0.0, torque)
    k2 = _acrobot_rates(state, k1, dt / 2, torque)
    k3 = _acrobot_rates(state, k2, dt / 2, torque)
    k4 = _acrobot_rates(state, k3, dt, torque)
    for index in range(4):
        state[index] += dt / 6 * (k1[index] + 2 * k2[index] + 2 * k3[index] + k4[index])
    state[0], state[1] = _wrap(state[0]), _wrap(state[1])
    state[2], state[3] = _clip(state[2], _SHOULDER_SPEED_LIMIT), _clip(state[3], _ELBOW_SPEED_LIMIT)
    high_enough = math.cos(state[0]) + math.cos(state[0] + state[1]) < -1.0
    return 0.0 if high_enough else -1.0, high_enough


@cached
def acrobot_observe(state: Array, out: Array) -> None:
    for joint in range(2):
        out[2 * joint], out[2 * joint + 1] = math.cos(state[joint]), math.sin(state[joint])
        out[4 + joint] = state[2 + joint]


@cached
def mountain_car_reset(state: Array, rng: Array) -> None:
    state[0] = uniform(rng, -0.6, -0.4)


@cached
def mountain_car_step(state: Array, action: int, rng: Array) -> tuple[float, bool]:
    """Moore 1990."""
    speed = _clip(state[1] + 0.001 * (action - 1) - 0.0025 * math.cos(3 * state[0]), 0.07)
    state[0] = min(max(state[0] + speed, -1.2), 0.6)
    state[1] = max(speed, 0.0) if state[0] == -1.2 else speed
    return -1.0, state[0] >= 0.5 and state[1] >= 0.0


@cached
def pendulum_reset(state: Array, rng: Array) -> None:
    state[0], state[1] = uniform(rng, -math.pi, math.pi), uniform(rng, -1.0, 1.0)


@cached
def pendulum_step(state: Array, action: Array, rng: Array) -> tuple[float, bool]:
    torque, dt = _clip(np.float64(action[0]), 2.0), 0.05
    cost = _wrap(state[0]) ** 2 + 0.1 * state[1] ** 2 + 0.001 * torque**2
    state[1] = _clip(state[1] + dt * (15 * math.sin(state[0]) + 3 * torque), 8.0)
    state[0] += dt * state[1]
    return -cost, False


@cached
def pendulum_observe(state: Array, out: Array) -> None:
    out[0], out[1], out[2] = math.cos(state[0]), math.sin(state[0]), state[1]


@cached
def cart_pole_positions(state: Array, out: Array) -> None:
    out[0], out[1], out[2], out[3] = state[0], 0.0, state[2], 0.0


@cached
def pendulum_position(state: Array, out: Array) -> None:
    out[0], out[1], out[2] = math.cos(state[0]), math.sin(state[0]), 0.0


@cache
def _painter(name: str) -> Any:
    env = gym.make(name, render_mode="rgb_array")
    env.reset()
    return env.unwrapped


def _draw_with_gymnasium(name: str, state: Array) -> Any:
    _painter(name).state = state
    return _painter(name).render()


def _box(high: list[float], low: list[float] | None = None) -> spaces.Box:
    bounds = np.array([low or np.negative(high), high], np.float32)
    return spaces.Box(bounds[0], bounds[1])


ENVS = {
    "CartPole-v1": CompiledEnv(
        reset=cart_pole_reset,
        step=cart_pole_step,
        render=partial(_draw_with_gymnasium, "CartPole-v1"),
        state_size=4,
        observation_space=_box([2 * _TRACK_LIMIT, math.inf, 2 * _TILT_LIMIT, math.inf]),
        action_space=spaces.Discrete(2),
        max_episode_steps=500,
    ),
    "Acrobot-v1": CompiledEnv(
        reset=acrobot_reset,
        step=acrobot_step,
        observe=acrobot_observe,
        render=partial(_draw_with_gymnasium, "Acrobot-v1"),
        state_size=4,
        observation_space=_box([1, 1, 1, 1, _SHOULDER_SPEED_LIMIT, _ELBOW_SPEED_LIMIT]),
        action_space=spaces.Discrete(3),
        max_episode_steps=500,
    ),
    "MountainCar-v0": CompiledEnv(
        reset=mountain_car_reset,
        step=mountain_car_step,
        render=partial(_draw_with_gymnasium, "MountainCar-v0"),
        state_size=2,
        observation_space=_box([0.6, 0.07], low=[-1.2, -0.07]),
        action_space=spaces.Discrete(3),
        max_episode_steps=200,
    ),
    "Pendulum-v1": CompiledEnv(
        reset=pendulum_reset,
        step=pendulum_step,
        observe=pendulum_observe,
        render=partial(_draw_with_gymnasium, "Pendulum-v1"),
        state_size=2,
        observation_space=_box([1, 1, 8]),
        action_space=_box([2]),
        max_episode_steps=200,
    ),
}

# As RL Zoo has them for recurrent policies: the velocities read 0.
WITHOUT_VELOCITIES = {
    "CartPoleNoVel-v1": dataclasses.replace(ENVS["CartPole-v1"], observe=cart_pole_positions),
    "PendulumNoVel-v1": dataclasses.replace(ENVS["Pendulum-v1"], observe=pendulum_position),
}
