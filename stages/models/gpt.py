"""GPT, in GPT-2's layout (Radford et al. 2019)."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from stages.models.attention import CAUSAL_WINDOW, PaddedAttention, Window, build_additive_mask, select_outputs
from stages.models.attention_init import CAUSAL_OFFSETS, get_lower_attention_layers, init_local_attention_absolute
from stages.models.base import CausalLanguageModel, HfWeightSpec, LossSums, TransformerBackbone
from stages.models.config import ModelConfig
from stages.models.dropout import Dropout
from stages.models.layers import FeedForward, KeyValueCache, LayerNorm, PreNormBlock, SelfAttention
from stages.models.loss import OutputLayer
from stages.models.packing import Batch, PackedSequences
from stages.models.padding import build_identity_index


class Gpt(TransformerBackbone):
    """A pre-norm decoder with learned position embeddings."""

    architecture = "GPT2"
    config_keys: ClassVar[dict[str, tuple[str, ...]]] = {
        "vocab_size": ("vocab_size",),
        "num_layers": ("n_layer",),
        "hidden_size": ("n_embd",),
        "num_heads": ("n_head",),
        "intermediate_size": ("n_inner",),
        "max_positions": ("n_positions",),
        "dropout": ("resid_pdrop", "embd_pdrop", "attn_pdrop"),
        "norm_epsilon": ("layer_norm_epsilon",),
    }
    config_constants: ClassVar[dict[str, Any]] = {"activation_function": "gelu_new"}
    hf_weight_map: ClassVar[dict[str, HfWeightSpec]] = {
        "backbone.token_embedding": HfWeightSpec("transformer.wte"),
        "backbone.position_embedding": HfWeightSpec("transformer.wpe"),
        "backbone.blocks.{}.attention_norm": HfWeightSpec("transformer.h.{}.ln_1"),
        "backbone.blocks.{}.attention.query": HfWeightSpec("transformer.h.{}.attn.c_attn", is_transposed=True),
        "backbone.blocks.{}.attention.key": HfWeightSpec("transformer.h.{}.attn.c_attn", is_transposed=True),
        "backbone.blocks.{}.attention.value": HfWeightSpec("transformer.h.{}.attn.c_attn", is_transposed=True),
        "backbone.blocks.{}.attention.output": HfWeightSpec("transformer.h.{}.attn.c_proj", is_transposed=True),
        "backbone.blocks.{}.feed_forward_norm": HfWeightSpec("transformer.h.{}.ln_2"),
        "backbone.blocks.{}.feed_forward.up": HfWeightSpec("transformer.h.{}.mlp.c_fc", is_transposed=True),
        "backbone.blocks.{}.feed_forward.down": HfWeightSpec("transformer.h.{}.mlp.c_proj", is_transposed=True),
        "backbone.norm": HfWeightSpec("transformer.ln_f"),
        "classifier": HfWeightSpec("score"),
        "tagger": HfWeightSpec("classifier"),
        "span": HfWeightSpec("qa_outputs"),
    }
    has_classifier_bias = False

    def __init__(self, config: ModelConfig, has_pooler: bool) -> None:
        super().__init__(config, has_pooler)
        self.token_embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        self.position_embedding = nn.Embedding(config.max_positions, config.hidden_size)
        self.dropout = Dropout(config.dropout)
        self.blocks = nn.ModuleList(
            PreNormBlock(config, SelfAttention(config), FeedForward(config, "gelu_tanh"))
            for _ in range(config.num_layers)
        )
        self.norm = LayerNorm(config.hidden_size, config.norm_epsilon)

    def get_window(self, layer_index: int) -> Window:
        return CAUSAL_WINDOW

    def forward(self, sequences: PackedSequences, prune: bool = True) -> Tensor:
        """Without `prune`, every token is an output."""
        hidden_states = self._embed(sequences.input_ids, sequences.position_ids)
        for block, metadata in zip(self.blocks, self.build_layer_metadata(sequences, prune), strict=True):
            hidden_states = block(hidden_states, metadata)
        return self.norm(hidden_states)

    def decode(self, sequences: PackedSequences, caches: list[KeyValueCache]) -> Tensor:
        """Continue the sequences that filled `caches`, and return [outputs, hidden_size]."""
        query_index = sequences.padding_index
        past_length = caches[0].length
        device = sequences.input_ids.device
        key_index = build_identity_index(query_index.sequence_count, past_length + query_index.max_length, device)
        is_visible = torch.ones(query_index.max_length, key_index.max_length, dtype=torch.bool, device=device)
        metadata = PaddedAttention(query_index, key_index, build_additive_mask(is_visible.tril(past_length)))
        hidden_states = self._embed(sequences.input_ids, sequences.position_ids + past_length)
        for block, cache in zip(self.blocks, caches, strict=True):
            hidden_states = block(hidden_states, metadata, cache)
        return self.norm(select_outputs(hidden_states, sequences.output_indices))

    def _embed(self, input_ids: Tensor, position_ids: Tensor) -> Tensor:
        return self.dropout(self.token_embedding(input_ids) + self.position_embedding(position_ids))

    def init_local_attention(self) -> None:
        layers = get_lower_attention_layers(self.blocks)
        init_local_attention_absolute(self.token_embedding, self.position_embedding, layers, CAUSAL_OFFSETS)


class GptLanguageModel(CausalLanguageModel):
    """Next-token prediction."""

    backbone_class = Gpt
    head_name = "LMHeadModel"
    backbone: Gpt

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.backbone = Gpt(config, has_pooler=False)
        self.output = OutputLayer(config, bias=False)

    def forward(self, batch: Batch, memory: Tensor | None = None) -> tuple[LossSums, None]:
        hidden_states = select_outputs(self.backbone(batch.sequences, prune=False), batch.sequences.output_indices)
        return {"loss": self.compute_loss(hidden_states, batch.labels)}, None

    def predict_next_tokens(
        self, sequences: PackedSequences, cache: list[KeyValueCache] | None
    ) -> tuple[Tensor, list[KeyValueCache]]:
        cache = cache or [KeyValueCache(sequences.padding_index.sequence_count) for _ in self.backbone.blocks]
        return self.project_to_vocabulary(self.backbone.decode(sequences, cache)), cache
