"""GloVe's counts, by a sort that spills: no worker holds more than `PAIRS_AT_ONCE` pairs, whatever the corpus.

A pair is kept once, with its smaller id first. Its key is the two ids times an odd number, which can be undone. So the
order of keys, which brings equal pairs together, is a shuffle as well, and a range of keys is a fair sample.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from pipeline.folder import Folder
from pipeline.stage import Workers
from stages.vectors.arrays import read_array, write_array
from stages.vectors.tokens import TokenShards

PAIRS_AT_ONCE = 1 << 23
MOST_PIECES = 64
"""Of a sorted run. Were there one for every part, the reads would grow with the square of the corpus."""
ID_BITS, DISTANCE_BITS = 28, 8
KEY_LIMIT = 1 << 2 * ID_BITS
_SCRAMBLE = 0x9E3779B97F4A7D
_UNSCRAMBLE = pow(_SCRAMBLE, -1, KEY_LIMIT)

RUN = np.dtype([("key", "<u8"), ("count", "<f4")])
CELL = np.dtype([("pair", "<u4", 2), ("count", "<f4")])


@dataclass(frozen=True)
class Cooccurrences:
    folder: Folder
    sizes: list[int]
    """The number of cells in each part."""

    @classmethod
    def count(cls, tokens: TokenShards, window: int, folder: Folder, workers: Workers) -> Self:
        spans = list(enumerate(_spans(tokens.sizes, max(1, PAIRS_AT_ONCE // window))))
        parts = -(-sum(tokens.sizes) * window // PAIRS_AT_ONCE)
        passes = next(passes for passes in itertools.count(1) if MOST_PIECES**passes >= parts)
        pieces = next(pieces for pieces in itertools.count(1) if pieces**passes >= parts)
        runs = _Runs(folder, depth=0, count=len(spans), pieces=pieces)
        list(workers.map(partial(_count_span, tokens, window, runs), spans, "counting pairs"))
        for depth in range(1, passes):
            finer = replace(runs, depth=depth, count=-(-runs.count // pieces))
            tasks = list(itertools.product(range(pieces**depth), range(finer.count)))
            list(workers.map(partial(_merge_again, runs, finer), tasks, f"merging, pass {depth}"))
            runs = finer
        return cls(folder, list(workers.map(partial(_write_part, runs, folder), range(pieces**passes), "adding up")))

    def read(self, part: int) -> np.ndarray:
        return read_array(self.folder, f"{part}.npy")


@dataclass(frozen=True)
class _Runs:
    """The keys are cut into `pieces ** depth` ranges, and each range has `count` sorted runs.

    A run's file starts with the offsets of its pieces, which lie in the ranges of the next depth.
    """

    folder: Folder
    depth: int
    count: int
    pieces: int

    def write(self, key_range: int, index: int, keys: np.ndarray, counts: np.ndarray) -> None:
        run = np.empty(len(keys), RUN)
        run["key"], run["count"] = keys, counts
        edges = range(key_range * self.pieces, (key_range + 1) * self.pieces + 1)
        bounds = np.array([KEY_LIMIT * edge // self.pieces ** (self.depth + 1) for edge in edges], np.uint64)
        with self.folder.create(self._name(key_range, index)) as file:
            file.write(bounds.nbytes + RUN.itemsize * np.searchsorted(keys, bounds).astype(np.int64))
            file.write(run.view(np.uint8))

    def merged(self, finer_range: int, indices: range) -> tuple[np.ndarray, np.ndarray]:
        """The keys and counts that these runs have in one range of the next depth."""
        key_range, piece = divmod(finer_range, self.pieces)
        content = bytearray()
        for index in indices:
            with self.folder.open(self._name(key_range, index)) as file:
                start, stop = np.frombuffer(file.read_at(16, 8 * piece), np.int64).tolist()
                content += file.read_at(stop - start, start)
        entries = np.frombuffer(content, RUN)
        order = np.argsort(entries["key"], kind="stable")  # which merges the sorted pieces
        return _add_up(entries["key"][order], entries["count"][order])

    def _name(self, key_range: int, index: int) -> str:
        return f"runs-{self.depth}/{key_range}-{index}"


def _spans(sizes: list[int], longest: int) -> Iterator[tuple[int, int, int]]:
    for shard, size in enumerate(sizes):
        count = -(-size // longest)
        yield from ((shard, size * span // count, size * (span + 1) // count) for span in range(count))


def _count_span(tokens: TokenShards, window: int, runs: _Runs, task: tuple[int, tuple[int, ...]]) -> None:
    """The pairs that start in one span make one run."""
    index, (shard, start, stop) = task
    ids = tokens.read(shard)[start : stop + window].astype(np.uint64)
    ids = np.pad(ids, (0, window), constant_values=tokens.end)
    left, is_word = ids[: stop - start], ids != tokens.end
    unbroken = is_word[: len(left)].copy()
    entries, filled = np.empty(len(left) * window, np.uint64), 0
    for distance in range(1, window + 1):
        right = ids[distance : distance + len(left)]
        unbroken &= is_word[distance : distance + len(left)]
        pairs = (np.minimum(left, right) << ID_BITS | np.maximum(left, right))[unbroken]
        entries[filled : filled + len(pairs)] = pairs * _SCRAMBLE << DISTANCE_BITS | distance
        filled += len(pairs)
    entries = entries[:filled]
    entries.sort()
    counts = 1 / entries.astype(np.uint8).astype(np.float32)
    entries >>= DISTANCE_BITS
    keys, counts = _add_up(entries, counts)
    runs.write(0, index, keys, counts)


def _merge_again(runs: _Runs, finer: _Runs, task: tuple[int, int]) -> None:
    key_range, index = task
    sources = range(index * runs.pieces, min((index + 1) * runs.pieces, runs.count))
    finer.write(key_range, index, *runs.merged(key_range, sources))


def _write_part(runs: _Runs, folder: Folder, part: int) -> int:
    keys, counts = runs.merged(part, range(runs.count))
    first, second = np.divmod(keys * _UNSCRAMBLE % KEY_LIMIT, 1 << ID_BITS)
    cells = np.empty(len(keys), CELL)
    cells["pair"][:, 0], cells["pair"][:, 1] = first, second
    cells["count"] = np.where(first == second, 2 * counts, counts)  # each of the two is in the other's window
    write_array(folder, f"{part}.npy", cells)
    return len(cells)


def _add_up(sorted_keys: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    is_first = np.ones(len(counts), bool)
    np.not_equal(sorted_keys[1:], sorted_keys[:-1], out=is_first[1:])
    starts = np.flatnonzero(is_first)
    return sorted_keys[starts], np.add.reduceat(counts, starts)
