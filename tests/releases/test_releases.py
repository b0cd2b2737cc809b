"""CI's part of the releases' own tests, and a test of the harness that runs them."""

import re
import shutil

import pytest
from running import run_tests
from unpacking import HERE, is_in_history, unpack, without_private_code

# Release -> its files on what users' envs, settings and stored agents meet.
IN_CI = {
    "90d8afd": ("agent", "config", "rollouts", "spaces"),
    "422119d": ("acting", "migrations", "runs"),
}
# Parts of the names of those tests that take seconds. `make test-releases` runs them too.
TOO_LONG = (
    *("learn", "solves", "whatever_the_threads", "memory_is_flat", "taxi", "masks_are_found"),
    *("seeds", "study", "tensorboard"),
)


@pytest.mark.parametrize("release", IN_CI)
def test_a_releases_own_tests_still_pass(release, tmp_path):
    if not is_in_history(release):
        pytest.skip(f"{release} is not in this checkout's git history")
    unpack(release, tmp_path)
    chosen = [f"tests/test_{name}.py" for name in IN_CI[release]]
    quick = " and ".join(f"not {name}" for name in TOO_LONG)
    finished = run_tests(
        tmp_path, "-q", "-rs", "-k", quick, *chosen, capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    # If a tool of theirs were renamed, tests would turn into skips, and nothing would fail.
    counts = {kind: int(n) for n, kind in re.findall(r"(\d+) (passed|skipped)", finished.stdout)}
    assert counts["passed"] > counts.get("skipped", 0), finished.stdout


OLD_TESTS = """
import pytest
import trustclip as tc
from trustclip.gone import CASES, Base, helper, read_metrics

SIZES = [len(case) for case in CASES]

class Derived(Base): ...

def test_passed_public(): assert tc.PPOConfig().n_steps == 2048
def test_passed_moved_tool(): assert read_metrics.__module__.startswith("trustclip.")

def test_skipped_function():
    with pytest.raises(Exception):
        helper()
def test_skipped_constant(): assert SIZES == [1]
def test_skipped_class(): Derived()
@pytest.mark.parametrize("case", CASES)
def test_skipped_parameters(case): ...
def test_skipped_patch(monkeypatch): monkeypatch.setattr("trustclip.gone.helper", None)
def test_skipped_attribute(): tc.PPO("CartPole-v1")._gone
def test_skipped_inner_attribute(): tc.PPO("CartPole-v1")._trainer.gone

def test_failed_result(): assert tc.PPOConfig().n_steps == 1
def test_failed_name(): tc.gone
def test_failed_import(): from trustclip.envs import gone
def test_failed_method(): tc.PPO("CartPole-v1").gone(tc.PPO("CartPole-v1")._trainer)
def test_failed_argument(): tc.PPO("CartPole-v1", gone=1)
"""


def test_private_code_skips_one_test_and_a_public_break_fails(tmp_path):
    (tmp_path / "test_old.py").write_text(without_private_code(OLD_TESTS))
    shutil.copy(HERE / "private_names.py", tmp_path)
    output = run_tests(tmp_path, "-v", capture_output=True, text=True).stdout
    outcomes = dict(re.findall(r"^test_old.py::(\w+) ([A-Z]+)", output, re.MULTILINE))
    names = re.findall(r"def (test_\w+)", OLD_TESTS)
    assert outcomes == {name: name.split("_")[1].upper() for name in names}, output
