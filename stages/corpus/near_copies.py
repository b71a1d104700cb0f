"""Finds the texts of a dataset that lie inside another text, or are near-copies of one.

Texts are ranked, and a link only leads to a text of a higher rank, so links form no cycle. Connected components would
not do: a phrase such as "good" is inside thousands of unrelated texts, and would join them all.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stages.corpus.buffers import offsets_of, to_numpy
from stages.corpus.overlap import normalize_for_comparison
from stages.corpus.randomness import bits
from stages.corpus.shingles import HashIndex, Words, blocks, in_blocks, words_of

SHINGLE_WORDS = 5
MAX_CANDIDATES = 32
"""How many texts are tested as containers of one text, which keeps the time linear."""
SLICE_BYTES = 8 << 20


class Links(NamedTuple):
    """Each text of `copies` is inside, or a near-copy of, the text at the same index of `originals`."""

    copies: np.ndarray
    originals: np.ndarray

    @classmethod
    def concatenate(cls, parts: Sequence[Links]) -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


class _Occurrences(NamedTuple):
    """Hashes with the index of the text that holds each, in the order of the texts and their words."""

    hashes: np.ndarray
    text_indices: np.ndarray


@dataclass(frozen=True)
class CopyIndex:
    """The word sequences that occur more than once in some texts."""

    word_counts: np.ndarray
    repeated_shingles: _Occurrences
    short_texts: _Occurrences
    """The texts of fewer than `SHINGLE_WORDS` words."""
    short_matches: _Occurrences
    """Where the words of `short_texts` occur in any text."""

    @classmethod
    def from_texts(cls, texts: pa.Array) -> Self:
        """Words are hashed twice, so that only one hash for each word is held at a time."""
        shingles = []
        short_texts = []
        word_counts = []
        for start, words in _iterate_words(texts):
            shingles.append(words.grams(SHINGLE_WORDS)[0])
            hashes, text_indices = words.short(SHINGLE_WORDS)
            short_texts.append((hashes, start + text_indices))
            word_counts.append(words.counts)
        sorted_shingles = np.concatenate(shingles)
        shingles.clear()
        sorted_shingles.sort()
        repeated_index = HashIndex(np.unique(sorted_shingles[1:][sorted_shingles[1:] == sorted_shingles[:-1]]))
        del sorted_shingles
        short = _concatenate(short_texts)
        short_index = HashIndex(np.unique(short.hashes))

        repeated = []
        short_matches = []
        for start, words in _iterate_words(texts):
            repeated.append(_match_grams(repeated_index, words, SHINGLE_WORDS, start))
            if len(short.hashes):
                short_matches += [_match_grams(short_index, words, size, start) for size in range(1, SHINGLE_WORDS)]
        return cls(np.concatenate(word_counts), _concatenate(repeated), short, _concatenate(short_matches))

    def find_links(self, priorities: np.ndarray) -> Links:
        """Link texts to texts that come before them: by `priorities` (lowest first), then length, then index."""
        ranks = np.argsort(np.lexsort([-self.word_counts, priorities]))
        shingles = _Postings.from_occurrences(self.repeated_shingles, ranks)
        parts = [self._link_short_texts(ranks), self._link_contained(shingles), self._link_near_copies(shingles)]
        copies, originals = Links.concatenate(parts)
        is_valid = ranks[originals] < ranks[copies]
        return Links(copies[is_valid], originals[is_valid])

    def _link_short_texts(self, ranks: np.ndarray) -> Links:
        """Link each short text to all that contain it, and to it those of which it is more than half.

        Of the short texts with the same words, one represents the others, which are linked to it alone.
        """
        order = np.lexsort([ranks[self.short_texts.text_indices], self.short_texts.hashes])
        hashes, first_indices, groups = np.unique(
            self.short_texts.hashes[order], return_index=True, return_inverse=True
        )
        text_indices = self.short_texts.text_indices[order]
        representatives = text_indices[first_indices]
        contained = representatives[np.searchsorted(hashes, self.short_matches.hashes)]
        containers = self.short_matches.text_indices
        is_majority = 2 * self.word_counts[contained] > self.word_counts[containers]
        return Links(
            np.concatenate([contained, containers[is_majority], text_indices]),
            np.concatenate([containers, contained[is_majority], representatives[groups]]),
        )

    def _link_contained(self, postings: _Postings) -> Links:
        """Link each text to those that contain it. The candidates are the texts that hold its rarest shingle."""
        hashes, text_indices = self.repeated_shingles
        repeated_counts = np.bincount(text_indices, minlength=len(self.word_counts))
        offsets = offsets_of(repeated_counts)
        is_all_repeated = repeated_counts == self._count_shingles()
        eligible = np.flatnonzero(is_all_repeated[text_indices])
        by_rarity = eligible[np.lexsort([postings.frequencies[eligible], text_indices[eligible]])]
        anchors = by_rarity[np.diff(text_indices[by_rarity], prepend=-1) > 0]

        checksums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(bits(hashes, 0))])
        links = []
        for candidate_index in range(MAX_CANDIDATES):
            anchors = anchors[postings.frequencies[anchors] > candidate_index]
            candidates = postings.order[postings.starts[anchors] + candidate_index]
            copies = text_indices[anchors]
            originals = text_indices[candidates]
            starts = candidates - (anchors - offsets[copies])
            ends = starts + repeated_counts[copies]
            fits = (starts >= offsets[originals]) & (ends <= offsets[originals + 1])
            actual = checksums.take(ends, mode="clip") - checksums.take(starts, mode="clip")
            is_contained = fits & (actual == checksums[offsets[copies + 1]] - checksums[offsets[copies]])
            links.append(Links(copies[is_contained], originals[is_contained]))
            if not len(anchors):
                break
        return Links.concatenate(links)

    def _link_near_copies(self, postings: _Postings) -> Links:
        """Link each text to the one that is the first, in rank, to hold more than half of its shingles."""
        text_count = len(self.word_counts)
        text_indices = self.repeated_shingles.text_indices
        # A template that many rows share would link them all, and leave nothing to hold out.
        is_specific = postings.frequencies <= max(text_count // 50, min(text_count // 4, 32), 4)
        owners = text_indices[postings.order[postings.starts[is_specific]]]
        pairs, shared_counts = np.unique(text_indices[is_specific] * text_count + owners, return_counts=True)
        copies, originals = np.divmod(pairs, text_count)
        is_majority = 2 * shared_counts > self._count_shingles()[copies]
        return Links(copies[is_majority], originals[is_majority])

    def _count_shingles(self) -> np.ndarray:
        return self.word_counts - SHINGLE_WORDS + 1


@dataclass(frozen=True)
class _Postings:
    """Occurrences grouped by hash. The arrays other than `order` have one entry for each occurrence."""

    order: np.ndarray
    """Sorts the occurrences by hash, then by the rank of their text."""
    starts: np.ndarray
    """Where the group of the occurrence's hash starts in `order`."""
    frequencies: np.ndarray

    @classmethod
    def from_occurrences(cls, occurrences: _Occurrences, ranks: np.ndarray) -> Self:
        order = np.lexsort([ranks[occurrences.text_indices], occurrences.hashes])
        _, group_starts, group_sizes = np.unique(occurrences.hashes[order], return_index=True, return_counts=True)
        groups = np.empty(len(order), np.int64)
        groups[order] = np.repeat(np.arange(len(group_sizes)), group_sizes)
        return cls(order, group_starts[groups], group_sizes[groups])


def propagate_splits(splits: np.ndarray, links: Links) -> np.ndarray:
    """Return `splits` with no text in a later split (train, validation, test) than any of its originals."""
    splits = splits.copy()
    while (is_behind := splits[links.originals] < splits[links.copies]).any():
        np.minimum.at(splits, links.copies[is_behind], splits[links.originals[is_behind]])
    return splits


def _iterate_words(texts: pa.Array) -> Iterator[tuple[int, Words]]:
    for slice_start, slice_end in blocks(to_numpy(pc.binary_length(texts)), SLICE_BYTES):
        text_slice = pa.concat_arrays([texts[slice_start:slice_end]]).cast(pa.string())  # offsets from 0
        for block_start, block in in_blocks(normalize_for_comparison(text_slice)):
            yield slice_start + block_start, words_of(block)


def _match_grams(index: HashIndex, words: Words, size: int, first_text_index: int) -> tuple[np.ndarray, np.ndarray]:
    hashes, text_indices = words.grams(size)
    matching, _ = index.find_matches(hashes)
    return hashes[matching], first_text_index + text_indices[matching]


def _concatenate(parts: list[tuple[np.ndarray, np.ndarray]]) -> _Occurrences:
    empty = (np.zeros(0, np.uint64), np.zeros(0, np.int64))
    return _Occurrences(*map(np.concatenate, zip(empty, *parts, strict=True)))
