"""Vectors for the words that a vocabulary lacks."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import pyarrow as pa

from pipeline.errors import UserError
from pipeline.folder import Folder
from stages.corpus.buffers import to_numpy
from stages.corpus.randomness import uniform
from stages.tokenization.arrays import texts_of
from stages.vectors.arrays import read_array, write_array
from stages.vectors.ngrams import NGrams
from stages.vectors.stored import FIRST_WORD, MISSING, Vectors, WordIndex

Oov = Literal["unk", "pretrained", "random", "characters"]

DESCRIPTION, BORROWED_WORDS, BORROWED_MATRIX = "oov.json", "oov-words.json", "oov-vectors.npy"
MOST_ANCHORS = 50_000


@dataclass(frozen=True)
class Borrowed:
    """The words of a larger set of vectors, in the space of ours."""

    index: WordIndex
    matrix: np.ndarray

    @classmethod
    def of(cls, ours: Vectors, larger: Vectors) -> Self:
        """Maps by least squares over the commonest words that both have."""
        theirs = larger.index.find(ours.index.words)
        shared = np.flatnonzero(theirs != MISSING)[:MOST_ANCHORS]
        if len(shared) <= larger.width:
            raise UserError(
                f"`oov: pretrained` needs more than {larger.width} words that both sets of vectors have, to map one "
                f"into the other, and these share {len(shared)}. Use a set in the same language, or `oov: random`"
            )
        sources = np.column_stack([larger.matrix[theirs[shared]], np.ones(len(shared))])
        targets = ours.matrix[FIRST_WORD + shared]
        mapping = np.linalg.lstsq(sources.T @ sources, sources.T @ targets)[0].astype(np.float32)

        # A word that we have is never asked for, though in a cased vocabulary it may stand in for another case.
        words = larger.index.words
        wanted = np.arange(len(words))
        if ours.vocabulary.tokenizer.normalizer.lowercase:
            wanted = wanted[ours.index.find_in_any_case(words) == MISSING]
        matrix = larger.matrix[FIRST_WORD + wanted] @ mapping[:-1] + mapping[-1]
        return cls(WordIndex([words[row] for row in wanted.tolist()]), matrix)


@dataclass(frozen=True)
class UnknownWords:
    """One `oov` strategy, with all that it needs. Call it on spellings to get float32 [len(spellings), width]."""

    strategy: Oov
    unk: np.ndarray
    scale: float
    """The root mean square of the trained vectors' numbers."""
    borrowed: Borrowed | None = None
    ngrams: NGrams | None = None

    @classmethod
    def of(cls, vectors: Vectors, strategy: Oov, larger: Vectors | None = None) -> Self:
        words = vectors.matrix[FIRST_WORD:]
        scale = float(np.sqrt(np.einsum("ij,ij->i", words, words).mean(dtype=np.float64) / vectors.width))
        plain = cls(strategy, vectors.matrix[vectors.vocabulary.unk].copy(), scale)
        if strategy == "pretrained":
            if larger is None:
                raise UserError("`oov: pretrained` looks words up in a larger set of vectors, and none was named")
            return replace(plain, borrowed=Borrowed.of(vectors, larger))
        if strategy == "characters":
            if vectors.ngrams is None:
                raise UserError(
                    "`oov: characters` builds a vector from character n-grams, and these vectors have none. "
                    "Train them with `method: fasttext`, or choose another `oov`"
                )
            return replace(plain, ngrams=vectors.ngrams)
        return plain

    @classmethod
    def load(cls, folder: Folder) -> Self:
        saved = folder.read_json(DESCRIPTION)
        plain = cls(saved["strategy"], np.array(saved["unk"], np.float32), saved["scale"])
        if plain.strategy == "pretrained":
            words, matrix = folder.read_json(BORROWED_WORDS), read_array(folder, BORROWED_MATRIX)
            return replace(plain, borrowed=Borrowed(WordIndex(words), matrix))
        return replace(plain, ngrams=NGrams.load(folder)) if plain.strategy == "characters" else plain

    def save(self, folder: Folder) -> None:
        description = {"strategy": self.strategy, "scale": self.scale, "unk": self.unk.tolist()}
        folder.write_json(DESCRIPTION, description, compact=True)
        if self.borrowed:
            folder.write_json(BORROWED_WORDS, self.borrowed.index.words, compact=True)
            write_array(folder, BORROWED_MATRIX, self.borrowed.matrix)
        if self.ngrams:
            self.ngrams.save(folder)

    @property
    def width(self) -> int:
        return len(self.unk)

    def __call__(self, spellings: pa.Array) -> np.ndarray:
        """The spellings are normalised, as `encode` gives them."""
        if self.strategy == "unk" or not len(spellings):
            return np.tile(self.unk, (len(spellings), 1))
        encoded = spellings.dictionary_encode()
        words = encoded.dictionary.to_pylist()
        vectors = self.ngrams.spell(words) if self.ngrams else np.zeros((len(words), self.width), np.float32)
        if self.borrowed:
            rows = self.borrowed.index.find(words)
            vectors[rows != MISSING] = self.borrowed.matrix[rows[rows != MISSING]]
        still_unknown = np.flatnonzero(~vectors.any(1))
        vectors[still_unknown] = self._random([words[row] for row in still_unknown])
        return vectors[to_numpy(encoded.indices)]

    def beside(self, vectors: Vectors, words: Sequence[str]) -> np.ndarray:
        """For words as a person writes them: their rows in `vectors`, and this strategy's for the rest."""
        rows = vectors.index.find(words)
        found, normalise = vectors.matrix[rows], vectors.vocabulary.tokenizer.normalizer.normalize_str
        missing = np.flatnonzero(rows == MISSING)
        found[missing] = self(texts_of([normalise(words[place]) for place in missing.tolist()]))
        return found

    def _random(self, words: Sequence[str]) -> np.ndarray:
        keys = np.frombuffer(b"".join(hashlib.blake2b(word.encode(), digest_size=8).digest() for word in words), "<u8")
        return (uniform(keys[:, None], np.arange(self.width)) - 0.5) * (self.scale * 12**0.5)


def require_larger_set(oov: Oov | None, larger: str | None) -> None:
    if (oov == "pretrained") != bool(larger):
        raise ValueError("`oov: pretrained` and `oov_vectors`, the larger set that it looks in, go together")
