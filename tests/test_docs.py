"""Runs the docs' snippets, page by page and in order, and follows their links."""

import os
import re
import sys
from pathlib import Path

import pytest
import yaml
from processes import ROOT, output_of

from trustclip.settings.config import RunConfig

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page):
    """Set-up commands are in `shell` blocks: CI itself and the packaging test run those."""
    return re.findall(
        r"^```(python|sh|yaml)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE
    )


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=pytest.mark.slow if page.name == "runs.md" else ())
        for page in filter(snippets, PAGES)
    ],
)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    script = {"__name__": "snippet"}
    for language, code in snippets(page):
        if language == "python":
            # That page is one script. Any other block must stand alone.
            names = script if page.name == "migrating.md" else dict(script)
            exec(compile(code, page.name, "exec"), names)
        elif language == "sh":
            output_of("sh", "-ec", code, PATH=path, GLOO_SOCKET_IFNAME="lo")
        else:
            RunConfig.checked(yaml.safe_load(code) | {"env": "CartPole-v1"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_every_setting_is_documented_as_its_flag_is():
    text = (ROOT / "docs" / "training.md").read_text()
    documented = dict(re.findall(r"^\| `(\w+)` \| .* \| (.*) \|$", text, re.MULTILINE))
    assert documented == {
        name: field.description for name, field in RunConfig.model_fields.items() if name != "env"
    }
