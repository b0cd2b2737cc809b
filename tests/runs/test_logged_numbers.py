"""Named numbers on their way to the CSV, TensorBoard and the report."""

import csv
import math

import numpy as np
import pytest
from toy_envs import Counter

import trustclip as tc
from trustclip.envs.stepping.numbers import Numbers
from trustclip.ppo.trainer import Trainer
from trustclip.report import write_report

TINY = {"n_steps": 8, "batch_size": 8, "n_epochs": 1, "progress": False, "preset": False}
AWKWARD = ["=1+1", "-2", "@x", " =3", "'quoted", 'a,"b"', "<script>x</script>", "$\\frac$", "実験"]


@pytest.fixture
def adding(monkeypatch):
    """Has the trainer call a function with itself and its collector, before each rollout."""
    collect = Trainer._collect

    def install(add):
        def collect_and_add(trainer, collector):
            add(trainer, collector)
            return collect(trainer, collector)

        monkeypatch.setattr(Trainer, "_collect", collect_and_add)

    return install


def test_means_are_weighted_and_counts_are_summed_over_the_parts():
    first, second = Numbers(), Numbers()
    first.average("mean", 1.0, weight=3)
    first.average("mean", math.nan)
    second.average("mean", 5.0)
    first.count("count", 2)
    second.count("count")
    second.count("line\nbreak", 0)
    results = Numbers.pooled([first, second]).results()
    assert results == {"mean": 2.0, "count": 3, "line\\nbreak": 0}


def run_with_late_names(folder, adding, **settings):
    def add(trainer, collector):
        iteration = trainer.progress.iteration + 1
        trainer.learner.numbers.count("always", iteration)
        if iteration == 2:
            collector.envs.driver.numbers.average("env/once", 0.5)
        for name in AWKWARD * (iteration >= 3):
            trainer.learner.numbers.average(name, -iteration)

    adding(add)
    run = tc.train(Counter, steps=24, eval_every=8, out=folder, **TINY, **settings)
    return run.resume(Counter, steps=32)


def test_late_names_reach_the_log_as_text(tmp_path, adding):
    metrics = run_with_late_names(tmp_path, adding).metrics
    assert metrics["always"].tolist() == [1, 2, 3, 4]
    assert np.isfinite(metrics["eval_return"]).all()
    np.testing.assert_equal(metrics["env/once"], [np.nan, 0.5, np.nan, np.nan])
    for name in AWKWARD:
        np.testing.assert_equal(metrics[name], [np.nan, np.nan, -3, -4])
    with (tmp_path / "metrics.csv").open(encoding="utf-8") as file:
        assert not any(name.lstrip()[0] in "=+-@" for name in next(csv.reader(file)))


@pytest.mark.slow
def test_late_names_reach_tensorboard_and_the_report_as_text(tmp_path, adding):
    run = run_with_late_names(tmp_path, adding, tensorboard=True)
    page = write_report(run).read_text(encoding="utf-8")
    assert "<figcaption>&lt;script&gt;x&lt;/script&gt;</figcaption>" in page
    assert "<script>x" not in page

    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in board.Tensors("env/once")] == [16]


@pytest.mark.parametrize(
    ("names", "message"),
    [(["steps"], "uses itself"), (list(map(str, range(1001))), "past 1,000 names")],
)
def test_names_that_would_spoil_the_log_are_refused(tmp_path, adding, names, message):
    adding(lambda trainer, _: [trainer.learner.numbers.count(name) for name in names])
    with pytest.raises(ValueError, match=message):
        tc.train(Counter, steps=8, out=tmp_path, **TINY)
