"""For every task, in English and Chinese, `predict` gives the answers that `evaluate` scores."""

import json
import random
from dataclasses import replace

import pyarrow.parquet as pq
import pytest
import torch
import transformers

from pipeline.folder import Folder
from pipeline.stage import Artifact, Result
from stages.corpus.examples import Examples
from stages.dataset import Dataset
from stages.evaluate import Evaluate
from stages.load import Load
from stages.model_io.artifact import ModelArtifact, save_model
from stages.tasks import running
from stages.tasks.answering import answer
from stages.tasks.kinds import PREDICTIONS, TASKS
from stages.tasks.running import network_of
from stages.tasks.task import Setup
from stages.tasks.translation import Translation
from tests.checkpoints import load, write_checkpoint
from tests.harness import run_stage
from tests.reference import randomised
from tests.toy import corpus_of, shards_of
from tests.training import pretrain

FP32 = {"precision": "fp32"}
# The words of each convention, and the separator between them in raw text.
SCRIPTS = {
    "english": (["Mr.", "music", "garden", "1/2", "U.S.", "cafe\u0301", "old", "&amp;", "swamp"], " "),
    "chinese words": (["我们", "非常", "喜欢", "这个", "北京", "大学", "手机", "，"], ""),
    "chinese characters": (list("我们非常喜欢这个手机20-abc"), ""),
}


def generate_sentences(script, count, seed):
    """Some sentences are longer than the model's `length`."""
    rng = random.Random(seed)
    return [rng.choices(SCRIPTS[script][0], k=rng.choice([3, 5, 40])) for _ in range(count)]


def build_rows(task, script, count, seed):
    """Return the dataset's rows, and the same texts as `predict` takes them."""
    join = SCRIPTS[script][1].join
    rows = []
    queries = []
    for index, words in enumerate(generate_sentences(script, count, seed)):
        text = join(words)
        first_words = join(words[:2])
        untidy_text = f" <b>{text}</b>  \u00a0{first_words}\n"
        label = index % 2
        row, query = {
            "classification": ({"text": untidy_text, "label": "ab"[label]}, untidy_text),
            "pairs": ({"text": untidy_text, "text_pair": text, "label": "ab"[label]}, (untidy_text, text)),
            "regression": ({"text": untidy_text, "label": index}, untidy_text),
            "translation": ({"text": untidy_text, "label": first_words}, untidy_text),
            "tagging": ({"tokens": words, "tags": [f"B-{len(word)}" for word in words[:-1]] + ["O"]}, text),
            "qa": (
                {"context": untidy_text, "question": first_words, "answers": [{"text": "b", "answer_start": 2}]},
                (first_words, untidy_text),
            ),
        }[task]
        rows.append(row)
        queries.append(query)
    return rows, queries


def build_dataset(directory, task, script, **options):
    """Return the dataset and the queries of its test split."""
    paths = {}
    for seed, split in enumerate(("train", "test")):
        rows, queries = build_rows(task, script, 12, seed)
        paths[split] = str(directory / f"{split}.jsonl")
        (directory / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if task == "pairs":
        options |= {"text": ["text", "text_pair"]}
    stage = Dataset(task="classification" if task == "pairs" else task, **paths, **options)
    return run_stage(stage, directory / "dataset"), queries


def save_random_task_model(directory, encoder, dataset, strip_markup=None):
    """Save what `finetune` saves, with random weights, whose outputs depend on every token."""
    examples = Examples(dataset.folder)
    model = ModelArtifact(encoder.folder)
    setup = Setup("bert", examples.pair, strip_markup=strip_markup or examples.strip_markup)
    task = TASKS[examples.task].learning(model, examples.read("train"), examples.labels, 24, setup)
    network = randomised(network_of(task, new_head=True))
    output = Folder.at(directory)
    save_model(model.family, network, model.vocabulary, task.length, task.settings, output, network.state_dict())
    return Artifact(output, Result())


def assert_agreement(directory, model, dataset, queries):
    """Return the answers of `predict`."""
    run_stage(Evaluate(model="model", dataset="data", **FP32), directory / "scores", model=model, data=dataset)
    rows = pq.read_table(directory / "scores/output" / PREDICTIONS).to_pylist()
    predictions = list(answer(model.folder, queries, FP32))
    answers = [prediction.data for prediction in predictions]
    for row, actual in zip(rows, answers, strict=True):
        (key,) = {"label", "score", "tags", "answer", "translation"} & actual.keys()
        assert actual[key] == pytest.approx(row["predicted"], abs=1e-4)
        if "probabilities" in row:
            assert list(actual["probabilities"].values()) == pytest.approx(row["probabilities"], abs=1e-6)
    for row, prediction in zip(rows, predictions, strict=True):
        assert prediction.data["truncated_tokens"] == row["truncated_tokens"]
        assert prediction.data["truncated"] == ("[truncated: " in prediction.line) == (row["truncated_tokens"] > 0)
    return answers


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    directory = tmp_path_factory.mktemp("encoder") / "checkpoint"
    write_checkpoint(directory, "bert", transformers.BertForMaskedLM)
    return load(directory)


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize("task", sorted({*TASKS, "pairs"} - {"translation"}))
def test_predict_agrees_with_evaluate(tmp_path, encoder, task, script):
    dataset, queries = build_dataset(tmp_path, task, script)
    answers = assert_agreement(tmp_path, save_random_task_model(tmp_path / "model", encoder, dataset), dataset, queries)
    if task in ("classification", "regression", "pairs"):
        assert any(actual["truncated"] for actual in answers)


@pytest.fixture(scope="module")
def translator(tmp_path_factory):
    directory = tmp_path_factory.mktemp("translator")
    dataset, _ = build_dataset(directory, "translation", "english")
    documents = ["".join(words) for script in SCRIPTS for words in generate_sentences(script, 10, 0)]
    inputs = corpus_of(directory, documents, kind="bpe", size=300) | {"corpus": dataset}
    rows = shards_of(directory / "rows", inputs, objective="parallel", length=256)
    return pretrain(directory / "model", rows, family="transformer", layers=1, steps=0)


@pytest.mark.parametrize("script", ["english", "chinese words"])
def test_translation_agrees_with_evaluate(tmp_path, translator, script):
    assert_agreement(tmp_path, translator, *build_dataset(tmp_path, "translation", script))


def test_a_translation_reports_a_truncated_source(translator, monkeypatch):
    load_task = Translation.of
    monkeypatch.setattr(Translation, "of", lambda model: replace(load_task(model), length=8))
    monkeypatch.setattr(running, "_loaded", {})
    short, long = answer(translator.folder, ["old", "old " * 20], FP32)
    token_count = len(ModelArtifact(translator.folder).vocabulary.tokenizer.encode(" ".join(["old"] * 20)))
    assert (short.data["truncated"], long.data["truncated_tokens"]) == (False, token_count - 7)
    assert long.line == f"{long.data['translation']}\t[truncated: {token_count - 7} input tokens not read]"


def test_generation_reports_a_truncated_prompt(tmp_path):
    write_checkpoint(tmp_path / "checkpoint", "gpt", transformers.GPT2LMHeadModel, n_positions=16)
    prompts = ["%" * 15, "%" * 16, "%" * 30]  # one token for each character
    predictions = list(answer(load(tmp_path / "checkpoint").folder, prompts, {"max_tokens": 2}))
    assert [prediction.data["truncated_tokens"] for prediction in predictions] == [0, 4, 18]
    assert [prediction.line.endswith("tokens not read]") for prediction in predictions] == [False, True, True]


def test_evaluate_strips_markup_for_a_model_that_was_trained_without_it(tmp_path, encoder):
    dataset, queries = build_dataset(tmp_path, "classification", "english", strip_markup=False)
    model = save_random_task_model(tmp_path / "model", encoder, dataset, strip_markup=True)
    assert_agreement(tmp_path, model, dataset, queries)


@pytest.mark.parametrize("options", [{}, {"abstains": False}])
def test_a_loaded_reader_abstains_alike_in_predict_and_evaluate(tmp_path, options):
    reader = write_checkpoint(tmp_path / "checkpoint", "bert", transformers.BertForQuestionAnswering)
    with torch.no_grad():  # Equal logits, but for a larger one at position 0, which stands for no answer.
        for name, parameter in reader.named_parameters():
            parameter.fill_(1 if "LayerNorm.weight" in name else 0)
        reader.bert.embeddings.position_embeddings.weight[0, 0] = 1
        reader.qa_outputs.weight[:, 0] = 1
    reader.save_pretrained(tmp_path / "checkpoint")
    model = run_stage(Load(source=f"{tmp_path}/checkpoint/*", **options), tmp_path / "loaded")
    (tmp_path / "test.jsonl").write_text(json.dumps({"context": "old music", "question": "garden", "answers": []}))
    dataset = run_stage(Dataset(task="qa", test=str(tmp_path / "test.jsonl")), tmp_path / "dataset")
    (actual,) = assert_agreement(tmp_path, model, dataset, [("garden", "old music")])
    assert bool(actual["answer"]) == bool(options)
