"""Reads YAML that people wrote, with a one-line error for anything doubtful."""

import re
from pathlib import Path
from typing import Any

import yaml

from trustclip.errors import UsageError

MAX_BYTES, MAX_DEPTH, MAX_VALUES, MAX_CHARACTERS = 2**18, 16, 100_000, 2**20


class _Loader(yaml.SafeLoader):
    """A safe loader of our own, so that what is added below does not change PyYAML's."""


class _Dumper(yaml.SafeDumper):
    """A safe dumper that quotes what `_Loader` would read as a number."""


# PyYAML follows YAML 1.1, in which 1e-3 is text. People mean a number, as in YAML 1.2.
_EXPONENT = re.compile(r"^[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$")
yaml.add_implicit_resolver(
    "tag:yaml.org,2002:float", _EXPONENT, list("-+.0123456789"), _Loader, _Dumper
)


def _tuple(loader: _Loader, node: Any) -> tuple[Any, ...]:
    return tuple(loader.construct_sequence(node, deep=True))


def _ordered_dict(loader: _Loader, node: Any) -> dict[str, Any]:
    """RL Zoo saves its settings as a call of `OrderedDict` on pairs. Nothing is called here."""
    match loader.construct_sequence(node, deep=True):
        case [list(pairs)] if all(map(_is_named_pair, pairs)) and len(dict(pairs)) == len(pairs):
            return dict(pairs)
    problem = "an OrderedDict must hold a list of [name, value], with each name once"
    raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _is_named_pair(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2 and isinstance(value[0], str)


def _activation(loader: _Loader, name: str, node: Any) -> str:
    """One of torch's activation classes, as Zoo's own files spell it. Nothing is imported."""
    return f"nn.{name}"


_PYTHON = "tag:yaml.org,2002:python/"
_Loader.add_constructor(_PYTHON + "tuple", _tuple)
_Loader.add_constructor(_PYTHON + "object/apply:collections.OrderedDict", _ordered_dict)
_Loader.add_multi_constructor(_PYTHON + "name:torch.nn.modules.activation.", _activation)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)  # stays text


def dump(values: dict[str, Any]) -> bytes:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True).encode()


def load(text: str | bytes) -> Any:
    """For our own files. `parse` first bounds the size, which takes as long again."""
    loader = _Loader(text)
    _check_keys(root := loader.get_single_node())
    return root and loader.construct_document(root)


def parse(text: str | bytes, origin: str) -> Any:
    try:
        _check_size(text)
        return load(text)
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or error
        if mark and "\xa0" in mark.buffer:
            problem = (
                f"{problem}; the text has no-break spaces, which YAML does not take for spaces"
            )
        raise UsageError(f"{origin}{place}: {problem}") from error


def _check_size(text: str | bytes) -> None:
    """Measure the text as it will be with its aliases expanded, and stop as soon as it is large."""
    n_values = n_characters = 0
    unfinished: list[tuple[str | None, int, int]] = []
    sizes: dict[str | None, tuple[int, int]] = {}
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, *_ in unfinished):
                raise yaml.YAMLError(f"*{event.anchor} stands inside itself")
            more_values, more_characters = sizes.get(event.anchor, (0, 0))
            n_values, n_characters = n_values + more_values, n_characters + more_characters
        elif isinstance(event, yaml.NodeEvent):
            unfinished.append((event.anchor, n_values, n_characters))
            n_values, n_characters = n_values + 1, n_characters + len(getattr(event, "value", ""))
        if isinstance(event, yaml.ScalarEvent | yaml.CollectionEndEvent):
            anchor, values_before, characters_before = unfinished.pop()
            sizes[anchor] = n_values - values_before, n_characters - characters_before
        if len(unfinished) > MAX_DEPTH:
            raise yaml.YAMLError(f"nested more than {MAX_DEPTH} levels deep")
        if n_values > MAX_VALUES or n_characters > MAX_CHARACTERS:
            raise yaml.YAMLError(
                f"expands to more than {MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters"
            )


def _check_keys(root: yaml.Node | None) -> None:
    """Refuse a repeated key, which would silently win."""
    pending = [root]
    while pending:
        node = pending.pop()
        if isinstance(node, yaml.SequenceNode):
            pending += node.value
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                if not isinstance(key, yaml.ScalarNode) or key.value in seen:
                    problem = (
                        f"{key.value!r} is given twice"
                        if key.id == "scalar"
                        else "a key must be a name"
                    )
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
                pending.append(value)


def read_mapping(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        text = file.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise UsageError(f"{path} is larger than {MAX_BYTES // 1024} KiB, the limit for a config")
    values = parse(text, str(path))
    if not isinstance(values, dict | None):
        raise UsageError(f"{path} must hold lines of the form 'name: value'")
    return values or {}
