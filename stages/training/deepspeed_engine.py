"""A model under DeepSpeed: one update from any split of a batch, and its full state."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from pydantic import ValidationError
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from pipeline.errors import UserError
from pipeline.imports import as_if_missing
from stages.models.base import LossSums, Model
from stages.models.devices import Device
from stages.models.layers import TransformerBlock
from stages.models.packing import Batch
from stages.training.cuda_graphs import GraphedFunction
from stages.training.forward_runner import ForwardRunner, MetricAccumulator
from stages.training.loader import MicroBatch
from stages.training.optimizer import MuonConfig, Optimizer
from stages.training.options import TrainingStage
from stages.training.zero_partitions import ParameterPartition, gather_full_tensors, get_partitions

with as_if_missing("mlflow"):  # DeepSpeed would spend a second importing it, for an autotuner that is never used
    import deepspeed

# DeepSpeed consults this only for a shared-memory op, which takes most of a minute and a compiler to build. Workers
# that Ray starts never use it, and there is no public switch. Merely reading the list costs over a second.
deepspeed.ops.__compatible_ops__ = {}

MAX_REDUCE_BUCKET_SIZE = 50_000_000

OptimizerState = dict[str, dict[str, Tensor]]
"""By the state's key, such as `momentum`, and then by parameter name."""


def build_deepspeed_config(
    options: TrainingStage, device: Device, gradient_accumulation_steps: int, parameter_count: int
) -> dict[str, Any]:
    """Return DeepSpeed's config, with the user's `resources.deepspeed` merged in."""
    resources = options.resources
    # A bucket is allocated in full, and the default one is 2 GB.
    zero: dict[str, Any] = {"stage": resources.zero, "reduce_bucket_size": min(parameter_count, MAX_REDUCE_BUCKET_SIZE)}
    if resources.offload:
        for key in ["offload_optimizer", "offload_param"] if resources.zero == 3 else ["offload_optimizer"]:
            zero[key] = {"device": "cpu", "pin_memory": device.is_gpu}
    return {
        "train_micro_batch_size_per_gpu": 1,  # only used to count samples
        "gradient_accumulation_steps": gradient_accumulation_steps,
        "gradient_clipping": options.clip if resources.zero else 0,
        # On a GPU the engine disables any autocast but its own. With no modules listed, gradients are reduced in fp32.
        "torch_autocast": {"enabled": device.is_bf16, "dtype": "bfloat16", "lower_precision_safe_modules": []},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "timers": {"throughput": {"enabled": False}},  # it would wait for the GPU in every step
        **resources.deepspeed,
        "zero_optimization": zero | resources.deepspeed.get("zero_optimization", {}),
    }


def _run_with_recomputation(forward: Callable[..., Tensor], *arguments: Any) -> Tensor:
    # Reentrant, because the other variant keeps references to weights that ZeRO-3 has since released.
    return checkpoint(forward, *arguments, use_reentrant=True) if torch.is_grad_enabled() else forward(*arguments)


class _StepInputs(NamedTuple):
    batch: Batch
    memory: Tensor | None
    loss_weights: dict[str, Tensor]


class Engine:
    """Owns DeepSpeed's engine and the optimizer."""

    def __init__(
        self,
        model: Model,
        options: TrainingStage,
        muon: MuonConfig | None,
        device: Device,
        gradient_accumulation_steps: int,
        use_cuda_graphs: bool,
    ) -> None:
        """`model` must already be on `device`, with its initial weights."""
        resources = options.resources
        self.model = model.train()
        self.device = device
        self.world_size = dist.get_world_size()
        self.optimizer = Optimizer(model, muon, options.weight_decay, device, options.layer_decay)
        if not resources.zero:  # DeepSpeed's clipping waits for the GPU, and rewrites every gradient
            self.optimizer.max_gradient_norm = options.clip
        if resources.activation_checkpointing:
            for block in model.modules():
                if isinstance(block, TransformerBlock):
                    block.forward = partial(_run_with_recomputation, block.forward)  # type: ignore[method-assign]
        config = build_deepspeed_config(options, device, gradient_accumulation_steps, model.count_parameters())
        try:
            self.module, *_ = deepspeed.initialize(
                model=model, optimizer=self.optimizer, config=config, dist_init_required=False
            )
        except ValidationError as error:
            detail = error.errors()[0]
            raise UserError(f"resources.deepspeed: {'.'.join(map(str, detail['loc']))}: {detail['msg']}") from None
        if self.world_size == 1 and not resources.zero:
            self.module.enable_backward_allreduce = False  # it would copy every gradient twice, to no effect
        is_layerwise = options.layer_decay < 1 or options.unfreezing > 0
        self.optimizer.set_partitions(get_partitions(self.module), is_layerwise, is_multi_call=resources.zero == 3)
        self.runner = ForwardRunner()
        self._run_micro_step = GraphedFunction(self._train_micro_batch) if use_cuda_graphs else self._train_micro_batch

    def update(self, micro_batches: Sequence[MicroBatch], step: int, seed: int, metrics: MetricAccumulator) -> None:
        """Take one step. Each loss is divided by its global count, so any split of the batch gives the same update."""
        names = [name for name in micro_batches[0].batch.counts if name.endswith("loss")]
        local_counts = [sum(micro.batch.counts[name] for micro in micro_batches if micro.row_count) for name in names]
        counts = self.device.transfer(np.array(local_counts, np.float32))
        if self.world_size > 1:
            dist.all_reduce(counts)
        weights = self.world_size / counts.clamp(min=1)  # DeepSpeed averages the gradients over the ranks

        if not self.model.training:  # after a validation
            self.module.train()
        for micro_batch in micro_batches:
            generator = torch.cuda if self.device.is_gpu else torch.default_generator
            generator.manual_seed(hash((seed, step, micro_batch.first_row)))
            loss_weights = dict(zip(names, weights if micro_batch.row_count else weights * 0, strict=True))
            self.runner.run(partial(self._call_micro_step, loss_weights), micro_batch, metrics)

    def _call_micro_step(
        self, loss_weights: dict[str, Tensor], batch: Batch, memory: Tensor | None
    ) -> tuple[LossSums, Tensor | None]:
        # The counts differ in every batch, and a CUDA graph is captured for each distinct set of Python values.
        return self._run_micro_step(_StepInputs(batch._replace(counts={}), memory, loss_weights))

    def _train_micro_batch(self, inputs: _StepInputs) -> tuple[LossSums, Tensor | None]:
        sums, memory = self.module(inputs.batch, inputs.memory)
        losses = sums | {"loss": sums["loss"] + sums["penalty"]} if "penalty" in sums else sums
        loss = torch.stack([losses[name] * weight for name, weight in inputs.loss_weights.items()]).sum()
        self.module.backward(loss, scale_wrt_gas=False)
        self.module.step()
        return {name: value.detach() for name, value in sums.items()}, memory

    def get_gradient_norm(self) -> float:
        """Return the norm of the last step's gradient, before clipping."""
        is_local = self.optimizer.max_gradient_norm is not None
        return float(self.optimizer.gradient_norm if is_local else self.module.get_global_grad_norm())

    def has_finite_weights(self) -> bool:
        """False after a non-finite gradient, which ZeRO 1 to 3 skip and ZeRO-0 applies. It is a collective."""
        sums = [partition.weight.sum() for partition in self.optimizer.partitions]
        total = torch.stack(sums).sum().to(self.device.torch_device)
        dist.all_reduce(total)
        return bool(total.isfinite()) and not self.module.skipped_steps

    def gather_weights(self) -> dict[str, Tensor]:
        """Return the full weights on rank 0, and nothing on the others. It is a collective."""
        return self._gather([(partition, partition.weight) for partition in self.optimizer.partitions])

    def gather_optimizer_state(self) -> OptimizerState:
        """Return the full optimizer state on rank 0, and nothing on the others. It is a collective."""
        states = self.optimizer.states
        return {
            key: self._gather(
                [(item, states[item.name][key]) for item in self.optimizer.partitions if key in states[item.name]]
            )
            for key in sorted({key for state in states.values() for key in state})
        }

    def load_optimizer_state(self, full_state: Mapping[str, Mapping[str, Tensor]]) -> None:
        """Copy this rank's part of `full_state` into the optimizer."""
        for partition in self.optimizer.partitions:
            for key, local_state in self.optimizer.states[partition.name].items():
                local_state.copy_(partition.select_local_part(full_state[key][partition.name]))

    def _gather(self, local_parts: list[tuple[ParameterPartition, Tensor]]) -> dict[str, Tensor]:
        full_tensors = {}
        for partition, local_part in local_parts:
            (full_tensor,) = gather_full_tensors([partition], [local_part], torch.float32, self.device.torch_device)
            if dist.get_rank() == 0:
                full_tensors[partition.name] = full_tensor.cpu()
        return full_tensors
