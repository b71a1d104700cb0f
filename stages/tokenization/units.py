"""Cuts text into units: stretches of about a word that a tokenizer encodes the same alone as in their text.

A missed cut costs only time. So `cut` cuts only where BERT's, GPT-2's and our own pipelines all end a word, and other
pipelines get coarser units.
"""

import string
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from itertools import chain
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stages.corpus.buffers import offsets_of, pack, to_arrow, to_numpy, unpack
from stages.tokenization.arrays import code_points
from stages.tokenization.kinds import BYTE_OF_CHARACTER, HAN_RANGES
from stages.tokenization.vocabulary import Vocabulary

HAN_BYTES = 3

# A character's class says what it ends (low bits) and what it may follow across a cut (high bits).
_AFTER_LETTER, _AFTER_PUNCTUATION, _AFTER_OTHER = 1, 2, 4
_LETTER = _AFTER_LETTER | _AFTER_PUNCTUATION << 4
_PUNCTUATION = _AFTER_PUNCTUATION | _AFTER_LETTER << 4
_OTHER = _AFTER_OTHER
_SPACE = (_AFTER_LETTER | _AFTER_PUNCTUATION | _AFTER_OTHER) << 4
_NEVER = 0


@cache
def _classes() -> np.ndarray:
    """By code point; the last stands for all above it."""
    classes = np.full(1 << 16, _OTHER, np.uint8)
    for first, last in HAN_RANGES:
        classes[first : last + 1] = _LETTER
    classes[code_points(string.ascii_letters + string.digits)] = _LETTER
    # The apostrophe is left out, because byte-level pipelines join it to the letters after it.
    classes[code_points(string.punctuation.replace("'", "") + "，。、！？：；（）《》【】「」“”…—–")] = _PUNCTUATION
    # Rarer white space may be deleted by one pipeline and joined to its neighbours by another.
    classes[[point for point in range(0x3001) if chr(point).isspace()]] = _NEVER
    classes[code_points(" \t\n\r")] = _SPACE
    return classes


@dataclass(frozen=True)
class Text:
    """Texts as bytes laid end to end. Every position in this module counts those bytes."""

    data: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of(cls, texts: pa.Array | pa.ChunkedArray) -> Self:
        if isinstance(texts, pa.ChunkedArray):
            texts = texts.combine_chunks()
        texts = texts.cast(pa.string())
        return cls(*unpack(texts.fill_null("") if texts.null_count else texts))

    @cached_property
    def wide(self) -> tuple[np.ndarray, np.ndarray]:
        """The positions and code points of the characters beyond ASCII."""
        positions = np.flatnonzero(self.data >= 0x80)
        encoded = self.data[positions]
        return positions[encoded >= 0xC0], code_points(encoded.tobytes().decode())

    @cached_property
    def han(self) -> tuple[np.ndarray, np.ndarray]:
        """The positions and code points of the Chinese characters."""
        positions, points = self.wide
        chosen = np.logical_or.reduce([(first <= points) & (points <= last) for first, last in HAN_RANGES])
        return positions[chosen], points[chosen]

    @cached_property
    def han_continues(self) -> np.ndarray:
        """For each Chinese character, whether it comes straight after another in the same text."""
        positions, _ = self.han
        starts_text = np.zeros(len(self.data) + 1, bool)
        starts_text[self.offsets] = True
        return (np.diff(positions, prepend=-2 * HAN_BYTES) == HAN_BYTES) & ~starts_text[positions]

    @cached_property
    def han_word_starts(self) -> np.ndarray:
        """The positions of Chinese words, which rjieba finds in each run of Chinese characters."""
        positions, points = self.han
        if not len(positions):
            return positions
        import rjieba  # it loads its dictionary, which English has no use for

        lines = np.insert(points, np.flatnonzero(~self.han_continues), ord("\n"))
        words = chain.from_iterable(map(rjieba.cut, lines.tobytes().decode("utf-32-le").split()))
        return positions[offsets_of(np.fromiter(map(len, words), np.int64))[:-1]]


@dataclass(frozen=True)
class Units:
    distinct: pa.Array
    indices: np.ndarray
    """Of each unit of the text in `distinct`."""
    positions: np.ndarray
    """Where each unit starts, and at last where the text ends."""


def units_for(text: Text, vocabulary: Vocabulary) -> Units:
    if vocabulary.cutting == "words":
        return cut(text, chinese_cuts(text, vocabulary))
    cuts = np.zeros(len(text.data) + 1, bool)
    if vocabulary.cutting == "spaces":
        # Only after visible ASCII, which no normaliser joins to the space or turns into one.
        before = text.data[:-1]
        cuts[1:-1] = (text.data[1:] == ord(" ")) & (before > ord(" ")) & (before <= ord("~"))
    return _units(text, cuts)


def cut(text: Text, chinese_cuts: np.ndarray) -> Units:
    classes = np.frombuffer(bytearray(text.data).translate(_classes()[:128].tobytes() + bytes(128)), np.uint8)
    positions, points = text.wide
    wide_classes = _classes().take(points, mode="clip")
    classes[positions] = wide_classes & 0xF0
    classes[positions + 1 + (points >= 0x800) + (points >= 0x10000)] = wide_classes & 0x0F

    cuts = np.zeros(len(classes) + 1, bool)
    np.not_equal(classes[:-1] & (classes[1:] >> 4), 0, out=cuts[1:-1])
    cuts[chinese_cuts] = True
    return _units(text, cuts)


def _units(text: Text, cuts: np.ndarray) -> Units:
    cuts[text.offsets] = True
    positions = np.flatnonzero(cuts)
    units = pack(text.data, positions).dictionary_encode()
    return Units(units.dictionary, to_numpy(units.indices), positions)


def chinese_cuts(text: Text, vocabulary: Vocabulary) -> np.ndarray:
    """Where this vocabulary lets runs of Chinese be cut. Whole, nearly every clause would be a new unit."""
    positions, points = text.han
    if vocabulary.kind == "word":
        return text.han_word_starts
    if vocabulary.isolates_chinese_characters:
        return np.concatenate([positions, positions + HAN_BYTES])
    if vocabulary.kind == "wordpiece" or not len(positions) or not (spelled := _spelled(vocabulary)):
        return positions[:0]
    # No token can lie across two characters that are neighbours in none.
    characters, neighbours = spelled
    seams = text.han_continues & ~to_numpy(pc.is_in(to_arrow(_with_previous(points)), neighbours))
    if vocabulary.kind == "unigram":  # it makes one UNK of a run of unknown characters
        seams &= np.isin(points, characters)
    return positions[seams]


@lru_cache(maxsize=2)
def _spelled(vocabulary: Vocabulary) -> tuple[np.ndarray, pa.Array] | None:
    """The characters that are tokens, and the pairs that are neighbours in one. None if a token straddles bytes."""
    tokens = list(vocabulary.tokenizer.get_vocab())
    if vocabulary.kind == "bpe":
        encoded = [token.translate(BYTE_OF_CHARACTER).encode("latin-1", "ignore") for token in tokens]
        tokens = [token.decode(errors="ignore") for token in encoded]
        broken = (each for each, token in zip(encoded, tokens, strict=True) if token.encode() != each)
        if any(byte & 0xC0 != 0x80 for token in broken for byte in token[1:]):
            return None
    characters = code_points("".join(token for token in tokens if len(token) == 1))
    return characters, to_arrow(_with_previous(code_points(" ".join(tokens))))


def _with_previous(points: np.ndarray) -> np.ndarray:
    return np.roll(points, 1).astype(np.int64) << 32 | points
