"""Turns the spellings of RL Baselines3 Zoo's files into settings.

Zoo passes some strings to `eval`. Here they are parsed, and nothing in them is ever run.
"""

import ast
import re
from typing import Any

from trustclip.errors import UsageError
from trustclip.settings.config import PPOConfig
from trustclip.settings.traits import Trait

_POLICY_KWARGS = {
    "net_arch": "net_arch",
    "activation_fn": "activation",
    "ortho_init": "ortho_init",
    "log_std_init": "log_std_init",
    **{name: name for name in PPOConfig.names_with(Trait.NEEDS_LSTM)},
}
_RECURRENT_DEFAULTS = {"n_steps": 128, "batch_size": 128}  # where RecurrentPPO's are not PPO's
_NORMALIZE = {"norm_obs": "norm_obs", "norm_reward": "norm_reward"}
_MONITOR_KWARGS = {"info_keywords": "info_keys"}
# Options that may be spelt out, at the only value that trustclip has.
_FIXED = {
    "clip_obs": 10,
    "clip_reward": 10,
    "epsilon": 1e-8,
    "full_std": True,
    "use_expln": False,
    "squash_output": False,
    "share_features_extractor": True,
    "normalize_images": True,
    "n_lstm_layers": 1,
}
_RENAMED_WRAPPERS = {
    "rl_zoo3.wrappers.YAMLCompatResizeObservation": "ResizeObservation",
    "GrayScaleObservation": "GrayscaleObservation",
}
_GYM_WRAPPERS = re.compile(r"^gym(nasium)?\.wrappers\.([a-z_]+\.(?<!vector\.))?(?=[A-Z])")
_TORCH_CLASS = re.compile(r"((torch|th)\.)?nn\.(\w+)")


def is_zoos(values: dict[str, Any]) -> bool:
    """Whether settings have a spelling of Zoo's. Its own all name one of SB3's policy classes."""
    names_a_class = bool(re.fullmatch(r"\w+Policy", str(values.get("policy"))))
    has_kwargs = "policy_kwargs" in values or "monitor_kwargs" in values
    return names_a_class or has_kwargs or _is_expression(values.get("normalize"))


def translate(values: dict[str, Any]) -> dict[str, Any]:
    """`values` with Zoo's keys replaced by the settings that they stand for."""
    values = dict(values)
    unpacked: dict[str, Any] = {}
    if str(values.get("policy")).endswith("LstmPolicy"):
        values = _RECURRENT_DEFAULTS | values
    if _is_expression(values.get("normalize")):
        unpacked |= _unpack("normalize", values["normalize"], _NORMALIZE)
        values["normalize"] = True
    for key, names in ("policy_kwargs", _POLICY_KWARGS), ("monitor_kwargs", _MONITOR_KWARGS):
        if (given := values.pop(key, None)) is not None:
            unpacked |= _unpack(key, given, names)
    if twice := sorted(unpacked.keys() & values.keys()):
        raise UsageError(f"{twice[0]} is given twice: by itself, and inside another setting")
    values |= unpacked

    if "net_arch" in unpacked:
        values["net_arch"] = _net_arch(values["net_arch"])
    if isinstance(values.get("env_kwargs"), str):
        values["env_kwargs"] = _read("env_kwargs", values["env_kwargs"])
    if isinstance(wrappers := values.get("env_wrapper"), str | dict | list):
        listed = wrappers if isinstance(wrappers, list) else [wrappers]
        values["env_wrapper"] = [_wrapper(each) for each in listed]
    return values


def _is_expression(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, str) and bool(re.search(r"[({]", value)))


def _unpack(key: str, given: Any, names: dict[str, str]) -> dict[str, Any]:
    options = _read(key, given) if isinstance(given, str) else given
    if not isinstance(options, dict):
        raise UsageError(f"{key} must be a dict, such as dict({next(iter(names))}=...)")
    for name, value in options.items():
        if name not in names and not (name in _FIXED and _FIXED[name] == value):
            raise UsageError(f"{key}: {name} is not supported; it may hold {', '.join(names)}")
    return {
        names[name]: _TORCH_CLASS.sub(r"\3", value) if isinstance(value, str) else value
        for name, value in options.items()
        if name in names
    }


def _read(key: str, text: str) -> Any:
    try:
        return _value(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        problem = error.msg if isinstance(error, SyntaxError) else error
        raise UsageError(f"{key}: {problem}") from error


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Call(ast.Name("dict"), [], keywords) if all(each.arg for each in keywords):
            return _without_repeats([(each.arg, _value(each.value)) for each in keywords])
        case ast.Dict(keys, values) if all(keys):
            names = map(_value, filter(None, keys))
            return _without_repeats(list(zip(names, map(_value, values), strict=True)))
        case ast.List(items):
            return list(map(_value, items))
        case ast.Tuple(items):
            return tuple(map(_value, items))
        case ast.Attribute() if _TORCH_CLASS.fullmatch(name := ast.unparse(node)):
            return name
        case ast.Constant() | ast.UnaryOp(operand=ast.Constant()):
            return ast.literal_eval(node)
    raise ValueError(
        f"{ast.unparse(node):.60} is never run: write only dict(...), plain values and nn.Name"
    )


def _without_repeats(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    if len(values := dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice")
    return values


def _net_arch(widths: Any) -> Any:
    """Before version 1.8, SB3 put the dict in a list, after any layers that the networks shared."""
    if isinstance(widths, list) and widths and isinstance(widths[-1], dict):
        if len(widths) > 1:
            raise UsageError("net_arch: the actor and the critic cannot share layers")
        widths = widths[0]
    return {"pi": [], "vf": []} | widths if isinstance(widths, dict) else widths


def _wrapper(spec: Any) -> Any:
    if isinstance(spec, dict):
        return {_wrapper(name): arguments or {} for name, arguments in spec.items()}
    if not isinstance(spec, str):
        return spec
    name = _GYM_WRAPPERS.sub("", spec)
    return _RENAMED_WRAPPERS.get(name, name)
