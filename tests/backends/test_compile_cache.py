"""The compile cache never runs stale code. Whatever is wrong with it, the code is compiled."""

import errno
import importlib
import re
import sys
import warnings

import numba
import pytest
from numba.core.caching import IndexDataCacheFile, _CacheLocator
from processes import ROOT, python

import trustclip
from trustclip.backends.compiling import cache as compile_cache


def double(x):
    return 2 * x


def fresh():
    """As a new process would find it."""
    double.__qualname__ = "double"
    return compile_cache.keep_on_disk(numba.njit(double))


def refuse(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compile_cache, "_warned", False)


@pytest.mark.parametrize("length", [0, 40])
def test_a_truncated_file_is_written_again(tmp_path, length):
    fresh()(1)
    (path,) = tmp_path.rglob("*.nbc")
    path.write_bytes(path.read_bytes()[:length])
    second, third = fresh(), fresh()
    with warnings.catch_warnings(action="error"):
        assert (second(2), third(3)) == (4, 6)
    assert (len(second.stats.cache_hits), len(third.stats.cache_hits)) == (0, 1)


@pytest.mark.parametrize(
    ("owner", "method"), [(_CacheLocator, "ensure_cache_path"), (IndexDataCacheFile, "_save_data")]
)
def test_no_folder_or_a_failed_write_gets_one_warning(monkeypatch, owner, method):
    monkeypatch.setattr(owner, method, refuse)
    with pytest.warns(UserWarning, match="NUMBA_CACHE_DIR") as caught:
        assert (fresh()(2), fresh()(1.5)) == (4, 3.0)
    assert len(caught) == 1


def test_two_processes_that_save_at_once_each_find_their_own_code(monkeypatch):
    """One saves in the middle of the other's saving."""
    save = IndexDataCacheFile._open_for_write

    def interrupted(*arguments):
        monkeypatch.setattr(IndexDataCacheFile, "_open_for_write", save)
        fresh()(1.25)
        return save(*arguments)

    monkeypatch.setattr(IndexDataCacheFile, "_open_for_write", interrupted)
    fresh()(1)
    later = fresh()
    assert (repr(later(1.25)), repr(later(1)), len(later.stats.cache_hits)) == ("2.5", "2", 2)


def test_a_file_that_holds_other_code_is_not_used(tmp_path):
    fresh()(1)
    (whole,) = tmp_path.rglob("*.nbc")
    fresh()(1.25)
    (real,) = set(tmp_path.rglob("*.nbc")) - {whole}
    real.write_bytes(whole.read_bytes())
    assert fresh()(1.25) == 2.5


def test_a_warm_start_does_not_load_the_compiler():
    """A kernel that failed to load would be compiled again, and only the clock would tell."""
    code = """
import sys, trustclip as tc
tc.PPO("trustclip/CartPole-v1", tc.PPOConfig(n_steps=8)).learn(8)
print("numba.np.arraymath" in sys.modules)
"""
    python(code)  # fills the cache
    assert python(code).strip() == "False"


def test_a_run_without_a_cnn_neither_compiles_nor_loads_its_kernels():
    code = """
import trustclip as tc
from trustclip.backends.cpu.networks.convolution import backward, forward
from trustclip.backends.cpu.networks import adam
tc.PPO("trustclip/CartPole-v1", tc.PPOConfig(n_steps=8)).learn(8)
for module in adam, forward, backward:
    print(any(getattr(each, "overloads", None) for each in vars(module).values()
              if getattr(each, "__module__", None) == module.__name__))
"""
    assert python(code).split() == ["True", "False", "False"]


HELPER = """
from trustclip.backends.cpu.jit import inlined
from trustclip.edited.factor import FACTOR

@inlined
def scale(x):
    return FACTOR * x
"""
CALLER = """
from trustclip.backends.cpu.jit import kernel
from trustclip.edited import (
    helper,
)

@kernel
def run(x):
    return helper.scale(x)
"""


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Writes modules of `trustclip.edited`, and imports its `caller` as a new process would."""
    folder = tmp_path / "trustclip" / "edited"
    folder.mkdir(parents=True)
    monkeypatch.setattr(trustclip, "__path__", [*trustclip.__path__, str(folder.parent)])
    monkeypatch.setattr(compile_cache, "_PACKAGE", str(folder.parent))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        compile_cache._digest.cache_clear()
        compile_cache._read.cache_clear()
        vars(trustclip).pop("edited", None)
        for name in [name for name in sys.modules if name.startswith("trustclip.edited")]:
            del sys.modules[name]

    def edit(**sources):
        for name, source in sources.items():
            (folder / f"{name}.py").write_text(source)
        forget()
        importlib.invalidate_caches()
        return importlib.import_module("trustclip.edited.caller")

    yield edit
    forget()


def test_an_edit_recompiles_the_kernels_that_import_it_and_no_others(edit):
    def result_and_hits(**sources):
        run = edit(**sources).run
        return run(10), len(run.stats.cache_hits)

    assert result_and_hits(caller=CALLER, helper=HELPER, factor="FACTOR = 2") == (20, 0)
    assert result_and_hits(unrelated="FACTOR = 5") == (20, 1)
    assert result_and_hits(factor="FACTOR = 3") == (30, 0)
    assert result_and_hits(helper=HELPER.replace("* x", "+ x")) == (13, 0)


def test_the_source_imports_itself_only_in_the_way_that_the_digest_follows():
    for file in (ROOT / "src").rglob("*.py"):
        assert not re.search(r"^(from \.|import trustclip)", file.read_text("utf-8"), re.M), file


def test_bundles_of_one_name_with_their_fields_in_another_order_share_no_code(edit):
    caller = edit(
        caller="""
from trustclip.backends.cpu.loops.bundles import Bundle, compiled

def subtract(self):
    self.left -= self.right

def new(*fields):
    subtract.__qualname__ = "subtract"
    method = compiled(subtract)
    members = {"__annotations__": dict.fromkeys(fields, int), "subtract": method}
    return type("Same", (Bundle,), members)()
"""
    )
    for fields in ("left", "right"), ("right", "left"):
        bundle = caller.new(*fields)
        bundle.left, bundle.right = 5, 2
        bundle.subtract()
        assert (bundle.left, bundle.right) == (3, 2)
