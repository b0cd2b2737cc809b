"""Whatever is wrong with the compile cache, the code is compiled and runs."""

import errno
import warnings

import numba
import pytest
from numba.core.caching import IndexDataCacheFile, _CacheLocator
from processes import python

from trustclip.backends import compile_cache


def double(x):
    return 2 * x


def fresh():
    """As a new process would find it."""
    return compile_cache.keep_on_disk(numba.njit(double))


def refuse(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compile_cache, "_warned", False)


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("length", [0, 40])
def test_a_truncated_file_is_written_again(tmp_path, suffix, length):
    fresh()(1)
    (path,) = tmp_path.rglob(f"*.{suffix}")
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


def test_a_failed_write_does_not_leave_the_index_naming_other_code(tmp_path, monkeypatch):
    fresh()(1)
    next(tmp_path.rglob("*.nbi")).unlink()
    with monkeypatch.context() as patch:
        patch.setattr(IndexDataCacheFile, "_save_data", refuse)
        with pytest.warns(UserWarning, match="No space left"):
            fresh()(1.25)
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
