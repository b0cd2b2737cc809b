"""Config files: plain settings, or a section of them for each env, as RL Zoo's files have."""

import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from trustclip.errors import UsageError
from trustclip.settings import zoo
from trustclip.settings.config import as_trained
from trustclip.settings.presets import plain_id
from trustclip.settings.rsl_rl import is_rsl_rl_config, read_rsl_rl, run_of
from trustclip.settings.run_config import RunConfig
from trustclip.settings.stored import from_plain
from trustclip.settings.yaml_files import read_mapping

_SECTION_NAME = re.compile(r"default|atari|.*-v\d+")


class FileSettings(NamedTuple):
    """What a config file sets."""

    values: dict[str, Any]
    origin: str | None
    """In words, if the file is another library's. Those start from no env's preset."""
    iterations: int | None = None
    """The run's length, if the file counts it in rollouts."""


def read_settings(path: Path, env: str | None, section: str | None, atari: bool) -> FileSettings:
    """What the file sets for an env id, or for an env that has none."""
    values = read_mapping(path)
    if not values:
        warnings.warn(f"{path} holds no settings", stacklevel=1)
    if section is None and is_rsl_rl_config(values):
        of_agent = read_rsl_rl(path, RunConfig.checked)
        of_run, iterations = run_of(values, RunConfig.checked)
        return FileSettings(of_agent | of_run, "rsl_rl's config", iterations)
    section = _section_for(values, env, atari, path) if section is None else section
    if section is not None:
        if not isinstance(values.get(section), dict):
            raise UsageError(f"{path} has no section {section}")
        if stray := [key for key in values if key in RunConfig.model_fields]:
            raise UsageError(f"{path}: {stray[0]} stands outside the section for {section}")
        values = values[section]
    elif values.get("env") not in (None, env):
        raise UsageError(
            f"{path} is for the env {values['env']}, not {env or 'this one'}: remove its 'env' line"
        )
    try:
        translated = zoo.translate(from_plain(values))
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from error
    if "env_modules" in values:  # a run wrote it
        translated = as_trained(translated)
    if not zoo.is_zoos(values):
        return FileSettings(translated, None)
    source = path.name if section is None else f"the section {section}"
    return FileSettings(translated, f"the default settings and {source}")


def _section_for(values: dict[str, Any], env: str | None, atari: bool, path: Path) -> str | None:
    """The env's own section, or the one that Zoo falls back on; None if the file has none."""
    own = [] if env is None else [env, plain_id(env)]
    for name in [*own, *["atari"] * atari]:
        if isinstance(values.get(name), dict):
            return name
    sections = [name for name in map(str, values) if _SECTION_NAME.fullmatch(name)]
    if not sections:
        return None
    versions = [name for name in sections if own and _unversioned(name) == _unversioned(own[-1])]
    missing = f"{path} has no section for {env or 'an env without an id'}"
    cure = f"to choose one, pass --section {(versions or ['NAME'])[0]} (in Python, section=)"
    # The default section is for envs that nobody tuned, and another version's is likely meant.
    if versions or "default" not in sections:
        raise UsageError(f"{missing}: {cure}")
    return "default"


def _unversioned(env: str) -> str:
    return re.sub(r"-v\d+$", "", env)
