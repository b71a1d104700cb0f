"""Has `tokenizers` encode many short strings in one call, which is much quicker than a call for each."""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import AddedToken, Tokenizer, pre_tokenizers

from stages.corpus.buffers import lengths_of, offsets_of, to_arrow, to_numpy
from stages.tokenization.arrays import code_points, sizes_of
from stages.tokenization.kinds import HAN, LONGEST_WORDPIECE_WORD, marked
from stages.tokenization.vocabulary import Vocabulary

_STRINGS_PER_CALL = 256
_WALL = "x y"
"""Parts units where a space would be a token. No unit holds it, since text is cut before such a space."""


@dataclass(frozen=True)
class Reading:
    """The tokens of some strings."""

    ids: np.ndarray
    owners: np.ndarray
    """Which string each token came from."""
    word_starts: np.ndarray
    joined: str
    spans: np.ndarray
    """Each token's characters in `joined`."""
    starts: np.ndarray
    """Each string's first character in `joined`."""

    def spellings(self, tokens: np.ndarray) -> Iterator[str]:
        return (self.joined[start:end] for start, end in self.spans[tokens].tolist())

    def positions(self) -> np.ndarray:
        """How many bytes into its string each token's first character is."""
        byte_of_character = np.flatnonzero(np.frombuffer(self.joined.encode(), np.uint8) & 0xC0 != 0x80)
        return byte_of_character[self.spans[:, 0]] - byte_of_character[self.starts[self.owners]]


def plain_words(units: pa.Array, vocabulary: Vocabulary) -> tuple[np.ndarray, pa.Array]:
    """Which units are one plain word, and those words normalised. Most are, and Arrow is far quicker at them."""
    chinese = "" if vocabulary.isolates_chinese_characters else f"|[{HAN}]+"
    is_plain = to_numpy(pc.match_substring_regex(units, f"^(?: ?[a-zA-Z]+| ?[0-9]+{chinese})$"))
    is_plain = is_plain & (lengths_of(units) <= LONGEST_WORDPIECE_WORD)
    words = units.filter(to_arrow(is_plain))
    if vocabulary.kind != "bpe":
        words = pc.ascii_ltrim(pc.ascii_lower(words) if vocabulary.tokenizer.normalizer.lowercase else words, " ")
    return is_plain, words


def read_units(vocabulary: Vocabulary, units: pa.Array) -> Reading:
    """The whole pipeline, for what `units.cut` gives."""
    if vocabulary.kind == "bpe":
        return _read_bytes(vocabulary, vocabulary.tokenizer.pre_tokenizer, units)
    return _read(vocabulary.tokenizer, " ", units.to_pylist())


def read_apart(vocabulary: Vocabulary, units: pa.Array) -> Reading:
    """The whole pipeline on each unit by itself, which is right for any tokenizer."""
    strings = units.to_pylist()
    found_ids, found_owners, found_spans = [], [], []
    for index in range(0, len(strings), _STRINGS_PER_CALL):
        some = strings[index : index + _STRINGS_PER_CALL]
        encoding = vocabulary.tokenizer.encode(some, is_pretokenized=True, add_special_tokens=False)
        found_ids.append(np.array(encoding.ids, np.int64))
        found_owners.append(index + np.array(encoding.word_ids, np.int64))
        found_spans.append(np.fromiter(chain.from_iterable(encoding.offsets), np.int64).reshape(-1, 2))
    ids, owners, spans = map(np.concatenate, (found_ids, found_owners, found_spans))
    # A space after each string keeps every span inside `joined`, and words from running on.
    joined, starts = " ".join([*strings, ""]), offsets_of(sizes_of(strings) + 1)[:-1]
    spans += starts[owners, None]
    word_starts = ~_continues_word(joined, spans) | (np.diff(owners, prepend=-1) != 0)
    return Reading(ids, owners, word_starts, joined, spans, starts)


def _continues_word(text: str, spans: np.ndarray) -> np.ndarray:
    """Judged from the text, since to SentencePiece a word runs on through punctuation."""
    distinct, points = np.unique(code_points(text), return_inverse=True)
    classes = np.array([unicodedata.category(chr(point))[0] for point in distinct.tolist()])[points]
    in_word, is_space = np.isin(classes, ["L", "M", "N"]), classes == "Z"
    (start, _), (last_start, last_end) = spans.T, np.roll(spans, 1, axis=0).T
    shares_character = start < last_end  # as its bytes do, and a word's mark with its first letter
    after_own_space = is_space[last_start] & (last_start + 1 == start) & ~is_space[start]
    return shares_character | (in_word[start - 1] & in_word[start]) | after_own_space


def read_words(vocabulary: Vocabulary, words: pa.Array) -> Reading:
    """The model alone, for words that are normalised and split already."""
    if vocabulary.kind == "bpe":
        return _read_bytes(vocabulary, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False), words)
    tokenizer = Tokenizer(vocabulary.tokenizer.model)
    tokenizer.pre_tokenizer = pre_tokenizers.CharDelimiterSplit(" ")
    return _read(tokenizer, " ", marked(vocabulary.kind, words).to_pylist())


def _read_bytes(vocabulary: Vocabulary, pre_tokenizer: pre_tokenizers.PreTokenizer, strings: pa.Array) -> Reading:
    tokenizer = Tokenizer(vocabulary.tokenizer.model)
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.add_tokens([AddedToken(_WALL, normalized=False)])
    return _read(tokenizer, _WALL, strings.to_pylist())


def _read(tokenizer: Tokenizer, separator: str, strings: list[str]) -> Reading:
    found_ids, found_words, found_spans, start = [], [], [], 0
    for index in range(0, len(strings), _STRINGS_PER_CALL):
        joined = separator.join(strings[index : index + _STRINGS_PER_CALL])
        encoding = tokenizer.encode(joined, add_special_tokens=False)
        found_ids.append(np.array(encoding.ids, np.int64))
        found_words.append(np.array(encoding.word_ids, np.int64))
        found_spans.append(start + np.fromiter(chain.from_iterable(encoding.offsets), np.int64).reshape(-1, 2))
        start += len(joined) + len(separator)
    ids, words, spans = map(np.concatenate, (found_ids, found_words, found_spans))

    lengths = sizes_of(strings)
    starts = offsets_of(lengths + len(separator))[:-1]
    owners = np.searchsorted(starts, spans[:, 0], "right") - 1
    word_starts = (np.diff(words, prepend=-1) != 0) | (np.diff(owners, prepend=-1) != 0)
    kept = spans[:, 0] < (starts + lengths)[owners]  # the rest are separators
    return Reading(ids[kept], owners[kept], word_starts[kept], separator.join(strings), spans[kept], starts)
