"""The models' input: sequences concatenated without padding, and the indices of the tokens whose output is needed.

The loader builds these from NumPy arrays and then converts each array to a tensor, so torch is not imported here.
"""

from typing import Any, NamedTuple

import numpy as np

Array = Any  # a NumPy array in the loader, a tensor in a model
IGNORE_INDEX = -1
"""A label with no loss."""


class PaddingIndex(NamedTuple):
    """Maps between packed items, [items], and the same items padded on the right, [sequences, max_length]."""

    gather_index: Array  # [sequences, max_length] the item at each position; 0 at padding
    valid_mask: Array  # [sequences, max_length] False at padding
    flat_index: Array  # [items] each item's position in the flattened padded layout; 0 for filler
    is_identity: bool = False
    """True if there is no padding or filler, so that either direction is a reshape."""
    item_mask: Array = None  # [items] False for filler; None if the batch has no static shape

    @property
    def sequence_count(self) -> int:
        return self.valid_mask.shape[0]

    @property
    def max_length(self) -> int:
        return self.valid_mask.shape[1]


class CharacterIds(NamedTuple):
    """The input of a character CNN."""

    words: Array  # [distinct words, bytes]
    word_indices: Array  # [tokens] into `words`


class PackedSequences(NamedTuple):
    """Sequences, concatenated. `static_shapes.pad_batch` may append filler, which no real token attends to."""

    input_ids: Array  # [tokens]
    segment_ids: Array  # [tokens]
    position_ids: Array  # [tokens]
    padding_index: PaddingIndex
    output_indices: Array  # [outputs] the tokens whose final hidden state is needed, ascending
    output_padding_index: PaddingIndex
    cu_seqlens: Array  # [spans + 1] int32 boundaries that attention does not cross
    has_documents: bool = False
    """True if the spans of `cu_seqlens` are documents within the sequences, False if they are the sequences."""
    permutation_ranks: Array = None  # [tokens] XLNet's factorization order
    word_vectors: Array = None  # [tokens, embedding_dim] for a model without embeddings
    character_ids: Any = None  # `CharacterIds`, for ELMo


class Batch(NamedTuple):
    """The sequences of one forward pass, with their labels."""

    sequences: PackedSequences
    labels: Array
    counts: dict[str, int]
    """The number of terms in each sum that the model returns."""
    extras: dict[str, Array]
    """Inputs that are specific to one objective or task. None has an entry for each token or output."""
    target_indices: Array = None  # [labels] into the outputs, if only some outputs have a label

    @property
    def token_count(self) -> int:
        return self.counts.get("tokens", len(self.sequences.input_ids))


def build_padding_index(lengths: np.ndarray) -> PaddingIndex:
    """Build the index for sequences of these lengths."""
    valid_mask = np.arange(lengths.max()) < lengths[:, None]
    flat_index = np.flatnonzero(valid_mask)
    gather_index = np.zeros(valid_mask.shape, np.int64)
    gather_index[valid_mask] = np.arange(len(flat_index))
    return PaddingIndex(gather_index, valid_mask, flat_index, is_identity=len(flat_index) == valid_mask.size)


def pack_sequences(
    input_ids: np.ndarray, lengths: np.ndarray, output_mask: np.ndarray, segment_ids: np.ndarray | None = None
) -> PackedSequences:
    """Pack right-padded arrays, [sequences, length]. `output_mask` marks the tokens whose output is needed."""
    padding_index = build_padding_index(lengths)

    def remove_padding(array: np.ndarray) -> np.ndarray:
        return array[:, : padding_index.max_length][padding_index.valid_mask]

    packed_ids = remove_padding(input_ids).astype(np.int64)
    return PackedSequences(
        input_ids=packed_ids,
        segment_ids=np.zeros_like(packed_ids) if segment_ids is None else remove_padding(segment_ids).astype(np.int64),
        position_ids=padding_index.flat_index % padding_index.max_length,
        padding_index=padding_index,
        output_indices=np.flatnonzero(remove_padding(output_mask)),
        output_padding_index=build_padding_index(output_mask.sum(1)),
        cu_seqlens=np.append(0, lengths.cumsum()).astype(np.int32),
    )


def pack_concatenated(input_ids: np.ndarray, lengths: np.ndarray) -> PackedSequences:
    """Pack sequences that are already concatenated. Every token is an output."""
    padding_index = build_padding_index(lengths)
    return pack_sequences(input_ids[padding_index.gather_index], lengths, padding_index.valid_mask)


def split_documents(sequences: PackedSequences, is_document_end: np.ndarray) -> PackedSequences:
    """Stop attention from crossing the end of a document. `is_document_end` has an entry for each token."""
    boundaries = np.union1d(sequences.cu_seqlens, np.flatnonzero(is_document_end) + 1)
    return sequences._replace(cu_seqlens=boundaries.astype(np.int32), has_documents=True)
