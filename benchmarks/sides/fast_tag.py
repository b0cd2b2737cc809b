"""mpe2's simple_tag with its physics compiled, which saves most of a benchmark's time."""

import mpe2  # noqa: F401 - it registers the id
import numba
import numpy as np
import pettingzoo
from gymnasium import spaces

AGENTS = ("adversary_0", "adversary_1", "adversary_2", "agent_0")
PREY, N_STEPS = 3, 25
MOVES = np.array([[0.0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]])
RADII = np.array([0.075, 0.075, 0.075, 0.05, 0.2, 0.2])  # the agents, and then two obstacles
FORCES, SPEEDS = np.array([3.0, 3, 3, 4]), np.array([1.0, 1, 1, 1.3])


def real_tag():
    return pettingzoo.make("parallel", "mpe/simple_tag-v4")


@numba.njit(cache=True)
def move(places, velocities, actions):
    """Gives a predator's reward and the prey's."""
    forces = np.zeros((6, 2))
    for a in range(4):
        forces[a] += FORCES[a] * MOVES[actions[a]]
        for b in range(a + 1, 6):
            offset = places[a] - places[b]
            distance = np.hypot(offset[0], offset[1])
            overlap = 1e-3 * np.logaddexp(0, (RADII[a] + RADII[b] - distance) / 1e-3)
            forces[a] += 100 * overlap / distance * offset
            forces[b] -= 100 * overlap / distance * offset
    for a in range(4):
        places[a] += 0.1 * velocities[a]
        velocities[a] = 0.75 * velocities[a] + 0.1 * forces[a]
        velocities[a] /= max(1.0, np.hypot(velocities[a, 0], velocities[a, 1]) / SPEEDS[a])
    touches = outside = 0.0
    for a in range(PREY):
        offset = places[a] - places[PREY]
        touches += np.hypot(offset[0], offset[1]) < RADII[a] + RADII[PREY]
    for x in np.abs(places[PREY]):
        outside += max(0.0, 10 * (x - 0.9)) if x < 1 else min(np.exp(2 * x - 2), 10.0)
    return 10 * touches, -10 * touches - outside


@numba.njit(cache=True)
def look(places, velocities):
    rows = np.zeros((4, 8, 2), np.float32)
    for a in range(4):
        rows[a, 0], rows[a, 1], at = velocities[a], places[a], 2
        for b in (4, 5, 0, 1, 2, 3):
            if b != a:
                rows[a, at] = places[b] - places[a]
                at += 1
    rows[:PREY, 7] = velocities[PREY]
    return rows.reshape(4, 16)


class FastTag(pettingzoo.ParallelEnv):
    """With `padded`, the prey's observation ends in two zeros, as PettingZoo's wrapper has it."""

    possible_agents, metadata, render_mode = AGENTS, {"name": "fast_tag"}, None

    def __init__(self, padded=False):
        self._prey_size = 16 if padded else 14

    def observation_space(self, agent):
        return spaces.Box(-np.inf, np.inf, (self._prey_size if agent == AGENTS[PREY] else 16,))

    def action_space(self, agent):
        return spaces.Discrete(5)

    def _seen(self):
        rows = look(self._places, self._velocities)
        return dict(zip(AGENTS, [*rows[:PREY], rows[PREY, : self._prey_size]], strict=True))

    def reset(self, seed=None, options=None):
        rng = np.random.default_rng(seed)
        self._places = np.vstack([rng.uniform(-1, 1, (4, 2)), rng.uniform(-0.9, 0.9, (2, 2))])
        self._velocities, self._time, self.agents = np.zeros((4, 2)), 0, [*AGENTS]
        return self._seen(), {}

    def step(self, actions):
        chosen = np.array([int(actions[agent]) for agent in AGENTS])
        catch, escape = move(self._places, self._velocities, chosen)
        self._time += 1
        is_over = self._time == N_STEPS
        self.agents = [] if is_over else self.agents
        rewards = dict(zip(AGENTS, [catch] * PREY + [escape], strict=True))
        return self._seen(), rewards, {}, dict.fromkeys(AGENTS, is_over), {}


def check_against_mpe2(predator, n_games=20):
    """Both must give the same observations and rewards, with this script and a random prey."""
    fast, real, rng = FastTag(), real_tag(), np.random.default_rng(0)
    for seed in range(n_games):
        seen, _ = real.reset(seed=seed)
        fast.reset(seed=seed)
        while real.agents:
            actions = {agent: predator(seen[agent], agent) for agent in AGENTS[:PREY]}
            actions[AGENTS[PREY]] = int(rng.integers(5))
            (seen, rewards, *_), (ours, our_rewards, *_) = real.step(actions), fast.step(actions)
            for agent in AGENTS:
                np.testing.assert_allclose(ours[agent], seen[agent], atol=1e-5)
                np.testing.assert_allclose(our_rewards[agent], rewards[agent], atol=1e-5)
        assert not fast.agents
