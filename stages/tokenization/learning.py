"""From word counts, commonest first, to the pieces of each kind of vocabulary."""

import unicodedata
from dataclasses import dataclass
from itertools import islice

import numpy as np

from pipeline.errors import UserError
from stages.corpus.buffers import lengths_of, offsets_of, unpack
from stages.tokenization.arrays import code_points, sizes_of
from stages.tokenization.counting import WordCounts
from stages.tokenization.kinds import CONTINUATION, SPECIAL_TOKENS, Kind, Pieces, marked, spell_bytes
from stages.tokenization.merges import learn_merges
from stages.tokenization.unigram import learn_unigram

LEARNED_BYTES = 16 << 20
"""Pieces are learned from the commonest distinct words, up to this much text. The alphabet comes from all words."""


def learn(kind: Kind, words: WordCounts, size: int | None, min_count: int) -> Pieces:
    if kind == "word":
        frequent = words[words.counts >= min_count]
        if not len(frequent):
            raise UserError(f"no word occurs {min_count} times in the training split; lower `min_count` or add text")
        return Pieces(frequent.words[: size and size - len(SPECIAL_TOKENS)].to_pylist())
    assert size is not None
    if kind == "bpe":
        return _learn_bpe(words, size)
    spelled = _Spelled.of(kind, words, min_count)
    fix = ", or raise `min_count` to turn the rarest characters into UNK"
    room = _room(size, len(spelled.alphabet), "tokens for the characters of this corpus", fix)
    if kind == "wordpiece":
        return _learn_wordpiece(spelled, room)
    scores = learn_unigram(spelled.symbols, spelled.offsets, spelled.counts, spelled.alphabet, room)
    return Pieces(list(scores), scores=scores)


def learn_characters(words: WordCounts, size: int | None, min_count: int) -> Pieces:
    """The commonest that fit, among them the mark that starts a word."""
    texts = marked("unigram", words.words).to_pylist()
    counts = np.bincount(code_points("".join(texts)), np.repeat(words.counts, sizes_of(texts)))
    points = np.argsort(-counts, kind="stable")[: (counts >= min_count).sum()][: size and size - len(SPECIAL_TOKENS)]
    if not len(points):
        raise UserError(f"no character occurs {min_count} times in the training split; lower `min_count`")
    return Pieces([chr(point) for point in points.tolist()])


def _learned_from(words: WordCounts) -> np.ndarray:
    # Equal counts are in alphabetical order, so they are shuffled, by multiples of the golden ratio, before the cut.
    shuffled = np.arange(len(words), dtype=np.uint32) * np.uint32(0x9E3779B9)
    order = np.lexsort((shuffled, -words.counts))
    chosen = np.zeros(len(words), bool)
    chosen[order] = np.cumsum(lengths_of(words.words)[order]) <= LEARNED_BYTES
    return chosen


def _is_letter(character: str) -> bool:
    """Such a character can turn up inside a word, though the training text only ever started words with it."""
    return character.isalnum() and not unicodedata.name(character, "").startswith("CJK")


def _room(size: int, alphabet: int, what: str, other_fix: str = "") -> int:
    """How many tokens are left to learn."""
    least = alphabet + len(SPECIAL_TOKENS)
    if size < least:
        raise UserError(
            f"`size: {size}` cannot hold the {len(SPECIAL_TOKENS)} special tokens and {alphabet} {what}; "
            f"raise it well above {least}{other_fix}"
        )
    return size - least


@dataclass(frozen=True)
class _Spelled:
    """The words to learn from as numbers in an alphabet: word i is `symbols[offsets[i] : offsets[i + 1]]`."""

    alphabet: list[str]
    symbols: np.ndarray
    offsets: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, kind: Kind, words: WordCounts, min_count: int) -> _Spelled:
        texts, counts = marked(kind, words.words).to_pylist(), words.counts
        lengths = sizes_of(texts)
        starts = offsets_of(lengths)[:-1]
        points = code_points("".join(texts))
        is_common = np.bincount(points, np.repeat(counts, lengths)) >= min_count
        if not is_common.any():
            raise UserError(f"no character occurs {min_count} times in the training split; lower `min_count`")
        chosen = np.logical_and.reduceat(is_common[points], starts) & _learned_from(words)

        # A character has two forms, numbered side by side: at the start of a word, and continuing one.
        forms = 2 * points + (kind == "wordpiece")
        forms[starts] &= ~1
        is_token = (np.bincount(forms, minlength=2 * len(is_common)) > 0) & np.repeat(is_common, 2)
        is_token[::2] = is_common
        if kind == "wordpiece":
            is_token[[2 * point + 1 for point in np.flatnonzero(is_common).tolist() if _is_letter(chr(point))]] = True
        alphabet = [CONTINUATION * (form & 1) + chr(form >> 1) for form in np.flatnonzero(is_token).tolist()]
        symbols = (np.cumsum(is_token, dtype=np.int32) - 1)[forms[np.repeat(chosen, lengths)]]
        return cls(alphabet, symbols, offsets_of(lengths[chosen]), counts[chosen])


def _learn_wordpiece(words: _Spelled, room: int) -> Pieces:
    symbols = list(words.alphabet)
    tokens = dict.fromkeys(symbols)  # two merges can spell the same token
    for left, right in learn_merges(words.symbols, words.offsets, words.counts, len(symbols)):
        if len(tokens) == len(words.alphabet) + room:
            break
        symbols.append(symbols[left] + symbols[right].removeprefix(CONTINUATION))
        tokens[symbols[-1]] = None
    return Pieces(list(tokens))


def _learn_bpe(words: WordCounts, size: int) -> Pieces:
    """Bytes merge into characters, and characters into longer pieces. No piece holds parts of two characters."""
    room = _room(size, 256, "bytes")
    words = words[_learned_from(words)]
    symbols = [spell_bytes(bytes([byte])) for byte in range(256)]
    trailing_byte = -1
    bytes_lacking = [0] * 0x80 + [trailing_byte] * 0x40 + [1] * 0x20 + [2] * 0x10 + [3] * 0x10

    def allowed(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        lacking = np.array(bytes_lacking)
        return np.where(lacking[left] > 0, lacking[right] == trailing_byte, (lacking[left] | lacking[right]) == 0)

    merges = []
    for left, right in islice(learn_merges(*unpack(words.words), words.counts, 256, allowed), room):
        merges.append((symbols[left], symbols[right]))
        symbols.append(symbols[left] + symbols[right])
        bytes_lacking.append(max(0, bytes_lacking[left] - 1))
    return Pieces(list(dict.fromkeys(symbols)), merges=merges)
