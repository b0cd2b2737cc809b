"""Text for the user's own console and shell."""

import re
import shlex
import sys
from pathlib import Path


def encodable(text: str) -> str:
    """`text` with escapes for what the console's encoding lacks."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def quoted(argument: str | Path) -> str:
    """One argument of a printed command."""
    word = str(argument)
    if isinstance(argument, Path) and word.startswith("-"):  # it would be read as a flag
        word = f"./{word}"
    if sys.platform != "win32":
        return shlex.quote(word)
    if re.fullmatch(r"[\w./\\:-]+", word):
        return word
    # cmd.exe knows only double quotes, and expands %NAME% even between them. A backslash
    # before a quote must be doubled.
    return "^%".join('"' + re.sub(r"(\\+)$", r"\1\1", part) + '"' for part in word.split("%"))
