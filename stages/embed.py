"""The `embed` stage: static word vectors by skip-gram, CBOW, fastText or GloVe."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from pipeline.errors import UserError
from pipeline.folder import Folder
from pipeline.options import Input
from pipeline.stage import Artifact, Context, Inspection, Prediction, Result, Stage
from stages.vectors.options import USUAL, VectorOptions

if TYPE_CHECKING:
    from rich.console import RenderableType

MOST_UNKNOWN = 0.5


class Embed(Stage, VectorOptions):
    gives = ("vectors", "model", "vocab")

    corpus: Annotated[str, Input("corpus")]
    vocab: Annotated[str, Input("vocab")]

    def check(self, stages: Mapping[str, Stage]) -> None:
        self._require_words(getattr(stages[self.vocab], "kind", "word"))

    def _require_words(self, kind: str) -> None:
        if kind != "word":
            raise UserError(f"word vectors need a vocabulary of `kind: word`, and `{self.vocab}` is {kind}")

    def resolve_options(self, context: Context) -> Mapping[str, Any]:
        return {option: self.setting(option) for option in USUAL[self.method]}

    def run(self, context: Context) -> Result:
        from stages.corpus.documents import Corpus
        from stages.tokenization.vocabulary import Vocabulary
        from stages.vectors.cooccurrence import Cooccurrences
        from stages.vectors.job import Job
        from stages.vectors.tokens import TokenShards
        from stages.vectors.training import Training

        vocabulary = Vocabulary.load(context.inputs[self.vocab].folder)
        self._require_words(vocabulary.kind)
        corpus, workers = Corpus(context.inputs[self.corpus].folder), context.workers
        tokens = TokenShards.write(corpus, vocabulary, context.work / "tokens", workers)
        total, unknown = int(tokens.counts.sum()), int(tokens.counts[vocabulary.unk])
        if unknown >= MOST_UNKNOWN * total:
            raise UserError(
                f"the vocabulary `{self.vocab}` does not fit the corpus `{self.corpus}`: {unknown:,} of its {total:,} "
                "words are unknown. Build the vocabulary from this corpus, or lower its `min_count`"
            )
        counts, cells = {"tokens": total}, None
        if self.method == "glove":
            cells = Cooccurrences.count(tokens, self.setting("window"), context.work / "cells", workers)
            counts["pairs"] = sum(cells.sizes)

        # The stage holds all its cores until it ends, so the one task that trains may use those on its node.
        cores = max(1, int(workers.allocation.workers * workers.allocation.cpus))
        training = Training(self.setting("epochs"), cores, context.work, context.earlier_work, context.reporter)
        job = Job(self, vocabulary, tokens, cells, context.seed)
        ((history, words, word_map, notes),) = workers.map(partial(job.run, context.output), [training], "embedding")

        with context.figure("map", (11, 8)) as figure:
            word_map.draw(figure)
        context.attachments.write("map.tsv", word_map.listing().encode())
        losses, seconds = zip(*history, strict=True)
        metrics = {"loss": losses[-1], "unk_rate": unknown / total}
        metrics["tokens_per_second"] = total * len(history) / sum(seconds)
        return Result({"words": words, **counts}, metrics, headline=("words", "loss", "tokens_per_second"), notes=notes)

    def inspect(self, request: Inspection) -> Iterable[RenderableType]:
        from stages.vectors.neighbours import show_neighbours

        return show_neighbours(request)

    def predict(self, artifact: Artifact, texts: Iterable[str], options: Mapping[str, Any]) -> Iterator[Prediction]:
        from stages.vectors.neighbours import find_neighbours

        return find_neighbours(artifact.folder, texts, options)

    def export(self, artifact: Artifact, destination: Folder, options: Mapping[str, Any]) -> None:
        from stages.vectors.exporting import export_vectors

        export_vectors(artifact.folder, destination, options)
