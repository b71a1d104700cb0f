"""Counts a corpus's words on the workers. The driver holds each distinct word once for each split and source."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import Regex, pre_tokenizers

from pipeline.stage import Workers
from stages.corpus.buffers import to_arrow, to_numpy
from stages.corpus.documents import SPLITS, Chunk, Corpus
from stages.tokenization.arrays import sizes_of, texts_of
from stages.tokenization.kinds import GPT2_WORD, word_splitter
from stages.tokenization.reading import plain_words
from stages.tokenization.units import Text, chinese_cuts, cut
from stages.tokenization.vocabulary import Vocabulary

CLAUSE_CHUNKS = 4
"""To unigram and bpe a Chinese clause is one word, and most are new. So only this many chunks of a split count whole
clauses; the rest count rjieba's words, which repeat."""


@dataclass(frozen=True)
class WordCounts:
    words: pa.Array
    counts: np.ndarray

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, chosen: np.ndarray | slice) -> WordCounts:
        """Always a copy: a slice of an Arrow array would be pickled with all the rest."""
        indices = np.arange(len(self))[chosen]
        return WordCounts(self.words.take(to_arrow(indices)), self.counts[indices])

    def commonest_first(self) -> WordCounts:
        """By count, then text."""
        table = pa.table({"count": to_arrow(self.counts), "word": self.words})
        return self[to_numpy(pc.sort_indices(table, [("count", "descending"), ("word", "ascending")]))]


def add_up(parts: Sequence[WordCounts]) -> WordCounts:
    words = pa.concat_arrays([part.words for part in parts]).dictionary_encode()
    counts = np.bincount(to_numpy(words.indices), np.concatenate([part.counts for part in parts]))
    return WordCounts(words.dictionary, counts.astype(np.int64))


def count_words(corpus: Corpus, blank: Vocabulary, workers: Workers) -> dict[tuple[str, int], WordCounts]:
    """By split and source, the normalised words that a vocabulary built like `blank` finds."""
    tasks = []
    for split in SPLITS:
        chunks = corpus.chunks(split)
        sampled = np.linspace(0, len(chunks) - 1, CLAUSE_CHUNKS).round()
        tasks += [(chunk, chunk.index in sampled) for chunk in chunks]
    tallies: dict[tuple[str, int], list[WordCounts]] = defaultdict(list)
    for found in workers.map(partial(_count_chunk, blank), tasks, "counting words"):
        for key, counts in found.items():
            parts = tallies[key]
            parts.append(counts)
            # Waiting until the new parts outweigh the total keeps the work linear.
            if sum(map(len, parts)) > 3 * len(parts[0]):
                parts[:] = [add_up(parts)]
    return {key: add_up(parts) for key, parts in tallies.items()}


def _count_chunk(blank: Vocabulary, task: tuple[Chunk, bool]) -> dict[tuple[str, int], WordCounts]:
    chunk, whole_clauses = task
    table = chunk.read()
    sources = to_numpy(table["source"].combine_chunks())
    found = {}
    for source in np.unique(sources).tolist():
        documents = table if (sources == source).all() else table.filter(to_arrow(sources == source))
        text = Text.of(pc.list_flatten(documents["sentences"]))
        if blank.kind in ("word", "wordpiece"):
            units = cut(text, chinese_cuts(text, blank))
        else:
            units = cut(text, np.zeros(0, np.int64) if whole_clauses else text.han_word_starts)
        found[chunk.split, source] = _words_in(WordCounts(units.distinct, np.bincount(units.indices)), blank)
    return found


def _words_in(units: WordCounts, blank: Vocabulary) -> WordCounts:
    is_plain, words = plain_words(units.words, blank)
    others = units[~is_plain]
    texts = others.words.to_pylist()
    if normalizer := blank.tokenizer.normalizer:
        texts = map(normalizer.normalize_str, texts)
    steps = (
        [pre_tokenizers.Split(Regex(GPT2_WORD), "isolated")] if blank.splitter == "gpt2" else word_splitter(blank.kind)
    )
    found = list(map(pre_tokenizers.Sequence(steps).pre_tokenize_str, texts))
    more = texts_of([word for word, _ in chain.from_iterable(found)])
    plain = WordCounts(words, units.counts[is_plain])
    return add_up([plain, WordCounts(more, np.repeat(others.counts, sizes_of(found)))])
