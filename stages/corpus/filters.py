"""Simple tests of a document's quality."""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from pipeline.options import Options
from stages.corpus.buffers import SPACE, to_numpy, unpack
from stages.corpus.randomness import bits
from stages.corpus.shingles import Words, in_blocks, letters_of, words_of

Fraction = Annotated[float, Field(ge=0, le=1)]

GRAM = 5
USUAL = {"min_words": 5, "min_letters": 0.5, "max_word_length": 20, "max_repetition": 0.5}
REASONS = {
    "min_words": "dropped_short",
    "max_words": "dropped_long",
    "min_letters": "dropped_few_letters",
    "max_word_length": "dropped_long_words",
    "max_repetition": "dropped_repetitive",
}


class Filters(Options):
    """Each applies only if it is set; `true` sets the usual ones. A Chinese character counts as a word."""

    min_words: PositiveInt | None = None
    max_words: PositiveInt | None = None
    min_letters: Fraction | None = None
    """The share of letters among the characters that are not white space."""
    max_word_length: PositiveFloat | None = None
    """The mean number of letters in a word."""
    max_repetition: Fraction | None = None
    """The share of runs of five words that repeat an earlier one in the document."""

    @model_validator(mode="before")
    @classmethod
    def _switch(cls, options: Any) -> Any:
        return (USUAL if options else {}) if isinstance(options, bool) else options

    @model_validator(mode="after")
    def _lengths_agree(self) -> Self:
        if self.min_words and self.max_words and self.min_words > self.max_words:
            raise ValueError("`min_words` is above `max_words`, which no document can pass")
        return self

    @property
    def reasons(self) -> list[str]:
        return [REASONS[name] for name, limit in self if limit is not None]

    def failing(self, cleaned: pa.Array, dropped: np.ndarray, counts: Counter[str]) -> np.ndarray:
        """`dropped`, with the texts that fail added. Each is counted under the first filter that it fails."""
        dropped = dropped.copy()
        for start, texts in in_blocks(cleaned) if self.reasons else ():
            gone = dropped[start : start + len(texts)]
            for name, measure in self._measures(texts):
                if (limit := getattr(self, name)) is not None:
                    fails = measure < limit if name.startswith("min") else measure > limit
                    counts[REASONS[name]] += int((fails & ~gone).sum())
                    gone |= fails
        return dropped

    def _measures(self, texts: pa.Array) -> Iterator[tuple[str, np.ndarray]]:
        words = words_of(texts)
        yield "min_words", words.counts
        yield "max_words", words.counts
        if self.min_letters is not None or self.max_word_length is not None:
            letters, (data, offsets) = letters_of(texts), unpack(texts)
            blanks = np.diff(np.searchsorted(np.flatnonzero(data <= SPACE), offsets))
            yield "min_letters", letters / (to_numpy(pc.utf8_length(texts)) - blanks).clip(1)
            yield "max_word_length", letters / words.counts.clip(1)
        if self.max_repetition is not None:
            yield "max_repetition", _repetition(words)


def _repetition(words: Words) -> np.ndarray:
    grams, owners = words.grams(GRAM)
    # With its text's number as the leading bits, one sort brings each text's equal runs together.
    width = len(words.counts).bit_length()
    tagged = np.sort(owners.astype(np.uint64) << (64 - width) | bits(grams, 0) >> width)
    repeats = (tagged[1:][tagged[1:] == tagged[:-1]] >> (64 - width)).astype(np.int64)
    return np.bincount(repeats, minlength=len(words.counts)) / (words.counts - GRAM + 1).clip(1)
