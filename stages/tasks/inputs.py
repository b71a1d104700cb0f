"""Texts, or pairs of them, as rows in a family's template."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from stages.tokenization.arrays import ranges
from stages.tokenization.encoding import Tokens, encode, unknown_in_rows
from stages.tokenization.spans import Spans, as_lists, fit_pair, from_lists, join
from stages.tokenization.vocabulary import Template, Vocabulary

Keep = Literal["start", "end", "ends"]
Layout = Template | Literal["bare"]

# Each part is a text or a role, with its segment. The summary token is CLS, or with no CLS the last one.
_LAYOUTS: dict[Layout, tuple[list[tuple[str, int]], list[tuple[str, int]]]] = {
    "bert": ([("cls", 0), ("A", 0), ("sep", 0)], [("cls", 0), ("A", 0), ("sep", 0), ("B", 1), ("sep", 1)]),
    "xlnet": ([("A", 0), ("sep", 0), ("cls", 2)], [("A", 0), ("sep", 0), ("B", 1), ("sep", 1), ("cls", 2)]),
    "causal": ([("eod", 0), ("A", 0)], [("eod", 0), ("A", 0), ("eod", 0), ("B", 0)]),
    "source": ([("A", 0), ("eod", 0)], []),
    "bare": ([("A", 0)], [("A", 0), ("B", 0)]),
}


class Arranged(NamedTuple):
    columns: dict[str, pa.Array]
    """`tokens`, `segments` and, for a `word` vocabulary, the spellings of the `unknown` ones."""
    source: np.ndarray
    """Where each token of the rows came from in the encoded texts; past their end for a marker."""
    lengths: np.ndarray

    def marking(self, positions: np.ndarray) -> np.ndarray:
        """For each token, whether it is at its row's position."""
        marks = np.zeros(len(self.source), bool)
        marks[self.lengths.cumsum() - self.lengths + positions] = True
        return marks

    def table(self, read: np.ndarray, example: np.ndarray, truncated: np.ndarray, **more: pa.Array) -> pa.Table:
        """`read` marks the tokens whose output is wanted, and `truncated` counts those that each row lost."""
        told = {"read": as_lists(read, self.lengths), "example": example, "truncated": truncated}
        return pa.table(self.columns | told | more)


def room_in(layout: Layout, length: int, is_pair: bool) -> int:
    return length - sum(part not in "AB" for part, _ in _LAYOUTS[layout][is_pair])


def arrange(vocabulary: Vocabulary, layout: Layout, tokens: Tokens, *sides: Sequence[Spans]) -> Arranged:
    """Rows whose first text, and perhaps second, are each made of these spans of `tokens`."""
    markers: list[int] = []
    parts: list[tuple[Spans, int]] = []
    count = len(sides[0][0].starts)
    for part, segment in _LAYOUTS[layout][len(sides) - 1]:
        if part in "AB":
            parts += [(spans, segment) for spans in sides["AB".index(part)]]
        else:
            parts.append((Spans.single(len(tokens.ids) + len(markers), count), segment))
            markers.append(getattr(vocabulary, part))
    source, lengths = join([spans for spans, _ in parts])
    segments = np.repeat(
        np.tile(np.array([segment for _, segment in parts], np.uint8), count),
        np.stack([spans.lengths for spans, _ in parts], axis=1).ravel(),
    )
    ids = np.append(tokens.ids, np.array(markers, vocabulary.dtype))[source]
    columns = {"tokens": as_lists(ids, lengths), "segments": as_lists(segments, lengths)}
    if tokens.unknown is not None:
        columns["unknown"] = unknown_in_rows(vocabulary, tokens, ids, source, lengths)
    return Arranged(columns, source, lengths)


def encode_some(vocabulary: Vocabulary, texts: pa.Array | pa.ChunkedArray) -> Tokens:
    """As `encode`, but a text that gives no token, such as a lone control character, gets an UNK."""
    tokens = encode(vocabulary, texts)
    is_empty = np.diff(tokens.offsets) == 0
    places, unknown = tokens.offsets[:-1][is_empty], tokens.unknown
    if unknown is not None and len(places):
        before = np.append(0, np.cumsum(tokens.ids == vocabulary.unk))[places]
        unknown = pa.concat_arrays([unknown, pa.array([""])]).take(
            np.insert(np.arange(len(unknown)), before, len(unknown))
        )
    ids = np.insert(tokens.ids, places, vocabulary.unk) if len(places) else tokens.ids
    return Tokens(ids, tokens.offsets + np.append(0, is_empty.cumsum()), None, unknown)


def summarised(vocabulary: Vocabulary, layout: Layout, texts: pa.Table, length: int, keep: Keep) -> pa.Table:
    """One row for each of `texts`, which has `text` and perhaps `text_pair`, read at its summary token."""
    is_pair, count = "text_pair" in texts.column_names, len(texts)
    halves = pa.chunked_array(texts["text"].chunks + (texts["text_pair"].chunks if is_pair else []))
    tokens = (encode_some if layout == "bare" else encode)(vocabulary, halves)
    starts, lengths = tokens.offsets[:-1].reshape(-1, count), np.diff(tokens.offsets).reshape(-1, count)
    kept = fit_pair(lengths[0], lengths[-1] * is_pair, room_in(layout, length, is_pair))
    sides = []
    for whole, size in zip(map(Spans, starts, lengths, strict=True), kept, strict=False):
        front = {"start": size, "end": 0 * size, "ends": size // 4}[keep]
        sides.append([whole.cut(front), whole.cut(size - front, from_front=True)])
    rows = arrange(vocabulary, layout, tokens, *sides)
    read = rows.marking(0 * rows.lengths if layout == "bert" else rows.lengths - 1)
    return rows.table(read, np.arange(count), lengths.sum(0) - kept[0] - kept[1])


class Windows(NamedTuple):
    example: np.ndarray
    spans: Spans
    own: Spans
    """The middles, which cover each text once."""


def windows(texts: Spans, room: np.ndarray, overlap: int) -> Windows:
    """Stretches of at most `room` tokens that cover each text. Neighbours share `overlap`, or at most half."""
    shared = np.minimum(overlap, room // 2)
    counts = np.maximum(1, -((shared - texts.lengths) // (room - shared)))
    example, number = np.repeat(np.arange(len(counts)), counts), ranges(0 * counts, counts)[0]
    room, shared, end = room[example], shared[example], (texts.starts + texts.lengths)[example]
    starts = texts.starts[example] + number * (room - shared)
    own_stops = np.where(number == counts[example] - 1, end, starts + room - shared + shared // 2)
    spans = Spans.between(starts, np.minimum(starts + room, end))
    return Windows(example, spans, Spans.between(starts + (number > 0) * (shared // 2), own_stops))


def unknown_counts(rows: pa.Table, vocabulary: Vocabulary) -> tuple[np.ndarray, int]:
    """The unknown tokens of each laid-out row, and how many tokens all their texts have."""
    tokens, lengths = from_lists(rows["tokens"])
    is_unknown = np.zeros(len(tokens), bool) if vocabulary.kind == "bpe" else tokens == vocabulary.unk
    ordinary = int(np.isin(tokens, vocabulary.special_ids, invert=True).sum())
    return np.add.reduceat(is_unknown, lengths.cumsum() - lengths, dtype=int), ordinary + int(is_unknown.sum())
