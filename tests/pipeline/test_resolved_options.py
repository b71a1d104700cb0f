"""The built-in stages' resolved options in MLflow, `show` and the report, and the columns of their MLflow models."""

import json

import pandas as pd
import pytest
import transformers

from pipeline import mlflow_home
from stages.embed import Embed
from stages.shard import Shard
from stages.vocab import Vocab
from tests.checkpoints import write_checkpoint
from tests.gloo import GlooWorkers
from tests.harness import Recorder
from tests.pipeline.conftest import ThreadCluster
from tests.toy import reviews, write_rows

SPEC = """
name: toy
stages:
  corpus: {uses: ingest, sources: [{path: corpus.jsonl}]}
  vocab: {uses: vocab, corpus: corpus}
  rows: {uses: shard, corpus: corpus, vocab: vocab, length: 32}
  bert: {uses: pretrain, shards: rows, width: 16, steps: 1, batch_size: 2, validation_rows: 2}
  longer: {uses: pretrain, init: bert, shards: rows, steps: 0, validation_rows: 2}
  labels: {uses: dataset, train: labels.jsonl}
  tuned: {uses: finetune, model: longer, dataset: labels}
"""
CUSTOM_STAGE = """
from pipeline.stage import Result, Stage

class Adapt(Stage):
    rate: float = 1.0

    def run(self, context):
        return Result(resolved={"rate": 0.5})
"""
PAIR = {"text": "old", "text_pair": "music"}


def get_parameters(project):
    """Return the parameters of each MLflow run by its name."""
    from mlflow import MlflowClient

    client = MlflowClient(mlflow_home.tracking_uri(project.spec()))
    runs = client.search_runs([client.get_experiment_by_name("toy").experiment_id])
    return {run.info.run_name: run.data.params for run in runs}


def load_served_model(project, stage, monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_home.tracking_uri(project.spec()))
    return mlflow.pyfunc.load_model(project.show(stage)["mlflow_model"], model_config={"with": {"precision": "fp32"}})


def test_failed_and_resumed_runs_record_only_resolved_options_that_apply(tracked, monkeypatch):
    tracked.write("pipeline.yaml", SPEC)
    tracked.write("corpus.jsonl", "".join(json.dumps({"text": text}) + "\n" for text, _ in reviews(100)))
    write_rows(tracked.folder / "labels.jsonl", reviews(16))
    monkeypatch.setattr(ThreadCluster, "workers", lambda *_: GlooWorkers())
    monkeypatch.setattr(ThreadCluster, "reporter", lambda *_: Recorder())
    with monkeypatch.context() as failure:
        failure.setattr(GlooWorkers, "together", lambda *_: 1 / 0)
        tracked("run", "bert", status=1)
    expected = {"learning_rate": "0.01", "optimizer": "muon", "layers": "2", "width": "16", "dropout": "0.0"}
    assert get_parameters(tracked)["bert"].items() >= expected.items()
    assert "precision" not in get_parameters(tracked)["bert"]

    tracked("run")
    parameters = get_parameters(tracked)
    assert parameters["bert"].items() >= (expected | {"workers": "1", "compile": "false"}).items()
    assert parameters["bert"]["precision"] in ("bf16", "fp32")
    assert parameters["bert"]["attention"]
    assert parameters["tuned"].items() >= {"epochs": "3", "length": "32", "dropout": "0.1", "keep": "start"}.items()
    assert parameters["rows"]["mask_rate"] == "0.15"
    assert parameters["vocab"]["size"] == "32000"
    inapplicable_options = {
        "vocab": {"new_words"},
        "rows": {"bi_data", "direction"},
        "bert": {"label_smoothing", "memory", "epochs"},
        "longer": {"size", "initialisation"},
        "tuned": {"overlap", "answer_length", "oov"},
    }
    for stage, names in inapplicable_options.items():
        resolved = tracked.show(stage)["resolved"]
        assert not names & (parameters[stage].keys() | resolved.keys())
        assert resolved.keys() <= parameters[stage].keys()
        assert not {"null", "auto"} & set(parameters[stage].values())
        assert not [name for name in parameters[stage] if name.startswith("final/")]
    assert "learning_rate: 0.01" in tracked("show", "bert").err
    tracked("report", "bert", "-o", str(tracked.folder / "report.html"))
    assert "<dt>learning_rate</dt><dd>0.01</dd>" in (tracked.folder / "report.html").read_text()

    # The fine-tuned classifier takes single texts.
    tracked.write("pairs.jsonl", json.dumps(PAIR))
    assert "has `text_pair`" in tracked.refusal("predict", "tuned", "--input", str(tracked.folder / "pairs.jsonl"))
    assert json.loads(tracked("predict", "tuned", "old\tmusic", "--json").out)["text"] == "old\tmusic"
    model = load_served_model(tracked, "tuned", monkeypatch)
    assert model.predict(pd.DataFrame([{"text": "old"}]))[0]["text"] == "old"
    with pytest.raises(Exception, match="has `text_pair`"):
        model.predict(pd.DataFrame([PAIR]))


def test_parameter_that_the_run_changes_is_logged_as_final(tracked):
    tracked.write("adapt.py", CUSTOM_STAGE)
    tracked.write("pipeline.yaml", "{name: toy, stages: {adapt: {uses: adapt.py:Adapt}}}")
    tracked("run")
    assert get_parameters(tracked)["adapt"].items() >= {"rate": "1.0", "final/rate": "0.5"}.items()


def test_served_loaded_classifier_takes_single_texts_and_pairs(tracked, monkeypatch):
    write_checkpoint(tracked.folder / "checkpoint", "bert", transformers.BertForSequenceClassification)
    tracked.write("pipeline.yaml", "{name: toy, stages: {model: {uses: load, source: ./checkpoint}}}")
    tracked("run")
    output = tracked("predict", "model", "old\tmusic", "old", "--json", "--with", "precision=fp32").out
    expected = [json.loads(line) for line in output.splitlines()]
    model = load_served_model(tracked, "model", monkeypatch)
    assert model.predict(pd.DataFrame([PAIR, {"text": "old"}])) == expected
    assert model.predict(pd.DataFrame([{"text": "old"}])) == expected[1:]


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        (Embed(corpus="corpus", vocab="vocab", method="glove"), {"window": 15, "learning_rate": 0.1}),
        (Shard(corpus="corpus", vocab="vocab", objective="plm"), {"reuse_len": 64, "nsp": None}),
        (Shard(corpus="corpus", vocab="vocab", nsp=False), {"mask_rate": 0.3, "pairings": None}),
        (Vocab(corpus="corpus", kind="word"), {"min_count": 5, "size": None, "lowercase": True}),
        (Vocab(corpus="corpus", extend="base"), {"min_count": 5, "kind": None}),
    ],
)
def test_data_stages_resolve_their_defaults(stage, expected):
    assert stage.resolve_options(None).items() >= expected.items()
