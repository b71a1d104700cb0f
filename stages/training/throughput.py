"""The speed and memory figures of a logged step."""

import resource

import torch

from stages.models.devices import Device
from stages.training.forward_runner import MetricAccumulator

PEAK_BF16_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
}
"""Dense rates from NVIDIA's data sheets, by the first key that is part of the device's name."""


def get_peak_flops(device: Device) -> float | None:
    """Return the device's peak FLOP/s at its precision, if that is known."""
    if not device.is_bf16:
        return None
    return next((tflops * 1e12 for name, tflops in PEAK_BF16_TFLOPS.items() if name in device.name), None)


def measure_peak_memory(device: Device) -> int:
    """Return the most bytes that this process has held: tensors on a GPU, the resident set on a CPU."""
    if device.is_gpu:
        return torch.cuda.max_memory_allocated(device.torch_device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def compute_throughput(metrics: MetricAccumulator, seconds: float, device: Device, world_size: int) -> dict[str, float]:
    """Return the rates of all ranks together, from `metrics` over `seconds`."""
    flops_per_second = metrics.counts["flops"] / seconds
    figures = {"tokens_per_second": metrics.counts["tokens"] / seconds, "flops_per_second": flops_per_second}
    if peak_flops := get_peak_flops(device):
        figures["mfu"] = flops_per_second / (peak_flops * world_size)
    return figures
