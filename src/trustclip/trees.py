"""The one walk over nested dicts and lists, for everything that is stored as JSON or YAML.

Settings, an env's state and a checkpoint each say only what stands for a value that those formats
lack, such as `{"$tuple": [...]}` for a tuple.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

Keys: TypeAlias = tuple[Any, ...]
"""The keys and indices that lead from a tree's root to one of its values."""


def encode(tree: Any, stand_in: Callable[[Any, Keys], Any], keys: Keys = ()) -> Any:
    """A copy with `stand_in(value, keys)` in each value's place, from the root down."""
    tree = stand_in(tree, keys)
    if isinstance(tree, dict):
        return {key: encode(each, stand_in, (*keys, key)) for key, each in tree.items()}
    if isinstance(tree, list):
        return [encode(each, stand_in, (*keys, index)) for index, each in enumerate(tree)]
    return tree


def decode(tree: Any, original: Callable[[dict[Any, Any]], Any]) -> Any:
    """A copy with `original(each)` in each dict's place, from the leaves up."""
    if isinstance(tree, dict):
        return original({key: decode(each, original) for key, each in tree.items()})
    return [decode(each, original) for each in tree] if isinstance(tree, list) else tree


def leaves(tree: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Each value that is not a dict, a list or a tuple, with its keys."""
    if isinstance(tree, dict | list | tuple):
        for key, each in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from leaves(each, (*keys, key))
    else:
        yield keys, tree
