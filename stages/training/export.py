"""Exports one of the models in a training stage's artifact."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import NonNegativeInt, StrictBool, ValidationError

from pipeline.errors import UserError
from pipeline.folder import Folder
from pipeline.options import Options
from pipeline.stage import Artifact
from stages.model_io.side_files import matches_any
from stages.training.options import TrainingStage


class ExportOptions(Options):
    """The options of `clozeline export --with`."""

    seed: NonNegativeInt | None = None
    best: StrictBool = False


def export_model(
    artifact: Artifact, destination: Folder, options: Mapping[str, Any], seeds: Sequence[int] = ()
) -> None:
    """Copy the model that `options` selects. The first of `seeds` is at the artifact's root."""
    try:
        selection = ExportOptions.model_validate(options)
    except ValidationError as error:
        detail = error.errors()[0]
        raise UserError(f"--with {detail['loc'][0]}: {detail['msg'].lower()}; `export` takes seed, best") from None
    directory = artifact.folder
    if selection.seed is not None:
        if selection.seed not in seeds:
            available = f"the seeds are {', '.join(map(str, seeds))}" if seeds else "this stage trained one model"
            raise UserError(f"--with seed={selection.seed}: {available}")
        if selection.seed != seeds[0]:
            directory /= f"seed-{selection.seed}"
    if selection.best:
        if "loss" not in artifact.result.metrics:
            raise UserError("--with best=true: this stage had no validation rows, so it has no best step")
        if "best" in directory.folders():  # otherwise the saved model is the best
            directory /= "best"
    for name in directory.sizes():
        if not matches_any(name, TrainingStage.not_served):
            directory.copy(name, destination)
