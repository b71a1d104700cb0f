"""`finetune`, and `evaluate` on what it and `pretrain` make."""

import math
from collections import Counter

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import transformers

from pipeline.errors import UserError
from pipeline.folder import Folder
from stages.dataset import Dataset
from stages.evaluate import Evaluate
from stages.finetune import Finetune
from stages.ingest import Ingest
from stages.pretrain import Pretrain
from stages.shard import Shard
from tests.gloo import GlooWorkers
from tests.harness import Recorder, run_stage
from tests.reference import bert_inputs, bert_losses, load_whole
from tests.toy import corpus_of, dataset_of, reviews, shards_of, stored_rows
from tests.training import weights


def relabelled(rows):
    return [(text, {"bad": "NA", "good": "007"}[label]) for text, label in rows]


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    splits = {"train": reviews(200, 1), "validation": reviews(21, 2), "test": reviews(101, 3)}
    return dataset_of(tmp_path_factory.mktemp("data"), **{name: relabelled(rows) for name, rows in splits.items()})


def finetune(folder, model, data, workers=1, reporter=None, earlier_work=(), **options):
    stage = Finetune(model="model", dataset="data", precision="fp32", **options)
    return run_stage(
        stage,
        folder,
        workers=GlooWorkers(workers),
        reporter=reporter,
        earlier_work=earlier_work,
        model=model,
        data=data,
    )


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, toy_bert, labelled):
    return finetune(tmp_path_factory.mktemp("tuned"), toy_bert, labelled, epochs=10, batch_size=16, learning_rate=2e-3)


def evaluate(folder, model, **subject):
    stage = Evaluate(model="model", precision="fp32", **{name: name for name in subject})
    return run_stage(stage, folder, model=model, **subject)


def test_a_file_sorted_by_label_trains_well_and_every_row_is_scored_once(tmp_path, tuned, labelled, monkeypatch):
    monkeypatch.setattr("stages.tasks.evaluation.TASK_ROWS", 25)
    scores = evaluate(tmp_path, tuned, dataset=labelled).result
    rows = pq.read_table(tmp_path / "output/predictions.parquet").to_pylist()
    assert [(row["text"], row["label"]) for row in rows] == relabelled(reviews(101, 3))
    assert scores.counts["rows"] == 101
    assert scores.metrics["accuracy"] == sum(row["label"] == row["predicted"] for row in rows) / 101 > 0.95
    assert (tmp_path / "attachments/predictions.png").read_bytes().startswith(b"\x89PNG")


def test_transformers_gives_the_same_labels_and_probabilities(tuned):
    load_whole(transformers.AutoModelForSequenceClassification, tuned)
    texts = [text for text, _ in reviews(6, 4)] + ["Music."]
    ours = Finetune(model="model", dataset="data").predict(tuned, texts, {"precision": "fp32"})
    theirs = transformers.pipeline("text-classification", tuned.folder.path, top_k=None, truncation=True)(texts)
    for prediction, scores in zip(ours, theirs, strict=True):
        assert prediction.data["probabilities"] == pytest.approx({s["label"]: s["score"] for s in scores}, abs=1e-5)


def test_two_workers_fine_tune_and_validate_as_one(tmp_path, toy_bert, labelled):
    options = {"steps": 3, "batch_size": 5, "dropout": 0}
    one = finetune(tmp_path / "one", toy_bert, labelled, **options).result
    two = finetune(tmp_path / "two", toy_bert, labelled, 2, resources={"zero": 3}, **options).result
    assert (two.metrics["loss"], two.metrics["accuracy"]) == pytest.approx(
        (one.metrics["loss"], one.metrics["accuracy"])
    )
    assert round(one.metrics["accuracy"] * 21, 6).is_integer()


def test_a_label_that_is_not_in_training_is_named_and_changes_neither_the_head_nor_the_kind_of_f1(tmp_path, toy_bert):
    stray = [*reviews(10, 2), ("Old music.", "neutral")]
    data = dataset_of(tmp_path, train=reviews(20, 1), validation=stray, test=stray)
    model = finetune(tmp_path / "model", toy_bert, data, steps=30, learning_rate=0.01)
    assert model.folder.read_json("config.json")["label2id"] == {"bad": 0, "good": 1}
    scores = evaluate(tmp_path / "scores", model, dataset=data).result
    pairs = [(row["label"], row["predicted"]) for row in pq.read_table(tmp_path / "scores/output").to_pylist()]
    assert "'neutral'" in scores.notes[0]
    assert scores.metrics["accuracy"] == sum(label == guess for label, guess in pairs) / 11
    assert scores.metrics["f1"] == pytest.approx(
        2 * pairs.count(("good", "good")) / sum(pair.count("good") for pair in pairs)
    )


def test_a_dataset_with_none_of_the_models_labels_is_refused(tmp_path, tuned):
    with pytest.raises(UserError, match="knows the labels '007', 'NA', not 'bad', 'good'"):
        evaluate(tmp_path / "scores", tuned, dataset=dataset_of(tmp_path, test=reviews(4)))


def test_a_dataset_that_the_vocabulary_does_not_fit_is_refused(tmp_path, toy_bert):
    chinese = dataset_of(tmp_path, train=[("我喜欢", "good"), ("很难看", "bad")], test=[("好看", "good")])
    with pytest.raises(UserError, match="does not fit `data`: 100% of its tokens"):
        finetune(tmp_path / "model", toy_bert, chinese)


def test_labels_are_matched_by_name_and_not_by_position(tmp_path, tuned):
    only_last_label = dataset_of(tmp_path, test=relabelled(reviews(20, 5))[:10])
    assert evaluate(tmp_path / "scores", tuned, dataset=only_last_label).result.metrics["accuracy"] >= 0.9


def test_held_out_scores_equal_the_reference_and_a_counted_unigram_model(tmp_path, toy_bert, toy_masks, toy_corpus):
    scores = evaluate(tmp_path, toy_bert, shards=toy_masks).result
    rows = stored_rows(toy_masks, "validation")
    with torch.no_grad():
        masked, pair = bert_losses(load_whole(transformers.BertForPreTraining, toy_bert), rows)
    assert scores.counts["rows"] == len(rows)
    assert (scores.metrics["loss"], scores.metrics["nsp_loss"]) == pytest.approx((masked.item(), pair.item()), abs=1e-4)

    tokenizer = transformers.AutoTokenizer.from_pretrained(toy_bert.folder.path)
    documents = pq.read_table(f"{toy_corpus['corpus'].folder}/train")["sentences"].to_pylist()
    counts = Counter(token for text in documents for token in tokenizer.encode("".join(text))[1:-1])
    targets = [token for token in bert_inputs(rows)[1].flatten().tolist() if token >= 0]
    unigram = -sum(math.log((counts[token] + 1) / (counts.total() + len(tokenizer))) for token in targets) / len(
        targets
    )
    assert scores.metrics["unigram_loss"] == pytest.approx(unigram)
    assert scores.metrics["loss"] < unigram - 0.3


def test_shards_of_another_vocabulary_are_refused(tmp_path, toy_bert):
    other = shards_of(tmp_path, corpus_of(tmp_path, [text for text, _ in reviews(40)], size=60))
    with pytest.raises(UserError, match="different vocabularies"):
        evaluate(tmp_path / "scores", toy_bert, shards=other)


def test_each_layer_down_learns_more_slowly(tmp_path, toy_bert, labelled):
    """Adam's first update moves a weight by its learning rate."""
    options = {
        "steps": 1,
        "optimizer": "adamw",
        "learning_rate": 0.01,
        "weight_decay": 0,
        "clip": 0,
        "layer_decay": 0.5,
    }
    before, after = weights(toy_bert), weights(finetune(tmp_path, toy_bert, labelled, **options))
    names = [
        "pooler.dense",
        "encoder.layer.1.output.dense",
        "encoder.layer.0.output.dense",
        "embeddings.word_embeddings",
    ]
    moved = [(after[f"bert.{name}.weight"] - before[f"bert.{name}.weight"]).abs().max().item() for name in names]
    assert moved == pytest.approx([0.01, 0.005, 0.0025, 0.00125], rel=0.02)


def test_patience_stops_when_validation_worsens_keeps_the_best_and_never_looks_at_the_test_rows(tmp_path, toy_bert):
    swapped = [(text, {"good": "bad", "bad": "good"}[label]) for text, label in reviews(30, 2)]
    data = dataset_of(tmp_path, train=reviews(60, 1), validation=swapped, test=reviews(20, 3))
    options = {"steps": 200, "patience": 2, "validation_steps": 2, "warmup": 0, "learning_rate": 1e-3}
    model = finetune(tmp_path / "model", toy_bert, data, **options)
    steps = model.result.counts["steps"]
    assert model.result.notes[0] == f"Stopped at step {steps} of 200, and kept the model of step {steps - 4}."
    stage = Evaluate(model="model", dataset="data", split="validation", precision="fp32")
    scores = run_stage(stage, tmp_path / "scores", model=model, data=data).result
    assert scores.metrics["loss"] == pytest.approx(model.result.metrics["loss"], abs=1e-5)

    without = dataset_of(tmp_path / "without", train=reviews(60, 1), test=reviews(20, 3))
    with pytest.raises(UserError, match="watches validation rows, never test rows"):
        finetune(tmp_path / "refused", toy_bert, without, **options)


@pytest.fixture(scope="module")
def three_seeds(tmp_path_factory, toy_bert, labelled):
    return finetune(tmp_path_factory.mktemp("seeds"), toy_bert, labelled, steps=0, seeds=3)


class DiesInSecondSeed(Recorder):
    def progress(self, label, done, total):
        if label == "training seed-7":
            raise InterruptedError


class AllowsOnlySecondSeed(Recorder):
    def progress(self, label, done, total):
        assert label == "training seed-7"


def test_each_seed_is_the_model_of_that_seed_alone_and_a_rerun_repeats_no_finished_one(tmp_path, toy_bert, labelled):
    with pytest.raises(InterruptedError):
        finetune(tmp_path / "first", toy_bert, labelled, reporter=DiesInSecondSeed(), steps=3, seeds=(4, 7))
    earlier = [Folder.at(tmp_path / "first/work")]
    both = finetune(tmp_path / "both", toy_bert, labelled, 1, AllowsOnlySecondSeed(), earlier, steps=3, seeds=(4, 7))
    alone = finetune(tmp_path / "alone", toy_bert, labelled, steps=3, seeds=(7,))
    files = [folder.read("model.safetensors") for folder in (alone.folder, both.folder / "seed-7", both.folder)]
    assert files[0] == files[1] != files[2]


def test_a_baseline_is_a_model_or_its_evaluation_and_seeds_are_averaged(tmp_path, tuned, three_seeds, labelled):
    old = evaluate(tmp_path / "old", three_seeds, dataset=labelled)
    files = (tmp_path / "old/output").rglob("predictions.parquet")
    each = [np.mean([row["label"] == row["predicted"] for row in pq.read_table(file).to_pylist()]) for file in files]
    assert (len(each), old.result.metrics["accuracy"]) == (3, pytest.approx(np.mean(each)))
    by_model = evaluate(tmp_path / "a", tuned, dataset=labelled, baseline=three_seeds).result
    assert by_model == evaluate(tmp_path / "b", tuned, dataset=labelled, baseline=old).result
    assert by_model.metrics["difference"] == pytest.approx(by_model.metrics["accuracy"] - np.mean(each))
    assert by_model.notes[0].startswith("`model` is better than `baseline`: accuracy")
    for rows in (relabelled(reviews(8)), [(text, "NA") for text, _ in reviews(101, 3)]):
        with pytest.raises(UserError, match="`baseline` scored other rows or labels"):
            evaluate(tmp_path / "c", tuned, dataset=dataset_of(tmp_path / str(len(rows)), test=rows), baseline=old)


def test_test_rows_that_the_model_was_pretrained_on_are_counted_and_scored_apart(tmp_path, tuned):
    rows = relabelled(reviews(10, 6))
    inputs = corpus_of(tmp_path, [f"Once more: {text.upper()} So it ends." for text, _ in rows[:3]], validation=0)
    stages = {
        "corpus": Ingest(sources=[{"path": "text"}]),
        "rows": Shard(corpus="corpus", vocab="vocab"),
        "first": Pretrain(shards="rows"),
        "second": Pretrain(shards="rows", init="first"),
        "model": Finetune(model="second", dataset="data"),
        "data": Dataset(test="test.csv"),
    }
    stage = Evaluate(model="model", dataset="data").completed(stages)
    result = run_stage(stage, tmp_path / "scores", model=tuned, data=dataset_of(tmp_path, test=rows), **inputs).result
    assert (result.metrics["contamination"], result.counts["rows_not_in_corpus"]) == (0.3, 7)
    assert "3 of the 10 test rows occur in `corpus`" in result.notes[-1]


def test_a_few_rows_of_a_file_sorted_by_label_have_both_labels(tmp_path, toy_bert, labelled):
    model = finetune(tmp_path, toy_bert, labelled, steps=0, train_rows=20)
    assert (model.result.counts["rows"], len(model.folder.read_json("config.json")["id2label"])) == (20, 2)
