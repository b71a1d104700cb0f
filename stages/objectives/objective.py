"""What an objective provides: rows from text, a draw for each row, and batches."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import pyarrow as pa
from rich.text import Text as Styled

from stages.corpus.buffers import to_numpy
from stages.corpus.randomness import bits
from stages.models.packing import Batch
from stages.tokenization.encoding import Tokens, encode, unknown_in_rows
from stages.tokenization.spans import Spans, as_lists, join
from stages.tokenization.vocabulary import Vocabulary

if TYPE_CHECKING:
    from rich.console import RenderableType


@dataclass(frozen=True)
class Text:
    """Encoded documents, with the boundaries of their sentences and their own as token offsets."""

    tokens: Tokens
    sentences: np.ndarray
    documents: np.ndarray

    @classmethod
    def encode(cls, vocabulary: Vocabulary, documents: pa.ListArray, word_starts: bool) -> Text:
        tokens = encode(vocabulary, documents.flatten(), word_starts)
        first_sentences = to_numpy(documents.offsets)
        # Dropping repeated boundaries drops whatever encoded to nothing.
        boundaries = tokens.offsets, tokens.offsets[first_sentences - first_sentences[0]]
        return cls(tokens, *(each[np.diff(each, prepend=-1) > 0] for each in boundaries))

    def __len__(self) -> int:
        return len(self.tokens.ids)

    def reversed(self) -> Text:
        ids, offsets, starts, unknown = (
            self.tokens.ids,
            self.tokens.offsets,
            self.tokens.word_starts,
            self.tokens.unknown,
        )
        tokens = Tokens(
            ids=ids[::-1],
            offsets=len(self) - offsets[::-1],
            word_starts=None if starts is None else np.append(starts[1:], True)[::-1],
            unknown=None if unknown is None else unknown[::-1],
        )
        return Text(tokens, len(self) - self.sentences[::-1], len(self) - self.documents[::-1])

    def stream(self, separator: int) -> np.ndarray:
        """The index of all the tokens in order, with `separator` after each document."""
        documents = Spans.between(self.documents[:-1], self.documents[1:])
        return join([documents, Spans.single(separator, len(documents.starts))])[0]


@dataclass
class Built:
    """A chunk's rows, by stream, and what is worth counting about them."""

    streams: dict[str, pa.Table]
    counts: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class Objective:
    """A subclass's own fields are the options of `shard` that it takes."""

    vocabulary: Vocabulary
    length: int
    seed: int

    draw_columns: ClassVar[tuple[str, ...]] = ()
    marker_roles: ClassVar[tuple[str, ...]]
    """The special tokens in its rows."""

    @property
    def needs_word_starts(self) -> bool:
        return False

    @property
    def streams(self) -> tuple[str, ...]:
        """The separate runs of rows that a split has."""
        return ("forward",)

    def build(self, text: Text, key: np.ndarray, training: bool) -> Built:
        raise NotImplementedError

    def check(self, counts: Counter[str]) -> Sequence[str]:
        """Refuse a training split that cannot serve, given its totals. Gives notes for the user."""
        return ()

    def draw(self, rows: pa.Table, number: int) -> dict[str, pa.Array]:
        """The `draw_columns` of `rows`: a pure function of the seed, each row and `number`."""
        return {}

    def tally(self, rows: pa.Table) -> Counter[str]:
        """Counts of the first draw of stored rows."""
        return Counter()

    def rates(self, counts: Counter[str]) -> dict[str, float]:
        """From the sum of the tallies."""
        return {}

    def batch(self, rows: pa.Table) -> Batch:
        """`rows` have one draw's columns."""
        raise NotImplementedError

    def describe(self, rows: pa.Table) -> Iterator[RenderableType]:
        raise NotImplementedError

    def shown(self, token: int, prefix: str = "", style: str = "") -> Styled:
        """A token in a description. Special ones are dim."""
        style = style or ("dim" if token in self.vocabulary.special_ids else "")
        return Styled.assemble((prefix + self.spelling(token), style), " ")

    def spelling(self, token: int) -> str:
        if self.vocabulary.kind != "bpe":
            return self.vocabulary.token(token)
        return self.vocabulary.decode([token]).replace(" ", "▁").replace("\n", "↵")

    def row_keys(self, rows: pa.Table, number: int) -> np.ndarray:
        return bits(bits(self.seed, number), to_numpy(rows["row"].combine_chunks()))

    @property
    def position_dtype(self) -> type[np.unsignedinteger]:
        return np.uint8 if self.length <= 256 else np.uint16

    def markers(self, text: Text) -> range:
        """Indices just past the text, which stand for the `marker_roles` in `columns`."""
        return range(len(text), len(text) + len(self.marker_roles))

    def columns(self, text: Text, index: np.ndarray, lengths: np.ndarray) -> dict[str, pa.Array]:
        """The token columns of rows whose tokens are at `index` in the text."""
        vocabulary, tokens = self.vocabulary, text.tokens
        markers = np.array([getattr(vocabulary, role) for role in self.marker_roles], vocabulary.dtype)
        ids = np.concatenate([tokens.ids, markers])[index]
        columns = {"tokens": as_lists(ids, lengths)}
        if tokens.word_starts is not None:
            columns["word_starts"] = as_lists(np.append(tokens.word_starts, [True] * len(markers))[index], lengths)
        if tokens.unknown is not None:
            columns["unknown"] = unknown_in_rows(vocabulary, tokens, ids, index, lengths)
        return columns
