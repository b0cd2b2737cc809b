"""The docs' way from a run to a C program, which must then act as the agent does."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from processes import ROOT

import trustclip as tc

pytest.importorskip("emx_onnx_cgen")


def block(language, holding):
    page = (ROOT / "docs" / "robots.md").read_text()
    blocks = re.findall(rf"^```{language}\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    (code,) = [each for each in blocks if holding in each]
    return code


@pytest.mark.slow
def test_the_c_program_gives_the_agents_actions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    exec(block("python", "class Sliders"), {"__name__": "snippet"})
    agent = tc.PPO.load("runs/sliders")
    agent.export("policy.onnx")
    Path("main.c").write_text(block("c", "main"))
    subprocess.run(["sh", "-ec", block("shell", "emx_onnx_cgen")], check=True)

    observations = np.random.default_rng(0).normal(0, 5, (100, 2)).astype(np.float32)
    text = "\n".join(f"{x:.9g} {y:.9g}" for x, y in observations)
    printed = subprocess.check_output("./controller", input=text, text=True)
    expected = agent.predict_batch({"policy": observations}).actions
    np.testing.assert_allclose(np.loadtxt(printed.splitlines()), expected, rtol=1e-5, atol=1e-5)
    assert np.mean(np.sign(expected) == -np.sign(observations)) > 0.8  # it has learned the task
    assert "malloc(" not in Path("policy.c").read_text()
