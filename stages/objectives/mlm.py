"""BERT's objective: masked tokens, in sentence pairs or in packed rows."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from rich.text import Text as Styled

from pipeline.errors import UserError
from stages.corpus.buffers import to_arrow
from stages.corpus.randomness import below, bits, uniform
from stages.models.packing import IGNORE_INDEX, Batch, pack_sequences, split_documents
from stages.objectives.objective import Built, Objective, Text
from stages.objectives.pairing import NEXT, RANDOM, UNLABELLED, pair
from stages.tokenization.spans import Spans, as_lists, from_lists, join, padded

MASKED_SHARE, RANDOM_SHARE = 0.8, 0.1
_QUOTA, _PRIORITY, _LAST_WORD, _FATE, _REPLACEMENT = range(5)
_POSITION_BITS = np.uint64(0xFFFF)
_NEVER = np.iinfo(np.uint64).max


@dataclass(frozen=True)
class MaskedTokens(Objective):
    nsp: bool
    pairings: int
    mask_rate: float
    whole_words: bool

    draw_columns = ("targets", "replacements")
    marker_roles = ("cls", "sep")

    @property
    def needs_word_starts(self) -> bool:
        return self.whole_words

    def build(self, text: Text, key: np.ndarray, training: bool) -> Built:
        if not self.nsp:
            return Built({"forward": self._packed_rows(text)})
        cls, sep = self.markers(text)
        tables, counts = [], Counter[str]()
        for pairing in range(self.pairings if training else 1):
            first, second, labels, truncated = pair(text.sentences, text.documents, self.length - 3, bits(key, pairing))
            opening, closing = Spans.single(cls, len(labels)), Spans.single(sep, len(labels))
            columns = self.columns(text, *join([opening, first, closing, second, closing]))
            tables.append(self._table(columns, first.lengths + 2, labels))
            counts.update(
                next_pairs=int((labels == NEXT).sum()),
                random_pairs=int((labels == RANDOM).sum()),
                unlabelled_pairs=int((labels == UNLABELLED).sum()),
                truncated_tokens=truncated,
            )
        return Built({"forward": pa.concat_tables(tables)}, counts)

    def _packed_rows(self, text: Text) -> pa.Table:
        cls, sep = self.markers(text)
        stream = np.append(text.stream(sep), cls)  # ends with a SEP and a CLS for every row to share
        size = len(stream) - 2
        starts = np.arange(0, size, self.length - 2)
        body = Spans.between(starts, np.minimum(starts + self.length - 2, size))
        index, lengths = join([Spans.single(size + 1, len(starts)), body, Spans.single(size, len(starts))])
        return self._table(self.columns(text, stream[index], lengths), lengths, np.full(len(starts), UNLABELLED))

    @staticmethod
    def _table(columns: dict[str, pa.Array], first_lengths: np.ndarray, labels: np.ndarray) -> pa.Table:
        is_next = pc.if_else(
            to_arrow(labels == UNLABELLED), pa.nulls(len(labels), pa.bool_()), to_arrow(labels == NEXT)
        )
        return pa.table({**columns, "first_length": to_arrow(first_lengths.astype(np.uint16)), "is_next": is_next})

    def check(self, counts: Counter[str]) -> Sequence[str]:
        if not self.nsp:
            return ()
        if not (counts["next_pairs"] and counts["random_pairs"]):
            raise UserError(
                "next-sentence prediction needs several training documents of two or more sentences, and this corpus "
                "does not have them. Set the source's `documents` (file, blank-line or line) to where a document "
                "really ends, or set `nsp: false` here"
            )
        if counts["unlabelled_pairs"] > counts["next_pairs"] + counts["random_pairs"]:
            return [
                "Most documents are one sentence, so most rows have no next-sentence label; `nsp: false` is faster."
            ]
        return ()

    def draw(self, rows: pa.Table, number: int) -> dict[str, pa.Array]:
        vocabulary = self.vocabulary
        tokens, _ = padded(rows["tokens"], vocabulary.pad)
        keys = self.row_keys(rows, number)
        is_target = self._choose(rows, tokens, keys)
        row, position = np.nonzero(is_target)

        fate = uniform(bits(keys, _FATE)[row], position)
        ordinary = np.delete(np.arange(vocabulary.size, dtype=vocabulary.dtype), vocabulary.special_ids)
        random = ordinary[below(len(ordinary), bits(keys, _REPLACEMENT)[row], position)]
        replacements = np.where(fate < MASKED_SHARE + RANDOM_SHARE, random, tokens[row, position])
        replacements[fate < MASKED_SHARE] = vocabulary.mask
        counts = np.bincount(row, minlength=len(rows))
        return {
            "targets": as_lists(position.astype(self.position_dtype), counts),
            "replacements": as_lists(replacements, counts),
        }

    def _choose(self, rows: pa.Table, tokens: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """[rows, longest]: give every word a random priority, and take words in that order up to the row's quota."""
        vocabulary = self.vocabulary
        is_marker = (tokens == vocabulary.cls) | (tokens == vocabulary.sep) | (tokens == vocabulary.pad)
        word = np.arange(tokens.shape[1])[None]  # the position at which each token's word starts
        if self.whole_words:
            starts_word, _ = padded(rows["word_starts"])
            starts_word[:, 1:] |= is_marker[:, :-1]  # truncation may have taken a word's first piece
            word = np.maximum.accumulate(word * starts_word, axis=1)
        priority = bits(bits(keys, _PRIORITY)[:, None], word)
        priority &= ~_POSITION_BITS
        priority |= word.astype(np.uint64)  # so that no two words tie
        priority[is_marker] = _NEVER

        # Rounding at random keeps the mean rate exact, for the quota and for a word that straddles it.
        candidates = tokens.shape[1] - is_marker.sum(1)
        quota = np.maximum(1, (candidates * self.mask_rate + uniform(keys, _QUOTA)).astype(np.int64))
        last = np.take_along_axis(np.sort(priority, axis=1), quota[:, None] - 1, axis=1)
        if not self.whole_words:
            return priority <= last
        within, straddling = priority < last, priority == last
        taken = within.sum(1)
        take_last = (taken == 0) | (uniform(keys, _LAST_WORD) * straddling.sum(1) < quota - taken)
        return within | (straddling & take_last[:, None])

    def tally(self, rows: pa.Table) -> Counter[str]:
        vocabulary, (tokens, lengths) = self.vocabulary, from_lists(rows["tokens"])
        (positions, targets), (shown, _) = from_lists(rows["targets_0"]), from_lists(rows["replacements_0"])
        masked = int((shown == vocabulary.mask).sum())
        kept = int((shown == tokens[np.repeat(lengths.cumsum() - lengths, targets) + positions]).sum())
        maskable = int(((tokens != vocabulary.cls) & (tokens != vocabulary.sep)).sum())
        fates = {"masked": masked, "random": len(shown) - masked - kept, "kept": kept}
        return Counter(maskable_tokens=maskable, targets=len(shown), **{f"targets_{k}": n for k, n in fates.items()})

    def rates(self, counts: Counter[str]) -> dict[str, float]:
        fates = {
            f"{fate}_share": counts[f"targets_{fate}"] / counts["targets"] for fate in ("masked", "random", "kept")
        }
        return {"target_share": counts["targets"] / counts["maskable_tokens"], **fates}

    def batch(self, rows: pa.Table) -> Batch:
        tokens, lengths = padded(rows["tokens"])
        position, target_counts = from_lists(rows["targets"])
        row = np.repeat(np.arange(len(rows)), target_counts)
        labels = tokens[row, position].astype(np.int64)
        tokens[row, position] = from_lists(rows["replacements"])[0]
        read = np.zeros(tokens.shape, bool)
        read[row, position] = read[:, 0] = True
        segments = np.arange(tokens.shape[1]) >= rows["first_length"].to_numpy()[:, None]
        packed = pack_sequences(tokens, lengths, read, segments)
        if not self.nsp:
            packed = split_documents(packed, packed.input_ids == self.vocabulary.sep)

        target_indices = np.flatnonzero(packed.position_ids[packed.output_indices] > 0)
        nsp_labels = pc.invert(rows["is_next"]).cast(pa.int64()).fill_null(IGNORE_INDEX).to_numpy().copy()
        pair_count = int((nsp_labels != IGNORE_INDEX).sum())
        counts = {"loss": len(labels), "nsp_loss": pair_count, "nsp_accuracy": pair_count}
        return Batch(packed, labels, counts, {"nsp_labels": nsp_labels}, target_indices)

    def describe(self, rows: pa.Table) -> Iterator[Styled]:
        masked, replaced, kept = "bold magenta", "bold red", "bold green"
        yield Styled.assemble("Targets: ", ("[MASK]=masked ", masked), ("random=replaced ", replaced), ("=kept", kept))
        for row in rows.to_pylist():
            label = {True: ", B follows A", False: ", B is from another document", None: ""}[row["is_next"]]
            text = Styled.assemble((f"\n{len(row['tokens'])} tokens, {len(row['targets'])} targets{label}\n", "bold"))
            inputs = dict(zip(row["targets"], row["replacements"], strict=True))
            for position, token in enumerate(row["tokens"]):
                if position not in inputs:
                    text.append(self.shown(token))
                elif inputs[position] == token:
                    text.append(self.shown(token, "=", kept))
                else:
                    style = masked if inputs[position] == self.vocabulary.mask else replaced
                    text.append(self.shown(token, f"{self.spelling(inputs[position])}=", style))
            yield text
