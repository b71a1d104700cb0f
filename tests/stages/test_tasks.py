"""Regression, tagging and QA from the files to `predict`, for each encoder."""

import io
import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from rich.console import Console
from seqeval.metrics import f1_score

from pipeline.errors import UserError
from pipeline.stage import Inspection
from stages.corpus.examples import Examples
from stages.dataset import Dataset
from stages.evaluate import Evaluate
from stages.finetune import Finetune
from stages.load import Load
from stages.pretrain import Pretrain
from stages.tasks.qa import QuestionAnswering
from stages.tasks.running import task_in
from stages.tasks.task import Setup
from stages.tokenization.spans import from_lists
from tests.gloo import GlooWorkers
from tests.harness import run_stage
from tests.reference import load_whole
from tests.toy import NOUNS, VERBS, corpus_of, reviews, shards_of, write_conll, write_rows, write_squad
from tests.training import weights

FP32 = {"precision": "fp32"}
CHINESE = "北京大学在一八九八年成立，校园里有未名湖和博雅塔。"


def finetune(folder, model, data, workers=1, **options):
    stage = Finetune(
        model="model", dataset="data", **FP32 | {"dropout": 0, "learning_rate": 8e-3, "optimizer": "adamw"} | options
    )
    return run_stage(stage, folder, workers=GlooWorkers(workers), model=model, data=data)


def evaluate(folder, model, data):
    """Its result, its predictions, and its worst mistakes as a person sees them."""
    stage, console = Evaluate(model="model", dataset="data", **FP32), Console(width=200, file=io.StringIO())
    scores = run_stage(stage, folder, model=model, data=data)
    console.print(*stage.inspect(Inspection(scores, {"data": data}, 0)))
    return scores.result, pq.read_table(folder / "output/predictions.parquet").to_pylist(), console.file.getvalue()


def predict(model, *texts):
    return [each.data for each in Finetune(model="model", dataset="data").predict(model, texts, FP32)]


@pytest.fixture(
    scope="module", params=[("bert", "wordpiece"), ("xlnet", "unigram"), ("modernbert", "bpe")], ids="-".join
)
def encoder(request, tmp_path_factory):
    (family, kind), folder = request.param, tmp_path_factory.mktemp("encoder")
    corpus = corpus_of(
        folder, [text for text, _ in reviews(60)] + [" ".join(CHINESE * n) for n in range(1, 9)], kind=kind, size=330
    )
    rows = shards_of(folder / "rows", corpus, length=32, objective="plm" if family == "xlnet" else "mlm")
    stage = Pretrain(shards="rows", family=family, width=32, heads=2, steps=0, initialisation="paper", **FP32)
    return run_stage(stage, folder / "model", workers=GlooWorkers(), rows=rows)


@pytest.fixture(scope="module")
def entities(tmp_path_factory):
    folder = tmp_path_factory.mktemp("entities")
    files = {split: write_conll(folder / f"{split}.conll", 60, seed) for seed, split in enumerate(("train", "test"))}
    return run_stage(Dataset(task="tagging", **files), folder)


def test_every_word_of_sentences_longer_than_the_model_is_tagged_and_scored(tmp_path, encoder, entities):
    model = finetune(tmp_path / "model", encoder, entities, length=16, steps=40)
    result, rows, _ = evaluate(tmp_path / "scores", model, entities)
    gold = Examples(entities.folder).read("test")["label"].to_pylist()
    assert result.counts["windowed_rows"] > 30
    assert result.counts["entities"] == sum(tag != "O" for tags in gold for tag in tags)
    assert result.metrics["f1"] == pytest.approx(f1_score(gold, [row["predicted"] for row in rows]))
    assert result.metrics["f1"] > 0.95

    ours, empty = predict(model, "Music hides the swamp.", "")
    found = [
        (each["type"], each["start"], each["end"]) for each in predict(model, "The music hides  swamp.")[0]["entities"]
    ]
    assert (found, empty["words"]) == ([("good", 4, 9), ("bad", 17, 22)], [])
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.folder.path)
    inputs = tokenizer([f" {word}" for word in ours["words"]], is_split_into_words=True, return_tensors="pt")
    theirs = load_whole(transformers.AutoModelForTokenClassification, model)
    best = theirs(**inputs).logits[0].argmax(1)
    assert ours["tags"] == [theirs.config.id2label[int(best[inputs.word_ids().index(word)])] for word in range(5)]


def test_a_word_that_gives_no_token_keeps_its_tag(tmp_path, toy_bert):
    (tmp_path / "odd.conll").write_text("music B-good\n\u200d O\nswamp B-bad\n\n" + "old" * 90 + " O\nnoise B-bad\n")
    data = run_stage(
        Dataset(task="tagging", train=str(tmp_path / "odd.conll"), test=str(tmp_path / "odd.conll")), tmp_path
    )
    result, _, shown = evaluate(tmp_path / "scores", finetune(tmp_path / "model", toy_bert, data, steps=0), data)
    assert (result.counts["words"], result.counts["entities"]) == (5, 3)
    assert "(bad)" in shown


@pytest.fixture(scope="module")
def questions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("questions")
    files = {split: write_squad(folder / f"{split}.json", 80, seed) for seed, split in enumerate(("train", "test"))}
    return run_stage(Dataset(task="qa", **files), folder)


@pytest.fixture(scope="module")
def reader(tmp_path_factory, encoder, questions):
    return finetune(tmp_path_factory.mktemp("reader"), encoder, questions, length=32, overlap=8, steps=60)


def test_a_reader_finds_answers_in_any_window_and_abstains_where_there_is_none(tmp_path, reader, questions):
    result, rows, _ = evaluate(tmp_path, reader, questions)
    assert result.counts["windowed_rows"] > 40 > result.counts["unanswerable_rows"] > 10
    assert min(result.metrics[name] for name in ("exact_match", "answerable_f1", "unanswerable_accuracy")) > 0.9
    assert all(row["text"][row["start"] :].startswith(row["predicted"]) for row in rows if row["predicted"])


def test_transformers_finds_the_same_span_with_the_same_confidence(reader):
    question, passage = "The garden", "The noise hides old music."
    assert list(Finetune(model="model", dataset="data").input_example(reader)) == ["question", "context"]
    (ours,) = predict(reader, (question, passage))
    theirs = load_whole(transformers.AutoModelForQuestionAnswering, reader)
    tokenizer, is_xlnet = (
        transformers.AutoTokenizer.from_pretrained(reader.folder.path),
        "XLNet" in type(theirs).__name__,
    )
    inputs = tokenizer(*(passage, question) if is_xlnet else (question, passage), return_tensors="pt")
    output, side = theirs(**inputs), int(not is_xlnet)
    is_read = (inputs["input_ids"][0] == tokenizer.cls_token_id) | torch.tensor(
        [at == side for at in inputs.sequence_ids()]
    )
    start, end = (
        each[0].masked_fill(~is_read, -torch.inf).softmax(0) for each in (output.start_logits, output.end_logits)
    )
    first, last = inputs.token_to_chars(int(start.argmax())).start, inputs.token_to_chars(int(end.argmax())).end
    assert ours["answer"] == passage[first:last].strip() == "music"
    assert ours["confidence"] == pytest.approx((start.max() * end.max()).item(), abs=1e-4)


@pytest.mark.parametrize(
    ("passage", "answer"),
    [("The old noise. " * 9 + "Old  garden music hides " + "the swamp. " * 9, "garden music"), (CHINESE * 3, "未名湖")],
    ids=["english", "chinese"],
)
def test_gold_spans_decode_to_the_original_answers(reader, passage, answer):
    task, sizes = task_in(reader.folder), range(1, 30, 3)
    answers = [[{"start": passage.rindex(answer), "text": answer}]] * len(sizes)
    asked = ["old " * size for size in sizes]
    examples = pa.table({"question": asked, "text": [passage] * len(sizes), "answers": answers})
    rows = task.labelled(examples, task.lay_out(examples))
    _, reads = from_lists(rows["first"])
    logits = np.zeros((reads.sum(), 2), np.float32)
    logits[(reads.cumsum() - reads)[:, None] + task.targets(rows), [0, 1]] = 9
    is_null = from_lists(rows["first"])[0] < 0
    decoded = task.decode(examples, rows, logits - is_null[:, None])
    assert decoded["predicted"] == [answer] * len(sizes)
    assert decoded["start"].to_pylist() == [passage.rindex(answer)] * len(sizes)


def test_an_answer_may_be_as_long_as_those_of_training(reader):
    model, passage = task_in(reader.folder).model, f"Old {CHINESE * 2} music."
    examples = pa.table({"question": ["old"], "text": [passage], "answers": [[{"start": 4, "text": CHINESE * 2}]]})
    for limit, is_found in ((None, True), (30, False)):
        task = QuestionAnswering.learning(model, examples, [], 400, Setup(model.family.template, answer_length=limit))
        rows = task.labelled(examples, task.lay_out(examples))
        logits = np.zeros((len(rows["first"][0]), 2), np.float32)
        logits[task.targets(rows), [0, 1]] = 9
        assert (task.decode(examples, rows, logits)["predicted"] == [CHINESE * 2]) == is_found


def test_prices_are_learnt_as_well_as_ratings_and_transformers_gives_the_same_numbers(tmp_path, encoder):
    chance, nouns = random.Random(0), [*NOUNS["good"], *NOUNS["bad"]]
    picks = [chance.randrange(8) for _ in range(100)]
    rows = [(f"The {nouns[pick]} {chance.choice(VERBS)}.", 250_000 + 40_000 * (pick // 4)) for pick in picks]
    files = {
        "train": write_rows(tmp_path / "train.jsonl", rows),
        "test": write_rows(tmp_path / "test.jsonl", rows[:30]),
    }
    data = run_stage(Dataset(task="regression", **files), tmp_path / "data")
    model = finetune(tmp_path / "model", encoder, data, steps=80, learning_rate=4e-3)
    result, scored, _ = evaluate(tmp_path / "scores", model, data)
    assert result.metrics["pearson"] > 0.95
    assert result.metrics["rmse"] < np.std([price for _, price in rows]) / 2
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.folder.path)
    theirs = load_whole(transformers.AutoModelForSequenceClassification, model)
    expected = theirs(**tokenizer(rows[0][0], return_tensors="pt")).logits.item()
    assert scored[0]["predicted"] == pytest.approx(predict(model, rows[0][0])[0]["score"]) == pytest.approx(expected)


@pytest.mark.parametrize("task", ["entities", "questions"])
def test_two_workers_train_a_task_as_one(tmp_path, toy_bert, task, request):
    data, options = request.getfixturevalue(task), {"steps": 2, "batch_size": 5, "length": 24, "layer_decay": 0.5}
    one = finetune(tmp_path / "one", toy_bert, data, **options)
    two = finetune(tmp_path / "two", toy_bert, data, 2, resources={"zero": 2, "micro_batch_size": 2}, **options)
    one, two = weights(one), weights(two)
    for found in (one, two):  # it shifts every position alike, so its gradient is only rounding
        found.pop("qa_outputs.bias", None)
    torch.testing.assert_close(one, two, rtol=0, atol=1e-4)


def test_a_loaded_reader_keeps_its_head(tmp_path, toy_bert, questions):
    transformers.BertForQuestionAnswering.from_pretrained(toy_bert.folder.path).save_pretrained(tmp_path / "theirs")
    transformers.AutoTokenizer.from_pretrained(toy_bert.folder.path).save_pretrained(tmp_path / "theirs")
    loaded = run_stage(Load(source=f"{tmp_path}/theirs/*"), tmp_path / "loaded")
    tuned = finetune(tmp_path / "tuned", loaded, questions, steps=0)
    assert torch.equal(weights(tuned)["qa_outputs.weight"], weights(loaded)["qa_outputs.weight"])


@pytest.mark.parametrize("task", ["entities", "questions"])
def test_an_evaluation_of_the_same_rows_serves_as_a_baseline(tmp_path, toy_bert, task, request):
    data = request.getfixturevalue(task)
    inputs = {"model": finetune(tmp_path / "model", toy_bert, data, steps=0), "data": data}
    old = run_stage(Evaluate(model="model", dataset="data"), tmp_path / "old", **inputs)
    new = run_stage(Evaluate(model="model", dataset="data", baseline="old"), tmp_path / "new", old=old, **inputs)
    assert (new.result.metrics["difference"], new.result.metrics["p_value"]) == (0, 1)


def test_a_model_of_another_task_is_refused_for_scoring_and_gets_a_new_head_for_training(
    tmp_path, toy_bert, entities, questions
):
    tagger = finetune(tmp_path / "tagger", toy_bert, entities, steps=0)
    with pytest.raises(UserError, match="`model` is for tagging, but `data` is for qa"):
        evaluate(tmp_path / "scores", tagger, questions)
    assert json.loads(finetune(tmp_path / "qa", tagger, questions, steps=0).folder.read("config.json"))[
        "architectures"
    ] == ["BertForQuestionAnswering"]
    again = finetune(tmp_path / "again", tagger, entities, steps=0, seeds=(5,))
    assert torch.equal(weights(again)["classifier.weight"], weights(tagger)["classifier.weight"])
