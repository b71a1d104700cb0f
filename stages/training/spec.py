"""What a stage asks the trainer to train."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor

from pipeline.folder import Folder
from stages.models.base import LanguageModel, Model
from stages.training.optimizer import MuonConfig
from stages.training.samplers import BatchSampler, Source

PRETRAINING_BUCKET_COUNT = 2
FINE_TUNING_BUCKET_COUNT = 6


@dataclass(frozen=True)
class TrainingSpec:
    """A model with its initial weights, its data, and the hyperparameters that the stage has resolved."""

    model: Model
    source: Source
    sampler: BatchSampler
    validation_source: Source | None
    length: int
    """The typical sequence length, for sizing a micro-batch."""
    batch_size: int
    step_count: int
    muon: MuonConfig | None
    learning_rate: float
    save: Callable[[Folder, Mapping[str, Tensor], int], None]
    """Writes the model with the given weights, which are those after the given number of steps."""
    monitored_metric: str = "loss"
    """The validation metric that selects the best step."""

    @property
    def is_pretraining(self) -> bool:
        return isinstance(self.model, LanguageModel)

    @property
    def max_bucket_count(self) -> int:
        """A task's batches are small and its lengths vary, so it needs more static shapes."""
        return PRETRAINING_BUCKET_COUNT if self.is_pretraining else FINE_TUNING_BUCKET_COUNT
