"""A compiled env: walk to the coin on a 5 x 5 grid. Walking into a wall is masked.

From this folder: trustclip train grid_game:Coin-v0 --n-envs 16 --n-steps 64
"""

import numba
from gymnasium import spaces

import trustclip as tc
from trustclip.envs import CompiledEnv, uniform

SIZE = 5
MOVES = ((1, 0), (-1, 0), (0, 1), (0, -1))


# The state is the walker's x and y, then the coin's. It is also the observation.
@numba.njit(cache=True)
def reset(state, rng):
    while state[0] == state[2] and state[1] == state[3]:
        for index in range(4):
            state[index] = int(uniform(rng, 0, SIZE))


@numba.njit(cache=True)
def step(state, action, rng):
    state[0] += MOVES[action][0]
    state[1] += MOVES[action][1]
    found = state[0] == state[2] and state[1] == state[3]
    return 1.0 if found else -0.05, found


@numba.njit(cache=True)
def mask(state, out):
    for action in range(4):
        x, y = state[0] + MOVES[action][0], state[1] + MOVES[action][1]
        out[action] = 0 <= x < SIZE and 0 <= y < SIZE


CompiledEnv(
    reset=reset,
    step=step,
    mask=mask,
    state_size=4,
    observation_space=spaces.Box(0, SIZE - 1, (4,)),
    action_space=spaces.Discrete(4),
    max_episode_steps=30,
).register("Coin-v0")


def main(seed=0):
    agent = tc.PPO("Coin-v0", tc.PPOConfig(n_envs=16, n_steps=64), seed)
    return agent.evaluate().mean_return, agent.learn(50_000).evaluate().mean_return


if __name__ == "__main__":
    print("mean return went from {:.2f} to {:.2f}".format(*main()))
