"""Clozeline's contenders: the real stages, with their loader, DeepSpeed and logging."""

import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import pyarrow as pa
import torch
import torch.distributed as dist

from benchmarks.gpu.processes import GpuLock, Metrics, retry_until_memory_is_free
from benchmarks.gpu.workspace import SHARDS, Workspace
from pipeline.stage import Artifact, Stage
from stages.corpus.examples import Examples
from stages.finetune import Finetune
from stages.models.base import LanguageModel
from stages.pretrain import Pretrain
from stages.tasks.answering import answer
from tests.harness import InlineWorkers, Recorder, run_stage

COMPILATION_LAYERS = 4
"""Enough for every kind of block. A run this shallow compiles them all in little memory."""
WARMUP_FRACTION = 0.25
"""Of a run's logged intervals, which are not timed."""
MICRO_BATCH_TOKENS = {"bert": 2**16, "modernbert": 2**15, "xlnet": 2**14}
"""What fits beside the other processes on a GPU of 80 GB."""
PRETRAINING_STEPS = 40
FINE_TUNING_STEPS = 1200
RACE_THREADS = 4


class _LockingPretrain(Pretrain):
    """Builds its model on the CPU while other contenders have the GPU."""

    lock: ClassVar[GpuLock]

    def _build_model(self, *arguments: Any) -> LanguageModel:
        model = super()._build_model(*arguments)
        self.lock.acquire()
        return model


def _run_training(workspace: Workspace, stage: Stage, **inputs: Artifact) -> tuple[Artifact, list[dict[str, float]]]:
    """Return the artifact and the logged training intervals."""
    has_gpu = torch.cuda.is_available()
    if not dist.is_initialized():
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
        dist.init_process_group("nccl" if has_gpu else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    reporter = Recorder()
    directory = tempfile.mkdtemp(dir=workspace.directory)
    artifact = run_stage(stage, directory, workers=InlineWorkers(gpus=int(has_gpu)), reporter=reporter, **inputs)
    print(artifact.result.resolved, artifact.result.notes)
    return artifact, [values for _, values in reporter.logged if "train_loss" in values]


def _summarize(intervals: Sequence[dict[str, float]]) -> Metrics:
    timed = intervals[int(WARMUP_FRACTION * len(intervals)) :]
    metrics = {
        name.removeprefix("train_"): statistics.harmonic_mean([values[name] for values in timed])
        for name in ("train_tokens_per_second", "train_mfu")
        if name in timed[0]
    }
    return metrics | {"peak_memory_bytes": timed[-1]["train_peak_memory_bytes"]}


def _pretrain_exclusively(workspace: Workspace, shards: Artifact, lock: GpuLock, options: dict[str, Any]) -> Metrics:
    _LockingPretrain.lock = lock
    artifact, intervals = _run_training(workspace, _LockingPretrain(shards="rows", **options), rows=shards)
    result = artifact.result
    return _summarize(intervals) | {"learning_rate": result.resolved["learning_rate"], "loss": result.metrics["loss"]}


def measure_pretraining(workspace: Workspace, family: str, shards_name: str, setting: str, lock: GpuLock) -> Metrics:
    """Measure the speed of compiled pretraining. `setting` is the optimizer and the attention backend, if any."""
    optimizer, _, attention = setting.partition(" ")
    length = SHARDS[shards_name]["length"]
    resources = {
        "compile": True,
        "attention": attention or None,
        "micro_batch_size": MICRO_BATCH_TOKENS[family] // length,
    }
    options: dict[str, Any] = {
        "family": family,
        "size": workspace.size,
        "memory": 0,
        "initialisation": "paper",
        "optimizer": optimizer,
        "batch_size": workspace.step_tokens // length,
        "steps": PRETRAINING_STEPS,
        "validation_rows": 1,
        "resources": resources,
    }
    shards = workspace.get_artifact(shards_name)
    shallow_stage = Pretrain(shards="rows", layers=COMPILATION_LAYERS, **options)
    retry_until_memory_is_free(partial(_run_training, workspace, shallow_stage, rows=shards))
    return _pretrain_exclusively(workspace, shards, lock, options)


def measure_race(workspace: Workspace, shards_name: str, seconds: float, rate_factor: float, lock: GpuLock) -> Metrics:
    """Pretrain ModernBERT for `seconds` with the defaults, but for `rate_factor` times the learning rate."""
    torch.set_num_threads(RACE_THREADS)
    options: dict[str, Any] = {"family": "modernbert", "size": workspace.size, "minutes": seconds / 60}
    stage = Pretrain(shards="rows", **options)
    _, default_rate = stage._select_optimizer(stage._new_family, stage.build_config(1, 1), "muon")
    options |= {"learning_rate": rate_factor * default_rate, "validation_steps": 10**6, "checkpoint_minutes": 60}
    return _pretrain_exclusively(workspace, workspace.get_artifact(shards_name), lock, options)


def _fine_tune(workspace: Workspace, model: Artifact, **options: Any) -> tuple[Artifact, list[dict[str, float]]]:
    stage = Finetune(model="model", dataset="sst2", **options)
    return _run_training(workspace, stage, model=model, sst2=workspace.get_artifact("sst2"))


def _build_bert(workspace: Workspace) -> Artifact:
    """Return a BERT with random weights, which is as fast as a pretrained one."""
    options: dict[str, Any] = {"steps": 0, "initialisation": "paper", "optimizer": "adamw", "validation_rows": 1}
    stage = Pretrain(shards="rows", size=workspace.size, **options)
    return _run_training(workspace, stage, rows=workspace.get_artifact("pairs-128"))[0]


def measure_fine_tuning(workspace: Workspace, resources: dict[str, Any], lock: GpuLock) -> Metrics:
    """Measure the speed of fine-tuning on SST-2."""
    model = _build_bert(workspace)
    step_count = FINE_TUNING_STEPS if torch.cuda.is_available() else PRETRAINING_STEPS
    retry_until_memory_is_free(partial(_fine_tune, workspace, model, steps=step_count // 6, resources=resources))
    lock.acquire()
    return _summarize(_fine_tune(workspace, model, steps=step_count, resources=resources)[1])


def read_sentences(workspace: Workspace) -> pa.Table:
    """Return SST-2's training rows."""
    return Examples(workspace.get_artifact("sst2").folder).read("train")


def measure_prediction(workspace: Workspace, lock: GpuLock) -> Metrics:
    """Measure the speed from texts to predictions, with the model loaded."""
    classifier, _ = _fine_tune(workspace, _build_bert(workspace), steps=0)
    texts = read_sentences(workspace)["text"].to_pylist()
    list(answer(classifier.folder, texts[:4096], {}))
    lock.acquire()
    start = time.perf_counter()
    predictions = list(answer(classifier.folder, texts, {}))
    return {"texts_per_second": len(predictions) / (time.perf_counter() - start)}
