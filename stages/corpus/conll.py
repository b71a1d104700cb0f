"""CoNLL and CoNLL-U: a word on each line, and a blank line between sentences."""

import csv
import re
from collections.abc import Iterator, Sequence

from pipeline.errors import UserError
from stages.corpus.delimited import Dialect, is_repeated_header
from stages.corpus.pieces import Tally
from stages.corpus.records import Record
from stages.corpus.sources import folded
from stages.corpus.streams import Stream

UNIVERSAL_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
WORD_COLUMNS = ("tokens", "words", "form", "token", "word", "text")
TAG_COLUMNS = ("label", "labels", "tags", "tag", "ner_tags", "ner")
SENTENCE_COLUMN = re.compile(r"sent(?:ence)?[ _-]?(?:id|idx|no|number|#)", re.IGNORECASE)
COMMENT = re.compile(r"# (?:[\w.:-]+ =(?: |$)|id |new(?:doc|par)\b)")
"""Outside CoNLL-U, any other line that starts with # is a word."""
QUOTED_FIELD = r' *"(?:[^"]|"")*+"'


def is_universal(head: bytes) -> bool:
    return bool(re.match(rb"(?:\s*#.*\n)*\s*1(?:-\d+)?(?:\t[^\t\n]+){9}[ \t]*(?:\n|\Z)", head))


def sentences(stream: Stream, universal: bool, tally: Tally) -> Iterator[Record]:
    """Each with a list for every column, in the file's order."""
    source = stream.source
    names = source.columns or (UNIVERSAL_COLUMNS if universal else ())
    opening, numbered = True, _sentence_column(names)
    header: list[str] = []
    quotes = source.quotes if source.quotes is not None else not universal and _detect_quoting(stream)
    rows: list[list[str]] = []
    start = 0
    for first, lines in _groups(stream):
        start = start if rows else first
        for number, line in enumerate(lines, first):
            if line.startswith("-DOCSTART-") or (line[0] == "#" and (universal or (not rows and COMMENT.match(line)))):
                continue
            try:
                row = _fields(line, source.delimiter, quotes)
            except csv.Error as error:
                raise UserError(
                    f"{stream.place(number)} is a malformed row ({error}). "
                    "Correct it, or set `quotes: false` if quotes are words."
                ) from None
            if is_repeated_header(row, header):
                tally.repairs.header_count += 1
                if rows:
                    yield _record(stream, start, names, rows)
                start = number + 1
                rows = []
                continue
            if opening:
                opening = False
                if source.header or (source.header is None and _is_header(row)):
                    names = source.columns or tuple(row)
                    numbered = _sentence_column(names)
                    header = list(map(folded, row))
                    continue
                names = names or tuple(map(str, range(1, max(2, len(row)) + 1)))
            if len(row) != len(names):
                raise UserError(
                    f"{stream.place(number)} has {len(row)} fields where {len(names)} were expected. Each line holds "
                    "one word and its tags: correct it, or check `delimiter`, or pass over a title with `skip_lines`."
                )
            if rows and numbered is not None and row[numbered] not in ("", rows[0][numbered]):
                yield _record(stream, start, names, rows)
                start, rows = number, []
            if not universal or row[0].isdigit():  # 1-2 spans words, and 1.1 is an empty node
                rows.append(row)
        if rows and (numbered is None or not rows[0][numbered]):  # in a numbered sentence, a blank row ends nothing
            yield _record(stream, start, names, rows)
            rows = []
    if rows:
        yield _record(stream, start, names, rows)


def _is_header(row: Sequence[str]) -> bool:
    cells = list(map(folded, row))
    names_both = all(set(cells) & set(names) for names in (WORD_COLUMNS, TAG_COLUMNS))
    return names_both or cells[-1] in TAG_COLUMNS


def _sentence_column(names: Sequence[str]) -> int | None:
    """A table may number its sentences, in place of blank lines between them."""
    return next((index for index, name in enumerate(names) if SENTENCE_COLUMN.fullmatch(name)), None)


def _record(stream: Stream, start: int, names: Sequence[str], rows: list[list[str]]) -> Record:
    return Record(stream, start, dict(zip(names, map(list, zip(*rows, strict=True)), strict=True)))


def _detect_quoting(stream: Stream) -> bool:
    """Return whether a CSV writer quoted the file. Such a writer quotes every field that holds a quote."""
    if stream.source.delimiter == " ":
        return False
    delimiter = stream.source.delimiter or "\t"
    has_evidence = delimiter != "\t"
    for _, line in stream.lines():
        if '"' in line and not COMMENT.match(line):
            if '"' in re.sub(rf"(?<![^{re.escape(delimiter)}]){QUOTED_FIELD} *(?![^{re.escape(delimiter)}])", "", line):
                return False
            has_evidence = has_evidence or (delimiter in line and '""' in line)
    return has_evidence


def _fields(line: str, delimiter: str | None, quotes: bool) -> list[str]:
    """Only ASCII spaces count: a no-break or ideographic one may be a word, as may a space before a tab."""
    line = line.rstrip(" \t")
    delimiter = delimiter or ("\t" if "\t" in line else " ")
    fields = line.split(delimiter)
    if quotes and '"' in line:
        dialect = Dialect(delimiter, quotes=True)
        fields = next(dialect.parse(dialect.lines(line)))
    return [field.strip(" ") or field for field in fields if field or delimiter != " "]


def _groups(stream: Stream) -> Iterator[tuple[int, list[str]]]:
    """The runs of lines that are not blank, each with the number of lines above it."""
    group: list[str] = []
    start = size = 0
    for number, line in stream.lines():
        if line.replace(stream.source.delimiter or " ", "").strip():
            if not group:
                start, size = number, 0
            group.append(line)
            size += len(line)
            if size > stream.source.limit:
                raise stream.too_large(start)
        elif group:
            yield start, group
            group = []
    if group:
        yield start, group
