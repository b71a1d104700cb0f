"""Decides how a run uses its hardware: the micro-batch size, the static shapes, compilation and CUDA graphs."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from stages.models.backend_config import (
    BackendConfig,
    estimate_eager_seconds,
    find_missing_build_tool,
    is_compilation_worthwhile,
    select_backend,
)
from stages.models.base import TRAINING_FLOPS_PER_MAC, Model, TransformerBackbone
from stages.models.devices import Device
from stages.models.packing import Batch
from stages.models.static_shapes import BatchShape, plan_buckets
from stages.training.launcher import TrainingContext
from stages.training.loader import Loader, compute_micro_batch_ranges
from stages.training.samplers import ShuffledSampler, count_rows
from stages.training.spec import TrainingSpec

CPU_MICRO_BATCH_ELEMENTS = 2**25
"""Tokens times layers times hidden size, which takes about 2 GB."""
MAX_CPU_MICRO_BATCH_TOKENS = 2**15
MAX_GPU_MICRO_BATCH_TOKENS = 2**17
GPU_ACTIVATION_FRACTION = 0.65
"""Of the memory that the parameters leave. The rest is for temporaries and fragmentation."""
BYTES_PER_PARAMETER = 20
"""The weight, its gradient, two optimizer states, and bf16 copies."""
SAMPLED_TOKENS = 2**21
MAX_SAMPLED_ROWS = 8192


@dataclass(frozen=True)
class ExecutionPlan:
    """The decisions, which are the same on every rank apart from `micro_batch_ranges`."""

    backend: BackendConfig
    micro_batch_size: int
    micro_batch_ranges: list[tuple[int, int]]
    buckets: list[BatchShape]
    uses_cuda_graphs: bool

    def describe(self) -> dict[str, Any]:
        """Return the values for the manifest and MLflow."""
        cuda_graphs = {"cuda_graphs": self.uses_cuda_graphs} if self.backend.device.is_gpu else {}
        return {**self.backend.describe(), **cuda_graphs, "micro_batch_size": self.micro_batch_size}

    def build_loader(self, spec: TrainingSpec) -> Loader:
        """Return this rank's loader of training batches."""
        count_flops = partial(count_training_flops, spec.model)
        return Loader(
            spec.source, spec.sampler, self.micro_batch_ranges, self.backend.device, self.buckets, count_flops
        )


def count_training_flops(model: Model, batch: Batch) -> int:
    """Count the operations that the forward and backward passes need, without filler or recomputation."""
    return int(TRAINING_FLOPS_PER_MAC * model.count_macs(batch))


def plan_execution(
    context: TrainingContext, spec: TrainingSpec, process_group: dist.ProcessGroup | None
) -> ExecutionPlan:
    """Plan for the minimum capability of the ranks, since ZeRO needs all to run the same graphs. It is a collective."""
    options = context.options
    resources = options.resources
    world_size = dist.get_world_size()
    use_gpu = context.gpu_fraction > 0
    device = Device.select(use_gpu, options.precision)
    if not all(_gather_from_ranks(device.is_bf16, process_group)):
        device = Device.select(use_gpu, "fp32")
    missing_build_tool = next(filter(None, _gather_from_ranks(find_missing_build_tool(device), process_group)), None)
    token_capacity = min(_gather_from_ranks(_compute_token_capacity(context, spec, device), process_group))

    max_rows = resources.micro_batch_size or max(1, token_capacity // spec.length)
    ranges = compute_micro_batch_ranges(spec.batch_size, max_rows, dist.get_rank(), world_size)
    micro_batch_size = -(-spec.batch_size // (world_size * len(ranges)))

    request = resources.build_backend_request(options.precision)
    if request.compile is None:
        decisions = _gather_from_ranks(_should_compile_by_default(context, spec, device), process_group)
        request = replace(request, compile=all(decisions))
    backend = select_backend(spec.model.train(), device, request, missing_build_tool)
    if backend.is_compiled and resources.zero == 3:
        note = "This ran without `torch.compile`, which cannot trace how `zero: 3` gathers each layer's weights."
        backend = replace(backend, is_compiled=False, fallbacks=(*backend.fallbacks, note))

    uses_cuda_graphs = resources.cuda_graphs
    if uses_cuda_graphs and (feature := _find_feature_without_graph_support(context, spec, len(ranges) * world_size)):
        note = f"This ran without CUDA graphs, which do not support {feature}."
        backend = replace(backend, fallbacks=(*backend.fallbacks, note))
        uses_cuda_graphs = False
    supports_static_shapes = isinstance(spec.model.backbone, TransformerBackbone) and spec.step_count > 0
    # In bf16 on a CPU, oneDNN generates a kernel for each shape, which takes as long as a small product runs.
    needs_buckets = backend.is_compiled or uses_cuda_graphs or (device.is_bf16 and not use_gpu and spec.is_pretraining)
    buckets = []
    if supports_static_shapes and needs_buckets:
        buckets = plan_buckets(_sample_batch(spec).sequences, micro_batch_size, spec.max_bucket_count)
    return ExecutionPlan(backend, micro_batch_size, ranges, buckets, uses_cuda_graphs)


def _find_feature_without_graph_support(
    context: TrainingContext, spec: TrainingSpec, micro_batch_count: int
) -> str | None:
    """Name what a replay would get wrong. DeepSpeed keeps accumulation and ZeRO in Python state, for example."""
    resources = context.options.resources
    backbone = spec.model.backbone
    features = {
        "a CPU": not context.gpu_fraction,
        "the LSTMs or the translation model": not isinstance(backbone, TransformerBackbone),
        "`memory`": spec.is_pretraining and backbone.config.memory_length,
        "several workers or micro-batches": micro_batch_count > 1,
        "`zero` or `deepspeed`": resources.zero or resources.deepspeed,
        "`activation_checkpointing`": resources.activation_checkpointing,
    }
    return next((name for name, is_present in features.items() if is_present), None)


def _gather_from_ranks[Value](value: Value, process_group: dist.ProcessGroup | None) -> list[Value]:
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value, process_group)
    return values


def _sample_batch(spec: TrainingSpec) -> Batch:
    """Return one large batch of random rows. A dataset's own order may be sorted by length."""
    row_count = min(MAX_SAMPLED_ROWS, max(1, SAMPLED_TOKENS // spec.length), count_rows(spec.source))
    return spec.source.batch(ShuffledSampler(spec.source, row_count, seed=0).get_rows(0, 0, row_count))


def _compute_token_capacity(context: TrainingContext, spec: TrainingSpec, device: Device) -> int:
    """Return how many tokens fit in a micro-batch. It uses the total memory, so a resumed run gets the same split."""
    backbone = spec.model.backbone
    if not device.is_gpu:
        elements_per_token = backbone.config.num_layers * backbone.config.hidden_size
        return min(MAX_CPU_MICRO_BATCH_TOKENS, CPU_MICRO_BATCH_ELEMENTS // elements_per_token)
    total_bytes = context.gpu_fraction * torch.cuda.get_device_properties(device.torch_device).total_memory
    activation_bytes = GPU_ACTIVATION_FRACTION * (total_bytes - BYTES_PER_PARAMETER * spec.model.count_parameters())
    bytes_per_token = device.dtype.itemsize * backbone.estimate_activation_count(spec.length)
    if context.options.resources.cuda_graphs:  # the graphs' memory stays reserved during a validation or a warmup
        bytes_per_token *= 2
    return min(MAX_GPU_MICRO_BATCH_TOKENS, int(activation_bytes / bytes_per_token))


def _should_compile_by_default(context: TrainingContext, spec: TrainingSpec, device: Device) -> bool:
    is_supported = isinstance(spec.model.backbone, TransformerBackbone) and context.options.resources.zero < 3
    if not is_supported or not spec.step_count:
        return False
    if not device.is_gpu and not spec.is_pretraining:  # the filler would cost what compilation gains
        return False
    if context.options.minutes:
        return is_compilation_worthwhile(60 * context.options.minutes, device)
    rows = spec.sampler.get_rows(0, 0, min(spec.batch_size, 64))
    flops_per_row = count_training_flops(spec.model, spec.source.batch(rows)) / len(rows)
    flops_per_rank = flops_per_row * spec.batch_size * spec.step_count / dist.get_world_size()
    return is_compilation_worthwhile(estimate_eager_seconds(flops_per_rank, device), device)
