"""Paths that stay right when an env changes the working directory, or jobs start together."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from os import PathLike
from pathlib import Path


class Anchored:
    """A path that keeps its meaning. Make it before any code of the user's runs.

    It reads as it was given while the working directory stays, and as an absolute path after that.
    """

    def __init__(self, path: str | PathLike[str]) -> None:
        self._given = Path(path)
        self._absolute = self._given.absolute()

    def __fspath__(self) -> str:
        with contextlib.suppress(FileNotFoundError):  # an env may delete the folder that it went to
            if self._given.absolute() == self._absolute:
                return str(self._given)
        return str(self._absolute)

    __str__ = __fspath__


@contextlib.contextmanager
def new_folder(parent: PathLike[str], name: str) -> Iterator[Anchored]:
    """Make the first folder NAME-N that is not there. It is removed if nothing is written to it."""
    stem = re.sub(r"[^\w.-]+", "-", name).strip("-")
    had_parent = Path(parent).exists()
    for number in itertools.count(1):
        Path(parent).mkdir(exist_ok=True)
        folder = Anchored(Path(parent, f"{stem}-{number}"))
        with contextlib.suppress(FileExistsError, FileNotFoundError):  # another job was faster
            Path(folder).mkdir()  # of all who try at once, only one succeeds
            break
    try:
        yield folder
    finally:
        with contextlib.suppress(OSError):
            Path(folder).rmdir()
            if not had_parent:
                Path(parent).rmdir()
