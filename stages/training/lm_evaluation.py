"""Scores a language model on blocks of held-out rows, in a worker of `evaluate`."""

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa
import torch

from pipeline.folder import Folder
from stages.model_io.artifact import ModelArtifact
from stages.models.backend_config import CPU_BATCH_TOKENS, BackendConfig, prepare_for_inference
from stages.models.base import LanguageModel
from stages.models.config import InferenceConfig
from stages.objectives.shards import Block, ShardSplit
from stages.training.forward_runner import MetricAccumulator, evaluate_steps
from stages.training.loader import Loader
from stages.training.samplers import EvaluationSampler

MIN_ROWS_PER_SLOT = 64
"""Each row of the batch starts with an empty memory, which matters little over this many consecutive rows."""

_model_cache: dict[tuple, tuple[LanguageModel, BackendConfig]] = {}


def _load_model(
    directory: Folder, inference: InferenceConfig, memory_length: int | None
) -> tuple[LanguageModel, BackendConfig]:
    """Keep the last model, because a worker is asked for it once for each item of work."""
    key = str(directory), inference, memory_length
    if key not in _model_cache:
        _model_cache.clear()
        artifact = ModelArtifact(directory)
        config = artifact.config if memory_length is None else replace(artifact.config, memory_length=memory_length)
        model = artifact.load_language_model(config)
        _model_cache[key] = model, prepare_for_inference(model, inference)
    return _model_cache[key]


def evaluate_blocks(
    directory: Folder, inference: InferenceConfig, split: ShardSplit, memory_length: int | None, blocks: Sequence[Block]
) -> tuple[MetricAccumulator, BackendConfig]:
    """Return the metrics of the model in `directory`, with the unigram model's loss on the same targets."""
    model, backend = _load_model(directory, inference, memory_length)
    rows = pa.concat_tables(split.read(block, 0) for block in blocks).combine_chunks()
    length = split.shards.objective.length
    batch_size = backend.inference_batch_tokens // length
    if model.backbone.config.memory_length:  # the batch size then affects the score, so it ignores the device
        batch_size = min(CPU_BATCH_TOKENS // length, len(rows) // MIN_ROWS_PER_SLOT)
    sampler = EvaluationSampler(rows, max(1, batch_size))
    loader = Loader(split, sampler, [(0, sampler.batch_size)], backend.device)
    with backend.device.autocast():
        metrics = evaluate_steps(model, loader, sampler.step_count).to_cpu()
    unigram_losses = -split.shards.log_frequencies[split.batch(rows).labels]
    metrics.add({"unigram_loss": torch.tensor(unigram_losses.sum())}, {"unigram_loss": len(unigram_losses)})
    return metrics, backend
