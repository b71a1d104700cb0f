"""The `vocab` stage: learns or extends a vocabulary from the training split, and reports how it covers the corpus."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import reduce
from operator import add
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from pipeline.errors import UserError
from pipeline.options import Input
from pipeline.stage import Context, Inspection, Result, Stage

if TYPE_CHECKING:
    from rich.console import RenderableType

    from stages.tokenization.counting import WordCounts
    from stages.tokenization.coverage import Usage
    from stages.tokenization.vocabulary import Vocabulary

    Counts = dict[tuple[str, int], WordCounts]
    Usages = dict[tuple[str, int], Usage]

SUBWORD_SIZE = 32_000
WORD_MIN_COUNT = 5


class Vocab(Stage):
    gives: ClassVar[tuple[str, ...]] = ("vocab",)
    seeded: ClassVar[bool] = False

    corpus: Annotated[str, Input("corpus")]
    kind: Literal["wordpiece", "unigram", "bpe", "word", "char"] = "wordpiece"
    size: Annotated[int, Field(gt=6)] | None = None
    """The most tokens, the six special ones included. By default 32,000, and no limit for `word`."""
    min_count: PositiveInt | None = None
    """Rarer words (`word`; 5 by default) or characters (`wordpiece` and `unigram`; 1) become UNK."""
    lowercase: bool | None = None
    """On by default, except for `bpe`."""
    extend: Annotated[str | None, Input("vocab")] = None
    """A vocabulary to add the corpus's missing words and characters to, in place of learning one."""
    new_words: NonNegativeInt = 2000
    """The most words that `extend` adds. Each occurs `min_count` times or more, by default 5."""

    @model_validator(mode="after")
    def _extension_keeps_its_base(self) -> Self:
        if self.extend and (fixed := sorted(self.model_fields_set & {"kind", "size", "lowercase"})):
            raise ValueError(f"`extend` keeps the vocabulary as it is and adds `new_words`; remove `{fixed[0]}`")
        if not self.extend and "new_words" in self.model_fields_set:
            raise ValueError("`new_words` needs `extend`; a new vocabulary has a `size`")
        return self

    @model_validator(mode="after")
    def _bpe_loses_nothing(self) -> Self:
        if self.kind == "bpe" and (self.lowercase or self.min_count):
            option = "lowercase" if self.lowercase else "min_count"
            raise ValueError(
                f"`bpe` keeps every byte of the text, so it takes no `{option}`; remove it or change `kind`"
            )
        return self

    def resolve_options(self, context: Context) -> Mapping[str, Any]:
        if self.extend:
            return {"kind": None, "min_count": self._min_count}
        if self.kind == "bpe":
            return {"size": self._max_size, "new_words": None}
        lowercase = self.lowercase is not False
        return {"size": self._max_size, "min_count": self._min_count, "lowercase": lowercase, "new_words": None}

    @property
    def _max_size(self) -> int | None:
        return self.size or (None if self.kind == "word" else SUBWORD_SIZE)

    @property
    def _min_count(self) -> int:
        return self.min_count or (WORD_MIN_COUNT if self.extend or self.kind == "word" else 1)

    def run(self, context: Context) -> Result:
        return self._extended(context, self.extend) if self.extend else self._learned(context)

    def _count(self, context: Context, like: Vocabulary) -> tuple[Counts, WordCounts]:
        """The words of each split and source, and those of the training split, commonest first."""
        from stages.corpus.documents import Corpus
        from stages.tokenization.counting import add_up, count_words

        counts = count_words(Corpus(context.inputs[self.corpus].folder), like, context.workers)
        training = [words for (split, _), words in counts.items() if split == "train" and len(words)]
        if not training:
            raise UserError(f"the training split of `{self.corpus}` has no words; check its `sources` and `split`")
        return counts, add_up(training).commonest_first()

    def _learned(self, context: Context) -> Result:
        from stages.tokenization.coverage import measure_usage
        from stages.tokenization.kinds import Pieces
        from stages.tokenization.learning import learn, learn_characters
        from stages.tokenization.vocabulary import Vocabulary

        size = self._max_size
        min_count = self._min_count
        lowercase = self.lowercase is not False
        kind = "unigram" if self.kind == "char" else self.kind  # its pipeline, with no piece longer than a character
        counts, words = self._count(context, Vocabulary.build(kind, lowercase, Pieces()))
        pieces = (
            learn_characters(words, size, min_count) if self.kind == "char" else learn(kind, words, size, min_count)
        )

        # How often a token is used is known only once the pieces are, and its id makes no difference to that.
        vocabulary = Vocabulary.build(kind, lowercase, pieces)
        usage = measure_usage(vocabulary, counts, context.workers)
        used = _training_counts(usage)[-len(pieces.tokens) :]
        tokens = [token for _, token in sorted(zip((-used).tolist(), pieces.tokens, strict=True))]
        if tokens != pieces.tokens:
            vocabulary = Vocabulary.build(kind, lowercase, replace(pieces, tokens=tokens))
        result = _finish(context, vocabulary, words, usage, used)
        if self.kind not in ("word", "char") and self.size and vocabulary.size < self.size:
            note = f"The corpus repeats too little to fill {self.size:,} tokens; it gave {vocabulary.size:,}."
            return replace(result, notes=[note])
        return result

    def _extended(self, context: Context, name: str) -> Result:
        from stages.tokenization.coverage import measure_usage
        from stages.tokenization.extension import can_extend, extend, missing_characters, missing_words
        from stages.tokenization.report import Report
        from stages.tokenization.vocabulary import Vocabulary

        base = Vocabulary.load(context.inputs[name].folder)
        if not can_extend(base):
            raise UserError(
                f"`{name}` has a {base.kind} vocabulary that cannot be extended: only WordPiece like BERT's and "
                f"byte-level BPE like GPT-2's can. Shard with `vocab: {name}` as it is"
            )
        counts, words = self._count(context, base)
        new_words = missing_words(base, words, self.new_words, self._min_count)
        # Characters come second, since the rest of a word that starts with a new one may need some.
        characters = missing_characters(extend(base, new_words), words)
        vocabulary = extend(base, [*new_words, *characters])

        usage = measure_usage(vocabulary, counts, context.workers)
        result = _finish(context, vocabulary, words, usage, _training_counts(usage))
        before = Report.of(measure_usage(base, counts, context.workers), base.unk).metrics()
        return replace(
            result,
            counts=result.counts | {"new_words": len(new_words), "new_characters": len(characters)},
            metrics=result.metrics | {f"{metric}_before": before[metric] for metric in ("unk_rate", "tokens_per_word")},
            headline=("new_words", "new_characters", "unk_rate", "tokens_per_word", "tokens_per_word_before"),
        )

    def inspect(self, request: Inspection) -> Iterable[RenderableType]:
        from stages.corpus.documents import Corpus
        from stages.tokenization.report import Report, show_samples
        from stages.tokenization.vocabulary import Vocabulary

        report = Report.load(request.artifact.folder)
        split = request.split or report.headline_split
        chunks = Corpus(request.inputs[self.corpus].folder).chunks(split)
        if not chunks:
            raise UserError(f"`{self.corpus}` has no {split} split; choose from {', '.join(report.unknown_words)}")
        yield from report.show(split)
        yield from show_samples(Vocabulary.load(request.artifact.folder), chunks[0], request.rows)


def _training_counts(usage: Usages) -> np.ndarray:
    return reduce(add, (each.token_counts for (split, _), each in usage.items() if split == "train"))


def _finish(context: Context, vocabulary: Vocabulary, words: WordCounts, usage: Usages, used: np.ndarray) -> Result:
    """Save the vocabulary with its report. `used` is how often the training split has each token."""
    from stages.tokenization.report import Report, draw_coverage

    vocabulary.save(context.output, "bert" if {"cls", "sep"} <= vocabulary.roles.keys() else "causal")
    report = Report.of(usage, vocabulary.unk)
    report.save(context.output)
    with context.figure("coverage") as figure:
        draw_coverage(figure, words.counts, None if vocabulary.kind == "word" else -np.sort(-used), vocabulary.size)
    counts = {"size": vocabulary.size, "distinct_words": len(words), **report.counts()}
    return Result(counts, report.metrics(), headline=("size", "unk_rate", "tokens_per_word"))
