"""Each public name has a docstring, for an editor to show."""

import ast
import functools
import importlib
import inspect
import textwrap
import typing

import pytest

import trustclip as tc

MODULES = ["trustclip", *(f"trustclip.{name}" for name in ("nn", "envs", "report", "torch", "trl"))]
# Users get these from public names, and never import them.
RESULTS = {
    "agent.acting": ["AgentPlayer", "Prediction"],
    "agent.evaluation": ["Evaluation"],
    "diagnosis.comparison": ["Comparison"],
    "diagnosis.intervals": ["Estimate"],
    "explain.decision": ["Explanation"],
    "explain.ranking": ["Ranking"],
    "imitation.cloning": ["Imitation"],
    "loop.callbacks.controls": ["Controls", "Envs"],
    "loop.callbacks.rollout": ["RolloutView"],
    "losses.ppo": ["LossStats"],
    "ppo.buffer": ["Batch"],
    "torch.reduction": ["AllStats", "Stats"],
    "tuning.stages": ["Tuned"],
    "tuning.study": ["Trial"],
    "tuning.verdict": ["Verdict"],
}
NEEDS = {"trustclip.trl": "trl", "trustclip.torch": "torch", "trustclip.tuning": "optuna"}
METHODS = (property, functools.cached_property, classmethod, staticmethod)


def imported(module):
    if package := NEEDS.get(".".join(module.split(".")[:2])):
        pytest.importorskip(package)
    return importlib.import_module(module)


def undocumented(thing):
    """A method may inherit its docstring. A class may not, nor have one made from its fields."""
    if not inspect.isclass(thing):
        return [] if inspect.getdoc(thing) else [thing.__name__]
    definition = ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]
    missing = [] if ast.get_docstring(definition) else [thing.__name__]
    ours = [each for each in thing.__mro__ if each.__module__.startswith(("trustclip", __name__))]
    for owner in ours:
        for name, member in vars(owner).items():
            is_method = inspect.isfunction(member) or isinstance(member, METHODS)
            if is_method and not name.startswith("_") and not inspect.getdoc(getattr(thing, name)):
                missing.append(f"{thing.__name__}.{name}")
    return missing


@pytest.mark.parametrize("name", MODULES + [f"trustclip.{name}" for name in RESULTS])
def test_public_names_have_docstrings(name):
    module = imported(name)
    names = RESULTS.get(name.removeprefix("trustclip.")) or module.__all__
    assert [each for name in names for each in undocumented(getattr(module, name))] == []


class Bare(typing.NamedTuple):
    size: int

    @property
    def double(self):
        return 2 * self.size


class Heir(tc.Callback):
    def on_end(self, training): ...

    def helper(self): ...


def test_a_missing_docstring_is_found():
    assert undocumented(Bare) == ["Bare", "Bare.double"]
    assert undocumented(Heir) == ["Heir", "Heir.helper"]
