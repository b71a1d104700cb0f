"""Which rows make up each step. A step's global batch depends only on the seed and the step; ranks slice it last."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from stages.models.packing import Batch

SHUFFLE_WINDOW_BLOCKS = 64
"""The number of blocks whose rows are shuffled together, which bounds the loader's memory."""
STREAM_CHUNK_STEPS = 32
"""Steps whose rows are read together, because slicing one row at a time would bound the loader."""
MIN_SAMPLED_BLOCKS = 16


class Source(Protocol):
    """Rows to train or evaluate on, in blocks that each have a number of `rows`."""

    @property
    def streams(self) -> Sequence[Sequence[Any]]: ...

    def read(self, block: Any, epoch: int) -> pa.Table: ...

    def batch(self, rows: pa.Table) -> Batch: ...


class BatchSampler(Protocol):
    """Maps a step to its rows."""

    def get_rows(self, step: int, start: int, stop: int) -> pa.Table:
        """Return rows `start` to `stop` of the step's global batch."""

    def is_continuation(self, step: int) -> bool:
        """Whether each row continues the text of the same row of the previous step."""


class DataOffset(NamedTuple):
    """Where a run starts, so that it does not repeat the batches and masks of the model that it continues."""

    row: int = 0
    draw: int = 0
    """Added to the epoch to select the mask or the permutation."""


def count_rows(source: Source) -> int:
    """Count the rows of one epoch."""
    return sum(block.rows for blocks in source.streams for block in blocks)


class ShuffledSampler:
    """Concatenates epochs. Each shuffles the blocks, and then the rows within windows of blocks."""

    def __init__(self, source: Source, batch_size: int, seed: int, offset: DataOffset | None = None) -> None:
        self.source = source
        self.batch_size = batch_size
        self.seed = seed % 2**64
        self.offset = offset or DataOffset()
        self.blocks = [block for blocks in source.streams for block in blocks]
        self.block_sizes = np.array([block.rows for block in self.blocks])
        self.row_count = count_rows(source)
        self._get_windows = lru_cache(maxsize=2)(self._plan_windows)
        self._get_window = lru_cache(maxsize=2)(self._read_window)

    def get_rows(self, step: int, start: int, stop: int) -> pa.Table:
        position = self.offset.row + step * self.batch_size + start
        end = position + stop - start
        parts = []
        while position < end:
            epoch, row = divmod(position, self.row_count)
            _, window_starts = self._get_windows(epoch)
            window_index = int(np.searchsorted(window_starts, row, "right")) - 1
            parts.append(self._get_window(epoch, window_index).slice(row - window_starts[window_index], end - position))
            position += len(parts[-1])
        return pa.concat_tables(parts)

    def is_continuation(self, step: int) -> bool:
        return False

    def _plan_windows(self, epoch: int) -> tuple[list[np.ndarray], np.ndarray]:
        """Return the block indices of each window, and the row of the epoch at which each window starts."""
        block_order = np.random.default_rng([self.seed, epoch]).permutation(len(self.blocks))
        windows = np.array_split(block_order, -(-len(block_order) // SHUFFLE_WINDOW_BLOCKS))
        return windows, np.cumsum([0] + [self.block_sizes[window].sum() for window in windows])

    def _read_window(self, epoch: int, window_index: int) -> pa.Table:
        block_indices = self._get_windows(epoch)[0][window_index]
        rows = pa.concat_tables(
            self.source.read(self.blocks[index], epoch + self.offset.draw) for index in block_indices
        )
        return rows.take(np.random.default_rng([self.seed, epoch, window_index + 1]).permutation(len(rows)))


class _Slot(NamedTuple):
    """One row of the batch."""

    stream_index: int
    index_in_stream: int
    stream_slot_count: int


class ContiguousStreamSampler:
    """For models with memory: each row of the batch is a slot that reads consecutive rows, one in each step.

    The slots are divided among the streams, and the first gets any odd one. A slot never wraps around, because its
    memory would then hold later text. The rows that do not fill the slots are skipped, and each epoch shifts which.
    """

    def __init__(self, source: Source, batch_size: int, seed: int, offset: DataOffset | None = None) -> None:
        self.source = source
        self.seed = seed % 2**64
        self.offset = offset or DataOffset()
        self.step_offset = -(-self.offset.row // batch_size)
        slot_counts = map(len, np.array_split(np.arange(batch_size), len(source.streams)))
        self.slots = [_Slot(stream, index, count) for stream, count in enumerate(slot_counts) for index in range(count)]
        self.block_starts = [np.cumsum([0] + [block.rows for block in blocks]) for blocks in source.streams]
        slot_lengths = [int(self.block_starts[slot.stream_index][-1]) // slot.stream_slot_count for slot in self.slots]
        self.steps_per_epoch = max(1, min(slot_lengths))
        self._open_blocks: dict[int, tuple[tuple[int, int], pa.Table]] = {}
        self._chunks: dict[tuple[int, int], tuple[tuple[int, int], pa.Table]] = {}
        self._read_block = lru_cache(maxsize=4)(source.read)  # neighboring slots may share a block

    def get_rows(self, step: int, start: int, stop: int) -> pa.Table:
        epoch, epoch_step = divmod(step + self.step_offset, self.steps_per_epoch)
        chunk_index, chunk_step = divmod(epoch_step, STREAM_CHUNK_STEPS)
        key = epoch, chunk_index
        if (start, stop) not in self._chunks or self._chunks[start, stop][0] != key:
            self._chunks[start, stop] = (
                key,
                self._read_chunk(epoch, chunk_index * STREAM_CHUNK_STEPS, range(start, stop)),
            )
        return self._chunks[start, stop][1].slice(chunk_step * (stop - start), stop - start)

    def is_continuation(self, step: int) -> bool:
        return (step + self.step_offset) % self.steps_per_epoch > 0

    def _read_chunk(self, epoch: int, first_step: int, slot_indices: range) -> pa.Table:
        """Return these slots' rows of the next steps of the epoch, ordered by step."""
        step_count = min(STREAM_CHUNK_STEPS, self.steps_per_epoch - first_step)
        shift = np.random.default_rng([self.seed, epoch]).random()
        parts = []
        for slot_index in slot_indices:
            slot = self.slots[slot_index]
            stream_row_count = int(self.block_starts[slot.stream_index][-1])
            used_row_count = min(stream_row_count, slot.stream_slot_count * self.steps_per_epoch)
            skipped_row_count = int(shift * (stream_row_count - used_row_count + 1))
            row = skipped_row_count + slot.index_in_stream * used_row_count // slot.stream_slot_count + first_step
            stop_row = row + step_count
            while row < stop_row:
                parts.append(self._slice_block(slot_index, epoch, row, stop_row))
                row += len(parts[-1])
        return pa.concat_tables(parts).take(np.arange(len(slot_indices) * step_count).reshape(-1, step_count).T.ravel())

    def _slice_block(self, slot_index: int, epoch: int, start_row: int, stop_row: int) -> pa.Table:
        """Return rows of the slot's stream, up to the end of the block that holds `start_row`."""
        stream_index = self.slots[slot_index].stream_index
        block_starts = self.block_starts[stream_index]
        block_index = int(np.searchsorted(block_starts, start_row, "right")) - 1
        key = epoch, block_index
        if slot_index not in self._open_blocks or self._open_blocks[slot_index][0] != key:
            block = self.source.streams[stream_index][block_index]
            self._open_blocks[slot_index] = key, self._read_block(block, epoch + self.offset.draw)
        return self._open_blocks[slot_index][1].slice(start_row - block_starts[block_index], stop_row - start_row)


@dataclass(frozen=True)
class EvaluationSampler:
    """Yields every row of a table exactly once. Each slot reads consecutive rows, and the last step may be short."""

    table: pa.Table
    batch_size: int

    @property
    def step_count(self) -> int:
        return -(-len(self.table) // self.batch_size)

    def get_rows(self, step: int, start: int, stop: int) -> pa.Table:
        min_length, longer_slot_count = divmod(len(self.table), self.batch_size)
        slots = np.arange(start, min(stop, self.batch_size if step < min_length else longer_slot_count))
        return self.table.take(slots * min_length + np.minimum(slots, longer_slot_count) + step)

    def is_continuation(self, step: int) -> bool:
        return step > 0


def sample_rows(source: Source, row_count: int, first_stream_only: bool = False) -> pa.Table:
    """Return about `row_count` rows, or all if there are fewer, as consecutive runs from all over `source`."""
    streams = source.streams[:1] if first_stream_only else source.streams
    blocks = [block for stream in streams for block in stream]
    needed_block_count = -(-row_count * len(blocks) // sum(block.rows for block in blocks))
    block_count = min(len(blocks), max(MIN_SAMPLED_BLOCKS, needed_block_count))
    selected = [blocks[index] for index in np.linspace(0, len(blocks) - 1, block_count).round().astype(int)]
    fraction = row_count / sum(block.rows for block in selected)
    return pa.concat_tables(source.read(block, 0).slice(0, max(1, round(block.rows * fraction))) for block in selected)
