"""The `evaluate` stage: a model's scores on a dataset or on held-out shards, with every example scored once."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator
from rich.table import Table
from rich.text import Text

from pipeline.errors import UserError
from pipeline.folder import Folder
from pipeline.options import Incidental, Input
from pipeline.stage import Context, Inspection, Result, Stage
from stages.corpus.documents import held_out_splits
from stages.corpus.examples import Examples
from stages.models.config import InferenceConfig, Precision
from stages.models.registry import FAMILIES
from stages.objectives.shards import Shards
from stages.tasks.kinds import PREDICTIONS, TASKS
from stages.tasks.task import Setup
from stages.training.options import ModelResources
from stages.training.samplers import count_rows
from stages.vectors.unknown import Oov, require_larger_set

if TYPE_CHECKING:
    from rich.console import RenderableType

    from stages.models.backend_config import BackendConfig

TASK_BLOCKS = 4
"""Work is cut by this and never by the number of workers, so that the scores do not depend on it."""


class Evaluate(Stage):
    version = 4
    gives = ("scores", "baseline")
    seeded = False

    resources: Annotated[ModelResources, Incidental()] = ModelResources()

    model: Annotated[str, Input("model")]
    dataset: Annotated[str | None, Input("dataset")] = None
    shards: Annotated[str | None, Input("shards")] = None
    split: Literal["train", "validation", "test"] | None = None
    baseline: Annotated[str | None, Input("baseline")] = None
    """Another model, or its evaluation."""
    corpora: Annotated[tuple[str, ...] | None, Input("corpus")] = None
    """Where the rows are looked for. By default, the corpora that this spec pretrains the model on."""
    trained_on: Annotated[tuple[str, ...] | None, Input("dataset")] = None
    """Datasets in whose training splits the rows are looked for. By default, the others that fine-tuned the model."""
    average_with: Annotated[tuple[str, ...], Input("task model")] = ()
    """Classifiers whose probabilities are averaged with the model's."""
    beam: PositiveInt | None = None
    length_penalty: NonNegativeFloat | None = None
    memory: NonNegativeInt | None = None
    precision: Precision = "auto"
    oov: Oov | None = None
    oov_vectors: Annotated[str | None, Input("vectors")] = None

    @model_validator(mode="after")
    def _one_subject(self) -> Self:
        if (self.dataset is None) == (self.shards is None):
            raise ValueError("give either `dataset`, for a fine-tuned model, or `shards`, for a pretrained one")
        if self.dataset and self.memory is not None:
            raise ValueError("`memory` is for scoring `shards`")
        for option in (
            ("baseline", "corpora", "trained_on", "oov", "average_with", "beam", "length_penalty")
            if self.shards
            else ()
        ):
            if getattr(self, option):
                raise ValueError(f"`{option}` is for scoring a `dataset`")
        require_larger_set(self.oov, self.oov_vectors)
        return self

    def completed(self, stages: Mapping[str, Stage]) -> Self:
        if getattr(stages[self.dataset or self.model], "task", None) not in TASKS:
            return self
        models = (self.model, *self.average_with)
        datasets = (dataset for name in models for dataset in _list_training_datasets(stages, name))
        defaults = {
            "corpora": tuple(dict.fromkeys(corpus for name in models for corpus in _corpora(stages, name))),
            "trained_on": tuple(dict.fromkeys(dataset for dataset in datasets if dataset != self.dataset)),
        }
        return self.model_copy(
            update={option: names for option, names in defaults.items() if names and getattr(self, option) is None}
        )

    def check(self, stages: Mapping[str, Stage]) -> None:
        gives = stages[self.model].gives
        if self.dataset:
            task = getattr(stages[self.dataset], "task", "classification")
            self._require_suitable(task, gives)
            for name in filter(None, (self.model, self.baseline, *self.average_with)):
                _require_head(stages, name, task)
        elif "language model" not in gives:
            raise UserError(f"`{self.model}` has no language-model head to score shards; name a `pretrain` stage")
        self._split({"train", *held_out_splits(stages, self.dataset or self.shards or "")})
        known_family = getattr(stages[self.model], "known_family", None)
        family = FAMILIES.get(known_family(stages)) if known_family else None
        if self.shards and family and getattr(stages[self.shards], "objective", family.objective) != family.objective:
            raise UserError(f"`{self.model}` needs shards of `objective: {family.objective}`")
        if self.baseline and "scores" in stages[self.baseline].gives and getattr(stages[self.baseline], "shards", None):
            raise UserError(f"`{self.baseline}` scores shards; the baseline is a fine-tuned model or its evaluation")

    def _require_suitable(self, task: str, gives: Collection[str]) -> None:
        if task in TASKS and "task model" not in gives:
            raise UserError(f"`{self.model}` has no head for a dataset's task; name a `finetune` stage as `model`")
        if self.average_with and task != "classification":
            raise UserError("`average_with` is for classification")
        if task != "translation" and (self.beam or self.length_penalty is not None):
            raise UserError("`beam` and `length_penalty` are for translation")
        if task in TASKS and self.oov:
            raise UserError("a fine-tuned model keeps the `oov` that it was trained with; set it on `finetune`")
        if task not in TASKS and "vectors" not in gives:
            raise UserError(f"{task} is a test of word vectors, and `{self.model}` has none; name an `embed` stage")
        if task not in TASKS and self.baseline:
            raise UserError("`baseline` compares fine-tuned models; score each set of vectors with a stage of its own")

    def resolve_options(self, context: Context) -> Mapping[str, object]:
        from stages.model_io.artifact import ModelArtifact

        if self.shards:
            split = self._split(Shards(context.inputs[self.shards].folder).index["splits"])
            model = ModelArtifact(context.inputs[self.model].folder)
            has_default_memory = self.memory is None and model.family.memory_ratio
            return {"split": split, "memory": model.config.memory_length if has_default_memory else self.memory}
        examples = Examples(context.inputs[str(self.dataset)].folder)
        values: dict[str, object] = {"split": self._split(examples.splits)}
        if examples.task not in TASKS:  # word vectors run no network
            values["precision"] = None
        if examples.task == "translation":
            values["beam"] = self.beam or Setup.beam
            values["length_penalty"] = Setup.length_penalty if self.length_penalty is None else self.length_penalty
        return values

    def run(self, context: Context) -> Result:
        from stages.tasks.evaluation import Evaluation
        from stages.tasks.on_words import are_vectors

        model_directory = context.inputs[self.model].folder
        inference = InferenceConfig(
            context.workers.allocation.gpus > 0, self.resources.build_backend_request(self.precision)
        )
        if not self.dataset:
            assert self.shards
            shards = Shards(context.inputs[self.shards].folder)
            return self._record_split(
                self._on_shards(context, model_directory, inference, shards), shards.index["splits"]
            )
        examples = Examples(context.inputs[self.dataset].folder)
        self._require_suitable(examples.task, ["vectors" if are_vectors(model_directory) else "task model"])
        if examples.task not in TASKS:
            return self._record_split(self._on_words(context, model_directory, examples), examples.splits)
        search = self.model_dump(include={"beam", "length_penalty"}, exclude_none=True)
        evaluation = Evaluation(context, self.dataset, self._split(examples.splits), inference, search)
        result = evaluation.run(self.model, self.average_with, self.baseline, self.corpora or (), self.trained_on or ())
        return self._record_split(_record_backends(result, evaluation.backends), examples.splits)

    def _record_split(self, result: Result, splits: Collection[str]) -> Result:
        """Repeat `rows` under the scored split's name, as in `test_rows`, for the closing table and the report."""
        count_name = f"{self._split(splits)}_rows"
        headline = [count_name if name == "rows" else name for name in result.headline]
        return replace(result, counts=result.counts | {count_name: result.counts["rows"]}, headline=headline)

    def _split(self, present: Collection[str]) -> str:
        split = self.split or ("test" if "test" in present else "validation")
        if split not in present:
            owner = f"the dataset `{self.dataset}`" if self.dataset else f"`{self.shards}`"
            raise UserError(f"{owner} has no {split} rows; hold more text out, with `split: {{{split}: 0.1}}`")
        return split

    def _on_words(self, context: Context, folder: Folder, examples: Examples) -> Result:
        from stages.vectors.scoring import score_vectors
        from stages.vectors.stored import Vectors
        from stages.vectors.unknown import UnknownWords

        vectors, larger = (
            Vectors(folder),
            Vectors(context.inputs[self.oov_vectors].folder) if self.oov_vectors else None,
        )
        unknown = UnknownWords.of(vectors, self.oov, larger) if self.oov else None
        rows = examples.read(self._split(examples.splits))
        return score_vectors(vectors, unknown, rows, examples.task, context.output)

    def _on_shards(
        self, context: Context, model_directory: Folder, inference: InferenceConfig, shards: Shards
    ) -> Result:
        from stages.model_io.artifact import ModelArtifact
        from stages.training.compatibility import require_compatible
        from stages.training.forward_runner import MetricAccumulator
        from stages.training.lm_evaluation import evaluate_blocks

        model = ModelArtifact(model_directory)
        require_compatible(model, self.model, shards, str(self.shards))
        if self.memory and not model.family.memory_ratio:
            raise UserError(f"`{self.model}` has no `memory`; xlnet, transformer-xl and the LSTMs do")
        split = shards.split(self._split(list(shards.index["splits"])))
        runs = [blocks[at : at + TASK_BLOCKS] for blocks in split.streams for at in range(0, len(blocks), TASK_BLOCKS)]
        totals = MetricAccumulator()
        token_count = count_rows(split) * shards.objective.length // context.workers.allocation.workers
        evaluate = partial(
            evaluate_blocks, model_directory, replace(inference, token_count=token_count), split, self.memory
        )
        backends = []
        for part, backend in context.workers.map(evaluate, runs, "scoring"):
            totals.add(part.sums, part.counts)
            backends.append(backend)

        metrics = totals.compute_means()
        if model.has_random_nsp_head:
            metrics = {name: value for name, value in metrics.items() if not name.startswith("nsp_")}
        metrics["perplexity"] = math.exp(metrics["loss"])
        context.output.write_json("scores.json", metrics)
        headline = [name for name in ("loss", "unigram_loss", "perplexity", "nsp_accuracy") if name in metrics] + [
            "rows"
        ]
        counts = {"rows": totals.counts["rows"], "targets": totals.counts["loss"]}
        return _record_backends(Result(counts, metrics, headline=headline), backends)

    def inspect(self, request: Inspection) -> Iterator[RenderableType]:
        """The worst mistakes."""
        if not self.dataset:
            raise UserError("scores on shards have no predictions to inspect; `clozeline show` prints them")
        task = Examples(request.inputs[self.dataset].folder).task
        rows = pq.ParquetFile(request.artifact.folder.open(PREDICTIONS)).read()
        rows, shown = (rows, TASKS[task].shown) if task in TASKS else (_with_word_errors(rows), _word_row_shown)
        wrong = rows.filter(pc.greater(rows["error"], 0)).sort_by([("error", "descending")])
        title = f"The worst of {len(wrong):,} mistakes in {len(rows):,} rows"
        if (seed_count := request.artifact.result.counts.get("seeds", 1)) > 1:
            title += f", for the first of {seed_count} seeds"
        table = Table("true", "predicted", "text", title=title, show_lines=True)
        for row in wrong.slice(0, request.rows).to_pylist():
            table.add_row(*(Text(cell if len(cell) <= 400 else f"{cell[:200]} … {cell[-200:]}") for cell in shown(row)))
        yield table


def _record_backends(result: Result, backends: Sequence[BackendConfig]) -> Result:
    """Add the backend of the first item of work, and a note for each fall-back on any worker."""
    fallbacks = dict.fromkeys(note for backend in backends for note in backend.fallbacks)
    return replace(result, notes=[*result.notes, *fallbacks], resolved=backends[0].describe())


def _require_head(stages: Mapping[str, Stage], name: str, task: str) -> None:
    """Of what `pretrain` gives, only a translator does a task."""
    if known_family := getattr(stages[name], "known_family", None):
        family = known_family(stages)  # None for one that continues a loaded model
        if not (family == "transformer" if family else task == "translation"):
            raise UserError(f"`{name}` has no head for a dataset's task; name a `finetune` stage in its place")
        if task != "translation":
            raise UserError(f"`{name}` translates, but the dataset is for {task}")


def _with_word_errors(rows: pa.Table) -> pa.Table:
    """A pair's error is how far it is from its true place among the pairs."""
    rows = rows.filter(rows["predicted"].is_valid())
    if "correct" in rows.column_names:
        return rows.append_column("error", pc.invert(rows["correct"]).cast(pa.int8()))
    gold, predicted = (pc.rank(rows[name]).cast(pa.int64()) for name in ("label", "predicted"))
    return rows.append_column("error", pc.abs(pc.subtract(gold, predicted)))


def _word_row_shown(row: dict[str, Any]) -> tuple[str, str, str]:
    if "words" in row:
        return row["label"], row["predicted"], "{} is to {} as {} is to".format(*row["words"])
    return f"{row['label']:g}", f"{row['predicted']:.3f}", f"{row['text']}, {row['text_pair']}"


def _list_training_datasets(stages: Mapping[str, Stage], name: str) -> Iterator[str]:
    """Yield the dataset of each fine-tuning stage that led to the model `name`."""
    dataset = getattr(stages[name], "dataset", None)
    if isinstance(dataset, str) and dataset in stages:
        yield dataset
    parent = getattr(stages[name], "model", None)
    if isinstance(parent, str) and parent in stages and parent != name:
        yield from _list_training_datasets(stages, parent)


def _corpora(stages: Mapping[str, Stage], name: str) -> Iterator[str]:
    """Those that a model learnt from, through every stage of its training."""
    stage = stages[name]
    if "corpus" in stage.gives:
        yield name
    for option in ("model", "vectors", "oov_vectors", "init", "shards", "corpus"):
        if isinstance(earlier := getattr(stage, option, None), str) and earlier in stages and earlier != name:
            yield from _corpora(stages, earlier)
