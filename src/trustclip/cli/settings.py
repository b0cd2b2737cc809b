"""A flag for every setting, and the merging of preset, file and flags."""

import argparse
import re
from pathlib import Path
from typing import Any

from trustclip.agent.ppo import modules_named, refuse_imports
from trustclip.cli.main import Parser
from trustclip.errors import UsageError
from trustclip.settings.config import PPOConfig, RunConfig, preset_values
from trustclip.settings.yaml_files import parse, read_mapping

_LISTS = ("net_arch", "env_wrapper", "feature_names", "info_keys", "env_kwargs")
_MOST_SEEDS = 10_000


def add_setting_flags(parser: Parser) -> None:
    group = parser.add_argument_group(
        "settings (defaults apply where neither preset nor file has one)"
    )
    for name, field in RunConfig.model_fields.items():
        if name == "env":
            continue
        flags = ["--steps"] * (name == "n_timesteps") + ["--" + name.replace("_", "-")]
        options: dict[str, Any] = {"dest": name, "default": argparse.SUPPRESS, "metavar": "X"}
        if name in _LISTS:
            options |= {
                "nargs": "*",
                "action": "extend",
                "metavar": "KEY=X" if name == "env_kwargs" else "X",
            }
        elif field.annotation in (bool, bool | None):
            options |= {"nargs": "?", "const": "true", "metavar": "BOOL"}
            negation = "--no-" + name.replace("_", "-")
            group.add_argument(
                negation,
                dest=name,
                action="store_const",
                const="false",
                default=argparse.SUPPRESS,
                help=argparse.SUPPRESS,
            )
        group.add_argument(
            *flags, help=f"{field.description} (default: {field.default})", **options
        )
        if "_" in name:
            group.add_argument(f"--{name}", help=argparse.SUPPRESS, **options)


def _flag_value(name: str, words: Any) -> Any:
    """Flags are read as YAML, so that they mean what they would in a file."""

    def read(word: str) -> Any:
        return None if word.lower() == "none" else parse(word, "--" + name.replace("_", "-"))

    if name in ("feature_names", "info_keys"):
        return words
    if name == "env_kwargs":
        if not all("=" in word for word in words):
            raise UsageError("--env-kwargs takes words of the form KEY=VALUE")
        return {key: read(value) for key, _, value in (word.partition("=") for word in words)}
    if name not in _LISTS:
        return read(words)
    values = [read(f"[{word}]" if re.fullmatch(r"\d+(,\s*\d+)+", word) else word) for word in words]
    whole = len(values) == 1 and isinstance(values[0], list | dict)
    return values[0] if whole else values


def _file_values(path: Path, env: str) -> dict[str, Any]:
    """A file holds settings or, like RL Zoo's, a section of them for each env."""
    values = read_mapping(path)
    if isinstance(values.get(env), dict):
        if stray := [key for key in values if key in RunConfig.model_fields]:
            raise UsageError(f"{path}: {stray[0]} stands outside the section for {env}")
        return dict(values[env])
    if values.get("env", env) != env:
        raise UsageError(f"{path} is for the env {values['env']}, not {env}: remove its 'env' line")
    return values


def resolve(options: argparse.Namespace) -> tuple[RunConfig, bool]:
    """The run's config, and whether it started from a preset."""
    preset = None if options.no_preset else preset_values(options.env)
    from_file = _file_values(options.config, options.env) if options.config else {}
    typed = {
        name: _flag_value(name, words)
        for name, words in vars(options).items()
        if name in RunConfig.model_fields and name != "env"
    }
    if preset and "env_wrapper" in from_file | typed:
        preset.pop("feature_names", None)  # other wrappers may give other features
    layers = [preset or {}, from_file, typed]
    values = {name: value for layer in layers for name, value in layer.items()}
    kwargs = [layer.get("env_kwargs", {}) for layer in layers]
    if all(isinstance(each, dict) for each in kwargs):
        values["env_kwargs"] = {key: value for each in kwargs for key, value in each.items()}
    config = RunConfig.checked(values | {"env": options.env})
    if not options.allow_import:
        only_file: dict[str, Any] = {
            name: values[name]
            for name in ("policy", "env_wrapper")
            if name in from_file.keys() - typed
        }
        refuse_imports(modules_named(None, PPOConfig.checked(only_file)), options.config)
    return config, preset is not None


def parse_seeds(text: str) -> list[int]:
    """Such as "0-9" or "1,4,10-12"."""
    seeds: dict[int, None] = {}
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d+)(?:-(\d+))?\s*", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not 0 < span.stop - span.start <= _MOST_SEEDS:
            raise UsageError(
                f"--seeds takes up to {_MOST_SEEDS:,} seeds, such as 0-9 or 1,4,7, not {text!r}"
            )
        seeds |= dict.fromkeys(span)
    return list(seeds)
