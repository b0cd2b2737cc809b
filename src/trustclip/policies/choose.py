"""Builds the policy that the settings and the spaces call for."""

import copy
import importlib.util
from functools import partial
from typing import Any

from trustclip.envs.roster import Roster
from trustclip.envs.sources.making import import_named
from trustclip.envs.spaces.actions import ActionCodec
from trustclip.envs.spaces.observations import ObservationEncoder
from trustclip.envs.spaces.sets import Pointer, Room, room_in
from trustclip.envs.spaces.tree import Space, is_image, leaves
from trustclip.envs.spaces.views import Views
from trustclip.errors import UsageError, require_extra
from trustclip.policies.base import Policy, PolicySpec
from trustclip.policies.compiled import CompiledPolicy
from trustclip.policies.design import Design
from trustclip.policies.limits import refuse_deep_networks, refuse_huge_spaces
from trustclip.settings.config import PPOConfig
from trustclip.settings.traits import Trait


def policy_kind(observation_space: Space, config: PPOConfig, module: Any) -> str:
    """It is "mlp", "cnn", either with "_lstm", "attention", "module" or "module:function"."""
    if module is not None:
        return "module"
    views = Views.of(observation_space, config)
    if config.policy == "lstm":
        return f"{_for_observations(views.actor)}_lstm"
    if config.policy != "auto":
        return config.policy
    has_sequence = any(leaf.is_sequence for leaf in leaves(views.both, "observation"))
    return "attention" if has_sequence or config.pointer else _for_observations(views.actor)


def sets_for(
    kind: str, views: Views, action_space: Space, config: PPOConfig
) -> tuple[Pointer | None, Room]:
    """The pointer, if there is one, and the room for each set that this kind of policy reads."""
    if not Design.of(kind).reads_sets:
        config.refuse(["pointer"], "policy 'attention'")
        return None, {}
    config.refuse(["frame_stack"], "a policy other than attention, whose rows have no past")
    config.refuse(["explore_first"], "a policy other than attention, whose states have no distance")
    pointer = Pointer.of(views.actor, action_space, config.pointer)
    return pointer, room_in(views.both, pointer)


def _for_observations(observation_space: Space) -> str:
    has_image = any(is_image(leaf.space) for leaf in leaves(observation_space, "observation"))
    return "cnn" if has_image else "mlp"


def mlp_needs_torch(config: PPOConfig) -> bool:
    """An MLP leaves the compiled engine only for a GPU that `device` names."""
    return config.device not in ("auto", "cpu")


def cnn_needs_torch(config: PPOConfig) -> bool:
    """On a CPU and in float32, the compiled engine is faster."""
    if config.bfloat16 or mlp_needs_torch(config):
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
    roster: Roster,
) -> Policy:
    """With no `seed`, the weights are to be loaded, and no time is spent on starting them."""
    refuse_huge_spaces(observation_space, action_space)
    refuse_deep_networks(config)
    is_mlp, is_cnn, has_lstm, reads_sets = Design.of(kind)
    views = Views.of(observation_space, config)
    pointer, room = sets_for(kind, views, action_space, config)
    keeps_shape = not (is_mlp or reads_sets)
    encoder = ObservationEncoder(views.actor, keeps_shape, is_cnn, config.chooses_entries, room)
    codec = ActionCodec(action_space, bool(config.rescale_actions))
    codec.point(pointer, encoder.sets)
    spec = PolicySpec(encoder, codec, config, kind, roster, views)
    if views.critic is not None:
        config.refuse(["shared_lstm"], "a critic that sees what the actor does: see critic_keys")
    if not has_lstm:
        config.refuse(config.names_with(Trait.NEEDS_LSTM), "policy 'lstm'")
    if not is_mlp:
        config.refuse(["mirror"], "the built-in MLP or its LSTM, whose units it can pair")
    if is_mlp and config.bfloat16:
        raise UsageError("bfloat16 needs a CNN or torch policy: the MLP runs in float32")
    if is_cnn and not (any(encoder.is_image) or 2 <= len(encoder.shape) <= 4):
        raise UsageError(f"the CNN needs an image, not {encoder.space}")
    if (is_mlp and not mlp_needs_torch(config)) or (is_cnn and not cnn_needs_torch(config)):
        policy: Policy = CompiledPolicy(spec, seed)
    else:
        policy = _torch_policy(spec, module, seed)
    if policy.symmetry and seed is not None:
        policy.load_weights(policy.symmetry.first_weights(policy.weights()))
    return policy


def _torch_policy(spec: PolicySpec, module: Any, seed: int | None) -> Policy:
    design, device = Design.of(spec.kind), spec.config.device
    if design.reads_sets:
        require_extra("torch", "Attention", "torch")
        from trustclip.policies.torch.sets import SetPolicy

        return SetPolicy(spec, seed, partial(make_policy, spec.kind))
    what = "An MLP on a GPU" if design.is_mlp else "A torch policy"
    require_extra("torch", "A CNN on a GPU or in bfloat16" if design.is_cnn else what, "torch")
    from trustclip.policies.torch.policy import TorchPolicy

    if module is not None:
        return TorchPolicy(spec, lambda *_: module, None if device == "auto" else device, seed)
    return TorchPolicy(spec, None if design.is_built_in else import_named(spec.kind), device, seed)


def blank_twin(policy: Any) -> Policy:
    """A policy that can take this one's weights, and shares nothing with it."""
    module = copy.deepcopy(policy.network.body) if policy.kind == "module" else None
    both = policy.observation_space, policy.codec.space
    twin = make_policy(policy.kind, *both, policy.config, module, None, policy.roster)
    twin.codec.mask_columns = policy.codec.mask_columns
    return twin
