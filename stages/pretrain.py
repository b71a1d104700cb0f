"""The `pretrain` stage: a language model, trained on shards."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from pipeline.errors import UserError
from pipeline.folder import Folder
from pipeline.options import Input
from pipeline.stage import Artifact, Context, Inspection, Prediction, Result, Stage
from stages.models.config import ModelConfig
from stages.models.registry import (
    DEFAULT_HEAD_DIM,
    FAMILIES,
    Family,
    Size,
    describe_architecture,
    get_family,
    get_family_name,
    get_task,
)
from stages.objectives.shards import Shards, ShardSplit
from stages.tasks.kinds import input_example
from stages.training.export import export_model
from stages.training.launcher import TrainingContext, TrainingResult, launch_training
from stages.training.options import TrainingStage
from stages.training.resolved_options import resolve_training_options
from stages.training.samplers import BatchSampler, ContiguousStreamSampler, DataOffset, ShuffledSampler, sample_rows

if TYPE_CHECKING:
    from rich.console import RenderableType
    from torch import Tensor

    from stages.model_io.artifact import ModelArtifact
    from stages.models.base import LanguageModel
    from stages.training.optimizer import MuonConfig

FIXED_BY_INIT = {"size", "layers", "width", "heads", "inner", "initialisation"}
MAX_COUNTED_TOKENS = 2**23
COUNTED_ROW_RATIO = 16
"""The head start counts at most this many rows for each one trained on, so a short run starts quickly."""
DEFAULT_EPOCHS = 1
MIN_DEFAULT_BATCH_SIZE = 64
LARGE_MODEL_HIDDEN_SIZE = 768
LARGE_MODEL_BATCH_TOKENS = 2**15
"""With fewer in a step, a GPU spends much of its time on the optimizer."""
DATA_OFFSETS_KEY = "data_offsets"
DEFAULT_LABEL_SMOOTHING = 0.1


class Pretrain(TrainingStage):
    version = 5

    shards: Annotated[str, Input("shards")]
    init: Annotated[str | None, Input("language model")] = None
    family: (
        Literal["bert", "modernbert", "xlnet", "transformer-xl", "gpt", "elmo", "awd-lstm", "transformer"] | None
    ) = None
    """By default that of `init`, or else bert."""
    size: Size = "tiny"
    layers: PositiveInt | None = None
    width: PositiveInt | None = None
    heads: PositiveInt | None = None
    inner: PositiveInt | None = None
    memory: NonNegativeInt | None = None
    """By default that of `init`, or else the family's fraction of a row."""
    initialisation: Literal["head-start", "paper"] = "head-start"

    batch_size: PositiveInt | None = None
    """By default 64, or at `base` size and above as many as make 32,768 tokens if that is more."""
    optimizer: Literal["muon", "adamw"] | None = None
    decay: float = Field(0.4, ge=0, le=1)
    dropout: float | None = Field(None, ge=0, lt=1)  # type: ignore[assignment]
    """By default that of `init`, or else 0."""
    label_smoothing: float | None = Field(None, ge=0, lt=1)
    """For translation. By default that of `init`, or else 0.1."""

    @property
    def gives(self) -> tuple[str, ...]:  # type: ignore[override]
        may_translate = self.family == "transformer" or (self.init and not self.family)
        return ("model", "language model", *(("task model", "baseline") if may_translate else ()))

    @model_validator(mode="after")
    def _shape_is_possible(self) -> Self:
        config = self.build_config(vocab_size=1, length=1)
        if config.hidden_size % config.num_heads or config.hidden_size % 2:
            raise ValueError(
                f"`width` ({config.hidden_size}) must be even and a multiple of `heads` ({config.num_heads})"
            )
        if self.family == "modernbert" and config.head_dim % 2:
            raise ValueError(f"rotary positions need heads of an even width, not {config.head_dim}")
        if self.memory and (self.family or not self.init) and not self._new_family.memory_ratio:
            raise ValueError(f"{self.family or 'bert'} has no `memory`; xlnet, transformer-xl and the LSTMs do")
        if self.heads and self._new_family.is_recurrent:
            raise ValueError(f"{self.family} is an LSTM, and has no `heads`; remove it")
        if self.family == "elmo" and self.batch_size == 1:
            raise ValueError("half of ELMo's lanes read each way, so `batch_size` must be 2 or more")
        if self.init and (fixed := sorted(self.model_fields_set & FIXED_BY_INIT)):
            raise ValueError(f"`init` gives the model as it is; remove `{fixed[0]}`")
        return self

    @property
    def _new_family(self) -> Family:
        return FAMILIES[self.family or "bert"]

    def known_family(self, stages: Mapping[str, Stage]) -> str | None:
        """As far as the spec tells: that of a loaded model is known only once it has been read."""
        if self.family or not self.init:
            return self.family or "bert"
        start = stages[self.init]
        return start.known_family(stages) if isinstance(start, Pretrain) else None

    def check(self, stages: Mapping[str, Stage]) -> None:
        if not (name := self.known_family(stages)):
            return
        if "label_smoothing" in self.model_fields_set and name != "transformer":
            raise UserError("`label_smoothing` is for `family: transformer`; remove it")
        needed = FAMILIES[name].objective
        if (objective := getattr(stages[self.shards], "objective", needed)) != needed:
            raise UserError(f"{name} needs shards of `objective: {needed}`, but `{self.shards}` has {objective}")
        if (name == "elmo") != (getattr(stages[self.shards], "direction", None) == "both"):
            raise UserError(f"ELMo, and nothing else, reads shards of `direction: both`; check `{self.shards}`")

    def positions(self, stages: Mapping[str, Stage]) -> int | None:
        """The longest row that the model will take, where the spec tells and there is a limit."""
        length = getattr(stages[self.shards], "length", None)
        is_relative = self._new_family.memory_ratio
        return None if self.init or is_relative or not length else self.build_config(1, length).max_positions

    def build_config(self, vocab_size: int, length: int) -> ModelConfig:
        """Return the architecture of a new model for sequences of `length` tokens."""
        family = self._new_family
        num_layers, hidden_size = family.sizes[self.size]
        hidden_size = self.width or hidden_size
        preset_intermediate_size = None if self.width else family.intermediate_sizes.get(self.size)
        return ModelConfig(
            vocab_size=vocab_size,
            num_layers=self.layers or num_layers,
            hidden_size=hidden_size,
            num_heads=1 if family.is_recurrent else self.heads or max(1, hidden_size // DEFAULT_HEAD_DIM),
            intermediate_size=self.inner or preset_intermediate_size or family.compute_intermediate_size(hidden_size),
            max_positions=max(family.max_positions, length),
            memory_length=self._get_memory_length(family, length),
            dropout=self.dropout or 0.0,
            norm_epsilon=family.norm_epsilon,
            label_smoothing=self._get_label_smoothing(None),
        )

    def resolve_options(self, context: Context) -> Mapping[str, Any]:
        from stages.model_io.artifact import ModelArtifact

        shards = Shards(context.inputs[self.shards].folder)
        parent = ModelArtifact(context.inputs[self.init].folder) if self.init else None
        family = parent.family if parent else self._new_family
        config = self._resolve_config(parent, shards)
        optimizer = self._get_optimizer_name(parent)
        values = resolve_training_options(self, DEFAULT_EPOCHS, shards.has("validation"))
        values |= {"heads": None, "memory": None} | describe_architecture(family, config)
        values |= {
            "batch_size": self._get_batch_size(family, config.hidden_size, shards.objective.length),
            "optimizer": optimizer,
            "learning_rate": self._select_optimizer(family, config, optimizer)[1],
            "dropout": config.dropout,
        }
        if parent or (self.layers and self.width):
            values["size"] = None
        if parent or family.objective == "parallel":
            values["initialisation"] = None
        values["label_smoothing"] = config.label_smoothing if family.objective == "parallel" else None
        return values

    def run(self, context: Context) -> Result:
        init = context.inputs[self.init].folder if self.init else None
        result = launch_training(self, context, partial(self._train, context.inputs[self.shards].folder, init))
        if init and (task := get_task(init.read_json("config.json"))) not in (None, "translation"):
            note = f"`{self.init}` is a {task} model; its head is dropped, and the language model's started at random."
            return replace(result, notes=[*result.notes, note])
        return result

    def _resolve_config(self, parent: ModelArtifact | None, shards: Shards) -> ModelConfig:
        length = shards.objective.length
        if not parent:
            return self.build_config(shards.objective.vocabulary.size, length)
        return replace(
            parent.config,
            dropout=parent.config.dropout if self.dropout is None else self.dropout,
            memory_length=self._get_memory_length(parent.family, length, parent),
            label_smoothing=self._get_label_smoothing(parent),
        )

    def _get_optimizer_name(self, parent: ModelArtifact | None) -> str:
        return self.optimizer or (parent.optimizer if parent else "muon")

    def _get_memory_length(self, family: Family, length: int, parent: ModelArtifact | None = None) -> int:
        if self.memory is not None:
            return self.memory
        # Only `pretrain` writes `backward`. For a foreign checkpoint, a length of 0 means that it stated none.
        if parent and (parent.config.memory_length or "backward" in parent.custom_config):
            return parent.config.memory_length
        return round(family.memory_ratio * length)

    def _get_label_smoothing(self, parent: ModelArtifact | None) -> float:
        if self.label_smoothing is not None:
            return self.label_smoothing
        return (parent.custom_config if parent else {}).get("label_smoothing", DEFAULT_LABEL_SMOOTHING)

    def _get_batch_size(self, family: Family, hidden_size: int, length: int) -> int:
        is_large = family.is_single_stack and hidden_size >= LARGE_MODEL_HIDDEN_SIZE
        return self.batch_size or max(MIN_DEFAULT_BATCH_SIZE, LARGE_MODEL_BATCH_TOKENS // length if is_large else 0)

    def _build_sampler(
        self, memory_length: int, source: ShardSplit, batch_size: int, seed: int, offset: DataOffset
    ) -> BatchSampler:
        return (ContiguousStreamSampler if memory_length else ShuffledSampler)(source, batch_size, seed, offset)

    def _select_optimizer(self, family: Family, config: ModelConfig, name: str) -> tuple[MuonConfig | None, float]:
        """Return Muon's settings, or None for AdamW, and the peak learning rate."""
        from stages.training.optimizer import MuonConfig

        # Wider models need lower rates, and so do trained ones. AdamW's passes near the paper's at BERT-base.
        if name == "adamw":
            muon, tiny_rate, exponent = None, 2e-3, 1.5
        elif family.is_single_stack:
            muon, tiny_rate, exponent = MuonConfig(momentum=0.85, adamw_ratio=0.2), 1e-2, 1.0
        else:
            muon, tiny_rate, exponent = MuonConfig(), 5e-3, 1.0
        default_rate = tiny_rate * min(1, 128 / config.hidden_size) ** exponent / (3 if self.init else 1)
        return muon, self.learning_rate or default_rate

    def _train(
        self, shards_directory: Folder, init_directory: Folder | None, context: TrainingContext
    ) -> TrainingResult:
        import torch

        from stages.model_io.artifact import (
            RANDOM_NSP_HEAD_KEY,
            SOURCE_DROPOUT_KEY,
            ModelArtifact,
            save_model,
            select_inherited_config,
        )
        from stages.training.spec import TrainingSpec
        from stages.training.trainer import train

        shards = Shards(shards_directory)
        vocabulary = shards.objective.vocabulary
        length = shards.objective.length
        parent = ModelArtifact(init_directory) if init_directory else None
        family = parent.family if parent else self._new_family
        source = shards.split("train", family.has_nsp)
        config = self._resolve_config(parent, shards)
        batch_size = self._get_batch_size(family, config.hidden_size, length)
        step_count = self.compute_step_count(source, batch_size, DEFAULT_EPOCHS)
        data_offsets = _read_data_offsets(init_directory)
        offset = data_offsets.get(shards.digest, DataOffset())

        torch.manual_seed(context.seed)
        model = (
            self._load_parent(parent, config, shards)
            if parent
            else self._build_model(config, source, step_count * batch_size)
        )
        optimizer = self._get_optimizer_name(parent)
        muon, learning_rate = self._select_optimizer(family, config, optimizer)

        def save(directory: Folder, weights: Mapping[str, Tensor], step: int) -> None:
            # The next draw is a new one, because another seed or batch size would revisit rows of this epoch.
            next_offset = DataOffset(offset.row + step * batch_size, offset.draw + 1) if step else offset
            next_offsets = data_offsets | {shards.digest: next_offset}
            custom_config = {"backward": shards.backward, "optimizer": optimizer, DATA_OFFSETS_KEY: next_offsets}
            max_length = max(length, parent.length if parent else 0)
            keeps_dropout = self.dropout is None
            if parent and parent.has_source_dropout and keeps_dropout:
                custom_config[SOURCE_DROPOUT_KEY] = True
            if family.objective == "parallel":
                custom_config["label_smoothing"] = config.label_smoothing
            trains_nsp_head = getattr(shards.objective, "nsp", False)
            if family.has_nsp and not trains_nsp_head and (not parent or parent.has_random_nsp_head):
                custom_config[RANDOM_NSP_HEAD_KEY] = True
            inherited_config = select_inherited_config(family, parent.hf_config if parent else {}, keeps_dropout)
            extra_config = {"clozeline": custom_config}
            save_model(family, model, vocabulary, max_length, extra_config, directory, weights, inherited_config)
            if parent:
                parent.copy_auxiliary_files(directory)

        counts = {"parameters": model.count_parameters()}
        spec = TrainingSpec(
            model=model,
            source=source,
            sampler=self._build_sampler(config.memory_length, source, batch_size, context.seed, offset),
            validation_source=shards.split("validation") if shards.has("validation") else None,
            length=length,
            batch_size=batch_size,
            step_count=step_count,
            muon=muon,
            learning_rate=learning_rate,
            save=save,
        )
        result = train(context, spec)
        resolved = describe_architecture(family, model.backbone.config) | result.resolved
        return replace(result, counts=counts, resolved=resolved)

    def _build_model(self, config: ModelConfig, source: ShardSplit, trained_row_count: int) -> LanguageModel:
        import torch

        from stages.tokenization.spans import from_lists

        model = self._new_family.language_model_class(config)
        model.initialize()
        if self.initialisation == "head-start":
            row_count = min(MAX_COUNTED_TOKENS // source.shards.objective.length, COUNTED_ROW_RATIO * trained_row_count)
            token_ids = None
            if row_count and self._new_family.is_single_stack:
                token_ids = from_lists(sample_rows(source, row_count, first_stream_only=True)["tokens"])[0]
            model.init_from_corpus_statistics(torch.from_numpy(source.shards.log_frequencies), token_ids)
        return model

    def _load_parent(self, parent: ModelArtifact, config: ModelConfig, shards: Shards) -> LanguageModel:
        import torch

        from stages.models.awd_lstm import AwdLstmLanguageModel
        from stages.tokenization.extension import old_pieces
        from stages.training.compatibility import require_compatible

        if self.family and parent.family != FAMILIES[self.family]:
            name = get_family_name(parent.family)
            raise UserError(f"`{self.init}` is not a {self.family} model; set `family: {name}`, or leave it out")
        if self.memory and not parent.family.memory_ratio:
            raise UserError(f"`{self.init}` has no `memory`; xlnet, transformer-xl and the LSTMs do")
        old_vocabulary = parent.vocabulary
        vocabulary = shards.objective.vocabulary
        can_replace_vocabulary = parent.family is FAMILIES["awd-lstm"] and old_vocabulary.kind == vocabulary.kind
        subword_ids = old_pieces(old_vocabulary, vocabulary)
        require_compatible(
            parent, str(self.init), shards, self.shards, can_replace_vocabulary or subword_ids is not None
        )
        has_head = parent.task in (None, "translation")
        model = (
            parent.load_language_model(config, allow_random_head=True)
            if has_head
            else parent.load_with_new_head(config)
        )
        if subword_ids:
            model.add_tokens(old_vocabulary.size, subword_ids)
        elif isinstance(model, AwdLstmLanguageModel):
            old_ids = old_vocabulary.tokenizer.get_vocab()
            tokens = map(vocabulary.token, range(vocabulary.size))
            model.replace_vocabulary(torch.tensor([old_ids.get(token, -1) for token in tokens]))
        return model

    def inspect(self, request: Inspection) -> Iterator[RenderableType]:
        """The first rows of the batch of a step."""
        step = 1 if request.step is None else request.step
        result = request.artifact.result
        if not 1 <= step <= (steps := result.counts["steps"]):
            raise UserError(f"there is no step {step}; this model was trained on steps 1 to {steps}")
        shards = Shards(request.inputs[self.shards].folder)
        family = get_family(request.artifact.folder.read_json("config.json"))
        assert family
        batch_size = result.resolved.get("batch_size", self.batch_size or MIN_DEFAULT_BATCH_SIZE)
        data_offsets = _read_data_offsets(request.inputs[self.init].folder if self.init else None)
        offset = data_offsets.get(shards.digest, DataOffset())
        memory_length = result.resolved.get("memory", self._get_memory_length(family, shards.objective.length))
        sampler = self._build_sampler(memory_length, shards.split("train"), batch_size, request.seed, offset)
        rows = sampler.get_rows(step - 1, 0, min(request.rows, batch_size))
        yield f"Step {step}: the first {len(rows)} of {batch_size} rows"
        yield from shards.objective.describe(rows)

    def input_example(self, artifact: Artifact) -> Mapping[str, str]:
        return input_example(artifact.folder)

    def predict(self, artifact: Artifact, texts: Iterable[str], options: Mapping[str, Any]) -> Iterator[Prediction]:
        from stages.tasks.answering import answer

        return answer(artifact.folder, texts, options)

    def export(self, artifact: Artifact, destination: Folder, options: Mapping[str, Any]) -> None:
        export_model(artifact, destination, options)


def _read_data_offsets(model_directory: Folder | None) -> dict[str, DataOffset]:
    """Return where a model's training stopped in each set of shards that it has seen, by their digest."""
    custom_config = model_directory.read_json("config.json").get("clozeline", {}) if model_directory else {}
    return {digest: DataOffset(*offset) for digest, offset in custom_config.get(DATA_OFFSETS_KEY, {}).items()}
