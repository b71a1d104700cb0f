"""`predict` for any network: one with a task's head does its task, a causal one continues, and others fill blanks."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from pipeline.errors import UserError
from pipeline.folder import Folder
from pipeline.stage import Prediction
from stages.model_io.artifact import ModelArtifact
from stages.models.registry import FAMILIES
from stages.tasks.contextual import contextual_vectors
from stages.tasks.filling import fill_masks
from stages.tasks.generation import generate
from stages.tasks.requests import FillRequest, GenerateRequest, LayerRequest, SearchRequest, TaskRequest
from stages.tasks.running import predict


def answer(folder: Folder, texts: Iterable[str | Sequence[str]], options: Mapping[str, Any]) -> Iterator[Prediction]:
    model = ModelArtifact(folder)
    if model.task:
        return predict(folder, texts, (SearchRequest if model.task == "translation" else TaskRequest).parse(options))
    if model.family is FAMILIES["elmo"]:
        return contextual_vectors(model, map(_one, texts), LayerRequest.parse(options))
    if model.family.objective == "causal":
        return generate(model, map(_one, texts), GenerateRequest.parse(options))
    request = FillRequest.parse(options)
    return fill_masks(model, map(_one, texts), request.top, request.build_inference_config())


def _one(text: str | Sequence[str]) -> str:
    if not isinstance(text, str) and len(text) != 1:
        raise UserError(f"this model takes one text, not {len(text)}")
    return text if isinstance(text, str) else text[0]
