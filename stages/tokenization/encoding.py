"""Text to ids, fast: `tokenizers` sees each distinct unit of text once in a process, and NumPy does the rest."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stages.corpus.buffers import lengths_of, to_arrow, to_numpy
from stages.tokenization.arrays import ranges, texts_of
from stages.tokenization.reading import Reading, plain_words, read_apart, read_units, read_words
from stages.tokenization.spans import as_lists
from stages.tokenization.units import Text, units_for
from stages.tokenization.vocabulary import Vocabulary

CACHED_TOKENS = 1_500_000
"""A process forgets a vocabulary's units once they hold this many tokens."""
CACHED_VOCABULARIES = 2
FEWEST_CACHED_UNITS = 500
"""Fewer distinct units are encoded afresh, which is quicker than a search through a full cache."""


@dataclass(frozen=True)
class Tokens:
    ids: np.ndarray
    offsets: np.ndarray
    """Text i is `ids[offsets[i] : offsets[i + 1]]`."""
    word_starts: np.ndarray | None
    """True at the first token of each word."""
    unknown: pa.Array | None
    """For a `word` vocabulary, the normalised spelling of each UNK in order."""


def encode(vocabulary: Vocabulary, texts: pa.Array | pa.ChunkedArray, word_starts: bool = False) -> Tokens:
    """The ids that `vocabulary.tokenizer` gives each text, with no special tokens. Not for several threads at once."""
    text = Text.of(texts)
    units = units_for(text, vocabulary)
    cache = _cache_for(vocabulary) if len(units.distinct) >= FEWEST_CACHED_UNITS else _Cache(vocabulary)
    starts, lengths = cache.look_up(units.distinct)
    lengths = lengths.take(units.indices)
    slots, unit_offsets = ranges(starts.take(units.indices), lengths)
    ids = cache.ids.take(slots)

    first = unknown = None
    if word_starts:
        first = cache.word_starts.take(slots)
        if len(text.han[0]):
            positions = np.repeat(units.positions[:-1], lengths) + cache.positions.take(slots)
            _mark_chinese_words(first, positions, text)
    if vocabulary.kind == "word":
        distinct, order = np.unique(slots[ids == vocabulary.unk], return_inverse=True)
        spellings = texts_of([cache.spellings[slot] for slot in distinct.tolist()])
        unknown = spellings.take(to_arrow(order))
    return Tokens(ids, unit_offsets[np.searchsorted(units.positions, text.offsets)], first, unknown)


def unknown_in_rows(
    vocabulary: Vocabulary, tokens: Tokens, ids: np.ndarray, index: np.ndarray, lengths: np.ndarray
) -> pa.ListArray:
    """The spellings of each row's UNKs, for rows of `ids` that were taken from `tokens` at `index`."""
    assert tokens.unknown is not None
    is_unknown = ids == vocabulary.unk
    spellings = tokens.unknown.take(np.cumsum(tokens.ids == vocabulary.unk)[index[is_unknown]] - 1)
    return as_lists(spellings, np.add.reduceat(is_unknown, lengths.cumsum() - lengths, dtype=int))


def _mark_chinese_words(first: np.ndarray, positions: np.ndarray, text: Text) -> None:
    """Of the tokens that start at a Chinese character, those that start a word are the first at a word of rjieba's."""
    inside_word, starts_word = 1, 2
    marks = np.zeros(len(text.data), np.uint8)
    marks[text.han[0]] = inside_word
    marks[text.han_word_starts] = starts_word
    marks = marks[positions]
    np.copyto(first, (marks == starts_word) & (np.diff(positions, prepend=-1) > 0), where=marks > 0)


class _Cache:
    """The tokens of the units seen so far, laid end to end in slots."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.units = texts_of([])
        self.offsets = np.zeros(1, np.int64)
        self.ids = np.zeros(0, vocabulary.dtype)
        self.word_starts = np.zeros(0, bool)
        self.positions = np.zeros(0, np.int32)  # in bytes from the start of the unit
        self.spellings: dict[int, str] = {}

    def look_up(self, units: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        """The first slot and the number of tokens of each of these distinct units."""
        rows = np.full(len(units), -1)
        found = pc.index_in(self.units, units)
        rows[to_numpy(found.drop_null())] = np.flatnonzero(to_numpy(found.is_valid()))
        missing = np.flatnonzero(rows < 0)
        new = units.take(to_arrow(missing))
        if self.vocabulary.cutting == "words":
            is_plain, words = plain_words(new, self.vocabulary)
            others = new.filter(to_arrow(~is_plain))
            if len(words):
                rows[missing[is_plain]] = self._add(new.filter(to_arrow(is_plain)), read_words(self.vocabulary, words))
            if len(others):
                rows[missing[~is_plain]] = self._add(others, read_units(self.vocabulary, others))
        elif len(new):
            rows[missing] = self._add(new, read_apart(self.vocabulary, new))
        return self.offsets[rows], self.offsets[rows + 1] - self.offsets[rows]

    def _add(self, units: pa.Array, read: Reading) -> np.ndarray:
        if self.vocabulary.kind == "word":
            unknown = np.flatnonzero(read.ids == self.vocabulary.unk)
            normalizer = self.vocabulary.tokenizer.normalizer
            spellings = map(normalizer.normalize_str if normalizer else str, read.spellings(unknown))
            self.spellings.update(zip((len(self.ids) + unknown).tolist(), spellings, strict=True))
        ends = len(self.ids) + np.cumsum(np.bincount(read.owners, minlength=len(units)))
        # A marked word is longer than its unit. Only Chinese needs exact positions, and it is never marked.
        positions = np.minimum(read.positions(), lengths_of(units)[read.owners] - 1)
        self.units = pa.concat_arrays([self.units, units])
        self.offsets = np.append(self.offsets, ends)
        self.ids = np.append(self.ids, read.ids.astype(self.ids.dtype))
        self.word_starts = np.append(self.word_starts, read.word_starts)
        self.positions = np.append(self.positions, positions.astype(np.int32))
        return np.arange(len(self.units) - len(units), len(self.units))


_caches: dict[str, _Cache] = {}


def _cache_for(vocabulary: Vocabulary) -> _Cache:
    cache = _caches.pop(vocabulary.digest, None)
    if cache is None or max(len(cache.ids), len(cache.units)) > CACHED_TOKENS:
        cache = _Cache(vocabulary)
    _caches[vocabulary.digest] = cache
    if len(_caches) > CACHED_VOCABULARIES:
        del _caches[next(iter(_caches))]
    return cache
