"""A vocabulary: a `tokenizers` pipeline and the roles of its special tokens, stored as `transformers` stores them."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Literal, Self

import numpy as np
from tokenizers import Tokenizer, models, processors

from pipeline.errors import UserError
from pipeline.folder import Folder
from stages.tokenization.kinds import HAN, SPECIAL_TOKENS, Kind, Pieces, build_tokenizer
from stages.tokenization.pipelines import Cutting, Splitter, cutting_of, known_splitter

Template = Literal["bert", "xlnet", "causal", "source"]

TOKENIZER = "tokenizer.json"
CONFIG = "tokenizer_config.json"

_KINDS: dict[str, Kind] = {"WordLevel": "word", "WordPiece": "wordpiece", "Unigram": "unigram", "BPE": "bpe"}
# The published BERT and GPT-2 name no roles in their configs, and rely on these.
_USUAL_ROLES = (SPECIAL_TOKENS, {"unk": "<|endoftext|>", "eos": "<|endoftext|>"})
# XLNet names </s> as its end, but was trained with this after each document.
_XLNET_ROLES = {"eos": "<eod>"}
_TEMPLATES = {
    "bert": ("{cls} $A {sep}", "{cls} $A {sep} $B:1 {sep}:1"),
    "xlnet": ("$A {sep} {cls}:2", "$A {sep} $B:1 {sep}:1 {cls}:2"),
    "causal": ("{eos} $A", "{eos} $A {eos} $B"),  # in pretraining, every document follows one
    "source": ("$A {eos}", "$A {eos} $B {eos}"),
    "bare": ("$A", "$A $B"),
}
_CHINESE = f"{HAN}\u3001-\u301f\uff01-\uff0f\uff1a-\uff20"
# Only bpe keeps the spaces around punctuation; for the other kinds these put them where they usually are.
_SPACING = (
    (r" ?([(“]|\[(?![A-Z]+\])) ?", r" \1"),
    (r" (?=[.,;:!?%)\]”])", ""),
    (r" ?(['’]) (?=(?:[stmd]|re|ve|ll)\b)", r"\1"),
    (r" ?([-/]) ", r"\1"),
    (rf"(?<=[{_CHINESE}]) | (?=[{_CHINESE}])", ""),
)


@dataclass(frozen=True)
class Vocabulary:
    kind: Kind
    size: int
    digest: str
    """Identifies the mapping from text to ids, whatever the template."""
    roles: Mapping[str, int] = field(hash=False)
    definition: str = field(repr=False, compare=False)
    """The tokenizer as JSON, which pickles quickly and is parsed once in a process."""
    cutting: Cutting
    splitter: Splitter | None

    @classmethod
    def load(cls, folder: Folder) -> Vocabulary:
        return _loaded(folder.read(TOKENIZER), folder.read(CONFIG))

    @classmethod
    def build(cls, kind: Kind, lowercase: bool, pieces: Pieces) -> Self:
        return cls.of(build_tokenizer(kind, lowercase, pieces), SPECIAL_TOKENS)

    @classmethod
    def of(cls, tokenizer: Tokenizer, named: Mapping[str, str]) -> Self:
        """`named` gives the tokens of roles."""
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.post_processor = None
        definition = tokenizer.to_str()
        ids = {
            role: index
            for names in (*_USUAL_ROLES, named, _XLNET_ROLES if named.get("cls") == "<cls>" else {})
            for role, token in names.items()
            if (index := tokenizer.token_to_id(token)) is not None
        }
        kind, size = _KINDS[type(tokenizer.model).__name__], tokenizer.get_vocab_size()
        if None in map(tokenizer.id_to_token, range(size)):  # a repeated line in a vocab.txt leaves a gap in the ids
            size = max(tokenizer.get_vocab().values()) + 1
        parts = json.loads(definition.partition(',"model":{')[0] + "}")  # the model comes last, and is the bulk
        digest = hashlib.sha256(definition.encode()).hexdigest()
        return cls(kind, size, digest, ids, definition, cutting_of(kind, tokenizer, parts), known_splitter(kind, parts))

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "tokenizer"}

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """Adds no special tokens, and reads "[MASK]" as ordinary text. It is shared, so do not change it."""
        return _parse(self.definition)

    @property
    def pad(self) -> int:
        return self._role("pad")

    @property
    def unk(self) -> int:
        return self._role("unk")

    @property
    def cls(self) -> int:
        return self._role("cls")

    @property
    def sep(self) -> int:
        return self._role("sep")

    @property
    def mask(self) -> int:
        return self._role("mask")

    @property
    def eod(self) -> int:
        return self._role("eos")

    def _role(self, role: str) -> int:
        if role not in self.roles:
            raise UserError(f"this vocabulary has no {role}_token, which is needed here; use one from a `vocab` stage")
        return self.roles[role]

    @property
    def special_ids(self) -> np.ndarray:
        added = self.tokenizer.get_added_tokens_decoder()
        return np.array(sorted(index for index, token in added.items() if token.special), np.int64)

    @property
    def dtype(self) -> type[np.unsignedinteger]:
        return np.uint16 if self.size <= 1 << 16 else np.uint32

    @property
    def isolates_chinese_characters(self) -> bool:
        return getattr(self.tokenizer.normalizer, "handle_chinese_chars", False)

    def token(self, index: int) -> str:
        token = self.tokenizer.id_to_token(int(index))
        if token is None:
            raise IndexError(f"id {index} is not in a vocabulary of {self.size}")
        return token

    def decode(self, ids: Iterable[int]) -> str:
        text = self.tokenizer.decode(list(map(int, ids)), skip_special_tokens=False)
        if self.kind == "bpe":
            return text
        for pattern, replacement in _SPACING:
            text = re.sub(pattern, replacement, text)
        return text.strip()

    def save(
        self,
        folder: Folder,
        template: Template | Literal["bare"] = "bert",
        max_length: int | None = None,
        segmented: bool = True,
        truncates_left: bool = False,
    ) -> None:
        """Write the files that `transformers.AutoTokenizer` reads, set up for one family of models."""
        tokenizer = Tokenizer.from_str(self.definition)
        names = {role: self.token(index) for role, index in self.roles.items()}
        inputs = ["input_ids", "attention_mask"]
        if template in ("causal", "bare"):
            names["bos"] = self.token(self.eod)
        elif segmented and template != "source":
            inputs.insert(1, "token_type_ids")
        has_cls = template in ("bert", "xlnet")
        added = [(self.token(index), index) for index in ([self.cls, self.sep] if has_cls else [self.eod])]
        single, pair = (form.format(**names) for form in _TEMPLATES[template])
        tokenizer.post_processor = processors.TemplateProcessing(single=single, pair=pair, special_tokens=added)
        config = {
            # A family's own class would rebuild the pipeline its own way.
            "tokenizer_class": "PreTrainedTokenizerFast",
            **{f"{role}_token": token for role, token in sorted(names.items())},
            "model_input_names": inputs,
            "padding_side": "left" if template == "xlnet" else "right",
            **({"truncation_side": "left"} if truncates_left else {}),
            "clean_up_tokenization_spaces": False,
            **({"model_max_length": max_length} if max_length else {}),
        }
        folder.write(TOKENIZER, tokenizer.to_str(pretty=True).encode())
        folder.write_json(CONFIG, config)


@lru_cache(maxsize=2)
def _loaded(stored: bytes, stored_config: bytes) -> Vocabulary:
    """A million words take seconds to parse, so that is done once."""
    tokenizer, config = Tokenizer.from_buffer(stored), json.loads(stored_config)
    named = {role: config[f"{role}_token"] for role in SPECIAL_TOKENS if config.get(f"{role}_token")}
    vocabulary = Vocabulary.of(tokenizer, named)
    _disable_special_tokens(tokenizer)
    vars(vocabulary)["tokenizer"] = tokenizer
    return vocabulary


@lru_cache(maxsize=4)
def _parse(definition: str) -> Tokenizer:
    tokenizer = Tokenizer.from_str(definition)
    _disable_special_tokens(tokenizer)
    return tokenizer


def _disable_special_tokens(tokenizer: Tokenizer) -> None:
    """Make `tokenizer` encode the spelling of a special token as ordinary text."""
    tokenizer.encode_special_tokens = True
    if not isinstance(tokenizer.model, models.Unigram):
        return
    definition = json.loads(tokenizer.to_str())
    if known_splitter("unigram", definition):  # it splits at brackets, so no word spells a special token
        return
    # SentencePiece also has them as subwords. No word has a space, and the added tokens keep their ids and spellings.
    special_tokens = {token["content"] for token in definition["added_tokens"] if token["special"]}
    model = definition["model"]
    subwords = [(f" {subword}" if subword in special_tokens else subword, score) for subword, score in model["vocab"]]
    tokenizer.model = models.Unigram(subwords, model["unk_id"], model["byte_fallback"])
