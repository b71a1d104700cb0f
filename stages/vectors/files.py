"""Other programs' files of vectors: word2vec's text and binary formats, and GloVe's, which is text with no header."""

import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.errors import UserError
from pipeline.folder import Folder
from pipeline.stage import Result, SourceFile
from stages.corpus.buffers import to_arrow, to_numpy
from stages.corpus.streams import codec
from stages.tokenization.arrays import ranges, texts_of
from stages.tokenization.encoding import encode
from stages.tokenization.kinds import SPECIAL_TOKENS, Pieces
from stages.tokenization.vocabulary import Vocabulary
from stages.vectors.arrays import stand_in_for_unk
from stages.vectors.stored import FIRST_WORD, save_vectors

BLOCK_BYTES = 1 << 22
STRAY_SHARE = 0.01
"""Fewer words than this share, with capitals or with broken bytes, say nothing of the file as a whole."""
UNDECODABLE = "\ufffd"

_HEADER = re.compile(rb"(?:\xef\xbb\xbf)?\s*(\d+)[ \t]+(\d+)[ \t]*(?:\r\n?|\n)")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_NOT_TEXT = re.compile(rb"[\x00-\x08\x0e-\x1f]|\A[^\r\n]*[\x80-\xff]")
_OTHER_FORMATS = {
    (b"\xba\x16\x4f\x2f",): "is a model of fastText's own; name the .vec file that comes with it",
    (b"PK\x03\x04",): "is a zip archive; unpack it, and name one of its files",
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): "is a pickle; in gensim, write it with save_word2vec_format",
    (b"\xff\xfe", b"\xfe\xff"): "is UTF-16; convert it to UTF-8, as with iconv",
    (b"\x1f\x8b",): "is compressed; end its name in .gz",
}

Batch = tuple[list[str], np.ndarray]


def read_vectors(file: SourceFile, output: Folder, limit: int | None = None) -> Result:
    """Store the file's vectors, or the first `limit`, in `output`. The format is told from the content."""
    words: list[str] = []
    blocks = []
    for more, block in _Reader(file).batches():
        words += more
        blocks.append(block)
        if limit and len(words) >= limit:
            break
    words = [unicodedata.normalize("NFC", word) for word in words[:limit]]
    rows, dropped = _usable(words, file)
    special = [rows.pop(token, -1) for token in SPECIAL_TOKENS.values()]
    if not rows:
        raise UserError(f"{file.name} holds no word vectors; name a word2vec or GloVe file")

    # Text is lower-cased on its way in only if the vectors were made from such text.
    lettered = [word for word in rows if word.lower() != word.upper()]
    lowercase = sum(word != word.lower() for word in lettered) <= STRAY_SHARE * len(lettered)
    vocabulary = Vocabulary.build("word", lowercase, Pieces(list(rows)))
    matrix = np.concatenate([*blocks, np.zeros((1, blocks[0].shape[1]), np.float32)])
    blocks.clear()
    matrix = matrix[[*special, *rows.values()]]
    if special[vocabulary.unk] < 0:
        own = vocabulary.tokenizer.token_to_id("<unk>") or vocabulary.tokenizer.token_to_id("<UNK>")
        matrix[vocabulary.unk] = matrix[own] if own else stand_in_for_unk(matrix[FIRST_WORD:])
    save_vectors(output, vocabulary, matrix)

    unreachable = _unreachable(vocabulary, list(rows))
    notes = [] if lowercase else ["The file has capitals, so text keeps its case."]
    if unreachable:
        notes.append(
            f"Running text is never cut into {len(unreachable):,} of the words, such as {unreachable[0]!r}. "
            "They still serve as neighbours, and in similarity and analogy sets."
        )
    counts = {"rows_in": len(words), "rows_out": len(words) - dropped.total(), **dropped}
    return Result({**counts, "words": len(rows), "width": matrix.shape[1]}, headline=("words", "width"), notes=notes)


def _usable(words: list[str], file: SourceFile) -> tuple[dict[str, int], Counter[str]]:
    """The first row of each word. word2vec's own program cuts long words short, even inside a character."""
    rows: dict[str, int] = {}
    dropped = Counter[str]()
    for row, word in enumerate(words):
        if not word or UNDECODABLE in word or word in rows:
            dropped["dropped_duplicate" if word in rows else "dropped_not_utf8" if word else "dropped_blank"] += 1
        else:
            rows[word] = row
    if dropped["dropped_not_utf8"] > STRAY_SHARE * len(words):
        row = next(row for row, word in enumerate(words) if UNDECODABLE in word)
        raise UserError(f"{file.name}: word {row + 1:,}, {words[row]!r}, is not UTF-8; convert the file, as with iconv")
    return rows, dropped


def _unreachable(vocabulary: Vocabulary, words: list[str]) -> list[str]:
    tokens = encode(vocabulary, texts_of(words))
    firsts = np.append(tokens.ids, 0)[tokens.offsets[:-1]]
    return [words[row] for row in np.flatnonzero(firsts != FIRST_WORD + np.arange(len(words))).tolist()]


def _is_binary(body: bytes, width: int) -> bool:
    """A first line that ends in `width` numbers is text, whatever its word or the next one holds."""
    fields = body.lstrip().partition(b"\n")[0].split()
    if len(fields) > width and all(_NUMBER.fullmatch(field.decode("latin-1")) for field in fields[-width:]):
        return False
    return bool(_NOT_TEXT.search(body.lstrip(b" ").partition(b" ")[2][: 4 * width]))


@dataclass(frozen=True)
class _Reader:
    file: SourceFile

    @contextmanager
    def _open(self) -> Iterator[io.BufferedReader]:
        try:
            with self.file.filesystem.open_input_stream(self.file.path, compression=codec(self.file)) as raw:
                yield io.BufferedReader(raw)
        except OSError as error:
            raise UserError(f"{self.file.name} cannot be read ({error}); get the file again") from None

    def _fault(self, place: str, problem: str) -> UserError:
        return UserError(f"{self.file.name}, {place}: {problem}")

    def batches(self) -> Iterator[Batch]:
        with self._open() as stream:
            head = stream.read(1 << 16)
        for marks, advice in _OTHER_FORMATS.items():
            if head.startswith(marks):
                raise UserError(f"{self.file.name} {advice}")
        header = _HEADER.match(head)
        promised, width, start = (int(header[1]), int(header[2]), header.end()) if header else (None, 0, 0)
        is_binary, count = _is_binary(head[start:], width), 0
        with self._open() as stream:
            lines = len(stream.read(start).splitlines())
            for words, block in self._binary(stream, width) if is_binary else self._text(stream, width, lines):
                count += len(words)
                yield words, block
        if promised not in (None, count):
            place = f"after word {count:,}" if is_binary else f"after line {lines + count:,}"
            problem = f"the file holds {count:,} words, but its first line promises {promised:,}"
            raise self._fault(place, f"{problem}. Get the file again or, if you changed it, correct that line")

    def _binary(self, stream: io.BufferedReader, width: int) -> Iterator[Batch]:
        record, pending, count = re.compile(rb"\n?([^ ]*) (.{%d})" % (4 * width), re.DOTALL), b"", 0
        while more := stream.read(BLOCK_BYTES):
            pending, words, numbers, at = pending + more, [], bytearray(), 0
            while found := record.match(pending, at):
                words.append(found[1].decode(errors="replace"))
                numbers += found[2]
                at = found.end()
            block, pending = np.frombuffer(numbers, "<f4").reshape(len(words), width), pending[at:]
            if len(bad := np.flatnonzero(~np.isfinite(block).all(1))):
                raise self._fault(f"word {count + bad[0] + 1:,}", "a number is not finite; get the file again")
            count += len(words)
            yield words, block
        if pending.strip():
            raise self._fault(f"word {count + 1:,}", "the file ends inside this vector; get the file again")

    def _text(self, stream: io.BufferedReader, width: int, lines: int) -> Iterator[Batch]:
        """Only ASCII's white space parts fields: a word may be, or hold, a no-break or ideographic space."""
        text = io.TextIOWrapper(stream, "utf-8-sig", errors="replace")
        while block := text.read(BLOCK_BYTES) + text.readline():
            rows = pc.ascii_rtrim_whitespace(texts_of(block.removesuffix("\n").split("\n")))
            filled = np.flatnonzero(to_numpy(pc.binary_length(rows)))
            if len(filled):
                split = pc.ascii_split_whitespace(rows.take(to_arrow(filled)))
                width = width or max(1, len(list(filter(None, split[0].as_py()))) - 1)
                yield self._parse(split, width, lines + 1 + filled)
            lines += len(rows)

    def _parse(self, split: pa.ListArray, width: int, lines: np.ndarray) -> Batch:
        fields, offsets = split.values, to_numpy(split.offsets).astype(np.int64)
        words = fields.take(to_arrow(offsets[:-1])).to_pylist()
        for row in np.flatnonzero(np.diff(offsets) != width + 1).tolist():
            found = list(filter(None, split[row].as_py()))
            # A few of the published GloVe's words hold spaces, as ". . ." does.
            if len(found) <= width or any(map(_NUMBER.fullmatch, found[1:-width])):
                problem = f"it has {len(found) - 1} numbers, and a vector here has {width}"
                raise self._fault(f"line {lines[row]:,}", f"{problem}. Correct it, or get the file again if it is cut")
            words[row] = " ".join(found[:-width])
        numbers = fields.take(to_arrow(ranges(offsets[1:] - width, np.full(len(words), width))[0]))
        try:
            block = to_numpy(numbers.cast(pa.float32()))
            bad = np.flatnonzero(~np.isfinite(block))
        except pa.ArrowInvalid:
            bad = np.flatnonzero(~to_numpy(pc.match_substring_regex(numbers, f"^(?:{_NUMBER.pattern})$")))
        if len(bad):
            problem = f"{numbers[bad[0]].as_py()[:40]!r} is not a finite number"
            raise self._fault(f"line {lines[bad[0] // width]:,}", f"{problem}. A line is a word and then its numbers")
        return words, block.reshape(len(words), width)
