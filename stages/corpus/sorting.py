"""Sorting a corpus by key, through files. Equal texts meet, and the result owes nothing to how the input was laid out.

Each pass cuts a range of keys into `BUCKETS`, so one pass serves about 2 GB of text and two serve 500 GB.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.folder import Folder
from pipeline.stage import Workers
from stages.corpus.buffers import lengths_of, offsets_of, to_arrow, to_numpy
from stages.corpus.documents import CHUNK_BYTES

BUCKETS = 256
SPILL_BYTES = 16 << 20

ROWS = pa.schema([("key", pa.uint64()), ("identity", pa.uint64()), ("source", pa.uint16()), ("text", pa.string())])
"""Rows with the same `identity` are duplicates. It equals `key` only with `strip_markup`."""
NO_IDENTITY = 0
"""The `identity` of a row that is never a duplicate."""


@dataclass(frozen=True)
class Spill:
    """A file with one record batch for each bucket."""

    name: str
    offsets: np.ndarray
    text_bytes: np.ndarray


@dataclass(frozen=True)
class Run:
    """All the rows of a range of keys: a stretch of bytes in each of some spills."""

    names: list[str]
    stretches: np.ndarray  # [spills, 2]

    def batches(self, work: Folder) -> Iterator[pa.RecordBatch]:
        for name, (start, end) in zip(self.names, self.stretches.tolist(), strict=True):
            with work.open(name) as file:
                file.seek(start)
                messages = pa.ipc.MessageReader.open_stream(file.read_buffer(end - start))
            for message in messages:
                yield pa.ipc.read_record_batch(message, ROWS)

    def distinct(self, work: Folder) -> pa.RecordBatch:
        """In order of key, each text once."""
        held: list[pa.RecordBatch] = []
        size = 0
        for batch in self.batches(work):
            held.append(batch)
            size += batch["text"].buffers()[2].size
            if size > 2 * CHUNK_BYTES:  # one text, very many times
                held, size = [_distinct(pa.concat_batches(held))], 0
        return _distinct(pa.concat_batches(held))


def _distinct(rows: pa.RecordBatch) -> pa.RecordBatch:
    order = to_numpy(pc.sort_indices(rows, [(name, "ascending") for name in ROWS.names]))
    identities = to_numpy(rows["identity"])[order]
    keep_mask = np.append(True, identities[1:] != identities[:-1]) | (identities == NO_IDENTITY)
    return rows.take(to_arrow(order[keep_mask]))


def spill(batches: Iterable[pa.RecordBatch], work: Folder, name: str, depth: int = 0) -> list[Spill]:
    """Write `batches` in buckets by the `depth`th digit of their keys."""
    spills: list[Spill] = []
    held, size = [], 0
    for batch in batches:
        held.append(batch)
        size += batch.nbytes
        if size > SPILL_BYTES:
            spills.append(_write(held, work, f"{name}-{len(spills)}", depth))
            held, size = [], 0
    if size:
        spills.append(_write(held, work, f"{name}-{len(spills)}", depth))
    return spills


def _write(batches: list[pa.RecordBatch], work: Folder, name: str, depth: int) -> Spill:
    rows = pa.concat_batches(batches)
    batches.clear()
    buckets = (to_numpy(rows["key"]) >> (56 - 8 * depth)).astype(np.uint8)
    order = to_arrow(np.argsort(buckets, kind="stable"))
    edges = offsets_of(np.bincount(buckets, minlength=BUCKETS))
    sizes = np.zeros(BUCKETS, np.int64)
    with work.create(name) as file:
        for bucket in np.flatnonzero(np.diff(edges)):
            sizes[bucket] = file.write(rows.take(order[edges[bucket] : edges[bucket + 1]]).serialize())
    return Spill(name, offsets_of(sizes), np.bincount(buckets, lengths_of(rows["text"]), BUCKETS).astype(np.int64))


def store_run(rows: pa.RecordBatch, work: Folder, name: str) -> Run:
    """Write `rows`, which hold a whole range of keys, as a run of one file."""
    with work.create(name) as file:
        byte_count = file.write(rows.serialize())
    return Run([name], np.array([[0, byte_count]]))


def runs(spills: Sequence[Spill], work: Folder, workers: Workers) -> list[Run]:
    """Ranges of keys in order, each with at most `CHUNK_BYTES` of text unless it is all one document."""
    finished: dict[tuple[int, ...], Run] = {}
    ranges: dict[tuple[int, ...], list[Spill]] = {(): list(spills)}  # by the leading digits of their keys
    while ranges:
        too_large = []
        for digits, group in ranges.items():
            sizes = np.sum([each.text_bytes for each in group], axis=0)
            divisible = len(digits) < 7 and (not digits or np.count_nonzero(sizes) > 1)
            for first, end in _spans(sizes):
                if divisible and sizes[first:end].sum() > CHUNK_BYTES:
                    too_large += [((*digits, first), share) for share in _shares(_run(group, first, end))]
                else:
                    finished[(*digits, first)] = _run(group, first, end)
        ranges = {}
        if too_large:
            outcomes = workers.map(partial(_spill_again, work), list(enumerate(too_large)), "sorting")
            for (digits, _), smaller in zip(too_large, outcomes, strict=True):
                ranges.setdefault(digits, []).extend(smaller)
    return [finished[digits] for digits in sorted(finished)]


def _spans(sizes: np.ndarray) -> Iterator[tuple[int, int]]:
    """Neighbouring buckets together, in near-equal spans."""
    target = sizes.sum() / -(-sizes.sum() // CHUNK_BYTES)
    first = total = 0
    for bucket, size in enumerate(sizes.tolist()):
        if size and total and (total >= target or total + size > CHUNK_BYTES):
            yield first, bucket
            total = 0
        if not total:
            first = bucket
        total += size
    yield first, BUCKETS


def _run(spills: Sequence[Spill], first: int, end: int) -> Run:
    present = [each for each in spills if each.offsets[end] > each.offsets[first]]
    stretches = [(each.offsets[first], each.offsets[end]) for each in present]
    return Run([each.name for each in present], np.array(stretches))


def _shares(run: Run) -> list[Run]:
    """`run` cut into tasks."""
    tasks = np.cumsum(np.diff(run.stretches)) // (4 * SPILL_BYTES)
    edges = [*np.flatnonzero(np.diff(tasks, prepend=-1)), len(tasks)]
    return [Run(run.names[first:end], run.stretches[first:end]) for first, end in pairwise(edges)]


def _spill_again(work: Folder, task: tuple[int, tuple[tuple[int, ...], Run]]) -> list[Spill]:
    number, (digits, run) = task
    return spill(run.batches(work), work, f"pass-{len(digits)}-{number}", len(digits))
