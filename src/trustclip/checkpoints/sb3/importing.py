"""Makes an agent from an SB3 `.zip`, and the statistics of its `VecNormalize`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trustclip.checkpoints.changes import refuse_misfits
from trustclip.checkpoints.sb3.files import Sb3File
from trustclip.checkpoints.sb3.spaces import is_sb3_image, refuse_other_actions, saved_observations
from trustclip.checkpoints.sb3.statistics import (
    observation_moments,
    read_statistics,
    refuse_other_sizes,
)
from trustclip.checkpoints.sb3.views import find_views
from trustclip.checkpoints.sb3.weights import converted_weights
from trustclip.checkpoints.sb3.wrappers import layers_of, unwrap, without_vec_normalize
from trustclip.envs.sources.making import is_env
from trustclip.errors import UsageError
from trustclip.policies.base import Policy
from trustclip.settings.config import PPOConfig


class Sb3Import:
    """Make an agent from `env` and `config`, and then `fill` its policy."""

    def __init__(
        self, path: Path, env: Any, settings: Mapping[str, Any], vec_normalize: Any
    ) -> None:
        self._file = file = Sb3File(path)
        if env is None:
            raise UsageError(
                f"{path} is SB3's, and holds its spaces only as pickles: give the env too"
            )
        _, found, self._frame_stack = unwrap(env)
        needs_none = vec_normalize is False  # the user says that observations were not normalised
        vec_normalize = found if vec_normalize is None or needs_none else vec_normalize
        self.env = env if vec_normalize is None else without_vec_normalize(env)
        # A subclass of VecNormalize, or a second one, may do anything. It stays in the env.
        still_normalises = any("ret_rms" in vars(layer) for layer in layers_of(self.env))
        if still_normalises and vec_normalize is not found:
            raise UsageError("this env normalises for itself, so it takes no vec_normalize=")
        self.replaces_vec_normalize = vec_normalize is not None and not still_normalises
        with file.reading():
            n_steps = max(1, file.data.get("num_timesteps", 1))
            self._statistics = read_statistics(vec_normalize, n_steps)
            self._refuse_cnn_on_floats(vec_normalize)
        had_vec_normalize = file.data.get("_last_original_obs") is not None
        is_missing = vec_normalize is None and not still_normalises
        if had_vec_normalize and not needs_none and (is_missing or self._statistics.are_new):
            raise UsageError(
                f"{path} trained under VecNormalize, and needs the statistics that it saved: in "
                "Python, pass vec_normalize=VecNormalize.load(...). If observations were not "
                "normalised, pass vec_normalize=False, or --no-vec-normalize"
            )
        # A VecNormalize that left the observations alone was there for the rewards.
        self._scales_rewards = bool(self._statistics.rewards) or (had_vec_normalize and is_missing)
        self.config = self._config(settings)

    def _refuse_cnn_on_floats(self, vec_normalize: Any) -> None:
        """No policy can be built for these, and its own error would not say why."""
        file, inside = self._file, getattr(vec_normalize, "venv", None)
        had_bytes = inside is not None and is_sb3_image(inside.observation_space)
        for path, saved in saved_observations(file).items():
            if file.has_cnn_for(path) and not saved.is_image and (path or had_bytes):
                raise file.refusal(
                    "its CNN reads an image that VecNormalize has normalised, or floats in a "
                    "Dict, and trustclip's CNN would need bytes there"
                )

    def _config(self, settings: Mapping[str, Any]) -> PPOConfig:
        saved = PPOConfig.checked(self._file.settings(settings))
        config = saved.replace(**settings)
        if self._statistics.observations:
            config, saved = config.replace(norm_obs=True), saved.replace(norm_obs=True)
        if self._scales_rewards and config.norm_reward is None:
            config = config.replace(norm_reward=True)
        if self._frame_stack:
            config = config.replace(frame_stack=self._frame_stack.n_frames)
        refuse_misfits(saved.replace(frame_stack=config.frame_stack), config, saved.policy)
        values = {name: getattr(config, name) for name in config.model_fields_set}
        if is_env(self.env):
            del values["n_envs"]
        return PPOConfig.checked(values | {"policy": saved.policy})

    def fill(self, policy: Policy) -> None:
        file, statistics, encoder = self._file, self._statistics, policy.encoder
        has_stack = any(type(layer).__name__ == "VecFrameStack" for layer in layers_of(self.env))
        with file.reading():
            refuse_other_sizes(statistics, encoder.leaves, has_stack)
            views = find_views(
                file, encoder.leaves, policy.n_frames, statistics.observations, self._frame_stack
            )
            refuse_other_actions(file, policy.codec.space)
            policy.load_weights(converted_weights(file, policy, views))
        policy.set_brightest(None)
        policy.masked = file.masked
        # SB3 cannot play a PettingZoo env as it is, and a random opponent needs its masks.
        policy.codec.ignores_env_masks = not (file.masked or policy.roster.agents)
        if normalizer := policy.observation_normalizer:
            normalizer.load(observation_moments(statistics, encoder, views, normalizer.moments))
        if policy.reward_normalizer and statistics.rewards:
            policy.reward_normalizer.load(statistics.rewards.rows())
