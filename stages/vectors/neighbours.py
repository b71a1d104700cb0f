"""`predict` and `inspect` for word vectors: the nearest words to a word, or to a sum of words."""

import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from pydantic import PositiveInt
from rich.table import Table
from rich.text import Text

from pipeline.errors import UserError
from pipeline.folder import Folder
from pipeline.options import Options
from pipeline.stage import Inspection, Prediction
from pipeline.validation import validate
from stages.vectors.arrays import unit_rows
from stages.vectors.stored import FIRST_WORD, MISSING, Vectors
from stages.vectors.unknown import Oov, UnknownWords

FORMS = "give a word, an analogy such as 'man king woman', or a sum such as 'king - man + woman'"


class NeighbourRequest(Options):
    top: PositiveInt = 10
    oov: Oov | None = None
    """By default `characters` where there are n-grams; else an unknown word has no neighbours."""
    larger: str | None = None
    """For `oov: pretrained`: the `path` that `clozeline show` gives for the larger set."""


@dataclass(frozen=True)
class Neighbours:
    vectors: Vectors
    unknown: UnknownWords

    @cached_property
    def _units(self) -> np.ndarray:
        return unit_rows(self.vectors.matrix[FIRST_WORD:])

    def of(self, words: Sequence[str], signs: Sequence[int], top: int) -> list[tuple[str, float]]:
        """By cosine. The words themselves are left out, in any case."""
        query = np.array([signs], np.float32) @ unit_rows(self.unknown.beside(self.vectors, words))
        cosines, given = self._units @ unit_rows(query)[0], {word.upper() for word in words}
        enough = min(len(cosines), top + 8 * len(words))
        rows = np.argpartition(-cosines, enough - 1)[:enough]
        found = [(self.vectors.index.words[row], float(cosines[row])) for row in np.sort(rows).tolist()]
        return sorted((pair for pair in found if pair[0].upper() not in given), key=lambda pair: -pair[1])[:top]


def find_neighbours(folder: Folder, texts: Iterable[str], options: Mapping[str, Any]) -> Iterator[Prediction]:
    request, vectors = validate(NeighbourRequest, dict(options)), Vectors(folder)
    larger = Vectors(Folder.at(request.larger)) if request.larger else None
    if request.oov == "pretrained" and not (larger and Vectors.are_in(larger.folder)):
        raise UserError("oov=pretrained needs --with larger=PATH, the `path` that `clozeline show` gives for vectors")
    strategy = request.oov or ("characters" if vectors.ngrams else None)
    neighbours = Neighbours(vectors, UnknownWords.of(vectors, strategy or "unk", larger))
    found: list[tuple[str, float]]
    for text in texts:
        words, signs = _terms(unicodedata.normalize("NFC", text))
        unknown = [word for word, row in zip(words, vectors.index.find(words), strict=True) if row == MISSING]
        if unknown and not strategy:
            found, line = [], f"{text}: '{unknown[0]}' is not in the vocabulary; choose a remedy with --with oov="
        else:
            found = neighbours.of(words, signs, request.top) if words else []
            line = f"{text}: {_listed(found)}" if words else ""
            if unknown:
                line += f"\t[not in the vocabulary: {', '.join(unknown)}; oov={strategy}]"
        listed = [{"word": word, "cosine": round(cosine, 6)} for word, cosine in found]
        yield Prediction(line, {"text": text, "unknown": unknown, "neighbours": listed})


def _terms(text: str) -> tuple[list[str], list[int]]:
    parts = text.split()
    if len(parts) % 2 and set(parts[1::2]) <= {"+", "-"}:
        return parts[::2], [1, *(1 if sign == "+" else -1 for sign in parts[1::2])]
    if len(parts) == 3:
        return parts, [-1, 1, 1]
    if parts:
        raise UserError(f"cannot read {text[:80]!r}; {FORMS}")
    return [], []


def _listed(found: list[tuple[str, float]]) -> str:
    return ", ".join(f"{word} {cosine:.2f}" for word, cosine in found)


def show_neighbours(request: Inspection) -> Iterator[Table]:
    """Of words from the common to the rare."""
    if request.split or request.step is not None:
        raise UserError("word vectors have no splits or steps; `clozeline predict` gives the neighbours of any word")
    vectors = Vectors(request.artifact.folder)
    neighbours, words = Neighbours(vectors, UnknownWords.of(vectors, "unk")), vectors.index.words
    table = Table("rank", "word", "nearest words", title=f"{len(words):,} words in {vectors.width} dimensions")
    ranks = np.geomspace(1 + min(200, len(words) // 10), len(words), request.rows).round().astype(int)
    for rank in np.unique(ranks).tolist():
        table.add_row(f"{rank:,}", Text(words[rank - 1]), Text(_listed(neighbours.of([words[rank - 1]], [1], 6))))
    yield table
