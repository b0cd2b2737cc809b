"""A tree of arrays and JSON values as one safetensors file: see `docs/checkpoints.md`."""

import contextlib
import hashlib
import json
import os
import time
import warnings
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors.numpy

from trustclip import trees
from trustclip.backends.cpu.moments import EPSILON
from trustclip.backends.tensors import Array
from trustclip.checkpoints.migrations import upgrade
from trustclip.envs.stepping.normalize import TRIAL
from trustclip.errors import UsageError, printable

FORMAT_VERSION = 4
LAST, BEST, GOOD = "last.safetensors", "best.safetensors", "good.safetensors"
_TENSOR = "$tensor"
# Safetensors refuses a header of over 100 MB, so a long tree is stored as a tensor of this name.
_TREE, _LONG_TREE, _LONGEST_HEADER = "$state", 10_000_000, 100_000_000
_REPLACE_PAUSES = (0.01, 0.05, 0.2, 0.5, 1.0)
# The checksum is the SHA-256 of the whole file, with these zeros in its own place.
_CHECKSUM_KEY, _NO_CHECKSUM, _FIRST_WITH_CHECKSUM = b'"sha256":"', b"0" * 64, 3
_NONE, _NUMBER = type(None), (int, float)
# Of each part, the keys that every version has, and the types of their values.
_STATE = {
    "env": (str, _NONE),
    "seed": int,
    "config": dict,
    "policy_kind": str,
    "observation_space": dict,
    "action_space": dict,
    "policy": dict,
    "normalizers": dict,
    "masked": bool,
    "progress": dict,
    "ranks": list,
    "predict_random": dict,
    "last_update": (dict, _NONE),
}
_PROGRESS = dict.fromkeys(["iteration", "steps", "episodes", "seconds", "planned_steps"], _NUMBER)
_RANK = {"envs": (dict, _NONE), "player": (dict, _NONE), "random": dict}
_LAST_UPDATE = {"log_ratios": np.ndarray, "advantages": np.ndarray, "clip_range": _NUMBER}


def write_atomically(path: Path, content: bytes | bytearray) -> None:
    """After a crash or a full disk, `path` holds all of `content` or what it held before."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        _replace(partial, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _replace(partial: Path, path: Path) -> None:
    """Windows refuses while another process reads `path`."""
    for pause in _REPLACE_PAUSES:
        with contextlib.suppress(PermissionError):
            return os.replace(partial, path)
        time.sleep(pause)
    os.replace(partial, path)


def pending_name(path: Path) -> Path:
    """Where a run puts the new content of `path` while another program holds that file."""
    return path.with_name(f"{path.name}.pending")


def newest(path: Path) -> Path:
    """The file to read for `path`."""
    if not (pending := pending_name(path)).exists():
        return path
    warnings.warn(
        f"another program held {path} open, so its new content is in {pending.name}: trustclip "
        "reads that instead, and moves it into place when the run or a `resume` ends",
        stacklevel=1,
    )
    return pending


def write_output(path: Path, suffix: str, content: bytes) -> None:
    """Write a report or the like, but never over a file of another kind, such as a checkpoint."""
    if path.exists() and path.suffix != suffix:
        raise UsageError(f"{path} exists and is not a {suffix} file, so it is left alone")
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path.resolve(), content)


def write_checkpoint(path: Path, state: dict[str, Any]) -> None:
    write_atomically(path, encode_checkpoint(path, state))


def encode_checkpoint(path: Path, state: dict[str, Any]) -> bytearray:
    """The file's content. An error names `path`."""
    tensors: dict[str, Array] = {}

    def stand_in(value: Any, keys: trees.Keys) -> Any:
        if isinstance(value, np.ndarray):
            name = "/".join(map(str, keys))
            name += "'" * len(tensors) if name in tensors else ""
            tensors[name] = np.asarray(value, order="C")
            return {_TENSOR: name}
        if isinstance(value, tuple):
            return list(value)
        return value.item() if isinstance(value, np.generic) else value

    try:
        tree = json.dumps(trees.encode(state, stand_in))
        metadata = {"format": "trustclip", "format_version": str(FORMAT_VERSION), "state": tree}
        metadata["sha256"] = _NO_CHECKSUM.decode()
        if len(tree) > _LONG_TREE:
            tensors[_TREE] = np.frombuffer(metadata.pop("state").encode(), np.uint8)
        content = bytearray(safetensors.numpy.save(tensors, metadata))
    except (TypeError, safetensors.SafetensorError) as error:
        raise UsageError(
            f"{path} cannot be written ({error}): an env's save_state must give "
            "JSON values and arrays of numbers, and under a million arrays"
        ) from error
    place, checksum = _checksum(content)
    content[place] = checksum
    return content


def _checksum(content: bytes | bytearray) -> tuple[slice, bytes]:
    """Where a file keeps its checksum, and what that should be."""
    # Inside the tree, which is a JSON string, the key's quotes would be escaped.
    start = content.index(_CHECKSUM_KEY) + len(_CHECKSUM_KEY)
    view, place = memoryview(content), slice(start, start + len(_NO_CHECKSUM))
    digest = hashlib.sha256(view[:start])
    digest.update(_NO_CHECKSUM)
    digest.update(view[place.stop :])
    return place, digest.hexdigest().encode()


def read_checkpoint(path: Path) -> dict[str, Any]:
    """The state in a checkpoint, or in a run folder's last one."""
    path = newest(path / LAST if path.is_dir() else path)
    if not path.is_file():
        hint = f"; for SB3's file, give {path}.zip" if os.path.isfile(f"{path}.zip") else ""
        raise UsageError(f"there is no checkpoint at {path}{hint}")
    try:
        # One read, not a memory map: training may want to replace the file.
        with path.open("rb") as file:
            metadata = _metadata(file)
            version = _version(metadata, path)
            file.seek(0)
            content = file.read()
        if "sha256" in metadata:
            if metadata["sha256"].encode() != _checksum(content)[1]:
                raise ValueError("its checksum is wrong")
        elif version >= _FIRST_WITH_CHECKSUM:
            raise ValueError("it has no checksum")
        tensors = safetensors.numpy.load(content)

        def restore(value: dict[str, Any]) -> Any:
            # Each tensor is given out once, so a small file cannot stand for a huge tree.
            return np.array(tensors.pop(value[_TENSOR])) if _TENSOR in value else value

        tree = metadata["state"] if "state" in metadata else tensors.pop(_TREE).tobytes()
        state = upgrade(dict(json.loads(tree, object_hook=restore)), version)
        if tensors:
            raise ValueError(f"nothing refers to its tensor {min(tensors)}")
        _check_layout(state)
    except UsageError:
        raise
    except (
        safetensors.SafetensorError,
        AttributeError,
        LookupError,
        TypeError,
        ValueError,
        RecursionError,
    ) as error:
        raise damaged(path, f"or is not a checkpoint ({error!s:.200})") from error
    return state


def damaged(path: Path, details: str) -> UsageError:
    path = path / LAST if path.is_dir() else path
    has_spare = path.name == LAST and path.with_name(GOOD).exists()
    cure = f"; to go back to {GOOD}, copy it to that name" * has_spare
    return UsageError(f"{path} is damaged {printable(details)}{cure}")


def _metadata(file: BinaryIO) -> dict[str, str]:
    """Safetensors' own reader of the header takes only paths that are UTF-8."""
    length = int.from_bytes(file.read(8), "little")
    if length > _LONGEST_HEADER:
        raise ValueError("it has no safetensors header")
    return dict(json.loads(file.read(length)).get("__metadata__") or {})


def _version(metadata: dict[str, str], path: Path) -> int:
    if metadata.get("format") != "trustclip":
        raise UsageError(f"{path} is a safetensors file, but not a trustclip checkpoint")
    version = int(metadata["format_version"])
    if version > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format version {version}, newer than {FORMAT_VERSION}: upgrade trustclip"
        )
    return version


def _check_layout(state: dict[str, Any]) -> None:
    """Raise ValueError for a damaged tree, since versions 1 and 2 have no checksum.

    The networks check the weights, and the envs their own state.
    """
    _require(state, _STATE)
    _require(state["progress"], _PROGRESS)
    for rank in state["ranks"]:
        _require(rank, _RANK)
    if state["last_update"] is not None:
        _require(state["last_update"], _LAST_UPDATE)
    for name, moments in state["normalizers"].items():
        if name.endswith(TRIAL):  # its normaliser checks that
            continue
        count, mean, squares = moments
        is_finite = np.isfinite([count, mean, squares]).all()
        if not (is_finite and (count > 0).all() and (squares > -EPSILON * count).all()):
            raise ValueError(f"its statistics of {name} are impossible")
    # Version 1 kept Adam's state with the weights.
    adam = state.get("optimizer") or {
        key.removeprefix("adam_"): each for key, each in state["policy"].items() if "adam" in key
    }
    arrays = (leaf for _, leaf in trees.leaves(adam) if isinstance(leaf, np.ndarray))
    if adam.get("steps", 0) < 0 or any(np.isnan(each).any() for each in arrays):
        raise ValueError("its optimiser's state is impossible")


def _require(part: dict[str, Any], types: dict[str, Any]) -> None:
    for name, kind in types.items():
        if name not in part or not isinstance(part[name], kind):
            raise ValueError(f"it has no usable {name}")
