"""Guesses what makes a document in plain text. A guess can be wrong, so `ingest` never deduplicates what it cuts."""

import re
from collections.abc import Sequence

from stages.corpus.sentences import STOPS, WIDE_STOPS, WRAP_NARROWEST, WRAP_WIDEST
from stages.corpus.sources import Documents
from stages.corpus.streams import BLANK_LINE, Stream, codec

SHORT_FILE_BYTES = 128 << 10
MIN_SHORT_FILES = 10
SAMPLE_BYTES = 256 << 10
MAX_LINES_PER_BLOCK = 200
MAX_COMPRESSION_RATIO = 5
SENTENCE_END = re.compile(rf"[{STOPS}](?![\w{STOPS}])|[{WIDE_STOPS}]")


def is_file_collection(largest: Stream, file_count: int) -> bool:
    """Return whether a source is many short files, each of which is one document."""
    return file_count >= MIN_SHORT_FILES and len(largest.head(SAMPLE_BYTES)) < SHORT_FILE_BYTES


def guess_documents(stream: Stream) -> Documents:
    """Choose the boundary for one file, from its first `SAMPLE_BYTES`."""
    sample = stream.head(SAMPLE_BYTES)
    separator_count = len(list(filter(bytes.strip, re.split(BLANK_LINE, sample)))) - 1
    if sample.count(b"\n") < MAX_LINES_PER_BLOCK * separator_count:
        return "blank-line"
    lines = list(filter(bytes.strip, sample.split(b"\n")))
    max_size = stream.file.size * (MAX_COMPRESSION_RATIO if codec(stream.file) else 1)
    if len(lines) < 2:
        return "file" if stream.file.size < SAMPLE_BYTES and len(sample) < SHORT_FILE_BYTES else "line"
    if not (_is_hard_wrapped(lines) or _is_indented(lines)):
        return "line"
    if separator_count:
        return "blank-line"
    return "file" if max_size <= stream.source.limit else "line"


def _is_hard_wrapped(lines: Sequence[bytes]) -> bool:
    """Return whether `lines` are punctuated prose in which many lines reach one width in mid-sentence."""
    width = sorted(map(len, lines))[len(lines) * 19 // 20]
    if not WRAP_NARROWEST <= width <= WRAP_WIDEST:
        return False
    sentence_count = 0
    wrapped_count = 0
    for line in lines:
        text = line.decode()
        sentence_count += len(SENTENCE_END.findall(text))
        wrapped_count += len(line) >= 0.85 * width and text.rstrip(" \t,;-，、")[-1:].isalnum()
    return 3 * wrapped_count >= len(lines) and 5 * sentence_count >= len(lines)


def _is_indented(lines: Sequence[bytes]) -> bool:
    """Return whether indentation structures `lines`, as it does source code."""
    return 0.2 < sum(line.startswith((b"  ", b"\t")) for line in lines) / len(lines) < 0.98
