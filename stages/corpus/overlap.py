"""Which held-out texts a model may have met in its pretraining corpus."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.stage import Workers
from stages.corpus.buffers import to_numpy, unpack
from stages.corpus.cleaning import BREAK_HINTS, clean, rewrite_rows
from stages.corpus.documents import Chunk, Corpus
from stages.corpus.shingles import HashIndex, Words, blocks, in_blocks, words_of

GRAM = 8
TREEBANK = r"(?i) (n['’]t\b)|-[lr][rsc]b-"
"""`do n't` and `-LRB-`: where tokenisers change more than the spaces around punctuation."""
NEEDS_REWRITE = rf"(?i)[<&{BREAK_HINTS}]| n['’]t|-[lr][rsc]b-"


@dataclass(frozen=True)
class HeldOutShingles:
    """The runs of `GRAM` words of some texts. A shorter text is one shingle."""

    hashes: np.ndarray
    """Sorted and distinct."""
    hash_indices: np.ndarray
    """For each shingle, its index in `hashes`."""
    text_indices: np.ndarray
    """For each shingle, the index of its text."""
    text_count: int
    has_short_text: bool

    @classmethod
    def from_texts(cls, texts: pa.Array) -> Self:
        shingles = [np.zeros(0, np.uint64)]
        text_indices = [np.zeros(0, np.int64)]
        has_short_text = False
        for start, block in in_blocks(normalize_for_comparison(clean(texts, strip_markup=True))) if len(texts) else ():
            words = words_of(block)
            has_short_text |= bool((words.counts < GRAM).any())
            block_shingles, block_indices = words.shingles(GRAM)
            shingles.append(block_shingles)
            text_indices.append(start + block_indices)
        hashes, hash_indices = np.unique(np.concatenate(shingles), return_inverse=True)
        return cls(hashes, hash_indices, np.concatenate(text_indices), len(texts), has_short_text)

    def find_occurring_texts(self, is_hash_found: np.ndarray) -> np.ndarray:
        """Return a mask of the texts with more than half of their shingles among `hashes[is_hash_found]`."""
        found_counts = np.bincount(self.text_indices[is_hash_found[self.hash_indices]], minlength=self.text_count)
        return 2 * found_counts > np.bincount(self.text_indices, minlength=self.text_count)


class Matches(NamedTuple):
    """Shingles found in documents, each with the range of sentences that it overlaps."""

    hash_indices: np.ndarray
    first_sentences: np.ndarray
    last_sentences: np.ndarray


def occurring(texts: pa.Array, corpora: Sequence[Corpus], workers: Workers) -> np.ndarray:
    """Whether each text occurs in the training split of the corpora.

    It does if more than half of its runs of `GRAM` words are there. A shorter text must be a whole sentence or a whole
    document, since a few words turn up inside any large corpus by chance.
    """
    texts = texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts
    shingles = HeldOutShingles.from_texts(texts)
    is_hash_found = np.zeros(len(shingles.hashes), bool)
    chunks = [chunk for corpus in corpora for chunk in corpus.chunks("train")] if len(shingles.hashes) else []
    for hash_indices in workers.map(partial(_search_chunk, shingles.hashes), chunks, "looking for held-out texts"):
        is_hash_found[hash_indices] = True
    return shingles.find_occurring_texts(is_hash_found)


def normalize_for_comparison(cleaned: pa.Array) -> pa.Array:
    """Remove markup and undo Treebank tokenization. It compiles patterns, so call it on large arrays."""

    def rewrite(selected: pa.Array) -> pa.Array:
        return pc.replace_substring_regex(clean(selected, strip_markup=True), TREEBANK, r"\1")

    return rewrite_rows(cleaned, to_numpy(pc.match_substring_regex(cleaned, NEEDS_REWRITE)), rewrite)


def match_documents(index: HashIndex, documents: pa.ListArray) -> Iterator[Matches]:
    """Find the shingles of `index` in lists of sentences. Sentence indices refer to `documents.values`."""
    sentences = normalize_for_comparison(documents.values)
    document_offsets = to_numpy(documents.offsets)
    for start, end in blocks(np.diff(unpack(sentences)[1][document_offsets])):
        first_sentence = document_offsets[start]
        by_sentence = words_of(sentences[first_sentence : document_offsets[end]])
        word_offsets = by_sentence.offsets[document_offsets[start : end + 1] - first_sentence]
        for hash_indices, first_words, last_words in _match_words(index, by_sentence, word_offsets):
            firsts = np.searchsorted(by_sentence.offsets, first_words, "right") - 1
            lasts = np.searchsorted(by_sentence.offsets, last_words, "right") - 1
            yield Matches(hash_indices, first_sentence + firsts, first_sentence + lasts)


def _match_words(index: HashIndex, by_sentence: Words, word_offsets: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield hash indices with their first and last word indices. `word_offsets` are the document boundaries."""
    first_words, hash_indices = index.find_matches(by_sentence.hash_windows(GRAM))
    in_one_document = first_words + GRAM <= word_offsets[np.searchsorted(word_offsets, first_words, "right")]
    yield hash_indices[in_one_document], first_words[in_one_document], first_words[in_one_document] + GRAM - 1

    for words in (by_sentence, Words(by_sentence.hashes, word_offsets)):
        short_hashes, text_indices = words.short(GRAM)
        matching, hash_indices = index.find_matches(short_hashes)
        yield hash_indices, words.offsets[text_indices[matching]], words.offsets[text_indices[matching] + 1] - 1


def _search_chunk(hashes: np.ndarray, chunk: Chunk) -> np.ndarray:
    """Return the indices of the `hashes` that occur in `chunk`."""
    is_found = np.zeros(len(hashes), bool)
    for matches in match_documents(HashIndex(hashes), chunk.read()["sentences"].combine_chunks()):
        is_found[matches.hash_indices] = True
    return np.flatnonzero(is_found).astype(np.uint32)
