"""Gives another process the env ids that this one knows: a child of it now, or a command later."""

import contextlib
import pickle
import pkgutil
import sys
import warnings
from functools import cached_property
from pathlib import Path
from typing import Any

from gymnasium.vector.utils import CloudpickleWrapper

from trustclip.envs.sources.making import ADAPTERS, imports_known_package

_ALWAYS_IMPORTED = ("gymnasium", "trustclip")


def _registries() -> dict[str, dict[str, Any]]:
    """Those of the libraries that this process has imported, by name."""
    names = [name for adapter in ADAPTERS for name in adapter.registries]
    loaded = [name for name in names if name.partition(":")[0] in sys.modules]
    return {name: pkgutil.resolve_name(name) for name in loaded}


class Registrations:
    """Unpickling this in another process registers this one's ids there.

    They all go, since an env's function or entry point may make any other id.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return _register, (self._pickled,)

    @cached_property
    def _pickled(self) -> list[bytes]:
        pickled = []
        for name, registry in _registries().items():
            for env_id, spec in registry.items():
                with contextlib.suppress(Exception):  # an id that cannot travel is rarely needed
                    if not env_id.startswith("trustclip/"):
                        pickled.append(pickle.dumps(CloudpickleWrapper((name, env_id, spec))))  # type: ignore[arg-type]
        return pickled


def _register(pickled: list[bytes]) -> None:
    # Making one of these envs imports its package, which registers them once more.
    warnings.filterwarnings("ignore", ".*Overriding environment")
    for each in pickled:
        with contextlib.suppress(Exception):
            registry, env_id, spec = pickle.loads(each).fn
            pkgutil.resolve_name(registry)[env_id] = spec


def _spec_of(env_id: str) -> Any:
    spellings = env_id, env_id.replace("_v", "-v")  # PettingZoo takes both
    return next((each[x] for each in _registries().values() for x in spellings if x in each), None)


def is_registered(env_id: str) -> bool:
    return _spec_of(env_id) is not None


def modules_that_register(env_id: str | None) -> list[str]:
    """Modules that a new process can import, in turn, until it knows this id.

    No registry says who wrote to it. It is the env's own package, or else the running script.
    """
    if env_id is None or imports_known_package(env_id) or not (spec := _spec_of(env_id)):
        return []
    maker = spec.entry_point or getattr(spec, "vector_entry_point", None)
    if owner := getattr(getattr(spec, "vector_entry_point", None), "__self__", None):
        # It is a MujocoTask's class, or a CompiledEnv.
        maker = owner if isinstance(owner, type) else getattr(owner, "step", maker)
    maker = getattr(maker, "func", maker)
    module = maker.partition(":")[0] if isinstance(maker, str) else maker.__module__
    is_foreign = module.partition(".")[0] not in (*_ALWAYS_IMPORTED, "__main__")
    return [module] * is_foreign + _importable_script(env_id)


def _importable_script(env_id: str) -> list[str]:
    """The running script, if it registers the id above a main guard. Without one it would train."""
    main = sys.modules["__main__"]
    path = Path(getattr(main, "__file__", None) or "")  # a notebook has none
    text = path.read_text(errors="replace") if path.is_file() else ""
    imported, guard, _ = text.partition("\nif __name__ ==")
    if not (guard and "register(" in imported and env_id in imported):
        return []
    return [main.__spec__.name if main.__spec__ else path.stem]
