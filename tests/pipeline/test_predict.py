import gzip
import json
import sys

import pytest

from pipeline import bulk, cluster, mlflow_home
from pipeline.errors import UserError
from pipeline.queries import read_queries

SPEC = "{name: toy, stages: {model: {uses: toy.py:Join}}}"
ROWS = [{"question": f"{number % 7}\t\n", "context": "好\u2028"} for number in range(20)]
ROWS.append({"question": "last", "context": ""})
JOINED = [{"joined": f"{row['question']}+{row['context']}"} for row in ROWS]


@pytest.fixture
def command(project):
    project.write("pipeline.yaml", SPEC)
    project("run")
    (project.folder / "in.JSONL").write_text("".join(json.dumps(row) + "\r\n" for row in ROWS) + "\n")
    return "predict", "model", "--input", f"{project.folder}/in.JSONL", "--output", f"{project.folder}/out.jsonl.gz"


def written(project):
    text = gzip.decompress((project.folder / "out.jsonl.gz").read_bytes()).decode()
    return [json.loads(line) for line in text.splitlines()]


def test_a_small_file_needs_no_cluster_and_replaces_no_file(project, command, monkeypatch):
    monkeypatch.delattr(cluster, "connect")
    project(*command)
    assert written(project) == JOINED
    assert "exists" in project.refusal(*command)


def test_a_failure_writes_nothing_and_the_same_command_resumes_in_order(project, command, monkeypatch):
    monkeypatch.setattr(bulk, "PIECE_ROWS", 2)
    project.write("fail", "")
    assert "model: told to fail" in project.refusal(*command)
    assert not list(project.folder.glob("out*"))
    assert "would resume it" in project("gc").err
    (project.folder / "fail").unlink()
    for path in [*project.folder.glob("runs/_predictions/*/pieces/*"), next(project.folder.glob("runs/*/*/answers/*"))]:
        path.write_bytes(path.read_bytes().swapcase())
    assert "2 of 11 pieces" in project(*command).err  # the failed piece, and the one whose answers are corrupt
    assert written(project) == JOINED
    assert not list(project.folder.glob("runs/_predictions/*"))


def test_answers_are_not_resumed_after_an_imported_module_changes(project, command, monkeypatch):
    keys = set()

    def record_key(job, *arguments):
        keys.add(job.key)
        raise UserError("interrupted")

    monkeypatch.setattr(bulk, "PIECE_ROWS", 2)
    monkeypatch.setattr(bulk.Bulk, "answer", record_key)
    stage_file = project.folder / "toy.py"
    stage_file.write_text(stage_file.read_text() + "\nimport predict_helper\n")
    for source in ("VALUE = 1", "VALUE = 1", "VALUE = 2"):
        (project.folder / "predict_helper.py").write_text(source)
        assert "interrupted" in project.refusal(*command, "--stale")
    assert len(keys) == 2


def test_line_ends_and_the_case_of_columns_make_no_difference(tmp_path):
    (tmp_path / "in.jsonl").write_bytes(b'{"Text ": "a"}\r{"TEXT": "no", "text": "b"}\r')
    assert list(read_queries(f"{tmp_path}/in.jsonl", None, ["text"])) == ["a", "b"]


def test_json_lines_are_recognized_without_their_extension(tmp_path):
    (tmp_path / "rows").write_text('{"text": "a", "label": 1}\n{"text": "b"}\n')
    assert list(read_queries(f"{tmp_path}/rows", None, ["text"])) == ["a", "b"]
    assert list(read_queries(f"{tmp_path}/rows", "lines", ["text"]))[1] == '{"text": "b"}'
    (tmp_path / "code").write_text('{"key": "a"}\n')
    assert list(read_queries(f"{tmp_path}/code", None, ["text"])) == ['{"key": "a"}']


def test_the_other_columns_of_a_tsv_file_are_not_read_as_text(tmp_path):
    (tmp_path / "in.tsv").write_text("a fine film\tpositive\n")
    with pytest.raises(UserError, match="has several columns"):
        read_queries(f"{tmp_path}/in.tsv", None, ["text"])
    assert list(read_queries(f"{tmp_path}/in.tsv", None, ["text", "text_pair"])) == ["a fine film\tpositive"]


def test_a_bad_row_is_named(project, command):
    for line, fault in {"[": "is not JSON", '{"question": "a", "context": 1}': "has no text in `context`"}.items():
        (project.folder / "in.JSONL").write_text(f"{json.dumps(ROWS[0])}\n{line}")
        assert f"line 2 {fault}" in project.refusal(*command)


def test_a_model_cut_off_is_sent_later_and_once_and_loads_from_the_registry_after_a_move(tracked, monkeypatch):
    import mlflow

    tracked.write("pipeline.yaml", SPEC.replace("}}}", "}, other: {uses: toy.py:Train}}}"))
    with monkeypatch.context() as outage:
        outage.setattr(mlflow.MlflowClient, "log_model_artifacts", lambda *_: 1 / 0)
        assert "The rest is kept" in tracked("run", "model").err
    assert tracked.show("model")["mlflow_model"] is None
    tracked("run")
    assert len(list(tracked.folder.glob(".clozeline/artifacts/**/report.html"))) == 2
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_home.tracking_uri(tracked.spec()))
    shown, client = tracked.show("model"), mlflow.MlflowClient()
    (model,) = client.search_logged_models([client.get_experiment_by_name("toy").experiment_id])
    assert (model.model_uri, model.source_run_id) == (shown["mlflow_model"], shown["mlflow_run_id"])
    assert len(client.get_run(model.source_run_id).outputs.model_outputs) == 1
    mlflow.register_model(model.model_uri, "joiner")

    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    moved = tracked.moved()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_home.tracking_uri(moved.spec()))
    loaded = mlflow.pyfunc.load_model("models:/joiner/1", model_config={"with": {"top": 2}})
    assert loaded.metadata.get_input_schema().input_names() == ["question", "context"]
    assert loaded.predict(ROWS) == [row | {"top": 2} for row in JOINED]
    (needs,) = (path.read_text() for path in moved.folder.glob(".clozeline/artifacts/**/requirements.txt"))
    assert "torch==" in needs
    assert not [word for word in ("://", "+", "--", "clozeline") if word in needs]
    assert not list(moved.folder.rglob("*.pkl"))
    assert list(moved.folder.glob("runs/**/spare/glue"))
    assert not list(moved.folder.glob(".clozeline/artifacts/**/spare"))
