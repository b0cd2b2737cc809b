"""What a checkpoint says of its policy besides the weights, and a policy built from that."""

from pathlib import Path
from typing import Any

from trustclip.checkpoints.imports import refuse_imports
from trustclip.envs.adapters.pettingzoo.seating import Seating
from trustclip.envs.roster import ONE_AGENT
from trustclip.envs.spaces import tree as spaces
from trustclip.errors import UsageError
from trustclip.policies.base import Policy
from trustclip.policies.choose import make_policy
from trustclip.policies.design import Design
from trustclip.settings.config import PPOConfig


def describe_policy(policy: Policy) -> dict[str, Any]:
    return {
        "policy_kind": policy.kind,
        "observation_space": spaces.describe(policy.observation_space),
        "action_space": spaces.describe(policy.codec.space),
        "mask_in_observation": bool(policy.codec.mask_columns),
        "seating": policy.roster.stored(),
        "ignores_env_masks": policy.codec.ignores_env_masks,
        "rescales_open_ranges": policy.codec.rescales_open_ranges,
        "stays_in_eval_mode": policy.stays_in_eval_mode,
    }


def blank_policy(
    state: dict[str, Any], config: PPOConfig, module: Any, allow_import: bool, path: Path
) -> Policy:
    """A policy like a checkpoint's, for its weights to be loaded into."""
    if module is None and state["policy_kind"] == "module":
        raise UsageError(f"{path} holds the weights of a torch module: pass one like it as policy=")
    if module is not None and Design.of(state["policy_kind"]).is_mlp:
        raise UsageError(f"{path} holds the built-in MLP, so it takes no policy=")
    kind = state["policy_kind"] if module is None else "module"
    design = Design.of(kind)
    is_as_chosen = design.is_built_in and design.has_lstm == (config.policy == "lstm")
    if not is_as_chosen and kind not in ("module", config.policy):
        raise ValueError(f"its policy is {config.policy}, but its kind is {kind}")
    if ":" in kind and not allow_import:
        refuse_imports([kind.partition(":")[0]], path)
    both = [spaces.rebuild(state[name]) for name in ("observation_space", "action_space")]
    roster = Seating.from_stored(state["seating"]) if state.get("seating") else ONE_AGENT
    policy = make_policy(kind, both[0], both[1], config, module, None, roster)
    policy.codec.ignores_env_masks = bool(state.get("ignores_env_masks"))
    # An agent from before format 4 goes on as it began, in both of these.
    policy.stays_in_eval_mode &= bool(state.get("stays_in_eval_mode"))
    if not state.get("rescales_open_ranges"):
        policy.codec.set_units(rescales_open_ranges=False)
    if not state.get("mask_in_observation"):  # it learned with that entry as a plain input
        policy.codec.mask_columns = []
    return policy
