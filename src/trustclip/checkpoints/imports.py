"""A file may name modules, for an env, a wrapper or a policy. Importing them needs consent."""

from collections.abc import Sequence

from trustclip.envs.sources.making import import_named, imports_named
from trustclip.envs.sources.registrations import is_registered
from trustclip.errors import UsageError
from trustclip.settings.config import PPOConfig


def modules_named(env_id: str | None, config: PPOConfig) -> list[str]:
    """The modules that these settings would have imported, beyond those trustclip knows."""
    kinds = [config.policy, *(config.of_group(name).policy for name in config.members)]
    policy = [kind.partition(":")[0] for kind in kinds if ":" in kind]
    return [*imports_named(env_id, config.env_wrapper), *policy]


def refuse_imports(modules: Sequence[str], origin: object) -> None:
    if modules:
        raise UsageError(
            f"{origin} asks to import {', '.join(modules)}; if you trust it, pass --allow-import "
            "(in Python, allow_import=True)"
        )


def register_env(env_id: str | None, modules: Sequence[str], allowed: bool, origin: object) -> None:
    """Import the modules that a file says register this id, unless the id is known already."""
    for module in modules:
        if env_id is not None and not is_registered(env_id):
            refuse_imports([] if allowed else modules, origin)
            import_named(module)
