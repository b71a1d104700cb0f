"""What suits this CPU, for both sides: bf16 is faster where it has instructions for it, and far slower elsewhere."""

import torch

from stages.models.devices import Device

DTYPE = Device.select(False, "auto").dtype
IS_BF16 = torch.bfloat16 == DTYPE
PRECISION = "bf16" if IS_BF16 else "fp32"
ATTENTION = "eager" if IS_BF16 else "sdpa"
"""The faster in `transformers`: PyTorch's fused kernel is slow in bf16."""
