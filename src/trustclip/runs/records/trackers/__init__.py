"""The trackers of a run, and the environment variables that their clients need."""

import contextlib
import importlib.util
import os
import re
from collections.abc import Iterator
from pathlib import Path

from trustclip.runs.records.trackers.base import Tracker
from trustclip.runs.records.trackers.mlflow import Mlflow
from trustclip.runs.records.trackers.wandb import Wandb
from trustclip.settings.run_config import RunConfig

_RELATIVE_STORE = re.compile(r"(?P<scheme>sqlite:///|file:)?(?!databricks)(?P<path>[^/:][^:]*)")


def trackers_of(folder: Path, config: RunConfig) -> list[Tracker]:
    return [kind(folder, config) for kind in (Wandb, Mlflow) if getattr(config, kind.setting)]


def anchored_variables(config: RunConfig) -> dict[str, str]:
    """The clients' local stores as absolute paths, since an env may change the directory."""
    variables = {}
    if config.wandb and (folder := os.environ.get("WANDB_DIR")):
        variables["WANDB_DIR"] = os.path.abspath(folder)
    if config.mlflow and importlib.util.find_spec("mlflow"):  # building the agent asks for it
        import mlflow

        if local := _RELATIVE_STORE.fullmatch(uri := mlflow.get_tracking_uri()):
            uri = (local["scheme"] or "") + os.path.abspath(local["path"])
        variables["MLFLOW_TRACKING_URI"] = uri
    return variables


def variables_for_seeds(config: RunConfig) -> dict[str, str]:
    """MLflow's settings here. A worker sees no open record, and may be older than a variable."""
    if not config.mlflow:
        return {}
    import mlflow

    return {
        "MLFLOW_RUN_ID": Mlflow.launchers_record() or "",
        "MLFLOW_TRACKING_URI": mlflow.get_tracking_uri(),
    }


@contextlib.contextmanager
def with_variables(variables: dict[str, str]) -> Iterator[None]:
    """Set environment variables, and put the earlier ones back afterwards."""
    earlier = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(earlier)
