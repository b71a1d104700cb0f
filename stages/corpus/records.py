"""Rows one at a time, with their place in the file: for data that is more than columns of text."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from pipeline.errors import UserError
from stages.corpus.buffers import encoded, to_numpy
from stages.corpus.delimited import delimited_rows
from stages.corpus.pieces import Tally, passing
from stages.corpus.readers import Reader, json_rows, parquet_batches
from stages.corpus.sources import as_text, find_column, matches
from stages.corpus.streams import Stream, too_large

BATCH_ROWS = 2048


@dataclass(frozen=True, slots=True)
class Record:
    stream: Stream
    at: int | str
    """The number of lines above it, or a description where lines say nothing."""
    fields: Mapping[str, Any]

    @property
    def place(self) -> str:
        return self.stream.place(self.at) if isinstance(self.at, int) else f"{self.stream.file.name}, {self.at}"

    def has(self, name: str) -> bool:
        return name in self.fields or bool(matches(name, list(self.fields)))

    def get(self, option: str, name: str) -> Any:
        if name not in self.fields:
            names = list(self.fields)
            name = names[find_column(option, name, names, self.place)]
        return self.fields[name]

    def text(self, option: str, name: str) -> str:
        value = as_text(self.get(option, name))
        if not isinstance(value, str | None):
            raise UserError(f"{self.place}: {name!r} is not text. Set `{option}` to a field that is.")
        return value or ""

    def optional(self, option: str, name: str) -> str:
        return self.text(option, name) if self.has(name) else ""


def table_records(stream: Stream, tally: Tally) -> Iterator[Record]:
    """Of CSV, TSV, JSON Lines or Parquet."""
    reader = Reader.of(stream, "line")
    if reader.layout:
        wanted = list(zip(stream.source.wanted(), reader.layout.positions, strict=True))
        for line, row in delimited_rows(stream, reader.layout, tally.repairs):
            yield Record(stream, line, {name: row[position] for (_, name), position in wanted})
    elif reader.format == "jsonl":
        for line, fields in json_rows(stream):
            yield Record(stream, line, fields)
    elif reader.format == "parquet":
        yield from _parquet_records(stream)


def _parquet_records(stream: Stream) -> Iterator[Record]:
    limit, done = stream.source.limit, 0
    for batch in parquet_batches(stream):
        for row in range(len(batch) if batch.nbytes > limit else 0):
            if batch.slice(row, 1).nbytes > limit:
                raise too_large(stream.source, f"{stream.file.name}, row {done + row + 1}")
        for row, fields in enumerate(batch.to_pylist(), done + 1):
            yield Record(stream, f"row {row}", fields)
        done += len(batch)


def chosen(records: Iterable[Record], tally: Tally) -> Iterator[list[Record]]:
    """Batches of those that pass their source's `where`."""
    records = iter(records)
    while batch := list(islice(records, BATCH_ROWS)):
        first, count = batch[0], len(batch)
        if where := first.stream.source.where:
            for name in where:
                if not tally.counts["rows_in"] and not any(record.has(name) for record in batch):
                    first.get("where", name)
            columns = [encoded([record.optional("where", name) for record in batch]) for name in where]
            passed = to_numpy(passing(first.stream.source, columns, tally))
            batch = [record for record, keep in zip(batch, passed, strict=True) if keep]
        tally.counts.update(rows_in=count, dropped_by_where=count - len(batch))
        if batch:
            yield batch
