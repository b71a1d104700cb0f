"""Checkpoints that come with the head of a task."""

import pytest
import torch
import transformers

from pipeline.errors import UserError
from pipeline.folder import Folder
from pipeline.stage import Artifact, Result
from stages.load import Load
from stages.model_io.artifact import ModelArtifact, save_model
from stages.model_io.hf_weights import to_hf_tensors
from stages.models.config import ModelConfig
from stages.models.heads import QuestionAnsweringModel, SequenceClassificationModel, TokenClassificationModel
from stages.models.registry import FAMILIES
from stages.pretrain import Pretrain
from stages.tokenization.vocabulary import Vocabulary
from tests.checkpoints import CONFIGS, load, tokenizer_of, write_checkpoint
from tests.gloo import GlooWorkers
from tests.harness import local_files, run_stage
from tests.reference import load_whole, randomised
from tests.toy import shards_of
from tests.training import weights

LABELS = {0: "zebra", 1: "ant", 2: "moth"}
TASKS = {
    "classification": (transformers.AutoModelForSequenceClassification, {"id2label": LABELS}),
    "regression": (transformers.AutoModelForSequenceClassification, {"num_labels": 1}),
    "tagging": (transformers.AutoModelForTokenClassification, {"id2label": LABELS}),
    "qa": (transformers.AutoModelForQuestionAnswering, {}),
}


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tagger") / "checkpoint"
    write_checkpoint(folder, "bert", transformers.BertForTokenClassification, id2label=LABELS)
    return load(folder)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("family", CONFIGS)
@torch.no_grad()
def test_a_head_is_kept_with_its_labels_and_its_answers(tmp_path, family, task):
    auto_class, settings = TASKS[task]
    original = write_checkpoint(tmp_path / "theirs", family, auto_class, **settings)
    loaded = load(tmp_path / "theirs")
    assert (ModelArtifact(loaded.folder).task, loaded.result.notes) == (task, [])
    again, ids = load_whole(auto_class, loaded), torch.arange(9, 29)[None]
    assert (type(again), again.config.id2label) == (type(original), original.config.id2label)
    torch.testing.assert_close(again(ids)[0], original(ids)[0])
    exported = transformers.AutoTokenizer.from_pretrained(loaded.folder.path)
    for texts in (["a fine film"], ["is it fine", "it is"]) if family != "modernbert" else ():  # its toy has no markers
        assert exported(*texts)["input_ids"] == tokenizer_of(family)(*texts)["input_ids"]
    assert list(Load(source="x").input_example(loaded)) == (["question", "context"] if task == "qa" else ["text"])


@pytest.mark.parametrize(("head", "task"), [(TokenClassificationModel, "tagging"), (QuestionAnsweringModel, "qa")])
@pytest.mark.parametrize("family", [*CONFIGS, "transformer-xl"])
def test_our_own_heads_load_whole_in_transformers(tmp_path, toy_corpus, family, head, task):
    vocabulary, artifact = Vocabulary.load(toy_corpus["vocab"].folder), Artifact(Folder.at(tmp_path), Result())
    network = head(FAMILIES[family], ModelConfig(vocabulary.size, 2, 16, 2, 24, max_positions=32), 2)
    save_model(FAMILIES[family], network, vocabulary, 32, {}, artifact.folder, network.state_dict())
    assert type(load_whole(TASKS[task][0], artifact)).__name__ == network.architecture


@pytest.mark.parametrize(
    ("family", "model_class", "settings", "reason"),
    [
        ("bert", "BertForSequenceClassification", {"problem_type": "multi_label_classification"}, "multi_label"),
        ("bert", "BertForSequenceClassification", {"problem_type": "regression"}, "regression with 2 outputs"),
        ("xlnet", "XLNetForQuestionAnswering", {}, "XLNetForQuestionAnsweringSimple"),
        ("xlnet", "XLNetForSequenceClassification", {"summary_type": "first"}, "does not reproduce"),
    ],
)
def test_a_head_that_we_would_compute_wrongly_is_left_out(tmp_path, family, model_class, settings, reason):
    write_checkpoint(tmp_path / "theirs", family, getattr(transformers, model_class), **settings)
    loaded = load(tmp_path / "theirs")
    assert ModelArtifact(loaded.folder).task is None
    assert "left out" in loaded.result.notes[0]
    assert reason in loaded.result.notes[0]


@pytest.mark.parametrize(
    ("head", "outputs", "kept"),
    [
        (TokenClassificationModel, 3, True),
        (TokenClassificationModel, 4, False),
        (SequenceClassificationModel, 3, False),
    ],
)
def test_a_head_never_fills_that_of_another_task_or_size(tagger, head, outputs, kept):
    model = ModelArtifact(tagger.folder)
    network = randomised(head(model.family, model.config, outputs), seed=1)
    model.load_weights(network, optional=("tagger.", "classifier.", "backbone.pooler."))
    filled, stored = to_hf_tensors(network, network.state_dict()), weights(tagger)
    assert {name for name in stored if not torch.equal(filled[name], stored[name])} == (
        set() if kept else {"classifier.weight", "classifier.bias"}
    )


def test_a_task_model_is_no_language_model_but_can_start_one(tmp_path, tagger, toy_corpus):
    with pytest.raises(UserError, match="tagging model, with no language-model head"):
        ModelArtifact(tagger.folder).load_language_model()
    rows = shards_of(tmp_path / "rows", {**toy_corpus, "vocab": tagger}, length=32)
    stage = Pretrain(init="base", shards="rows", steps=0, precision="fp32")
    started = run_stage(stage, tmp_path, workers=GlooWorkers(), base=tagger, rows=rows)
    assert "started at random" in started.result.notes[-1]
    before, after = weights(tagger), weights(started)
    assert all(torch.equal(tensor, after[name]) for name, tensor in before.items() if name.startswith("bert."))


def test_a_loaded_classifier_of_pairs_takes_two_columns(tmp_path):
    write_checkpoint(tmp_path / "theirs", "bert", transformers.BertForSequenceClassification, id2label=LABELS)
    stage = Load(source=str(tmp_path / "theirs"), pair=True)
    loaded = run_stage(
        stage, tmp_path, files=lambda source: local_files(source.model_copy(update={"path": f"{source.path}/*"}))
    )
    assert list(stage.input_example(loaded)) == ["text", "text_pair"]
    one, other = (
        each.data["probabilities"] for each in stage.predict(loaded, [("old", "music"), ("old", "noise")], {})
    )
    assert one != other
