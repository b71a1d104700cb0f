"""A file, or a byte range of one, as blocks of valid UTF-8 that end between records."""

import codecs
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from posixpath import splitext

import numpy as np
import pyarrow as pa

from pipeline.errors import UserError
from pipeline.stage import SourceFile
from stages.corpus.archives import Member
from stages.corpus.buffers import NEWLINE, strings
from stages.corpus.sources import Source

BLOCK_BYTES = 1 << 20
CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}

# What ends a record. All but the plain one also match where line ends have not been made \n yet.
LINE = rb"\r\n|\r(?=[^\n])|\n"
PLAIN_BLANK_LINE = rb"\n(?:[ \t\r\f]|\xc2\xa0|\xe3\x80\x80)*\n"
BLANK_LINE = PLAIN_BLANK_LINE + rb"|\r[ \t]*\r(?=[^\n])"
END_OF_ARTICLE = rb"</doc>[ \t]*(?:%s)" % LINE


def _own_path(file: SourceFile) -> str:
    """As text, since `pathlib` takes as long over a small file's name as reading the file does."""
    return (str(file.inner) if isinstance(file, Member) else file.path).lower()


def codec(file: SourceFile) -> str | None:
    return CODECS.get(splitext(_own_path(file))[1])


def extension(file: SourceFile) -> str:
    """In lower case, and before that of any compression."""
    stem, suffix = splitext(_own_path(file))
    return splitext(stem)[1] if suffix in CODECS else suffix


@dataclass(frozen=True)
class Stream:
    """The records of `file` from the first boundary after `start` to the first after `end`."""

    source: Source
    file: SourceFile
    start: int = 0
    end: int | None = None
    is_parallel: bool = False
    """Its line numbers matter, so among line feeds a stray carriage return ends no line."""

    def head(self, size: int) -> bytes:
        """Up to `size` bytes from the start of the file, to judge its layout by."""
        with self._open() as raw:
            text = raw.read(size).decode(self.source.encoding, "ignore")
        return _plain_line_ends(text.lstrip("\ufeff").encode())

    def blocks(self, boundary: bytes | None) -> Iterator[tuple[int, bytes]]:
        """Each block with the number of lines before it in this range. With no `boundary`, all is one block."""
        up_to_last = re.compile(b"(?s).*(?:%s)" % boundary) if boundary else None
        pending, lines = bytearray(), 0
        for chunk in self._chunks():
            # A record's end is short, so a long record's start need not be searched again.
            searched = max(0, len(pending) - 4096)
            pending += chunk
            if found := up_to_last and up_to_last.match(pending, searched):
                block, pending = bytes(memoryview(pending)[: found.end()]), pending[found.end() :]
                yield lines, self._valid(block, lines)
                lines += _count_lines(block)
            if len(pending) > self.source.limit:
                raise self.too_large(lines)
        if pending:
            yield lines, self._valid(bytes(pending), lines)

    def lines(self) -> Iterator[tuple[int, str]]:
        """Those after `skip_lines`, each with the number above it."""
        for above, block in self.blocks(LINE):
            for number, line in enumerate(block.removesuffix(b"\n").split(b"\n"), above):
                if len(line) > self.source.limit:
                    raise self.too_large(number)
                if number >= self.source.skip_lines:
                    yield number, line.decode()

    def whole(self, most: int) -> bytes:
        content = bytearray()
        for chunk in self._chunks():
            content += chunk
            if len(content) > most:
                raise UserError(f"{self.file.name} is over the {most >> 20:,} MB that can be read whole. Divide it.")
        return self._valid(bytes(content), 0)

    def place(self, lines: int) -> str:
        """The file and line that follow `lines` lines of this range."""
        if self.start:
            before = Stream(self.source, self.file, 0, self.start)
            lines += sum(map(_count_lines, before._chunks()))
        return f"{self.file.name}, line {lines + 1}"

    def too_large(self, lines: int) -> UserError:
        return too_large(self.source, self.place(lines))

    def aligned(self, boundary: bytes) -> Stream:
        """This range with both ends moved to a boundary, as its neighbours move theirs."""
        with self.file.filesystem.open_input_file(self.file.path) as raw:

            def move(position: int) -> int:
                reach = 1 << 12
                while True:
                    window = raw.read_at(min(reach, self.file.size - position), position)
                    if found := re.search(boundary, window):
                        return position + found.end()
                    if len(window) < reach:
                        return self.file.size
                    if reach > self.source.limit:
                        raise too_large(self.source, Stream(self.source, self.file, position).place(0))
                    reach *= 4

            return Stream(self.source, self.file, self.start and move(self.start), self.end and move(self.end))

    def _chunks(self) -> Iterator[bytes]:
        """UTF-8 with \\n for every line end, and no byte-order mark."""
        decoder = codecs.getincrementaldecoder(self.source.encoding)()
        left = 2**62 if self.end is None else self.end - self.start
        first, after_return, lines, lone_return = not self.start, False, 0, b"\n"
        with self._open() as raw:
            while True:
                chunk = raw.read(min(BLOCK_BYTES, left))
                left, finished = left - len(chunk), not chunk
                if self.source.encoding != "utf-8":
                    try:
                        chunk = decoder.decode(chunk, finished).encode()
                    except UnicodeError as error:
                        raise self._undecodable(error, lines) from None
                    lines += _count_lines(chunk)
                if finished:
                    return
                chunk = chunk.removeprefix(codecs.BOM_UTF8 if first else b"\n" if after_return else b"")
                if first and self.is_parallel and b"\n" in chunk:
                    lone_return = b" "
                first, after_return = False, chunk.endswith(b"\r") and lone_return == b"\n"
                yield _plain_line_ends(chunk, lone_return)

    @contextmanager
    def _open(self) -> Iterator[pa.NativeFile]:
        try:
            with self.file.filesystem.open_input_file(self.file.path) as raw:
                raw.seek(self.start)
                own = self.file.opened(raw) if isinstance(self.file, Member) else raw
                yield pa.CompressedInputStream(own, codec(self.file)) if codec(self.file) else own
        except (OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise UserError(f"{self.file.name} cannot be read ({error}). Replace it, or leave it out.") from None
        except UnicodeError as error:
            raise self._undecodable(error, 0) from None

    def _valid(self, block: bytes, lines: int) -> bytes:
        try:
            strings([block]).validate(full=True)
        except pa.ArrowInvalid:
            try:
                block.decode()
            except UnicodeDecodeError as error:
                raise self._undecodable(error, lines) from None
        return block

    def _undecodable(self, error: UnicodeError, lines: int) -> UserError:
        if isinstance(error, UnicodeDecodeError):
            lines += error.object[: error.start].decode(self.source.encoding, "ignore").count("\n")
        return not_text(self.source, self.place(lines))


def not_text(source: Source, place: str) -> UserError:
    return UserError(
        f"{place} is not valid {source.encoding.upper()} text. "
        "Set `encoding` to what the file was saved in, such as cp1252, latin-1, gb18030 or utf-16."
    )


def too_large(source: Source, place: str) -> UserError:
    return UserError(
        f"{place}: a document is larger than {source.max_document_mb:g} MB. "
        "Divide it (for plain text, with `documents`), or raise `max_document_mb`."
    )


def _plain_line_ends(text: bytes, lone_return: bytes = b"\n") -> bytes:
    return text.replace(b"\r\n", b"\n").replace(b"\r", lone_return) if b"\r" in text else text


def _count_lines(text: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == NEWLINE))
