"""Runs each release's documented examples, as they were, against today's source."""

import hashlib
import sys
from pathlib import Path

import pytest
import yaml
from processes import output_of
from snippets import PAGES, run_snippets, snippets

HERE = Path(__file__).parent
INDEX = yaml.safe_load((HERE / "index.yml").read_text())
# Their blocks use what earlier ones wrote, so they run only as whole pages.
CHAINED = ("explaining.md", "migrating.md", "robots.md", "runs.md", "training.md", "tuning.md")
MODEL = "distilbert/distilgpt2"


def block(name):
    return name.split(".")[-2], (HERE / "blocks" / name).read_text(encoding="utf-8")


def versions(suffix):
    """Each version of a page or an example once, under the last release that had it."""
    found = {
        (Path(source).name, tuple(names)): release
        for release, sources in INDEX.items()
        for source, names in sources.items()
        if source.endswith(suffix)
    }
    return [pytest.param(*key, id=f"{release}-{key[0]}") for key, release in found.items()]


def outdated_blocks():
    """Those that today's docs have lost. `test_docs.py` runs the others."""
    todays = {each for page in PAGES for each in snippets(page)}
    pages = [version.values for version in versions(".md")]
    stored = {name for page, names in pages if page not in CHAINED for name in names}
    return sorted(name for name in stored if block(name) not in todays)


def test_the_stored_blocks_are_as_they_were():
    listed = {name for sources in INDEX.values() for names in sources.values() for name in names}
    assert listed == {path.name for path in (HERE / "blocks").iterdir()}
    for name in listed:
        assert f"-{hashlib.sha256(block(name)[1].encode()).hexdigest()[:8]}." in name


@pytest.mark.parametrize("name", outdated_blocks())
def test_a_block_that_the_docs_have_lost_still_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_snippets(name, [block(name)])


@pytest.mark.slow
@pytest.mark.parametrize(("page", "names"), versions(".md"))
def test_a_released_page_still_runs(page, names, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_snippets(page, map(block, names))


@pytest.mark.slow
@pytest.mark.parametrize(("example", "names"), versions(".py"))
def test_a_released_example_still_runs(example, names, tmp_path):
    _, code = block(*names)
    if MODEL in code:
        hub = pytest.importorskip("huggingface_hub")
        if not hub.try_to_load_from_cache(MODEL, "model.safetensors"):
            pytest.skip(f"needs `hf download {MODEL}`")
    (tmp_path / example).write_text(code, encoding="utf-8")
    # One example plays against a person, until its input ends.
    command = f'"{sys.executable}" {example} < /dev/null'
    assert output_of("sh", "-c", command, cwd=tmp_path, HF_HUB_OFFLINE="1")
