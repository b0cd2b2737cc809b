"""Encodes an agent's episodes as a video."""

import io
import itertools
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
from PIL import Image

from trustclip.agent.ppo import PPO
from trustclip.backends.tensors import Array
from trustclip.envs.stepping.step_limit import StepLimit
from trustclip.errors import UsageError
from trustclip.explain.episodes import Decisions
from trustclip.report.camera import Camera, camera_on


def film(agent: PPO, seeds: Iterable[int], step_limit: int, suffix: str) -> bytes:
    """One episode for each seed, with a frame before each step."""
    with camera_on(agent) as camera:
        frames = _frames(agent, camera, seeds, step_limit)
        if suffix == ".mp4":
            return _as_mp4(frames, camera.fps)
        return _as_animation(frames, camera.fps, suffix.removeprefix("."))


def _frames(agent: PPO, camera: Camera, seeds: Iterable[int], step_limit: int) -> Iterator[Array]:
    for seed in seeds:
        limit = StepLimit(step_limit, step_limit)
        decisions = Decisions(agent.core.policy, camera.driver, seed, limit, camera.match)
        for _ in decisions:
            if (frame := camera.picture()) is None:
                raise UsageError(camera.problem)
            even = [(0, size % 2) for size in frame.shape[:2]]  # as H.264 requires
            yield np.pad(frame, [*even, (0, 0)][: frame.ndim], mode="edge")
        if decisions.round.n_cut:
            message = f"the video cuts an episode at {step_limit:,} steps, before its end"
            warnings.warn(f"{message}: to film on, raise max_episode_steps", stacklevel=1)


def _as_mp4(frames: Iterable[Array], fps: float) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "video.mp4")
        with imageio.get_writer(path, mode="I", fps=fps, macro_block_size=1) as writer:
            for frame in frames:
                writer.append_data(frame)
        return path.read_bytes()


def _as_animation(frames: Iterable[Array], fps: float, kind: str) -> bytes:
    """A GIF counts in hundredths of a second. In it and in WebP, browsers stretch 1 to 10.

    So each frame starts at the nearest hundredth, and one that would come too soon is left out.
    """
    pictures, starts, end = [], list[int](), 0
    for number, frame in enumerate(frames, 1):
        start, end = end, round(100 * number / fps)
        if not starts or start >= starts[-1] + 2:
            pictures.append(Image.fromarray(frame[..., 0] if frame.shape[2:] == (1,) else frame))
            starts.append(start)
    durations = [10 * max(2, b - a) for a, b in itertools.pairwise([*starts, end])]
    first, *rest = pictures
    first.save(
        file := io.BytesIO(), kind, append_images=rest, save_all=True, duration=durations, loop=0
    )
    return file.getvalue()
