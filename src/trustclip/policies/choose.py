"""Builds the policy that the settings and the spaces call for."""

import copy
import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

from trustclip.envs.adapters.pettingzoo.seating import Seating
from trustclip.envs.sources.making import import_named
from trustclip.envs.spaces.actions import ActionCodec
from trustclip.envs.spaces.observations import ObservationEncoder
from trustclip.envs.spaces.tree import Space, is_image, leaves
from trustclip.envs.spaces.views import Views
from trustclip.errors import UsageError, require_extra
from trustclip.policies.base import Policy, PolicySpec
from trustclip.policies.compiled import CompiledPolicy
from trustclip.policies.limits import refuse_deep_networks, refuse_huge_spaces
from trustclip.settings.config import PPOConfig
from trustclip.settings.traits import Trait

MLP_KINDS, _CNN_KINDS = ("mlp", "mlp_lstm"), ("cnn", "cnn_lstm")


def policy_kind(observation_space: Space, config: PPOConfig, module: Any) -> str:
    """One of "mlp", "cnn", either with "_lstm", "module" (a user's own) and "module:function"."""
    if module is not None:
        return "module"
    observation_space = Views.of(observation_space, config).actor
    if config.policy == "lstm":
        return f"{_for_observations(observation_space)}_lstm"
    return _for_observations(observation_space) if config.policy == "auto" else config.policy


def _for_observations(observation_space: Space) -> str:
    has_image = any(is_image(leaf.space) for leaf in leaves(observation_space, "observation"))
    return "cnn" if has_image else "mlp"


def cnn_needs_torch(config: PPOConfig) -> bool:
    """On a CPU and in float32, the compiled engine is faster."""
    if config.bfloat16 or config.device not in ("auto", "cpu"):
        return True
    if config.device == "cpu" or not importlib.util.find_spec("torch"):
        return False
    import torch

    return torch.cuda.is_available()


def make_policy(
    kind: str,
    observation_space: Space,
    action_space: Space,
    config: PPOConfig,
    module: Any,
    seed: int | None,
    seating: Seating | None = None,
) -> Policy:
    """With no `seed`, the weights are to be loaded, and no time is spent on starting them."""
    refuse_huge_spaces(observation_space, action_space)
    refuse_deep_networks(config)
    is_mlp, is_cnn = kind in MLP_KINDS, kind in _CNN_KINDS
    views = Views.of(observation_space, config)
    encoder = ObservationEncoder(views.actor, not is_mlp, is_cnn, config.chooses_entries)
    codec = ActionCodec(action_space, bool(config.rescale_actions))
    spec = PolicySpec(encoder, codec, config, kind, seating, views)
    if views.critic is not None:
        config.refuse(["shared_lstm"], "a critic that sees what the actor does: see critic_keys")
    if kind not in ("mlp_lstm", "cnn_lstm"):
        config.refuse(config.names_with(Trait.NEEDS_LSTM), "policy 'lstm'")
    if is_mlp and config.bfloat16:
        raise UsageError("bfloat16 needs a CNN or torch policy: the MLP runs in float32")
    if is_cnn and not (any(encoder.is_image) or 2 <= len(encoder.shape) <= 4):
        raise UsageError(f"the CNN needs an image, not {encoder.space}")
    is_compiled = is_mlp or (is_cnn and not cnn_needs_torch(config))
    return CompiledPolicy(spec, seed) if is_compiled else _torch_policy(spec, module, seed)


def _torch_policy(spec: PolicySpec, module: Any, seed: int | None) -> Policy:
    encoder, config, is_cnn = spec.encoder, spec.config, spec.kind in _CNN_KINDS
    require_extra("torch", "A CNN on a GPU or in bfloat16" if is_cnn else "A torch policy", "torch")
    from trustclip.policies.torch.cnn import ImageFeatures, MixedFeatures
    from trustclip.policies.torch.policy import TorchPolicy

    n_frames, ortho_init = config.frame_stack, config.ortho_init and seed is not None
    make_body: Callable[[tuple[int, ...], int], Any]
    if module is not None:
        make_body = partial(_given, module)
    elif not is_cnn:
        make_body = import_named(spec.kind)
    elif encoder.is_box:
        make_body = lambda *_: ImageFeatures(encoder.shape, n_frames, ortho_init)  # noqa: E731
    else:
        make_body = lambda *_: MixedFeatures(encoder, n_frames, ortho_init)  # noqa: E731
    if spec.kind == "cnn_lstm":
        if spec.views.critic is not None:  # then the body has no layers for the critic
            config = config.replace(enable_critic_lstm=False, shared_lstm=True)
        make_body = partial(_with_lstm, make_body, config)
    device = None if module is not None and config.device == "auto" else config.device
    return TorchPolicy(spec, make_body, device, seed)


def blank_twin(policy: Any) -> Policy:
    """A policy that can take this one's weights, and shares nothing with it."""
    module = copy.deepcopy(policy.network.body) if policy.kind == "module" else None
    both = policy.observation_space, policy.codec.space
    twin = make_policy(policy.kind, *both, policy.config, module, None, policy.seating)
    twin.codec.mask_columns = policy.codec.mask_columns
    return twin


def _with_lstm(
    make_extractor: Any, config: PPOConfig, shape: tuple[int, ...], n_outputs: int
) -> Any:
    import torch

    from trustclip.policies.torch.lstm import LstmOverFeatures

    extractor = make_extractor(shape, n_outputs)
    return LstmOverFeatures(extractor, extractor(torch.zeros(1, *shape)).numel(), config)


def _given(module: Any, shape: tuple[int, ...], n_outputs: int) -> Any:
    return module
