"""Batches with and without filler."""

from types import SimpleNamespace

import numpy as np

from stages.models.devices import CPU
from stages.models.packing import Batch, pack_sequences
from stages.models.static_shapes import BatchShape, get_batch_shape, pad_batch, plan_buckets
from stages.training.execution_plan import _sample_batch
from stages.training.loader import Loader

TOKEN_IDS = np.random.default_rng(0).integers(70, size=(2, 41))


def pack_dense(token_ids):
    """Pack [sequences, length] with every token as an output."""
    return pack_sequences(token_ids, np.full(len(token_ids), token_ids.shape[1]), np.ones(token_ids.shape, bool))


def build_unlabeled_batch(sequences):
    return Batch(sequences, np.zeros(len(sequences.output_indices), np.int64), {}, {})


def add_filler(batch):
    """Pad `batch` in every dimension, with more than one span of filler tokens."""
    shape = get_batch_shape(batch.sequences)
    padded_shape = BatchShape(*np.add(shape, [shape.max_length + 9, 5, 4, 3, 2]).tolist())
    assert padded_shape.can_hold(shape)
    return pad_batch(batch, padded_shape)


def build_static_loader(source, sampler, batch_size, length, max_bucket_count):
    """Return a loader with the buckets that `plan_execution` gives one compiled worker."""
    sample = _sample_batch(SimpleNamespace(source=source, length=length))
    buckets = plan_buckets(sample.sequences, batch_size, max_bucket_count)
    return Loader(source, sampler, [(0, batch_size)], CPU, buckets)


def iterate_batches(loader, step_count):
    return (micro_batch.batch for _, (micro_batch,) in loader.iterate_steps(0, step_count))
