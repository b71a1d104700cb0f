"""The `shard` stage: a corpus as Parquet rows for one objective, with their random draws precomputed."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import Field, PositiveInt, model_validator

from pipeline.errors import UserError
from pipeline.options import Incidental, Input
from pipeline.stage import Context, Inspection, Result, Stage
from stages.corpus.buffers import to_arrow
from stages.corpus.documents import SPLITS, Corpus, held_out_splits
from stages.objectives.plm import Permutation
from stages.objectives.shards import FREQUENCIES, INDEX, OBJECTIVES, Shards, own_options, write_chunk
from stages.tokenization.vocabulary import Vocabulary

if TYPE_CHECKING:
    from rich.console import RenderableType


class Shard(Stage):
    version = 3
    gives = ("shards",)

    corpus: Annotated[str, Input("corpus")]
    vocab: Annotated[str, Input("vocab")]
    objective: Literal["mlm", "plm", "causal", "parallel"] = "mlm"
    length: int = Field(128, ge=8, le=32768)
    draws: PositiveInt = 2
    max_unk_rate: Annotated[float | None, Incidental()] = Field(None, ge=0, le=1)

    nsp: bool = True
    pairings: PositiveInt = 1
    mask_rate: float | None = Field(None, gt=0, lt=1)
    """By default BERT's 0.15 for pairs, and 0.3 for packed rows."""
    whole_words: bool = False
    reuse_len: PositiveInt | None = None
    bi_data: bool = False
    direction: Literal["forward", "backward", "both"] = "forward"

    @model_validator(mode="after")
    def _options_suit_objective(self) -> Self:
        for name, objective in OBJECTIVES.items():
            for option in self.model_fields_set.intersection(own_options(objective)):
                if option not in own_options(OBJECTIVES[self.objective]):
                    raise ValueError(f"`{option}` is an option of `objective: {name}`, not of {self.objective}")
        if self.pairings > 1 and not self.nsp:
            raise ValueError("`pairings` needs `nsp: true`; packed rows would only repeat")
        if self.objective == "plm" and self.length - self._reuse_length < 8:
            raise ValueError("`length` must exceed `reuse_len` (half of it, unless set) by 8 tokens or more")
        return self

    def check(self, stages: Mapping[str, Stage]) -> None:
        if self.objective == "parallel" and getattr(stages[self.corpus], "task", None) != "translation":
            raise UserError(
                f"`objective: parallel` needs pairs, so `{self.corpus}` must be a `task: translation` dataset"
            )

    def held_out(self, stages: Mapping[str, Stage]) -> set[str]:
        return held_out_splits(stages, self.corpus)

    def resolve_options(self, context: Context) -> Mapping[str, Any]:
        all_options = (name for objective in OBJECTIVES.values() for name in own_options(objective))
        values = dict.fromkeys(all_options) | self._get_objective_options()
        if self.objective == "mlm" and not self.nsp:
            values["pairings"] = None
        if self.objective == "plm":
            values["reuse_len"] = self._reuse_length
        if self.objective in ("causal", "parallel"):  # nothing in their rows is random
            values["draws"] = None
        return values

    @property
    def _reuse_length(self) -> int:
        return self.reuse_len or self.length // 2

    def _get_objective_options(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in ["length", *own_options(OBJECTIVES[self.objective])]}
        if self.objective == "mlm":
            options["mask_rate"] = self.mask_rate or (0.15 if self.nsp else 0.3)
        return options

    def run(self, context: Context) -> Result:
        corpus = Corpus(context.inputs[self.corpus].folder)
        vocabulary = Vocabulary.load(context.inputs[self.vocab].folder)
        options = self._get_objective_options() | {"seed": context.seed}
        objective = OBJECTIVES[self.objective](vocabulary, **options)

        chunks = [chunk for split in SPLITS for chunk in corpus.chunks(split)]
        written = context.workers.map(partial(write_chunk, objective, self.draws, context.output), chunks, "sharding")
        files: dict[str, dict[str, list[Any]]] = {}
        counts = {split: Counter[str]() for split in SPLITS}
        frequencies = np.zeros(vocabulary.size, np.int64)
        for chunk, part in zip(chunks, written, strict=True):
            for stream, entry in part.files.items():
                files.setdefault(chunk.split, {}).setdefault(stream, []).append(entry)
            counts[chunk.split].update(part.counts)
            if chunk.split == "train":
                frequencies += part.frequencies

        if "train" not in files and counts["train"]["unfit_pairs"]:
            raise UserError(f"every training pair has a side of {self.length} tokens or more; raise `length`")
        if "train" not in files:
            raise UserError(f"the corpus has too little text for rows of {self.length} tokens; lower `length`")
        # Bytes spell anything, and GPT-2 gives the id of its UNK to the ends of documents.
        unk_rate = 0.0 if vocabulary.kind == "bpe" else float(frequencies[vocabulary.unk] / frequencies.sum())
        self._check_fit(vocabulary, unk_rate)
        notes = [*objective.check(counts["train"])]
        too_short = [split for split in SPLITS if counts[split]["tokens"] and split not in files]
        notes += [f"The {split} split is too short for one row of this `length`." for split in too_short]

        vocabulary.save(context.output, "causal" if self.objective in ("causal", "parallel") else "bert")
        with context.output.create(FREQUENCIES) as file:
            pq.write_table(pa.table({"count": to_arrow(frequencies)}), file)
        index = {"objective": self.objective, "options": options, "draws": self.draws, "splits": files}
        context.output.write_json(INDEX, index)
        if isinstance(objective, Permutation):
            source = Shards(context.output).split("train")
            with context.figure("permutation") as figure:
                objective.illustrate(figure, source.read(source.streams[0][0], epoch=0))

        totals = sum(counts.values(), Counter[str]())
        rows = {split: counts[split]["rows"] for split in files}
        metrics = {"unk_rate": unk_rate, **objective.rates(totals)}
        return Result({**totals, **rows}, metrics, headline=("rows", "tokens"), notes=notes)

    def _check_fit(self, vocabulary: Vocabulary, unk_rate: float) -> None:
        # A word vocabulary leaves rare words unknown by design; any other should leave next to none.
        usual = 0.5 if vocabulary.kind == "word" else 0.05
        if unk_rate > (usual if self.max_unk_rate is None else self.max_unk_rate):
            raise UserError(
                f"the vocabulary `{self.vocab}` does not fit the corpus `{self.corpus}`: {unk_rate:.1%} of its tokens "
                "are unknown. Build the vocabulary from this corpus, or raise `max_unk_rate`"
            )

    def inspect(self, request: Inspection) -> Iterator[RenderableType]:
        if request.step is not None:
            raise UserError("shards know nothing of batches; give --step to the stage that trains on them")
        shards = Shards(request.artifact.folder)
        split = shards.split(request.split or "train")
        for blocks in split.streams:
            yield from shards.objective.describe(split.read(blocks[0], epoch=0).slice(0, request.rows))
