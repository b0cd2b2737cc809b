"""A tree of arrays and JSON values as one safetensors file. `docs/runs.md` gives the format."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from trustclip.backends.tensors import Array
from trustclip.errors import UsageError

FORMAT_VERSION = 1
LAST, BEST = "last.safetensors", "best.safetensors"
_TENSOR = "$tensor"


def write_atomically(path: Path, content: bytes) -> None:
    """After a crash or a full disk, `path` holds all of `content` or what it held before."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from error


def write_checkpoint(path: Path, state: dict[str, Any]) -> None:
    tensors: dict[str, Array] = {}

    def extract(value: Any, name: str) -> Any:
        if isinstance(value, np.ndarray):
            name += "'" * len(tensors) if name in tensors else ""
            tensors[name] = np.asarray(value, order="C")
            return {_TENSOR: name}
        if isinstance(value, dict):
            return {key: extract(each, f"{name}/{key}".lstrip("/")) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [extract(each, f"{name}/{index}") for index, each in enumerate(value)]
        return value.item() if isinstance(value, np.generic) else value

    tree = json.dumps(extract(state, ""))
    metadata = {"format": "trustclip", "format_version": str(FORMAT_VERSION), "state": tree}
    write_atomically(path, safetensors.numpy.save(tensors, metadata))


def read_checkpoint(path: Path) -> dict[str, Any]:
    """The state in a checkpoint, or in a run folder's last one."""
    path = path / LAST if path.is_dir() else path
    if not path.is_file():
        raise UsageError(f"there is no checkpoint at {path}")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            version = (
                int(metadata["format_version"]) if metadata.get("format") == "trustclip" else None
            )

            def restore(value: dict[str, Any]) -> Any:
                return np.array(file.get_tensor(value[_TENSOR])) if _TENSOR in value else value

            if version == FORMAT_VERSION:
                return dict(json.loads(metadata["state"], object_hook=restore))
    except (
        safetensors.SafetensorError,
        LookupError,
        TypeError,
        ValueError,
        RecursionError,
    ) as error:
        raise UsageError(f"{path} is damaged or is not a checkpoint ({error})") from error
    if version is None:
        raise UsageError(f"{path} is a safetensors file, but not a trustclip checkpoint")
    raise UsageError(
        f"{path} has format version {version}, newer than {FORMAT_VERSION}: upgrade trustclip"
    )
