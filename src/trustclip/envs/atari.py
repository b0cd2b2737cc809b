"""Atari preprocessing (Mnih et al. 2015), frame for frame as Stable-Baselines3 does it.

Gymnasium's `AtariPreprocessing` gives other pixels, presses no FIRE, and restarts the whole game
at a lost life, so RL Zoo's settings and SB3's agents do not carry over to it.
"""

from typing import Any, NamedTuple, cast

import gymnasium as gym
import numpy as np

from trustclip.backends.tensors import Array
from trustclip.errors import UsageError

_NOOP, _FIRE = 0, 1
_STARTING_ACTIONS = (1, 2)  # FIRE, and the action after it


class _Step(NamedTuple):
    """What one frame gave, or several."""

    screen: Array
    reward: float
    terminated: bool
    truncated: bool
    info: dict[str, Any]


class FireToStart(gym.Wrapper[Array, int, Array, int]):
    """Presses FIRE at the start of each life. Some games wait for that, and an agent may not."""

    def __init__(self, env: gym.Env[Array, int]) -> None:
        super().__init__(env)
        self._game = cast(Any, env.unwrapped)
        self._has_fire = self._game.get_action_meanings()[_FIRE] == "FIRE"

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Array, Any]:
        screen, info = self.env.reset(seed=seed, options=options)
        if self._has_fire:
            screen, *_, info = self.env.step(_FIRE)
        return screen, info

    def step(self, action: int) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        lives = self._game.ale.lives()
        screen, reward, terminated, truncated, info = self.env.step(action)
        if self._has_fire and self._game.ale.lives() < lives and not (terminated or truncated):
            screen, more, terminated, truncated, info = self.env.step(_FIRE)
            reward = float(reward) + float(more)
        return screen, float(reward), terminated, truncated, info


class AtariWrapper(gym.Wrapper[Array, int, Array, int]):
    """Grey `screen_size` frames, each the brightest of two, after `frame_skip` of the game's.

    For training, a lost life ends the episode and rewards are cut to their signs. The whole
    game's true score is in `info["episode"]` at its end. A seeded reset starts a new game.
    """

    def __init__(
        self,
        env: gym.Env[Array, int],
        noop_max: int = 30,
        frame_skip: int = 4,
        screen_size: int = 84,
        terminal_on_life_loss: bool = True,
        clip_reward: bool = True,
        action_repeat_probability: float = 0.0,
    ) -> None:
        super().__init__(env)
        game: Any = env.unwrapped
        if not (hasattr(game, "ale") and (env.observation_space.shape or ())[2:] == (3,)):
            raise UsageError("it needs an Atari game from ale-py that gives RGB frames")
        if frame_skip < 1 or screen_size < 1 or not 0 <= action_repeat_probability < 1:
            raise UsageError(
                "frame_skip and screen_size must be positive, and action_repeat_probability below 1"
            )
        try:
            import cv2
        except ImportError as error:
            raise UsageError("it needs OpenCV: pip install opencv-python-headless") from error
        self._cv2, self._game = cv2, game
        self._noop_max, self._frame_skip, self._size = noop_max, frame_skip, screen_size
        self._ends_at_lost_life, self._clips = terminal_on_life_loss, clip_reward
        self._stickiness = action_repeat_probability
        self._starting_actions = _STARTING_ACTIONS if "FIRE" in game.get_action_meanings() else ()
        self.observation_space = gym.spaces.Box(0, 255, (screen_size, screen_size, 1), np.uint8)
        self.was_real_done = True
        """Whether the game is over. Drivers know this wrapper, and SB3's, by this name."""
        self._lives = self._length = self._held_action = 0
        self.game_score = 0.0

    def reset(
        self, *, seed: int | None = None, options: Any = None
    ) -> tuple[Array, dict[str, Any]]:
        self.was_real_done |= seed is not None
        step = self._next_life(seed, options)
        for action in self._starting_actions:
            step = self._play(action)
            if step.terminated or step.truncated:
                step = self._next_life(seed, options)
        return self._small_and_grey(step.screen), step.info

    def step(self, action: int) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        screen, reward, terminated, truncated, info = self._play(action)
        self._length += 1
        if self.was_real_done:
            info = {"episode": {"r": self.game_score, "l": self._length}} | info
        reward = float(np.sign(reward)) if self._clips else reward
        return self._small_and_grey(screen), reward, terminated, truncated, info

    def _next_life(self, seed: int | None, options: Any) -> _Step:
        step = None if self.was_real_done else self._repeat(_NOOP)
        if step is None or step.terminated or step.truncated:
            step = self._new_game(seed, options)
        self._lives = self._game.ale.lives()
        return step

    def _new_game(self, seed: int | None, options: Any) -> _Step:
        """Waiting for a random number of frames varies the start."""
        step = self._restart(seed, options)
        n_waits = self._game.np_random.integers(1, self._noop_max + 1) if self._noop_max > 0 else 0
        for _ in range(n_waits):
            step = self._frame(_NOOP)
            if step.terminated or step.truncated:
                step = self._restart(seed, options)
        return step

    def _restart(self, seed: int | None, options: Any) -> _Step:
        screen, info = self.env.reset(seed=seed, options=options)
        self.game_score, self._length, self._held_action = 0.0, 0, _NOOP
        return _Step(screen, 0.0, False, False, info)

    def _play(self, action: int) -> _Step:
        step = self._repeat(action)
        self.was_real_done = step.terminated or step.truncated
        before, self._lives = self._lives, self._game.ale.lives()
        # Some games go on for a few frames with no lives, and then end by themselves.
        lost_life = self._ends_at_lost_life and 0 < self._lives < before
        return step._replace(terminated=True) if lost_life else step

    def _repeat(self, action: int) -> _Step:
        """Sprites flicker, so each pixel is the brighter of the last two frames'."""
        before = step = self._frame(action)
        reward = step.reward
        for _ in range(self._frame_skip - 1):
            if step.terminated or step.truncated:
                break
            before, step = step, self._frame(action)
            reward += step.reward
        return step._replace(screen=np.maximum(before.screen, step.screen), reward=reward)

    def _frame(self, action: int) -> _Step:
        if not self._stickiness or self.np_random.random() >= self._stickiness:
            self._held_action = action
        screen, reward, terminated, truncated, info = self.env.step(self._held_action)
        self.game_score += float(reward)
        return _Step(screen, float(reward), terminated, truncated, info)

    def _small_and_grey(self, screen: Array) -> Array:
        cv2 = self._cv2
        grey = cv2.cvtColor(screen, cv2.COLOR_RGB2GRAY)
        small: Array = cv2.resize(grey, (self._size, self._size), interpolation=cv2.INTER_AREA)
        return small[:, :, None]
