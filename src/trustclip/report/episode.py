"""The report's part on an agent at play: an animation, and what its actions rest on."""

import warnings
from typing import Any

import imageio.v3 as imageio
import numpy as np
from PIL import Image

from trustclip.agent.ppo import PPO
from trustclip.backends.tensors import Array
from trustclip.envs.stepping.step_limit import StepLimit
from trustclip.errors import UsageError
from trustclip.explain.episodes import Decisions
from trustclip.explain.thinning import Thinned
from trustclip.report import charts
from trustclip.report.camera import camera_on
from trustclip.report.relevance import relevance_over_time, saliency

_MOST_STEPS, _MOST_FRAMES, _FRAME_SIZE = 1000, 100, 360


def describe_episode(agent: PPO, n_bytes: int) -> dict[str, Any]:
    """What the page shows of the agent at play. The animation takes at most `n_bytes`."""
    shown = _filmed(agent, n_bytes)
    try:  # as the explain command does; it starts with that episode
        ranking = agent.rank_features(group=next(iter(agent.core.roles.policies)))
    except UsageError as error:
        return shown | {"no_relevance": str(error)}
    return shown | {
        "ranking": ranking,
        "relevance": charts.inline(relevance_over_time(ranking)),
        "saliency": charts.inline(saliency(ranking.moments)) if ranking.moments else None,
    }


def _filmed(agent: PPO, n_bytes: int) -> dict[str, Any]:
    frames, length = Thinned(_MOST_FRAMES), 0
    with camera_on(agent, agent.core.opponent()) as camera:
        limit = StepLimit(_MOST_STEPS, _MOST_STEPS)
        decisions = Decisions(agent.core.policy, camera.driver, 0, limit, camera.match)
        for _ in decisions:
            frame = camera.picture() if frames.wants_next else None
            frames.offer(None if frame is None else _small(frame))
            length += 1
    if camera.failed:
        warnings.warn(f"the report has no animation: {camera.problem}", stacklevel=1)
    drawn = [frame for frame in frames.kept if frame is not None]
    return {
        "length": length,
        "cut": bool(decisions.round.n_cut),
        "animation": _animation(drawn, frames.stride, n_bytes) if drawn else None,
        "no_animation": camera.problem or "even one frame is too large",
    }


def _small(frame: Array) -> Array:
    image = Image.fromarray(frame).convert("RGB")
    image.thumbnail((_FRAME_SIZE, _FRAME_SIZE))
    return np.asarray(image)


def _animation(frames: list[Array], stride: int, n_bytes: int) -> str | None:
    while True:
        duration = min(30 * stride, 200)
        content = imageio.imwrite(
            "<bytes>", frames, extension=".webp", duration=duration, loop=0, quality=60, method=0
        )
        if len(content) <= n_bytes:
            return charts.data_uri(content, "webp")
        if len(frames) == 1:
            return None
        frames, stride = frames[::2], 2 * stride
