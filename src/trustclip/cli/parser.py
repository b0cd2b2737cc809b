"""The parser that every command fills, and the flags that several of them have."""

import argparse
import difflib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from trustclip.errors import UsageError


class Parser(argparse.ArgumentParser):
    """Raises a mistake as one line, where argparse would print its usage and exit."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")

    def parse_all(self, arguments: Sequence[str]) -> argparse.Namespace:
        options, unknown = self.parse_known_args(arguments)
        for word in unknown[:1]:
            near = difflib.get_close_matches(
                word.partition("=")[0], self._option_string_actions, 1, 0.7
            )
            hint = f"; the nearest is {near[0]}" if near and word.startswith("-") else ""
            self.error(f"unknown argument {word}{hint}")
        return options

    def add_run(self, about: str = "a run folder or a checkpoint", **options: Any) -> None:
        self.add_argument("run", metavar="RUN", type=Path, help=about, **options)
        self.add_allow_import()

    def add_allow_import(self) -> None:
        self.add_argument(
            "--allow-import", action="store_true", help="import the Python modules that files name"
        )

    def add_no_vec_normalize(self) -> None:
        self.add_argument(
            "--no-vec-normalize", dest="vec_normalize", action="store_false", default=None,
            help="for an SB3 .zip: its VecNormalize did not normalise observations",
        )  # fmt: skip
