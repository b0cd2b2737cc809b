"""Finds an env's tuned settings, or a named preset, in `presets.yml`."""

import fnmatch
import re
from pathlib import Path
from typing import Any

from trustclip.errors import UsageError
from trustclip.settings.yaml_files import load

_PRESETS = Path(__file__).with_name("presets.yml")


def plain_id(env_id: str) -> str:
    """The id without its module. A compiled env's is that of the env that it mirrors."""
    name = env_id.rpartition(":")[2].removeprefix("trustclip/")
    return re.sub(r"(/\w+)_(v\d+)$", r"\1-\2", name)  # PettingZoo takes both spellings


def preset_values(env_id: str) -> dict[str, Any] | None:
    name, presets = plain_id(env_id), load(_PRESETS.read_bytes())
    if name.startswith("envpool/"):  # a pool mirrors the env of that name, but takes no wrappers
        name = name.removeprefix("envpool/")
        presets = {key: values for key, values in presets.items() if "env_wrapper" not in values}
    return next((presets[key] for key in presets if fnmatch.fnmatchcase(name, key)), None)


def named_preset(name: str) -> dict[str, Any]:
    if name == "auto":
        raise UsageError("the preset auto looks at the env: use train(env, preset='auto')")
    if (values := preset_values(name)) is None:
        names = ", ".join(load(_PRESETS.read_bytes()))
        raise UsageError(f"no preset for {name}; there are {names}, and auto for any env")
    return values
