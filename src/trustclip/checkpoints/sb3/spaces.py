"""What SB3's file says in text of the spaces that it trained on, compared with an env's."""

import ast
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from trustclip.checkpoints.sb3.files import Sb3File

_KINDS = ("Box", "Discrete", "MultiDiscrete", "MultiBinary")
# A Dict is printed as a dict or, in older files, as a list of pairs.
_ENTRY = re.compile(rf"""('[^']*'|"[^"]*")[:,] ({"|".join(_KINDS)})\(([^'"]*)""")
_BOX = re.compile(r"([^()]*)\(([\d, ]*)\), (\w+)\)")


class Outline(NamedTuple):
    """As much of a space as decides what a network makes of it."""

    kind: str
    sizes: tuple[int, ...]
    """The shape, or the number of values of each choice."""
    is_image: bool = False

    def __str__(self) -> str:
        name = "an image of bytes" if self.is_image else f"a {self.kind}"
        return f"{name} of {self.sizes!s:.60}"


def is_sb3_image(space: Any) -> bool:
    """SB3 divides such a space by 255, and puts its channels first."""
    if not (isinstance(space, spaces.Box) and space.dtype == np.uint8 and len(space.shape) == 3):
        return False
    return bool((space.low == 0).all() and (space.high == 255).all())


def outline(space: Any) -> Outline:
    kind = next((kind for kind in _KINDS if isinstance(space, getattr(spaces, kind))), None)
    if kind == "Discrete":
        return Outline(kind, (int(space.n),))
    if kind == "MultiDiscrete":
        return Outline(kind, _whole_numbers(space.nvec))
    return Outline(kind or type(space).__name__, space.shape or (), is_sb3_image(space))


def saved_observations(file: Sb3File) -> dict[tuple[str, ...], Outline]:
    """By the path of each entry, in the order in which SB3's network joins them."""
    fields = file.data["observation_space"]
    if "spaces" not in fields:
        return {(): _from_fields(fields)}
    entries = _ENTRY.findall(str(fields["spaces"]))
    return {(ast.literal_eval(key),): _from_text(kind, text) for key, kind, text in entries}


def refuse_other_actions(file: Sb3File, space: Any) -> None:
    fields = file.data["action_space"]
    if (saved := _from_fields(fields)) != outline(space):
        raise file.refusal(f"it was trained for another kind of action, {saved}, than {space}")
    refuse_start(file, space)
    if not isinstance(space, spaces.Box):
        return
    if not np.issubdtype(space.low.dtype, np.floating):
        raise file.refusal(
            f"SB3 gives real numbers for {space}, where trustclip would choose among whole ones: "
            "declare a float Box, and round in the env"
        )
    for name in "low", "high":
        trained, given = _numbers(fields[name]), _numbers(getattr(space, name))
        if len(trained) == len(given) and not np.allclose(trained, given, rtol=1e-3, atol=0):
            raise file.refusal(f"it was trained for other bounds on its actions than {space}")


def refuse_start(file: Sb3File, space: Any) -> None:
    if np.any(getattr(space, "start", 0)):
        raise file.refusal(
            f"SB3 ignores the start of {space} and counts from 0: declare the space without one"
        )


def _from_fields(fields: Mapping[str, Any]) -> Outline:
    shape = tuple(fields.get("_shape", fields.get("shape")) or ())
    if "low" in fields:
        return _box(f"{fields['low']} {fields['high']}", shape, fields["dtype"])
    if "nvec" in fields:
        return Outline("MultiDiscrete", _whole_numbers(fields["nvec"]))
    return Outline("MultiBinary", shape) if shape else Outline("Discrete", (int(fields["n"]),))


def _from_text(kind: str, text: str) -> Outline:
    """`text` follows the opening bracket of the space's `repr`."""
    if box := kind == "Box" and _BOX.match(text):
        return _box(box[1], _whole_numbers(box[2]), box[3])
    return Outline(kind, _whole_numbers(re.split(r"\)|start|dtype", text)[0]))


def _box(bounds: str, shape: tuple[int, ...], dtype: str) -> Outline:
    is_image = dtype == "uint8" and len(shape) == 3 and set(_whole_numbers(bounds)) == {0, 255}
    return Outline("Box", shape, is_image)


def _whole_numbers(printed: Any) -> tuple[int, ...]:
    """NumPy leaves out the middle of a long array, in the file's text as in ours."""
    return tuple(map(int, re.findall(r"\d+", str(printed))))


def _numbers(printed: Any) -> list[float]:
    return [float(word) for word in re.findall(r"-?(?:inf|\d[\d.e+-]*)", str(printed))]
