"""The base classes: what the trainer, the tasks and the store require of a model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor, nn

from stages.models.attention import FULL_WINDOW, AttentionBackend, AttentionMetadata, Window, build_attention_metadata
from stages.models.config import ModelConfig
from stages.models.loss import OutputLayer
from stages.models.packing import Batch, PackedSequences

LossSums = dict[str, Tensor]
"""Sums over a batch. Those whose names end in "loss" are trained on, each divided by its own count.
A `penalty` is trained on as part of `loss`, and is not reported."""
TRAINING_FLOPS_PER_MAC = 6
"""A multiply-accumulate is two operations, and the backward pass has two for each of the forward pass."""


class HfWeightSpec(NamedTuple):
    """Where `transformers` keeps a module or a parameter. Weights that share a name are concatenated on `axis`."""

    name: str
    is_transposed: bool = False
    is_split_by_head: bool = False
    axis: int = -1


@runtime_checkable
class CustomInitialization(Protocol):
    """A module that does not use BERT's initialization."""

    def initialize_weights(self) -> None: ...


class Backbone(nn.Module):
    """A family's layers, without a head. Calling it maps `PackedSequences` to [outputs, hidden_size]."""

    architecture: ClassVar[str]
    """The prefix of its class names in `transformers`."""
    config_keys: ClassVar[dict[str, tuple[str, ...]]] = {
        "vocab_size": ("vocab_size",),
        "num_layers": ("layers",),
        "hidden_size": ("width",),
        "num_heads": ("heads",),
        "intermediate_size": ("inner",),
        "memory_length": ("memory",),
        "dropout": ("dropout",),
        "norm_epsilon": ("epsilon",),
    }
    """The keys in `config.json` of each field of `ModelConfig`."""
    config_constants: ClassVar[dict[str, Any]] = {}
    hf_weight_map: ClassVar[dict[str, HfWeightSpec]] = {}
    """By the name of a module or an unfused parameter, in any model on this backbone. `{}` is a layer index.
    It is empty if `transformers` lacks the architecture."""
    has_classifier_bias: ClassVar[bool] = True
    hf_head_names: ClassVar[dict[str, str]] = {}
    """Heads for which `transformers` uses another suffix than `Model.head_name`."""

    token_embedding: nn.Embedding
    blocks: nn.ModuleList

    def __init__(self, config: ModelConfig, has_pooler: bool) -> None:
        """`has_pooler` adds the layers that `pool_output` needs."""
        super().__init__()
        self.config = config

    @classmethod
    def parse_hf_config(cls, hf_config: Mapping[str, Any]) -> ModelConfig:
        """Read the contents of `config.json`."""
        values = {name: hf_config[keys[0]] for name, keys in cls.config_keys.items() if hf_config[keys[0]] is not None}
        return ModelConfig(**{"intermediate_size": 4 * values["hidden_size"]} | values)

    @classmethod
    def format_hf_config(cls, config: ModelConfig) -> dict[str, Any]:
        """Return the entries of `config.json` that describe `config`."""
        entries = {key: getattr(config, name) for name, keys in cls.config_keys.items() for key in keys}
        return entries | cls.config_constants

    def pool_output(self, hidden_states: Tensor) -> Tensor:
        """Return a classifier's input, given the output at each sequence's summary token."""
        return hidden_states

    def calibrate_pooler(self, sequences: PackedSequences) -> None:
        """Fit the initial weights of `pool_output` to a sample of the task's sequences."""

    def build_unused_tensors(self) -> dict[str, Tensor]:
        """Return the tensors that `transformers` expects in the file but never reads."""
        return {}

    def count_macs(self, sequences: PackedSequences) -> float:
        """Count the multiply-accumulates that a forward pass needs. `sequences` holds NumPy arrays, with no filler."""
        raise NotImplementedError

    def estimate_activation_count(self, length: int) -> int:
        """Estimate the activation elements for each token that the backward pass keeps, at this sequence length."""
        return self.config.num_layers * 24 * max(self.config.hidden_size, self.config.intermediate_size // 2)


class TransformerBackbone(Backbone):
    """One stack of Transformer blocks. It supports static shapes, and its last block computes only the outputs."""

    feed_forward_matrix_count: ClassVar[int] = 2
    attention_backend: AttentionBackend = "sdpa"
    """Set by `backend_config.apply_backend`."""
    supports_packed_attention: ClassVar[bool] = True
    """False if its attention has terms that only the padded backend can add."""

    def get_window(self, layer_index: int) -> Window:
        """Return the attention window of a layer."""
        return FULL_WINDOW

    def build_layer_metadata(self, sequences: PackedSequences, prune: bool = True) -> list[AttentionMetadata]:
        """Build each block's attention metadata. With `prune`, the last block computes only the outputs."""
        last_index = self.config.num_layers - 1
        settings = [(self.get_window(index), prune and index == last_index) for index in range(last_index + 1)]
        metadata = {key: build_attention_metadata(self.attention_backend, sequences, *key) for key in set(settings)}
        return [metadata[key] for key in settings]

    def init_local_attention(self) -> None:
        """Initialize attention to the neighboring tokens, as `attention_init` describes."""
        raise NotImplementedError

    def count_macs(self, sequences: PackedSequences) -> float:
        token_count = len(sequences.input_ids)
        lengths = np.diff(sequences.cu_seqlens).astype(np.int64)
        windows = [self.get_window(index) for index in range(self.config.num_layers)]
        key_counts = {window: _count_attended_pairs(lengths, window) / token_count for window in set(windows)}
        query_counts = [token_count] * (len(windows) - 1) + [self.count_last_block_queries(sequences)]
        return sum(
            self.count_block_macs(token_count, query_count, 2 * key_counts[window])
            for window, query_count in zip(windows, query_counts, strict=True)
        )

    def count_last_block_queries(self, sequences: PackedSequences) -> int:
        """Count the tokens that the last block must compute."""
        return len(sequences.output_indices)

    def count_block_macs(self, key_count: int, query_count: int, dot_products_per_query: float) -> float:
        """Count one block's multiply-accumulates."""
        hidden_size = self.config.hidden_size
        per_query = 2 * hidden_size + self.feed_forward_matrix_count * self.config.intermediate_size
        return hidden_size * (key_count * 2 * hidden_size + query_count * (per_query + dot_products_per_query))

    def estimate_activation_count(self, length: int) -> int:
        config = self.config
        return config.num_layers * (12 * config.hidden_size + self.feed_forward_matrix_count * config.intermediate_size)


def _count_attended_pairs(lengths: np.ndarray, window: Window) -> int:
    """Count the query and key pairs in the band that `window` cuts from each sequence's square."""
    outside = [np.maximum(lengths - size - 1, 0) for size in window]
    return int((lengths**2 - sum(side * (side + 1) // 2 for side in outside)).sum())


class Model(nn.Module):
    """A backbone with a head."""

    head_name: ClassVar[str]
    """The suffix of its class name in `transformers`."""

    backbone: Backbone

    @property
    def architecture(self) -> str:
        """Its class name in `transformers`."""
        return self.backbone.architecture + self.backbone.hf_head_names.get(self.head_name, self.head_name)

    def forward(self, batch: Batch, memory: Tensor | None = None) -> tuple[LossSums, Tensor | None]:
        """Return the batch's sums, and the memory, [sequences, ...], for the sequences that continue these."""
        raise NotImplementedError

    def count_parameters(self) -> int:
        """Count the elements of all parameters."""
        return sum(parameter.numel() for parameter in self.parameters())

    def count_macs(self, batch: Batch) -> float:
        """Count the multiply-accumulates that a forward pass needs. `batch` holds NumPy arrays, with no filler."""
        return self.backbone.count_macs(batch.sequences)

    def initialize(self) -> None:
        """Apply BERT's initialization, and then that of each module that has its own."""
        for name, parameter in self.named_parameters():
            if name.endswith(".bias"):
                nn.init.zeros_(parameter)
            elif "norm" not in name:
                nn.init.normal_(parameter, std=0.02)
        for module in self.modules():
            if isinstance(module, CustomInitialization):
                module.initialize_weights()


class LanguageModel(Model):
    """A backbone with its pretraining head."""

    backbone_class: ClassVar[type[Backbone]]
    output: OutputLayer

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()

    def compute_loss(self, hidden_states: Tensor, labels: Tensor) -> Tensor:
        """Return the summed cross-entropy of `labels` under the tied output layer."""
        return self.output(hidden_states, self.backbone.token_embedding.weight, labels)

    def project_to_vocabulary(self, hidden_states: Tensor) -> Tensor:
        """Return the logits of the tied output layer."""
        return self.output.compute_logits(hidden_states, self.backbone.token_embedding.weight)

    def compute_logits(self, sequences: PackedSequences) -> Tensor:
        """Return [outputs, vocab_size] from a plain forward pass."""
        return self.project_to_vocabulary(self.backbone(sequences))

    def count_macs(self, batch: Batch) -> float:
        config = self.backbone.config
        return super().count_macs(batch) + len(batch.labels) * config.vocab_size * config.hidden_size

    @torch.no_grad()
    def add_tokens(self, first_id: int, subword_ids: Sequence[Sequence[int]]) -> None:
        """Give each id from `first_id` on the mean embedding and output bias of its `subword_ids`."""

        def extend_table(table: Tensor) -> nn.Parameter:
            new_rows = torch.stack([table[list(ids)].mean(0) for ids in subword_ids])
            return nn.Parameter(torch.cat([table[:first_id], new_rows, table[first_id + len(subword_ids) :]]))

        backbone = self.backbone
        embedding = extend_table(backbone.token_embedding.weight)
        backbone.token_embedding = nn.Embedding.from_pretrained(embedding, freeze=False)
        backbone.config = replace(backbone.config, vocab_size=len(embedding))
        if self.output.bias is not None:
            self.output.bias = extend_table(self.output.bias)

    @torch.no_grad()
    def init_from_corpus_statistics(self, log_frequencies: Tensor, token_ids: np.ndarray | None) -> None:
        """Initialize to what a small model otherwise takes thousands of steps to learn from the text `token_ids`."""
        if isinstance(self.backbone, TransformerBackbone):
            from stages.models.embedding_init import init_token_embedding  # SciPy is slow to import

            init_token_embedding(self.backbone.token_embedding, token_ids)
            self.backbone.init_local_attention()
        if self.output.bias is not None:
            self.output.bias.copy_(log_frequencies - log_frequencies.max())


class MaskedLanguageModel(LanguageModel):
    """A language model that can fill in masked tokens."""

    def predict_masked_tokens(self, sequences: PackedSequences) -> Tensor:
        """Return [outputs, vocab_size]: the logits at the outputs, which hold MASK."""
        return self.compute_logits(sequences)


class CausalLanguageModel(LanguageModel):
    """A language model that can generate text."""

    def predict_next_tokens(self, sequences: PackedSequences, cache: Any) -> tuple[Tensor, Any]:
        """Return the logits of the token after each output, and the `cache` for the tokens that follow."""
        raise NotImplementedError
