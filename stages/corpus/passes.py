"""What the workers of `ingest` do: read and spill, and then write the sorted documents."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.folder import Folder
from stages.corpus import sorting
from stages.corpus.buffers import lengths_of, to_arrow, to_numpy
from stages.corpus.cleaning import clean
from stages.corpus.documents import SCHEMA, SPLITS
from stages.corpus.filters import Filters
from stages.corpus.pieces import Tally, Task
from stages.corpus.sentences import split_sentences
from stages.corpus.splits import Splitter, hash_texts, keys_of


@dataclass(frozen=True)
class Reading:
    """Cleans one task's documents, and spills those that stay."""

    strip_markup: bool
    excluded: np.ndarray
    filters: Filters
    splitter: Splitter
    work: Folder

    def __call__(self, item: tuple[int, tuple[int, Task]]) -> tuple[list[sorting.Spill], Tally, np.ndarray]:
        number, (source, task) = item
        tally, lowest = Tally(), np.zeros(0, np.uint64)

        def rows() -> Iterator[pa.RecordBatch]:
            nonlocal lowest
            for is_guessed, (raw,) in task.read_flagged_batches(tally):
                batch = self._rows(clean(raw, self.strip_markup), source, is_guessed, tally.counts)
                lowest = self.splitter.lowest(np.concatenate([lowest, to_numpy(batch["key"])]))
                if len(batch):
                    yield batch

        spills = sorting.spill(rows(), self.work, f"read-{number}")
        return spills, tally, lowest

    def _rows(self, texts: pa.Array, source: int, is_guessed: bool, counts: Counter[str]) -> pa.RecordBatch:
        keys = keys_of(texts, self.strip_markup)
        if is_guessed:  # a repeated line or paragraph may be part of one document, such as a refrain
            identities = np.full(len(keys), sorting.NO_IDENTITY, np.uint64)
        else:
            identities = keys if self.strip_markup else hash_texts(texts)
        empty = lengths_of(texts) == 0
        excluded = ~empty & (np.searchsorted(self.excluded, keys) < np.searchsorted(self.excluded, keys, "right"))
        counts.update(dropped_empty=int(empty.sum()), dropped_excluded=int(excluded.sum()))
        numbers = map(to_arrow, (keys, identities, np.full(len(keys), source, np.uint16)))
        rows = pa.RecordBatch.from_arrays([*numbers, texts], schema=sorting.ROWS)
        dropped = self.filters.failing(texts, empty | excluded, counts)
        return rows.filter(to_arrow(~dropped)) if dropped.any() else rows


def write_run(
    splitter: Splitter, work: Folder, output: Folder, item: tuple[int, tuple[sorting.Run, np.ndarray | None]]
) -> dict[str, dict]:
    """Write one run's documents, and give the index entry of each split that has any."""
    number, (run, staying) = item
    rows = run.distinct(work)
    if staying is not None:
        rows = rows.filter(to_arrow(staying))
    splits = splitter.assign(to_numpy(rows["key"]))
    parts = {}
    for code in np.flatnonzero(np.bincount(splits)):
        chosen = rows if (splits == code).all() else rows.filter(to_arrow(splits == code))
        sentences = split_sentences(chosen["text"])
        name = f"{SPLITS[code]}/{number:05}.parquet"
        with output.create(name) as file:
            table = pa.Table.from_arrays([chosen["key"], chosen["source"], sentences], schema=SCHEMA)
            pq.write_table(table, file, compression="zstd", use_dictionary=["source"], write_statistics=False)
        parts[SPLITS[code]] = {
            "file": name,
            "documents": len(chosen),
            "sentences": len(sentences.values),
            "bytes": int(lengths_of(chosen["text"]).sum()),
        }
    return parts
