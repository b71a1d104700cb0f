"""A loaded classifier, whose checkpoint does not record whether it takes pairs, under `clozeline predict`."""

import json
from types import SimpleNamespace

import pytest
import torch
import transformers

from pipeline.commands import predict
from pipeline.errors import UserError
from stages.load import Load
from tests.checkpoints import load, tokenizer_of, write_checkpoint

INPUTS = [("old", "music"), ("old garden",), ("old", "noise")]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    directory = tmp_path_factory.mktemp("classifier") / "checkpoint"
    reference_model = write_checkpoint(directory, "bert", transformers.BertForSequenceClassification)
    return SimpleNamespace(artifact=load(directory), reference_model=reference_model)


def predict_probabilities(classifier, texts=(), path=None, options=()):
    stage = Load(source="name")
    resolved = SimpleNamespace(stage=stage, attempt=classifier)
    request = predict.read(None, resolved, texts, path and str(path), None, ["precision=fp32", *options])
    predictions = stage.predict(classifier.artifact, request.queries, request.options)
    return torch.tensor([list(prediction.data["probabilities"].values()) for prediction in predictions])


@torch.no_grad()
def compute_expected_probabilities(classifier, inputs):
    encodings = [tokenizer_of("bert")(*texts, return_tensors="pt") for texts in inputs]
    return torch.cat([classifier.reference_model(**encoding).logits.softmax(1) for encoding in encodings])


def write_json_lines(path, inputs):
    rows = (dict(zip(("text", "text_pair"), texts, strict=False)) for texts in inputs)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_two_texts_are_a_pair_in_arguments_lines_and_json_lines(tmp_path, classifier):
    lines = ["\t".join(texts) for texts in INPUTS]
    (tmp_path / "in.txt").write_text("\n".join(lines))
    expected = compute_expected_probabilities(classifier, INPUTS)
    torch.testing.assert_close(predict_probabilities(classifier, lines), expected)
    for path in (tmp_path / "in.txt", write_json_lines(tmp_path / "in.jsonl", INPUTS)):
        torch.testing.assert_close(predict_probabilities(classifier, path=path), expected)


def test_pair_true_reads_json_lines_and_refuses_a_single_text(tmp_path, classifier):
    path = write_json_lines(tmp_path / "in.jsonl", INPUTS[::2])
    actual = predict_probabilities(classifier, path=path, options=["pair=true"])
    torch.testing.assert_close(actual, compute_expected_probabilities(classifier, INPUTS[::2]))
    with pytest.raises(UserError, match="takes a pair of texts"):
        predict_probabilities(classifier, path=write_json_lines(path, INPUTS), options=["pair=true"])


def test_a_tab_is_text_in_json_lines_and_with_pair_false(tmp_path, classifier):
    expected = compute_expected_probabilities(classifier, [("old music",)])
    path = write_json_lines(tmp_path / "in.jsonl", [("old\tmusic",)])
    torch.testing.assert_close(predict_probabilities(classifier, path=path), expected)
    torch.testing.assert_close(predict_probabilities(classifier, ["old\tmusic"], options=["pair=false"]), expected)
