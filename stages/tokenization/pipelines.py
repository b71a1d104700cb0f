"""How finely a tokenizer's text may be cut into units without changing its ids, judged from its definition."""

import json
import re
from collections.abc import Mapping
from functools import cache
from typing import Any, Literal

from tokenizers import Tokenizer

from stages.tokenization.kinds import Kind, Pieces, build_tokenizer

Cutting = Literal["words", "spaces", "texts"]
"""At about every word and punctuation mark; before spaces; or nowhere, which is right for any tokenizer."""
Splitter = Literal["ours", "bert", "gpt2"]

_UNICODE_FORMS = {"NFC", "NFD", "NFKC", "NFKD", "Lowercase"}
_BY_CHARACTER = _UNICODE_FORMS | {"BertNormalizer", "StripAccents", "Precompiled"}


def known_splitter(kind: Kind, definition: Mapping[str, Any]) -> Splitter | None:
    """Whose way of finding words it has, if `units.cut` was written for that way."""
    normalisers = [step["type"] for step in _steps(definition["normalizer"])]
    splitter = definition["pre_tokenizer"] or {}
    if normalisers not in (([], ["NFC"]) if kind == "bpe" else (["BertNormalizer"],)):
        return None
    if splitter == _our_splitter(kind):
        return "ours"
    if kind == "bpe":
        return "gpt2" if _is_gpt2(splitter) else None
    return "bert" if kind == "wordpiece" and splitter.get("type") == "BertPreTokenizer" else None


def cutting_of(kind: Kind, tokenizer: Tokenizer, definition: Mapping[str, Any]) -> Cutting:
    added = definition["added_tokens"]
    known = known_splitter(kind, definition)
    if known and all(token["special"] for token in added) and not (kind == "bpe" and definition["normalizer"]):
        return "words"
    normalise = tokenizer.normalizer.normalize_str if tokenizer.normalizer else str
    for token in added:
        content = normalise(token["content"]) if token["normalized"] else token["content"]
        looks_around = token["rstrip"] or (token["single_word"] and re.search(r"\s", content))
        if re.search(r"\S\s", content) or (looks_around and not token["special"]):
            return "texts"
    return "spaces" if known or _ends_words_at_spaces(definition) else "texts"


def _ends_words_at_spaces(definition: Mapping[str, Any]) -> bool:
    first, *rest = _steps(definition["pre_tokenizer"]) or [{"type": None}]
    normalisers = _steps(definition["normalizer"])
    if _is_gpt2(first):
        return not rest and all(step["type"] in _UNICODE_FORMS for step in normalisers)
    return (
        first["type"] in ("WhitespaceSplit", "Whitespace", "BertPreTokenizer")
        and all(step.get("prepend_scheme") != "first" for step in rest)
        and all(step["type"] in _BY_CHARACTER or _replaces_within_words(step) for step in normalisers)
    )


def _replaces_within_words(step: Mapping[str, Any]) -> bool:
    return step["type"] == "Replace" and bool(re.fullmatch(r"\S+", step["pattern"].get("String", "")))


def _is_gpt2(splitter: Mapping[str, Any]) -> bool:
    return splitter.get("type") == "ByteLevel" and splitter["use_regex"] and not splitter["add_prefix_space"]


def _steps(part: Mapping[str, Any] | None) -> list[Mapping[str, Any]]:
    if part and part["type"] == "Sequence":
        return [step for each in part.get("normalizers", part.get("pretokenizers")) for step in _steps(each)]
    return [part] if part else []


@cache
def _our_splitter(kind: Kind) -> dict[str, Any]:
    return json.loads(build_tokenizer(kind, False, Pieces()).to_str())["pre_tokenizer"]
