"""W&B offline, MLflow on a local store, and a stand-in that fails."""

import contextlib
import json
import os
import shutil
import sys
from importlib.machinery import ModuleSpec
from unittest import mock

import numpy as np
import pytest
from processes import TRUSTCLIP, output_of
from steered_envs import Stairs, hooks

import trustclip as tc

SMALL = {"n_steps": 8, "batch_size": 8, "n_epochs": 1, "eval_episodes": 2, "progress": False}
SMALL["preset"] = False
ODD = "../=odd, name"
NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}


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
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        **NO_TELEMETRY,
        **homes,
    }.items():
        monkeypatch.setenv(name, value)
    for name in "MLFLOW_RUN_ID", "WANDB_RUN_ID", "WANDB_DIR", "WANDB_NAME", "WANDB_RUN_GROUP":
        monkeypatch.delenv(name, raising=False)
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
    wandb = mock.Mock(__spec__=ModuleSpec("wandb", None), run=None)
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


def test_wandbs_variables_place_and_name_the_record(tmp_path, stand_in, monkeypatch):
    for name, value in {"NAME": "trial", "RUN_GROUP": "ablation", "DIR": "scratch"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    tc.train(Stairs, steps=8, wandb="project", out=tmp_path / "run", **SMALL)
    given = stand_in.init.call_args.kwargs
    assert (given["name"], given["group"]) == ("trial", "ablation")
    assert given["dir"] == str(tmp_path / "scratch")


def test_seeds_do_not_share_a_launchers_wandb_record(tmp_path, stand_in, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "of-seeds")
    tc.train(Stairs, steps=8, wandb="project", seeds=[0, 1], jobs=1, out=tmp_path / "run", **SMALL)
    assert len({call.kwargs["id"] for call in stand_in.init.call_args_list} - {"of-seeds"}) == 2


@pytest.fixture
def wandb():
    wandb = pytest.importorskip("wandb")
    yield wandb
    wandb.teardown()


def offline_record(wandb, folder):
    """The id of the one record under `folder`, its messages, and its rows."""
    from wandb.proto.wandb_internal_pb2 import Record

    wandb.teardown()
    files = sorted((folder / "wandb").glob("offline-run-*/*.wandb"))
    (record_id,) = {path.stem.removeprefix("run-") for path in files}
    messages = [Record.FromString(each) for path in files for each in leveldb_records(path)]
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in each.history.item}
        for each in messages
        if each.HasField("history")
    ]
    return record_id, messages, rows


@pytest.mark.parametrize("launchers", [pytest.param(None, marks=pytest.mark.slow), "launched"])
def test_wandb_offline(tmp_path, wandb, monkeypatch, launchers):
    if launchers:
        monkeypatch.setenv("WANDB_RUN_ID", launchers)
    metrics = train_and_resume(tmp_path / "run", wandb="project")
    record_id, messages, rows = offline_record(wandb, tmp_path / "run")
    assert launchers in (None, record_id)
    assert_has_every_column(by_name(rows), metrics)
    config = {item.key: item.value_json for each in messages for item in each.config.update}
    assert (config["n_steps"], config["n_timesteps"]) == ("8", "32")


def test_an_open_wandb_run_gets_the_log_and_stays_the_users(tmp_path, wandb):
    with wandb.init(project="theirs", dir=tmp_path) as theirs:
        metrics = train_and_resume(tmp_path / "run", wandb="project")
        theirs.log({"their_own": 7})
    record_id, messages, (*ours, last) = offline_record(wandb, tmp_path)
    assert (record_id, last["their_own"]) == (theirs.id, 7)
    assert_has_every_column(by_name(ours), metrics)
    axes = {m.metric.name or m.metric.glob_name: m.metric.step_metric for m in messages}
    assert axes["approx_kl"] == "steps"
    assert not axes.keys() & {"*", "their_own"}
    assert not (tmp_path / "run" / "wandb").exists()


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


@pytest.fixture(scope="module")
def empty_store(tmp_path_factory):
    """Making a store's tables takes seconds, so the tests copy this one."""
    path = tmp_path_factory.mktemp("store") / "mlflow.db"
    with contextlib.chdir(path.parent), mock.patch.dict(os.environ, NO_TELEMETRY):
        pytest.importorskip("mlflow").MlflowClient(f"sqlite:///{path}")
    return path


@pytest.fixture
def mlflow(empty_store, tmp_path):
    shutil.copy(empty_store, tmp_path)
    return sys.modules["mlflow"]


def records_of(mlflow):
    """The store's records, by name."""
    client = mlflow.MlflowClient()
    experiments = [each.experiment_id for each in client.search_experiments()]
    records = client.search_runs(experiments)
    assert len({each.info.run_name for each in records}) == len(records)
    return {each.info.run_name: each for each in records}


def history(mlflow, record, name):
    points = mlflow.MlflowClient().get_metric_history(record.info.run_id, name)
    return [(each.step, each.value) for each in points]


def steps_in(mlflow, record):
    return sorted(step for step, _ in history(mlflow, record, "approx_kl"))


def test_mlflow_on_a_local_store(tmp_path, mlflow):
    metrics = train_and_resume(tmp_path / "run", mlflow="experiment")
    (record,) = records_of(mlflow).values()
    assert mlflow.get_experiment(record.info.experiment_id).name == "experiment"
    sent = {name: dict(history(mlflow, record, name)) for name in record.data.metrics}
    assert_has_every_column(sent | {ODD: sent["_/_odd_ name"]}, metrics)
    assert (record.info.status, record.data.params["n_timesteps"]) == ("FINISHED", "16")
    assert record.data.tags["resumed.n_timesteps"] == "32"


@pytest.mark.parametrize("uri", [None, "sqlite:///mlflow.db"])
def test_an_env_that_changes_directory_does_not_move_the_store(tmp_path, mlflow, monkeypatch, uri):
    def wandering():
        os.chdir(elsewhere)
        return Stairs()

    (elsewhere := tmp_path / "simulator").mkdir()
    with monkeypatch.context() as patch:
        patch.delenv("MLFLOW_TRACKING_URI")
        if uri:
            patch.setenv("MLFLOW_TRACKING_URI", uri)
        tc.train(wandering, steps=8, mlflow="experiment", out="run", **SMALL)
    assert steps_in(mlflow, records_of(mlflow)["run"]) == [8]
    assert not any(elsewhere.iterdir())


def test_mlflow_run_id_names_the_record_also_on_a_resume(tmp_path, mlflow, monkeypatch):
    def launch(name):
        record = mlflow.MlflowClient().create_run("0", run_name=name)
        monkeypatch.setenv("MLFLOW_RUN_ID", record.info.run_id)

    launch("first job")
    train_and_resume(tmp_path / "run", mlflow="experiment")
    launch("second job")
    tc.Run(tmp_path / "run").resume(Stairs, steps=40, callback=[], progress=False)
    found = {name: steps_in(mlflow, each) for name, each in records_of(mlflow).items()}
    assert found == {"first job": [8, 16, 24, 32], "second job": [40]}


def test_an_open_mlflow_run_gets_the_first_runs_log_and_stays_open(tmp_path, mlflow):
    with mlflow.start_run(run_name="theirs") as theirs:
        mlflow.log_param("n_steps", "many")
        train_and_resume(tmp_path / "first", mlflow="experiment")
        tc.train(Stairs, steps=8, mlflow="experiment", out=tmp_path / "second", **SMALL)
        records = records_of(mlflow)
    found = {name: (each.info.status, steps_in(mlflow, each)) for name, each in records.items()}
    assert found == {"theirs": ("RUNNING", [8, 16, 24, 32]), "second": ("FINISHED", [8])}
    assert records["second"].data.tags["mlflow.parentRunId"] == theirs.info.run_id


@pytest.mark.parametrize("jobs", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_seeds_get_records_under_an_open_mlflow_run(tmp_path, mlflow, jobs):
    with mlflow.start_run(run_name="theirs") as theirs:
        settings = SMALL | {"seeds": [0, 1], "jobs": jobs, "out": tmp_path / "seeds"}
        tc.train("CartPole-v1", steps=8, mlflow="experiment", **settings)
    parents = {
        name: x.data.tags.get("mlflow.parentRunId") for name, x in records_of(mlflow).items()
    }
    seeds = dict.fromkeys(["seeds/seed-0", "seeds/seed-1"], theirs.info.run_id)
    assert parents == {"theirs": None} | seeds
    assert "MLFLOW_RUN_ID" not in os.environ


@pytest.mark.parametrize("loss", ["another store", "deleted"])
def test_a_resume_whose_record_is_gone_starts_one(tmp_path, mlflow, empty_store, monkeypatch, loss):
    run = tc.train(Stairs, steps=8, mlflow="experiment", out=tmp_path / "run", **SMALL)
    if loss == "deleted":
        mlflow.delete_run(records_of(mlflow)["run"].info.run_id)
    else:
        other = shutil.copy(empty_store, tmp_path / "other.db")
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{other}")
    for steps in 16, 24:
        run.resume(Stairs, steps=steps, progress=False)
    assert steps_in(mlflow, records_of(mlflow)["run"]) == [16, 24]
