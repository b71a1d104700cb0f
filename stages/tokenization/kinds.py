"""The four kinds of vocabulary as `tokenizers` pipelines: how each normalises text and finds its words.

In every kind a word ends at white space and at punctuation. So a document has the ids of its sentences, though
Chinese has no space between them, and no text can spell a special token.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

Kind = Literal["word", "wordpiece", "unigram", "bpe"]

SPECIAL_TOKENS = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]", "eos": "[EOD]"}
"""By their roles in `transformers`, in the order of their ids."""
UNK = SPECIAL_TOKENS["unk"]

HAN_RANGES = ((0x3400, 0x4DBF), (0x4E00, 0x9FFF))
HAN = "".join(f"{chr(first)}-{chr(last)}" for first, last in HAN_RANGES)
CONTINUATION = "##"
WORD_MARK = "▁"
_UNMARKED = rf"{HAN}\p{{P}}$+<=>^`|~"
"""The first characters of the words that take no `WORD_MARK`: Chinese and punctuation."""
LONGEST_WORDPIECE_WORD = 100

# Unlike GPT-2's pattern, this one keeps Chinese apart from other letters, and joins only repeats of one symbol,
# though not of a closing one, after which a sentence may end.
_BPE_WORD = (
    r"(?<=[a-zA-Z])['’](?:[stmd]|re|ve|ll)(?![a-z])"
    rf"| ?(?:[{HAN}]+|[\p{{L}}\p{{M}}&&[^{HAN}]]+|\p{{N}}+|[\p{{Pe}}\p{{Pf}}'\"]|(\S)\1*)"
    r"|\s+(?!\S)|\s+"
)

GPT2_WORD = r"'(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

# GPT-2's spelling of bytes: the printable ones stand for themselves, and the others take the characters after 255.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_CHARACTER_OF_BYTE = {byte: 256 + index for index, byte in enumerate(_UNPRINTABLE)}
BYTE_OF_CHARACTER = {character: byte for byte, character in _CHARACTER_OF_BYTE.items()}


@dataclass(frozen=True)
class Pieces:
    """What was learned: the ordinary tokens, with their log probabilities (unigram) or their merges (bpe)."""

    tokens: Sequence[str] = ()
    scores: dict[str, float] | None = None
    merges: Sequence[tuple[str, str]] = ()


def marked(kind: Kind, words: pa.Array) -> pa.Array:
    """The words with the mark that unigram's pipeline puts before them."""
    if kind != "unigram":
        return words
    return pc.replace_substring_regex(words, f"^([^{WORD_MARK}{_UNMARKED}])", rf"{WORD_MARK}\1")


def spell_bytes(data: bytes) -> str:
    return data.decode("latin-1").translate(_CHARACTER_OF_BYTE)


def word_splitter(kind: Kind) -> list[pre_tokenizers.PreTokenizer]:
    """The steps that cut normalised text into words, and leave their spelling alone."""
    if kind == "bpe":
        return [pre_tokenizers.Split(Regex(_BPE_WORD), "isolated")]
    if kind == "wordpiece":
        # WordPiece would turn a longer word into UNK.
        return [pre_tokenizers.BertPreTokenizer(), pre_tokenizers.FixedLength(LONGEST_WORDPIECE_WORD)]
    return [pre_tokenizers.BertPreTokenizer(), pre_tokenizers.Split(Regex(f"[{HAN}]+"), "isolated")]


def build_tokenizer(kind: Kind, lowercase: bool, pieces: Pieces) -> Tokenizer:
    tokens = [*SPECIAL_TOKENS.values(), *pieces.tokens]
    ids = {token: index for index, token in enumerate(tokens)}
    steps = word_splitter(kind)
    if kind == "word":
        tokenizer = Tokenizer(models.WordLevel(ids, unk_token=UNK))
    elif kind == "wordpiece":
        tokenizer = Tokenizer(models.WordPiece(ids, unk_token=UNK, max_input_chars_per_word=LONGEST_WORDPIECE_WORD))
        tokenizer.decoder = decoders.WordPiece(cleanup=False)
    elif kind == "unigram":
        scores = pieces.scores or {}
        tokenizer = Tokenizer(models.Unigram([(token, scores.get(token, 0.0)) for token in tokens], ids[UNK]))
        tokenizer.decoder = decoders.Metaspace(WORD_MARK, split=False)
        steps.append(pre_tokenizers.Metaspace(WORD_MARK, split=False))
        steps.append(pre_tokenizers.Split(Regex(rf"\A{WORD_MARK}(?=[{_UNMARKED}])"), "removed"))
    else:
        tokenizer = Tokenizer(models.BPE(ids, list(pieces.merges)))
        tokenizer.decoder = decoders.ByteLevel()
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
    if kind != "bpe":
        tokenizer.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=kind == "wordpiece", strip_accents=False, lowercase=lowercase
        )
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS.values()))
    return tokenizer
