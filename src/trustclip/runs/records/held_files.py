"""Writes a run's log and checkpoints while other programs hold them open.

Windows does not replace a file that is open, and a spreadsheet does not even let it be written.
The new content then waits beside it as NAME.pending, and readers find it through `newest`.
"""

import contextlib
import os
from pathlib import Path

from trustclip.checkpoints.files import newest, pending_name, write_atomically


def write_even_if_held(path: Path, content: bytes | bytearray) -> None:
    """Afterwards `newest(path)` has `content`, and a warning says so if that is not `path`."""
    pending = pending_name(path)
    if not pending.exists():
        with contextlib.suppress(PermissionError):
            return write_atomically(path, content)
    write_atomically(pending, content)
    move_into_place(path)
    newest(path)


def move_into_place(path: Path) -> None:
    """Give `path` its pending content, if it has any and the holder allows that."""
    pending = pending_name(path)
    with contextlib.suppress(OSError):
        try:
            os.replace(pending, path)
        except PermissionError:
            # Most readers allow writing. If a crash tears the file, the pending one is still whole.
            content = pending.read_bytes()
            with path.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            pending.unlink()
