"""The logic of `make gpu-check`, at tiny sizes, with the Triton kernels in their interpreter."""

import sys
import time

import psutil
import pytest
import torch
from processes import ROOT, output_of

pytest.importorskip("triton")
pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, run the check itself"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # the interpreter runs on NumPy
]


@pytest.fixture
def check(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setenv("THP_MEM_ALLOC_ENABLE", "0")  # or the import would set it for later tests
    import gpu_check

    return gpu_check


def test_every_candidate_tiling_is_launched_and_the_fastest_is_named(check, monkeypatch):
    from trustclip.backends.cuda import backend

    tile_for, shipped, columns = backend.tile_for, backend.TILING, set()

    def watched(width):
        columns.add(tile_for(width)["COLUMNS"])
        return tile_for(width)

    def each_faster_than_the_last(sides, *_):
        return {name: 1 / place for place, name in enumerate(sides, 1)}

    monkeypatch.setattr(backend, "tile_for", watched)
    monkeypatch.setattr(check, "median_seconds", each_faster_than_the_last)
    text = check.run_step("tiles", check.REHEARSAL)
    assert columns == {32, 64, 128}
    assert "The fastest is `Tiling(size=64, warps=4)`" in text
    assert backend.TILING is shipped


def test_a_side_with_wrong_gradients_is_never_timed(check, monkeypatch):
    monkeypatch.setattr(check.fused_loss, "ours", lambda *a: check.fused_loss.eager(*a) * 1.001)
    with pytest.raises(AssertionError, match="trustclip is off by"):
        check.run_step("fused", check.REHEARSAL)


def test_the_timing_steps_give_tables_and_name_absent_peers(check, monkeypatch):
    monkeypatch.setattr(
        check.fused_loss, "PEERS", dict.fromkeys(["TRL", "Liger"], ("absent", None))
    )
    assert "| 4 x 100 |" in check.run_step("logits", check.REHEARSAL)
    assert "| 16 x 67 | none |" in check.run_step("bandwidth", check.REHEARSAL)
    text = check.run_step("fused", check.REHEARSAL)
    assert "| three products alone |" in text
    assert "TRL is not installed. Liger is not installed." in text


def test_the_tests_it_picks_cover_the_losses_and_a_policy(check):
    plan = check.REHEARSAL._replace(tests=check.ON_A_GPU.tests)
    picked = output_of(*check.pytest_command(plan), "--collect-only", cwd=ROOT).splitlines()
    assert {line.split("::")[0] for line in picked if "::" in line} == set(check.TEST_FILES)


def test_a_step_that_hangs_is_stopped_with_its_children(check, tmp_path):
    script = f"sleep 60 & echo $! > {tmp_path}/child; wait"
    succeeded, text = check.within(0.5, "slow", ["sh", "-c", script], None)
    assert (succeeded, text) == (False, "**The step `slow` did not finish in 0.5 s.**")
    child = int((tmp_path / "child").read_text())
    time.sleep(0.2)
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE
    assert sum(check.SECONDS.values()) < 580


def test_the_page_is_written_only_from_a_gpu_and_says_what_failed(check, monkeypatch, tmp_path):
    page = tmp_path / "performance.md"
    page.write_text(before := sys.modules["reporting"].PAGE.read_text())
    monkeypatch.setattr("reporting.PAGE", page)
    within = check.within

    def stand_in(seconds, name, command, environment):
        script = "exit 1" if name == "tiles" else f'echo "{name} ran" > "$0"'
        return within(seconds, name, ["sh", "-c", script], environment)

    monkeypatch.setattr(check, "within", stand_in)
    for arguments, message in ([], "torch sees no GPU"), (["--rehearse"], "a step failed"):
        with pytest.raises(SystemExit, match=message):
            check.main(arguments)
    assert page.read_text() == before
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a card")
    with pytest.raises(SystemExit, match="a step failed"):
        check.main([])
    for expected in "On a card", "tests ran", "**The step `tiles` failed.**", "fused ran":
        assert expected in page.read_text()
