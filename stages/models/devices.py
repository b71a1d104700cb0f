"""The device that a model runs on, and its precision there."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from stages.models.config import Precision

# By default oneDNN and torch each cache a kernel for the last 1,024 shapes. Packed batches all differ in shape, and
# those caches fragment the heap enough to triple a small model's memory.
for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(variable, "256")


@dataclass(frozen=True)
class Device:
    """A torch device and the dtype of its matrix products. Weights, gradients and optimizer state are always fp32."""

    torch_device: torch.device
    dtype: torch.dtype

    @classmethod
    def select(cls, use_gpu: bool, precision: Precision) -> Self:
        """Select the current GPU or the CPU. `auto` is bf16 if the hardware has instructions for it."""
        if use_gpu:
            torch.backends.cudnn.allow_tf32 = False  # fp32 would otherwise keep only 10 bits of mantissa
            # cuDNN's attention builds a plan for each new shape, and packed batches rarely repeat one.
            torch.backends.cuda.enable_cudnn_sdp(False)
            torch_device = torch.device("cuda", torch.cuda.current_device())
            supports_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            torch_device = torch.device("cpu")
            capabilities = torch.cpu.get_capabilities()
            supports_bf16 = any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))
        use_bf16 = precision == "bf16" or (precision == "auto" and supports_bf16)
        return cls(torch_device, torch.bfloat16 if use_bf16 else torch.float32)

    @property
    def is_gpu(self) -> bool:
        return self.torch_device.type == "cuda"

    @property
    def is_bf16(self) -> bool:
        return self.dtype == torch.bfloat16

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name(self.torch_device) if self.is_gpu else "cpu"

    def autocast(self) -> torch.autocast:
        """Return the context for a forward pass outside DeepSpeed, whose engine enters its own."""
        return torch.autocast(self.torch_device.type, torch.bfloat16, enabled=self.is_bf16)

    def transfer(self, value: Any) -> Any:
        """Return `value` with every NumPy array in it, at any depth, as a tensor on this device."""
        return map_leaves(self._transfer_leaf, value)

    def _transfer_leaf(self, leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray):
            return leaf
        tensor = torch.from_numpy(leaf)
        # A copy from pageable memory would make the host wait for the GPU.
        return tensor.pin_memory().to(self.torch_device, non_blocking=True) if self.is_gpu else tensor


CPU = Device(torch.device("cpu"), torch.float32)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to every value inside nested dictionaries and named tuples."""
    if isinstance(value, dict):
        return {key: map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, tuple):
        return type(value)(*(map_leaves(function, item) for item in value))
    return function(value)


def get_autocast_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype that a matrix product of `tensor` would run in."""
    device_type = tensor.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else tensor.dtype


def to_autocast_dtype(tensor: Tensor) -> Tensor:
    """Cast `tensor` to the dtype of matrix products."""
    return tensor.to(get_autocast_dtype(tensor))


def disable_autocast(tensor: Tensor) -> torch.autocast:
    """Return a context in which operations on the device of `tensor` keep their inputs' dtype."""
    return torch.autocast(tensor.device.type, enabled=False)
