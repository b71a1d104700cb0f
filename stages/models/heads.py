"""A backbone with the head of a task."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from stages.models.attention import MASK_VALUE
from stages.models.base import LossSums, Model
from stages.models.config import ModelConfig
from stages.models.devices import disable_autocast
from stages.models.dropout import Dropout
from stages.models.packing import IGNORE_INDEX, Batch, PackedSequences
from stages.models.padding import pad_input
from stages.models.registry import Family


class TaskModel(Model):
    """A model whose head is one linear layer."""

    has_pooler: ClassVar[bool] = False

    def __init__(self, family: Family, config: ModelConfig) -> None:
        super().__init__()
        self.backbone = family.language_model_class.backbone_class(config, has_pooler=self.has_pooler)
        self.dropout = Dropout(config.dropout)

    def compute_logits(self, sequences: PackedSequences) -> Tensor:
        """Return [outputs, num_labels]."""
        raise NotImplementedError


class SequenceClassificationModel(TaskModel):
    """Classifies each sequence's summary token. With one label it is a regression."""

    head_name = "ForSequenceClassification"
    has_pooler = True

    def __init__(self, family: Family, config: ModelConfig, num_labels: int) -> None:
        super().__init__(family, config)
        self.classifier = nn.Linear(config.hidden_size, num_labels, bias=self.backbone.has_classifier_bias)

    def compute_logits(self, sequences: PackedSequences) -> Tensor:
        pooled = self.backbone.pool_output(self.backbone(sequences))
        # Under a static shape, a batch with fewer sequences than usual has filler outputs.
        return _apply_in_fp32(self.classifier, self.dropout(pooled[: sequences.padding_index.sequence_count]))

    def forward(self, batch: Batch, memory: Tensor | None = None) -> tuple[LossSums, None]:
        logits = self.compute_logits(batch.sequences)
        labels = batch.labels[: len(logits)]
        if logits.shape[1] == 1:
            return {"loss": functional.mse_loss(logits[:, 0], labels, reduction="sum")}, None
        return _compute_classification_sums(logits, labels), None


class TokenClassificationModel(TaskModel):
    """Classifies the first subword of each word."""

    head_name = "ForTokenClassification"

    def __init__(self, family: Family, config: ModelConfig, num_labels: int) -> None:
        super().__init__(family, config)
        self.tagger = nn.Linear(config.hidden_size, num_labels)

    def compute_logits(self, sequences: PackedSequences) -> Tensor:
        return _apply_in_fp32(self.tagger, self.dropout(self.backbone(sequences)))

    def forward(self, batch: Batch, memory: Tensor | None = None) -> tuple[LossSums, None]:
        """If `extras` has the label that is `outside` every entity, F1 is computed over the other labels."""
        logits = self.compute_logits(batch.sequences)
        sums = _compute_classification_sums(logits, batch.labels)
        if (outside_label := batch.extras.get("outside")) is not None:
            predictions = logits.argmax(1)
            is_entity = batch.labels != outside_label
            entity_counts = is_entity.long() + (predictions != outside_label)
            if (is_real := batch.sequences.output_padding_index.item_mask) is not None:
                entity_counts *= is_real
            sums["word_f1"] = 2 * (is_entity & (predictions == batch.labels)).sum()
            sums["word_f1/count"] = entity_counts.sum()
        return sums, None


class QuestionAnsweringModel(TaskModel):
    """Scores the passage's tokens and the summary token, which stands for no answer (Devlin et al. 2019, 4.3)."""

    head_name = "ForQuestionAnswering"

    def __init__(self, family: Family, config: ModelConfig, num_labels: int = 2) -> None:
        super().__init__(family, config)
        self.span = nn.Linear(config.hidden_size, num_labels)

    def compute_logits(self, sequences: PackedSequences) -> Tensor:
        return _apply_in_fp32(self.span, self.backbone(sequences))

    def forward(self, batch: Batch, memory: Tensor | None = None) -> tuple[LossSums, None]:
        """`labels` is [sequences, 2]: the start and the end, as indices into the sequence's outputs."""
        index = batch.sequences.output_padding_index
        logits = pad_input(self.compute_logits(batch.sequences), index)  # [sequences, outputs, 2]
        logits = torch.where(index.valid_mask[..., None], logits, MASK_VALUE)
        loss = functional.cross_entropy(logits, batch.labels, reduction="sum") / 2
        return {"loss": loss, "accuracy": (logits.argmax(1) == batch.labels).all(1).sum()}, None


def _apply_in_fp32(layer: nn.Linear, hidden_states: Tensor) -> Tensor:
    """Apply a small layer in fp32, because bf16 would round a regression's output to two digits."""
    with disable_autocast(hidden_states):
        return layer(hidden_states.float())


def _compute_classification_sums(logits: Tensor, labels: Tensor) -> LossSums:
    loss = functional.cross_entropy(logits, labels, ignore_index=IGNORE_INDEX, reduction="sum")
    return {"loss": loss, "accuracy": (logits.argmax(1) == labels).sum()}
