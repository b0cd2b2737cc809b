"""Plays one episode for the report: its animation, and feature relevance over time."""

import itertools
import warnings
from typing import Any

import imageio.v3 as imageio
import numpy as np
from PIL import Image

from trustclip.agent.ppo import PPO
from trustclip.backends.tensors import Array
from trustclip.errors import UsageError
from trustclip.explain.decision import Explainer
from trustclip.explain.episodes import play
from trustclip.policies.mlp import MlpPolicy
from trustclip.report import charts
from trustclip.report.camera import camera_on

_MOST_STEPS, _MOST_FRAMES, _MOST_FEATURES, _FRAME_SIZE = 1000, 100, 10, 360


def describe_episode(agent: PPO, n_bytes: int) -> dict[str, Any]:
    """What the page shows of the episode. The animation takes at most `n_bytes`."""
    policy = agent._policy
    with camera_on(agent) as camera:
        seen, frames, stride = [], [], 1
        for step, decision in enumerate(
            itertools.islice(play(policy, camera.driver, 0), _MOST_STEPS)
        ):
            seen.append(decision)
            if step % stride == 0 and (frame := camera.picture()) is not None:
                frames.append(_small(frame))
            if len(frames) > _MOST_FRAMES:
                frames, stride = frames[::2], 2 * stride

    shown: dict[str, Any] = {"length": len(seen), "cut": len(seen) == _MOST_STEPS}
    shown["animation"] = _animation(frames, stride, n_bytes) if frames else None
    if camera.failed:
        warnings.warn(f"the report has no animation: {camera.problem}", stacklevel=1)
    shown["no_animation"] = camera.problem or "even one frame is too large"
    try:
        explainer = Explainer(policy)
    except UsageError as error:
        return shown | {"no_relevance": str(error)}
    # Integrated gradients costs dozens of backward passes a step.
    steps = range(
        0, len(seen), -(-len(seen) // (_MOST_STEPS if isinstance(policy, MlpPolicy) else 20))
    )
    relevance = np.array([explainer(seen[step]).relevance for step in steps]).T
    top = np.argsort(-np.abs(relevance).sum(axis=1))[:_MOST_FEATURES]
    names = [explainer.feature_names[index] for index in top]
    shares = np.abs(relevance[top]).sum(axis=1) / (np.abs(relevance).sum() or 1.0)
    return shown | {
        "target": explainer.target,
        "method": explainer.method,
        "ranking": list(zip(names, shares, strict=True)),
        "relevance": charts.relevance_over_time(steps, relevance[top], names),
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
