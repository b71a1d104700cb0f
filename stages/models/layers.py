"""The Transformer block and its sublayers, on packed sequences: `hidden_states` is [tokens, hidden_size]."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from stages.models.attention import AttentionMetadata, select_outputs
from stages.models.config import ModelConfig
from stages.models.devices import disable_autocast
from stages.models.dropout import Dropout

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def compute_sinusoids(positions: Tensor, embedding_dim: int) -> Tensor:
    """Return [positions, embedding_dim]: the sines, then the cosines (Vaswani et al. 2017, section 3.5)."""
    exponents = torch.arange(0, embedding_dim, 2, device=positions.device) / embedding_dim
    angles = positions[:, None] / 10000**exponents
    return torch.cat([angles.sin(), angles.cos()], dim=1)


class LayerNorm(nn.LayerNorm):
    """Layer normalization in its input's dtype, with fp32 statistics. Autocast would write an fp32 copy and output."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        weight = self.weight.to(hidden_states.dtype)
        bias = None if self.bias is None else self.bias.to(hidden_states.dtype)
        with disable_autocast(hidden_states):
            return functional.layer_norm(hidden_states, self.normalized_shape, weight, bias, self.eps)


class FusedLinear(nn.Linear):
    """Several projections of one input, as one matrix product. Stored weights and Muon treat each separately."""

    def __init__(self, in_features: int, out_features: int, projection_names: tuple[str, ...], bias: bool) -> None:
        super().__init__(in_features, out_features * len(projection_names), bias)
        self.projection_names = projection_names

    def forward(self, hidden_states: Tensor) -> Any:
        """Return one tensor for each projection."""
        return super().forward(hidden_states).chunk(len(self.projection_names), dim=-1)

    def get_weight(self, projection_name: str) -> Tensor:
        """Return a view of one projection's weight."""
        return self.weight.data.chunk(len(self.projection_names))[self.projection_names.index(projection_name)]


@dataclass
class KeyValueCache:
    """One block's keys and values of the earlier tokens, for sequences that all have the same length."""

    sequence_count: int
    key: Tensor | None = None  # [sequences, length, heads, head_dim]
    value: Tensor | None = None

    @property
    def length(self) -> int:
        return 0 if self.key is None else self.key.shape[1]

    def extend(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Append packed keys and values, and return all of them, packed."""
        key = key.unflatten(0, (self.sequence_count, -1))
        value = value.unflatten(0, (self.sequence_count, -1))
        self.key = key if self.key is None else torch.cat([self.key, key], dim=1)
        self.value = value if self.value is None else torch.cat([self.value, value], dim=1)
        return self.key.flatten(0, 1), self.value.flatten(0, 1)


class SelfAttention(nn.Module):
    """Multi-head self-attention."""

    def __init__(self, config: ModelConfig, bias: bool = True) -> None:
        super().__init__()
        self.num_heads = config.num_heads
        self.qkv = FusedLinear(config.hidden_size, config.hidden_size, ("query", "key", "value"), bias)
        self.output = nn.Linear(config.hidden_size, config.hidden_size, bias)
        self.dropout = Dropout(config.dropout)

    def forward(self, hidden_states: Tensor, metadata: AttentionMetadata, cache: KeyValueCache | None = None) -> Tensor:
        """Map [tokens, hidden_size] to [outputs, hidden_size]."""
        query, key, value = self.project(hidden_states)
        if cache is not None:
            key, value = cache.extend(key, value)
        return self.attend(query, key, value, metadata)

    def project(self, hidden_states: Tensor) -> list[Tensor]:
        """Return the query, key and value, each [tokens, heads, head_dim]."""
        return [states.unflatten(-1, (self.num_heads, -1)) for states in self.qkv(hidden_states)]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, metadata: AttentionMetadata) -> Tensor:
        """Apply attention and the output projection."""
        return self.dropout(self.output(metadata.attend(query, key, value, self.dropout.probability).flatten(1)))


class FeedForward(nn.Module):
    """Two linear layers with an activation between them."""

    def __init__(self, config: ModelConfig, activation: str, has_inner_dropout: bool = False) -> None:
        super().__init__()
        self.activation = ACTIVATIONS[activation]
        self.up = nn.Linear(config.hidden_size, config.intermediate_size)
        self.inner_dropout = Dropout(config.dropout if has_inner_dropout else 0.0)
        self.down = nn.Linear(config.intermediate_size, config.hidden_size)
        self.dropout = Dropout(config.dropout)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.dropout(self.down(self.inner_dropout(self.activation(self.up(hidden_states)))))


class TransformerBlock(nn.Module):
    """A post-norm block, as in the original Transformer. It is the unit of compilation and of recomputation."""

    def __init__(self, config: ModelConfig, attention: nn.Module, feed_forward: nn.Module, bias: bool = True) -> None:
        super().__init__()
        self.attention: Any = attention
        self.attention_norm: nn.Module = LayerNorm(config.hidden_size, config.norm_epsilon, bias=bias)
        self.feed_forward = feed_forward
        self.feed_forward_norm = LayerNorm(config.hidden_size, config.norm_epsilon, bias=bias)

    def forward(self, hidden_states: Tensor, metadata: Any, *attention_inputs: Any) -> Tensor:
        """Map [tokens, hidden_size] to the hidden states at `metadata.output_indices`."""
        attention_output = self.attention(hidden_states, metadata, *attention_inputs)
        hidden_states = self.attention_norm(select_outputs(hidden_states, metadata.output_indices) + attention_output)
        return self.feed_forward_norm(hidden_states + self.feed_forward(hidden_states))


class PreNormBlock(TransformerBlock):
    """A block that normalizes each sublayer's input. Give it fp32, because its residual stream grows with depth."""

    def forward(self, hidden_states: Tensor, metadata: Any, *attention_inputs: Any) -> Tensor:
        attention_output = self.attention(self.attention_norm(hidden_states), metadata, *attention_inputs)
        hidden_states = select_outputs(hidden_states, metadata.output_indices) + attention_output
        return hidden_states + self.feed_forward(self.feed_forward_norm(hidden_states))
