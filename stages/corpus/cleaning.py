"""Text cleaning. A few passes over the bytes find what needs work, and only that is rewritten."""

import unicodedata
from collections.abc import Callable
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stages.corpus.buffers import NEWLINE, SPACE, offsets_of, pack, strings, to_arrow, to_numpy, unpack
from stages.corpus.markup import may_have_markup, remove_markup

TAB = ord("\t")
BYTE_ORDER_MARK = "\ufeff"
BREAK_HINTS = "\u00ad\u200b\u2060"
"""Soft hyphen, zero-width space and word joiner. They can be content: Thai marks word boundaries with U+200B."""
PLAIN, BLANK, HIDDEN, COMBINING = range(4)


def clean(texts: pa.Array, strip_markup: bool) -> pa.Array:
    """Return `texts` as they are stored: NFC, with "\\n" line endings. A null becomes empty.

    By default, markup, indentation and inner whitespace are preserved. With `strip_markup`, a text is rendered as HTML
    is: tags are removed, entities are decoded and whitespace is collapsed. Keys are computed from that form, and stored
    models were trained on it, so it must not change.
    """
    if not strip_markup:
        return _trim_texts(pack(*_normalize_characters(texts, preserve_layout=True)))
    texts = normalize_text(texts)
    return rewrite_rows(texts, may_have_markup(texts), lambda marked_up: normalize_text(remove_markup(marked_up)))


def normalize_text(texts: pa.Array) -> pa.Array:
    """Return `texts` in NFC, trimmed, without `BREAK_HINTS` and with whitespace collapsed. For labels and names."""
    data, offsets = _normalize_characters(texts, preserve_layout=False)
    return pack(*_cut(data, *_find_redundant_whitespace(data, offsets), offsets))


def collapse_whitespace(cleaned: pa.Array) -> tuple[pa.Array, Callable[[np.ndarray], np.ndarray]]:
    """Reduce each whitespace run to a space, a line break or one blank line, and remove indentation.

    Also returns a function that maps the byte offset of a word's end in the result to its offset in `cleaned`.
    """
    data, offsets = unpack(cleaned)
    data = data.copy()
    data[data == TAB] = SPACE
    starts, ends = _find_redundant_whitespace(data, offsets)
    removed_bytes = offsets_of(ends - starts)
    collapsed_starts = starts - removed_bytes[:-1]

    def restore_offsets(collapsed_offsets: np.ndarray) -> np.ndarray:
        return collapsed_offsets + removed_bytes[np.searchsorted(collapsed_starts, collapsed_offsets)]

    return pack(*_cut(data, starts, ends, offsets)), restore_offsets


def flatten(cleaned: pa.Array) -> pa.Array:
    """Replace line breaks with one space, in texts whose whitespace is collapsed."""
    data, offsets = unpack(cleaned)
    data = data.copy()
    breaks = np.flatnonzero(data == NEWLINE)
    data[breaks] = SPACE
    seconds = breaks[np.diff(breaks, prepend=-2) == 1]
    return pack(*_cut(data, seconds, seconds + 1, offsets))


def _normalize_characters(texts: pa.Array, preserve_layout: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the bytes and offsets of `texts` in NFC. `preserve_layout` keeps tabs and `BREAK_HINTS`."""
    if texts.null_count:
        texts = texts.fill_null("")
    data, offsets = unpack(texts.cast(pa.string()))
    data = data.copy()
    data, offsets = _replace_controls(data, offsets, preserve_layout)

    starts, widths, kinds = _unusual_characters(data, BYTE_ORDER_MARK + ("" if preserve_layout else BREAK_HINTS))
    is_blank = kinds == BLANK
    data[starts[is_blank]] = SPACE
    is_cut = is_blank | (kinds == HIDDEN)
    cut_starts = (starts + is_blank)[is_cut]  # the first byte of a Unicode space is now an ASCII space
    data, offsets, marks = _cut(data, cut_starts, (starts + widths)[is_cut], offsets, starts[kinds == COMBINING])
    return _compose(data, offsets, marks) if len(marks) else (data, offsets)


def _replace_controls(data: np.ndarray, offsets: np.ndarray, preserve_tabs: bool) -> tuple[np.ndarray, ...]:
    """Make every line ending "\\n", and every other ASCII control character a space. Writes to `data`."""
    controls = data < SPACE
    controls ^= data == NEWLINE
    controls |= data == 0x7F
    indices = np.flatnonzero(controls)
    if preserve_tabs:
        indices = indices[data[indices] != TAB]
    returns = indices[data[indices] == ord("\r")]
    paired_returns = returns[data.take(returns + 1, mode="clip") == NEWLINE]
    data[indices] = SPACE
    data[returns] = NEWLINE
    return _cut(data, paired_returns, paired_returns + 1, offsets)


def _trim_texts(texts: pa.Array) -> pa.Array:
    """Remove trailing whitespace and leading blank lines, but not the indentation of the first line."""
    texts = pc.ascii_rtrim_whitespace(texts)
    return rewrite_rows(texts, to_numpy(pc.match_substring_regex(texts, r"\A\s")), _trim_starts)


def _trim_starts(texts: pa.Array) -> pa.Array:
    texts = rewrite_rows(texts, to_numpy(pc.match_substring_regex(texts, r"\A[ \t]*\n")), _remove_leading_lines)
    # One space before a single line is padding after a delimiter, not indentation.
    return rewrite_rows(texts, to_numpy(pc.match_substring_regex(texts, r"\A \S.*\z")), pc.ascii_ltrim_whitespace)


def _remove_leading_lines(texts: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(texts, r"\A\s*\n", "")


def _unusual_characters(data: np.ndarray, removed_characters: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The position, byte count and kind of each character that is not `PLAIN`."""
    beyond_ascii = data[data >= 0x80].tobytes().decode()
    points = np.frombuffer(beyond_ascii.encode("utf-32-le"), np.uint32)
    kind_of = np.zeros(points.max(initial=0) + 1, np.uint8)
    kind_of[points] = 1
    present = np.flatnonzero(kind_of)
    kind_of[present] = [HIDDEN if chr(point) in removed_characters else _kind(point) for point in present.tolist()]
    unusual = np.flatnonzero(kind_of[points])
    starts = np.flatnonzero(data >= 0xC0)[unusual] if len(unusual) else unusual
    return starts, np.where(points[unusual] < 0x800, 2, 3), kind_of[points[unusual]]


@cache
def _kind(point: int) -> int:
    character = chr(point)
    category = unicodedata.category(character)
    if category in ("Zs", "Zl", "Zp", "Cc"):
        return BLANK
    is_jamo = 0x1100 <= point < 0x1200
    return COMBINING if category[0] == "M" or is_jamo or not unicodedata.is_normalized("NFC", character) else PLAIN


def _compose(data: np.ndarray, offsets: np.ndarray, marks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """NFC for the lines that hold `marks`."""

    def compose(lines: pa.Array) -> pa.Array:
        return strings([unicodedata.normalize("NFC", line).encode() for line in lines.to_pylist()])

    edges = np.sort(np.concatenate([offsets, np.flatnonzero(data == NEWLINE)]))
    marked = np.zeros(len(edges) - 1, bool)
    marked[np.searchsorted(edges, marks, "right") - 1] = True
    data, moved = unpack(rewrite_rows(pack(data, edges), marked, compose))
    return data, moved[np.searchsorted(edges, offsets)]


def _find_redundant_whitespace(data: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the starts and ends of the ranges to cut from whitespace runs. Writes each run's remainder to `data`."""
    blank = data <= SPACE
    # A lone blank inside a text is right as it is, and that is nearly all of them.
    suspect = np.zeros(len(data) + 1, bool)
    suspect[1:] = blank
    suspect[:-2] |= blank[1:]
    suspect[offsets] = suspect[offsets - 1] = True
    at = np.flatnonzero(np.logical_and(blank, suspect[:-1], out=blank))
    if not len(at):
        return at, at
    edge = suspect
    edge[:] = False
    edge[offsets] = True
    runs = np.flatnonzero((np.diff(at, prepend=-2) > 1) | edge[at])
    starts = at[runs]
    ends = starts + np.diff(runs, append=len(at))
    breaks = np.add.reduceat(data[at] == NEWLINE, runs)
    data[starts[breaks > 0]] = data[starts[breaks > 1] + 1] = NEWLINE
    kept_ends = starts + np.where(edge[starts] | edge[ends], 0, breaks.clip(1, 2))
    long = kept_ends < ends
    return kept_ends[long], ends[long]


def _cut(data: np.ndarray, starts: np.ndarray, ends: np.ndarray, *positions: np.ndarray) -> tuple[np.ndarray, ...]:
    """`data` without the given ranges, and where each array of `positions` has moved to."""
    if not len(starts):
        return data, *positions
    pieces = pack(data, np.concatenate([[0], np.stack([starts, ends], axis=1).ravel(), [len(data)]]))
    kept, _ = unpack(pieces.take(to_arrow(np.arange(0, len(pieces), 2))))
    removed = offsets_of(ends - starts)
    return kept, *(each - removed[np.searchsorted(ends, each, "right")] for each in positions)


def rewrite_rows(texts: pa.Array, chosen: np.ndarray, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Return `texts` with `change` applied to the rows that the mask `chosen` selects."""
    if not chosen.any():
        return texts
    both = pa.concat_arrays([texts, change(texts.filter(to_arrow(chosen)))])
    return both.take(to_arrow(np.where(chosen, len(texts) + np.cumsum(chosen) - 1, np.arange(len(texts)))))
