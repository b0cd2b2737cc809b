"""Refuses settings that the machine's memory cannot hold, before anything is allocated."""

import psutil

from trustclip.errors import UsageError


def refuse_if_too_large(n_bytes: int, what: str, settings: str) -> None:
    if n_bytes > (available := psutil.virtual_memory().available):
        raise UsageError(
            f"{what} would need {n_bytes / 2**30:,.1f} GiB of memory, "
            f"but {available / 2**30:,.1f} GiB is available: lower {settings}"
        )
