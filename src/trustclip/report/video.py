"""Encodes an agent's episodes as a video."""

import itertools
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import imageio.v2 as imageio
import numpy as np

from trustclip.agent.ppo import PPO
from trustclip.errors import UsageError
from trustclip.explain.episodes import play
from trustclip.report.camera import camera_on


def film(agent: PPO, seeds: Iterable[int], step_limit: int, suffix: str) -> bytes:
    """One episode for each seed, with a frame before each step."""
    with camera_on(agent) as camera, tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"video{suffix}")
        options: dict[str, Any] = (
            {"fps": camera.fps, "macro_block_size": 1}
            if suffix == ".mp4"
            else {"duration": 1000 / camera.fps, "loop": 0}
        )
        with imageio.get_writer(path, mode="I", **options) as writer:
            for seed in seeds:
                for _ in itertools.islice(play(agent.core.policy, camera.driver, seed), step_limit):
                    if (frame := camera.picture()) is None:
                        raise UsageError(camera.problem)
                    even = [(0, size % 2) for size in frame.shape[:2]]  # as H.264 requires
                    writer.append_data(np.pad(frame, [*even, (0, 0)][: frame.ndim], mode="edge"))
        return path.read_bytes()
