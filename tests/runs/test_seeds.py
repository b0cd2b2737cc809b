"""Many seeds at once."""

import signal

import numpy as np
import pytest
import scipy.stats
from processes import TRUSTCLIP, assert_same_run, output_of, run, started, wait_for_rows

from trustclip.cli import main
from trustclip.cli.settings import parse_seeds
from trustclip.runs.records.logs import read_metrics
from trustclip.runs.seeds import interquartile_mean

BRIEF = ["--steps", "1024", "--eval-episodes", "2"]


def test_the_interquartile_mean_and_its_interval_match_scipys():
    scores = np.random.default_rng(1).exponential(size=30)
    mean, *interval = interquartile_mean(scores)
    trimmed = lambda x, axis=0: scipy.stats.trim_mean(x, 0.25, axis)  # noqa: E731
    expected = scipy.stats.bootstrap(
        [scores], trimmed, method="percentile", rng=0
    ).confidence_interval
    assert mean == pytest.approx(trimmed(scores))
    assert interval == pytest.approx(expected, rel=0.03)
    assert parse_seeds("0-2, 7,1") == [0, 1, 2, 7]


@pytest.mark.parametrize("backend", ["loky", pytest.param("ray", marks=pytest.mark.slow)])
def test_each_seed_equals_its_own_run(tmp_path, backend):
    flags = ["--seeds", "0-2", "--backend", backend, "--out", tmp_path / "all"]
    # Ray makes a cluster of its own, on the loopback address. Without a cluster file in HOME it
    # would ask the clouds' metadata services where it runs, even with usage statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("max_workers: 0")
    local = {
        "HOME": str(tmp_path),
        "RAY_ADDRESS": "local",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    assert "interquartile mean of 3 seeds" in output_of(
        *TRUSTCLIP, "train", "CartPole-v1", *BRIEF, *flags, **local
    )
    main.run(["train", "CartPole-v1", *BRIEF, "--seed", "2", "--out", str(tmp_path / "alone")])
    assert_same_run(tmp_path / "all" / "seed-2", tmp_path / "alone")


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["raise", "die"])
def test_one_failed_seed_loses_no_other_and_resume_finishes_it(tmp_path, fault):
    (marker := tmp_path / "marker").touch()
    flags = ["--env-kwargs", f"marker={marker}", f"fault={fault}", "--seeds", "0-2", "--jobs", "2"]
    flags.append("--no-preset")
    failed = run(
        *TRUSTCLIP, "train", "toy_envs:FaultyIfMarked-v0", *BRIEF, *flags, "--out", tmp_path / "all"
    )
    assert failed.returncode == 1
    assert all(
        text in failed.stdout for text in ("seed 1 failed", "mean of 2 seeds", "trustclip resume")
    )
    finished = (tmp_path / "all" / "seed-2" / "metrics.csv").read_bytes()
    marker.unlink()
    assert main.run(["resume", str(tmp_path / "all"), "--allow-import", "--jobs", "1"]) == 0
    assert read_metrics(tmp_path / "all" / "seed-1")["steps"][-1] >= 1024
    assert (tmp_path / "all" / "seed-2" / "metrics.csv").read_bytes() == finished


@pytest.mark.parametrize("jobs", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_sigterm_saves_the_running_seeds_and_starts_no_more(tmp_path, jobs):
    flags = ["--steps", "1e8", "--seeds", "0-3", "--jobs", jobs, "--out", tmp_path]
    with started(*TRUSTCLIP, "train", "CartPole-v1", *flags) as process:
        wait_for_rows(tmp_path / "seed-0", 2, process)
        process.send_signal(signal.SIGTERM)
        output = process.communicate(timeout=60)[0]
    assert process.returncode == 130
    assert (
        f"seed 0 interrupted at {read_metrics(tmp_path / 'seed-0')['steps'][-1]:,.0f} steps"
        in output
    )
    assert not (tmp_path / "seed-3").exists()
