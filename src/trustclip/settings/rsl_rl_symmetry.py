"""Reads the function of rsl_rl's `symmetry_cfg` as the plain data of `mirror`, by trying it."""

import pkgutil
import sys
from collections.abc import Mapping
from typing import Any

from trustclip.errors import UsageError, printable, users_code

_NAME = "algorithm.symmetry_cfg.data_augmentation_func"
_N_ROWS = 4  # the first numbers the entries, and the others check what that shows


def mirrors_of(function: Any, env: Any) -> list[dict[str, Any]]:
    """A mirror for each copy of a batch that `function` adds."""
    import torch

    with torch.inference_mode(), users_code():
        groups = env.get_observations()
    if not hasattr(groups, "items"):
        raise UsageError(f"{_NAME} needs an env that gives groups, as since rsl_rl 3")
    shapes = {f"observation.{name}": each.shape[1:] for name, each in groups.items()}
    shapes["action"] = torch.Size([env.num_actions])
    random, given = torch.Generator().manual_seed(0), {}
    for name, shape in shapes.items():
        given[name] = torch.randn(_N_ROWS, shape.numel(), generator=random)
        given[name][0] = torch.arange(1, shape.numel() + 1)

    device = getattr(env, "device", "cpu")
    *values, actions = (given[x].view(-1, *shapes[x]).to(device, copy=True) for x in shapes)
    observations = dict(zip(groups.keys(), values, strict=True))
    if not isinstance(groups, dict):
        observations = type(groups)(observations, [_N_ROWS])  # a TensorDict
    function = _resolved(function)
    with users_code():
        observations, actions = function(env=env, obs=observations, actions=actions)
    found = {f"observation.{name}": each for name, each in observations.items()}
    return _read(given, found | {"action": actions})


def _read(given: Mapping[str, Any], found: Mapping[str, Any]) -> list[dict[str, Any]]:
    mirrors: list[dict[str, Any]] = [{} for _ in range(_N_ROWS, len(found["action"]), _N_ROWS)]
    for name in filter(found.__contains__, given):
        rows = given[name]
        copies = found[name].cpu().float().flatten(1).split(_N_ROWS)
        is_read = len(copies) == 1 + len(mirrors) > 1 and copies[0].equal(rows)
        for mirror, copy in zip(mirrors, copies[1:], strict=False):
            order, signs = (copy[0].abs().long() - 1).clamp(0, rows.shape[1] - 1), copy[0].sign()
            is_read &= copy.equal(signs * rows[:, order])
            mirror[name] = {"order": order.tolist(), "signs": signs.tolist()}
        if not is_read:
            raise UsageError(
                f"trustclip cannot honour {_NAME}: it must give {printable(name)} as it is, and "
                "then copies in which entries only change their places and signs"
            )
    return mirrors


def _resolved(function: Any) -> Any:
    """A config may come from a file, so it cannot have a module imported."""
    if callable(function):
        return function
    module, colon, name = str(function).partition(":")
    if not colon:
        module, _, name = module.rpartition(".")
    if module not in sys.modules:
        raise UsageError(f"{_NAME} is {function!r:.80}: import its module first")
    try:
        return pkgutil.resolve_name(f"{module}:{name}")
    except (AttributeError, ValueError) as error:
        raise UsageError(f"{_NAME} is {function!r:.80}, which is not there") from error
