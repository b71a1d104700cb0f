"""Resolves the options that `pretrain` and `finetune` share."""

from typing import Any

from stages.training.options import TrainingStage


def resolve_training_options(stage: TrainingStage, default_epochs: float, has_validation: bool) -> dict[str, Any]:
    """Return the shared part of `Stage.resolve_options`."""
    values: dict[str, Any] = {}
    if all(duration is None for duration in (stage.steps, stage.epochs, stage.tokens, stage.minutes)):
        values["epochs"] = default_epochs
    if stage.schedule != "linear":
        values["decay"] = None
    if not has_validation:
        values |= {"validation_rows": None, "validation_steps": None}
    return values
