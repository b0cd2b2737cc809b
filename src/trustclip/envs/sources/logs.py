"""Keeps the logs of training's envs from the envs that are made later.

An env function that starts a log, as `Monitor(env, "log")` does, starts it again whenever it is
called. So the first env's logs are noted. They are put back after a later env is made, and that
env's handles are pointed at the null device.
"""

import contextlib
import filecmp
import io
import os
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from trustclip.envs.adapters.base import Adapter, Logs
from trustclip.envs.sources.open_files import open_files

# Video recorders write through another process. These attributes tell them when to.
_TRIGGERS = ("episode_trigger", "step_trigger", "record_video_trigger")
_RECORDERS = ("RecordVideo", "VecVideoRecorder")
_CLOCK_SLACK = 0.02  # seconds. A file's time comes from a coarser clock than Python's


def make_first_env(make: Callable[[], Adapter]) -> Adapter:
    """Make an env, and note its logs."""
    before, started = open_files(), time.time() - _CLOCK_SLACK
    adapter = make()

    def is_fresh(path: str) -> bool:
        return os.path.isfile(path) and os.path.getmtime(path) >= started

    held = {
        file.path
        for file in open_files() - before
        if (file.mode in "wa" if file.mode else is_fresh(file.path))
    }
    written = {os.path.realpath(path) for path in _paths_in(adapter) if is_fresh(path)}
    adapter.logs = Logs(sorted(held), sorted(written - held))
    return adapter


def make_later_env(make: Callable[[], Adapter], logs: Logs) -> Adapter:
    """Make an env that writes to no log that training holds, and films nothing.

    Call this inside `kept`, since the env's constructor may overwrite them.
    """
    before = _descriptors_of(logs.held)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Overwriting existing videos")
        adapter = make()
    for descriptor in _descriptors_of(logs.held) - before:
        with open(os.devnull, "wb") as null:
            os.dup2(null.fileno(), descriptor, inheritable=False)
    for layer in adapter.layers():
        if any(kind.__name__ in _RECORDERS for kind in type(layer).__mro__):
            vars(layer).update({name: _never for name in _TRIGGERS if name in vars(layer)})
    return adapter


@contextlib.contextmanager
def kept(paths: Sequence[str]) -> Iterator[None]:
    """Put these files back afterwards."""
    with contextlib.ExitStack() as undo:
        for path in filter(os.path.isfile, paths):
            folder = undo.enter_context(tempfile.TemporaryDirectory())
            undo.callback(_put_back, path, shutil.copyfile(path, Path(folder, "copy")))
        yield


def _put_back(path: str, copy: Path) -> None:
    if not (os.path.isfile(path) and filecmp.cmp(path, copy, shallow=False)):
        shutil.copyfile(copy, path)  # in place, since training may hold it open


def _never(_: int) -> bool:
    return False


def _descriptors_of(paths: Sequence[str]) -> set[int]:
    """This process's open descriptors of these files."""
    found = set()
    for path in paths:
        for file in open_files():
            with contextlib.suppress(OSError):
                if os.path.samestat(os.fstat(file.descriptor), os.stat(path)):
                    found.add(file.descriptor)
    return found


def _paths_in(adapter: Adapter) -> Iterator[str]:
    """The attributes of an env and its wrappers that could name a file."""
    for layer in adapter.layers():
        for value in getattr(layer, "__dict__", {}).values():
            path = getattr(value, "name", None) if isinstance(value, io.IOBase) else value
            if isinstance(path, str | Path):
                yield str(path)
