"""The shipped pipelines at toy size, through the real command: Ray, Ray Train, DeepSpeed and MLflow."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from mlflow import MlflowClient

from pipeline.bulk import PIECE_ROWS
from tests.e2e.serving import served
from tests.e2e.tracing import assert_only_loopback, traced_into
from tests.toy import reviews, write_rows

ROOT = Path(__file__).parents[2]
SPEC = """
name: toy
stages:
  labelled: {uses: dataset, task: classification, train: labelled.jsonl, split: {test: 0.3}}
  corpus: {uses: ingest, sources: [{path: corpus/*.jsonl}], split: {validation: 0.1}, exclude: [labelled]}
  vocab: {uses: vocab, corpus: corpus, size: 70}
  masks: {uses: shard, corpus: corpus, vocab: vocab, length: 48}
  orders: {uses: shard, corpus: corpus, vocab: vocab, objective: plm, length: 32}
  bert: {uses: pretrain, shards: masks, width: 32, steps: 60, batch_size: 16, resources: {workers: 2, zero: 2}}
  held-out: {uses: evaluate, model: bert, shards: masks}
  sentiment: {uses: finetune, model: bert, dataset: labelled, steps: 120, learning_rate: 1e-2, dropout: 0}
  score: {uses: evaluate, model: sentiment, dataset: labelled, resources: {workers: 2}}
"""


@pytest.fixture(scope="module")
def finished(new_project):
    project = new_project()
    project.write("pipeline.yaml", SPEC)
    for shadow in ("pipeline.py", "stages/__init__.py"):
        project.write(shadow, "raise SystemExit('the project was imported')")
    write_rows(project.folder / "labelled.jsonl", reviews(4000))
    write_rows(project.folder / "corpus/0.jsonl", reviews(4000))
    for part in (1, 2):
        # In the same word order, these would overlap the test reviews too, and `exclude` would drop them.
        texts = [text.replace("old ", "").replace("The ", "The old ") for text, _ in reviews(1500, seed=part)]
        write_rows(project.folder / f"corpus/{part}.jsonl", [(text,) for text in texts])
    project.first_run = project("run", prefix=traced_into(project.folder / "trace"))
    return project


def test_a_run_goes_from_text_to_scores_with_no_library_noise(finished):
    score, held_out, corpus = (finished.show(stage) for stage in ("score", "held-out", "corpus"))
    assert score["metrics"]["accuracy"] > 0.9
    assert corpus["counts"]["dropped_excluded"] >= score["counts"]["rows"] > 1024
    assert score["metrics"]["contamination"] == 0
    shown = finished.first_run.stdout + finished.first_run.stderr
    assert f"{score['metrics']['accuracy']:.3f} (" in shown
    assert f"{held_out['metrics']['unigram_loss']:.3f}" in shown
    assert not [word for word in ("WARNING", "INFO", "Warning", "pid=") if word in shown]
    assert not finished.processes()


def test_nothing_is_sent_or_listens_beyond_loopback(finished):
    assert_only_loopback(finished.folder / "trace")


def test_mlflow_has_the_curves_and_the_pictures(finished):
    client = MlflowClient(f"sqlite:///{finished.folder}/.clozeline/mlflow.db")
    runs = {stage: finished.show(stage)["mlflow_run_id"] for stage in ("bert", "score", "orders")}
    assert [point.step for point in client.get_metric_history(runs["bert"], "train_loss")] == [10, 20, 30, 40, 50, 60]
    for stage, picture in {"bert": "curves.png", "score": "predictions.png", "orders": "permutation.png"}.items():
        assert picture in [file.path for file in client.list_artifacts(runs[stage])]


def test_mlflow_has_the_report(finished):
    (page,) = (path.read_text() for path in finished.folder.glob(".clozeline/artifacts/**/report.html"))
    assert f"<b>{finished.show('score')['metrics']['accuracy']:.3f}</b>" in page
    assert [part for part in ("dropped: excluded", "masked share", "[MASK]=", 'alt="curves"') if part not in page] == []
    assert "fails with" not in page


def test_the_served_model_and_the_workers_answer_as_the_command_does(finished):
    texts = [f"{text[:40]}\t{number}\n" for number, (text, _) in enumerate(reviews(PIECE_ROWS + 50, seed=9))]
    write_rows(finished.folder / "many.jsonl", [(text,) for text in texts])
    arguments = ("predict", "sentiment", "--input", "many.jsonl")
    expected = finished(*arguments, "--json").stdout
    spread = finished(*arguments, "--output", "answers.jsonl", "--set", "sentiment.resources={workers: 2, cpus: 0.5}")
    assert "2 of 2 pieces" in spread.stderr
    assert (finished.folder / "answers.jsonl").read_text() == expected
    assert not finished.processes()

    with served(finished, finished.show("sentiment")["mlflow_model"]) as ask:
        answers = ask({"dataframe_records": [{"text": text} for text in texts[PIECE_ROWS:]]}).json()["predictions"]
        assert answers == [json.loads(line) for line in expected.splitlines()[PIECE_ROWS:]]
        assert ask({"dataframe_records": [{"words": "Fine."}]}).status_code == 400


def test_plan_says_what_a_change_reruns(finished):
    assert finished.stale() == {}
    stale = finished.stale("--set", "sentiment.steps=5")
    assert list(stale) == ["sentiment", "score"]
    assert "steps 120 -> 5" in stale["sentiment"]
    assert finished.stale("--set", "bert.resources.zero=3", "--set", "bert.log_steps=7") == {}


def test_data_stages_and_scores_are_the_same_bytes_on_one_worker_as_on_two(finished):
    stages = ["corpus", "vocab", "masks", "orders", "score"]
    before = [finished.show(stage) for stage in stages]
    finished("run", *stages, "--force", *(f"--set={stage}.resources={{workers: 1, cpus: 1}}" for stage in stages))
    for old, new in zip(before, map(finished.show, stages), strict=True):
        assert old["path"] != new["path"]
        assert old["digest"] == new["digest"]
    assert finished.stale() == {}


def test_the_models_answer_and_an_export_gives_the_same_answer(finished):
    text = "The sunshine brings old music. The garden hides old friendship. The music follows old garden."
    answer = json.loads(finished("predict", "sentiment", text, "--json", "--with", "precision=fp32").stdout)
    finished("export", "sentiment", "exported")
    (theirs,) = transformers.pipeline("text-classification", str(finished.folder / "exported"))(text)
    assert answer["label"] == theirs["label"] == "good"
    assert answer["probabilities"]["good"] == pytest.approx(theirs["score"], abs=1e-5)
    assert "[MASK]=" in finished("inspect", "bert", "--step", "7").stdout


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("score.model=bert", "no head for a dataset's task"),
        ("bert.family=xlnet", "needs shards of `objective: plm`"),
        ("bert.shards=corpus", "corpus"),
        ("bert.memory=8", "has no `memory`"),
        ("sentiment.length=1024", "only 512 positions"),
        ("score.split=validation", "no validation rows"),
        ("held-out.split=test", "no test rows"),
        ("held-out.shards=orders", "objective: mlm"),
        ("labelled.label=stars", "stars"),
        ("labelled.train=absent.csv", "absent.csv"),
    ],
)
def test_a_mistake_gets_one_message_before_anything_runs(finished, change, message):
    stored = sorted((finished.folder / "runs").rglob("*"))
    (line,) = finished("run", "--set", change, status=2).stderr.splitlines()
    assert message in line
    assert sorted((finished.folder / "runs").rglob("*")) == stored


@pytest.mark.parametrize("source", ["data/all.csv", "./data", "data/*.csv"])
def test_a_corpus_that_would_take_in_test_texts_must_say_so(project, source):
    project.write("data/all.csv", "text,label\nFine.,good\n")
    stages = {"data": {"uses": "dataset", "train": "data/all.csv"}, "corpus": {"uses": "ingest", "sources": [source]}}
    project.write("pipeline.yaml", json.dumps({"stages": stages}))
    assert "exclude: [data]" in project("plan", status=2).stderr
    project("plan", "--set", "corpus.exclude=[]")


def test_the_wheel_has_the_stages_and_the_starters(project, tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    project.environment["PYTHONPATH"] = str(tmp_path / "site")
    (tmp_path / "site/pipeline/starters/pipeline.yaml").write_text(
        "# from the wheel\n" + (ROOT / "pipeline.yaml").read_text()
    )
    project("init")
    assert (project.folder / "pipeline.yaml").read_text().startswith("# from the wheel")
    assert "xlnet-score" in project.stale()


@pytest.mark.parametrize("example", [None, "own-data", "objectives"])
def test_init_writes_a_valid_pipeline(project, example):
    project("init", *(["--example", example] if example else []))
    project.write("data/labelled.csv", "text,label\nFine.,good\n")
    project.write("data/corpus/a.txt", "Some text.")
    assert any(stage.endswith("score") for stage in project.stale())
