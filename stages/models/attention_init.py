"""Initial weights with which attention already attends to the neighboring tokens.

From the papers' random initialization, a small model spends thousands of steps on a plateau where it ignores its
context: attending to a neighbor and using its value each lower the loss only once the other has been learned.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stages.models.layers import SelfAttention, compute_sinusoids

BIDIRECTIONAL_OFFSETS = (-1, 1, -2, 2)
"""The key that each of the first heads attends to, relative to the query. Further heads stay random."""
CAUSAL_OFFSETS = (-1, -2)

MAX_SINUSOID_COUNT = 16
MAX_ROTARY_FREQUENCY_COUNT = 8
CONSTANT_FEATURE = 3.0
"""In standard deviations of the other embedding dimensions."""
NEIGHBOR_SCORE = 9.0
"""Roughly how far the neighbor's attention score exceeds those of distant tokens."""


def get_lower_attention_layers(blocks: nn.ModuleList) -> list[Any]:
    """Return the attention of the lower half of `blocks`. The rest stay global, as a classifier needs."""
    return [block.attention for block in blocks[: max(1, len(blocks) // 2)]]


def init_local_attention_absolute(
    token_embedding: nn.Embedding,
    position_embedding: nn.Embedding,
    attention_layers: Sequence[SelfAttention],
    offsets: Sequence[int],
) -> None:
    """Reserve the first dimensions for sinusoids of position, which each query rotates by its head's offset."""
    num_heads = attention_layers[0].num_heads
    head_dim = token_embedding.embedding_dim // num_heads
    frequency_count = min(MAX_SINUSOID_COUNT, head_dim // 4)
    reserved_size = 2 * frequency_count
    frequencies = torch.logspace(math.log10(0.05), math.log10(2.5), frequency_count)
    angles = torch.arange(position_embedding.num_embeddings)[:, None] * frequencies
    sinusoids = torch.cat([angles.sin(), angles.cos()], 1)
    position_embedding.weight.zero_()
    position_embedding.weight[:, :reserved_size] = sinusoids * 2**0.5 * token_embedding.weight.std()
    token_embedding.weight[:, :reserved_size] = 0

    scale = (NEIGHBOR_SCORE * head_dim**0.5 / max(1, reserved_size)) ** 0.5
    for head, offset in zip(range(num_heads), offsets, strict=False):
        cos = (frequencies * offset).cos().diag()
        sin = (frequencies * offset).sin().diag()
        rotation = torch.cat([torch.cat([cos, sin], 1), torch.cat([-sin, cos], 1)])
        submatrix = slice(head * head_dim, head * head_dim + reserved_size), slice(reserved_size)
        for attention in attention_layers:
            attention.qkv.get_weight("key")[submatrix] = scale * torch.eye(reserved_size)
            attention.qkv.get_weight("query")[submatrix] = scale * rotation


def init_local_attention_relative(distance: nn.Linear, distance_bias: Tensor, offsets: Sequence[int]) -> None:
    """Project the high-frequency sinusoids of distance to the first heads, whose bias matches them at its offset."""
    hidden_size = distance.in_features
    num_heads, head_dim = distance_bias.shape
    sine_indices = torch.arange(min(MAX_SINUSOID_COUNT, head_dim // 4)) * max(1, hidden_size // 128)
    indices = torch.cat([sine_indices, sine_indices + hidden_size // 2])
    scale = (2 * NEIGHBOR_SCORE * head_dim**0.5 / max(1, len(sine_indices))) ** 0.5
    for head, offset in zip(range(num_heads), offsets, strict=False):
        distance.weight[head * head_dim + torch.arange(len(indices)), indices] = scale
        distance_bias[head, : len(indices)] = (
            scale * compute_sinusoids(torch.tensor([-offset]), hidden_size)[0, indices]
        )


def init_local_attention_rotary(
    token_embedding: nn.Embedding, attention_layers: Sequence[SelfAttention], layer_frequencies: Sequence[Tensor]
) -> None:
    """Make the first dimension constant, and project it to a fixed key and a query rotated by the head's offset."""
    token_embedding.weight[:, 0] = CONSTANT_FEATURE * token_embedding.weight.std()
    for attention, frequencies in zip(attention_layers, layer_frequencies, strict=False):
        head_dim = 2 * len(frequencies)
        highest_frequencies = frequencies[:MAX_ROTARY_FREQUENCY_COUNT]
        scale = (NEIGHBOR_SCORE * head_dim**0.5 / len(highest_frequencies)) ** 0.5 / CONSTANT_FEATURE
        query_weight = attention.qkv.get_weight("query")
        for head, offset in zip(range(attention.num_heads), BIDIRECTIONAL_OFFSETS, strict=False):
            rows = head * head_dim + torch.arange(len(highest_frequencies))
            attention.qkv.get_weight("key")[rows, 0] = scale
            query_weight[rows, 0] = scale * (highest_frequencies * offset).cos()
            query_weight[rows + head_dim // 2, 0] = scale * (highest_frequencies * offset).sin()
