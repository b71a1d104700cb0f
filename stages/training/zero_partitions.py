"""Which part of each parameter a rank holds under ZeRO.

DeepSpeed gives its optimizer flat tensors that cut across parameters. Knowing the boundaries lets one optimizer and
one checkpoint format serve every stage and world size. It has no public interface for them, so this module alone reads
its internals, and the tests that compare each stage with plain PyTorch fail if they change.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


@dataclass(frozen=True)
class ParameterPartition:
    """Elements `start` to `start + size` of the parameter `name`, stored at `offset` in the optimizer's `buffer`."""

    name: str
    shape: torch.Size
    buffer: Tensor
    offset: int
    start: int
    size: int
    is_sharded: bool
    """Whether other ranks hold the rest."""

    @property
    def weight(self) -> Tensor:
        return self._select(self.buffer.data)

    @property
    def gradient(self) -> Tensor:
        assert self.buffer.grad is not None, f"{self.name} took no part in the backward pass"
        return self._select(self.buffer.grad)

    def select_local_part(self, full_tensor: Tensor) -> Tensor:
        """Return this partition's elements of a tensor with the parameter's size, in the shape of `weight`."""
        if self._is_parameter:
            return full_tensor.reshape(self.shape)
        return full_tensor.reshape(-1)[self.start : self.start + self.size]

    @property
    def _is_parameter(self) -> bool:
        """True under ZeRO-0, where an update then needs no views."""
        return self.buffer.shape == self.shape and not self.is_sharded

    def _select(self, buffer: Tensor) -> Tensor:
        return buffer if self._is_parameter else buffer.view(-1)[self.offset : self.offset + self.size]


def get_unsharded_partitions(model: nn.Module) -> list[ParameterPartition]:
    """Return one partition for each parameter, which holds all of it."""
    return [
        ParameterPartition(name, parameter.shape, parameter, 0, 0, parameter.numel(), is_sharded=False)
        for name, parameter in model.named_parameters()
    ]


def get_partitions(engine: Any) -> list[ParameterPartition]:
    """Return one partition, possibly empty, for each parameter, in the same order on every rank."""
    stage = engine.zero_optimization_stage()
    if stage == 0:
        return get_unsharded_partitions(engine.module)
    zero = engine.optimizer
    if stage < 3:  # a parameter's own `_hp_mapping` is wrong under `round_robin_gradients`
        parameter_ids = map(id, zero.round_robin_bit16_groups[0])
        flat_offsets = dict(zip(parameter_ids, zero.round_robin_bit16_offsets[0], strict=True))
    partitions = []
    for name, parameter in engine.module.named_parameters():
        if stage == 3:
            group_index, offset, partition_size = zero.grad_position[zero.get_param_id(parameter)]
            shape = parameter.ds_shape
            buffer = zero.fp32_partitioned_groups_flat[group_index]
            start = dist.get_rank() * partition_size
            size = min(partition_size, parameter.ds_numel - start)
        else:
            shape = parameter.shape
            buffer = zero.single_partition_of_fp32_groups[0]
            relative_offset = flat_offsets[id(parameter)] - dist.get_rank() * int(zero.partition_size[0])
            offset = max(0, relative_offset)
            start = max(0, -relative_offset)
            size = min(parameter.numel() - start, len(buffer) - offset)
        partitions.append(
            ParameterPartition(name, shape, buffer, offset, start, max(0, size), dist.get_world_size() > 1)
        )
    return partitions


def gather_full_tensors(
    partitions: Sequence[ParameterPartition], local_parts: Sequence[Tensor], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Return [partitions, *shape] from every rank's `local_parts` of parameters of one shape. It is a collective."""
    shape = len(partitions), *partitions[0].shape
    if not partitions[0].is_sharded:
        return torch.stack(list(local_parts)).view(shape).to(device, dtype)
    full_tensors = torch.zeros(shape, dtype=dtype, device=device)
    for partition, local_part, full_tensor in zip(partitions, local_parts, full_tensors, strict=True):
        partition.select_local_part(full_tensor).copy_(local_part)
    dist.all_reduce(full_tensors)
    return full_tensors
