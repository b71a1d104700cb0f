"""Selects a model's attention backend and compilation by what the machine supports, and applies them from outside."""

import logging
import os
import shutil
import sysconfig
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from stages.models.attention import AttentionBackend
from stages.models.base import Backbone, Model, TransformerBackbone
from stages.models.config import BackendRequest, InferenceConfig
from stages.models.devices import Device
from stages.models.layers import TransformerBlock
from stages.models.loss import OutputLayer

MIN_GPU_COMPILE_SECONDS = 180
MIN_CPU_COMPILE_SECONDS = 1200
"""The shortest eager runs that amortize compilation."""
EAGER_GPU_FLOPS_PER_SECOND = 2e14
EAGER_CPU_FLOPS_PER_THREAD = 5e10
CPU_BATCH_TOKENS = 2**12
GPU_BATCH_TOKENS = 2**15
"""In a batch for evaluation or prediction."""
MAX_VARLEN_HEAD_DIM = 256
RECOMPILE_LIMIT = 64
"""All blocks share one `forward`, which has a graph for each shape and each of up to four kinds of block."""


@dataclass(frozen=True)
class BackendConfig:
    """How a model is executed. It changes the speed, and the result only by rounding and by dropout's masks."""

    device: Device
    device_name: str
    attention: AttentionBackend | None
    """None for a model without attention."""
    is_compiled: bool = False
    fallbacks: tuple[str, ...] = ()
    """A sentence for the user about each faster path that was unavailable."""

    @property
    def inference_batch_tokens(self) -> int:
        return GPU_BATCH_TOKENS if self.device.is_gpu else CPU_BATCH_TOKENS

    def describe(self) -> dict[str, Any]:
        """Return the values for the manifest and MLflow."""
        precision = "bf16" if self.device.is_bf16 else "fp32"
        attention = {"attention": self.attention} if self.attention else {}
        return {"device": self.device_name, "precision": precision, **attention, "compile": self.is_compiled}

    def is_compiler_error(self, error: Exception) -> bool:
        """Whether `torch.compile` raised `error`."""
        if not self.is_compiled:
            return False
        from torch._dynamo.exc import TorchDynamoException  # slow to import

        return isinstance(error, TorchDynamoException)

    def run_eagerly(self) -> AbstractContextManager:
        """Return a context without compilation, for a few batches whose shapes are not worth compiling."""
        return torch.compiler.set_stance("force_eager") if self.is_compiled else nullcontext()


def estimate_eager_seconds(flops: float, device: Device) -> float:
    """Estimate roughly how long `device` takes for `flops` operations without compilation."""
    return flops / (
        EAGER_GPU_FLOPS_PER_SECOND if device.is_gpu else EAGER_CPU_FLOPS_PER_THREAD * torch.get_num_threads()
    )


def is_compilation_worthwhile(eager_seconds: float, device: Device) -> bool:
    """Whether a run of this duration is long enough to compile by default."""
    return eager_seconds >= (MIN_GPU_COMPILE_SECONDS if device.is_gpu else MIN_CPU_COMPILE_SECONDS)


def find_missing_build_tool(device: Device) -> str | None:
    """Name what `torch.compile` needs for `device` and this machine lacks."""
    if device.is_gpu:
        commands = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    else:
        commands = [os.environ.get("CXX", "g++")]
    if not any(map(shutil.which, commands)):
        return f"{'C' if device.is_gpu else 'C++'} compiler ({commands[0]})"
    return None if Path(sysconfig.get_path("include"), "Python.h").exists() else "Python headers (Python.h)"


def select_backend(
    model: Model, device: Device, request: BackendRequest, missing_build_tool: str | None
) -> BackendConfig:
    """Resolve `request` against what `model` and `device` support. `model` must be in the mode that it will run in."""
    fallbacks = []
    if device.is_gpu and request.precision == "auto" and not device.is_bf16:
        fallbacks.append(f"This ran in fp32, because the {device.name} has no bf16 instructions.")
    supported = _list_attention_backends(model.backbone, device)
    attention = request.attention if request.attention in supported else next(iter(supported), None)
    if request.attention not in (None, attention):
        fallbacks.append(f"`attention: {request.attention}` does not support this model, device, precision or dropout.")
    is_compiled = bool(request.compile)
    if is_compiled and not isinstance(model.backbone, TransformerBackbone):
        fallbacks.append("This ran without `torch.compile`, which is not used for the LSTMs or the translation model.")
        is_compiled = False
    elif is_compiled and missing_build_tool:
        fallbacks.append(f"This ran without `torch.compile`, because a worker has no {missing_build_tool}.")
        is_compiled = False
    return BackendConfig(device, device.name, attention, is_compiled, tuple(fallbacks))


def _list_attention_backends(backbone: Backbone, device: Device) -> list[AttentionBackend]:
    """List the backends that work here, the default first."""
    if not isinstance(backbone, TransformerBackbone):
        return ["sdpa"] if any(isinstance(module, TransformerBlock) for module in backbone.modules()) else []
    if not backbone.supports_packed_attention:
        return ["math"]
    if not (device.is_gpu and device.is_bf16) or torch.cuda.get_device_capability(device.torch_device) < (8, 0):
        return ["sdpa"]
    config = backbone.config
    has_dropout = config.dropout and backbone.training
    supports_varlen = not has_dropout and config.head_dim % 8 == 0 and config.head_dim <= MAX_VARLEN_HEAD_DIM
    return ["varlen", "sdpa"] if supports_varlen else ["sdpa"]


def apply_backend(model: Model, backend: BackendConfig, has_few_shapes: bool = False) -> None:
    """Move `model` to the device, set its attention backend, and compile its blocks and its loss.

    With `has_few_shapes`, each shape gets a static graph. Otherwise the second shape gets one that serves all.
    """
    model.to(backend.device.torch_device)
    if isinstance(model.backbone, TransformerBackbone) and backend.attention:
        model.backbone.attention_backend = backend.attention
    if not backend.is_compiled:
        return
    from torch._dynamo import config as dynamo_config  # where PyTorch documents this setting; slow to import

    dynamo_config.recompile_limit = max(dynamo_config.recompile_limit, RECOMPILE_LIMIT)
    for module in model.modules():
        if isinstance(module, TransformerBlock | OutputLayer):
            # Compiling `forward` leaves the module's hooks outside the graph.
            compiled = torch.compile(module.forward, fullgraph=True, dynamic=False if has_few_shapes else None)
            module.forward = compiled  # type: ignore[method-assign]


def prepare_for_inference(model: Model, inference: InferenceConfig) -> BackendConfig:
    """Put `model` in evaluation mode, and select and apply its backend."""
    request = inference.request
    device = Device.select(inference.use_gpu, request.precision)
    if request.compile is None and isinstance(model.backbone, TransformerBackbone):
        flops = 2 * model.count_parameters() * inference.token_count
        request = replace(request, compile=is_compilation_worthwhile(estimate_eager_seconds(flops, device), device))
    backend = select_backend(model.eval(), device, request, find_missing_build_tool(device))
    for fallback in backend.fallbacks:
        logging.getLogger(__name__).warning(fallback)
    apply_backend(model, backend)
    return backend
