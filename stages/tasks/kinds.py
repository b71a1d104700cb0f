"""The kinds of task, by the names that `dataset` gives them."""

from collections.abc import Mapping
from typing import Any

from pipeline.folder import Folder
from stages.models.registry import get_task
from stages.tasks.classification import Classification
from stages.tasks.qa import QuestionAnswering
from stages.tasks.regression import Regression
from stages.tasks.tagging import Tagging
from stages.tasks.task import Task
from stages.tasks.translation import Translation

TASKS: dict[str, type[Task]] = {
    "classification": Classification,
    "regression": Regression,
    "tagging": Tagging,
    "qa": QuestionAnswering,
    "translation": Translation,
}

PREDICTIONS = "predictions.parquet"


def seed_folders(folder: Folder) -> list[str]:
    """Where a model or its scores keep each seed, as the start of a file's name. The first is in the folder itself."""
    numbers = sorted(int(name.removeprefix("seed-")) for name in folder.folders() if name.startswith("seed-"))
    return ["", *(f"seed-{number}/" for number in numbers)]


def get_optional_columns(folder: Folder, options: Mapping[str, Any]) -> tuple[str, ...]:
    """Return `text_pair` for a classifier that accepts it although its `input_example` lacks it."""
    return () if _is_single_text(folder, options) else _get_extra_columns(folder)


def get_rejected_columns(folder: Folder, options: Mapping[str, Any]) -> tuple[str, ...]:
    """Return `text_pair` for a classifier of single texts."""
    return _get_extra_columns(folder) if _is_single_text(folder, options) else ()


def _is_single_text(folder: Folder, options: Mapping[str, Any]) -> bool:
    return options.get("pair", folder.read_json("config.json")["clozeline"].get("pair")) is False


def _get_extra_columns(folder: Folder) -> tuple[str, ...]:
    config = folder.read_json("config.json")
    is_classifier = get_task(config) in ("classification", "regression")
    return ("text_pair",) if is_classifier and not config["clozeline"].get("pair") else ()


def input_example(folder: Folder) -> dict[str, str]:
    """The columns that a stored model's task takes, each with a text; none for a language model."""
    config, text = folder.read_json("config.json"), "The ferry left Oslo on time."
    if get_task(config) == "qa":
        return {"question": "Where did the ferry leave from?", "context": text}
    second = {"text_pair": "The boat was not late."} if config["clozeline"].get("pair") else {}
    return {"text": text, **second} if get_task(config) else {}
