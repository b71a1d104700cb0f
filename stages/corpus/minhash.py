"""Near-duplicate documents. Bands of their sketches are sorted as the corpus is, so that likely pairs meet.

A document goes if it resembles one that comes before it, by source and then by key. That needs no clusters, and leaves
no two that were found alike, in one split or across two.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from pipeline.folder import Folder
from pipeline.stage import Workers
from stages.corpus import sorting
from stages.corpus.buffers import pack, to_arrow, to_numpy, unpack
from stages.corpus.randomness import bits
from stages.corpus.shingles import in_blocks, words_of

SHINGLE = 5
BINS = 128
RECALL = 0.94
"""The least chance that a pair right at the threshold shares a band."""
NEIGHBOURS = 8
"""Among those that share a band, each is compared with the first and with this many before it."""
_EMPTY = np.iinfo(np.uint64).max


@dataclass(frozen=True)
class Survivors:
    """For each run of the corpus, which of its distinct rows stay."""

    masks: list[np.ndarray]
    work: Folder

    @property
    def dropped(self) -> int:
        return sum(int((~mask).sum()) for mask in self.masks)

    def keys(self) -> Iterator[np.ndarray]:
        for number, mask in enumerate(self.masks):
            yield np.frombuffer(self.work.read(f"keys-{number}"), np.uint64)[mask]


def survivors(runs: Sequence[sorting.Run], threshold: float, work: Folder, workers: Workers) -> Survivors:
    own = work / "bands"  # sorting names its files by pass
    masks, spills = [], []
    for rows, written in workers.map(partial(_spill_bands, threshold, work, own), list(enumerate(runs)), "sketching"):
        masks.append(np.ones(rows, bool))
        spills += written
    bands = sorting.runs(spills, own, workers) if spills else []
    for dropped in workers.map(partial(_resembling, threshold, own), bands, "comparing"):
        numbers, starts = np.unique(dropped >> 32, return_index=True)
        for number, positions in zip(numbers, np.split(dropped & 0xFFFFFFFF, starts[1:]), strict=False):
            masks[number][positions] = False
    return Survivors(masks, own)


def sketches(texts: pa.Array) -> np.ndarray:
    """[texts, BINS]. Two texts agree in a bin as often as the Jaccard similarity of their shingles.

    This is fast similarity sketching (Dahlgaard, Knudsen and Thorup 2017): each round throws every shingle into one
    bin, until none is empty. So a long text takes one hash of each shingle, where plain MinHash takes `BINS`.
    """
    shingles, owners = words_of(texts).shingles(SHINGLE)
    least = np.full((len(texts), BINS), _EMPTY)
    done = 0
    while len(shingles):
        rounds = np.arange(done, max(1, 2 * done))[:, None]
        group = max(1, (1 << 16) // len(shingles))
        for some in np.split(rounds, range(group, len(rounds), group)):
            hashes = bits(shingles, some)
            bins = (hashes & (BINS - 1)).view(np.int64) if done < BINS else some - BINS
            values = hashes >> 9 | some.astype(np.uint64) << 55  # an earlier round wins
            np.minimum.at(least.ravel(), (owners * BINS + bins).ravel(), values.ravel())
        done += len(rounds)
        unfinished = (least == _EMPTY).any(axis=1)[owners]
        shingles, owners = shingles[unfinished], owners[unfinished]
    return least


def band_width(threshold: float) -> int:
    """The widest, for the fewest chance meetings."""
    return max(width for width in range(1, BINS + 1) if 1 - (1 - threshold**width) ** (BINS // width) >= RECALL)


def _spill_bands(
    threshold: float, work: Folder, own: Folder, item: tuple[int, sorting.Run]
) -> tuple[int, list[sorting.Spill]]:
    """A row for each band of each document: the band's hash, the document's place and source, and its brief sketch."""
    number, run = item
    rows, width = run.distinct(work), band_width(threshold)
    own.write(f"keys-{number}", to_numpy(rows["key"]).tobytes())
    count = BINS // width

    def bands() -> Iterator[pa.RecordBatch]:
        for start, texts in in_blocks(rows["text"]):
            least = sketches(texts)
            worded = np.flatnonzero(least[:, 0] != _EMPTY)
            least, places = least[worded], np.repeat(start + worded, count)
            keys = bits(least[:, : count * width].reshape(-1, count, width).sum(axis=2), np.arange(count))
            # Three bits of each bin are enough to compare by, and two of those make an ASCII character.
            brief = np.repeat((least[:, ::2] & 7 | (least[:, 1::2] & 7) << 3).astype(np.uint8), count, axis=0)
            columns = keys.ravel(), (places + (number << 32)).astype(np.uint64), to_numpy(rows["source"])[places]
            packed = pack(brief.ravel(), np.arange(len(brief) + 1) * (BINS // 2))
            if len(places):
                yield pa.RecordBatch.from_arrays([*map(to_arrow, columns), packed], schema=sorting.ROWS)

    return len(rows), sorting.spill(bands(), own, f"sketch-{number}")


def _resembling(threshold: float, work: Folder, run: sorting.Run) -> np.ndarray:
    """The sorted places of the documents that resemble an earlier one with which they share a band."""
    held: list[pa.RecordBatch] = []
    dropped, size = [], 0
    for batch in run.batches(work):
        held.append(batch)
        size += len(batch) * BINS // 2
        if size > 2 * sorting.CHUNK_BYTES:  # one band, in very many documents
            places, rest = _compare(pa.concat_batches(held), threshold)
            dropped.append(places)
            held, size = [rest], 0
    return np.unique(np.concatenate([*dropped, _compare(pa.concat_batches(held), threshold)[0]]))


def _compare(rows: pa.RecordBatch, threshold: float) -> tuple[np.ndarray, pa.RecordBatch]:
    """The places of those that go, and the first few of each band that stay."""
    keys, places, sources = (to_numpy(rows[name]) for name in ("key", "identity", "source"))
    brief = unpack(rows["text"])[0].reshape(len(rows), BINS // 2)
    order = np.lexsort([places, sources, keys])
    starts = np.flatnonzero(np.append(True, keys[order][1:] != keys[order][:-1]))
    ranks = np.arange(len(rows)) - np.repeat(starts, np.diff(starts, append=len(rows)))
    needed = BINS * (threshold + (1 - threshold) / 8)  # three bits agree by chance one time in eight
    going = np.zeros(len(rows), bool)
    for back in range(NEIGHBOURS + 1):
        later = np.flatnonzero(~going & (ranks > back))
        differences = brief[order[later]] ^ brief[order[later - (back or ranks[later])]]
        going[later] = (differences & 7 == 0).sum(axis=1) + (differences < 8).sum(axis=1) >= needed
    return places[order[going]], rows.take(to_arrow(order[~going & (ranks <= NEIGHBOURS)]))
