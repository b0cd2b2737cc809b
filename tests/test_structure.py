"""What import-linter's layers do not check inside a package."""

import ast
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "src"


def imports_of(path):
    """The modules that a file may import, anywhere in it."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module
            yield from (f"{node.module}.{each.name}" for each in node.names)


def test_no_two_files_import_each_other():
    files = [path for path in SOURCE.rglob("*.py") if path.stem != "__init__"]
    imports = {
        ".".join(path.relative_to(SOURCE).with_suffix("").parts): set(imports_of(path))
        for path in files
    }
    assert "trustclip.ppo.collector" in imports["trustclip.ppo.trainer"]
    pairs = [
        (one, other) for one in imports for other in imports[one] if one in imports.get(other, ())
    ]
    assert not pairs
