"""What `evaluate` and the report show beside a classifier's score."""

import re
from types import SimpleNamespace

import pytest
import torch
import transformers
from matplotlib.figure import Figure

from pipeline.manifest import Manifest, StoredInput
from pipeline.report.page import render
from stages.dataset import Dataset
from stages.evaluate import Evaluate
from stages.finetune import Finetune
from stages.load import Load
from tests.checkpoints import load, write_checkpoint
from tests.harness import run_stage
from tests.toy import dataset_of, reviews


def load_constant_classifier(directory, label_index):
    model_class = transformers.BertForSequenceClassification
    classifier = write_checkpoint(directory, "bert", model_class, id2label={0: "bad", 1: "good"})
    with torch.no_grad():
        classifier.classifier.bias[label_index] = 1000
    classifier.save_pretrained(directory)
    return load(directory)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """A model whose first seed always predicts bad and whose second always predicts good, and two datasets."""
    directory = tmp_path_factory.mktemp("inputs")
    model = load_constant_classifier(directory / "first", 0)
    second_seed = load_constant_classifier(directory / "second", 1)
    for name in second_seed.folder.sizes():
        second_seed.folder.copy(name, model.folder / "seed-1")
    splits = {"train": reviews(8, 1), "validation": reviews(8, 2), "test": reviews(12, 3)[4:]}
    return {
        "model": model,
        "data": dataset_of(directory / "data", **splits),
        "other": dataset_of(directory / "other", train=reviews(8, 4), test=reviews(8, 5)),
    }


def test_a_constant_classifier_is_named_beside_the_majority_baseline(tmp_path, inputs):
    result = run_stage(Evaluate(model="model", dataset="data"), tmp_path, **inputs).result
    assert (result.metrics["accuracy"], result.metrics["majority_accuracy"]) == (0.5, 0.75)
    assert {"majority_accuracy", "test_rows"} <= set(result.headline)
    for label in ("bad", "good"):
        assert f"`model` predicts '{label}' for every row with 1 of its 2 seeds" in " ".join(result.notes)


def test_rows_that_the_model_was_fine_tuned_on_in_another_dataset_are_scored_apart(tmp_path, inputs):
    stages = {
        "base": Load(source="name"),
        "data": Dataset(task="classification", test="test.jsonl"),
        "earlier": Dataset(task="classification", train="train.jsonl"),
        "model": Finetune(model="base", dataset="earlier"),
    }
    earlier = dataset_of(tmp_path / "earlier", train=reviews(12, 3)[:7], test=reviews(4, 6))
    stage = Evaluate(model="model", dataset="data").completed(stages)
    result = run_stage(stage, tmp_path, earlier=earlier, **inputs).result
    assert (result.counts["rows_in_training"], result.counts["rows_not_in_training"]) == (3, 5)
    assert "accuracy_not_in_training" in result.headline
    assert Evaluate(model="model", dataset="earlier").completed(stages).trained_on is None


def test_the_confusion_matrix_sums_all_seeds(tmp_path, inputs, monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    run_stage(Evaluate(model="model", dataset="data"), tmp_path, **inputs)
    (figure,) = figures
    assert [text.get_text() for text in figure.axes[0].texts] == ["2", "2", "6", "6"]
    assert figure.get_suptitle() == "test split, all 2 seeds pooled"


def build_report_entry(directory, name, inputs, **options):
    stage = Evaluate(model="model", **options)
    result = run_stage(stage, directory / name, **inputs).result
    manifest = Manifest.model_construct(
        **vars(result),
        config=stage.model_dump(exclude_unset=True),
        inputs={key: StoredInput(digest=key, location=key) for key in (stage.model, stage.dataset)},
        files={},
        seconds=1,
    )
    node = SimpleNamespace(kind=SimpleNamespace(name="evaluate"), uses="evaluate", inputs=[], written={})
    return SimpleNamespace(
        name=name, node=node, state="fresh", manifest=manifest, scores=["accuracy"], pictures={}, inspection=[]
    )


def test_the_report_has_a_labelled_panel_for_each_dataset_and_split(tmp_path, inputs):
    stages = {
        "final": {"dataset": "data"},
        "tuning": {"dataset": "data", "split": "validation"},
        "transfer": {"dataset": "other"},
        "repeated": {"dataset": "data", "split": "test"},
    }
    entries = [build_report_entry(tmp_path, name, inputs, **options) for name, options in stages.items()]
    results_section = render("toy", entries).decode().split('<section id="results">')[1].split("</section>")[0]
    panels = {
        panel.split("</h3>")[0].strip(): (
            re.findall(r'href="#stage-(\w+)"', panel),
            re.findall(r"majority baseline.*?<b>(.*?)</b>", panel, re.DOTALL),
        )
        for panel in results_section.split("<h3>")[1:]
    }
    assert panels == {
        "accuracy on the test split of data": (["final", "repeated"], ["0.750"]),
        "accuracy on the validation split of data": (["tuning"], ["0.500"]),
        "accuracy on the test split of other": (["transfer"], ["0.500"]),
    }
