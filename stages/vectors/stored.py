"""Stored word vectors: a `word` vocabulary, a row for each of its ids, and for fastText the n-grams."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipeline.folder import Folder
from stages.tokenization.kinds import SPECIAL_TOKENS
from stages.tokenization.vocabulary import Vocabulary
from stages.vectors.arrays import read_array, write_array
from stages.vectors.ngrams import NGrams

MATRIX = "vectors.npy"
FIRST_WORD = len(SPECIAL_TOKENS)
"""The id of the commonest ordinary word. Of the special tokens before it, only UNK has a meaningful vector."""
MISSING = -1


class WordIndex:
    """Finds whole words, including those that a tokenizer would cut, such as `new_york`."""

    def __init__(self, words: Sequence[str], first: int = 0) -> None:
        self.words, self.first = words, first

    @cached_property
    def _exact(self) -> dict[str, int]:
        return dict(zip(self.words, range(self.first, self.first + len(self.words)), strict=True))

    @cached_property
    def _folded(self) -> dict[str, int]:
        return {word.upper(): row for word, row in reversed(self._exact.items())}

    def find_in_any_case(self, words: Iterable[str]) -> np.ndarray:
        """The row of each word's commonest spelling, or `MISSING`."""
        return np.array([self._folded.get(word.upper(), MISSING) for word in words], np.int64)

    def find(self, words: Sequence[str]) -> np.ndarray:
        """The row of each word as it is spelt, or else in another case, or else `MISSING`."""
        rows = np.array([self._exact.get(word, MISSING) for word in words], np.int64)
        missing = np.flatnonzero(rows == MISSING)
        rows[missing] = self.find_in_any_case(words[place] for place in missing.tolist())
        return rows


@dataclass(frozen=True)
class Vectors:
    folder: Folder

    @staticmethod
    def are_in(folder: Folder) -> bool:
        """Tells a folder of vectors from a network's."""
        return folder.has(MATRIX)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.load(self.folder)

    @cached_property
    def matrix(self) -> np.ndarray:
        """float32 [vocabulary.size, width]"""
        return read_array(self.folder, MATRIX)

    @property
    def width(self) -> int:
        return self.matrix.shape[1]

    @cached_property
    def words(self) -> list[str]:
        """By id."""
        return words_of(self.vocabulary)

    @cached_property
    def index(self) -> WordIndex:
        """Of the ordinary words."""
        return WordIndex(self.words[FIRST_WORD:], FIRST_WORD)

    @cached_property
    def ngrams(self) -> NGrams | None:
        return NGrams.load(self.folder)


def words_of(vocabulary: Vocabulary) -> list[str]:
    ids = vocabulary.tokenizer.get_vocab()
    return sorted(ids, key=ids.__getitem__)


def save_vectors(folder: Folder, vocabulary: Vocabulary, matrix: np.ndarray, ngrams: NGrams | None = None) -> Vectors:
    assert (vocabulary.kind, vocabulary.size) == ("word", len(matrix))
    vocabulary.save(folder)
    write_array(folder, MATRIX, np.ascontiguousarray(matrix, np.float32))
    if ngrams:
        ngrams.save(folder)
    return Vectors(folder)
