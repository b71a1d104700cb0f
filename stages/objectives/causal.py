"""Predicting each next token, in either direction."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from rich.text import Text as Styled

from pipeline.errors import UserError
from stages.model_io.character_ids import encode_characters
from stages.models.packing import Batch, CharacterIds, pack_sequences
from stages.objectives.objective import Built, Objective, Text
from stages.tokenization.spans import Spans, from_lists, join, padded


@dataclass(frozen=True)
class NextToken(Objective):
    """A row is `length` inputs and one more token, with which the next row starts: so each is predicted once."""

    direction: Literal["forward", "backward", "both"]
    """`both` is for ELMo, and its batches spell their words."""

    marker_roles = ("eod",)

    @property
    def streams(self) -> tuple[str, ...]:
        return ("forward", "backward") if self.direction == "both" else (self.direction,)

    def build(self, text: Text, key: np.ndarray, training: bool) -> Built:
        if self.direction == "both" and self.vocabulary.kind != "word":
            raise UserError("`direction: both` is for ELMo, which reads whole words; use a vocabulary of `kind: word`")
        return Built({way: self._rows(text, way == "backward") for way in self.streams})

    def _rows(self, text: Text, backward: bool) -> pa.Table:
        text = text.reversed() if backward else text
        (eod,) = self.markers(text)
        stream = np.append(eod, text.stream(eod))
        starts = np.arange(0, len(stream) - 1, self.length)
        index, lengths = join([Spans.between(starts, np.minimum(starts + self.length + 1, len(stream)))])
        marks = {"backward": np.full(len(starts), backward)} if self.direction == "both" else {}
        return pa.table({**self.columns(text, stream[index], lengths), **marks})

    def batch(self, rows: pa.Table) -> Batch:
        tokens, lengths = padded(rows["tokens"])
        is_input = np.arange(tokens.shape[1] - 1) < lengths[:, None] - 1
        labels = tokens[:, 1:][is_input].astype(np.int64)
        packed, extras = pack_sequences(tokens, lengths - 1, is_input), dict[str, Any](reuse_length=self.length)
        if self.direction == "both":
            words, index = encode_characters(
                self.vocabulary, from_lists(rows["tokens"])[0], rows["unknown"].combine_chunks().flatten()
            )
            packed = packed._replace(character_ids=CharacterIds(words, np.delete(index, lengths.cumsum() - 1)))
            extras["is_backward"] = rows["backward"].to_numpy().copy()
        return Batch(packed, labels, {"loss": len(labels)}, extras)

    def describe(self, rows: pa.Table) -> Iterator[Styled]:
        for row in rows.to_pylist():
            tokens = row["tokens"]
            heading = f"\n{len(tokens) - 1} tokens to predict, {self.streams[row.get('backward', 0)]}\n"
            yield Styled.assemble((heading, "bold"), *(self.shown(token) for token in tokens))
