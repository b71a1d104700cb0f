"""More tokens for a vocabulary that a model was trained with.

They join the tokenizer's own pieces. As added tokens they would be cut out of the middle of other words, and leave
the rest of those words without their continuation marks.
"""

import json
import re
from collections.abc import Sequence

import numpy as np
from tokenizers import Tokenizer

from stages.tokenization.counting import WordCounts
from stages.tokenization.kinds import CONTINUATION, HAN, LONGEST_WORDPIECE_WORD, spell_bytes
from stages.tokenization.reading import read_words
from stages.tokenization.vocabulary import Vocabulary


def can_extend(base: Vocabulary) -> bool:
    """Not a unigram one, where a new piece would need a probability, and would change how other words are cut."""
    return base.kind in ("wordpiece", "bpe") and base.splitter is not None


def extend(base: Vocabulary, tokens: Sequence[str]) -> Vocabulary:
    """`tokens` take the ids after the last."""
    if not tokens:
        return base
    definition = json.loads(base.definition)
    model = definition["model"]
    # `tokenizers` would renumber any added token that is not among the pieces, to follow them.
    model["vocab"] |= {token["content"]: token["id"] for token in definition["added_tokens"]}
    model["vocab"] |= {token: index for index, token in enumerate(tokens, base.size)}
    if base.kind == "bpe":
        model["ignore_merges"] = True  # a word that is a token is taken whole, and all others merge as before
    named = {role: base.token(index) for role, index in base.roles.items()}
    return Vocabulary.of(Tokenizer.from_str(json.dumps(definition)), named)


def missing_words(base: Vocabulary, words: WordCounts, most: int, min_count: int) -> list[str]:
    """The tokens that would shorten the text most. Numbers are left in pieces, and Chinese has no spaces to go by."""
    words = words[words.counts >= min_count]
    if not len(words):
        return []
    pieces = np.bincount(read_words(base, words.words).owners, minlength=len(words))
    saved = words.counts * (pieces - 1)
    added = [token.content for token in base.tokenizer.get_added_tokens_decoder().values() if not token.special]
    unsuitable = re.compile("|".join([f"[{HAN}]", *map(re.escape, added)]))
    ranked = words[np.argsort(-saved, kind="stable")[: np.count_nonzero(saved > 0)]].words.to_pylist()
    chosen = [word for word in ranked if any(map(str.isalpha, word)) and not unsuitable.search(word)][:most]
    return [spell_bytes(word.encode()) for word in chosen] if base.kind == "bpe" else chosen


def missing_characters(base: Vocabulary, words: WordCounts) -> list[str]:
    """Those for want of which some word is UNK, each in the form that its place in the word needs."""
    if base.kind == "bpe":
        return []
    read = read_words(base, words.words)
    unknown = words[np.unique(read.owners[read.ids == base.unk])].words.to_pylist()
    forms = dict.fromkeys(
        CONTINUATION * (place > 0) + character
        for word in unknown
        if len(word) <= LONGEST_WORDPIECE_WORD
        for place, character in enumerate(word)
    )
    return [form for form in forms if base.tokenizer.token_to_id(form) is None]


def old_pieces(base: Vocabulary, other: Vocabulary) -> list[list[int]] | None:
    """For each token that `other` adds to `base`, the ids that stood for it. None unless it is `base` extended."""
    tokens = [other.tokenizer.id_to_token(index) or "" for index in range(base.size, other.size)]
    if not (tokens and all(tokens) and can_extend(base)) or extend(base, tokens).digest != other.digest:
        return None
    words = tokens if base.kind == "bpe" else [token.removeprefix(CONTINUATION) for token in tokens]
    return [[piece.id for piece in base.tokenizer.model.tokenize(word)] for word in words]
