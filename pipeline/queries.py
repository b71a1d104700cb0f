"""What is put to a stage's model, and the files that hold it."""

import io
import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from pipeline.errors import UserError
from pipeline.folder import Folder
from pipeline.stage import Artifact, Prediction, Stage

Query = str | Sequence[str]

_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
"""Legal in JSON as they are, but some readers of JSON Lines split at them."""


def split_at_tabs(text: str, optional_columns: Sequence[str]) -> Query:
    """Split `text` if it has a non-blank field for one required column and for each of `optional_columns`."""
    fields = tuple(text.split("\t"))
    has_every_column = len(fields) == 1 + len(optional_columns) and all(map(str.strip, fields))
    return fields if optional_columns and has_every_column else text


def query_of(
    row: Any,
    columns: Sequence[str],
    place: str,
    optional_columns: Sequence[str] = (),
    rejected_columns: Sequence[str] = (),
) -> Query:
    row = row if isinstance(row, dict) else {}
    if not all(column in row for column in (*columns, *optional_columns, *rejected_columns)):
        row = {name.strip().lower(): value for name, value in row.items()} | row
    for column in rejected_columns:
        if row.get(column) not in (None, ""):
            raise UserError(f"{place} has `{column}`, but this model takes only {', '.join(columns)}; remove it")
    columns = [*columns, *(column for column in optional_columns if row.get(column) is not None)]
    for column in columns:
        if not isinstance(row.get(column), str):
            raise UserError(f"{place} has no text in `{column}`; this model takes the columns {', '.join(columns)}")
        try:
            row[column].encode()
        except UnicodeEncodeError:
            raise UserError(f"{place} has half of a surrogate pair in `{column}`; remove that \\u escape") from None
    return tuple(row[column] for column in columns) if len(columns) > 1 else row[columns[0]]


def answers(stage: Stage, artifact: Artifact, queries: Sequence[Query], options: Mapping[str, Any]) -> list[Prediction]:
    """Answers are matched to their rows by position alone, so none may be missing."""
    found = list(stage.predict(artifact, queries, options))
    if len(found) != len(queries):
        raise RuntimeError(f"`predict` gave {len(found):,} answers to {len(queries):,} texts")
    return found


def json_line(prediction: Prediction) -> str:
    return json.dumps(prediction.data, ensure_ascii=False).translate(_BREAKS)


def locate(location: str) -> tuple[Folder, str]:
    """The folder and the name of a file, given its path or URI."""
    try:
        whole = Folder.at(location)
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"cannot open {location}: {error}") from error
    parent, _, name = whole.path.rpartition("/")
    return Folder(whole.filesystem, parent), name


def compression(name: str) -> str | None:
    with suppress(ValueError, TypeError):
        return pa.Codec.detect(name.lower()).name
    return None


def read_queries(
    source: str,
    form: str | None,
    columns: Sequence[str],
    optional_columns: Sequence[str] = (),
    rejected_columns: Sequence[str] = (),
) -> Iterator[Query]:
    """`form` is lines or jsonl; by default, what the extension or else the first line shows."""
    name = Path(source if source == "-" else locate(source)[1])
    extension = (name.with_suffix("") if compression(name.name) else name).suffix.lower()
    if not form and extension in (".csv", ".parquet", ".xlsx"):
        raise UserError(
            f"{source} is a table; convert it to JSON Lines with the columns {', '.join(columns)}, or add "
            "`--input-format lines` if each line is one text"
        )
    lines = _lines(_open(source), source)
    if not form and extension not in (".jsonl", ".ndjson", ".json"):
        first_lines = list(islice(lines, 1))
        lines = chain(first_lines, lines)
        first_line = first_lines[0][1] if first_lines else ""
        form = "jsonl" if _is_json_row(first_line, columns) else "lines"
        if extension == ".tsv" and len(columns) == 1 and "\t" in first_line:
            raise UserError(
                f"{source} has several columns, and labels or ids would be read as text; convert it to JSON Lines "
                f"with the column {columns[0]}, or add `--input-format lines` if each line is one input"
            )
    if form == "lines":
        return (split_at_tabs(line, optional_columns) for _, line in lines)
    return (
        query_of(_parse(line, place), columns, place, optional_columns, rejected_columns)
        for place, line in lines
        if line.strip()
    )


def _is_json_row(line: str, columns: Sequence[str]) -> bool:
    """Return whether `line` is a JSON object with a text in each of `columns`."""
    try:
        query_of(_parse(line, ""), columns, "")
    except UserError:
        return False
    return True


def _open(source: str) -> BinaryIO:
    if source == "-":
        return sys.stdin.buffer
    folder, name = locate(source)
    if folder.filesystem.get_file_info(path := f"{folder.path}/{name}").is_file:
        return io.BufferedReader(folder.filesystem.open_input_stream(path, compression(name)), 1 << 20)
    if folder.is_local and os.path.exists(path) and not os.path.isdir(path):  # a pipe, which pyarrow cannot read
        return open(path, "rb")
    raise UserError(f"there is no file {source}; --input takes a file with one text a line, or - for standard input")


def _lines(stream: BinaryIO, source: str) -> Iterator[tuple[str, str]]:
    """Split at LF and CRLF, or at CR in a file that has neither. Other line separators are part of a text."""
    with stream:
        try:
            first = stream.readline()
            lines = chain([first], stream) if first.endswith(b"\n") else first.splitlines()
            for number, line in enumerate(lines, 1):
                place = f"{source}, line {number}"
                text = line.decode("utf-8-sig" if number == 1 else "utf-8")
                yield place, text.removesuffix("\n").removesuffix("\r")
        except UnicodeDecodeError as error:
            raise UserError(f"{place} is not UTF-8; convert the file, as with iconv") from error
        except OSError as error:
            raise UserError(f"cannot read {source} ({error}); check that the file is whole") from error


def _parse(line: str, place: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise UserError(f"{place} is not JSON ({error.msg}); write one object on each line") from error
