import os

import pytest

from stages.pretrain import Pretrain
from tests.gloo import GlooWorkers
from tests.harness import run_stage
from tests.training import SMALL, assert_same_model


class PretrainWithoutCompiler(Pretrain):
    def _train(self, *arguments):
        os.environ["CXX"] = "/no/such/compiler"
        return super()._train(*arguments)


def train_one_layer(directory, shards, should_compile, stage_class=Pretrain):
    stage = stage_class(shards="rows", layers=1, steps=2, batch_size=7, resources={"compile": should_compile}, **SMALL)
    return run_stage(stage, directory, workers=GlooWorkers(gpus=0), rows=shards)


@pytest.fixture(scope="module")
def eager_model(tmp_path_factory, toy_masks):
    return train_one_layer(tmp_path_factory.mktemp("eager"), toy_masks, False)


def test_a_run_compiled_by_inductor_gives_the_eager_weights(tmp_path, toy_masks, eager_model):
    actual = train_one_layer(tmp_path, toy_masks, True)
    assert actual.result.resolved["compile"] is True
    assert actual.result.notes == []
    assert_same_model(actual, eager_model)


def test_without_a_compiler_the_run_is_eager_and_has_a_note(tmp_path, toy_masks, eager_model):
    actual = train_one_layer(tmp_path, toy_masks, True, PretrainWithoutCompiler)
    assert actual.result.resolved["compile"] is False
    assert actual.result.notes == [
        "This ran without `torch.compile`, because a worker has no C++ compiler (/no/such/compiler)."
    ]
    assert actual.folder.read("model.safetensors") == eager_model.folder.read("model.safetensors")
