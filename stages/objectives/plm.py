"""XLNet's objective: a few targets a row, predicted in a drawn order (Yang et al. 2019, sections 2.3 to 2.5)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from rich.text import Text as Styled

from stages.corpus.randomness import below, bits, uniform
from stages.models.packing import Batch, pack_sequences
from stages.objectives.objective import Built, Objective, Text
from stages.objectives.pictures import braille, draw_masks
from stages.tokenization.spans import Spans, as_lists, join, padded

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CONTEXT = 6
"""Words of context for each word of a span, and so tokens for each target."""
SPAN_CHANCES = np.cumsum(1 / np.arange(1, 6)) / np.sum(1 / np.arange(1, 6))
FURTHEST = 1 << 16
"""How many tokens ahead a random B may start. With no limit, the end of a stream would be borrowed from most."""
_SPLIT, _CONTINUES, _SOURCE, _SPAN, _OFFSET, _SPAN_PRIORITY, _SINGLE_PRIORITY, _ORDER = range(8)


@dataclass(frozen=True)
class Permutation(Objective):
    """A row is a reuse part, then `A [SEP] B [SEP] [CLS]`. The next row starts where the reuse part ends."""

    reuse_len: int | None
    bi_data: bool

    draw_columns = ("order",)
    marker_roles = ("cls", "sep", "eod")

    @property
    def needs_word_starts(self) -> bool:
        return True

    @property
    def streams(self) -> tuple[str, ...]:
        return ("forward", "backward")[: 1 + self.bi_data]

    @property
    def reuse(self) -> int:
        return self.reuse_len or self.length // 2

    @property
    def quotas(self) -> tuple[int, int]:
        """The targets of a row's two parts."""
        targets = max(2, round(self.length / CONTEXT))
        second = min(max(1, targets * (self.length - self.reuse) // self.length), targets - 1)
        return targets - second, second

    def build(self, text: Text, key: np.ndarray, training: bool) -> Built:
        if len(text) < self.length:
            return Built({})
        streams = self.streams if training else self.streams[:1]
        return Built({name: self._rows(text, bits(key, number), bool(number)) for number, name in enumerate(streams)})

    def _rows(self, text: Text, key: np.ndarray, backward: bool) -> pa.Table:
        text = text.reversed() if backward else text
        cls, sep, eod = self.markers(text)
        stream = text.stream(eod)
        size, room = len(stream), self.length - self.reuse - 3
        sentences = text.sentences[:-1] + np.searchsorted(text.documents, text.sentences[:-1], "right") - 1
        starts = np.arange(0, size - self.reuse - room + 1, self.reuse)
        keys = bits(key, np.arange(len(starts)))

        def boundary(low: np.ndarray, high: np.ndarray, purpose: int) -> np.ndarray:
            """A random sentence start in [low, high), or if there is none any place there."""
            first, last = np.searchsorted(sentences, [low, high])
            chosen = sentences.take(first + below(last - first, keys, purpose), mode="clip")
            return np.where(last > first, chosen, low + below(high - low, keys, purpose))

        split = boundary(starts + self.reuse + 1, starts + self.reuse + room, _SPLIT)
        # A random B comes from ahead, because the text behind may be in the memory. The last rows have none ahead.
        nearest, furthest = starts + self.length, np.minimum(starts + self.length + FURTHEST, size - room)
        elsewhere = boundary(nearest, furthest, _SOURCE)
        is_next = (uniform(keys, _CONTINUES) < 0.5) | (nearest >= furthest)
        second = Spans(np.where(is_next, split, elsewhere), starts + self.reuse + room - split)

        stream = np.append(stream, [cls, sep])
        closing, summary = Spans.single(size + 1, len(starts)), Spans.single(size, len(starts))
        index, lengths = join([Spans.between(starts, split), closing, second, closing, summary])
        return pa.table(
            {
                **self.columns(text, stream[index], lengths),
                "first_length": (split - starts + 1).astype(np.uint16),
                "is_next": is_next,
                "backward": np.full(len(starts), backward),
            }
        )

    def draw(self, rows: pa.Table, number: int) -> dict[str, pa.Array]:
        """`order`: the positions of the targets, SEPs and CLS in factorisation order, the reuse part's first."""
        keys, starts_word = self.row_keys(rows, number), padded(rows["word_starts"])[0]
        markers = self._marker_positions(rows)
        is_marker = np.zeros(starts_word.shape, bool)
        np.put_along_axis(is_marker, markers, True, axis=1)

        orders = []
        for part, (start, stop) in enumerate([(0, self.reuse), (self.reuse, self.length)]):
            part_keys = bits(keys, part)[:, None]
            priority = _span_priorities(starts_word[:, start:stop], part_keys)
            priority[is_marker[:, start:stop]] = np.inf
            ranked = start + np.sort(np.argpartition(priority, self.quotas[part] - 1)[:, : self.quotas[part]])
            if part:
                ranked = np.concatenate([ranked, markers], axis=1)
            orders.append(np.take_along_axis(ranked, np.argsort(bits(part_keys, _ORDER, ranked)), axis=1))
        order = np.concatenate(orders, axis=1).astype(self.position_dtype)
        return {"order": as_lists(order.ravel(), np.full(len(rows), order.shape[1]))}

    def _marker_positions(self, rows: pa.Table) -> np.ndarray:
        first_sep = rows["first_length"].to_numpy().astype(np.int64) - 1
        return np.stack(np.broadcast_arrays(first_sep, self.length - 2, self.length - 1), axis=1)

    def ranks(self, rows: pa.Table) -> tuple[np.ndarray, np.ndarray]:
        """[rows, length] each: every token's rank, and whether it is a target.

        The ranks climb from the first part's ordinary tokens through its targets to the second's ordinary tokens, and
        then its targets, SEPs and CLS. So both attention masks are one comparison of ranks.
        """
        order = padded(rows["order"])[0].astype(np.int64)
        first = self.quotas[0]
        ranks = np.tile((np.arange(self.length) >= self.reuse) * (first + 1), (len(rows), 1))
        places = np.arange(order.shape[1])
        np.put_along_axis(ranks, order, (places + 1 + (places >= first))[None], axis=1)
        is_target = np.zeros(ranks.shape, bool)
        np.put_along_axis(is_target, order, True, axis=1)
        np.put_along_axis(is_target, self._marker_positions(rows), False, axis=1)
        return ranks, is_target

    def batch(self, rows: pa.Table) -> Batch:
        tokens, lengths = padded(rows["tokens"])
        ranks, is_target = self.ranks(rows)
        segments = (np.arange(self.length) >= rows["first_length"].to_numpy()[:, None]).astype(np.uint8)
        segments[:, -1] = 2
        extras: dict[str, Any] = {"reuse_length": self.reuse}
        if self.bi_data:
            extras["is_backward"] = rows["backward"].to_numpy().copy()
        labels = tokens[is_target].astype(np.int64)
        sequences = pack_sequences(tokens, lengths, is_target, segments)._replace(permutation_ranks=ranks.ravel())
        return Batch(sequences, labels, {"loss": len(labels)}, extras)

    def masks(self, rows: pa.Table) -> dict[str, np.ndarray]:
        """[queries, keys] for the first row: what each position sees, in each stream."""
        (ranks,), (is_target,) = self.ranks(rows.slice(0, 1))
        return {
            "content stream": ranks <= ranks[:, None],
            "query stream": (ranks < ranks[:, None]) & is_target[:, None],
        }

    def describe(self, rows: pa.Table) -> Iterator[Styled]:
        yield Styled.assemble("A target is shown as ", ("order:token", "bold magenta"), "; | ends the reuse part.")
        for row, is_target in zip(rows.to_pylist(), self.ranks(rows)[1], strict=True):
            facts = ["B follows A" if row["is_next"] else "B is from elsewhere"] + ["backward"] * row["backward"]
            text = Styled.assemble((f"\n{self.length} tokens, {is_target.sum()} targets, {', '.join(facts)}\n", "bold"))
            turns = {position: turn for turn, position in enumerate(row["order"], start=1)}
            for position, token in enumerate(row["tokens"]):
                text.append("| " * (position == self.reuse), "bold")
                turn = f"{turns[position]}:" if position in turns else ""
                text.append(self.shown(token, turn, "bold magenta" if is_target[position] else ""))
            yield text
        for stream, mask in self.masks(rows).items():
            yield Styled(f"\nThe first row's {stream}: a dot where a query (down) sees a key (across)", "bold")
            yield Styled(braille(mask), no_wrap=True, overflow="crop")

    def illustrate(self, figure: Figure, rows: pa.Table) -> None:
        _, (is_target,) = self.ranks(rows.slice(0, 1))
        draw_masks(figure, self.masks(rows), rows["order"][0].as_py(), is_target, self.reuse)


def _span_priorities(starts_word: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """[rows, tokens]: lowest for whole spans, one after another, and then for single positions to fill a quota.

    The words are tiled with contexts, and each holds one span somewhere in it.
    """
    word = np.cumsum(starts_word, axis=1) - starts_word[:, :1]
    positions = np.arange(word.shape[1])
    contexts = np.arange(word.shape[1] // CONTEXT + 1)
    words = 1 + np.searchsorted(SPAN_CHANCES, uniform(keys, _SPAN, contexts), "right")
    context_ends = CONTEXT * words.cumsum(axis=1)
    first = context_ends - words - below((CONTEXT - 1) * words + 1, keys, _OFFSET, contexts)

    opens = np.zeros((len(word), word.shape[1] + 1), np.int64)
    np.put_along_axis(opens, np.minimum(context_ends, word.shape[1]), 1, axis=1)
    context = np.take_along_axis(opens.cumsum(axis=1), word, axis=1)
    into_span = word - np.take_along_axis(first, context, axis=1)
    in_span = (into_span >= 0) & (into_span < np.take_along_axis(words, context, axis=1))
    span_priority = np.take_along_axis(below(2**30, keys, _SPAN_PRIORITY, contexts), context, axis=1) * 2.0**16
    return (
        np.where(in_span, span_priority, 2.0**46 + below(2**30, keys, _SINGLE_PRIORITY, positions) * 2.0**16)
        + positions
    )
