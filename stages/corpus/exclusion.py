"""Removes from a sorted corpus the sentences that overlap held-out texts.

One pass finds the texts that occur, as the contamination check does. A second pass rewrites only the runs that hold
them. So a common phrase is removed only if it is part of a text that occurs.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.folder import Folder
from pipeline.stage import Workers
from stages.corpus import sorting
from stages.corpus.buffers import lengths_of, lists, offsets_of, pack, to_arrow, to_numpy, unpack
from stages.corpus.overlap import HeldOutShingles, match_documents
from stages.corpus.sentences import split_sentences
from stages.corpus.shingles import HashIndex
from stages.corpus.splits import Splitter


@dataclass(frozen=True)
class ExclusionResult:
    runs: list[sorting.Run]
    lowest_keys: np.ndarray
    """`Splitter.lowest` of the documents that remain."""
    counts: Counter[str]


@dataclass(frozen=True)
class _SearchResult:
    hash_indices: np.ndarray
    row_indices: np.ndarray
    """The distinct rows of the run that hold any of the hashes."""
    lowest_keys: np.ndarray


def exclude_texts(
    texts: pa.Array, runs: Sequence[sorting.Run], splitter: Splitter, work: Folder, workers: Workers
) -> ExclusionResult:
    """Return `runs` without the sentences that overlap any of `texts` that occurs in them."""
    shingles = HeldOutShingles.from_texts(texts)
    search = partial(_search_run, shingles.hashes, shingles.has_short_text, splitter, work)
    searches = list(workers.map(search, runs, "looking for held-out texts"))
    is_hash_found = np.zeros(len(shingles.hashes), bool)
    for result in searches:
        is_hash_found[result.hash_indices] = True
    is_occurring = shingles.find_occurring_texts(is_hash_found)
    is_hash_excluded = np.zeros(len(shingles.hashes), bool)
    is_hash_excluded[shingles.hash_indices[is_occurring[shingles.text_indices]]] = True

    results = [
        ExclusionResult([run], result.lowest_keys, Counter()) for run, result in zip(runs, searches, strict=True)
    ]
    items = [
        (run_index, runs[run_index], result.row_indices)
        for run_index, result in enumerate(searches)
        if is_hash_excluded[result.hash_indices].any()
    ]
    rewrite = partial(_rewrite_run, shingles.hashes[is_hash_excluded], splitter, work)
    for item, rewritten in zip(items, workers.map(rewrite, items, "excluding") if items else (), strict=True):
        results[item[0]] = rewritten
    return ExclusionResult(
        runs=[run for result in results for run in result.runs],
        lowest_keys=np.concatenate([result.lowest_keys for result in results]),
        counts=sum((result.counts for result in results), Counter[str]()),
    )


def _search_run(
    hashes: np.ndarray, has_short_text: bool, splitter: Splitter, work: Folder, run: sorting.Run
) -> _SearchResult:
    rows = run.distinct(work)
    texts = rows["text"]
    # Only short texts are compared with sentences, and splitting takes time.
    documents = split_sentences(texts) if has_short_text else lists(texts, np.ones(len(texts), np.int64))
    is_hash_found = np.zeros(len(hashes), bool)
    has_match = np.zeros(len(rows), bool)
    for matches in match_documents(HashIndex(hashes), documents):
        is_hash_found[matches.hash_indices] = True
        has_match[np.searchsorted(to_numpy(documents.offsets), matches.first_sentences, "right") - 1] = True
    hash_indices = np.flatnonzero(is_hash_found).astype(np.uint32)
    return _SearchResult(hash_indices, np.flatnonzero(has_match), splitter.lowest(to_numpy(rows["key"])))


def _rewrite_run(
    hashes: np.ndarray, splitter: Splitter, work: Folder, item: tuple[int, sorting.Run, np.ndarray]
) -> ExclusionResult:
    """Documents keep their keys, and therefore their splits."""
    run_index, run, row_indices = item
    rows = run.distinct(work)
    index = HashIndex(hashes)
    texts = rows["text"]
    original_lengths = lengths_of(texts)
    counts = Counter[str]()
    # A removal joins its neighbors, which can form a new match.
    while len(row_indices):
        trimmed, removed_counts = _remove_sentences(index, texts.take(to_arrow(row_indices)))
        counts["excluded_sentences"] += int(removed_counts.sum())
        sources = np.arange(len(texts))
        sources[row_indices] = len(texts) + np.arange(len(row_indices))
        texts = pa.concat_arrays([texts, trimmed]).take(to_arrow(sources))
        row_indices = row_indices[(removed_counts > 0) & (lengths_of(trimmed) > 0)]

    is_empty = lengths_of(texts) == 0
    counts["dropped_excluded"] = int(is_empty.sum())
    counts["trimmed_documents"] = int((~is_empty & (lengths_of(texts) < original_lengths)).sum())
    rows = rows.set_column(rows.schema.get_field_index("text"), "text", texts).filter(to_arrow(~is_empty))
    runs = [sorting.store_run(rows, work, f"excluded-{run_index}")] if len(rows) else []
    return ExclusionResult(runs, splitter.lowest(to_numpy(rows["key"])), counts)


def _remove_sentences(index: HashIndex, texts: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return `texts` without the sentences that overlap a shingle of `index`, and how many each text lost."""
    documents = split_sentences(texts)
    sentence_count = len(documents.values)
    depth_changes = np.zeros(sentence_count + 1, np.int64)
    for matches in match_documents(index, documents):
        np.add.at(depth_changes, matches.first_sentences, 1)
        np.add.at(depth_changes, matches.last_sentences + 1, -1)
    keep_mask = np.cumsum(depth_changes[:-1]) == 0

    document_offsets = to_numpy(documents.offsets)
    kept_offsets = offsets_of(keep_mask)[document_offsets]
    data, sentence_offsets = unpack(documents.values.filter(to_arrow(keep_mask)))
    trimmed = pack(data, sentence_offsets[kept_offsets])
    lost_start = ~keep_mask[document_offsets[:-1]]
    trimmed = pc.if_else(to_arrow(lost_start), pc.ascii_ltrim_whitespace(trimmed), trimmed)
    return trimmed, np.diff(document_offsets) - np.diff(kept_offsets)
