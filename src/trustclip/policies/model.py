"""A policy together with the encoding and normalisation around it: all that acting needs."""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import psutil

from trustclip.backends.tensors import Array
from trustclip.envs.actions import ActionCodec
from trustclip.envs.normalize import ObservationNormalizer, RewardNormalizer, RunningMoments
from trustclip.envs.observations import ObservationEncoder
from trustclip.envs.source import import_named
from trustclip.envs.spaces import Space, is_image
from trustclip.errors import UsageError, require_extra
from trustclip.policies.base import Policy
from trustclip.policies.heads import ActionHead, head_for
from trustclip.policies.mlp import MlpPolicy
from trustclip.settings.config import PPOConfig


class Model:
    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        config: PPOConfig,
        module: Any,
        seed: int,
        rank: int = 0,
    ) -> None:
        """`module` is a user's torch module, or None to build the policy that `config` names."""
        self.config, self.kind = config, _policy_kind(observation_space, config, module)
        self.encoder = ObservationEncoder(observation_space, keep_shape=self.kind != "mlp")
        self.codec = ActionCodec(action_space)
        self.masked = False
        """Whether the env gave action masks in training."""
        head = head_for(self.codec.parts, config.log_std_init)
        self._sizes = self._mlp_sizes(head) if self.kind == "mlp" else []
        refuse_if_too_large(16 * sum(map(_n_weights, self._sizes)), "the networks", "net_arch")
        self.policy = self._policy(head, module, seed, rank)

        self.observation_normalizer = self.reward_normalizer = None
        if config.normalize if config.norm_obs is None else config.norm_obs:
            if self.encoder.dtype == np.uint8:
                raise UsageError(
                    "images are scaled, not normalised: set norm_reward, not normalize"
                )
            self.observation_normalizer = ObservationNormalizer(self.encoder.continuous)
        if config.normalize if config.norm_reward is None else config.norm_reward:
            self.reward_normalizer = RewardNormalizer(config.gamma)

    def _mlp_sizes(self, head: ActionHead) -> list[list[int]]:
        widths = self.config.net_arch
        actor, critic = (
            (widths["pi"], widths["vf"]) if isinstance(widths, dict) else (widths, widths)
        )
        return [[self.encoder.size, *actor, head.n_outputs], [self.encoder.size, *critic, 1]]

    def _policy(self, head: ActionHead, module: Any, seed: int, rank: int) -> Policy:
        config, shape = self.config, self.encoder.shape
        if self.kind == "mlp":
            if config.device not in ("auto", "cpu"):
                raise UsageError(
                    f"the MLP runs on the CPU: device {config.device} needs a torch policy"
                )
            return MlpPolicy(
                self._sizes[0], self._sizes[1], head, config.activation, np.random.default_rng(seed)
            )

        require_extra("torch", "A CNN or torch policy (policy 'mlp' needs none)", "torch")
        from trustclip.policies.cnn import ImageFeatures
        from trustclip.policies.torch_policy import TorchPolicy

        if (config.net_arch, config.activation) != ((64, 64), "tanh"):
            raise UsageError("net_arch and activation shape the MLP, not a CNN or torch policy")
        device: str | None = config.device
        make: Callable[[], Any]
        if module is not None:
            make, device = (lambda: module), None if device == "auto" else device
        elif self.kind != "cnn":
            make = partial(import_named(self.kind), shape, head.n_outputs)
        elif self.encoder.is_box and 2 <= len(shape) <= 4:
            make = partial(ImageFeatures, shape)
        else:
            raise UsageError(f"the CNN needs an image, not {self.encoder.space}")
        return TorchPolicy(
            make, np.zeros((2, *shape), self.encoder.dtype), head, device, seed, rank
        )

    @property
    def normalizers(self) -> dict[str, RunningMoments]:
        both = {"observations": self.observation_normalizer, "rewards": self.reward_normalizer}
        return {name: each for name, each in both.items() if each is not None}

    def rollout_bytes(self, n_envs: int) -> int:
        """The buffer, a shuffled copy, the envs' own arrays and an MLP's activations."""
        config, head = self.config, self.policy.head
        observation = self.encoder.size * self.encoder.dtype.itemsize
        row = observation + 8 * head.action_size + 4 * head.n_outputs + head.mask_size + 80
        hidden = 4 * sum(sum(sizes[1:-1]) for sizes in self._sizes)
        n_rows = config.n_steps * n_envs
        return 2 * row * (n_rows + 2 * n_envs) + hidden * max(
            n_envs, min(n_rows, config.batch_size)
        )

    def inputs(self, observation: Any) -> Array:
        """One observation as the policy reads it: a normalised batch of one."""
        batch = self.encoder.encode(observation)
        if not np.isfinite(batch).all():
            raise UsageError("the observation holds NaN or infinity")
        return self.observation_normalizer(batch) if self.observation_normalizer else batch

    def masks(self, action_mask: Any) -> Array | None:
        """One env's mask as a checked batch of one."""
        if action_mask is None:
            return None
        masks = self.codec.flat_mask(action_mask)[None]
        if len(self.codec.rows_without_action(masks)):
            raise UsageError("the action mask leaves no legal action")
        return masks

    def choose(self, inputs: Array, masks: Array | None, rng: np.random.Generator | None) -> Array:
        """Sampled actions, or the likeliest ones if there is no `rng`."""
        head = self.policy.head
        outputs = head.masked(self.policy.act(inputs), masks)
        return (
            head.mode(outputs)
            if rng is None
            else head.sample(outputs, head.noise(rng, (len(inputs),)))
        )


def _policy_kind(space: Space, config: PPOConfig, module: Any) -> str:
    if module is not None:
        return "module"
    if config.policy != "auto":
        return config.policy
    return "cnn" if is_image(space) else "mlp"


def _n_weights(sizes: list[int]) -> int:
    return sum(map(math.prod, pairwise(sizes)))


def refuse_if_too_large(n_bytes: int, what: str, settings: str) -> None:
    if n_bytes > (available := psutil.virtual_memory().available):
        raise UsageError(
            f"{what} would need {n_bytes / 2**30:,.1f} GiB of memory, "
            f"but {available / 2**30:,.1f} GiB is available: lower {settings}"
        )
