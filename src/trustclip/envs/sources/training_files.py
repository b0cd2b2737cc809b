"""Keeps the files that training's envs wrote from the envs that are made later.

An env function that starts a log, as `Monitor(env, "log")` does, starts it again whenever it is
called. So while a later env is made or played, `open` notes each file that is about to be
overwritten, and the file is put back afterwards. The env sees its own writes in the meantime.
"""

import builtins
import contextlib
import io
import os
import shutil
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import filelock

from trustclip.envs.adapters.base import Adapter

# Video recorders write through another process. These attributes tell them when to.
_TRIGGERS = ("episode_trigger", "step_trigger", "record_video_trigger")
_RECORDERS = ("RecordVideo", "VecVideoRecorder")


@dataclass
class TrainingFiles:
    """The files of one env function."""

    exist: bool = False
    """Whether training has made its envs. Until then there is nothing to keep."""
    logs: set[Path] = field(default_factory=set)
    """Files that the function starts anew. What later envs append to them is dropped too."""

    @contextlib.contextmanager
    def kept(self, lock: Path | None = None) -> Iterator[None]:
        """Processes that may overwrite the same file take turns through `lock`."""
        if not self.exist:
            yield
            return
        with contextlib.ExitStack() as undo:
            for module in builtins, io:
                undo.callback(setattr, module, "open", module.open)
            vars(builtins)["open"] = vars(io)["open"] = _Opener(self.logs, undo, lock)
            yield

    def make_later_env(self, make: Callable[[], Adapter], lock: Path | None) -> Adapter:
        with self.kept(lock), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Overwriting existing videos")
            adapter = make()
        for layer in adapter.layers():
            if any(kind.__name__ in _RECORDERS for kind in type(layer).__mro__):
                vars(layer).update({name: _never for name in _TRIGGERS if name in vars(layer)})
        return adapter


def _never(_: int) -> bool:
    return False


class _Opener:
    """Stands in for `open` in one thread, until `undo` unwinds and puts the files back."""

    def __init__(self, logs: set[Path], undo: contextlib.ExitStack, lock: Path | None) -> None:
        self._logs, self._undo, self._lock = logs, undo, lock
        self._open: Callable[..., IO[Any]] = builtins.open
        self._thread: int | None = threading.get_ident()
        self._copies: dict[Path, Path | None] = {}
        """None for a file that did not exist."""
        self._handles: dict[Path, list[IO[Any]]] = {}
        self._folder: Path | None = None
        undo.callback(self._retire)

    def __call__(self, file: Any, mode: str = "r", *arguments: Any, **keywords: Any) -> IO[Any]:
        writes = isinstance(file, str | os.PathLike) and ("w" in mode or "a" in mode)
        if not writes or threading.get_ident() != self._thread:
            return self._open(file, mode, *arguments, **keywords)
        path = Path(file).resolve()
        if path not in self._copies:
            self._copies[path] = self._copy_aside(path) if path.is_file() else None
        if "w" in mode and (copy := self._copies[path]) and copy.stat().st_size:
            self._logs.add(path)  # an empty one may be a temporary file that was just created
        handle = self._open(file, mode, *arguments, **keywords)
        still_open = [each for each in self._handles.get(path, ()) if not each.closed]
        self._handles[path] = [*still_open, handle]
        return handle

    def _copy_aside(self, path: Path) -> Path:
        with self._unwatched():
            if self._folder is None:
                if self._lock:
                    self._undo.enter_context(filelock.FileLock(self._lock))
                self._folder = Path(self._undo.enter_context(tempfile.TemporaryDirectory()))
            copy = shutil.copyfile(path, self._folder / str(len(self._copies)))
        self._undo.callback(self._put_back, path, copy)
        return copy

    def _put_back(self, path: Path, copy: Path) -> None:
        self._retire()
        still_open = [each for each in self._handles.get(path, ()) if not each.closed]
        for handle in still_open:
            _detach(handle, path)
        if still_open or path in self._logs:
            shutil.copyfile(copy, path)  # in place, since training may hold it open

    def _retire(self) -> None:
        """A module that was imported meanwhile may have kept this as its `open`."""
        self._thread = None

    @contextlib.contextmanager
    def _unwatched(self) -> Iterator[None]:
        thread, self._thread = self._thread, None
        try:
            yield
        finally:
            self._thread = thread


def _detach(handle: IO[Any], path: Path) -> None:
    """From here on, the handle reads and writes a nameless copy of its file."""
    handle.flush()
    with tempfile.TemporaryFile(buffering=0) as private, path.open("rb") as shared:
        shutil.copyfileobj(shared, private)
        private.seek(os.lseek(handle.fileno(), 0, os.SEEK_CUR))
        os.dup2(private.fileno(), handle.fileno(), inheritable=False)
