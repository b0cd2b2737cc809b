"""Finds and runs the blocks of code in a page of the docs."""

import os
import re
import sys
from pathlib import Path

import yaml
from processes import LOOPBACK, ROOT, output_of

from trustclip.settings.run_config import RunConfig

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page):
    """Set-up commands are in `shell` blocks: CI itself and the packaging test run those."""
    return re.findall(
        r"^```(python|sh|yaml)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE
    )


def run_snippets(page_name, blocks):
    """Run (language, code) pairs in order, in the working directory."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    script = {"__name__": "snippet"}
    for language, code in blocks:
        if language == "python":
            # Each of those pages is one script. Any other block must stand alone.
            names = script if page_name in ("migrating.md", "tutorial.md") else dict(script)
            exec(compile(code, page_name, "exec"), names)
        elif language == "sh":
            output_of("sh", "-ec", code, PATH=path, **LOOPBACK)
        else:
            RunConfig.checked(yaml.safe_load(code) | {"env": "CartPole-v1"})
