"""The options that every training stage shares."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from pipeline.options import DeviceResources, Incidental
from pipeline.stage import Stage
from stages.models.config import AttentionOption, BackendRequest, Precision
from stages.training.samplers import Source, count_rows, sample_rows

SLANT_RATIO = 32
UNKNOWN_STEP_COUNT = 10**6
"""The length of a run with `minutes`, until its speed is known."""
SAMPLED_ROWS = 2048
"""For estimating the mean sequence length."""

# DeepSpeed's settings that would change the result but not the fingerprint, and the options that replace them.
RESERVED_DEEPSPEED_SETTINGS = {
    **dict.fromkeys(["train_batch_size", "train_micro_batch_size_per_gpu"], "batch_size"),
    **dict.fromkeys(["fp16", "bf16", "amp", "torch_autocast", "data_types"], "precision"),
    "gradient_accumulation_steps": "resources.micro_batch_size",
    "gradient_clipping": "clip",
    "optimizer": "optimizer",
    "scheduler": "warmup",
    "stage": "resources.zero",
}


class ModelResources(DeviceResources):
    """How a stage runs a model. These options do not change the result beyond rounding and dropout masks."""

    compile: bool | None = None
    """By default, for runs that are long enough to amortize it."""
    attention: AttentionOption | None = None
    """By default, the fastest that the model and the device support."""

    def build_backend_request(self, precision: Precision) -> BackendRequest:
        """Return these options with the stage's `precision`."""
        return BackendRequest(precision, self.compile, self.attention)


class TrainingResources(ModelResources):
    """How a run distributes its work and its memory."""

    zero: Literal[0, 1, 2, 3] = 0
    micro_batch_size: PositiveInt | None = None
    """The rows in one forward pass of one worker."""
    offload: bool = False
    """Keep the optimizer's state, and under ZeRO-3 the weights too, in the CPU's memory."""
    activation_checkpointing: bool = False
    cuda_graphs: bool = False
    """Replay each step as one CUDA graph, for small batches whose kernels take less time to run than to launch."""
    deepspeed: dict[str, Any] = Field({})
    """Further settings for DeepSpeed's config."""

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if self.offload and not self.zero:
            raise ValueError("`offload` needs `zero` of 1 or more")
        if self.gpus and self.gpus != 1 and (self.gpus > 1 or self.workers not in (None, 1)):
            raise ValueError(
                "a training worker has one GPU, or if it is the only one a fraction; set `workers` instead"
            )
        zero = self.deepspeed.get("zero_optimization", {})
        if not isinstance(zero, dict):
            raise ValueError("`deepspeed.zero_optimization` must be a mapping")
        for key in (*self.deepspeed, *zero):
            if key in RESERVED_DEEPSPEED_SETTINGS:
                raise ValueError(f"`deepspeed` cannot set `{key}`; use `{RESERVED_DEEPSPEED_SETTINGS[key]}`")
        return self


class TrainingStage(Stage):
    """The base class of `pretrain` and `finetune`."""

    not_served = ("seed-*/*", "best/*")

    resources: Annotated[TrainingResources, Incidental()] = TrainingResources()

    steps: NonNegativeInt | None = None
    epochs: PositiveFloat | None = None
    tokens: PositiveInt | None = None
    minutes: PositiveFloat | None = None
    """The time in the training steps after the first, over all attempts."""
    learning_rate: PositiveFloat | None = None
    warmup: float = Field(0.06, ge=0, le=1)
    decay: float = Field(1.0, ge=0, le=1)
    weight_decay: NonNegativeFloat = 0.01
    clip: NonNegativeFloat = 1.0
    dropout: float = Field(0.1, ge=0, lt=1)
    precision: Precision = "auto"
    layer_decay: float = Field(1.0, gt=0, le=1)
    unfreezing: float = Field(0.0, ge=0, le=1)
    """The fraction of the steps over which the layers are unfrozen, one by one from the top."""
    schedule: Literal["linear", "slanted", "inverse-sqrt"] = "linear"
    validation_rows: PositiveInt = 2048
    validation_steps: PositiveInt | None = None
    patience: PositiveInt | None = None

    log_steps: Annotated[PositiveInt, Incidental()] = 10
    checkpoint_steps: Annotated[PositiveInt | None, Incidental()] = None
    checkpoint_minutes: Annotated[PositiveFloat | None, Incidental()] = None
    checkpoints_kept: Annotated[PositiveInt, Incidental()] = 2

    @model_validator(mode="after")
    def _validate_duration(self) -> Self:
        given = [name for name in ("steps", "epochs", "tokens", "minutes") if getattr(self, name) is not None]
        if len(given) > 1:
            raise ValueError(f"give `{given[0]}` or `{given[1]}`, not both")
        return self

    def compute_step_count(self, source: Source, batch_size: int, default_epochs: float) -> int:
        """Convert the run's duration to steps."""
        if self.steps is not None:
            return self.steps
        if self.minutes:
            return UNKNOWN_STEP_COUNT
        if self.tokens:
            rows = sample_rows(source, SAMPLED_ROWS)
            return math.ceil(self.tokens * len(rows) / (source.batch(rows).token_count * batch_size))
        return math.ceil((self.epochs or default_epochs) * count_rows(source) / batch_size)

    def get_lr_multiplier(self, step: int, step_count: int) -> float:
        """Return the fraction of the peak learning rate in update `step`, counted from 0."""
        warmup_steps = math.ceil(self.warmup * step_count)
        warmup_progress = (step + 1) / max(1, warmup_steps)
        if self.schedule == "inverse-sqrt":  # Vaswani et al. 2017, equation 3
            return min(warmup_progress, warmup_progress**-0.5)
        if self.schedule == "slanted":  # Howard and Ruder 2018, equation 3
            height = step / warmup_steps if step < warmup_steps else (step_count - step) / (step_count - warmup_steps)
            return (1 + height * (SLANT_RATIO - 1)) / SLANT_RATIO
        decay_steps = min(self.decay * step_count, step_count - warmup_steps)
        return min(1.0, warmup_progress, (step_count - step) / max(1, decay_steps))

    def get_unfrozen_fraction(self, step: int, step_count: int) -> float:
        """Return the fraction of the layers below the head that are trained in update `step`."""
        return min(1.0, step / (self.unfreezing * step_count)) if self.unfreezing and step_count else 1.0
