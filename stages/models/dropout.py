"""Dropout. On a CPU its mask comes from NumPy's bit generator, which is several times as fast as `bernoulli_`."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

RANDOM_VALUE_COUNT = 2**16
"""Each element gets 16 random bits."""


def apply_dropout(inputs: Tensor, probability: float) -> Tensor:
    """Zero each element with `probability`, and scale up the rest. The mask follows from torch's seed."""
    if not probability or not inputs.is_cpu or torch.compiler.is_compiling():
        return functional.dropout(inputs, probability)
    bit_generator = np.random.SFC64(torch.randint(2**62, (1,)).numpy())
    random_values = bit_generator.random_raw(-(-inputs.numel() // 4)).view(np.uint16)[: inputs.numel()]
    keep_mask = torch.from_numpy((random_values >= int(probability * RANDOM_VALUE_COUNT)).view(np.uint8))
    return inputs * keep_mask.view(inputs.shape).to(inputs.dtype).mul_(1 / (1 - probability))


class Dropout(nn.Dropout):
    """Dropout that exposes its current probability, for the attention backends."""

    @property
    def probability(self) -> float:
        return self.p if self.training else 0.0

    def forward(self, inputs: Tensor) -> Tensor:
        return apply_dropout(inputs, self.probability)
