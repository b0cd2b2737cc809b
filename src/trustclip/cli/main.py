"""Runs the chosen command, and turns a user's mistake into one line."""

import argparse
import contextlib
import gc
import importlib
import io
import os
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from trustclip import __version__
from trustclip.cli.parser import Parser
from trustclip.errors import UsageError, is_from_users_code, needs_traceback, printable

# Command -> (its module in this package, what it does). Only the chosen one is imported.
_COMMANDS = {
    "check": ("check", "say what will hurt learning on an env, and the cure for each"),
    "train": ("train", "train an agent, or many seeds of one, in a run folder"),
    "resume": ("train", "carry on with a run from its last checkpoint"),
    "tune": ("tune", "search for good settings, and check the winner on fresh seeds"),
    "eval": ("inspect", "play episodes and print the mean return"),
    "compare": ("compare", "play runs on the same episodes, and say which is best"),
    "explain": ("inspect", "rank the features that drive an agent's decisions"),
    "report": ("inspect", "write one self-contained HTML page about runs, or about a study"),
    "video": ("inspect", "film an agent's episodes"),
    "export": ("inspect", "write an agent as an ONNX model"),
}
# At exit, the bindings of these modules print a page about any object of theirs that is left.
_LISTS_UNCOLLECTED_OBJECTS = {"ale_py", "triton"}


def run(arguments: Sequence[str]) -> int:
    listing = "\n".join(f"  {name:<9}{about}" for name, (_, about) in _COMMANDS.items())
    parser = Parser(
        prog="trustclip",
        description=f"Fast, exact PPO.\n\ncommands:\n{listing}",
        epilog="Start with: trustclip train CartPole-v1\nEach command has its own --help.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"trustclip {__version__}")
    parser.add_argument("command", choices=_COMMANDS, metavar="COMMAND", help="one of the above")
    name = parser.parse_args(arguments[:1] or ["--help"]).command
    module, about = _COMMANDS[name]
    command = getattr(importlib.import_module(f"trustclip.cli.{module}"), f"{name}_command")
    command(Parser(prog=f"trustclip {name}", description=about, allow_abbrev=False), arguments[1:])
    return 0


def _say(label: str, message: object) -> None:
    uncoloured = re.sub(r"\x1b\[[\d;]*m", "", str(message))
    with contextlib.suppress(OSError):  # a closed pipe must not end an iteration
        print(f"{label}:", *map(printable, uncoloured.split()), file=sys.stderr)


def _show_warning(message: object, category: type[Warning], *_: Any, **__: Any) -> None:
    if not issubclass(category, DeprecationWarning | FutureWarning):  # those are for programmers
        _say("note", message)


def main() -> NoReturn:
    # Start-up makes many objects that live for good, and collecting among them is a third of it.
    gc.set_threshold(200_000)
    sys.path.append(os.getcwd())  # so that `module:Id` finds a file in the current folder
    warnings.showwarning = _show_warning
    if isinstance(sys.stdout, io.TextIOWrapper):  # a console may lack the letters of a name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = run(sys.argv[1:])
    except KeyboardInterrupt:
        status = 130
    except SystemExit as stop:
        if is_from_users_code(stop):  # a status of 0 would pass for a finished run
            raise RuntimeError(f"the env called sys.exit({stop.code!r})") from stop
        raise
    except Exception as error:
        if needs_traceback(error):
            raise
        _say("error", ". ".join([str(error), *getattr(error, "__notes__", ())]))
        status = 2 if isinstance(error, UsageError) else 1
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # Python would try again as it exits, and complain
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    if not sys.modules.keys() & _LISTS_UNCOLLECTED_OBJECTS:
        gc.freeze()  # the collections at exit would take a quarter of a short command's time
    sys.exit(status)
