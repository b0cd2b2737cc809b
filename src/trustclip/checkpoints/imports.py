"""A file may name modules, for an env, a wrapper or a policy. Importing them needs consent."""

from collections.abc import Sequence

from trustclip.envs.making import imports_named
from trustclip.errors import UsageError
from trustclip.settings.config import PPOConfig


def modules_named(env_id: str | None, config: PPOConfig) -> list[str]:
    """The modules that these settings would have imported, beyond those trustclip knows."""
    policy = [config.policy.partition(":")[0]] if ":" in config.policy else []
    return [*imports_named(env_id, config.env_wrapper), *policy]


def refuse_imports(modules: Sequence[str], origin: object) -> None:
    if modules:
        raise UsageError(
            f"{origin} asks to import {', '.join(modules)}; if you trust it, pass --allow-import "
            "(in Python, allow_import=True)"
        )
