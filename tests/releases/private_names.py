"""Stands in for the private names that a release's tests use. It is copied beside those tests.

Private code changes freely, so a test that uses any is skipped, at the moment when it does.
"""

import contextlib
import importlib
import re
from pathlib import Path

import pytest

import trustclip

REASON = "it needs the private"
# Tests of public behaviour use these to read results or to make inputs. Each is looked up by its
# name, in whichever of today's modules defines it.
TOOLS = (
    *("read_checkpoint", "read_config", "read_mapping", "read_metrics", "derived_seed"),
    *("BEST", "ENVS", "LOG_PROB", "OPERANDS", "RunConfig", "UsageError", "WorkerDiedError"),
)


def skip(name):
    pytest.skip(f"{REASON} {name}")


class Private:
    """It can be imported and passed around. Any other use of it skips the test."""

    def __init__(self, name):
        vars(self)["_name"] = name

    def _skip(self, *arguments, **options):
        skip(self._name)

    __call__ = __eq__ = __getitem__ = __iter__ = __mro_entries__ = __setattr__ = _skip
    __hash__ = object.__hash__

    def __getattr__(self, attribute):
        if attribute.startswith("__"):  # pytest asks every name in a module for these
            raise AttributeError(attribute)
        self._skip()


def imported(module, name):
    """What `from module import name` gives a release's test, if `module` is private."""
    if name in TOOLS:
        package = Path(trustclip.__file__).parent
        definition = re.compile(rf"^(def |class |[A-Z_, ]*)\b{name}\b", re.MULTILINE)
        for path in sorted(package.rglob("*.py")):
            if definition.search(path.read_text()):
                home = path.relative_to(package.parent).with_suffix("")
                return getattr(importlib.import_module(".".join(home.parts)), name)
    return Private(f"{module}.{name}")


@contextlib.contextmanager
def defining(namespace, names):
    """Surrounds a top-level definition, so that one which needs private code spares its file."""
    try:
        yield
        # Pytest would read a private list of parameters only later, and then skip the whole file.
        for name in names:
            for mark in getattr(namespace[name], "pytestmark", ()) if _is_test(name) else ():
                for argument in mark.args:
                    if isinstance(argument, Private):
                        argument._skip()
    except pytest.skip.Exception as error:
        if not error.msg.startswith(REASON):
            raise
        needed = error.msg.removeprefix(REASON).strip()
        for name in names:
            namespace[name] = (lambda: skip(needed)) if _is_test(name) else Private(needed)


def _is_test(name):
    return name.startswith("test_")
