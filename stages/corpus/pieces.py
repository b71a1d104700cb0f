"""Sources cut into tasks of about equal size, and the rows of each."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.errors import UserError
from pipeline.stage import SourceFile
from stages.corpus.archives import Member
from stages.corpus.boundaries import guess_documents
from stages.corpus.buffers import encoded, to_numpy
from stages.corpus.cleaning import normalize_text
from stages.corpus.delimited import RowRepairs
from stages.corpus.readers import Reader, find_format, open_parquet, require_json_field
from stages.corpus.sources import Documents, Source, listed, nearest
from stages.corpus.streams import BLOCK_BYTES, Stream, codec

TASK_BYTES = 16 << 20
FILE_COST = 8 << 10
"""Opening a file takes about as long as reading this many bytes."""
COMPRESSION = 3
GLANCED_FILES = 3
GLANCED_BLOCKS = 4


@dataclass
class Tally:
    """What reading came across."""

    counts: Counter[str] = field(default_factory=Counter)
    refused: dict[str, list[str]] = field(default_factory=dict)
    """Some values of each `where` column, from batches in which no row matched."""
    matched: set[tuple[str, str]] = field(default_factory=set)
    """The columns and values of `where` that some row had."""
    guesses: Counter[str] = field(default_factory=Counter)
    """The number of plain-text files for which each value of `documents` was guessed."""
    repairs: RowRepairs = field(default_factory=RowRepairs)

    def add(self, other: Tally) -> None:
        self.counts.update(other.counts)
        self.refused = self.refused or other.refused
        self.matched |= other.matched
        self.guesses.update(other.guesses)
        self.repairs.add(other.repairs)

    def notes(self, source: Source) -> list[str]:
        """One misspelt value in a list would otherwise leave rows out unnoticed."""
        return self.repairs.build_notes() + [
            f"No row of {source.path} has {listed(missing)} as its {name!r}, though `where` asks for that."
            for name, values in source.where.items()
            if (missing := [value for value in values if (name, value) not in self.matched])
        ]

    def require_rows(self, source: Source, files: Sequence[SourceFile]) -> None:
        if not self.counts["rows_in"]:
            raise UserError(f"{source.path} is empty. Set `path` to files that hold text.")
        if self.counts["rows_in"] == self.counts["dropped_by_where"]:
            for name, values in self.refused.items():
                if not any(values):
                    require_json_field(Stream(source, files[0]), "where", name)
            found = "; ".join(
                f"{name!r} holds {listed(values)}{nearest(source.where[name][0], values)}"
                for name, values in self.refused.items()
            )
            raise UserError(f"`where` matches no row of {source.path}: {found}. Correct `where`, or remove it.")


@dataclass(frozen=True)
class Task:
    """Some whole files of one source, or a range of one file."""

    streams: Sequence[Stream]
    documents: Documents | None = "line"
    """If None, it is guessed for each file of plain text."""
    reader: Reader | None = None
    """Given for a range, which does not start with its file's header."""

    def batches(self, tally: Tally) -> Iterator[list[pa.Array]]:
        """The source's `fields`, for the rows that pass its `where`."""
        return (columns for _, columns in self.read_flagged_batches(tally))

    def read_flagged_batches(self, tally: Tally) -> Iterator[tuple[bool, list[pa.Array]]]:
        """Yield `batches`, each with whether its rows were cut from their files at a guessed boundary."""
        source = self.streams[0].source
        width = len(source.fields())
        for is_guessed, group in groupby(self._read(tally), key=lambda flagged: flagged[0]):
            for columns in _gathered(batch for _, batch in group):
                rows = len(columns[0])
                tally.counts["rows_in"] += rows
                if source.where:
                    passed = passing(source, columns[width:], tally)
                    columns = [column.filter(passed) for column in columns[:width]]
                    tally.counts["dropped_by_where"] += rows - len(columns[0])
                yield is_guessed, columns

    def _read(self, tally: Tally) -> Iterator[tuple[bool, list[pa.Array]]]:
        for stream in self.streams:
            reader = self.reader or _reader(stream, self.documents)
            is_guessed = not self.documents and reader.format == "text"
            if is_guessed and not stream.start:
                tally.guesses[reader.documents] += 1
            boundary = self.reader.boundary if self.reader else None
            for columns in reader.batches(stream.aligned(boundary) if boundary else stream, tally.repairs):
                yield is_guessed and reader.documents != "file", columns


def _reader(stream: Stream, documents: Documents | None, max_scanned_blocks: int | None = None) -> Reader:
    reader = Reader.of(stream, documents or "line", max_scanned_blocks)
    needs_guess = not documents and reader.format == "text"
    return replace(reader, documents=guess_documents(stream)) if needs_guess else reader


def _gathered(batches: Iterator[list[pa.Array]]) -> Iterator[list[pa.Array]]:
    """Small batches joined, since each one has a fixed cost."""
    held, size = [], 0
    for batch in batches:
        held.append(batch)
        size += sum(column.nbytes for column in batch)
        if size >= BLOCK_BYTES // 2:
            yield [pa.concat_arrays(column) for column in zip(*held, strict=True)]
            held, size = [], 0
    if held:
        yield [pa.concat_arrays(column) for column in zip(*held, strict=True)]


def passing(source: Source, columns: list[pa.Array], tally: Tally) -> pa.Array:
    """Which rows pass `where`, given its columns."""
    passed = None
    values = {name: normalize_text(column) for name, column in zip(source.where, columns, strict=True)}
    for name, wanted in source.where.items():
        allowed = normalize_text(encoded(wanted))
        matching = pc.is_in(values[name], allowed)
        passed = matching if passed is None else pc.and_(passed, matching)
        tally.matched.update((name, wanted[at]) for at in np.flatnonzero(to_numpy(pc.is_in(allowed, values[name]))))
    if not tally.refused and len(columns[0]) and not pc.any(passed).as_py():
        tally.refused = {name: column.unique()[:21].to_pylist() for name, column in values.items()}
    return passed


def plan(
    source: Source, files: Sequence[SourceFile], documents: Documents | None = "line", ranges: bool = True
) -> list[Task]:
    """In the order of the files. With `ranges`, a large file is cut where its format allows."""
    tasks: list[Task] = []
    whole: list[Stream] = []
    size = 0
    for file in files:
        stream = Stream(source, file)
        parts = _ranges(stream, documents) if ranges and file.size > TASK_BYTES else []
        cost = FILE_COST + file.size * (COMPRESSION if codec(file) else 1)
        if whole and (parts or size + cost > TASK_BYTES):
            tasks.append(Task(whole, documents))
            whole, size = [], 0
        tasks += parts
        if not parts:
            whole.append(stream)
            size += cost
    return [*tasks, Task(whole, documents)] if whole else tasks


def _ranges(stream: Stream, documents: Documents | None) -> list[Task]:
    """No tasks where the file can only be read from its start."""
    source, file = stream.source, stream.file
    is_seekable = not codec(file) and not isinstance(file, Member) and source.encoding == "utf-8"
    if not is_seekable and find_format(stream) != "parquet":
        return []
    reader = _reader(stream, documents)
    if reader.format == "parquet":
        length = open_parquet(stream).num_row_groups
    elif reader.boundary:
        length = file.size
    else:
        return []
    count = min(length, -(-file.size // TASK_BYTES))
    edges = np.linspace(0, length, count + 1).astype(np.int64).tolist()
    return [Task([Stream(source, file, *edges[index : index + 2])], documents, reader) for index in range(count)]


def glance(source: Source, files: Sequence[SourceFile], documents: Documents | None = "line") -> None:
    """Raise what the first block of the first few files would raise."""
    for file in files[:GLANCED_FILES]:
        stream = Stream(source, file)
        next(_reader(stream, documents, GLANCED_BLOCKS).batches(stream, RowRepairs()), None)
    if is_small(files):
        tally = Tally()
        for _ in Task([Stream(source, file) for file in files], documents).batches(tally):
            pass
        tally.require_rows(source, files)


def is_small(files: Sequence[SourceFile]) -> bool:
    """Whether a glance can take in all of them."""
    return sum(file.size for file in files) < BLOCK_BYTES // COMPRESSION and len(files) <= GLANCED_FILES
