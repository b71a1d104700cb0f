"""Every format as batches of text columns."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pydantic_core import from_json

from pipeline.errors import UserError
from stages.corpus.archives import Member
from stages.corpus.buffers import lengths_of, strings
from stages.corpus.delimited import Layout, RowRepairs, find_layout, read_delimited
from stages.corpus.sources import Documents, Format, as_text, find_column, matches
from stages.corpus.streams import (
    BLANK_LINE,
    BLOCK_BYTES,
    END_OF_ARTICLE,
    LINE,
    PLAIN_BLANK_LINE,
    Stream,
    extension,
    not_text,
    too_large,
)

EXTENSIONS: dict[str, Format] = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".json": "jsonl",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".parquet": "parquet",
}
UNREADABLE = (".7z", ".doc", ".docx", ".pdf", ".rar", ".tar", ".tgz", ".xls", ".xlsx", ".xz", ".zip")
BOUNDARIES = {"file": None, "blank-line": BLANK_LINE, "line": LINE}


def find_format(stream: Stream) -> Format:
    source, suffix = stream.source, extension(stream.file)
    if suffix in UNREADABLE:
        option = "members" if isinstance(stream.file, Member) else "path"
        raise UserError(f"{stream.file.name}: {suffix} files are not read. Unpack or export it, or narrow `{option}`.")
    known = source.format or EXTENSIONS.get(suffix)
    if known == "parquet":
        if isinstance(stream.file, Member):
            raise UserError(f"{stream.file.name}: Parquet is not read inside an archive. Unpack it first.")
        return known
    head = stream.head(512).lstrip()
    if head.count(0) > len(head) // 8:  # UTF-16 passes for UTF-8, with a NUL beside each ASCII letter
        raise not_text(source, stream.place(0))
    if known:
        return known
    if head.startswith(b"<doc id="):
        return "wikiextractor"
    if re.match(rb'\{\s*"[^"]*"\s*:', head):
        return "jsonl"
    return "tsv" if source.expects_columns else "text"


@dataclass(frozen=True)
class Reader:
    format: Format
    documents: Documents
    layout: Layout | None

    @classmethod
    def of(cls, stream: Stream, documents: Documents, max_scanned_blocks: int | None = None) -> Reader:
        """`max_scanned_blocks` limits the search for quoting, for a caller that reads only the first batch."""
        found = find_format(stream)
        if found in ("text", "wikiextractor") and stream.source.wanted() != [("text", "text")]:
            raise UserError(f"{stream.file.name} has no columns, being read as {found}. Set `format` to its own.")
        is_table = found in ("csv", "tsv") and stream.head(4096).strip()
        return cls(found, documents, find_layout(stream, found, max_scanned_blocks) if is_table else None)

    @property
    def boundary(self) -> bytes | None:
        """What ends a record wherever it occurs, if anything does."""
        if self.layout:
            return None if self.layout.dialect.quotes else LINE
        return {"text": BOUNDARIES[self.documents], "wikiextractor": END_OF_ARTICLE, "jsonl": LINE}.get(self.format)

    def batches(self, stream: Stream, repairs: RowRepairs) -> Iterator[list[pa.Array]]:
        """The source's wanted columns, as they are in the file."""
        for columns in _parquet(stream) if self.format == "parquet" else self._from_text(stream, repairs):
            if any(lengths_of(column).max(initial=0) > stream.source.limit for column in columns):
                raise too_large(stream.source, stream.file.name)
            yield columns

    def _from_text(self, stream: Stream, repairs: RowRepairs) -> Iterator[list[pa.Array]]:
        batches: Iterator[list[list[bytes]]] = iter(())
        if self.layout:
            batches = read_delimited(stream, self.layout, repairs)
        elif self.format == "jsonl":
            batches = _json_lines(stream)
        elif self.format == "wikiextractor":
            batches = _articles(stream)
        elif self.format == "text":
            batches = _plain_text(stream, self.boundary)
        elif self.format == "folders":
            batches = _filed(stream)
        return (list(map(strings, columns)) for columns in batches)


def _plain_text(stream: Stream, boundary: bytes | None) -> Iterator[list[list[bytes]]]:
    skip = 0 if stream.start else stream.source.skip_lines
    for lines, block in stream.blocks(boundary):
        if lines < skip:
            block = b"".join(block.split(b"\n", skip - lines)[skip - lines :])
        if boundary is None:
            yield [[block]]
            continue
        records = block.split(b"\n") if boundary == LINE else re.split(PLAIN_BLANK_LINE, block)
        yield [list(filter(bytes.strip, records))]


def _filed(stream: Stream) -> Iterator[list[list[bytes]]]:
    """The file as one row, labelled by its folder."""
    assert isinstance(stream.file, Member)
    text = b"".join(block for ((block,),) in _plain_text(stream, None))
    row, names = (text, stream.file.inner.parent.name.encode()), ("text", "label")
    yield [[row[find_column(option, name, names, stream.file.name)]] for option, name in stream.source.wanted()]


def _articles(stream: Stream) -> Iterator[list[list[bytes]]]:
    opening, closing = re.compile(rb"\s*<doc\b[^\n]*\n"), re.compile(END_OF_ARTICLE + rb"|</doc>\Z")
    for lines, block in stream.blocks(END_OF_ARTICLE):
        articles, position = [], 0
        for closed in closing.finditer(block):
            if not (opened := opening.match(block, position, closed.start())):
                break
            articles.append(block[opened.end() : closed.start()])
            position = closed.end()
        if rest := block[position:].lstrip():
            place = stream.place(lines + block.count(b"\n", 0, len(block) - len(rest)))
            raise UserError(f"{place} is not a whole <doc>...</doc> article. Extract it again, or check `format`.")
        yield [articles]


def json_rows(stream: Stream) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each with the number of lines above it."""
    skip, limit = 0 if stream.start else stream.source.skip_lines, stream.source.limit
    for lines, block in stream.blocks(LINE):
        for line, text in enumerate(block.split(b"\n"), lines):
            if not text.strip() or line < skip:
                continue
            if len(text) > limit:
                raise stream.too_large(line)
            try:
                row = from_json(text, cache_strings="keys")
                if not isinstance(row, dict):
                    raise ValueError("it is not an object")
            except ValueError as error:
                reason = str(error).replace("line 1 ", "")
                raise UserError(
                    f"{stream.place(line)} is a malformed row ({reason}). "
                    "JSON Lines has one whole object on each line: correct it, or set `format`."
                ) from None
            yield line, row


def _json_lines(stream: Stream) -> Iterator[list[list[bytes]]]:
    wanted = stream.source.wanted()
    columns: list[list[bytes]] = [[] for _ in wanted]
    size = 0
    for line, row in json_rows(stream):
        for column, (option, name) in zip(columns, wanted, strict=True):
            value = row.get(name)
            column.append((value if type(value) is str else _json_field(row, option, name, stream, line)).encode())
            size += len(column[-1]) + 50
        if size > BLOCK_BYTES:
            yield columns
            columns, size = [[] for _ in wanted], 0
    yield columns


def _json_field(row: dict[str, Any], option: str, name: str, stream: Stream, line: int) -> str:
    if name not in row:
        keys = list(row)
        found = matches(name, keys)
        if not found and option == "where":  # writers often leave out a field that is null
            return ""
        name = keys[found[0] if len(found) == 1 else find_column(option, name, keys, stream.place(line))]
    value = row[name]
    if isinstance(value, dict | list):
        raise UserError(f"{stream.place(line)}: {name!r} is not text. Set `{option}` to a field that is.")
    return "" if value is None or value != value else as_text(value)


def require_json_field(stream: Stream, option: str, name: str) -> None:
    """Refuse a name that the first row of a JSON Lines file lacks."""
    if find_format(stream) == "jsonl":
        first = stream.head(BLOCK_BYTES).split(b"\n", stream.source.skip_lines)[-1].lstrip().partition(b"\n")[0]
        find_column(option, name, list(from_json(first or b"{}", allow_partial=True)), stream.file.name)


def open_parquet(stream: Stream) -> pq.ParquetFile:
    file = stream.file
    try:
        return pq.ParquetFile(file.filesystem.open_input_file(file.path), buffer_size=BLOCK_BYTES, pre_buffer=False)
    except (OSError, pa.ArrowInvalid) as error:
        raise UserError(f"{file.name} cannot be read as Parquet ({error}). Replace it, or set `format`.") from None


def parquet_batches(stream: Stream, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
    """The stream's `start` and `end` count row groups."""
    parquet = open_parquet(stream)
    for group in range(parquet.num_row_groups)[stream.start : stream.end]:
        about = parquet.metadata.row_group(group)
        rows = min(4096, 1 + BLOCK_BYTES * about.num_rows // (about.total_byte_size + 1))
        try:
            yield from parquet.iter_batches(rows, [group], columns, use_threads=False)
        except (OSError, pa.ArrowInvalid) as error:
            raise UserError(f"{stream.file.name} is damaged in row group {group + 1} ({error}). Replace it.") from None


def _parquet(stream: Stream) -> Iterator[list[pa.Array]]:
    name, known = stream.file.name, open_parquet(stream).schema_arrow.names
    wanted = [(option, known[find_column(option, column, known, name)]) for option, column in stream.source.wanted()]
    for batch in parquet_batches(stream, [column for _, column in wanted]):
        yield [_as_strings(batch[column], name, option, column) for option, column in wanted]


def _as_strings(values: pa.Array, file: str, option: str, column: str) -> pa.Array:
    if pa.types.is_floating(values.type):  # NaN is a missing value, as in JSON Lines
        values = pc.if_else(pc.is_nan(values), pa.nulls(len(values), values.type), values)
    try:
        return values.cast(pa.string())
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        raise UserError(
            f"{file}: column {column!r} holds {values.type}, not UTF-8 text. Set `{option}` to a column that does."
        ) from None
