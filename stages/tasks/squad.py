"""Exact match and F1 of an answer, as SQuAD defines them; for Chinese by character, as MLQA does."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence

from stages.tokenization.kinds import HAN

_NO_PUNCTUATION = dict.fromkeys(map(ord, string.punctuation))


def is_chinese(passage: str) -> bool:
    """An English passage may quote Chinese, and is still scored by word."""
    return len(re.findall(f"[{HAN}]", passage)) > len(re.findall("[A-Za-z]+", passage))


def _units(answer: str, chinese: bool) -> list[str]:
    plain = answer.lower().translate(_NO_PUNCTUATION)
    if not chinese:
        return re.sub(r"\b(a|an|the)\b", " ", plain).split()
    plain = "".join(character for character in plain if not unicodedata.category(character).startswith("P"))
    return re.findall(rf"[{HAN}]|[^\s{HAN}]+", plain)


def score_answer(predicted: str, answers: Sequence[str], chinese: bool) -> tuple[float, float]:
    """Each against the best of `answers`. Where there is none, only the empty prediction is right."""
    own = _units(predicted, chinese)
    golds = [units for answer in answers if (units := _units(answer, chinese))] or [[]]
    f1 = max(
        2 * (Counter(own) & Counter(gold)).total() / (len(own) + len(gold)) if own or gold else 1 for gold in golds
    )
    return float(own in golds), f1
