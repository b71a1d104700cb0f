"""CSV and TSV. The standard library's parser is strict, and knows the line of a bad row; Arrow's does neither."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, dropwhile, islice
from typing import TYPE_CHECKING

from pipeline.errors import UserError
from stages.corpus.sources import Source, find_column, folded, listed, matches
from stages.corpus.streams import BLOCK_BYTES, LINE, Stream

if TYPE_CHECKING:
    from _csv import Reader

SAMPLE_BYTES = 256 << 10
DELIMITERS = {"csv": ",\t;|", "tsv": "\t,;|"}
FIELD_QUOTE = rb'"(?:(?<=[\t\n]")|(?<=[\t\n] "))'
"""A quote that opens a field. The pattern starts with the quote, which makes the search fast."""
DOUBLED_QUOTE = re.compile(r'(?:^|\t) *"(?:[^"]+""|""(?=[^\t\n]))')
CONFIRMING_ROWS = 5000
FASTTEXT_PREFIX = "__label__"
FASTTEXT_LABEL = re.compile(rf"(?<!\S){FASTTEXT_PREFIX}\S+ *")
LABEL_HEADINGS = ("label", "labels", "class", "category", "sentiment", "target", "score", "rating")
MIN_SAMPLE_ROWS = 10
MAX_LISTED_ROWS = 3


@dataclass
class RowRepairs:
    """What was removed from the rows of tables as they were read."""

    header_count: int = 0
    """Repeats of a header, as concatenated files have."""
    multi_label_count: int = 0
    """Rows in fastText's format that lost all labels but the first."""
    multi_label_locations: list[str] = field(default_factory=list)

    def add(self, other: RowRepairs) -> None:
        self.header_count += other.header_count
        self.multi_label_count += other.multi_label_count
        self.multi_label_locations = (self.multi_label_locations + other.multi_label_locations)[:MAX_LISTED_ROWS]

    def build_notes(self) -> list[str]:
        if not self.multi_label_count:
            return []
        locations = "; ".join(self.multi_label_locations + ["..."] * (self.multi_label_count > MAX_LISTED_ROWS))
        return [f"Rows with two or more labels kept only the first: {self.multi_label_count:,} ({locations})."]


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quotes: bool

    def lines(self, text: str) -> Iterable[str]:
        """Without the stray spaces after a closing quote, which the parser would refuse."""
        if self.quotes and self.delimiter != " ":
            mark = re.escape(self.delimiter)
            text = re.sub(rf'"(?:(?<!"")|(?<=[^"\s{mark}]""")) +(?={mark}|\n|\Z)', '"', text)
        return io.StringIO(text)

    def parse(self, lines: Iterable[str]) -> Reader:
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quotes else csv.QUOTE_NONE,
            strict=True,
            skipinitialspace=self.delimiter != " ",
        )

    def sample(self, text: str, most: int | None = None) -> list[tuple[int, list[str]]]:
        """The rows of `text` up to any bad one, each with its last line."""
        reader, rows = self.parse(self.lines(text)), []
        with suppress(csv.Error):
            for row in islice(reader, most):
                if "".join(row).strip():
                    rows.append((reader.line_num, row))
        return rows


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    width: int
    positions: list[int]
    """Of the source's wanted columns."""
    lines_above: int
    """How many lines precede the first row of data."""
    header: list[str]
    """The folded cells by which a repeat of the header is recognized."""
    fasttext_index: int | None
    """The column that holds `__label__` labels, if one does."""


def find_layout(stream: Stream, kind: str, max_scanned_blocks: int | None = None) -> Layout:
    source = stream.source
    csv.field_size_limit(max(source.limit, SAMPLE_BYTES))
    text = stream.head(SAMPLE_BYTES).decode().split("\n", source.skip_lines)[-1]
    delimiter = _find_delimiter(source, text, kind)
    quotes = source.quotes
    if quotes is None:
        quotes = _detect_tab_quoting(stream, max_scanned_blocks) if delimiter == "\t" else delimiter != " "
    dialect = Dialect(delimiter, quotes)
    rows = dialect.sample(text, 1000)
    last_line, first = rows[0] if rows else (1, text.partition("\n")[0].split(dialect.delimiter))

    names = list(source.columns or map(str, range(1, len(first) + 1)))
    header = source.header
    if header is None:
        header = not source.columns or list(map(folded, first)) == list(map(folded, names))
    advice = ""
    if header and not source.columns:
        names = [name.strip() for name in first]
        advice = " If that line is not a header, name the columns with `columns: [...]`."
        line = next((line for line, row in rows[:20] if _has_wanted(source, row)), last_line)
        if line > last_line:
            above = source.skip_lines + line - 1
            raise UserError(f"{stream.place(above)} is the header, but has text above it. Set `skip_lines: {above}`.")
    place = stream.place(source.skip_lines + last_line - 1)
    positions = [find_column(option, name, names, place, advice) for option, name in source.wanted()]
    if source.header is None and not header:
        for (option, name), position in zip(source.wanted(), positions, strict=True):
            if option == "label":
                _check_first_label(name, [row[position] for _, row in rows if position < len(row)], place)
    first_data_row = next((row for _, row in rows[header:]), list[str]())[: len(names)]
    fasttext_indices = (index for index, cell in enumerate(first_data_row) if cell.startswith(FASTTEXT_PREFIX))
    return Layout(
        dialect=dialect,
        width=len(names),
        positions=positions,
        lines_above=source.skip_lines + (last_line if header else 0),
        header=list(map(folded, first if header else source.columns or ())),
        fasttext_index=next(fasttext_indices, None),
    )


def _check_first_label(column: str, labels: list[str], location: str) -> None:
    """Refuse a first row that is a header with other names than `columns`, which would become a class."""
    if len(labels) < MIN_SAMPLE_ROWS or labels[0] in labels[1:]:
        return
    is_heading = folded(labels[0]) in (folded(column), *LABEL_HEADINGS)
    if is_heading or (any(map(str.isalpha, labels[0])) and not any(map(str.isalpha, "".join(labels[1:])))):
        raise UserError(
            f"{location} looks like a header, since only it has the label {listed(labels[:1])}. "
            "Set `header: true` to skip it, or `header: false` to read it as a row."
        )


def is_repeated_header(row: list[str], header: list[str]) -> bool:
    """Return whether `row` repeats `header`, which is folded. With one column, a repeat may be a text."""
    if len(header) < 2 or len(row) < 2 or len(row[1]) > 2 * len(header[1]) + 8 or folded(row[1]) != header[1]:
        return False
    # A concatenated file's byte-order mark also keeps the parser from unquoting the first cell.
    return [folded(row[0].lstrip("\ufeff").strip('"')), *map(folded, row[1 : len(header)])] == header


def _has_wanted(source: Source, row: list[str]) -> bool:
    return all(matches(name, row) for _, name in source.wanted())


def _find_delimiter(source: Source, text: str, kind: str) -> str:
    def fit(delimiter: str) -> tuple[bool, int]:
        rows = [row for _, row in Dialect(delimiter, True).sample(text, 20)]
        rows = max(rows, [row for _, row in Dialect(delimiter, False).sample(text, 20)], key=_even_rows)
        if source.header or (source.header is None and not source.columns):
            return any(_has_wanted(source, row) for row in rows), 0
        widths = [len(source.columns)] if source.columns else range(2, 1 << 16)
        return bool(rows) and len(rows[0]) in widths, _even_rows(rows)

    candidates = source.delimiter or DELIMITERS[kind]
    fitting = [delimiter for delimiter in candidates if fit(delimiter)[0]]
    first_line = text.lstrip().partition("\n")[0]
    return max(fitting, key=fit) if fitting else max(candidates, key=first_line.count)


def _even_rows(rows: list[list[str]]) -> int:
    return sum(len(row) == len(rows[0]) and not row[0].startswith('"') for row in rows)


def _detect_tab_quoting(stream: Stream, max_blocks: int | None) -> bool:
    """Return whether a CSV writer quoted this TSV file. Its first quoted field may be anywhere, so all is scanned.

    Quotes are text unless a row shows otherwise, and none of the `CONFIRMING_ROWS` after it contradicts that.
    """
    skip_lines = stream.source.skip_lines
    blocks = (
        block.split(b"\n", max(0, skip_lines - line_count))[-1]
        for line_count, block in islice(stream.blocks(LINE), max_blocks)
    )
    first_block = next(blocks, b"")
    header = next((line for line in first_block.split(b"\n") if line.strip()), b"")
    width = header.count(b"\t") + 1
    has_evidence = header.rpartition(b"\t")[2].lstrip().startswith(b'"')
    candidates = dropwhile(lambda block: not re.search(FIELD_QUOTE, b"\n" + block), chain([first_block], blocks))

    dialect = Dialect("\t", True)
    row_lines: list[str] = []
    is_truncated = False

    def record_lines() -> Iterator[str]:
        nonlocal is_truncated
        for block in candidates:
            for line in dialect.lines(block.decode()):
                row_lines.append(line)
                yield line
        is_truncated = max_blocks is not None

    confirming_count = 0
    try:
        for row in dialect.parse(record_lines()):
            text = "".join(row_lines)
            if '"' in text:
                if len(row) < width or "".join(row[width:]).strip():
                    return False
                is_uneven = any(line.count("\t") + 1 != len(row) for line in row_lines)
                has_evidence = has_evidence or is_uneven or bool(DOUBLED_QUOTE.search(text))
            row_lines.clear()
            confirming_count += has_evidence
            if confirming_count > CONFIRMING_ROWS:
                break
    except csv.Error:
        return has_evidence and is_truncated  # `max_blocks` may end inside a quoted field
    return has_evidence


def read_delimited(stream: Stream, layout: Layout, repairs: RowRepairs) -> Iterator[list[list[bytes]]]:
    """Batches of the wanted columns."""
    rows, size = [], 0
    for _, row in delimited_rows(stream, layout, repairs):
        rows.append(row)
        size += sum(map(len, row)) + 50 * len(row)
        if size > BLOCK_BYTES:
            yield [[row[position].encode() for row in rows] for position in layout.positions]
            rows, size = [], 0
    yield [[row[position].encode() for row in rows] for position in layout.positions]


def delimited_rows(stream: Stream, layout: Layout, repairs: RowRepairs) -> Iterator[tuple[int, list[str]]]:
    """Those that are neither blank nor a header, each with the number of lines above it."""
    lines = chain.from_iterable(layout.dialect.lines(block.decode()) for _, block in stream.blocks(LINE))
    skipped = 0 if stream.start else layout.lines_above
    csv.field_size_limit(stream.source.limit)
    reader = layout.dialect.parse(islice(lines, skipped, None))
    done = 0
    try:
        for row in reader:
            if is_repeated_header(row, layout.header):
                repairs.header_count += 1
            elif any(map(str.strip, row)):
                fitted = row if len(row) == layout.width else _fitted(row, layout)
                if layout.fasttext_index is not None and _remove_extra_labels(fitted, layout.fasttext_index):
                    repairs.multi_label_count += 1
                    if len(repairs.multi_label_locations) < MAX_LISTED_ROWS:
                        repairs.multi_label_locations.append(stream.place(skipped + done))
                yield skipped + done, fitted
            done = reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            raise stream.too_large(skipped + done) from None
        quotes = "false` if quotes are part of the text" if layout.dialect.quotes else "true` if quotes enclose fields"
        raise UserError(
            f"{stream.place(skipped + done)} is a malformed row ({error}). "
            f"Correct it, or check `delimiter` (now {layout.dialect.delimiter!r}), or set `quotes: {quotes}."
        ) from None


def _remove_extra_labels(row: list[str], label_index: int) -> bool:
    """Remove from `row` each fastText label but the first in its column, and return whether there was any."""
    labels = FASTTEXT_LABEL.findall(row[label_index])
    if not labels or len(FASTTEXT_LABEL.findall(" ".join(row))) < 2:
        return False
    row[:] = [FASTTEXT_LABEL.sub("", cell) for cell in row]
    row[label_index] = labels[0].rstrip()
    return True


def _fitted(row: list[str], layout: Layout) -> list[str]:
    if len(row) > layout.width:
        if layout.dialect.delimiter == " ":  # a label, then words
            return [*row[: layout.width - 1], " ".join(row[layout.width - 1 :])]
        if not "".join(row[layout.width :]).strip():
            return row
    raise csv.Error(f"it has {len(row)} fields where {layout.width} were expected")
