"""AdamW, and Muon for the blocks' matrices, on the partitions of the parameters that a rank holds.

A step is a few batched operations. Every value that changes between steps is a tensor, so a CUDA graph can replay it.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from stages.model_io.stored_names import get_unfused_names
from stages.models.devices import Device
from stages.training.zero_partitions import ParameterPartition, gather_full_tensors

BETAS = (0.9, 0.98)
EPSILON = 1e-6
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 5
MUON_BATCH_SIZE = 32


class MuonConfig(NamedTuple):
    """Muon's hyperparameters."""

    momentum: float = 0.95
    adamw_ratio: float = 1.0
    """The learning rate of the parameters that AdamW updates, divided by Muon's."""


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring every singular value of [count, rows, columns] near 1 (Jordan et al. 2024)."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    matrices = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-7)
    # Several iterations can run on the small Gram matrix alone, which squares the condition number and so needs fp32.
    is_elongated = max(matrices.shape[1:]) >= 2 * min(matrices.shape[1:])
    for iteration_count in (2, 3) if is_elongated and matrices.dtype == torch.float32 else (1,) * NEWTON_SCHULZ_STEPS:
        gram = matrices.mT @ matrices if is_tall else matrices @ matrices.mT
        transform = _compute_newton_schulz_transform(gram, iteration_count)
        matrices = matrices @ transform.mT if is_tall else transform @ matrices
    return matrices


def _compute_newton_schulz_transform(gram: Tensor, iteration_count: int) -> Tensor:
    """Return the matrix that takes X through `iteration_count` iterations, given X @ X.T."""
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
    polynomial.diagonal(dim1=1, dim2=2).add_(linear)
    if iteration_count == 1:
        return polynomial
    return _compute_newton_schulz_transform(polynomial @ gram @ polynomial, iteration_count - 1) @ polynomial


def has_weight_decay(name: str, shape: torch.Size) -> bool:
    """Whether a parameter is a matrix or an embedding, as opposed to a bias or a norm's weight."""
    return len(shape) == 2 and name.endswith("weight")


def is_muon_parameter(name: str, shape: torch.Size) -> bool:
    """Whether a parameter is a matrix inside a block."""
    return has_weight_decay(name, shape) and ".blocks." in name


def compute_depths(names: Sequence[str]) -> dict[str, int]:
    """Return each parameter's distance from the output: 0 after the blocks, 1 in the last, most before the first."""
    layer_indices = [int(match[1]) if (match := re.search(r"\.blocks\.(\d+)\.", name)) else None for name in names]
    num_layers = 1 + max(layer_index or 0 for layer_index in layer_indices)
    first_block_position = layer_indices.index(0)
    depths = {}
    for position, (name, layer_index) in enumerate(zip(names, layer_indices, strict=True)):
        if layer_index is not None:
            depths[name] = num_layers - layer_index
        else:
            depths[name] = num_layers + 1 if position < first_block_position else 0
    return depths


class _Group(NamedTuple):
    """Partitions that one batched operation updates."""

    partitions: tuple[ParameterPartition, ...]
    buffer_ids: frozenset[int]
    learning_rate: Tensor  # a view, which `set_schedule` updates
    weight_decay: float
    weights: list[Tensor]
    states: dict[str, list[Tensor]]
    step_counts: list[Tensor]
    projection_count: int
    """For Muon, the matrices that are fused in each parameter; 0 for AdamW."""


class Optimizer(torch.optim.Optimizer):
    """Call `set_partitions` once, and `set_schedule` before each step."""

    def __init__(
        self, model: nn.Module, muon: MuonConfig | None, weight_decay: float, device: Device, layer_decay: float = 1.0
    ) -> None:
        super().__init__(model.parameters(), {"lr": 0.0})
        self.muon = muon
        self.weight_decay = weight_decay
        self.device = device
        self.layer_decay = layer_decay
        self.max_gradient_norm: float | None = None
        """None if DeepSpeed measures and clips the gradient; 0 to measure it here without clipping."""
        self.gradient_norm = torch.zeros((), device=device.torch_device)
        self.partitions: list[ParameterPartition] = []
        self.states: dict[str, dict[str, Tensor]] = {}
        """By parameter name, and then by the state's key in a checkpoint."""
        self._projection_counts = {name: len(parts) for name, parts in get_unfused_names(model).items()}

    # The base class's versions of these two import `torch.compile`, which takes seconds.

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.param_groups.append(self.defaults | param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self.param_groups[0]["params"]:
            parameter.grad = None

    def set_partitions(
        self, partitions: list[ParameterPartition], is_layerwise: bool, is_multi_call: bool = False
    ) -> None:
        """Allocate the state, and group `partitions`.

        `is_layerwise` allows a learning rate for each depth. `is_multi_call` is for ZeRO-3, which may update a large
        model in several calls of `step`, one for each buffer.
        """
        self.partitions = partitions
        depths = compute_depths([partition.name for partition in partitions])
        self._depths = np.arange(max(depths.values()) + 1)
        state_device = partitions[0].buffer.device
        self._learning_rates = torch.zeros(2, len(self._depths), device=state_device)  # for AdamW, for Muon
        self._step_counts = torch.zeros(len(partitions), device=state_device)
        step_counts = dict(zip(depths, self._step_counts, strict=True))

        members = defaultdict(list)
        for partition in partitions:
            uses_muon = bool(self.muon) and is_muon_parameter(partition.name, partition.shape)
            keys = ["momentum"] if uses_muon else ["mean", "variance"]
            self.states[partition.name] = {key: torch.zeros_like(partition.weight) for key in keys}
            if uses_muon or partition.size:  # Muon needs every rank in each gather
                depth = depths[partition.name] if is_layerwise else 0
                decays = has_weight_decay(partition.name, partition.shape)
                projection_count = self._projection_counts[partition.name] if uses_muon else 0
                shape = partition.shape if uses_muon else None
                buffer_id = id(partition.buffer) if is_multi_call else None
                members[depth, decays, projection_count, shape, buffer_id].append(partition)
        self._groups = [
            _Group(
                partitions=group,
                buffer_ids=frozenset(id(partition.buffer) for partition in group),
                learning_rate=self._learning_rates[min(projection_count, 1), depth],
                weight_decay=self.weight_decay if decays else 0.0,
                weights=[partition.weight for partition in group],
                states={key: [self.states[item.name][key] for item in group] for key in self.states[group[0].name]},
                step_counts=[step_counts[partition.name] for partition in group],
                projection_count=projection_count,
            )
            for (depth, decays, projection_count, _, _), matching in members.items()
            for group in batched(matching, MUON_BATCH_SIZE if projection_count else len(matching), strict=False)
        ]

    def set_schedule(self, step: int, learning_rate: float, unfrozen_fraction: float = 1.0) -> None:
        """Prepare update `step`, counted from 0. Only the top `unfrozen_fraction` of the layers get a learning rate."""
        is_unfrozen = self._depths <= unfrozen_fraction * self._depths[-1] + 1e-9
        learning_rates = np.where(is_unfrozen, learning_rate * self.layer_decay**self._depths, 0)
        ratios = np.array([[self.muon.adamw_ratio if self.muon else 1], [1]])
        self._learning_rates.copy_(self.device.transfer((ratios * learning_rates).astype(np.float32)))
        self._step_counts.fill_(step)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        buffer_ids = set(map(id, self.param_groups[0]["params"]))
        groups = [group for group in self._groups if group.buffer_ids <= buffer_ids]
        gradients = [[partition.gradient for partition in group.partitions] for group in groups]
        clip_divisor = None
        if self.max_gradient_norm is not None:
            all_gradients = [gradient for group_gradients in gradients for gradient in group_gradients]
            self.gradient_norm.copy_(torch.nn.utils.get_total_norm(all_gradients, foreach=True))
            if self.max_gradient_norm:
                clip_divisor = (self.gradient_norm / self.max_gradient_norm).clamp(min=1)
        for group, group_gradients in zip(groups, gradients, strict=True):
            apply_update = self._apply_muon if group.projection_count else self._apply_adamw
            apply_update(group, group_gradients, clip_divisor)

    def _apply_adamw(self, group: _Group, gradients: list[Tensor], clip_divisor: Tensor | None) -> None:
        adamw(
            group.weights,
            gradients,
            group.states["mean"],
            group.states["variance"],
            [],
            group.step_counts,
            fused=True,
            grad_scale=clip_divisor,
            amsgrad=False,
            beta1=BETAS[0],
            beta2=BETAS[1],
            lr=group.learning_rate,
            weight_decay=group.weight_decay,
            eps=EPSILON,
            maximize=False,
        )

    def _apply_muon(self, group: _Group, gradients: list[Tensor], clip_divisor: Tensor | None) -> None:
        """Nesterov momentum is element-wise, so it stays partitioned. Only orthogonalization needs full matrices."""
        assert self.muon
        momenta = group.states["momentum"]
        if clip_divisor is not None:
            torch._foreach_div_(gradients, clip_divisor)
        torch._foreach_lerp_(momenta, gradients, 1 - self.muon.momentum)
        torch._foreach_lerp_(gradients, momenta, self.muon.momentum)
        directions = gather_full_tensors(group.partitions, gradients, self.device.dtype, self.device.torch_device)
        local_indices = [index for index, partition in enumerate(group.partitions) if partition.size]
        if not local_indices:
            return
        if len(local_indices) < len(directions):  # indexing with a list would make the host wait for the GPU
            directions = torch.stack([directions[index] for index in local_indices])
        matrices = directions.unflatten(1, (group.projection_count, -1)).flatten(0, 1)
        updates = orthogonalize(matrices).view_as(directions).to(group.weights[0])
        # This scale gives updates the size that AdamW's have at the same learning rate (Liu et al. 2025).
        updates *= group.learning_rate * (0.2 * max(matrices.shape[1:]) ** 0.5)
        weights = [group.weights[index] for index in local_indices]
        local_updates = list(updates)
        if updates.shape[1:] != weights[0].shape:
            pairs = zip(local_indices, local_updates, strict=True)
            local_updates = [group.partitions[index].select_local_part(update) for index, update in pairs]
        torch._foreach_mul_(weights, 1 - group.learning_rate * group.weight_decay)
        torch._foreach_sub_(weights, local_updates)
