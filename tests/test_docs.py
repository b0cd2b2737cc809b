"""Runs the docs' snippets, page by page and in order, and follows their links."""

import re

import pytest
from processes import ROOT
from snippets import PAGES, run_snippets, snippets

from trustclip.settings.run_config import RunConfig


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=pytest.mark.slow if page.name == "runs.md" else ())
        for page in filter(snippets, PAGES)
    ],
)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_snippets(page.name, snippets(page))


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
