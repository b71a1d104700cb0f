"""What `dataset` asks of each task."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.folder import Folder
from pipeline.stage import SourceFile
from stages.corpus.buffers import join_texts, to_arrow
from stages.corpus.cleaning import clean
from stages.corpus.pieces import GLANCED_FILES, Tally, Task, is_small, plan
from stages.corpus.records import Record, chosen, table_records
from stages.corpus.sources import LabelledSource
from stages.corpus.splits import keys_of
from stages.corpus.streams import Stream

if TYPE_CHECKING:
    from rich.text import Text

TABLES = ("csv", "tsv", "jsonl", "parquet")
SHOWN_CHARACTERS = 600


@dataclass(frozen=True)
class Kind:
    """Turns files into stored rows, of which the first column is `key`. Most need only `records` and `rows`."""

    formats: ClassVar[tuple[str, ...]] = TABLES
    options: ClassVar[tuple[str, ...]] = ("text", "label")
    """Those of `text`, `label`, `target`, `decimal`, `rename_labels` and `strip_markup` that the task takes."""
    text_columns: ClassVar[tuple[int, ...]] = (1,)
    """How many columns `text` may name."""
    trains: ClassVar[bool] = True
    """If not, a lone file is the test split."""

    strip_markup: bool
    rename_labels: Mapping[str, str]

    def plan(self, source: LabelledSource, files: Sequence[SourceFile]) -> list[Task]:
        return plan(source, files, ranges=False)

    def glance(self, source: LabelledSource, files: Sequence[SourceFile]) -> None:
        tally = Tally()
        for file in files[:GLANCED_FILES]:
            for _ in self.read(Task([Stream(source, file)]), tally):
                if not is_small(files):
                    break
        if is_small(files):
            tally.require_rows(source, files)

    def read(self, task: Task, tally: Tally) -> Iterator[pa.RecordBatch]:
        for stream in task.streams:
            assert isinstance(stream.source, LabelledSource)
            for records in chosen(self.records(stream, tally), tally):
                yield self.rows(records, stream.source)

    def records(self, stream: Stream, tally: Tally) -> Iterator[Record]:
        return table_records(stream, tally)

    def rows(self, records: list[Record], source: LabelledSource) -> pa.RecordBatch:
        raise NotImplementedError

    def labelled(self, rows: pa.RecordBatch) -> np.ndarray:
        return np.ones(len(rows), bool)

    def find_summary_rows(self, rows: pa.RecordBatch) -> np.ndarray:
        """Return a mask of the rows that are a table's totals."""
        return np.zeros(len(rows), bool)

    def find_placeholder_rows(self, splits: Mapping[str, pa.RecordBatch]) -> dict[str, np.ndarray]:
        """Return for each split a mask of the rows whose label stands for no label."""
        return {split: np.zeros(len(rows), bool) for split, rows in splits.items()}

    def labels(self, splits: Mapping[str, pa.RecordBatch]) -> tuple[list[str], list[str]]:
        """The dataset's labels, and notes on them."""
        return [], []

    def counts(self, rows: pa.RecordBatch) -> dict[str, int]:
        """What is counted in each split, beside its rows."""
        return {}

    def store(self, splits: Mapping[str, pa.RecordBatch], folder: Folder) -> None:
        """Write whatever else the artifact holds."""

    def summary(self, rows: pa.Table, labels: Sequence[str]) -> str:
        raise NotImplementedError

    def shown(self, row: dict[str, Any]) -> Mapping[str, str | Text]:
        """A row's cells for `inspect`, by heading."""
        return {name: shortened(str(row[name])) for name in ("label", "text", "text_pair") if name in row}

    def with_texts(self, raw: Sequence[pa.Array], labels: pa.Array) -> pa.RecordBatch:
        """Rows of one text or a pair."""
        texts = [clean(half, self.strip_markup) for half in raw]
        if len(texts) == 1:
            keys = keys_of(texts[0], self.strip_markup)
        else:
            stripped = texts if self.strip_markup else [clean(half, strip_markup=True) for half in texts]
            keys = keys_of(join_texts(stripped), stripped=True)
        names = ["key", *("text", "text_pair")[: len(texts)], "label"]
        return pa.RecordBatch.from_arrays([to_arrow(keys), *texts, labels], names)


def keyed(texts: pa.Array, **columns: pa.Array) -> pa.RecordBatch:
    """`columns`, under the keys that a corpus would give `texts`."""
    keys = to_arrow(keys_of(clean(texts, False), False))
    return pa.RecordBatch.from_arrays([keys, *columns.values()], ["key", *columns])


def shortened(text: str) -> str:
    return text[:SHOWN_CHARACTERS] + "..." * (len(text) > SHOWN_CHARACTERS)


def tallied(values: pa.Array | pa.ChunkedArray, order: Sequence[str] = ()) -> str:
    counts = {each["values"]: each["counts"] for each in pc.value_counts(values).to_pylist()}
    return ", ".join(f"{value} ({counts.get(value, 0):,})" for value in order or counts)
