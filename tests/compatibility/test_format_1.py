"""The store that commit cd50595 wrote still opens and gives that commit's outputs. See `write_format_1.py`.

Its stages become stale as their versions rise, so every command passes `--stale`. Use only the CLI, the stage classes
and `pipeline` here, so that no refactoring of the models changes this file.
"""

import hashlib
import json
import re
import tarfile
from pathlib import Path

import pytest
import safetensors.torch
import torch

from pipeline.cli import execute
from pipeline.folder import Folder
from pipeline.spec import load_spec
from pipeline.stage import Artifact, Result
from tests.compatibility.write_format_1 import INTERRUPTED_STAGES, PREDICT_ARGUMENTS
from tests.gloo import GlooWorkers
from tests.harness import run_stage

FAMILIES = ["bert", "modernbert", "xlnet", "transformer-xl", "gpt", "elmo", "awd-lstm", "transformer"]
FINETUNED_MODELS = ["bert-classifier", "awd-lstm-classifier", "elmo-tagger"]
EVALUATIONS = [f"{model}-score" for model in [*FAMILIES, "classifier"]]
DATASETS = ["labelled", "entities", "pairs"]
VOCABULARIES = ["subwords", "words", "bytes"]
SHARDS = ["masks", "packed", "orders", "stream", "bidirectional", "parallel"]
DATA_STAGES = ["corpus", *DATASETS, *VOCABULARIES, *SHARDS]
FINISHED_STAGES = [*DATA_STAGES, "vectors", *FAMILIES, *FINETUNED_MODELS, *EVALUATIONS]
TOLERANCE = 1e-4


@pytest.fixture(scope="module")
def fixture_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format_1")
    with tarfile.open(Path(__file__).with_name("format_1.tar.xz")) as archive:
        archive.extractall(directory)
    return directory


@pytest.fixture(scope="module")
def spec(fixture_directory):
    return load_spec(fixture_directory / "project/pipeline.yaml", ())


@pytest.fixture(scope="module")
def expected(fixture_directory):
    return json.loads((fixture_directory / "expected.json").read_text())


@pytest.fixture(scope="module")
def manifest_paths(fixture_directory):
    paths = fixture_directory.glob("project/runs/*/*/*/manifest.json")
    return {json.loads(path.read_text())["stage"]: path for path in paths}


@pytest.fixture(scope="module")
def artifacts(manifest_paths):
    def load_artifact(path):
        manifest = json.loads(path.read_text())
        return Artifact(Folder.at(path.with_name("output")), Result(manifest["counts"], manifest["metrics"]))

    return {stage: load_artifact(path) for stage, path in manifest_paths.items()}


@pytest.fixture
def run_command(fixture_directory, capsys):
    def run(*arguments):
        status = execute([*arguments, "--stale", "--file", str(fixture_directory / "project/pipeline.yaml")])
        output = capsys.readouterr()
        assert status == 0, output.err
        return output.out

    return run


def assert_contains(actual, expected):
    """Compare JSON values, with floats to `TOLERANCE`. An object in `actual` may have gained keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=TOLERANCE, abs=TOLERANCE)
    else:
        assert actual == expected


def drop_throughput(metrics):
    return {name: value for name, value in metrics.items() if not name.endswith("_per_second")}


def test_every_stored_artifact_is_tested(manifest_paths):
    assert sorted(manifest_paths) == sorted(FINISHED_STAGES)


@pytest.mark.parametrize("stage", FINISHED_STAGES)
def test_show_prints_the_whole_manifest(run_command, manifest_paths, stage):
    manifest = json.loads(run_command("show", stage, "--json"))
    assert_contains(manifest, json.loads(manifest_paths[stage].read_text()))


@pytest.mark.parametrize("stage", [stage for stage in FINISHED_STAGES if stage != "vectors"])
def test_export_copies_every_file(run_command, manifest_paths, tmp_path, stage):
    run_command("export", stage, str(tmp_path))
    for name, file in json.loads(manifest_paths[stage].read_text())["files"].items():
        assert hashlib.sha256((tmp_path / name).read_bytes()).hexdigest() == file["sha256"]


def test_export_writes_a_vector_for_every_word(run_command, artifacts, tmp_path):
    run_command("export", "vectors", str(tmp_path))
    (path,) = tmp_path.iterdir()
    header, *rows = path.read_text().splitlines()
    assert header == f"{len(rows)} 8"
    assert len(rows) >= artifacts["vectors"].result.counts["words"]
    assert "garden" in {row.split()[0] for row in rows}


@pytest.mark.parametrize("stage", [*DATA_STAGES, "vectors", *FAMILIES, "classifier-score"])
def test_inspect_prints_the_stored_text(run_command, stage):
    assert re.search(r"\b(very|old|und)\b", run_command("inspect", stage))


@pytest.mark.parametrize("stage", PREDICT_ARGUMENTS)
def test_predict_gives_the_recorded_outputs(run_command, expected, stage):
    recorded = expected["predictions"][stage]
    lines = run_command("predict", stage, *recorded["arguments"], "--json").splitlines()
    assert_contains([json.loads(line) for line in lines], recorded["outputs"])


@pytest.mark.parametrize("stage", EVALUATIONS)
def test_evaluate_reproduces_the_stored_metrics(spec, artifacts, tmp_path, stage):
    """A loss reveals a misread weight that greedy generation would hide."""
    evaluation = run_stage(spec.node(stage).stage, tmp_path, **artifacts)
    assert_contains(evaluation.result.metrics, drop_throughput(artifacts[stage].result.metrics))


@pytest.mark.parametrize("stage", INTERRUPTED_STAGES)
def test_interrupted_run_resumes_to_the_recorded_model(fixture_directory, spec, artifacts, expected, tmp_path, stage):
    recorded = expected["resumed"][stage]
    (work_directory,) = fixture_directory.glob(f"project/runs/pretrain/{recorded['fingerprint']}/*/work")
    model = run_stage(
        spec.node(stage).stage, tmp_path, workers=GlooWorkers(), earlier_work=[Folder.at(work_directory)], **artifacts
    )
    assert any("checkpoint of step 8" in note for note in model.result.notes)
    assert_contains(model.result.counts, recorded["counts"])
    assert_contains(model.result.metrics, drop_throughput(recorded["metrics"]))
    actual_weights = safetensors.torch.load(model.folder.read("model.safetensors"))
    expected_weights = safetensors.torch.load_file(fixture_directory / f"{stage}.safetensors")
    torch.testing.assert_close(actual_weights, expected_weights, rtol=0, atol=TOLERANCE)
