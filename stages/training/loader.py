"""Prefetches one rank's micro-batches on a background thread."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from stages.models.devices import Device
from stages.models.packing import Batch
from stages.models.static_shapes import BatchShape, get_batch_shape, pad_batch, select_bucket
from stages.training.samplers import BatchSampler, Source

PREFETCH_STEPS = 8


class MicroBatch(NamedTuple):
    """The input of one forward pass. Its `counts` include the real `tokens`."""

    batch: Batch
    first_row: int
    """Its index in the global batch."""
    row_count: int
    """0 for a placeholder. ZeRO needs every rank in every pass, so one without rows runs another's at weight zero."""


def compute_micro_batch_ranges(
    batch_size: int, micro_batch_size: int, rank: int, world_size: int
) -> list[tuple[int, int]]:
    """Return a rank's micro-batches as ranges of the global batch. Every rank gets as many, if necessary empty."""
    accumulation_steps = -(-batch_size // (world_size * micro_batch_size))
    indices = range(rank * accumulation_steps, (rank + 1) * accumulation_steps + 1)
    return list(pairwise(-(-index * batch_size // (world_size * accumulation_steps)) for index in indices))


@dataclass
class Loader:
    """Builds the micro-batches of each step and copies them to the device."""

    source: Source
    sampler: BatchSampler
    micro_batch_ranges: list[tuple[int, int]]
    device: Device
    buckets: Sequence[BatchShape] = ()
    """The static shapes to pad to; empty for no filler."""
    count_flops: Callable[[Batch], int] | None = None
    """If given, each batch's `counts` include its `flops`."""
    wait_seconds: float = 0.0
    """How long the consumer has been blocked in all."""

    def load_step(self, step: int) -> list[MicroBatch]:
        """Build this rank's micro-batches of `step`."""
        micro_batches = []
        for start, stop in self.micro_batch_ranges:
            rows = self.sampler.get_rows(step, start, stop) if start < stop else ()
            batch = self.source.batch(rows if len(rows) else self.sampler.get_rows(step, 0, 1))
            counts = {**batch.counts, "tokens": batch.token_count}
            if self.count_flops:
                counts["flops"] = self.count_flops(batch)
            if self.buckets:
                batch = pad_batch(batch, select_bucket(get_batch_shape(batch.sequences), self.buckets))
            micro_batches.append(MicroBatch(self.device.transfer(batch._replace(counts=counts)), start, len(rows)))
        return micro_batches

    def iterate_steps(self, start: int, stop: int) -> Iterator[tuple[int, list[MicroBatch]]]:
        """Yield each step from `start` up to `stop` with its micro-batches."""
        executor = ThreadPoolExecutor(1, thread_name_prefix="loader")
        pending: deque[Future[list[MicroBatch]]] = deque()
        try:
            for step in range(start, stop):
                wait_start = time.monotonic()
                while len(pending) < min(PREFETCH_STEPS, stop - step):
                    pending.append(executor.submit(self.load_step, step + len(pending)))
                micro_batches = pending.popleft().result()
                self.wait_seconds += time.monotonic() - wait_start
                yield step, micro_batches
        finally:
            executor.shutdown(cancel_futures=True)
