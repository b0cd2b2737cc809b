"""Small envs whose right answers are known."""

import os
import signal
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces

PAUSE = 0.001
MIXED_ACTIONS = spaces.Dict(
    move=spaces.Discrete(3, start=-1),
    rest=spaces.Tuple(
        [spaces.Box(-0.5, 0.5, (2,)), spaces.MultiBinary(2), spaces.MultiDiscrete([2, 4])]
    ),
)
NESTED_OBSERVATIONS = spaces.Dict(
    position=spaces.Box(990, 1010, (2, 2)),
    cards=spaces.Tuple([spaces.Discrete(3, start=5), spaces.MultiDiscrete([2, 3], start=[1, -1])]),
    lamps=spaces.MultiBinary(2),
)
ACTION_SPACES = {
    "discrete": spaces.Discrete(4, start=-1),
    "multi_discrete": spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[0, 1], [-2, 0]]),
    "multi_binary": spaces.MultiBinary(3),
    "box": spaces.Box(-0.5, 0.5, (2, 2)),
    "mixed": MIXED_ACTIONS,
}


class Counter(gym.Env):
    """Pays 1 a step for `length` steps. It returns one array, changed in place: (step, episode)."""

    observation_space = spaces.Box(0, np.inf, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=3, ends=(True, False)):
        self.length, self.ends, self.array = length, ends, np.zeros(2, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.array[:] = 0, self.array[1] + 1
        return self.array, {}

    def step(self, action):
        self.array[0] += 1
        return self.array, 1.0, *(self.ends if self.array[0] == self.length else (False, False)), {}


class Reaching(Counter):
    """One episode in four succeeds, and the n-th ends at distance n."""

    def step(self, action):
        observation, reward, terminated, truncated, _ = super().step(action)
        episode = int(self.array[1])
        info = {"is_success": episode % 4 == 3, "distance, m": episode if terminated else -1}
        return observation, reward, terminated, truncated, info

    def save_state(self):
        return {"array": self.array}

    def load_state(self, state):
        self.array[:] = state["array"]


class Paid(gym.Env):
    """Episodes of one step, which pays `pay`. It keeps whatever else it is given."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self, pay=1, size=()):
        self.pay, self.size = pay, size

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return self.reset()[0], self.pay, True, False, {"is_tuple": type(self.size) is tuple}


class Stalling(Paid):
    """Hangs when it is given the seed in STALL_AT_SEED."""

    def reset(self, *, seed=None, options=None):
        if str(seed) == os.environ.get("STALL_AT_SEED"):
            print("stalling", flush=True)
            time.sleep(3600)
        return super().reset(seed=seed)


class Faulty(Counter):
    """Goes wrong at its step `when`."""

    def __init__(self, fault, when=5):
        super().__init__()
        self.fault, self.when = fault, when

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.when -= 1
        if self.when == 0:
            match self.fault:
                case "raise":
                    raise KeyError("the env broke")
                case "oserror":
                    raise ConnectionResetError("the simulator left")
                case "exit":
                    raise SystemExit(0)
                case "hang":
                    time.sleep(3600)
                case "die":
                    os.kill(os.getpid(), signal.SIGKILL)
                case "observation":
                    observation = observation * np.nan
                case _:
                    reward = float(self.fault)
        return observation, reward, *rest


class FaultyIfMarked(gym.Wrapper):
    """CartPole that, while `marker` exists, fails in the run of seed 1."""

    def __init__(self, marker, fault):
        super().__init__(gym.make("CartPole-v1"))
        self.marker, self.fault = marker, fault

    def reset(self, *, seed=None, options=None):
        from trustclip.loop.envs import derived_seed

        if seed == derived_seed(1, 0, 0) and os.path.exists(self.marker):
            Faulty(self.fault, when=1).step(0)
        return super().reset(seed=seed, options=options)


class Sampled(gym.Env):
    """Any spaces. It checks every action, and pays `score(observation, action)`."""

    def __init__(self, observation_space, action_space, score=lambda *_: 0.0):
        self.observation_space, self.action_space, self.score = (
            observation_space,
            action_space,
            score,
        )
        self.seen = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.observation = self.observation_space.sample()
        return self.observation, {}

    def step(self, action):
        assert action in self.action_space
        self.seen.append(action)
        return self.observation, self.score(self.observation, action), True, False, {}


class Masked(gym.Wrapper):
    """Draws a mask for a Discrete or MultiDiscrete env, and fails on an illegal action."""

    def __init__(self, env, by_method=False):
        super().__init__(env)
        self.by_method = by_method
        if by_method:
            self.action_masks = lambda: np.concatenate(self.masks).astype(bool).tolist()

    def _with_mask(self, *result):
        space = self.action_space
        sizes = np.ravel(space.nvec if isinstance(space, spaces.MultiDiscrete) else space.n)
        self.masks = tuple(
            self.np_random.permutation(np.arange(n) < n // 2).astype(np.int8) for n in sizes
        )
        mask = self.masks if len(sizes) > 1 else self.masks[0]
        return *result[:-1], {} if self.by_method else {"action_mask": mask}

    def reset(self, **options):
        return self._with_mask(*self.env.reset(**options))

    def step(self, action):
        chosen = np.ravel(action - self.action_space.start)
        assert all(mask[index] for mask, index in zip(self.masks, chosen, strict=True))
        return self._with_mask(*self.env.step(action))


class FindTheSquare(gym.Env):
    """Name the quadrant of a noisy 12 x 12 image that holds a bright square."""

    observation_space = spaces.Box(0, 255, (12, 12, 3), np.uint8)
    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.image = self.np_random.integers(0, 60, (12, 12, 3), np.uint8)
        self.quadrant = self.np_random.integers(4)
        row, column = 6 * np.array(divmod(self.quadrant, 2)) + self.np_random.integers(0, 4, 2)
        self.image[row : row + 3, column : column + 3] = 255
        return self.image, {}

    def step(self, action):
        return self.image, float(action == self.quadrant), True, False, {}


class WithNoise(gym.ObservationWrapper):
    """CartPole with a fifth feature that means nothing."""

    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))
        self.observation_space = spaces.Box(-np.inf, np.inf, (5,))

    def observation(self, observation):
        return np.append(observation, self.np_random.normal(0, 0.1)).astype(np.float32)


class Slow(gym.Wrapper):
    def step(self, action):
        time.sleep(PAUSE)
        return super().step(action)

    def save_state(self):
        return {}

    def load_state(self, state):
        pass


gym.register("Counter-v0", Counter, disable_env_checker=True)
gym.register("Reaching-v0", Reaching, disable_env_checker=True)
gym.register("Paid-v0", Paid)
gym.register("PaidSeven-v0", Paid, kwargs={"pay": 7})
gym.register("Stalling-v0", Stalling)
gym.register("Faulty-v0", Faulty, disable_env_checker=True)
# Gymnasium 1.1 takes no wrapper class as an entry point.
gym.register("FaultyIfMarked-v0", lambda marker, fault: FaultyIfMarked(marker, fault))


class Glitching(gym.Env):
    """Pays 1 in episodes of 8 steps, and shows the step. It goes wrong at the named steps."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(-1, 1, (2,))

    def __init__(self, readings=(), rewards=(), value=np.nan, truncates=False):
        self.readings, self.rewards, self.value = readings, rewards, value
        self.ends, self.steps, self.actions = (not truncates, truncates), 0, []

    def _observation(self):
        return np.float32([self.steps % 8, self.value if self.steps in self.readings else 1])

    def reset(self, *, seed=None, options=None):
        return self._observation(), {}

    def step(self, action):
        self.steps += 1
        self.actions.append(action)
        reward = self.value if self.steps in self.rewards else 1.0
        return self._observation(), reward, *(self.steps % 8 == 0 and x for x in self.ends), {}

    def save_state(self):
        return {"steps": self.steps}

    def load_state(self, state):
        self.steps = int(state["steps"])


class HiddenSpeeds(gym.ObservationWrapper):
    """CartPole's positions and speeds, as two entries of a Dict."""

    def __init__(self, env):
        super().__init__(env)
        pair = spaces.Box(-np.inf, np.inf, (2,))
        self.observation_space = spaces.Dict(positions=pair, speeds=pair)

    def observation(self, observation):
        return {"positions": observation[::2], "speeds": observation[1::2]}

    def save_state(self):
        return {}

    def load_state(self, state):
        pass
