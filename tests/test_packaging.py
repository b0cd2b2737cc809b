"""A built wheel, in a new virtual environment outside the checkout."""

import json
import sys
import zipfile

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
