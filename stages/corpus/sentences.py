"""Sentence boundaries in cleaned English and Chinese, found for a whole batch at once on its UTF-8 bytes."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stages.corpus.buffers import NEWLINE, SPACE, pack, strings, to_arrow, unpack
from stages.corpus.cleaning import collapse_whitespace

STOPS, WIDE_STOPS = ".!?", "。！？"
CLOSERS, WIDE_CLOSERS = "\"')]", "”’」』）》】"
CONTINUERS, WIDE_CONTINUERS = ",;:.!?", "，、；：。！？"

LEADING = """adm capt cf col dr e.g ft gen gov hon i.e lt maj messrs mlle mme mr mrs ms mt pres prof rep rev sen sgt st
    v viz vs"""
"""Abbreviations that a name or an example follows."""
TRAILING = """al apr approx assn aug ave blvd bros ca ch co corp dec dept ed eds eq esp esq est etc feb fig figs inc
    incl jan jr jul jun lb lbs lit ltd mar no nos nov oct op oz pp pt sec sep sept sp spp sq sr subsp var vol vols"""
"""Abbreviations that end a sentence when a capital follows."""
OPENERS = """A After Also Although An And As At But By During For From He Her His However I If In It Its Many Most My On
    She Since So Some That The Their Then There These They This We What When While With You"""
"""Words that start a sentence even after an initial or `U.S.`."""

WRAP_NARROWEST, WRAP_WIDEST = 30, 200
"""The bytes in a full line of hard-wrapped text."""
MARGIN = 32
"""How far the rules may look beyond either end of the batch."""


def split_sentences(texts: pa.Array) -> pa.Array:
    """A list of sentences for each text, none of which may be empty. A sentence keeps the white space before it."""
    data, offsets = unpack(texts)
    texts, restore_offsets = collapse_whitespace(texts)  # the rules expect single spaces and no indentation
    # A blank line after each text keeps the rules from seeing its neighbours.
    spaced, spaced_offsets = unpack(pc.binary_join_element_wise(texts, strings([b""])[0], strings([b"\n\n"])[0]))
    margin = np.full(MARGIN, NEWLINE, np.uint8)
    page = Page(np.concatenate([margin, spaced, margin]))

    ends = _ends_by_punctuation(page)
    ends = np.sort(np.concatenate([ends, _ends_by_line(page, ends)])) - MARGIN
    ends = ends[np.diff(ends, prepend=-1) > 0]
    firsts = np.searchsorted(ends, spaced_offsets)
    ends -= 2 * np.repeat(np.arange(len(texts)), np.diff(firsts))
    return pa.ListArray.from_arrays(
        to_arrow(firsts.astype(np.int32)), pack(data, np.append(offsets[0], restore_offsets(ends)))
    )


def _byte_set(characters: str) -> np.ndarray:
    table = np.zeros(256, bool)
    table[list(characters.encode())] = True
    return table


def _numbers(words: list[str]) -> np.ndarray:
    return np.sort(np.array([int.from_bytes(word.encode(), "little") for word in words], np.uint64))


def _among(numbers: np.ndarray, known: np.ndarray) -> np.ndarray:
    return known.take(np.searchsorted(known, numbers), mode="clip") == numbers


LOWER, UPPER, DIGIT = (_byte_set("".join(map(chr, range(ord(a), ord(z) + 1)))) for a, z in ("az", "AZ", "09"))
IN_WORD = LOWER | UPPER | DIGIT | _byte_set(".'") | (np.arange(256) >= 0x80)
HAN_LEAD = (np.arange(256) >= 0xE4) & (np.arange(256) <= 0xE9)
FOLDED = (np.arange(256) + 32 * UPPER).astype(np.uint8)


class Page:
    """Bytes that can be read eight at a time, as one number, from any position."""

    def __init__(self, data: np.ndarray) -> None:
        self.data = data
        self.eights: np.ndarray = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))
        self.breaks = np.flatnonzero(data == NEWLINE)
        self.quotes = np.flatnonzero(data == ord('"'))
        self.blank_lines = self.breaks[np.diff(self.breaks, prepend=-1) == 1]
        self.quotes_before_paragraph = np.searchsorted(self.quotes, self.blank_lines)

    def width(self, at: np.ndarray, narrow: str, wide: str) -> np.ndarray:
        """1 where one of the `narrow` characters starts, 3 where one of the `wide` does, else 0."""
        first = self.data[at]
        widths = _byte_set(narrow)[first].astype(np.int8)
        long = np.flatnonzero(first >= 0xE0)
        widths[long] = 3 * _among(self.eights[at[long]] & np.uint64(0xFFFFFF), _numbers(list(wide)))
        return widths

    def paragraph(self, at: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.blank_lines, at, "right") - 1

    def in_quotation(self, at: np.ndarray) -> np.ndarray:
        return (np.searchsorted(self.quotes, at) - self.quotes_before_paragraph[self.paragraph(at)]) % 2 == 1

    def word_from(self, starts: np.ndarray) -> np.ndarray:
        letters = self.eights[starts].view(np.uint8).reshape(-1, 8)
        return _leading(letters, IN_WORD.take(letters))

    def word_until(self, ends: np.ndarray) -> np.ndarray:
        """In lower case, and backwards."""
        letters = self.eights[ends - 8].byteswap().view(np.uint8).reshape(-1, 8)
        return _leading(FOLDED.take(letters), IN_WORD.take(letters))


def _leading(letters: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """Each row of eight `letters` as a number, cut before the first that is not `inside`."""
    outside = (~inside).view("<u8").ravel()
    return letters.view("<u8").ravel() & ((outside & -outside) - np.uint64(1))


def _ends_by_punctuation(page: Page) -> np.ndarray:
    data = page.data
    stops = np.flatnonzero((data == 0x2E) | (data == 0x21) | (data == 0x3F) | (data == 0xE3) | (data == 0xEF))
    widths = page.width(stops, STOPS, WIDE_STOPS)
    stops, widths = stops[widths > 0], widths[widths > 0]
    ends = _past_closers(page, stops + widths, tokenised=data[stops - 1] == SPACE)
    spaced = data[ends] <= SPACE
    follows = ends + spaced
    # Chinese is often typed with ASCII stops, and no space after them.
    chinese = (widths == 3) | (HAN_LEAD[data[follows]] & (HAN_LEAD[data[stops - 3]] | (data[stops] != ord("."))))
    possible = page.width(follows, CONTINUERS, WIDE_CONTINUERS) == 0
    english = possible & spaced & ~chinese
    return np.concatenate([ends[possible & chinese], _english_ends(page, stops[english], ends[english])])


def _past_closers(page: Page, ends: np.ndarray, tokenised: np.ndarray) -> np.ndarray:
    data = page.data
    moving = np.arange(len(ends))
    for _ in range(4):
        apart = tokenised[moving] & (data[ends[moving]] == SPACE)
        at = ends[moving] + apart
        widths = page.width(at, CLOSERS, WIDE_CLOSERS)
        moving, at, apart, widths = (each[widths > 0] for each in (moving, at, apart, widths))
        # A straight quote that might as well open the next sentence closes this one only if a quotation is open.
        doubtful = (data[at + 1] > SPACE) | (apart & (data[at + 1] == SPACE))
        opens = doubtful & (data[at] == ord('"')) & ~page.in_quotation(at)
        opens |= apart & (data[at] == ord("'")) & (data[at + 1] != ord("'"))
        moving = moving[~opens]
        ends[moving] = (at + widths)[~opens]
    return ends


def _english_ends(page: Page, stops: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Of stops with white space after them, those that end a sentence."""
    data = page.data
    tokenised = data[stops - 1] == SPACE
    period = data[stops] == ord(".")
    closed = ends > stops + 1
    follows = data[ends + 1]
    word = page.word_until(stops - tokenised)
    last, before_last = word.view(np.uint8)[::8], word.view(np.uint8)[1::8]
    ellipsis = last == ord(".")

    initial = LOWER[last] & ((before_last == 0) | (before_last == ord(".")))
    initial[initial] = ~_among(page.word_from(ends[initial] + 1), _numbers(OPENERS.split()))
    item_number = DIGIT[last] & ((data[stops - 2] == NEWLINE) | (DIGIT[before_last] & (data[stops - 3] == NEWLINE)))
    leading = _among(word, _numbers(LEADING[::-1].split()))
    trailing = _among(word, _numbers(TRAILING[::-1].split())) & ~UPPER[follows]

    abbreviation = period & (leading | trailing | initial | item_number) & ~(closed & UPPER[follows])
    runs_on = LOWER[follows] & ((period & ellipsis) | (~period & closed & ~tokenised))  # "Stop!" she said.
    return ends[~(abbreviation | runs_on) | (follows == NEWLINE)]


def _ends_by_line(page: Page, punctuated: np.ndarray) -> np.ndarray:
    """A line break ends a sentence, unless it only wraps a paragraph of punctuated prose to a width."""
    lengths = np.diff(page.breaks) - 1
    ends, lengths = page.breaks[1:][lengths > 0], lengths[lengths > 0]
    paragraphs = page.paragraph(ends)
    widest = np.zeros(len(page.blank_lines), np.int64)
    np.maximum.at(widest, paragraphs, lengths)
    prose = np.zeros(len(page.blank_lines), bool)
    prose[page.paragraph(punctuated)] = True

    follows = page.data[ends + 1]
    full = lengths >= np.maximum(WRAP_NARROWEST, 0.7 * widest[paragraphs])
    wrapped = prose[paragraphs] & (widest[paragraphs] <= WRAP_WIDEST) & (full | LOWER[follows])
    return ends[~wrapped | (follows == NEWLINE)]
