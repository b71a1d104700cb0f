"""ModernBERT (Warner et al. 2024)."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from stages.models.attention import FULL_WINDOW, AttentionMetadata, Window
from stages.models.attention_init import get_lower_attention_layers, init_local_attention_rotary
from stages.models.base import HfWeightSpec, LossSums, MaskedLanguageModel, TransformerBackbone
from stages.models.config import ModelConfig
from stages.models.dropout import Dropout
from stages.models.layers import FusedLinear, LayerNorm, PreNormBlock, SelfAttention
from stages.models.loss import OutputLayer
from stages.models.packing import Batch, PackedSequences
from stages.models.padding import pad_input

_LAYER = "model.layers.{}"


def apply_rotary_embedding(states: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    """Rotate [tokens, heads, head_dim]. The tables are [tokens, 1, head_dim]; the sines' first half is negated."""
    swapped_halves = states.unflatten(2, (2, -1)).flip(2).flatten(2)
    return torch.addcmul(states * cos, swapped_halves, signed_sin).to(states.dtype)


class RotaryAttention(SelfAttention):
    """Self-attention with rotary position embeddings."""

    def forward(  # type: ignore[override]
        self, hidden_states: Tensor, metadata: AttentionMetadata, cos: Tensor, signed_sin: Tensor
    ) -> Tensor:
        query, key, value = self.project(hidden_states)
        query = apply_rotary_embedding(query, cos, signed_sin)
        key = apply_rotary_embedding(key, cos, signed_sin)
        return self.attend(query, key, value, metadata)


class GatedFeedForward(nn.Module):
    """A GeGLU feed-forward layer without biases."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate_up = FusedLinear(config.hidden_size, config.intermediate_size, ("gate", "up"), bias=False)
        self.dropout = Dropout(config.dropout)
        self.down = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, hidden_states: Tensor) -> Tensor:
        gate, up = self.gate_up(hidden_states)
        return self.down(self.dropout(functional.gelu(gate) * up))


class ModernBert(TransformerBackbone):
    """It ends with the dense layer and norm that `transformers` calls `head` and puts under all its task heads."""

    architecture = "ModernBert"
    config_keys: ClassVar[dict[str, tuple[str, ...]]] = {
        "vocab_size": ("vocab_size",),
        "num_layers": ("num_hidden_layers",),
        "hidden_size": ("hidden_size",),
        "num_heads": ("num_attention_heads",),
        "intermediate_size": ("intermediate_size",),
        "max_positions": ("max_position_embeddings",),
        "dropout": ("mlp_dropout", "embedding_dropout", "attention_dropout", "classifier_dropout"),
        "norm_epsilon": ("norm_eps",),
        "window_size": ("local_attention",),
        "global_attention_interval": ("global_attn_every_n_layers",),
        "global_rope_theta": ("global_rope_theta",),
        "local_rope_theta": ("local_rope_theta",),
        "pooling": ("classifier_pooling",),
    }
    config_constants: ClassVar[dict[str, Any]] = {
        "hidden_activation": "gelu",
        "classifier_activation": "gelu",
        # If absent, these would default to the ids of the published vocabulary.
        **{f"{role}_token_id": None for role in ("pad", "bos", "eos", "cls", "sep")},
    }
    hf_weight_map: ClassVar[dict[str, HfWeightSpec]] = {
        "backbone.token_embedding": HfWeightSpec("model.embeddings.tok_embeddings"),
        "backbone.norm": HfWeightSpec("model.embeddings.norm"),
        "backbone.blocks.{}.attention_norm": HfWeightSpec(f"{_LAYER}.attn_norm"),
        "backbone.blocks.{}.attention.query": HfWeightSpec(f"{_LAYER}.attn.Wqkv", axis=0),
        "backbone.blocks.{}.attention.key": HfWeightSpec(f"{_LAYER}.attn.Wqkv", axis=0),
        "backbone.blocks.{}.attention.value": HfWeightSpec(f"{_LAYER}.attn.Wqkv", axis=0),
        "backbone.blocks.{}.attention.output": HfWeightSpec(f"{_LAYER}.attn.Wo"),
        "backbone.blocks.{}.feed_forward_norm": HfWeightSpec(f"{_LAYER}.mlp_norm"),
        "backbone.blocks.{}.feed_forward.gate": HfWeightSpec(f"{_LAYER}.mlp.Wi", axis=0),
        "backbone.blocks.{}.feed_forward.up": HfWeightSpec(f"{_LAYER}.mlp.Wi", axis=0),
        "backbone.blocks.{}.feed_forward.down": HfWeightSpec(f"{_LAYER}.mlp.Wo"),
        "backbone.final_norm": HfWeightSpec("model.final_norm"),
        "backbone.transform": HfWeightSpec("head.dense"),
        "backbone.transform_norm": HfWeightSpec("head.norm"),
        "output": HfWeightSpec("decoder"),
        "classifier": HfWeightSpec("classifier"),
        "tagger": HfWeightSpec("classifier"),
        "span": HfWeightSpec("classifier"),
    }
    feed_forward_matrix_count = 3

    def __init__(self, config: ModelConfig, has_pooler: bool) -> None:
        super().__init__(config, has_pooler)
        self.uses_mean_pooling = has_pooler and config.pooling == "mean"
        self.token_embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        self.norm = LayerNorm(config.hidden_size, config.norm_epsilon, bias=False)
        self.dropout = Dropout(config.dropout)
        self.blocks = nn.ModuleList(
            PreNormBlock(config, RotaryAttention(config, bias=False), GatedFeedForward(config), bias=False)
            for _ in range(config.num_layers)
        )
        self.blocks[0].attention_norm = nn.Identity()  # its input has just been normalized
        self.final_norm = LayerNorm(config.hidden_size, config.norm_epsilon, bias=False)
        self.transform = nn.Linear(config.hidden_size, config.hidden_size, bias=False)
        self.transform_norm = LayerNorm(config.hidden_size, config.norm_epsilon, bias=False)

    @classmethod
    def parse_hf_config(cls, hf_config: Mapping[str, Any]) -> ModelConfig:
        if "rope_parameters" not in hf_config:
            return super().parse_hf_config(hf_config)
        # `transformers` reads the published checkpoints' keys, which Clozeline writes, and converts them to this form.
        rope_parameters = hf_config["rope_parameters"]
        layer_types = [*hf_config["layer_types"], "full_attention"]
        published_keys = {
            "global_attn_every_n_layers": layer_types.index("full_attention", 1),
            "global_rope_theta": rope_parameters["full_attention"]["rope_theta"],
            "local_rope_theta": rope_parameters["sliding_attention"]["rope_theta"],
        }
        return super().parse_hf_config({**hf_config, **published_keys})

    def get_window(self, layer_index: int) -> Window:
        if layer_index % self.config.global_attention_interval == 0:
            return FULL_WINDOW
        return Window(self.config.window_size // 2, self.config.window_size // 2)

    def forward(self, sequences: PackedSequences) -> Tensor:
        """With mean pooling, each sequence's mean replaces its one output."""
        windows = [self.get_window(index) for index in range(self.config.num_layers)]
        rotary_tables = {window: self._compute_rotary_tables(sequences, window) for window in set(windows)}
        layer_metadata = self.build_layer_metadata(sequences, prune=not self.uses_mean_pooling)
        hidden_states = self.dropout(self.norm(self.token_embedding(sequences.input_ids)))
        for block, metadata, window in zip(self.blocks, layer_metadata, windows, strict=True):
            hidden_states = block(hidden_states, metadata, *rotary_tables[window])
        hidden_states = self.final_norm(hidden_states)
        if self.uses_mean_pooling:
            valid_mask = sequences.padding_index.valid_mask[..., None]
            hidden_states = (pad_input(hidden_states, sequences.padding_index) * valid_mask).sum(1) / valid_mask.sum(1)
        return self.transform_norm(functional.gelu(self.transform(hidden_states)))

    def _compute_frequencies(self, window: Window, device: torch.device | None = None) -> Tensor:
        config = self.config
        theta = config.global_rope_theta if window == FULL_WINDOW else config.local_rope_theta
        return 1 / theta ** (torch.arange(0, config.head_dim, 2, device=device) / config.head_dim)

    def _compute_rotary_tables(self, sequences: PackedSequences, window: Window) -> tuple[Tensor, Tensor]:
        position_ids = sequences.position_ids
        angles = position_ids[:, None, None] * self._compute_frequencies(window, position_ids.device)
        cos = angles.cos()
        sin = angles.sin()
        return torch.cat([cos, cos], dim=2), torch.cat([-sin, sin], dim=2)

    def init_local_attention(self) -> None:
        frequencies = [self._compute_frequencies(self.get_window(index)) for index in range(self.config.num_layers)]
        init_local_attention_rotary(self.token_embedding, get_lower_attention_layers(self.blocks), frequencies)

    def count_last_block_queries(self, sequences: PackedSequences) -> int:
        return len(sequences.input_ids if self.uses_mean_pooling else sequences.output_indices)


class ModernBertLanguageModel(MaskedLanguageModel):
    """Masked-token prediction only. It reads a sentence pair as one text, and ignores the next-sentence label."""

    backbone_class = ModernBert
    head_name = "ForMaskedLM"
    backbone: ModernBert

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.backbone = ModernBert(config, has_pooler=False)
        self.output = OutputLayer(config)

    def forward(self, batch: Batch, memory: Tensor | None = None) -> tuple[LossSums, None]:
        target_states = self.backbone(batch.sequences).index_select(0, batch.target_indices)
        return {"loss": self.compute_loss(target_states, batch.labels)}, None
