"""Splits raw text into words by the conventions of a tagger's training data."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stages.tokenization.kinds import HAN

Span = tuple[int, int]
SegmentationRules = Callable[[str], list[Span]]

# Scripts without spaces between words: Han, Thai, Lao, Myanmar, Khmer and kana.
_UNSPACED = re.compile(f"[{HAN}\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff]")
_DETACHED_PUNCTUATION = re.compile(r"\s[.,。，！？](?:\s|$)")
_ATTACHED_PUNCTUATION = re.compile(r"\w[。，！？]|\w,\s|\w[.!?]\s*$")
MAX_LEXICON_WORD_LENGTH = 24


def infer_word_conventions(words: pa.Array | pa.ChunkedArray) -> dict[str, bool]:
    """Return the `Setup` fields that parameterize the segmentation rules, from all the training words in order."""
    han_word_count = _match_words(words, f"[{HAN}]").sum()
    return {
        "chinese_words": bool(_match_words(words, f"[{HAN}]{{2}}").sum() > han_word_count / 10),
        "split_letters": _is_split_by_character(words, rf"[^\P{{L}}{HAN}]"),
        "split_digits": _is_split_by_character(words, r"\p{Nd}"),
    }


def build_lexicon(words: pa.Array | pa.ChunkedArray, apply_rules: SegmentationRules) -> str:
    """Return the training words that `apply_rules` may miss, separated by spaces."""
    lexicon = {
        _normalize_word(word)
        for word in words.unique().to_pylist()
        if len(word.split()) == 1
        and len(word) <= MAX_LEXICON_WORD_LENGTH
        and (_UNSPACED.search(word) or len(apply_rules(word)) > 1)
    }
    return " ".join(sorted(lexicon))


@dataclass(frozen=True)
class Segmenter:
    apply_rules: SegmentationRules
    lexicon: frozenset[str]
    is_character_level: bool

    def find_word_spans(self, text: str) -> list[Span]:
        """Return the offsets of the words of `text`. Tokenized text, as `evaluate` stores it, is split at spaces."""
        chunks = list(re.finditer(r"\S+", text))
        is_tokenized = _DETACHED_PUNCTUATION.search(text) and not _ATTACHED_PUNCTUATION.search(text)
        if is_tokenized and not self.is_character_level:
            return [chunk.span() for chunk in chunks]
        return [
            (chunk.start() + start, chunk.start() + stop)
            for chunk in chunks
            for start, stop in self._segment_chunk(chunk[0])
        ]

    def _segment_chunk(self, chunk: str) -> list[Span]:
        """Return the cheapest sequence of lexicon words and rule-based words that covers `chunk`."""
        rule_spans = self.apply_rules(chunk)
        # A lexicon word may start or end inside a rule-based word only in a script without spaces.
        inner_boundaries = {
            match.start() for match in _UNSPACED.finditer(chunk) if unicodedata.category(match[0])[0] != "M"
        }
        boundaries = sorted({0, *(stop for _, stop in rule_spans), *inner_boundaries})
        if len(boundaries) == 2 or not self.lexicon:
            return rule_spans
        rule_starts = {stop: start for start, stop in rule_spans}
        best_paths = {0: (0.0, 0)}  # stop -> (total cost, start of the last word)
        for index, stop in enumerate(boundaries[1:], 1):
            starts = {
                *boundaries[max(0, index - MAX_LEXICON_WORD_LENGTH) : index],
                rule_starts.get(stop, boundaries[index - 1]),
            }
            costs = {
                start: self._compute_cost(
                    chunk[start:stop], start == rule_starts.get(stop), start == boundaries[index - 1]
                )
                for start in starts
            }
            best_paths[stop] = min((best_paths[start][0] + cost, start) for start, cost in costs.items())
        spans = []
        stop = len(chunk)
        while stop:
            start = best_paths[stop][1]
            spans.append((start, stop))
            stop = start
        return spans[::-1]

    def _compute_cost(self, word: str, is_rule_word: bool, is_indivisible: bool) -> float:
        """A lexicon word costs about 1. An unknown word yields to lexicon words that average two characters or more."""
        length = len(word)
        if length <= MAX_LEXICON_WORD_LENGTH and _normalize_word(word) in self.lexicon:
            return 0.9 if is_rule_word else 1.0
        if is_rule_word:
            return 0.6 + length / 2
        return 2.0 * length if is_indivisible else np.inf


def _normalize_word(word: str) -> str:
    """Replace digits by 0, so that one training word such as 1/2 covers every word of its form."""
    return re.sub(r"\d", "0", unicodedata.normalize("NFC", word))


def _match_words(words: pa.Array | pa.ChunkedArray, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(words, pattern))


def _is_split_by_character(words: pa.Array | pa.ChunkedArray, character_class: str) -> bool:
    """Return whether adjacent characters of `character_class` are more often two words than parts of one."""
    is_single = _match_words(words, rf"^{character_class}\p{{M}}*$")
    split_count = (is_single[1:] & is_single[:-1]).sum()
    joined_count = _match_words(words, rf"{character_class}\p{{M}}*{character_class}").sum()
    if split_count == joined_count == 0:
        return bool(_match_words(words, r"^.\p{M}*$").all())
    return bool(split_count > joined_count)
