"""The host's limit on threads, and its streams."""

import sys

import pytest
from numba.core import config
from processes import python
from toy_envs import Reaching

import trustclip as tc
from trustclip.backends.cpu import threads
from trustclip.envs.adapters import envpool

TINY = {"steps": 16, "n_steps": 8, "batch_size": 8, "n_epochs": 1, "eval_episodes": 1}

# Each of these would take every core.
THREADS = """
import threading, joblib, numpy as np, trustclip as tc
from numba.core import config
from trustclip.backends.compiling import pool as compile_pool
from trustclip.backends.cpu.threads import thread_count
from trustclip.envs.sources.source import usable_cores
from trustclip.runs.parallel import as_finished

large = tc.PPOConfig(n_envs=256, n_steps=16, batch_size=4096, n_epochs=1)
tc.PPO("trustclip/CartPole-v1", large).learn(4096)
tc.CrossEntropyLoss().forward(np.zeros((512, 4096), np.float32), np.zeros(512, np.int64))
joblib._parallel_backends.cpu_count = lambda **_: 8
print(threading.active_count(), compile_pool._can_start_python(), usable_cores())
print(*dict(as_finished(lambda _: thread_count(), [0], 2)).values())
"""


def test_one_openmp_thread_means_one_busy_thread():
    output = python(THREADS, OMP_NUM_THREADS="1", NUMBA_NUM_THREADS=None)
    assert output == "1 False 1\n1\n"


@pytest.mark.parametrize(
    ("omp", "numba", "expected"),
    [
        ("2", None, 2),
        ("3,1", None, 3),
        ("64", None, 8),
        ("1", "8", 8),
        ("", None, 8),
        ("0", None, 8),
    ],
)
def test_numbas_own_variable_wins_and_nonsense_is_no_limit(monkeypatch, omp, numba, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", omp)
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    if numba:
        monkeypatch.setenv("NUMBA_NUM_THREADS", numba)
    monkeypatch.setattr(config, "NUMBA_NUM_THREADS", 8)
    monkeypatch.setattr(threads, "OPENMP_LIMIT", threads._openmp_limit())
    assert threads.thread_count() == expected


@pytest.mark.parametrize(("kwargs", "expected"), [({}, 1), ({"num_threads": 3}, 3)])
def test_a_pool_follows_the_limit_unless_it_is_given_a_number(monkeypatch, kwargs, expected):
    pytest.importorskip("envpool")
    monkeypatch.setattr(envpool, "OPENMP_LIMIT", 1)
    pool = envpool.UnseededPool("CartPole-v1", 4, kwargs).seeded(0)
    assert pool.spec.config.num_threads == expected


class BareStream:
    """As Isaac Sim installs."""

    text = ""

    def write(self, text):
        self.text += text

    def flush(self):
        pass


@pytest.mark.parametrize("more", [{}, {"n_workers": 1}, {"seeds": [0], "jobs": 1}])
@pytest.mark.parametrize("make_stream", [BareStream, lambda: None], ids=["bare", "none"])
def test_streams_need_only_write_and_flush(tmp_path, monkeypatch, make_stream, more):
    monkeypatch.setattr(sys, "stdout", stream := make_stream())
    monkeypatch.setattr(sys, "stderr", make_stream())
    run = tc.train(Reaching, out=tmp_path, preset=False, **TINY, **more)
    assert tc.PPO.load(run.folder / ("seed-0" if "seeds" in more else "")).steps == 16
    assert stream is None or "finished at 16 steps" in stream.text
