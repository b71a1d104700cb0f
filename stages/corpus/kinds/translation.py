"""A text and its translation: two columns of a table, or the same line of two files."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pipeline.errors import UserError
from pipeline.folder import Folder
from pipeline.stage import SourceFile
from stages.corpus.buffers import encoded, lengths_of, offsets_of
from stages.corpus.cleaning import clean
from stages.corpus.documents import CHUNK_BYTES, INDEX, SCHEMA
from stages.corpus.kinds.kind import Kind, shortened
from stages.corpus.pieces import Tally, Task, is_small
from stages.corpus.records import Record, chosen
from stages.corpus.sources import LabelledSource
from stages.corpus.streams import Stream


class Translation(Kind):
    """With line-aligned files, `files` are the sources and then their targets."""

    options = ("text", "label", "target")

    def plan(self, source: LabelledSource, files: Sequence[SourceFile]) -> list[Task]:
        if not source.target:
            return super().plan(source, files)
        streams = [Stream(source, file, is_parallel=True) for file in files]
        return [Task(streams[number :: len(files) // 2]) for number in range(len(files) // 2)]

    def glance(self, source: LabelledSource, files: Sequence[SourceFile]) -> None:
        if not source.target:
            super().glance(source, files)
        elif is_small(files):
            for task in self.plan(source, files):
                list(self.read(task, Tally()))

    def read(self, task: Task, tally: Tally) -> Iterator[pa.RecordBatch]:
        source = task.streams[0].source
        assert isinstance(source, LabelledSource)
        if not source.target:
            return super().read(task, tally)
        return (self.rows(records, source) for records in chosen(_aligned(source, *task.streams), tally))

    def rows(self, records: list[Record], source: LabelledSource) -> pa.RecordBatch:
        texts, targets = (encoded([record.text(*field) for record in records]) for field in source.fields())
        return self.with_texts([texts], clean(targets, False))

    def labelled(self, rows: pa.RecordBatch) -> np.ndarray:
        return lengths_of(rows["label"]) > 0

    def store(self, splits: Mapping[str, pa.RecordBatch], folder: Folder) -> None:
        """As a corpus too, each of whose documents is a source and its target."""
        index: dict[str, list[dict[str, Any]]] = {}
        for split, rows in splits.items():
            sizes = lengths_of(rows["text"]) + lengths_of(rows["label"])
            parts = offsets_of(sizes)[:-1] // CHUNK_BYTES
            for number in np.unique(parts):
                start, stop = np.searchsorted(parts, [number, number + 1]).tolist()
                own, name = rows.slice(start, stop - start), f"{split}/{number:05}.parquet"
                sides = pa.concat_arrays([own["text"], own["label"]]).take(
                    np.arange(2 * len(own)).reshape(2, -1).T.ravel()
                )
                pairs = pa.ListArray.from_arrays(np.arange(0, len(sides) + 1, 2, dtype=np.int32), sides)
                with folder.create(name) as file:
                    documents = pa.table([own["key"], np.zeros(len(own), np.uint16), pairs], schema=SCHEMA)
                    pq.write_table(documents, file, compression="zstd")
                entry = {"file": name, "documents": len(own), "bytes": int(sizes[start:stop].sum())}
                index.setdefault(split, []).append(entry)
        folder.write_json(INDEX, index)

    def summary(self, rows: pa.Table, labels: Sequence[str]) -> str:
        source, target = (pc.mean(pc.utf8_length(rows[side])).as_py() for side in ("text", "label"))
        return f"{len(rows):,} pairs, of {source:.0f} and {target:.0f} characters on average"

    def shown(self, row: dict[str, Any]) -> Mapping[str, str]:
        return {"source": shortened(row["text"]), "target": shortened(row["label"])}


def _aligned(source: LabelledSource, first: Stream, second: Stream) -> Iterator[Record]:
    """A file ends at its last line that is not blank."""
    counts, pairs = [0, 0], zip_longest(first.lines(), second.lines(), fillvalue=(0, ""))
    for number, ((_, text), (_, target)) in enumerate(pairs, source.skip_lines):
        counts = [number + 1 if line.strip() else count for count, line in zip(counts, (text, target), strict=True)]
        if number + 1 in counts:
            yield Record(first, number, {source.text[0]: text, source.label: target})
    if counts[0] != counts[1]:
        raise UserError(
            f"{first.file.name} has {counts[0]:,} lines and {second.file.name} has {counts[1]:,}. "
            "Each line of one must translate the same line of the other."
        )
