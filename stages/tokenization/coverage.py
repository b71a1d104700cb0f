"""How well a vocabulary covers a corpus, worked out from the word counts with no second reading of the text."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from pipeline.stage import Workers
from stages.tokenization.counting import WordCounts, add_up
from stages.tokenization.reading import read_words
from stages.tokenization.vocabulary import Vocabulary

_WORDS_PER_TASK = 100_000


@dataclass(frozen=True)
class Usage:
    """What a vocabulary makes of some text."""

    words: int
    token_counts: np.ndarray
    """By id."""
    unknown: WordCounts
    """The words that hold an UNK."""

    def __add__(self, other: Usage) -> Usage:
        unknown = add_up([self.unknown, other.unknown])
        return Usage(self.words + other.words, self.token_counts + other.token_counts, unknown)


def measure_usage(
    vocabulary: Vocabulary, counts: Mapping[tuple[str, int], WordCounts], workers: Workers
) -> dict[tuple[str, int], Usage]:
    tasks = [
        (key, words[start : start + _WORDS_PER_TASK])
        for key, words in counts.items()
        for start in range(0, len(words), _WORDS_PER_TASK)
    ]
    outcomes = workers.map(partial(_usage, vocabulary), [words for _, words in tasks], "measuring coverage")
    usage: dict[tuple[str, int], Usage] = {}
    for (key, _), found in zip(tasks, outcomes, strict=True):
        usage[key] = usage[key] + found if key in usage else found
    return usage


def _usage(vocabulary: Vocabulary, words: WordCounts) -> Usage:
    read = read_words(vocabulary, words.words)
    token_counts = np.bincount(read.ids, words.counts[read.owners], vocabulary.size).astype(np.int64)
    return Usage(int(words.counts.sum()), token_counts, words[np.unique(read.owners[read.ids == vocabulary.unk])])
