"""The encoder-decoder Transformer (Vaswani et al. 2017), in the layout of `transformers`' Marian."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from stages.models.attention import (
    CAUSAL_WINDOW,
    AttentionMetadata,
    attend_padded,
    build_additive_mask,
    build_attention_metadata,
    build_cross_attention_metadata,
    pad_heads,
)
from stages.models.base import Backbone, HfWeightSpec, LanguageModel, LossSums
from stages.models.config import ModelConfig
from stages.models.devices import to_autocast_dtype
from stages.models.dropout import Dropout
from stages.models.layers import FeedForward, FusedLinear, LayerNorm, SelfAttention, TransformerBlock, compute_sinusoids
from stages.models.loss import OutputLayer
from stages.models.packing import Batch, PackedSequences


class CrossAttention(nn.Module):
    """Attention from the decoder to the encoder's output."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_shape = config.num_heads, config.head_dim
        self.query = nn.Linear(config.hidden_size, config.hidden_size)
        self.key_value = FusedLinear(config.hidden_size, config.hidden_size, ("key", "value"), bias=True)
        self.output = nn.Linear(config.hidden_size, config.hidden_size)
        self.dropout = Dropout(config.dropout)

    def forward(self, hidden_states: Tensor, metadata: AttentionMetadata, encoder_states: Tensor) -> Tensor:
        query = self.query(hidden_states).unflatten(1, self.head_shape)
        key, value = self.project_keys(encoder_states)
        return self.dropout(self.output(metadata.attend(query, key, value, self.dropout.probability).flatten(1)))

    def project_keys(self, encoder_states: Tensor) -> list[Tensor]:
        """Return the key and the value, each [tokens, heads, head_dim]."""
        return [states.unflatten(1, self.head_shape) for states in self.key_value(encoder_states)]


class DecoderCache(NamedTuple):
    """A decoder block's keys and values. A sentence's hypotheses share those of its source."""

    source_key: Tensor  # [sentences, heads, source length, head_dim]
    source_value: Tensor
    key: Tensor  # [sentences x beam, heads, steps, head_dim]
    value: Tensor


class DecoderBlock(TransformerBlock):
    """A post-norm block with cross-attention."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, SelfAttention(config), FeedForward(config, "relu"))
        self.cross_attention = CrossAttention(config)
        self.cross_norm = LayerNorm(config.hidden_size, config.norm_epsilon)

    def forward(
        self, hidden_states: Tensor, metadata: AttentionMetadata, encoder_states: Tensor, cross: AttentionMetadata
    ) -> Tensor:
        hidden_states = self.attention_norm(hidden_states + self.attention(hidden_states, metadata))
        hidden_states = self.cross_norm(hidden_states + self.cross_attention(hidden_states, cross, encoder_states))
        return self.feed_forward_norm(hidden_states + self.feed_forward(hidden_states))

    def decode(self, hidden_states: Tensor, cache: DecoderCache, source_mask: Tensor) -> tuple[Tensor, DecoderCache]:
        """Process one more token of each hypothesis, as [sentences, beam, hidden_size]."""
        query, key, value = (states[:, :, None] for states in self.attention.project(hidden_states.flatten(0, 1)))
        cache = cache._replace(key=torch.cat([cache.key, key], dim=2), value=torch.cat([cache.value, value], dim=2))
        output = attend_padded(query, cache.key, cache.value, None).reshape(hidden_states.shape)
        hidden_states = self.attention_norm(hidden_states + self.attention.output(output))

        cross_attention = self.cross_attention
        query = cross_attention.query(hidden_states).unflatten(2, cross_attention.head_shape).transpose(1, 2)
        output = attend_padded(query, cache.source_key, cache.source_value, source_mask).transpose(1, 2).flatten(2)
        hidden_states = self.cross_norm(hidden_states + cross_attention.output(output))
        return self.feed_forward_norm(hidden_states + self.feed_forward(hidden_states)), cache


@dataclass
class DecoderState:
    """The caches of a beam search."""

    caches: list[DecoderCache]
    source_mask: Tensor  # [sentences, 1, 1, source length]

    def select(self, hypothesis_indices: Tensor, sentence_indices: Tensor | None) -> None:
        """Keep only these hypotheses and, unless it is None, these sentences."""
        sentences = slice(None) if sentence_indices is None else sentence_indices
        self.source_mask = self.source_mask[sentences]
        self.caches = [
            DecoderCache(
                cache.source_key[sentences],
                cache.source_value[sentences],
                cache.key.index_select(0, hypothesis_indices),
                cache.value.index_select(0, hypothesis_indices),
            )
            for cache in self.caches
        ]


def _map_layers(prefix: str, hf_prefix: str, attention_names: dict[str, str]) -> dict[str, HfWeightSpec]:
    names = {"feed_forward.up": "fc1", "feed_forward.down": "fc2", "feed_forward_norm": "final_layer_norm"}
    for name, hf_name in attention_names.items():
        names |= {f"{name}.{part}": f"{hf_name}.{part[0]}_proj" for part in ("query", "key", "value")}
        names[f"{name}.output"] = f"{hf_name}.out_proj"
        names[f"{name.removesuffix('_attention')}_norm"] = f"{hf_name}_layer_norm"
    return {
        f"backbone.{prefix}.{{}}.{name}": HfWeightSpec(f"model.{hf_prefix}.layers.{{}}.{hf_name}")
        for name, hf_name in names.items()
    }


class Transformer(Backbone):
    """`blocks` is the encoder. It shares its embedding with the decoder."""

    architecture = "Marian"
    config_keys: ClassVar[dict[str, tuple[str, ...]]] = {
        "vocab_size": ("vocab_size", "decoder_vocab_size"),
        "num_layers": ("encoder_layers", "decoder_layers"),
        "hidden_size": ("d_model",),
        "num_heads": ("encoder_attention_heads", "decoder_attention_heads"),
        "intermediate_size": ("encoder_ffn_dim", "decoder_ffn_dim"),
        "max_positions": ("max_position_embeddings",),
        "dropout": ("dropout", "attention_dropout"),
        "norm_epsilon": ("layer_norm_eps",),
    }
    config_constants: ClassVar[dict[str, Any]] = {"activation_function": "relu", "scale_embedding": True}
    hf_weight_map: ClassVar[dict[str, HfWeightSpec]] = {
        "backbone.token_embedding": HfWeightSpec("model.shared"),
        **_map_layers("blocks", "encoder", {"attention": "self_attn"}),
        **_map_layers("decoder.blocks", "decoder", {"attention": "self_attn", "cross_attention": "encoder_attn"}),
    }

    def __init__(self, config: ModelConfig, has_pooler: bool) -> None:
        super().__init__(config, has_pooler)
        self.token_embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        self.dropout = Dropout(config.dropout)
        self.blocks = nn.ModuleList(
            TransformerBlock(config, SelfAttention(config), FeedForward(config, "relu"))
            for _ in range(config.num_layers)
        )
        decoder_blocks = nn.ModuleList(DecoderBlock(config) for _ in range(config.num_layers))
        self.decoder: Any = nn.ModuleDict({"blocks": decoder_blocks})

    def initialize_weights(self) -> None:
        nn.init.normal_(self.token_embedding.weight, std=self.config.hidden_size**-0.5 / 2)

    def embed(self, input_ids: Tensor, position_ids: Tensor, max_length: int) -> Tensor:
        """Return the scaled token embeddings plus the sinusoids of `position_ids`, all below `max_length`."""
        hidden_size = self.config.hidden_size
        sinusoids = compute_sinusoids(torch.arange(max_length, device=input_ids.device), hidden_size)
        embeddings = torch.add(sinusoids[position_ids], self.token_embedding(input_ids), alpha=hidden_size**0.5)
        return self.dropout(to_autocast_dtype(embeddings))

    def encode(self, source: PackedSequences) -> Tensor:
        """Return the encoder's [tokens, hidden_size]."""
        hidden_states = self.embed(source.input_ids, source.position_ids, source.padding_index.max_length)
        metadata = build_attention_metadata("sdpa", source)
        for block in self.blocks:
            hidden_states = block(hidden_states, metadata)
        return hidden_states

    def forward(self, sequences: PackedSequences, source: PackedSequences) -> Tensor:
        """Return the decoder's [tokens, hidden_size] for its input `sequences`."""
        encoder_states = self.encode(source)
        metadata = build_attention_metadata("sdpa", sequences, CAUSAL_WINDOW)
        cross_metadata = build_cross_attention_metadata(sequences.padding_index, source.padding_index)
        hidden_states = self.embed(sequences.input_ids, sequences.position_ids, sequences.padding_index.max_length)
        for block in self.decoder.blocks:
            hidden_states = block(hidden_states, metadata, encoder_states, cross_metadata)
        return hidden_states

    def build_unused_tensors(self) -> dict[str, Tensor]:
        return {"final_logits_bias": torch.zeros(1, self.config.vocab_size)}

    def count_macs(self, sequences: PackedSequences) -> float:
        """Count the linear layers of either stack, each of which has two of cross-attention's four projections."""
        config = self.config
        per_token = config.hidden_size * (6 * config.hidden_size + 2 * config.intermediate_size)
        return len(sequences.input_ids) * config.num_layers * per_token


class TranslationModel(LanguageModel):
    """Predicts each target token from the source and the earlier target tokens."""

    backbone_class = Transformer
    head_name = "MTModel"
    backbone: Transformer

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.backbone = Transformer(config, has_pooler=False)
        self.output = OutputLayer(config, bias=False)

    def forward(self, batch: Batch, memory: Tensor | None = None) -> tuple[LossSums, None]:
        hidden_states = self.backbone(batch.sequences, batch.extras["source"])
        sums = {"loss": self.compute_loss(hidden_states, batch.labels)}
        if self.training and (smoothing := self.backbone.config.label_smoothing):
            # Label smoothing adds the label's logit minus the mean logit, which needs no second pass over the logits.
            embedding = self.backbone.token_embedding
            sums["penalty"] = smoothing * (hidden_states * (embedding(batch.labels) - embedding.weight.mean(0))).sum()
        return sums, None

    def count_macs(self, batch: Batch) -> float:
        return super().count_macs(batch) + self.backbone.count_macs(batch.extras["source"])

    def start_decoding(self, source: PackedSequences, beam_size: int) -> DecoderState:
        """Encode `source`, and return the state for `beam_size` empty hypotheses of each sentence."""
        encoder_states = self.backbone.encode(source)
        index = source.padding_index
        caches = []
        for block in self.backbone.decoder.blocks:
            projections = block.cross_attention.project_keys(encoder_states)
            key, value = (pad_heads(states, index).contiguous() for states in projections)
            empty = key.new_zeros(len(key) * beam_size, key.shape[1], 0, key.shape[3])
            caches.append(DecoderCache(key, value, empty, empty))
        return DecoderState(caches, build_additive_mask(index.valid_mask[:, None, None]))

    def decode(self, last_tokens: Tensor, state: DecoderState) -> Tensor:
        """Return [sentences, beam, vocab_size]: the logits of the token after each hypothesis's last."""
        position = state.caches[0].key.shape[2]
        hidden_states = self.backbone.embed(last_tokens, torch.full_like(last_tokens, position), position + 1)
        for index, block in enumerate(self.backbone.decoder.blocks):
            hidden_states, state.caches[index] = block.decode(hidden_states, state.caches[index], state.source_mask)
        return functional.linear(hidden_states, self.backbone.token_embedding.weight)
