"""The keys under which format 1 stores parameters: in checkpoints, and in models that `transformers` lacks.

Each projection of a `FusedLinear` is a tensor of its own, and some modules have another name than in the code.
"""

import re
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from stages.models.layers import FusedLinear

STORED_NAMES = {
    "token_embedding": "words",
    "position_embedding": "positions",
    "segment_embedding": "segments",
    "query_embedding": "query_start",
    "byte_embedding": "bytes",
    "tail_projections": "narrowings",
    "norm_weight": "norm_gain",
    "norm_bias": "norm_shift",
    "forward_lstm": "onward",
    "backward_lstm": "back",
}


def get_unfused_names(model: nn.Module) -> dict[str, list[str]]:
    """Map each parameter's name to the names of its equal parts along the first axis."""
    unfused_names = {}
    for name, _ in model.named_parameters():
        module_name, _, leaf_name = name.rpartition(".")
        module = model.get_submodule(module_name)
        if isinstance(module, FusedLinear):
            parent_name = module_name.rpartition(".")[0]
            unfused_names[name] = [f"{parent_name}.{projection}.{leaf_name}" for projection in module.projection_names]
        else:
            unfused_names[name] = [name]
    return unfused_names


def split_fused_tensors(model: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Convert tensors by parameter name to views by unfused name."""
    unfused_names = get_unfused_names(model)
    return {
        unfused_name: part
        for name, tensor in tensors.items()
        for unfused_name, part in zip(unfused_names[name], tensor.chunk(len(unfused_names[name])), strict=True)
    }


def get_stored_name(unfused_name: str) -> str:
    """Return the key that format 1 uses for an unfused parameter."""
    return re.sub(r"\w+", lambda match: STORED_NAMES.get(match[0], match[0]), unfused_name)


def to_stored_tensors(model: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Convert tensors by parameter name to format 1."""
    return {get_stored_name(name): tensor for name, tensor in split_fused_tensors(model, tensors).items()}


def from_stored_tensors(model: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Convert tensors in format 1, for some or all of the parameters, to tensors by parameter name."""
    stored_names = {name: list(map(get_stored_name, parts)) for name, parts in get_unfused_names(model).items()}
    return {
        name: torch.cat([tensors[key] for key in keys]) if len(keys) > 1 else tensors[keys[0]]
        for name, keys in stored_names.items()
        if keys[0] in tensors
    }
