"""Attention by relative position, over a memory of earlier segments (Dai et al. 2019, section 3.3).

Transformer-XL and XLNet are both this stack of blocks. They differ in their attention masks.
"""

from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from stages.models.attention import build_additive_mask, pad_heads, select_outputs
from stages.models.attention_init import get_lower_attention_layers, init_local_attention_relative
from stages.models.base import HfWeightSpec, TransformerBackbone
from stages.models.config import ModelConfig
from stages.models.devices import to_autocast_dtype
from stages.models.dropout import Dropout
from stages.models.layers import FeedForward, FusedLinear, TransformerBlock, compute_sinusoids
from stages.models.packing import PackedSequences, PaddingIndex
from stages.models.padding import pad_input, unpad_input


class Queries(NamedTuple):
    """The hidden states that a block computes."""

    output_indices: Tensor | None  # [queries] into the block's input; None for all of it
    padding_index: PaddingIndex
    position_ids: Tensor  # [queries]
    segment_ids: Tensor
    max_ranks: Tensor
    """A query attends to the memory, and to the tokens of its sequence whose rank is at most this."""


class MemoryState(NamedTuple):
    """The cached hidden states of earlier segments, and how to update them."""

    memory: Tensor | None = None  # [sequences, layers, length, hidden_size]
    reuse_length: int = 0
    """How many tokens at the start of a full sequence enter the memory."""
    max_length: int | None = 0
    """None for no limit."""


class RelativeMetadata(NamedTuple):
    """The masks and indices that all blocks share. The keys are the memory and then the padded tokens."""

    output_indices: Tensor | None
    query_index: PaddingIndex
    key_index: PaddingIndex
    mask: Tensor  # [sequences, 1, queries, keys] additive
    has_keys: Tensor  # [sequences, 1, queries, 1] False for a fully masked query
    distance_offsets: Tensor  # [sequences, 1, queries, 1] the index of the distance to the first key
    is_other_segment: Tensor | None  # [sequences, 1, queries, keys]
    directions: Tensor | None  # [sequences] 1 for a sequence that reads backward


class _RelativeShift(torch.autograd.Function):
    """Converts scores by distance to scores by key: each query takes a window that starts at its offset."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, offsets: Tensor, key_count: int) -> Tensor:
        ctx.save_for_backward(offsets)
        ctx.distance_count = scores.shape[3]
        index = offsets + torch.arange(key_count, device=offsets.device)
        return scores.gather(3, index.expand(*scores.shape[:3], -1))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        (offsets,) = ctx.saved_tensors
        *leading_shape, key_count = grad_output.shape
        if torch.compiler.is_compiling():  # a gather fuses with its neighbors, and a scatter does not
            index = torch.arange(ctx.distance_count, device=offsets.device) - offsets
            clamped = index.clamp(0, key_count - 1)
            return grad_output.gather(3, clamped.expand(*leading_shape, -1)) * (index == clamped), None, None
        index = offsets + torch.arange(key_count, device=offsets.device)
        grad_scores = grad_output.new_zeros(*leading_shape, ctx.distance_count)
        return grad_scores.scatter_(3, index.expand_as(grad_output), grad_output), None, None


class RelativeAttention(nn.Module):
    """Attention whose scores have a content term, a distance term and, in XLNet, a segment term."""

    def __init__(self, config: ModelConfig, has_segments: bool) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        self.head_shape = config.num_heads, config.head_dim
        self.query = nn.Linear(hidden_size, hidden_size, bias=False)
        self.key_value = FusedLinear(hidden_size, hidden_size, ("key", "value"), bias=False)
        self.distance = nn.Linear(hidden_size, hidden_size, bias=False)
        self.output = nn.Linear(hidden_size, hidden_size, bias=False)
        self.content_bias = nn.Parameter(torch.zeros(self.head_shape))
        self.distance_bias = nn.Parameter(torch.zeros(self.head_shape))
        if has_segments:
            self.segment_bias = nn.Parameter(torch.zeros(self.head_shape))
            self.segment_embedding = nn.Parameter(torch.zeros(2, *self.head_shape))  # same segment, other segment
        self.dropout = Dropout(config.dropout)

    def forward(
        self, hidden_states: Tensor, metadata: RelativeMetadata, distance_embeddings: Tensor, memory: Tensor | None
    ) -> Tensor:
        """Map [states, hidden_size] to [queries, hidden_size]. The first states are the tokens', which are the keys.

        `distance_embeddings` is [directions, distances, hidden_size], from the furthest back to the furthest ahead.
        """
        key, value = self._project_keys(hidden_states, metadata.key_index, memory)
        query = self.query(select_outputs(hidden_states, metadata.output_indices)).unflatten(1, self.head_shape)
        query = pad_heads(query, metadata.query_index).contiguous()  # [sequences, heads, queries, head_dim]
        scale = self.head_shape[1] ** -0.5

        def add_bias(bias: Tensor) -> Tensor:
            return torch.add((bias[:, None] * scale).to(query.dtype), query, alpha=scale)

        distance_keys = self.distance(distance_embeddings).unflatten(2, self.head_shape).permute(0, 2, 3, 1)
        if metadata.directions is not None:
            distance_keys = distance_keys.index_select(0, metadata.directions)
        distance_scores = add_bias(self.distance_bias) @ distance_keys
        scores = _RelativeShift.apply(distance_scores, metadata.distance_offsets, key.shape[2])
        scores = scores + add_bias(self.content_bias) @ key.mT
        if metadata.is_other_segment is not None:
            # Softmax ignores an offset that all of a query's scores share, so only the difference matters.
            difference = (self.segment_embedding[1] - self.segment_embedding[0])[:, None] * scale
            offset = (self.segment_bias[:, None] * difference).sum(2, keepdim=True)
            segment_scores = (query * difference).sum(3, keepdim=True) + offset
            scores.addcmul_(segment_scores.to(scores.dtype), metadata.is_other_segment)
        probabilities = self.dropout(scores.add_(metadata.mask).softmax(3, value.dtype))
        output = (probabilities @ value) * metadata.has_keys
        return self.dropout(self.output(unpad_input(output.transpose(1, 2), metadata.query_index).flatten(1)))

    def _project_keys(self, hidden_states: Tensor, key_index: PaddingIndex, memory: Tensor | None) -> list[Tensor]:
        """Return the key and the value, each [sequences, heads, keys, head_dim]."""
        token_states = hidden_states[: len(key_index.flat_index)]
        projections = [pad_input(states, key_index) for states in self.key_value(token_states)]
        if memory is not None:
            projections = [torch.cat(pair, dim=1) for pair in zip(self.key_value(memory), projections, strict=True)]
        return [states.unflatten(2, self.head_shape).transpose(1, 2) for states in projections]


_LAYER = "transformer.layer.{}"


class RelativeBackbone(TransformerBackbone):
    """A post-norm stack with relative attention, in the layout of `transformers`' XLNet."""

    architecture = "XLNet"
    hf_head_names: ClassVar[dict[str, str]] = {"ForQuestionAnswering": "ForQuestionAnsweringSimple"}
    config_keys: ClassVar[dict[str, tuple[str, ...]]] = {
        "vocab_size": ("vocab_size",),
        "num_layers": ("n_layer",),
        "hidden_size": ("d_model",),
        "num_heads": ("n_head",),
        "intermediate_size": ("d_inner",),
        "memory_length": ("mem_len",),
        "dropout": ("dropout",),
        "norm_epsilon": ("layer_norm_eps",),
    }
    hf_weight_map: ClassVar[dict[str, HfWeightSpec]] = {
        "backbone.token_embedding": HfWeightSpec("transformer.word_embedding"),
        "backbone.blocks.{}.attention.query.weight": HfWeightSpec(
            f"{_LAYER}.rel_attn.q", is_transposed=True, is_split_by_head=True
        ),
        "backbone.blocks.{}.attention.key.weight": HfWeightSpec(
            f"{_LAYER}.rel_attn.k", is_transposed=True, is_split_by_head=True
        ),
        "backbone.blocks.{}.attention.value.weight": HfWeightSpec(
            f"{_LAYER}.rel_attn.v", is_transposed=True, is_split_by_head=True
        ),
        "backbone.blocks.{}.attention.distance.weight": HfWeightSpec(
            f"{_LAYER}.rel_attn.r", is_transposed=True, is_split_by_head=True
        ),
        "backbone.blocks.{}.attention.output.weight": HfWeightSpec(f"{_LAYER}.rel_attn.o", is_split_by_head=True),
        "backbone.blocks.{}.attention.content_bias": HfWeightSpec(f"{_LAYER}.rel_attn.r_w_bias"),
        "backbone.blocks.{}.attention.distance_bias": HfWeightSpec(f"{_LAYER}.rel_attn.r_r_bias"),
        "backbone.blocks.{}.attention.segment_bias": HfWeightSpec(f"{_LAYER}.rel_attn.r_s_bias"),
        "backbone.blocks.{}.attention.segment_embedding": HfWeightSpec(f"{_LAYER}.rel_attn.seg_embed"),
        "backbone.blocks.{}.attention_norm": HfWeightSpec(f"{_LAYER}.rel_attn.layer_norm"),
        "backbone.blocks.{}.feed_forward.up": HfWeightSpec(f"{_LAYER}.ff.layer_1"),
        "backbone.blocks.{}.feed_forward.down": HfWeightSpec(f"{_LAYER}.ff.layer_2"),
        "backbone.blocks.{}.feed_forward_norm": HfWeightSpec(f"{_LAYER}.ff.layer_norm"),
        "backbone.pooler": HfWeightSpec("sequence_summary.summary"),
        "query_embedding": HfWeightSpec("transformer.mask_emb"),
        "output": HfWeightSpec("lm_loss"),
        "classifier": HfWeightSpec("logits_proj"),
        "tagger": HfWeightSpec("classifier"),
        "span": HfWeightSpec("qa_outputs"),
    }
    supports_packed_attention = False
    has_segments: ClassVar[bool]
    neighbor_offsets: ClassVar[tuple[int, ...]]

    def __init__(self, config: ModelConfig, has_pooler: bool, activation: str) -> None:
        super().__init__(config, has_pooler)
        self.token_embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        self.dropout = Dropout(config.dropout)
        self.blocks = nn.ModuleList(
            TransformerBlock(
                config,
                RelativeAttention(config, self.has_segments),
                FeedForward(config, activation, has_inner_dropout=True),
            )
            for _ in range(config.num_layers)
        )
        if has_pooler:
            self.pooler = nn.Linear(config.hidden_size, config.hidden_size)

    def pool_output(self, hidden_states: Tensor) -> Tensor:
        return self.pooler(hidden_states).tanh()

    def init_local_attention(self) -> None:
        for attention in get_lower_attention_layers(self.blocks):
            init_local_attention_relative(attention.distance, attention.distance_bias, self.neighbor_offsets)

    def build_unused_tensors(self) -> dict[str, Tensor]:
        return {"transformer.mask_emb": torch.zeros(1, 1, self.config.hidden_size)}

    def count_macs(self, sequences: PackedSequences) -> float:
        lengths = np.diff(sequences.cu_seqlens).astype(np.int64)
        token_count = int(lengths.sum())
        output_count = len(sequences.output_indices)
        memory_length = self.config.memory_length
        key_count = token_count + len(lengths) * memory_length
        dot_products = 3 * (memory_length + lengths @ lengths / token_count)  # content, distance and value
        query_count = token_count if sequences.permutation_ranks is None else token_count + output_count
        lower_blocks = (self.config.num_layers - 1) * self.count_block_macs(key_count, query_count, dot_products)
        return float(lower_blocks + self.count_block_macs(key_count, output_count, dot_products))

    def estimate_activation_count(self, length: int) -> int:
        config = self.config
        key_count = length + config.memory_length
        per_layer = 3 * config.num_heads * key_count + 4 * config.hidden_size * key_count // length
        return (super().estimate_activation_count(length) + config.num_layers * per_layer) * 7 // 6  # the query stream

    def run_content_stream(
        self, sequences: PackedSequences, ranks: Tensor, memory_state: MemoryState
    ) -> tuple[Tensor, Tensor | None]:
        """Return [outputs, hidden_size] and the new memory. A token attends to those of no higher rank."""
        token_values = sequences.position_ids, sequences.segment_ids, ranks
        output_values = (values[sequences.output_indices] for values in token_values)
        return self.run_blocks(
            self.token_embedding(sequences.input_ids),
            sequences,
            ranks,
            Queries(None, sequences.padding_index, *token_values),
            Queries(sequences.output_indices, sequences.output_padding_index, *output_values),
            memory_state,
        )

    def run_blocks(
        self,
        embeddings: Tensor,
        sequences: PackedSequences,
        ranks: Tensor,
        queries: Queries,
        last_queries: Queries,
        memory_state: MemoryState,
        is_backward: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the last block's output and the new memory. `is_backward` marks sequences with negated distances."""
        hidden_states = self.dropout(to_autocast_dtype(embeddings))
        key_index = sequences.padding_index
        cached_length = 0 if memory_state.memory is None else memory_state.memory.shape[2]
        # A memory that is still filling is padded on the left and masked, so that every step has the same shape.
        memory_length = max(cached_length, memory_state.max_length or 0)
        memory = memory_state.memory
        if memory_length > cached_length:
            padding_shape = key_index.sequence_count, len(self.blocks), memory_length - cached_length
            padding = hidden_states.new_zeros(*padding_shape, self.config.hidden_size)
            memory = padding if memory is None else torch.cat([padding, memory], dim=2)

        length = key_index.max_length
        distances = torch.arange(memory_length + length - 1, -length - 1, -1, device=ranks.device)
        directions = [distances] if is_backward is None else [distances, -distances]
        sinusoids = torch.stack([compute_sinusoids(values, self.config.hidden_size) for values in directions])
        distance_embeddings = self.dropout(to_autocast_dtype(sinusoids))

        metadata, last_metadata = (
            self._build_metadata(block_queries, sequences, ranks, cached_length, memory_length, is_backward)
            for block_queries in (queries, last_queries)
        )
        layer_inputs = []
        for layer_index, block in enumerate(self.blocks):
            layer_inputs.append(hidden_states.detach())
            hidden_states = block(
                hidden_states,
                last_metadata if block is self.blocks[-1] else metadata,
                distance_embeddings,
                None if memory is None else memory[:, layer_index].contiguous(),
            )
        new_memory = None if memory_state.max_length == 0 else _update_memory(layer_inputs, key_index, memory_state)
        return self.dropout(hidden_states), new_memory

    def _build_metadata(
        self,
        queries: Queries,
        sequences: PackedSequences,
        ranks: Tensor,
        cached_length: int,
        memory_length: int,
        is_backward: Tensor | None,
    ) -> RelativeMetadata:
        key_index = sequences.padding_index
        key_tokens = key_index.gather_index[:, None, None]  # [sequences, 1, 1, length]
        query_items = queries.padding_index.gather_index[:, None, :, None]  # [sequences, 1, queries, 1]
        is_visible = (ranks[key_tokens] <= queries.max_ranks[query_items]) & key_index.valid_mask[:, None, None]
        is_visible = functional.pad(is_visible, (cached_length, 0), value=True)
        is_visible = functional.pad(is_visible, (memory_length - cached_length, 0), value=False)
        mask = build_additive_mask(is_visible)
        is_other_segment = None
        if self.has_segments:
            key_segments = functional.pad(sequences.segment_ids[key_tokens], (memory_length, 0))  # memory is segment 0
            is_other_segment = (queries.segment_ids[query_items] != key_segments).to(mask.dtype)
        return RelativeMetadata(
            output_indices=queries.output_indices,
            query_index=queries.padding_index,
            key_index=key_index,
            mask=mask,
            has_keys=is_visible.any(3, keepdim=True).to(mask.dtype),
            distance_offsets=key_index.max_length - 1 - queries.position_ids[query_items],
            is_other_segment=is_other_segment,
            directions=None if is_backward is None else is_backward.long(),
        )


def _update_memory(layer_inputs: list[Tensor], index: PaddingIndex, state: MemoryState) -> Tensor:
    """Append the reused part of each layer's input to the memory, and keep the latest `state.max_length`.

    The length depends only on the step. A short sequence, which ends a document, repeats its oldest state to match.
    """
    reused_tokens = index.gather_index[:, : state.reuse_length]
    states = torch.stack([layer_input[reused_tokens] for layer_input in layer_inputs], dim=1)
    cached_length = 0
    if state.memory is not None:
        cached_length = state.memory.shape[2]
        states = torch.cat([state.memory, states], dim=2)
    new_length = cached_length + state.reuse_length
    new_length = min(new_length, state.max_length or new_length)
    ends = cached_length + index.valid_mask[:, : state.reuse_length].sum(1, keepdim=True)
    positions = (ends + torch.arange(-new_length, 0, device=ends.device)).clamp(min=0)
    return states.gather(2, positions[:, None, :, None].expand(-1, states.shape[1], -1, states.shape[3]))
