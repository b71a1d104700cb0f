"""A model's hyperparameters and inference options. It does not import torch, so a spec is validated quickly."""

import sys
from dataclasses import dataclass
from typing import Literal

Precision = Literal["auto", "bf16", "fp32"]
AttentionOption = Literal["sdpa", "varlen"]


@dataclass(frozen=True)
class BackendRequest:
    """How the user wants a model to run. None leaves the choice to the worker, which knows its hardware."""

    precision: Precision = "auto"
    compile: bool | None = None
    attention: AttentionOption | None = None


@dataclass(frozen=True)
class InferenceConfig:
    """How to run a model for evaluation or prediction."""

    use_gpu: bool
    request: BackendRequest = BackendRequest()
    token_count: int = 0
    """About how many tokens one worker will process, if that is known. It decides whether to compile."""


@dataclass(frozen=True)
class ModelConfig:
    """The architecture of a model. `Backbone.config_keys` gives each field's key in `config.json`."""

    vocab_size: int
    num_layers: int
    hidden_size: int
    num_heads: int
    intermediate_size: int
    max_positions: int = sys.maxsize
    """The maximum sequence length of a model with learned position embeddings."""
    memory_length: int = 0
    dropout: float = 0.0
    norm_epsilon: float = 1e-12

    label_smoothing: float = 0.0
    num_elmo_layers: int = 0
    """The number of ELMo layers that a BiLSTM takes as input."""

    # ModernBERT only.
    window_size: int = 128
    """A local attention layer attends to half this many tokens on either side."""
    global_attention_interval: int = 3
    global_rope_theta: float = 160_000.0
    local_rope_theta: float = 10_000.0
    pooling: Literal["cls", "mean"] = "mean"

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_heads
