"""Pads batches to a few fixed shapes, as `torch.compile` and CUDA graphs need. The filler has no loss."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stages.models.packing import IGNORE_INDEX, Batch, PackedSequences, PaddingIndex

SIMULATED_BATCH_COUNT = 2000
ALIGNMENT = 8
"""Tensor cores need multiples of this."""
MIN_BUCKET_RATIO = 1.01
"""A bucket is dropped if the next has less than this many times its tokens."""
OVERFLOW_RATIO = 1.125


class BatchShape(NamedTuple):
    """The sizes of a batch's arrays, apart from its number of sequences."""

    token_count: int
    output_count: int
    span_count: int
    max_length: int
    max_outputs: int
    """In one sequence."""

    def can_hold(self, shape: BatchShape) -> bool:
        """Whether a batch of `shape` can be padded to this one. The filler needs spans of its own."""
        filler_span_count = math.ceil((self.token_count - shape.token_count) / self.max_length)
        needed = shape._replace(span_count=shape.span_count + max(0, filler_span_count))
        return all(size <= capacity for size, capacity in zip(needed, self, strict=True))


def get_batch_shape(sequences: PackedSequences) -> BatchShape:
    """Return the sizes of the arrays in `sequences`."""
    return BatchShape(
        len(sequences.input_ids),
        len(sequences.output_indices),
        len(sequences.cu_seqlens) - 1,
        sequences.padding_index.max_length,
        sequences.output_padding_index.max_length,
    )


def plan_buckets(sample: PackedSequences, batch_size: int, max_bucket_count: int) -> list[BatchShape]:
    """Choose shapes, smallest first, for batches of `batch_size` sequences that are distributed like `sample`."""
    lengths = sample.padding_index.valid_mask.sum(1)
    output_counts = sample.output_padding_index.valid_mask.sum(1)
    span_counts = np.diff(np.searchsorted(sample.cu_seqlens, np.append(0, lengths.cumsum())))
    batches = np.random.default_rng(0).integers(len(lengths), size=(SIMULATED_BATCH_COUNT, batch_size))
    batch_tokens = lengths[batches].sum(1)
    batch_max_lengths = lengths[batches].max(1)
    batch_outputs = output_counts[batches].sum(1)
    max_outputs = output_counts.max()
    if output_counts.min() < max_outputs:  # the sample may not have the true maximum
        max_outputs = min(lengths.max(), OVERFLOW_RATIO * max_outputs)
    # These quantiles are near the optimum for a normal distribution, whose upper tail needs the most buckets.
    quantiles = 1 - (1 - np.arange(1, max_bucket_count + 1) / max_bucket_count) ** 2
    buckets: list[BatchShape] = []
    for quantile in quantiles[::-1]:
        token_count = np.quantile(batch_tokens, quantile, method="higher")
        # A rare long sequence goes to a later bucket, or padded attention would pay for it in every batch.
        max_length = np.quantile(batch_max_lengths, 1 - (1 - quantile) / 4, method="higher")
        if buckets and token_count * MIN_BUCKET_RATIO > buckets[0].token_count:
            continue
        output_count = int(batch_outputs[batch_tokens <= token_count].max())
        bucket = BatchShape(
            token_count=_round_up(token_count),
            output_count=output_count if output_count == batch_size else _round_up(output_count),
            span_count=2 * int(span_counts[batches].sum(1).max()) + ALIGNMENT,  # an empty span costs almost nothing
            max_length=_round_up(max_length),
            max_outputs=1 if max_outputs == 1 else _round_up(min(max_outputs, max_length)),
        )
        buckets.insert(0, bucket)
    return buckets


def select_bucket(shape: BatchShape, buckets: Sequence[BatchShape]) -> BatchShape:
    """Return the first bucket that holds `shape`. If none does, enlarge the last in fixed steps, so that few arise."""
    for bucket in buckets:
        if bucket.can_hold(shape):
            return bucket
    bucket = buckets[-1]
    while not bucket.can_hold(shape):
        sizes = zip(shape, bucket, strict=True)
        enlarged = BatchShape(
            *(_round_up(max(1, limit) * OVERFLOW_RATIO) if size > limit else limit for size, limit in sizes)
        )
        bucket = enlarged if enlarged != bucket else bucket._replace(span_count=2 * bucket.span_count)
    return bucket


def pad_batch(batch: Batch, shape: BatchShape) -> Batch:
    """Append filler tokens and outputs to `batch`, up to `shape`."""
    sequences = batch.sequences
    token_count = len(sequences.input_ids)
    token_filler = shape.token_count - token_count
    output_filler = shape.output_count - len(sequences.output_indices)
    span_filler = shape.span_count + 1 - len(sequences.cu_seqlens)
    filler_boundaries = np.minimum(token_count + shape.max_length * np.arange(1, span_filler + 1), shape.token_count)
    padded = sequences._replace(
        input_ids=_append(sequences.input_ids, token_filler),
        segment_ids=_append(sequences.segment_ids, token_filler),
        position_ids=_append(sequences.position_ids, token_filler),
        permutation_ranks=_append(sequences.permutation_ranks, token_filler),
        padding_index=_pad_index(sequences.padding_index, token_filler, shape.max_length),
        output_indices=_append(sequences.output_indices, output_filler),
        output_padding_index=_pad_index(sequences.output_padding_index, output_filler, shape.max_outputs),
        cu_seqlens=np.append(sequences.cu_seqlens, filler_boundaries).astype(np.int32),
    )
    has_output_labels = batch.labels.ndim == 1  # the labels of question answering belong to the sequences
    return batch._replace(
        sequences=padded,
        labels=_append(batch.labels, output_filler, IGNORE_INDEX) if has_output_labels else batch.labels,
        target_indices=_append(batch.target_indices, output_filler),
    )


def _round_up(size: float) -> int:
    return math.ceil(size / ALIGNMENT) * ALIGNMENT


def _append(array: np.ndarray | None, count: int, value: int = 0) -> np.ndarray | None:
    return None if array is None else np.concatenate([array, np.full(count, value, array.dtype)])


def _pad_index(index: PaddingIndex, filler_count: int, max_length: int) -> PaddingIndex:
    valid_mask = np.zeros((index.sequence_count, max_length), bool)
    valid_mask[:, : index.max_length] = index.valid_mask
    gather_index = np.zeros(valid_mask.shape, np.int64)
    gather_index[:, : index.max_length] = index.gather_index
    item_mask = np.arange(len(index.flat_index) + filler_count) < len(index.flat_index)
    return PaddingIndex(gather_index, valid_mask, _append(np.flatnonzero(valid_mask), filler_count), False, item_mask)
