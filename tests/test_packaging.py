"""A built wheel, in a new virtual environment outside the checkout, and what pip may pick."""

import json
import sys
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement
from processes import ROOT, output_of, run

import trustclip as tc


def test_the_wheel_trains_and_evaluates_without_torch(tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    output_of(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    shipped = ["py.typed", "settings/presets.yml", "report/runs.html"]
    assert {f"trustclip/{name}" for name in shipped} < set(zipfile.ZipFile(wheel).namelist())

    python, command = tmp_path / "env" / "bin" / "python", tmp_path / "env" / "bin" / "trustclip"
    output_of(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    output_of(*pip, "--python", python, "install", "--no-compile", wheel)
    assert "No module named 'torch'" in run(python, "-c", "import torch").stderr
    assert output_of(command, "--version").strip() == f"trustclip {tc.__version__}"
    assert "compiling" in output_of(command, "train", "CartPole-v1", "--out", "run", cwd=tmp_path)
    assert (
        json.loads(output_of(command, "eval", "run", "--json", cwd=tmp_path))["mean_return"] >= 475
    )


@pytest.mark.parametrize(
    ("system", "machine", "n_allowed"),
    [
        ("darwin", "x86_64", 1),
        ("darwin", "arm64", 2),
        ("linux", "x86_64", 2),
        ("win32", "AMD64", 2),
    ],
)
def test_only_an_intel_mac_is_held_to_the_last_numba_with_a_wheel_for_it(
    system, machine, n_allowed
):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    candidates = {"numba": ["0.62.1", "0.63.0"], "llvmlite": ["0.45.1", "0.46.0"]}
    allowed, host = dict(candidates), {"sys_platform": system, "platform_machine": machine}
    for each in map(Requirement, project["dependencies"]):
        if each.name in allowed and (not each.marker or each.marker.evaluate(host)):
            allowed[each.name] = [*each.specifier.filter(allowed[each.name])]
    assert allowed == {name: versions[:n_allowed] for name, versions in candidates.items()}
