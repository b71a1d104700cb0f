"""Attention over packed sequences. `PaddedAttention` is the reference, and `VarlenAttention` computes the same.

A model builds the metadata once for each forward pass, and its blocks call `attend` on it.
"""

from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from stages.models.devices import to_autocast_dtype
from stages.models.dropout import apply_dropout
from stages.models.packing import PackedSequences, PaddingIndex
from stages.models.padding import pad_input, unpad_input

AttentionBackend = Literal["sdpa", "varlen", "math"]
"""`math` is the explicit product and softmax of `relative_attention`, which adds terms to the scores."""
MASK_VALUE = -1e30
"""Added to a masked score. It is finite, so that a fully masked softmax gives no NaN."""
UNBOUNDED = 2**30


class Window(NamedTuple):
    """How many tokens before and after itself a query attends to."""

    left: int = UNBOUNDED
    right: int = UNBOUNDED


FULL_WINDOW = Window()
CAUSAL_WINDOW = Window(right=0)


class AttentionMetadata(Protocol):
    """Which keys each query attends to, in the form that one backend needs."""

    @property
    def output_indices(self) -> Tensor | None:
        """The tokens that the block computes; None for all of them."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
        """Map three [tokens, heads, head_dim] to [outputs, heads, head_dim]."""


def select_outputs(hidden_states: Tensor, output_indices: Tensor | None) -> Tensor:
    """Return the rows at `output_indices`, or all rows if it is None."""
    return hidden_states if output_indices is None else hidden_states.index_select(0, output_indices)


def attend_padded(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float = 0.0, is_causal: bool = False
) -> Tensor:
    """Attend over [sequences, heads, length, head_dim]. `mask` is added to the scaled scores."""
    if not query.is_cpu or (query.dtype == torch.float32 and not dropout):
        return functional.scaled_dot_product_attention(query, key, value, mask, dropout, is_causal)
    # The CPU's fused kernel has no dropout, and in bf16 batched matrix products are over three times as fast.
    if is_causal:
        mask = build_additive_mask(torch.ones(query.shape[2], key.shape[2], dtype=torch.bool).tril())
    scores = (query * query.shape[3] ** -0.5) @ key.mT
    probabilities = (scores if mask is None else scores.add_(mask)).softmax(3)
    return apply_dropout(probabilities, dropout) @ value


def pad_heads(states: Tensor, index: PaddingIndex) -> Tensor:
    """Convert [tokens, heads, head_dim] to [sequences, heads, max_length, head_dim]."""
    return pad_input(states, index).transpose(1, 2)


def build_additive_mask(is_visible: Tensor) -> Tensor:
    """Return 0 where `is_visible` is true and `MASK_VALUE` elsewhere, in the dtype of the scores."""
    return to_autocast_dtype(torch.where(is_visible, 0.0, MASK_VALUE))


class PaddedAttention(NamedTuple):
    """PyTorch's `scaled_dot_product_attention` on sequences that are padded for the call. It runs anywhere."""

    query_index: PaddingIndex
    key_index: PaddingIndex
    mask: Tensor | None = None  # [sequences, 1, queries or 1, keys]
    is_causal: bool = False
    output_indices: Tensor | None = None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
        query = pad_heads(select_outputs(query, self.output_indices), self.query_index)
        key = pad_heads(key, self.key_index)
        value = pad_heads(value, self.key_index)
        output = attend_padded(query, key, value, self.mask, dropout, self.is_causal)
        return unpad_input(output.transpose(1, 2), self.query_index)


class VarlenAttention(NamedTuple):
    """PyTorch's FlashAttention for packed sequences. It needs a GPU and bf16, and has no dropout."""

    cu_seqlens: Tensor
    max_length: int
    window: Window
    output_indices: Tensor | None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn  # slow to import

        assert not dropout, "varlen_attn has no dropout"
        left, right = (-1 if size == UNBOUNDED else size for size in self.window)
        boundaries = self.cu_seqlens, self.cu_seqlens, self.max_length, self.max_length
        output = varlen_attn(query, key, value, *boundaries, window_size=(left, right))
        assert isinstance(output, Tensor)
        return select_outputs(output, self.output_indices)


def build_attention_metadata(
    backend: AttentionBackend, sequences: PackedSequences, window: Window = FULL_WINDOW, outputs_only: bool = False
) -> AttentionMetadata:
    """Build the metadata for self-attention within `window` and within each span of `sequences.cu_seqlens`.

    With `outputs_only`, the block computes only the tokens at `sequences.output_indices`.
    """
    output_indices = sequences.output_indices if outputs_only else None
    if backend == "varlen":
        return VarlenAttention(sequences.cu_seqlens, sequences.padding_index.max_length, window, output_indices)

    key_index = sequences.padding_index
    query_index = sequences.output_padding_index if outputs_only else key_index
    if not sequences.has_documents:
        if window == FULL_WINDOW:
            return build_cross_attention_metadata(query_index, key_index)._replace(output_indices=output_indices)
        if window == CAUSAL_WINDOW and not outputs_only:  # the padding is on the right, where no query attends
            return PaddedAttention(query_index, key_index, is_causal=True)
    key_ranges = select_outputs(_compute_key_ranges(sequences, window), output_indices)
    starts, stops = key_ranges[query_index.gather_index, :, None].unbind(2)  # [sequences, queries, 1]
    keys = key_index.gather_index[:, None]
    is_visible = (starts <= keys) & (keys < stops) & key_index.valid_mask[:, None]
    is_visible |= ~query_index.valid_mask[..., None]  # the fused kernels can give NaN for a fully masked query
    return PaddedAttention(query_index, key_index, build_additive_mask(is_visible[:, None]), False, output_indices)


def build_cross_attention_metadata(query_index: PaddingIndex, key_index: PaddingIndex) -> PaddedAttention:
    """Build the metadata for queries that attend to all the keys of their sequence."""
    mask = None if key_index.is_identity else build_additive_mask(key_index.valid_mask[:, None, None])
    return PaddedAttention(query_index, key_index, mask)


def _compute_key_ranges(sequences: PackedSequences, window: Window) -> Tensor:
    """Return [tokens, 2]: the first key that each token attends to, and one past the last."""
    cu_seqlens = sequences.cu_seqlens
    token_indices = torch.arange(len(sequences.input_ids), device=cu_seqlens.device, dtype=torch.int32)
    next_boundaries = torch.searchsorted(cu_seqlens, token_indices, right=True)
    starts = cu_seqlens[next_boundaries - 1].maximum(token_indices - window.left)
    stops = cu_seqlens[next_boundaries].minimum(token_indices + window.right + 1)
    return torch.stack([starts, stops], dim=1)
