"""W&B offline, MLflow on a local store, and a stand-in that fails."""

import json
import sys
from importlib.machinery import ModuleSpec
from unittest import mock

import numpy as np
import pytest
from processes import TRUSTCLIP, output_of
from steered_envs import Stairs, hooks

import trustclip as tc

SMALL = {"n_steps": 8, "batch_size": 8, "n_epochs": 1, "eval_episodes": 2, "progress": False}
ODD = "../=odd, name"


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    homes = {f"WANDB_{name}_DIR": str(tmp_path) for name in ("CONFIG", "CACHE", "DATA")}
    for name, value in {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_CONSOLE": "off",
        # Its system metrics and metadata would look at this machine and what hosts it.
        "WANDB_X_DISABLE_STATS": "true",
        "WANDB_X_DISABLE_META": "true",
        "WANDB_X_DISABLE_MACHINE_INFO": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        **homes,
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)


def train_and_resume(folder, **tracker):
    callback = hooks(
        on_iteration=lambda t: t.log(ODD, t.agent.steps), on_end=lambda t: t.log("end", 1)
    )
    run = tc.train(Stairs, steps=16, callback=callback, out=folder, **tracker, **SMALL)
    return run.resume(Stairs, steps=32, callback=callback, progress=False).metrics


def assert_has_every_column(sent, metrics):
    """`sent` has each name's values by step."""
    for name, values in metrics.items():
        known = ~np.isnan(values)
        assert list(sent.get(name, {})) == metrics["steps"][known].tolist(), name
        np.testing.assert_allclose([*sent.get(name, {}).values()], values[known], rtol=1e-6)


def by_name(rows):
    return {name: {x["steps"]: x[name] for x in rows if name in x} for row in rows for name in row}


@pytest.fixture
def stand_in(monkeypatch):
    wandb = mock.Mock(__spec__=ModuleSpec("wandb", None))
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    return wandb


def test_a_tracker_gets_every_column_and_a_resume_has_the_same_id(tmp_path, stand_in):
    metrics = train_and_resume(tmp_path / "run", wandb="project")
    first, second = (call.kwargs for call in stand_in.init.call_args_list)
    assert first["id"] == second["id"]
    rows = [call.args[0] for call in stand_in.init().log.call_args_list]
    assert_has_every_column(by_name(rows), metrics)


@pytest.mark.parametrize("failing", ["init", "log", "finish"])
def test_a_trackers_failure_gets_one_warning_and_training_goes_on(tmp_path, stand_in, failing):
    owner = stand_in if failing == "init" else stand_in.init.return_value
    getattr(owner, failing).side_effect = ConnectionError("no route")
    with pytest.warns(UserWarning, match="wandb failed.*no route") as caught:
        run = tc.train(Stairs, steps=24, wandb="project", out=tmp_path / "run", **SMALL)
    assert (len(caught), run.agent.steps) == (1, 24)


@pytest.mark.slow
def test_wandb_offline(tmp_path):
    wandb = pytest.importorskip("wandb")
    from wandb.proto.wandb_internal_pb2 import Record

    metrics = train_and_resume(tmp_path / "run", wandb="project")
    wandb.teardown()
    files = sorted((tmp_path / "run" / "wandb").glob("offline-run-*/*.wandb"))
    assert len({path.name for path in files}) == 1
    records = [Record.FromString(each) for path in files for each in leveldb_records(path)]
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in each.history.item}
        for each in records
        if each.HasField("history")
    ]
    assert_has_every_column(by_name(rows), metrics)
    config = {item.key: item.value_json for each in records for item in each.config.update}
    assert (config["n_steps"], config["n_timesteps"]) == ("8", "32")


def leveldb_records(path):
    """After a header of 7 bytes come blocks of 32 KiB, in which a record may be cut in parts."""
    content, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        if (left := -at % 32768) < 7:
            at += left
        length, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        record, at = record + content[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # whole, or the last part
            yield record
            record = b""


@pytest.mark.slow
def test_seeds_that_start_together_share_a_new_mlflow_store(tmp_path):
    mlflow = pytest.importorskip("mlflow")
    # In a new process, since joblib's old workers would not have this test's variables.
    train = "train CartPole-v1 --steps 1 --seeds 0-1 --jobs 2 --mlflow experiment --out seeds"
    output_of(*TRUSTCLIP, *train.split())
    client = mlflow.MlflowClient()
    records = client.search_runs([client.get_experiment_by_name("experiment").experiment_id])
    assert sorted(each.info.run_name for each in records) == ["seeds/seed-0", "seeds/seed-1"]


@pytest.mark.slow
def test_mlflow_on_a_local_store(tmp_path):
    mlflow = pytest.importorskip("mlflow")
    metrics = train_and_resume(tmp_path / "run", mlflow="experiment")
    client = mlflow.MlflowClient()
    (record,) = client.search_runs([client.get_experiment_by_name("experiment").experiment_id])
    sent = {
        name: {x.step: x.value for x in client.get_metric_history(record.info.run_id, name)}
        for name in record.data.metrics
    }
    assert_has_every_column(sent | {ODD: sent["_/_odd_ name"]}, metrics)
    assert (record.info.status, record.data.params["n_timesteps"]) == ("FINISHED", "16")
    assert record.data.tags["resumed.n_timesteps"] == "32"
