"""Tiny pretraining runs on real DeepSpeed over gloo."""

import json
from dataclasses import dataclass

import pytest
import safetensors.torch
import torch

from pipeline.folder import Folder
from stages.pretrain import Pretrain
from stages.training.checkpoints import STATE_FILE
from tests.gloo import GlooWorkers
from tests.harness import GPUS, Recorder, run_stage

SMALL = {"width": 20, "heads": 2, "inner": 27, "precision": "fp32", "log_steps": 1, "validation_rows": 11}


def pretrain(folder, shards, workers=1, zero=0, micro=None, reporter=None, after=(), gpus=GPUS, **options):
    resources = {"zero": zero, "micro_batch_size": micro} | options.pop("resources", {})
    heads = {"heads": None} if options.get("family") in ("elmo", "awd-lstm") else {}
    stage = Pretrain(shards="rows", resources=resources, **SMALL | heads | {"steps": 4, "batch_size": 7} | options)
    earlier = [Folder.at(attempt / "work") for attempt in after]
    group = GlooWorkers(workers, gpus)
    return run_stage(stage, folder, workers=group, reporter=reporter, earlier_work=earlier, rows=shards)


def weights(artifact):
    return safetensors.torch.load(artifact.folder.read("model.safetensors"))


def read_checkpoint_tensors(checkpoint):
    return safetensors.torch.load(checkpoint.directory.read(STATE_FILE))


def read_history(checkpoint):
    """Return the (step, value) points of each logged metric."""
    return json.loads(read_checkpoint_tensors(checkpoint)["progress"].numpy().tobytes())["history"]


def assert_same_model(one, other):
    torch.testing.assert_close(weights(one), weights(other), rtol=0, atol=3e-5)
    for name, value in one.result.metrics.items():
        if name != "tokens_per_second":
            assert other.result.metrics[name] == pytest.approx(value, abs=1e-4)


@dataclass
class DiesAt(Recorder):
    step: int = 0

    def progress(self, label, done, total):
        if done == self.step:
            raise InterruptedError


def resume_on_changing_workers(folder, shards, **options):
    """A step on each of 2, 1, 3 and 2 workers, each under another ZeRO stage."""
    attempts = []
    for step, (workers, zero) in enumerate([(2, 3), (1, 0), (3, 2)], start=1):
        dies = DiesAt(step=step + 1)
        with pytest.raises(InterruptedError):
            pretrain(folder / str(step), shards, workers, zero, 2, dies, attempts, checkpoint_steps=1, **options)
        attempts.append(folder / str(step))
    resumed = pretrain(folder / "last", shards, 2, 1, after=attempts, **options)
    assert resumed.result.notes == ["Resumed from the checkpoint of step 3."]
    return resumed


def assert_resumes_bit_for_bit(folder, shards, **options):
    options |= {"dropout": 0.1, "precision": "bf16", "micro": 3, "checkpoint_steps": 2}
    with pytest.raises(InterruptedError):
        pretrain(folder / "first", shards, reporter=DiesAt(step=3), **options)
    resumed = pretrain(folder / "second", shards, after=[folder / "first"], **options)
    unbroken = pretrain(folder / "unbroken", shards, **options)
    assert resumed.result.notes
    assert resumed.folder.read("model.safetensors") == unbroken.folder.read("model.safetensors")
