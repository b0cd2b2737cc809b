"""The kinds of value that settings take, and how each is read."""

import contextlib
import math
import operator
import os
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, InstanceOf, WrapValidator

from trustclip.errors import UsageError
from trustclip.settings.stored import NotStored

_LINEAR = "lin_"
_MOST = 2**63 - 1


def whole(name: str, value: Any, lowest: int = 0, highest: int = _MOST) -> int:
    """Checks an argument that counts something."""
    number = (
        int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)
    )
    if number < lowest:
        raise UsageError(f"{name} must be at least {lowest}, not {value!s:.30}")
    if number > highest:
        raise UsageError(f"{name} must be at most {highest:.3g}")
    return number


def _number(value: Any) -> Any:
    """A number may be given as text, but not as a truth value, which is how YAML reads `no`."""
    if isinstance(value, bool):
        raise ValueError("expected a number")
    with contextlib.suppress(ValueError):
        return float(value) if isinstance(value, str) and not value.isdigit() else value
    return value


def _schedule(value: Any) -> Any:
    if isinstance(value, NotStored):
        return value
    if callable(value):
        scheduled(value, 1.0)
        return value
    linear = isinstance(value, str) and value.startswith(_LINEAR)
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        start = float(value.removeprefix(_LINEAR) if linear else _number(value))
        if 0 <= start < math.inf:
            return value if linear else start
    raise ValueError("expected a number of 0 or more, a function, or a schedule such as lin_0.001")


def scheduled(setting: Any, remaining: float) -> float:
    """A setting's value when the share `remaining` of the run is still to come."""
    if isinstance(setting, str):
        return float(setting.removeprefix(_LINEAR)) * remaining
    if not callable(setting):
        return float(setting)
    value = setting(remaining)
    with contextlib.suppress(TypeError, ValueError):
        if 0 <= float(value) < math.inf:
            return float(value)
    raise UsageError(f"a schedule must give a number of 0 or more: {remaining:.4g} gave {value!r}")


def _count_or_share(value: Any, validate: Callable[[Any], Any]) -> Any:
    if isinstance(value, str) and "/" in value:
        if not (match := re.fullmatch(r"\s*1\s*/\s*([1-9][0-9]{0,17})\s*", value)):
            raise ValueError("expected a count, or a share of the rollout such as 1/4")
        return f"1/{match[1]}"
    return validate(value)


def _clip_range(setting: Any) -> Any:
    if not isinstance(setting, NotStored) and not 0 < scheduled(setting, 1.0) < 1:
        raise ValueError("expected a value between 0 and 1")
    return setting


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int | dict) else value


def _activation(value: Any) -> Any:
    """Torch's classes and their names, such as LeakyReLU, are accepted too."""
    name = value.__name__ if isinstance(value, type) else value
    return name.lower().replace("leakyrelu", "leaky_relu") if isinstance(name, str) else name


def _printable(name: str) -> str:
    if not name.isprintable():
        raise ValueError("expected a name without control characters")
    return name


def _groups(value: Any) -> Any:
    """Each group becomes a list of agents or, if it has settings, a dict that holds that list."""
    if not (isinstance(value, Mapping) and value):
        raise ValueError('expected the agents of each group, as in {"prey": ["agent_0"]}')
    groups, homes = {}, dict[str, str]()
    for name, given in value.items():
        own = dict(given) if isinstance(given, Mapping) else {"agents": given}
        agents = _as_list(own.get("agents"))
        if not (isinstance(agents, list | tuple) and agents):
            raise UsageError(f"the group {name!r} must list its agents")
        own["agents"] = [*map(str, agents)]
        for agent in own["agents"]:
            if agent in homes:
                raise UsageError(f"the agent {agent!r} is in both {homes[agent]!r} and {name!r}")
            homes[agent] = name
        groups[name] = own if len(own) > 1 else own["agents"]
    return groups


def _fixed_player(value: Any) -> Any:
    if isinstance(value, str | os.PathLike):  # an env may change the working directory
        return value if value == "random" else os.path.abspath(value)
    if not (callable(value) or isinstance(value, NotStored) or hasattr(value, "core")):
        raise ValueError("expected a function(observation, agent), an agent, a run or 'random'")
    return value


NUMBER, AS_LIST = BeforeValidator(_number), BeforeValidator(_as_list)
Count = Annotated[int, Field(ge=1, le=_MOST), NUMBER]
Whole = Annotated[int, Field(ge=0, le=_MOST), NUMBER]
Real = Annotated[float, Field(allow_inf_nan=False), NUMBER]
Positive = Annotated[float, Field(gt=0), NUMBER]
Share = Annotated[float, Field(ge=0, le=1), NUMBER]
Schedule = Annotated[
    float | str | Callable[[float], float] | InstanceOf[NotStored], BeforeValidator(_schedule)
]
# A union's error names its first member, so a bad count is told of as a count.
BatchSize = Annotated[Count | Annotated[str, Field(pattern="/")], WrapValidator(_count_or_share)]
ShareOrAuto = Share | Literal["auto"]
ClipRange = Annotated[Schedule, AfterValidator(_clip_range)]
Activation = Annotated[
    Literal["tanh", "relu", "gelu", "elu", "leaky_relu"], BeforeValidator(_activation)
]
ColumnName = Annotated[str, AfterValidator(_printable)]
Wrapper = str | Annotated[dict[str, dict[str, Any]], Field(min_length=1, max_length=1)]
Keys = Annotated[tuple[str, ...], AS_LIST]
GroupTable = Annotated[dict[ColumnName, Any], BeforeValidator(_groups)]
FixedPlayers = dict[str, Annotated[Any, AfterValidator(_fixed_player)]]
