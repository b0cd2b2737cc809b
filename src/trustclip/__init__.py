"""Fast, exact PPO. Names load on first use, so the losses need only NumPy and Numba."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from trustclip.agent.ppo import PPO
    from trustclip.backends import DeviceBackend, RowOp, get_backend
    from trustclip.diagnosis.check import check_env
    from trustclip.loop.callbacks.base import Callback
    from trustclip.losses import (
        CrossEntropyLoss,
        DQNLoss,
        MSELoss,
        PolicyGradientLoss,
        PPOClippedLoss,
        log_probs,
    )
    from trustclip.ppo.advantages import compute_gae
    from trustclip.ppo.buffer import RolloutBuffer
    from trustclip.ppo.metrics import Metrics
    from trustclip.runs.comparing import compare
    from trustclip.runs.run import Run, train
    from trustclip.settings.config import PPOConfig
    from trustclip.tuning.search import tune

__all__ = [
    "PPO",
    "Callback",
    "CrossEntropyLoss",
    "DQNLoss",
    "DeviceBackend",
    "MSELoss",
    "Metrics",
    "PPOClippedLoss",
    "PPOConfig",
    "PolicyGradientLoss",
    "RolloutBuffer",
    "RowOp",
    "Run",
    "check_env",
    "compare",
    "compute_gae",
    "get_backend",
    "log_probs",
    "train",
    "tune",
]

_HOMES = {
    "DeviceBackend": "backends",
    "RowOp": "backends",
    "get_backend": "backends",
    "PPO": "agent.ppo",
    "RolloutBuffer": "ppo.buffer",
    "PPOConfig": "settings.config",
    "compute_gae": "ppo.advantages",
    "Callback": "loop.callbacks.base",
    "Metrics": "ppo.metrics",
    "check_env": "diagnosis.check",
    "compare": "runs.comparing",
    "Run": "runs.run",
    "train": "runs.run",
    "tune": "tuning.search",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("envs", "nn", "report", "torch"):
            return importlib.import_module(f"trustclip.{name}")
        if name not in __all__:
            raise AttributeError(f"module 'trustclip' has no attribute {name!r}")
        home = importlib.import_module(f"trustclip.{_HOMES.get(name, 'losses')}")
        globals()[name] = getattr(home, name)
        return globals()[name]


def __dir__() -> list[str]:
    return __all__


if sys.modules.get("gymnasium"):
    importlib.import_module("trustclip.envs")  # registers the trustclip/ ids
