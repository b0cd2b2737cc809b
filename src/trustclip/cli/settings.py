"""A flag for every setting."""

import argparse
import ast
import contextlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_args

from trustclip.cli.parser import Parser
from trustclip.errors import UsageError
from trustclip.settings.run_config import RunConfig
from trustclip.settings.traits import Trait
from trustclip.settings.yaml_files import parse

_PREFIX = "setting:"  # keeps them apart from a command's own flags, such as the seed of `eval`
_MOST_SEEDS = 10_000
_PAIRS = ("env_kwargs", "groups", "fixed")


def add_config_flags(parser: Parser) -> None:
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="YAML settings; flags override them"
    )
    parser.add_argument("--section", metavar="NAME", help="of FILE, if not the env's own")
    start = parser.add_mutually_exclusive_group()
    start.add_argument(
        "--preset", default=True, metavar="NAME", help="by default, the env's own or else auto"
    )
    start.add_argument(
        "--no-preset", dest="preset", action="store_false", help="start from SB3's defaults"
    )
    parser.add_allow_import()


def add_setting_flags(
    parser: Parser,
    title: str,
    names: Iterable[str] = RunConfig.model_fields,
    defaults: bool = False,
) -> None:
    group = parser.add_argument_group(title)
    for name in names:
        if Trait.NO_FLAG in RunConfig.traits_of(name):
            continue
        field = RunConfig.model_fields[name]
        flags = ["--steps"] * (name == "n_timesteps") + ["--" + name.replace("_", "-")]
        options: dict[str, Any] = {
            "dest": _PREFIX + name,
            "default": argparse.SUPPRESS,
            "metavar": "X",
        }
        if RunConfig.traits_of(name) & (Trait.LIST | Trait.NAMES):
            options |= {
                "nargs": "*",
                "action": "extend",
                "metavar": "KEY=X" if name in _PAIRS else "X",
            }
        elif field.annotation is bool or bool in get_args(field.annotation):
            options |= {"nargs": "?", "const": "true", "metavar": "BOOL"}
            negation = "--no-" + name.replace("_", "-")
            group.add_argument(
                negation,
                dest=_PREFIX + name,
                action="store_const",
                const="false",
                default=argparse.SUPPRESS,
                help=argparse.SUPPRESS,
            )
        about = f"{field.description}" + f" (default: {field.default})" * defaults
        group.add_argument(*flags, help=about, **options)
        if "_" in name:
            group.add_argument(f"--{name}", help=argparse.SUPPRESS, **options)


def _flag_value(name: str, words: Any) -> Any:
    """Flags are read as YAML, so that they mean what they would in a file."""

    def read(word: str) -> Any:
        if word.startswith("("):  # YAML has no tuples
            with contextlib.suppress(SyntaxError, ValueError, TypeError, RecursionError):
                if isinstance(value := ast.literal_eval(word), tuple):
                    return value
        return None if word.lower() == "none" else parse(word, "--" + name.replace("_", "-"))

    if Trait.NAMES in RunConfig.traits_of(name):
        return words
    if name in _PAIRS:
        if not all("=" in word for word in words):
            raise UsageError(f"--{name.replace('_', '-')} takes words of the form KEY=VALUE")
        return {key: read(value) for key, _, value in (word.partition("=") for word in words)}
    if Trait.LIST not in RunConfig.traits_of(name):
        return read(words)
    values = [read(f"[{word}]" if re.fullmatch(r"\d+(,\s*\d+)+", word) else word) for word in words]
    whole = len(values) == 1 and isinstance(values[0], list | tuple | dict)
    return values[0] if whole else values


def typed_settings(options: argparse.Namespace) -> dict[str, Any]:
    """The settings that were given as flags."""
    return {
        name: _flag_value(name, getattr(options, _PREFIX + name))
        for name in RunConfig.model_fields
        if _PREFIX + name in options
    }


def parse_seeds(text: str) -> list[int]:
    """Such as "0-9" or "1,4,10-12"."""
    seeds: dict[int, None] = {}
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,70})(?:-(\d{1,70}))?\s*", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not 0 < span.stop - span.start <= _MOST_SEEDS - len(seeds):
            raise UsageError(
                f"--seeds takes up to {_MOST_SEEDS:,} seeds, such as 0-9 or 1,4,7, not {text!r:.80}"
            )
        seeds |= dict.fromkeys(span)
    return list(seeds)
