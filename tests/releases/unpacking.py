"""Takes a release's tests, examples and docs from git, and cuts the tests' ties to private code."""

import ast
import re
import shutil
import subprocess
from pathlib import Path

from exceptions import CHANGED_TEXT

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
PARTS = ("tests", "examples", "docs", "README.md", "CONTRIBUTING.md", "pyproject.toml")
PUBLIC_MODULES = (
    *("trustclip", "trustclip.envs", "trustclip.nn", "trustclip.report", "trustclip.torch"),
    "trustclip.cli.main",  # the command's entry point, which the tests call in their own process
    "trustclip.torch.kernels",  # where the fixture of all the torch tests chooses the backend
)
# The way to an agent's weights, and to that choice of backend, in the first release and today.
RENAMED = {
    "._model.policy": "._policy",
    'setattr(operators, "backend_for"': 'setattr("trustclip.torch.kernels.backend_for"',
}
_NAMED_IN_TEXT = re.compile(r"from (trustclip[\w.]*) import|^(trustclip(?:\.\w+)+)\.\w+$")


def is_in_history(release):
    command = ["git", "cat-file", "-e", f"{release}^{{commit}}"]
    has_git = shutil.which("git") is not None
    return has_git and subprocess.run(command, cwd=ROOT, capture_output=True).returncode == 0


def unpack(release, folder):
    """The release's source stays behind, so whatever runs in `folder` imports today's."""
    archive = subprocess.check_output(["git", "archive", release, *PARTS], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    listing = ["git", "ls-tree", "-r", "--name-only", f"{release}:src"]
    files = subprocess.check_output(listing, cwd=ROOT, text=True).split()
    modules = {name.removesuffix(".py").replace("/", ".") for name in files}
    for path in (folder / "tests").glob("*.py"):
        path.write_text(without_private_code(path.read_text(), modules))
    shutil.copy(HERE / "private_names.py", folder / "tests")


def without_private_code(source, modules=()):
    """`modules` are the release's own: a public package has private modules inside it."""
    for old, new in (RENAMED | CHANGED_TEXT).items():
        source = source.replace(old, new)
    statements = _PrivateUses(modules).visit(ast.parse(source)).body
    module = ast.Module([ast.parse("import private_names").body[0], *map(_guarded, statements)], [])
    return ast.unparse(module)


def _is_private(module):
    return module.split(".")[0] == "trustclip" and module not in PUBLIC_MODULES


class _PrivateUses(ast.NodeTransformer):
    def __init__(self, modules):
        self._modules = modules

    def visit_ImportFrom(self, node):
        statements = []
        for each in node.names:
            whole_name = f"{node.module}.{each.name}"
            if _is_private(whole_name if whole_name in self._modules else node.module):
                found = f"private_names.imported({node.module!r}, {each.name!r})"
                statements += ast.parse(f"{each.asname or each.name} = {found}").body
            else:
                statements.append(ast.ImportFrom(node.module, [each], node.level))
        return statements

    def visit_Constant(self, node):
        """Text can name a module too: as code for a new process, or as the target of a patch."""
        for match in _NAMED_IN_TEXT.finditer(node.value) if isinstance(node.value, str) else ():
            if _is_private(module := match[1] or match[2]):
                return ast.parse(f"private_names.skip({module!r})", mode="eval").body
        return node

    def visit_JoinedStr(self, node):
        for part in node.values:
            if isinstance(part, ast.Constant) and (call := self.visit_Constant(part)) is not part:
                return call
        return node


def _guarded(statement):
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        names = [statement.name]
    elif isinstance(statement, ast.Assign):
        parts = [part for target in statement.targets for part in ast.walk(target)]
        names = [x.id for x in parts if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)]
    else:
        return statement
    (guard,) = ast.parse(f"with private_names.defining(globals(), {names}): pass").body
    guard.body = [statement]
    return guard
