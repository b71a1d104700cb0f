"""Divides a dataset's rows into splits, and counts the texts that its splits share."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np
import pyarrow as pa

from stages.corpus.buffers import join_texts, to_arrow, to_numpy
from stages.corpus.documents import SPLITS
from stages.corpus.near_copies import CopyIndex, Links, propagate_splits
from stages.corpus.randomness import bits
from stages.corpus.splits import Shares, Splitter

UNASSIGNED = len(SPLITS)
MAX_MOVE_ROUNDS = 8
"""A move can expose another near-copy. Without a limit, a chain of overlapping texts would drain a held-out split."""


@dataclass(frozen=True)
class Overlap:
    """The number of rows of the split `later` that have a counterpart in the split `earlier`."""

    later: str
    earlier: str
    equal_count: int
    near_copy_count: int


class DistinctTexts:
    """One text for each key of a dataset's rows, in key order, so that no result depends on the order of the rows."""

    def __init__(self, tables: Mapping[str, pa.RecordBatch]) -> None:
        self._tables = list(tables.values())
        keys = np.concatenate([to_numpy(rows["key"]) for rows in self._tables])
        self._keys, self._first_rows = np.unique(keys, return_index=True)

    def split_rows(self, rows: pa.RecordBatch, shares: Shares) -> tuple[dict[str, pa.RecordBatch], list[str]]:
        """Return the non-empty splits of `rows`, and notes. A text that copies no other is split by its key."""
        text_indices = self._find_text_indices(rows)
        is_absent = ~self._build_mask(text_indices)
        links = self._find_links(is_absent)
        is_original = ~is_absent & ~self._build_mask(links.copies)
        keys = bits(self._keys, 0)  # one-to-one, and independent of the split of a corpus
        splitter = Splitter(shares).topped_up(keys[is_original])
        splits = propagate_splits(np.where(is_original, splitter.assign(keys), UNASSIGNED), links)
        codes = self._move_remaining_copies(splits, is_absent, links)[text_indices]
        tables = {SPLITS[code]: rows.filter(to_arrow(codes == code)) for code in np.unique(codes)}
        return tables, splitter.notes({split: len(tables.get(split, ())) for split in SPLITS}, "texts")

    def count_overlaps(self, tables: Mapping[str, pa.RecordBatch]) -> list[Overlap]:
        """`tables` must be in the order of `SPLITS`."""
        if len(tables) < 2:
            return []
        text_indices = {split: self._find_text_indices(rows) for split, rows in tables.items()}
        first_splits = np.zeros(len(self._keys), np.int8)
        for split in reversed(list(tables)):
            first_splits[text_indices[split]] = SPLITS.index(split)
        links = self._find_links(first_splits)
        overlaps = []
        for earlier, later in combinations(tables, 2):
            is_in_earlier = self._build_mask(text_indices[earlier])
            is_near_copy = self._build_mask(links.copies[is_in_earlier[links.originals]]) & ~is_in_earlier
            counts = (int(mask[text_indices[later]].sum()) for mask in (is_in_earlier, is_near_copy))
            overlaps.append(Overlap(later, earlier, *counts))
        return overlaps

    def _move_remaining_copies(self, splits: np.ndarray, is_absent: np.ndarray, links: Links) -> np.ndarray:
        """Move each text to an earlier split that holds a near-copy of it, such as a shorter one."""
        for _ in range(MAX_MOVE_ROUNDS):
            links = Links.concatenate([links, self._find_links(np.where(is_absent, UNASSIGNED, splits))])
            moved = propagate_splits(splits, links)[~is_absent]
            if (moved == splits[~is_absent]).all() or len(np.unique(moved)) < len(np.unique(splits[~is_absent])):
                break
            splits[~is_absent] = moved
        return splits

    @cached_property
    def _index(self) -> CopyIndex | None:
        """None for a task without texts."""
        columns = [name for name in ("text", "text_pair") if name in self._tables[0].schema.names]
        if not columns:
            return None
        # Together, the splits may pass the 2 GB of a string array.
        texts = [join_texts([rows[name] for name in columns]).cast(pa.large_string()) for rows in self._tables]
        return CopyIndex.from_texts(pa.concat_arrays(texts).take(to_arrow(self._first_rows)))

    def _find_links(self, priorities: np.ndarray) -> Links:
        return self._index.find_links(priorities) if self._index else Links(*np.zeros((2, 0), np.int64))

    def _find_text_indices(self, rows: pa.RecordBatch) -> np.ndarray:
        return np.searchsorted(self._keys, to_numpy(rows["key"]))

    def _build_mask(self, text_indices: np.ndarray) -> np.ndarray:
        mask = np.zeros(len(self._keys), bool)
        mask[text_indices] = True
        return mask
