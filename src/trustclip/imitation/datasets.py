"""Minari's datasets as plain episodes. They are read from this machine, and never downloaded."""

import sys
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

from trustclip.envs.checks import MASK
from trustclip.errors import UsageError, require_extra

_READING_ERRORS = (AssertionError, ImportError, LookupError, OSError, TypeError, ValueError)


def episodes_of(given: Any) -> Iterator[Any]:
    """From an id, a folder, a Minari dataset, or any collection of episodes."""
    is_stored = isinstance(given, str | PathLike)
    try:
        for episode in _open(given) if is_stored else given:
            yield _as_dict(episode) if _is_minaris(episode) else episode
    except _READING_ERRORS as error:
        if isinstance(error, UsageError) or not is_stored:
            raise
        raise UsageError(f"the Minari dataset {given} cannot be read: {error!r:.200}") from error


def _open(name: str | PathLike[str]) -> Any:
    require_extra("minari", "A Minari dataset", "minari")
    from minari import MinariDataset
    from minari.dataset.minari_storage import MinariStorage
    from minari.storage import get_dataset_path

    folder = _data_in(Path(name)) or _data_in(get_dataset_path() / name)
    if folder is None:
        raise UsageError(
            f"{name} is not the folder of a Minari dataset, nor the id of one in "
            f"{get_dataset_path()}. Nothing is downloaded here: get it with `minari download`"
        )
    if not {"observation_space", "action_space"} <= MinariStorage.read_raw_metadata(folder).keys():
        raise UsageError(
            f"{name} does not record its spaces, so Minari would run the env code that it names: "
            "if you trust that, pass minari.load_dataset(...) to agent.imitate"
        )
    return MinariDataset(folder)


def _data_in(folder: Path) -> Path | None:
    places = folder / "data", folder
    return next((each for each in places if (each / "metadata.json").is_file()), None)


def _is_minaris(episode: Any) -> bool:
    return "minari" in sys.modules and isinstance(episode, sys.modules["minari"].EpisodeData)


def _as_dict(episode: Any) -> dict[str, Any]:
    names = "observations", "actions", "rewards", "terminations", "truncations"
    masks = (episode.infos or {}).get(MASK)
    return {name: getattr(episode, name) for name in names} | {"action_masks": masks}
