"""Rows built from spans of a flat array of tokens, with no loop over either."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from stages.corpus.buffers import lists, to_arrow, to_numpy
from stages.tokenization.arrays import ranges


class Spans(NamedTuple):
    """One stretch of tokens for each row."""

    starts: np.ndarray
    lengths: np.ndarray

    @classmethod
    def between(cls, starts: np.ndarray, stops: np.ndarray) -> Spans:
        return cls(starts, stops - starts)

    @classmethod
    def single(cls, position: int, rows: int) -> Spans:
        """The same one token in every row."""
        return cls(np.full(rows, position), np.ones(rows, np.int64))

    def cut(self, lengths: np.ndarray, from_front: np.ndarray | bool = False) -> Spans:
        """Shortened to `lengths`, by losing the back, or the front where `from_front`."""
        return Spans(self.starts + (self.lengths - lengths) * from_front, lengths)


def join(columns: Sequence[Spans]) -> tuple[np.ndarray, np.ndarray]:
    """The flat index of rows that each take one span from every column in turn, and the length of each row."""
    starts = np.stack([column.starts for column in columns], axis=1).ravel()
    lengths = np.stack([column.lengths for column in columns], axis=1)
    return ranges(starts, lengths.ravel())[0], lengths.sum(1)


def fit_pair(first: np.ndarray, second: np.ndarray, room: int) -> tuple[np.ndarray, np.ndarray]:
    """The lengths that remain when a pair loses tokens from its longer side until it fits in `room`."""
    first = np.minimum(first, np.maximum(room - second, (room + (first > second)) // 2))
    return first, np.minimum(second, room - first)


def as_lists(values: np.ndarray | pa.Array, lengths: np.ndarray) -> pa.ListArray:
    return lists(to_arrow(values) if isinstance(values, np.ndarray) else values, lengths)


def from_lists(column: pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
    """The flat values of a list column, and the length of each list."""
    whole = column.combine_chunks()
    return to_numpy(whole.flatten()), np.diff(to_numpy(whole.offsets)).astype(np.int64)


def padded(column: pa.ChunkedArray, fill: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """A list column as [rows, longest], and the length of each list."""
    values, lengths = from_lists(column)
    grid = np.full((len(lengths), lengths.max()), fill, values.dtype)
    grid[np.arange(grid.shape[1]) < lengths[:, None]] = values
    return grid, lengths
