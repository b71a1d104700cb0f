"""`export` writes one model, which keeps the settings and side files of the checkpoint that it derives from."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from pyarrow import fs

from pipeline.errors import UserError
from pipeline.folder import Folder
from pipeline.stage import Artifact, Result, SourceFile
from stages.finetune import Finetune
from stages.load import Load
from stages.pretrain import Pretrain
from tests.checkpoints import write_checkpoint
from tests.gloo import GlooWorkers
from tests.harness import run_stage
from tests.toy import dataset_of, reviews, shards_of

SOURCE_SETTINGS = {
    "hidden_dropout_prob": 0.2,
    "attention_probs_dropout_prob": 0.05,
    "initializer_range": 0.03,
    "custom_setting": "value",
}
SIDE_FILES = {
    "modules.json": json.dumps([{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]),
    "sentence_bert_config.json": '{"max_seq_length": 32}',
    "1_Pooling/config.json": '{"pooling_mode_cls_token": true}',
    "LICENSE": "Apache-2.0",
}
MODEL_FILES = ("config.json", "model.safetensors")


def load_directory(directory):
    paths = sorted(path for path in directory.rglob("*") if path.is_file())
    files = [SourceFile(str(path), fs.LocalFileSystem(), str(path), path.stat().st_size) for path in paths]
    return run_stage(Load(source=str(directory)), directory.with_name("loaded"), files=lambda _: files)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    directory = tmp_path_factory.mktemp("source") / "checkpoint"
    write_checkpoint(directory, "bert", transformers.BertModel, **SOURCE_SETTINGS).half().save_pretrained(directory)
    for name, text in (SIDE_FILES | {"generation_config.json": "{}", "onnx/config.json": "{}"}).items():
        Folder.at(directory).write(name, text.encode())
    (directory / "2_Dense").mkdir()
    torch.save({"linear.weight": torch.eye(2)}, directory / "2_Dense/pytorch_model.bin")
    return load_directory(directory)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, toy_corpus, source):
    directory = tmp_path_factory.mktemp("inputs")
    shards = shards_of(directory / "shards", toy_corpus | {"vocab": source}, length=32)
    return {"source": source, "rows": shards, "labels": dataset_of(directory / "labels", train=reviews(16))}


def train_and_export(stage, directory, inputs):
    artifact = run_stage(stage, directory, workers=GlooWorkers(), **inputs)
    destination = Folder.at(directory / "exported")
    stage.export(artifact, destination, {})
    return Artifact(destination, artifact.result)


def test_continued_and_fine_tuned_models_keep_source_settings_and_side_files(tmp_path, inputs):
    stage = Pretrain(init="source", shards="rows", steps=1, batch_size=2, validation_rows=2)
    continued = train_and_export(stage, tmp_path / "continued", inputs)
    stage = Finetune(model="continued", dataset="labels", steps=1, batch_size=2, seeds=2)
    tuned = train_and_export(stage, tmp_path / "tuned", inputs | {"continued": continued})
    for directory in (inputs["source"].folder, continued.folder, tuned.folder):
        assert directory.read_json("config.json").items() >= SOURCE_SETTINGS.items()
        assert {name: directory.read(name).decode() for name in SIDE_FILES} == SIDE_FILES
        assert directory.folders() == ["1_Pooling", "2_Dense"]
        assert list((directory / "2_Dense").sizes()) == ["model.safetensors"]
        assert safetensors.torch.load(directory.read("2_Dense/model.safetensors"))["linear.weight"].equal(torch.eye(2))
    assert continued.folder.has("generation_config.json")
    assert not tuned.folder.has("generation_config.json")
    assert transformers.AutoModelForSequenceClassification.from_pretrained(tuned.folder.path).dtype == torch.float32
    assert len(list(Pretrain(shards="rows").predict(continued, ["old [MASK]"], {}))) == 1


def test_dropout_option_overrides_source_dropout(tmp_path, inputs):
    stage = Pretrain(init="source", shards="rows", steps=0, dropout=0, validation_rows=2)
    continued = train_and_export(stage, tmp_path / "continued", inputs)
    stage = Finetune(model="continued", dataset="labels", steps=0)
    tuned = train_and_export(stage, tmp_path / "tuned", inputs | {"continued": continued})
    for artifact, expected in ((continued, 0), (tuned, 0.1)):
        config = artifact.folder.read_json("config.json")
        assert config["hidden_dropout_prob"] == config["attention_probs_dropout_prob"] == expected


@pytest.mark.parametrize(("keep", "expected"), [("start", "right"), ("end", "left")])
def test_exported_tokenizer_truncates_as_in_training(tmp_path, inputs, keep, expected):
    tuned = train_and_export(Finetune(model="source", dataset="labels", steps=0, keep=keep), tmp_path, inputs)
    assert transformers.AutoTokenizer.from_pretrained(tuned.folder.path).truncation_side == expected


def test_randomly_initialized_head_refuses_to_predict(source):
    with pytest.raises(UserError, match="no language-model head"):
        list(Load(source="name").predict(source, ["old [MASK]"], {}))


def export_selected_model(tmp_path, options, metrics):
    """Each stored file holds the name of its directory."""
    directory = Folder.at(tmp_path / "artifact")
    for prefix in ("", "best/", "seed-4/", "seed-4/best/", "seed-5/"):
        for name in MODEL_FILES:
            directory.write(prefix + name, prefix.encode())
    destination = Folder.at(tmp_path / "exported")
    stage = Finetune(model="model", dataset="labels", seeds=3)
    stage.export(Artifact(directory, Result(metrics=metrics)), destination, options)
    return {name: Path(destination.path, name).read_text() for name in destination.sizes()}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ""),
        ({"seed": 3}, ""),
        ({"best": True}, "best/"),
        ({"seed": 4}, "seed-4/"),
        ({"seed": 4, "best": True}, "seed-4/best/"),
        ({"seed": 5, "best": True}, "seed-5/"),
    ],
)
def test_export_writes_only_the_selected_model(tmp_path, options, expected):
    assert export_selected_model(tmp_path, options, {"loss": 1.0}) == dict.fromkeys(MODEL_FILES, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"seed": 0}, "the seeds are 3, 4, 5"), ({"best": True}, "no validation rows"), ({"step": 1}, "takes seed, best")],
)
def test_export_refuses_an_invalid_selection(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        export_selected_model(tmp_path, options, {})
