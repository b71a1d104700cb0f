"""The `finetune` stage: a pretrained model, or a BiLSTM on word vectors, trained on a dataset's task."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from pipeline.errors import UserError
from pipeline.folder import Folder
from pipeline.options import Incidental, Input
from pipeline.stage import Artifact, Context, Prediction, Result, Stage
from stages.corpus.documents import held_out_splits
from stages.corpus.examples import Examples
from stages.models.registry import BILSTM, FAMILIES, Family, describe_architecture
from stages.tasks.inputs import Keep, unknown_counts
from stages.tasks.kinds import TASKS, get_optional_columns, get_rejected_columns, input_example, seed_folders
from stages.tasks.task import LabelledRows, Setup, Task
from stages.training.export import export_model
from stages.training.launcher import TrainingContext, TrainingResult, launch_training
from stages.training.options import TrainingStage
from stages.training.resolved_options import resolve_training_options
from stages.training.samplers import ShuffledSampler
from stages.vectors.unknown import Oov, require_larger_set

if TYPE_CHECKING:
    from torch import Tensor

    from stages.model_io.artifact import ModelArtifact
    from stages.models.base import Model

RECURRENT_LENGTH, MEASURED_ROWS = 512, 128
FOR_VECTORS = ("vectors", "oov", "oov_vectors", "layers", "width")
DEFAULT_DROPOUT = 0.1
DEFAULT_BILSTM_LAYERS = 1
DEFAULT_BILSTM_WIDTH = 256
OPTION_TASKS = {"keep": ("classification", "regression"), "overlap": ("tagging", "qa"), "answer_length": ("qa",)}
"""The options that apply only to some tasks."""


class Finetune(TrainingStage):
    version = 4
    gives = ("model", "task model", "baseline")

    model: Annotated[str, Input("model")]
    dataset: Annotated[str, Input("dataset")]
    seeds: PositiveInt | Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)] = 1
    """How many, counted from the spec's seed; or which."""
    train_rows: PositiveInt | None = None
    """Learn from only so many of the training rows: the same for every seed, and among those of any larger number."""
    batch_size: PositiveInt = 32
    length: int | None = Field(None, ge=8)
    keep: Keep = "start"
    overlap: NonNegativeInt = 128
    answer_length: PositiveInt | None = None
    max_unk_rate: Annotated[float, Incidental()] = Field(0.5, ge=0, le=1)
    optimizer: Literal["muon", "adamw"] | None = None
    dropout: float | None = Field(None, ge=0, lt=1)  # type: ignore[assignment]
    """By default that of the loaded checkpoint that `model` derives from, or else 0.1."""

    vectors: Annotated[str | None, Input("vectors")] = None
    """For the BiLSTM to read beside ELMo."""
    oov: Oov | None = None
    oov_vectors: Annotated[str | None, Input("vectors")] = None
    layers: PositiveInt | None = None
    width: int | None = Field(None, gt=0, multiple_of=2)

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        if isinstance(self.seeds, tuple) and len(set(self.seeds)) < len(self.seeds):
            raise ValueError("`seeds` has one seed twice, which would train the same model twice")
        require_larger_set(self.oov, self.oov_vectors)
        return self

    def check(self, stages: Mapping[str, Stage]) -> None:
        if getattr(stages[self.dataset], "train", True) is None:
            raise UserError(f"the dataset `{self.dataset}` has nothing to train on; give it `train`")
        self._require_task(getattr(stages[self.dataset], "task", "classification"))
        self._require_validation("validation" in held_out_splits(stages, self.dataset))
        start = stages[self.model]
        if family := getattr(start, "known_family", lambda _: None)(stages):
            self._suit_family(FAMILIES[family])
        elif "vectors" not in start.gives and not hasattr(start, "known_family"):
            self._refuse_vector_options()
        if positions := getattr(stages[self.model], "positions", None):
            self._require_room(positions(stages))

    def _require_task(self, task: str) -> None:
        if task == "translation":
            raise UserError("a translation model is trained by `pretrain`, on shards of `objective: parallel`")
        if task not in TASKS:
            raise UserError(f"there is no head to train for {task}; `evaluate` scores word vectors on it as they are")

    def _require_validation(self, is_present: bool) -> None:
        if self.patience and not is_present:
            raise UserError(
                f"`patience` watches validation rows, never test rows, and `{self.dataset}` has none; "
                "give it `split: {validation: 0.1}`"
            )

    def _suit_family(self, family: Family) -> None:
        if family is FAMILIES["transformer"]:
            raise UserError(f"`{self.model}` translates; to adapt it, use `pretrain` with `init`")
        if family is not FAMILIES["elmo"]:
            self._refuse_vector_options()

    def _refuse_vector_options(self) -> None:
        for option in FOR_VECTORS:
            if getattr(self, option):
                raise UserError(
                    f"`{option}` is for a BiLSTM on word vectors or ELMo, and `{self.model}` is neither; remove it"
                )

    def _require_room(self, positions: int | None) -> None:
        if self.length and positions and self.length > positions:
            raise UserError(f"`length` is {self.length}, and `{self.model}` has only {positions} positions; lower it")

    def resolve_options(self, context: Context) -> Mapping[str, Any]:
        from stages.tasks.on_words import are_vectors, open_model

        examples = Examples(context.inputs[self.dataset].folder)
        directory = context.inputs[self.model].folder
        # `_start` would read whole matrices of word vectors, which the driver may have no memory for.
        model = None if are_vectors(directory) else open_model(directory)
        values: dict[str, Any]
        if model and model.family is not FAMILIES["elmo"]:
            family = model.family
            values = describe_architecture(family, model.config) | {"memory": None}
        else:
            model = None
            family = BILSTM
            values = {"family": "bilstm", "layers": self._bilstm_layers, "width": self._bilstm_width}
        optimizer = self.optimizer or (model.optimizer if model else "adamw")
        values |= {
            "optimizer": optimizer,
            "learning_rate": self._get_learning_rate(family, values["width"], optimizer),
            "dropout": self._get_dropout(model),
            "length": self._get_length(model),
        }
        values |= {option: None for option, tasks in OPTION_TASKS.items() if examples.task not in tasks}
        return values | resolve_training_options(self, _get_default_epochs(family), "validation" in examples.splits)

    @property
    def _bilstm_layers(self) -> int:
        return self.layers or DEFAULT_BILSTM_LAYERS

    @property
    def _bilstm_width(self) -> int:
        return self.width or DEFAULT_BILSTM_WIDTH

    def _get_length(self, model: ModelArtifact | None) -> int:
        return self.length or (model.length if model and not model.family.is_recurrent else RECURRENT_LENGTH)

    def _keeps_source_dropout(self, model: ModelArtifact) -> bool:
        return self.dropout is None and model.has_source_dropout

    def _get_dropout(self, model: ModelArtifact | None) -> float:
        if model and self._keeps_source_dropout(model):
            return model.config.dropout
        return DEFAULT_DROPOUT if self.dropout is None else self.dropout

    def _get_learning_rate(self, family: Family, hidden_size: int, optimizer: str) -> float:
        # AdamW's is 3e-5 for BERT-base and 2e-5 for large, as in the paper. Small models need far more.
        is_muon = optimizer == "muon"
        tiny_rate, exponent = (3e-3, 0.0) if family.is_recurrent else (3e-3, 2.0) if is_muon else (4.4e-4, 1.5)
        return self.learning_rate or tiny_rate * min(1, 128 / hidden_size) ** exponent

    def run(self, context: Context) -> Result:
        examples = Examples(context.inputs[self.dataset].folder)
        if "train" not in examples.splits:
            raise UserError(f"the dataset `{self.dataset}` has no training rows")
        self._require_task(examples.task)
        self._require_validation("validation" in examples.splits)
        folders = {name: artifact.folder for name, artifact in context.inputs.items()}
        seeds = self.seeds if isinstance(self.seeds, tuple) else range(context.seed, context.seed + self.seeds)
        return launch_training(self, context, partial(self._train, folders, examples), seeds)

    def _start(self, folders: Mapping[str, Folder]) -> ModelArtifact:
        from stages.tasks.on_words import NewWordModel, are_vectors, open_model
        from stages.vectors.stored import Vectors
        from stages.vectors.unknown import UnknownWords

        folder = folders[self.model]
        network = None if are_vectors(folder) else open_model(folder)
        if network and network.family is not FAMILIES["elmo"]:
            self._suit_family(network.family)
            return network
        if bool(network) != bool(self.vectors) and (self.vectors or self.oov):
            raise UserError("`vectors` adds word vectors to an ELMo `model`, and `oov` is for those: ELMo spells")
        vectors, unknown = (
            Vectors(folders[self.vectors]) if self.vectors else None if network else Vectors(folder),
            None,
        )
        if vectors:
            if network and network.vocabulary.digest != vectors.vocabulary.digest:
                raise UserError(f"`{self.model}` and `{self.vectors}` have different vocabularies; train both on one")
            larger = Vectors(folders[self.oov_vectors]) if self.oov_vectors else None
            unknown = UnknownWords.of(vectors, self.oov or ("characters" if vectors.ngrams else "unk"), larger)
        return NewWordModel(folder, vectors, unknown, network, self._bilstm_layers, self._bilstm_width)

    def _task(self, model: ModelArtifact, examples: Examples, rows: pa.Table) -> Task:
        self._require_room(model.config.max_positions)
        if model.is_backward and examples.task in ("tagging", "qa"):
            raise UserError(f"`{self.model}` reads right to left, which suits classification and regression only")
        if model.family.is_recurrent and examples.task == "qa":
            raise UserError("an LSTM cannot match a question with a passage; use a pretrained encoder")
        setup = Setup(
            layout=model.family.template,
            pair=examples.pair,
            keep=self.keep,
            strip_markup=examples.strip_markup,
            overlap=self.overlap,
            answer_length=self.answer_length,
        )
        return TASKS[examples.task].learning(model, rows, examples.labels, self._get_length(model), setup)

    def _train(self, folders: Mapping[str, Folder], examples: Examples, context: TrainingContext) -> TrainingResult:
        import torch

        from stages.models.devices import CPU
        from stages.tasks.on_words import WordModel
        from stages.tasks.running import network_of, truncation
        from stages.training.optimizer import MuonConfig
        from stages.training.spec import TrainingSpec
        from stages.training.trainer import train

        model, training = self._start(folders), examples.read("train")
        if self.train_rows:
            training = training.take(np.argsort(training["key"].to_numpy(), kind="stable")[: self.train_rows])
        task = self._task(model, examples, training)
        laid_out = task.lay_out(training)
        self._require_fit(model, laid_out)
        source, validation = LabelledRows(task.labelled(training, laid_out), task), None
        if not len(source.table):
            raise UserError(f"no answer of `{self.dataset}` fits in a window; raise `length`")
        if "validation" in examples.splits:
            held_out = examples.read("validation")
            task.check(held_out)
            rows = task.labelled(held_out, task.lay_out(held_out))
            # Shuffled, since only the first `validation_rows` are watched and files are often sorted by label.
            validation = (
                LabelledRows(rows.take(np.random.default_rng(0).permutation(len(rows))), task) if rows else None
            )

        torch.manual_seed(context.seed)
        # A regression's saved head has its own data's scale in it.
        has_head = model.task == examples.task != "regression" and type(task).of(model).labels == task.labels
        network = network_of(task, self._get_dropout(model), new_head=not has_head)
        optimizer = self.optimizer or model.optimizer
        sampler = ShuffledSampler(source, self.batch_size, context.seed)
        if not has_head:
            network.backbone.calibrate_pooler(CPU.transfer(task.packed(sampler.get_rows(0, 0, MEASURED_ROWS))))
        spec = TrainingSpec(
            model=network,
            source=source,
            sampler=sampler,
            validation_source=validation,
            length=source.usual_length,
            batch_size=self.batch_size,
            step_count=self.compute_step_count(source, self.batch_size, _get_default_epochs(model.family)),
            muon=MuonConfig() if optimizer == "muon" else None,
            learning_rate=self._get_learning_rate(model.family, model.config.hidden_size, optimizer),
            save=partial(_save, task, network, self._keeps_source_dropout(model)),
            monitored_metric=task.watched,
        )
        result = train(context, spec)

        owners = laid_out["example"].to_numpy()
        counts, notes = truncation(np.bincount(owners, laid_out["truncated"]), np.bincount(owners), "training")
        if lost := len(training) - len(source.table["example"].unique()):
            notes.append(f"{lost:,} training rows were left out, as no window holds the answer; raise `length`.")
        counts = {"rows": len(training) - lost, **counts}
        resolved = describe_architecture(model.family, model.config) | {"length": task.length} | result.resolved
        resolved.pop("memory", None)  # a task model carries none between rows
        if examples.task == "qa":
            resolved["answer_length"] = task.setup.answer_length
        if isinstance(model, WordModel) and model.unknown:
            resolved["oov"] = model.unknown.strategy
        return replace(result, notes=[*result.notes, *notes], counts=counts, resolved=resolved)

    def _require_fit(self, model: ModelArtifact, rows: pa.Table) -> None:
        unknown, tokens = unknown_counts(rows, model.vocabulary)
        if (unk_rate := unknown.sum() / max(1, tokens)) > self.max_unk_rate:
            raise UserError(
                f"the vocabulary of `{self.model}` does not fit `{self.dataset}`: {unk_rate:.0%} of its tokens are "
                "unknown. Use a model pretrained on such text, or raise `max_unk_rate`"
            )

    def input_example(self, artifact: Artifact) -> Mapping[str, str]:
        return input_example(artifact.folder)

    def get_optional_columns(self, artifact: Artifact, options: Mapping[str, Any]) -> tuple[str, ...]:
        return get_optional_columns(artifact.folder, options)

    def get_rejected_columns(self, artifact: Artifact, options: Mapping[str, Any]) -> tuple[str, ...]:
        return get_rejected_columns(artifact.folder, options)

    def predict(
        self, artifact: Artifact, texts: Iterable[str | Sequence[str]], options: Mapping[str, Any]
    ) -> Iterator[Prediction]:
        from stages.tasks.answering import answer

        return answer(artifact.folder, texts, options)

    def export(self, artifact: Artifact, destination: Folder, options: Mapping[str, Any]) -> None:
        export_model(artifact, destination, options, self._list_seeds(artifact))

    def _list_seeds(self, artifact: Artifact) -> Sequence[int]:
        """Return the seeds, or nothing for a single model with the spec's seed."""
        if isinstance(self.seeds, tuple):
            return self.seeds
        later_seeds = [int(name.removeprefix("seed-").rstrip("/")) for name in seed_folders(artifact.folder)[1:]]
        return [later_seeds[0] - 1, *later_seeds] if later_seeds else []


def _get_default_epochs(family: Family) -> int:
    return 10 if family is BILSTM else 3


def _save(
    task: Task, network: Model, keeps_dropout: bool, directory: Folder, weights: Mapping[str, Tensor], step: int
) -> None:
    from stages.model_io.artifact import RANDOM_HEAD_KEY, SOURCE_DROPOUT_KEY, save_model, select_inherited_config

    model = task.model
    settings = task.settings
    settings["clozeline"].pop(RANDOM_HEAD_KEY, None)
    if not keeps_dropout:
        settings["clozeline"].pop(SOURCE_DROPOUT_KEY, None)
    inherited_config = select_inherited_config(model.family, model.hf_config, keeps_dropout)
    weights = task.finished(weights)
    save_model(model.family, network, model.vocabulary, task.length, settings, directory, weights, inherited_config)
    model.copy_auxiliary_files(directory)
