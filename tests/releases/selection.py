"""A pytest plugin for the process that runs a release's tests: which run, and which may fail."""

import ast
import functools
import re
import traceback
from pathlib import Path

import pytest
from exceptions import EXPECTED_FAILURES
from private_names import REASON, skip

import trustclip as tc

TODAYS_TESTS = Path(__file__).parent.parent
INSIDE_AN_AGENT = r"\._(?:policy|trainer)\b"

# These test the repository, and not the interface.
NOT_OF_THE_INTERFACE = (
    *("test_cuda_compiles.py", "test_gpu_check.py", "test_packaging.py"),
    *("test_links_lead_somewhere", "test_every_setting_is_documented_as_its_flag_is"),
)
# These are slow, so a test of theirs that today's suite has word for word is not run twice.
LOSS_KERNELS = ("test_cpu_backend.py", "test_linear.py", "test_losses.py", "test_torch.py")


def pytest_ignore_collect(collection_path):
    return collection_path.name in NOT_OF_THE_INTERFACE or None


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    """A private name must not take a whole file's tests with it unnoticed."""
    report = yield
    if report.skipped and REASON in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"all of it was skipped: {report.longrepr}"
    return report


def pytest_collection_modifyitems(config, items):
    left_out = [item for item in items if _is_left_out(item)]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]
    for item in items:
        for start, reason in EXPECTED_FAILURES.items():
            if item.name.startswith(start):
                item.add_marker(pytest.mark.xfail(reason=reason))


def _is_left_out(item):
    name, today = item.originalname, TODAYS_TESTS / item.path.name
    if item.path.name in LOSS_KERNELS and today.exists():
        return _functions(item.path)[name] == _functions(today).get(name)
    return name in NOT_OF_THE_INTERFACE


@functools.cache
def _functions(path):
    nodes = ast.walk(ast.parse(Path(path).read_text()))
    return {node.name: ast.unparse(node) for node in nodes if isinstance(node, ast.FunctionDef)}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except (AssertionError, AttributeError, TypeError) as error:
        if needed := _private_cause(error, item):
            skip(needed)
        raise


pytest_runtest_setup = pytest_runtest_call


def _private_cause(error, item):
    """The private name that a failure comes from, or None if public behaviour has failed."""
    if isinstance(error, AssertionError):  # it may hold the output of a script of the tests
        found = re.search(rf"Skipped: {REASON} (\S+)", str(error))
        return found and found[1]
    place = traceback.extract_tb(error.__traceback__)[-1]
    if Path(place.filename).parent != item.path.parent:
        return None  # today's code has failed, or an example, or a block of the docs
    if isinstance(error, TypeError):
        found = re.search(rf"({INSIDE_AN_AGENT}[\w.]*)\(", place.line)
        return found and f"agent{found[1]}"

    owner = type(error.obj)
    if not owner.__module__.startswith("trustclip."):
        return None
    code = _functions(item.path)[item.originalname] + _functions(place.filename).get(place.name, "")
    is_inside = re.search(INSIDE_AN_AGENT, code) and owner.__name__ not in tc.__all__
    return f"{owner.__name__}.{error.name}" if error.name.startswith("_") or is_inside else None
