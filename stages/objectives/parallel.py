"""Translation: each target's tokens, given its source."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from rich.text import Text as Styled

from pipeline.errors import UserError
from stages.corpus.randomness import bits
from stages.models.packing import Batch, pack_concatenated
from stages.objectives.objective import Built, Objective, Text
from stages.tokenization.spans import Spans, from_lists, join


@dataclass(frozen=True)
class Parallel(Objective):
    """A row is whole pairs, `source EOD target EOD`, to about `length` tokens. So a batch goes by tokens."""

    marker_roles = ("eod",)

    def build(self, text: Text, key: np.ndarray, training: bool) -> Built:
        if self.vocabulary.kind != "bpe":
            raise UserError(
                "a translation is written in its tokens, so they must keep case and spaces: use `kind: bpe`"
            )
        starts, lengths = text.tokens.offsets[:-1].reshape(-1, 2), np.diff(text.tokens.offsets).reshape(-1, 2)
        # Held-out ones too: attention pads every pair of a batch to the longest.
        fits = (lengths.max(1) < self.length) & (lengths.min(1) > 0)
        counts = Counter(pairs=int(fits.sum()), unfit_pairs=int((~fits).sum()))
        if not fits.any():
            return Built({}, counts)
        chosen = np.flatnonzero(fits)
        chosen = chosen[np.argsort(bits(key, chosen))]  # neighbours in a file are often alike
        end = Spans.single(self.markers(text)[0], len(chosen))
        source, target = (Spans(starts[chosen, side], lengths[chosen, side]) for side in (0, 1))
        index, sizes = join([source, end, target, end])
        row_sizes = np.bincount((sizes.cumsum() - sizes) // self.length, sizes).astype(np.int64)
        return Built({"forward": pa.table(self.columns(text, index, row_sizes[row_sizes > 0]))}, counts)

    def check(self, counts: Counter[str]) -> Sequence[str]:
        note = f"{counts['unfit_pairs']:,} training pairs were left out, as a side is empty or over `length`."
        return [note] * (counts["unfit_pairs"] > 0)

    def batch(self, rows: pa.Table) -> Batch:
        tokens, _ = from_lists(rows["tokens"])
        lengths = np.diff(np.flatnonzero(tokens == self.vocabulary.eod), prepend=-1)
        is_target = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)
        labels = tokens[is_target].astype(np.int64)
        # The EOD that ends one target starts the decoder on the next.
        source, inputs = (
            pack_concatenated(tokens[~is_target], lengths[::2]),
            pack_concatenated(np.roll(labels, 1), lengths[1::2]),
        )
        return Batch(inputs, labels, {"loss": len(labels), "tokens": len(tokens)}, {"source": source})

    def describe(self, rows: pa.Table) -> Iterator[Styled]:
        for tokens in rows["tokens"].to_pylist():
            text = Styled.assemble((f"\n{len(tokens)} tokens\n", "bold"))
            sides = np.split(tokens, np.flatnonzero(np.equal(tokens, self.vocabulary.eod))[:-1] + 1)
            for number, side in enumerate(sides):
                text.append(Styled.assemble("  -> " * (number % 2), *map(self.shown, side[:-1]), "\n"))
            yield text
