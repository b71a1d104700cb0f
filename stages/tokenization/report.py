"""What the `vocab` stage tells people: UNK rates, the commonest unknown words, coverage and sample tokenisation."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from pipeline.folder import Folder
from stages.corpus.documents import Chunk
from stages.tokenization.arrays import texts_of
from stages.tokenization.counting import add_up
from stages.tokenization.coverage import Usage
from stages.tokenization.encoding import encode
from stages.tokenization.vocabulary import Vocabulary

if TYPE_CHECKING:
    from matplotlib.figure import Figure

REPORT = "report.json"
_UNKNOWN_WORDS = 50
_SAMPLE_CHARACTERS = 240


@dataclass(frozen=True)
class Row:
    split: str
    source: int
    """Its place in the corpus's `sources`, from 1."""
    words: int
    tokens: int
    unknown: int


@dataclass(frozen=True)
class Report:
    rows: list[Row]
    unknown_words: dict[str, dict[str, int]]
    """By split, the commonest with their counts."""

    @classmethod
    def of(cls, usage: Mapping[tuple[str, int], Usage], unk: int) -> Self:
        rows, unknown_words = [], {}
        for split in dict.fromkeys(split for split, _ in usage):
            sources = {source: usage[split, source] for name, source in sorted(usage) if name == split}
            for source, each in sources.items():
                rows.append(
                    Row(split, source + 1, each.words, int(each.token_counts.sum()), int(each.token_counts[unk]))
                )
            unknown = add_up([each.unknown for each in sources.values()]).commonest_first()[:_UNKNOWN_WORDS]
            unknown_words[split] = dict(zip(unknown.words.to_pylist(), unknown.counts.tolist(), strict=True))
        return cls(rows, unknown_words)

    @classmethod
    def load(cls, folder: Folder) -> Self:
        stored = folder.read_json(REPORT)
        return cls([Row(**row) for row in stored["rows"]], stored["unknown_words"])

    def save(self, folder: Folder) -> None:
        folder.write_json(REPORT, asdict(self))

    @property
    def headline_split(self) -> str:
        return next(split for split in ("validation", "test", "train") if split in self.unknown_words)

    def _total(self, split: str, measure: str) -> int:
        return sum(getattr(row, measure) for row in self.rows if row.split == split)

    def counts(self) -> dict[str, int]:
        return {f"tokens_{split}": self._total(split, "tokens") for split in self.unknown_words}

    def metrics(self) -> dict[str, float]:
        rates = {split: self._total(split, "unknown") / self._total(split, "tokens") for split in self.unknown_words}
        headline = self.headline_split
        metrics = {
            "unk_rate": rates[headline],
            "tokens_per_word": self._total(headline, "tokens") / self._total(headline, "words"),
            **{f"unk_rate_{split}": rate for split, rate in rates.items()},
        }
        if len({row.source for row in self.rows}) > 1:
            metrics |= {f"unk_rate_{row.split}_source_{row.source}": row.unknown / row.tokens for row in self.rows}
        return metrics

    def show(self, split: str) -> Iterator[RenderableType]:
        table = Table("split", box=None, pad_edge=False)
        for name in ("source", "words", "tokens", "tokens a word", "UNK rate"):
            table.add_column(name, justify="right")
        for row in self.rows:
            rates = f"{row.tokens / row.words:.3f}", f"{row.unknown / row.tokens:.3%}"
            table.add_row(row.split, str(row.source), f"{row.words:,}", f"{row.tokens:,}", *rates)
        yield table
        listed = ", ".join(f"{word} ({count:,})" for word, count in self.unknown_words.get(split, {}).items())
        yield Text.assemble((f"\nCommonest unknown words in {split}: ", "bold"), listed or "none")


def show_samples(vocabulary: Vocabulary, chunk: Chunk, documents: int) -> Iterator[RenderableType]:
    """The start of each of the first documents, and its tokens with UNK in red."""
    for sentences in chunk.read()["sentences"][:documents].to_pylist():
        sample = "".join(sentences)[:_SAMPLE_CHARACTERS]
        yield Text(f"\n{sample}", "dim")
        ids = encode(vocabulary, texts_of([sample])).ids.tolist()
        yield Text(" ").join(Text(_label(vocabulary, each), "red" if each == vocabulary.unk else "") for each in ids)


def _label(vocabulary: Vocabulary, index: int) -> str:
    if vocabulary.kind != "bpe":
        return vocabulary.token(index)
    return vocabulary.decode([index]).replace(" ", "␣").replace("\n", "↵")


def draw_coverage(figure: Figure, word_counts: np.ndarray, token_counts: np.ndarray | None, size: int) -> None:
    """Both kinds of counts come commonest first."""
    axes = figure.subplots()
    for label, counts in (("whole words", word_counts), ("tokens", token_counts)):
        if counts is not None:
            ranks = np.unique(np.geomspace(1, len(counts), 200).round().astype(int))
            axes.plot(ranks, np.cumsum(counts)[ranks - 1] / counts.sum(), label=label)
    axes.axvline(size, color="grey", linestyle=":", label=f"this vocabulary: {size:,}")
    axes.set(xscale="log", ylim=(0, 1.02), xlabel="the commonest so many", ylabel="share of the training text")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left")
