"""Converts a model's weights to and from the names and layouts of `transformers`."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from stages.model_io.stored_names import get_stored_name, get_unfused_names, split_fused_tensors
from stages.models.base import HfWeightSpec, Model


def map_hf_weights(model: Model) -> dict[HfWeightSpec, list[str]]:
    """Map each tensor of the weights file to the unfused parameters that it holds."""
    weight_map = model.backbone.hf_weight_map
    names = [name for parts in get_unfused_names(model).values() for name in parts]
    if not weight_map:
        return {HfWeightSpec(get_stored_name(name)): [name] for name in names}
    specs = defaultdict(list)
    for name in names:
        pattern = re.sub(r"\d+", "{}", name)
        module_pattern, _, leaf_name = pattern.rpartition(".")
        spec = weight_map.get(pattern)
        if spec is None:
            spec = weight_map[module_pattern]
            spec = spec._replace(name=f"{spec.name}.{leaf_name}")
        specs[spec._replace(name=spec.name.format(*re.findall(r"\d+", name)))].append(name)
    return specs


def to_hf_tensors(model: Model, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Convert `tensors`, one for each parameter of `model`."""
    unfused = split_fused_tensors(model, tensors)
    converted = model.backbone.build_unused_tensors()
    for spec, names in map_hf_weights(model).items():
        tensor = torch.cat([unfused[name].t() if spec.is_transposed else unfused[name] for name in names], spec.axis)
        num_heads = model.backbone.config.num_heads
        converted[spec.name] = tensor.unflatten(-1, (num_heads, -1)) if spec.is_split_by_head else tensor
    return {name: tensor.contiguous() for name, tensor in converted.items()}


def find_missing_parameters(model: Model, hf_names: Collection[str]) -> list[str]:
    """Return the unfused parameters that are not among `hf_names`."""
    return [name for spec, names in map_hf_weights(model).items() if spec.name not in hf_names for name in names]


def load_hf_tensors(model: Model, tensors: Mapping[str, Tensor]) -> list[str]:
    """Copy `tensors` into `model`, and return the unfused parameters that they lack."""
    parameters = split_fused_tensors(model, model.state_dict())
    for spec, names in map_hf_weights(model).items():
        if spec.name not in tensors:
            continue
        tensor = tensors[spec.name].flatten(-2) if spec.is_split_by_head else tensors[spec.name]
        for name, part in zip(names, tensor.chunk(len(names), spec.axis), strict=True):
            part = part.t() if spec.is_transposed else part
            if parameters[name].shape != part.shape:
                raise ValueError(f"{name} has the shape {list(part.shape)}, expected {list(parameters[name].shape)}")
            parameters[name].copy_(part)
    return find_missing_parameters(model, tensors)
