import json
import shutil
import socket
from pathlib import Path

import pytest

from pipeline import mlflow_home, outbox
from tests.pipeline.conftest import Project

TRAIN = "{name: toy, stages: {model: {uses: toy.py:Train}}}"


def mlflow(project):
    from mlflow import MlflowClient

    return MlflowClient(mlflow_home.tracking_uri(project.spec()))


def runs(project, experiment="toy"):
    """Oldest first."""
    client = mlflow(project)
    return client.search_runs([client.get_experiment_by_name(experiment).experiment_id], order_by=["start_time"])


def states(project, experiment="toy"):
    return sorted((run.info.run_name, run.info.status) for run in runs(project, experiment))


def curve(project, name):
    history = mlflow(project).get_metric_history(project.show("model")["mlflow_run_id"], name)
    return sorted((point.step, point.value) for point in history)


def test_a_run_is_a_parent_with_a_child_for_each_stage_that_ran_and_links_to_the_rest(tracked):
    tracked("run")
    assert states(tracked) == [(name, "FINISHED") for name in ("loud", "size", "text", "toy")]
    client, shown = mlflow(tracked), tracked.show("size")
    size, loud = client.get_run(shown["mlflow_run_id"]), tracked.show("loud")
    parent = client.get_run(size.data.tags["mlflow.parentRunId"])
    assert (parent.info.run_name, parent.data.metrics["size/accuracy"]) == ("toy", 0.8614)
    assert size.data.metrics.items() >= {"accuracy": 0.8614, "accuracy_low": 0.847, "counts/size": 14}.items()
    assert [(one.dataset.name, one.dataset.digest) for one in size.inputs.dataset_inputs] == [("loud", loud["digest"])]
    assert client.get_run(loud["mlflow_run_id"]).data.params["schedule.rate"] == "0.001"
    files = Path(client.download_artifacts(size.info.run_id, ""))
    assert files.is_relative_to(tracked.folder / ".clozeline")
    assert (files / "plots/size.txt").read_text() == "#" * 14
    assert json.loads((files / "manifest.json").read_text())["digest"] == shown["digest"]

    tracked("run")
    assert len(runs(tracked)) == 4
    tracked("run", "size", "--force")
    second = [run for run in runs(tracked) if run.info.run_name == "toy"][1]
    assert len(runs(tracked)) == 6
    assert second.data.tags["clozeline.reused.loud"] == loud["mlflow_run_id"]


@pytest.mark.parametrize(("how", "status", "state"), [("stop", 130, "KILLED"), ("fail", 2, "FAILED")])
def test_a_resumed_stage_continues_its_run_with_each_step_once(tracked, how, status, state):
    tracked.write("pipeline.yaml", TRAIN)
    tracked.write(how, "")
    tracked("run", status=status)
    assert states(tracked) == [("model", state), ("toy", state)]
    (tracked.folder / how).unlink()
    tracked("run")
    assert tracked.show("model")["counts"]["first"] == 3
    assert states(tracked) == sorted([("model", "FINISHED"), ("toy", state), ("toy", "FINISHED")])
    assert curve(tracked, "loss") == [(step, 1 / step) for step in range(1, 7)]
    assert curve(tracked, "final/loss") == [(0, 0.125)]


@pytest.mark.parametrize("hangs", [False, True])
def test_an_outage_stops_nothing_and_a_later_run_sends_the_rest_without_the_password(tracked, monkeypatch, hangs):
    monkeypatch.setattr(outbox, "SERVER_PATIENCE_SECONDS", (0.5, 15))
    tracked.write("pipeline.yaml", TRAIN)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if hangs:
            server.listen()
        err = tracked("run", "--set", f"tracking=http://me:hunter2@127.0.0.1:{server.getsockname()[1]}").err
    assert "The rest is kept in the store" in err
    assert "hunter2" not in err
    assert not [path for path in tracked.folder.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    assert tracked.show("model")["mlflow_run_id"] is None

    assert tracked.ran() == []
    assert states(tracked) == [("model", "FINISHED"), ("toy", "FINISHED")]
    assert curve(tracked, "loss") == [(step, 1 / step) for step in range(1, 7)]
    assert not list(tracked.folder.glob("runs/_tracking/unsent/*"))


def test_credentials_and_oversized_values_in_options_do_no_harm(tracked):
    err = tracked("run", "loud", "--set", f"loud.word=s3://key:hunter2@bucket/{'x' * 7000}").err
    assert "MLflow" not in err
    assert {status for _, status in states(tracked)} == {"FINISHED"}
    assert not [path for path in tracked.folder.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


def test_a_moved_project_keeps_its_runs_and_their_files(tracked):
    tracked("run", "text")
    moved = tracked.moved()
    moved("run", "loud")
    assert not tracked.folder.exists()
    assert [path.name for path in moved.folder.parent.iterdir()] == [moved.folder.name]
    for stage in ("text", "loud"):
        uri = mlflow(moved).get_run(moved.show(stage)["mlflow_run_id"]).info.artifact_uri
        assert uri.startswith(moved.folder.as_uri())
    assert len(list(moved.folder.glob(".clozeline/artifacts/**/manifest.json"))) == 2


def test_deleted_experiment_blocks_nothing(tracked):
    tracked("run", "text")
    client = mlflow(tracked)
    client.delete_experiment(client.get_experiment_by_name("toy").experiment_id)
    assert "'toy' was deleted, so its runs go to 'toy (2)'" in tracked("run", "loud").err
    assert states(tracked, "toy (2)") == [("loud", "FINISHED"), ("toy", "FINISHED")]
    assert "MLflow" not in tracked("run", "--set", "name=renamed").err.partition("results")[2]
    assert states(tracked, "renamed") == [("renamed", "FINISHED"), ("size", "FINISHED")]


def test_message_that_is_refused_permanently_is_reported_and_dropped(tracked):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        tracked("run", "text", "--set", f"tracking=http://127.0.0.1:{closed_port.getsockname()[1]}")
    (journal,) = tracked.folder.glob("runs/_tracking/unsent/*")
    journal.write_text(journal.read_text().replace('"experiment": "toy"', f'"experiment": "{"x" * 501}"'))
    assert "MLflow refused a record" in tracked("run", "loud").err
    assert states(tracked) == [("loud", "FINISHED"), ("toy", "FINISHED")]
    assert not list(tracked.folder.glob("runs/_tracking/unsent/*"))


def test_message_that_keeps_failing_is_kept_and_blocks_no_other(tracked):
    unwritable_root = tracked.folder / "not-a-directory"
    unwritable_root.touch()
    mlflow(tracked).create_experiment("broken", (unwritable_root / "artifacts").as_uri())
    assert "The rest is kept" in tracked("run", "text", "--set", "name=broken").err
    assert states(tracked, "broken") == [("broken", "FINISHED"), ("text", "FINISHED")]
    tracked("run", "loud")
    assert states(tracked) == [("loud", "FINISHED"), ("toy", "FINISHED")]

    unwritable_root.unlink()
    tracked("run", "loud")
    assert sorted(path.name for path in unwritable_root.rglob("*.*")) == ["manifest.json", "report.html"]
    assert not list(tracked.folder.glob("runs/_tracking/unsent/*"))


def test_unsent_records_do_not_go_to_the_mlflow_of_another_project(tracked):
    other = Project(shutil.copytree(tracked.folder, tracked.folder.with_name("other")), tracked.capture)
    store = ("--set", "store=../store")
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        tracked("run", "text", *store, "--set", f"tracking=http://127.0.0.1:{closed_port.getsockname()[1]}")
    other("run", "text", *store)
    assert mlflow(other).get_experiment_by_name("toy") is None
    tracked("run", "text", *store)
    assert states(tracked) == [("text", "FINISHED"), ("toy", "FINISHED")]
