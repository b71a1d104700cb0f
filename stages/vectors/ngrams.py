"""Words as bags of hashed character n-grams (Bojanowski, Grave, Joulin and Mikolov 2017)."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Self

import numpy as np

from pipeline.folder import Folder
from stages.corpus.buffers import offsets_of
from stages.corpus.randomness import bits
from stages.tokenization.arrays import code_points, sizes_of
from stages.tokenization.kinds import HAN_RANGES
from stages.vectors.arrays import read_array, segment_sums, write_array

DESCRIPTION, BUCKETS, MATRIX = "ngrams.json", "ngram-buckets.npy", "ngrams.npy"
LONGEST_WORD = 100
"""The rest of a longer word has no n-grams."""
WORDS_AT_ONCE = 4096


@dataclass(frozen=True)
class Hashing:
    shortest: int
    longest: int
    buckets: int

    def bags(self, words: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The bucket of each n-gram of each `<word>`, and the offsets between the words.

        A Chinese character is an n-gram by itself too: its words are too short to share longer ones.
        """
        marked = [f"<{word[:LONGEST_WORD]}>" for word in words]
        points = code_points("".join(marked)).astype(np.int64)
        sizes = sizes_of(marked)
        owners = np.repeat(np.arange(len(words)), sizes)
        left = np.cumsum(sizes)[owners] - np.arange(len(points))
        is_han = np.logical_or.reduce([(first <= points) & (points <= last) for first, last in HAN_RANGES])

        hashes = np.zeros((len(points), self.longest), np.uint64)  # [start, n - 1]
        for last in range(self.longest):
            hashes[:, last] = bits(hashes[:, last - 1] if last else 0, np.roll(points, -last))
        lengths = np.arange(1, self.longest + 1)
        kept = (lengths <= left[:, None]) & (lengths >= self.shortest)
        kept[:, 0] = (kept[:, 0] & (left > 1) & (left < sizes[owners])) | is_han  # never a lone < or >
        counts = np.bincount(owners, kept.sum(1), len(words)).astype(np.int64)
        return (hashes[kept] % np.uint64(self.buckets)).astype(np.int64), offsets_of(counts)


@dataclass(frozen=True)
class NGrams:
    """The vectors of the buckets that the vocabulary's words fall in. No other was ever trained."""

    hashing: Hashing
    buckets: np.ndarray
    """Rising."""
    matrix: np.ndarray

    @classmethod
    def load(cls, folder: Folder) -> Self | None:
        if not folder.has(DESCRIPTION):
            return None
        return cls(Hashing(**folder.read_json(DESCRIPTION)), read_array(folder, BUCKETS), read_array(folder, MATRIX))

    def save(self, folder: Folder) -> None:
        write_array(folder, BUCKETS, self.buckets)
        write_array(folder, MATRIX, self.matrix)
        folder.write_json(DESCRIPTION, asdict(self.hashing))

    def spell(self, words: Sequence[str]) -> np.ndarray:
        """The mean of each word's n-grams, in which an untrained one is zero."""
        vectors = np.zeros((len(words), self.matrix.shape[1]), np.float32)
        for first in range(0, len(words) if len(self.buckets) else 0, WORDS_AT_ONCE):
            buckets, offsets = self.hashing.bags(words[first : first + WORDS_AT_ONCE])
            rows = np.minimum(np.searchsorted(self.buckets, buckets), len(self.buckets) - 1)
            trained = self.buckets[rows] == buckets
            sums = segment_sums(self.matrix, rows[trained], offsets_of(trained)[offsets])
            vectors[first : first + WORDS_AT_ONCE] = sums / np.maximum(np.diff(offsets), 1)[:, None]
        return vectors
