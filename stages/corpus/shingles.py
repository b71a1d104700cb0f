"""Texts as runs of hashed words, for comparing them whatever their case, accents, punctuation and spacing."""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stages.corpus.buffers import lengths_of, offsets_of, to_numpy, unpack
from stages.corpus.randomness import bits

BLOCK = 1 << 18
"""Bytes of text to work on at once, so that the arrays stay in the processor's cache."""
ROW_COST = 128
UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "IDEOGRAPHIC", "THAI", "LAO", "KHMER", "MYANMAR")
"""Scripts with no spaces, of which each character counts as a word."""

_LETTER, _ALONE, _UNKNOWN = 1 << 24, 1 << 25, 1 << 26
_WORD_BASE, _GRAM_BASE = 0xD1342543DE82EF95, np.uint64(0xAF251AF3B0F025B5)


@dataclass(frozen=True)
class Words:
    """A word is a run of letters and digits."""

    hashes: np.ndarray
    offsets: np.ndarray
    """Between the texts."""

    @cached_property
    def counts(self) -> np.ndarray:
        return np.diff(self.offsets)

    def hash_windows(self, size: int) -> np.ndarray:
        """Return the hash of the `size` words from each word index on, ignoring text boundaries."""
        total = max(0, len(self.hashes) - size + 1)
        grams = self.hashes[:total].copy()
        for shift in range(1, size):
            grams *= _GRAM_BASE
            grams += self.hashes[shift : shift + total]
        return grams

    def grams(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """The hash of each run of `size` words within a text, and the number of that text."""
        grams = self.hash_windows(size)
        total = len(grams)
        owners = np.repeat(np.arange(len(self.counts)), self.counts)
        within = owners[:total] == owners[size - 1 :]
        return grams[within], owners[:total][within]

    def short(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """The hash and number of each text that has words, but fewer than `size`."""
        owners = np.flatnonzero((self.counts > 0) & (self.counts < size))
        wholes = np.zeros(len(owners), np.uint64)
        for position in range(size - 1):
            going = self.counts[owners] > position
            wholes[going] = wholes[going] * _GRAM_BASE + self.hashes[self.offsets[owners[going]] + position]
        return wholes, owners

    def shingles(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """`grams`, with each shorter text as a single one."""
        (grams, owners), (wholes, others) = self.grams(size), self.short(size)
        return np.concatenate([grams, wholes]), np.concatenate([owners, others])


class HashIndex:
    """Looks hashes up in a sorted array of distinct hashes."""

    def __init__(self, sorted_hashes: np.ndarray) -> None:
        self.hashes = sorted_hashes
        # A table of leading bits rejects most queries, at a fraction of the cost of a binary search.
        bit_count = min(26, len(sorted_hashes).bit_length() + 5)
        self._shift = 64 - bit_count
        self._has_prefix = np.zeros(1 << bit_count, bool)
        self._has_prefix[sorted_hashes >> self._shift] = True

    def find_matches(self, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the `queries` that are present, in order, and their indices in `hashes`."""
        candidates = np.flatnonzero(self._has_prefix[(queries >> self._shift).view(np.int64)])
        hash_indices = np.searchsorted(self.hashes, queries[candidates]).clip(max=len(self.hashes) - 1)
        is_match = self.hashes[hash_indices] == queries[candidates]
        return candidates[is_match], hash_indices[is_match]


def blocks(sizes: np.ndarray, block_bytes: int | None = None) -> Iterator[tuple[int, int]]:
    """Ranges of texts, given their bytes, that come to about `block_bytes`, or else `BLOCK`."""
    numbers = offsets_of(sizes + ROW_COST)[:-1] // (block_bytes or BLOCK)
    return pairwise([*np.flatnonzero(np.diff(numbers, prepend=-1)).tolist(), len(sizes)])


def in_blocks(texts: pa.Array) -> Iterator[tuple[int, pa.Array]]:
    return ((start, texts[start:end]) for start, end in blocks(lengths_of(texts)))


def words_of(texts: pa.Array) -> Words:
    codes, edges = _codes(texts)
    inside, alone = codes > 0, codes >= _ALONE
    opens = np.ones(len(codes) + 1, bool)
    opens[1:] = ~inside | alone
    opens[edges] = True
    starts = np.flatnonzero(inside & (opens[:-1] | alone))
    # A polynomial in the characters. Each sum runs on to the next word, over separators, which are zero.
    powers, inverses = _powers(2 * BLOCK) if len(codes) <= 2 * BLOCK else _powers.__wrapped__(len(codes))
    sums = np.add.reduceat(codes * powers[: len(codes)], starts)
    return Words(bits(sums * inverses[starts], 0), np.searchsorted(starts, edges))


def letters_of(texts: pa.Array) -> np.ndarray:
    codes, edges = _codes(texts)
    return np.diff(np.searchsorted(np.flatnonzero(codes & _LETTER), edges))


def _codes(texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The `_code` of every character, and the offsets between the texts."""
    points = np.frombuffer(unpack(texts)[0].tobytes().decode().encode("utf-32-le"), np.uint32)
    table = _table()
    codes = table.take(points)
    if codes.max(initial=0) == _UNKNOWN:
        new = np.unique(points[codes == _UNKNOWN])
        table[new] = list(map(_code, map(chr, new.tolist())))
        codes = table.take(points)
    return codes, offsets_of(to_numpy(pc.utf8_length(texts)) if len(texts) else np.zeros(0, np.int64))


@cache
def _table() -> np.ndarray:
    """Filled in as characters are met."""
    return np.full(0x110000, _UNKNOWN, np.uint32)


def _code(character: str) -> int:
    """The code point of its plainest form, with flags; or zero if it is no part of a word."""
    category = unicodedata.category(character)[0]
    if category not in "LMN":
        return 0
    parts = unicodedata.normalize("NFKD", character).casefold()
    bare = [part for part in parts if not "\u0300" <= part <= "\u036f"]
    plain = bare[0] if len(bare) == 1 else character.lower()[0]
    return ord(plain) | _LETTER * (category != "N") | _ALONE * unicodedata.name(plain, "").startswith(UNSPACED)


@cache
def _powers(count: int) -> tuple[np.ndarray, ...]:
    return tuple(np.cumprod(np.full(count, base, np.uint64)) for base in (_WORD_BASE, pow(_WORD_BASE, -1, 1 << 64)))
