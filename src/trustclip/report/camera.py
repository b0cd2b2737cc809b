"""Plays an agent on one env in this process, and takes pictures of it."""

import contextlib
import dataclasses
import inspect
import os
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from trustclip.agent.ppo import PPO
from trustclip.backends.tensors import Array, to_numpy
from trustclip.envs.checks import base_of
from trustclip.envs.sources.source import EnvSource
from trustclip.games.matches import Match
from trustclip.loop.envs import EnvOwner

_NO_FRAMES = "this env gives no frames: it must be made with render_mode='rgb_array'"
_NO_SCREEN = "with no screen, MuJoCo needs MUJOCO_GL=egl or MUJOCO_GL=osmesa"
_BATCH_OF_IMAGES = 4  # dimensions


class Camera:
    """Takes pictures of a driver's first env."""

    def __init__(self, driver: Any, match: Match) -> None:
        self.driver = driver
        self.match = match
        self._env = driver.env_to_draw()
        self.problem = (
            None if getattr(self._env, "render_mode", None) == "rgb_array" else _NO_FRAMES
        )
        """Why there are no pictures, or no more."""
        self.failed = False
        self.fps = getattr(self._env, "metadata", {}).get("render_fps") or 30

    def picture(self) -> Array | None:
        if self.problem or self._env is None:
            return None
        try:
            with warnings.catch_warnings(action="ignore"):  # GLFW warns of what is then raised
                frame: Any = self._env.render()
        except Exception as error:  # renderers have errors of their own, and all mean the same
            cure = f"; {_NO_SCREEN}" if "mujoco" in type(base_of(self._env)).__module__ else ""
            self.problem = f"the env could not draw itself ({type(error).__name__}: {error}){cure}"
            self.failed = True
            return None
        if isinstance(frame, tuple | list) or np.ndim(frame) == _BATCH_OF_IMAGES:
            frame = frame[0]  # a vector env draws all of its envs
        self.problem = _NO_FRAMES if frame is None else None
        return None if frame is None else np.array(to_numpy(frame), np.uint8)


@contextlib.contextmanager
def camera_on(agent: PPO, opponent: str | None = None) -> Iterator[Camera]:
    # Frames are only drawn into memory; without these, pygame complains where there is no screen.
    unset = [name for name in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER") if name not in os.environ]
    with contextlib.ExitStack() as stack:
        for name in unset:
            os.environ[name] = "dummy"
            stack.callback(os.environ.pop, name)
        envs, policy = agent.core.envs, agent.core.policy
        match = agent.core.match(agent.core.source(), opponent)
        source = _drawing(envs, agent.core.source())
        lent = envs.lend(source, 1, policy.encoder, policy.codec, table=match.table)
        yield Camera(stack.enter_context(lent), match)


def _drawing(envs: EnvOwner, source: EnvSource) -> EnvSource:
    """The same envs in this process, asked to draw if there is a way to ask."""
    asks = isinstance(source.env, str) or (
        callable(source.env) and "render_mode" in inspect.signature(source.env).parameters
    )
    if asks and "rgb_array" in envs.describe(source).render_modes:
        envs.close_idle(source)  # a simulator may serve one client at a time
        kwargs = {**source.kwargs, "render_mode": "rgb_array"}
        return dataclasses.replace(source, in_workers=False, kwargs=kwargs)
    return dataclasses.replace(source, in_workers=False) if source.in_workers else source
