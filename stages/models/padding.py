"""Converts tensors between the packed layout, [items, ...], and the padded layout, [sequences, max_length, ...]."""

from typing import Any

import torch
from torch import Tensor

from stages.models.packing import PaddingIndex


class _Permute(torch.autograd.Function):
    """A gather whose backward pass is the inverse gather, which is faster than autograd's scatter-add."""

    @staticmethod
    def forward(ctx: Any, items: Tensor, index: Tensor, inverse_index: Tensor, input_mask: Tensor | None) -> Tensor:
        ctx.save_for_backward(inverse_index, input_mask)
        return items.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None, None]:
        inverse_index, input_mask = ctx.saved_tensors
        grad_input = grad_output.contiguous().index_select(0, inverse_index)
        if input_mask is not None:
            grad_input.mul_(input_mask.view(-1, *[1] * (grad_input.ndim - 1)).to(grad_input.dtype))
        return grad_input, None, None, None


def pad_input(items: Tensor, index: PaddingIndex) -> Tensor:
    """Convert packed to padded. The padding holds arbitrary finite values, which must not reach the loss."""
    if not index.is_identity:
        items = _Permute.apply(items, index.gather_index.flatten(), index.flat_index, index.item_mask)
    return items.unflatten(0, index.valid_mask.shape)


def unpad_input(padded: Tensor, index: PaddingIndex) -> Tensor:
    """Convert padded to packed. Filler gets arbitrary finite values."""
    items = padded.flatten(0, 1)
    if index.is_identity:
        return items
    return _Permute.apply(items, index.flat_index, index.gather_index.flatten(), index.valid_mask.flatten())


def build_identity_index(sequence_count: int, length: int, device: torch.device) -> PaddingIndex:
    """Build the index for sequences that all have the same length."""
    gather_index = torch.arange(sequence_count * length, device=device).view(sequence_count, length)
    return PaddingIndex(gather_index, gather_index >= 0, gather_index.flatten(), is_identity=True)


def concatenate_indices(left: PaddingIndex, right: PaddingIndex) -> PaddingIndex:
    """Build the index for the items of `left` followed by those of `right`, padded side by side."""
    length = left.max_length + right.max_length
    left_positions = left.flat_index // left.max_length * length + left.flat_index % left.max_length
    right_positions = right.flat_index // right.max_length * length + right.flat_index % right.max_length
    return PaddingIndex(
        gather_index=torch.cat([left.gather_index, right.gather_index + len(left.flat_index)], dim=1),
        valid_mask=torch.cat([left.valid_mask, right.valid_mask], dim=1),
        flat_index=torch.cat([left_positions, right_positions + left.max_length]),
        item_mask=None if left.item_mask is None else torch.cat([left.item_mask, right.item_mask]),
    )


def get_sequence_indices(index: PaddingIndex) -> Tensor:
    """Return the sequence that each packed item belongs to."""
    return index.flat_index // index.max_length
