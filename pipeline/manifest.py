"""The record of a finished artifact."""

import platform
from collections.abc import Mapping
from functools import cache
from importlib import metadata
from typing import Any

from pydantic import BaseModel, ConfigDict

from pipeline.hashing import hash_data
from pipeline.recipe import Recipe
from pipeline.stage import Result

MANIFEST = "manifest.json"
FORMAT = 1
LIBRARIES = ("clozeline", "deepspeed", "mlflow", "numpy", "pyarrow", "ray", "tokenizers", "torch")


class StoredFile(BaseModel):
    size: int
    sha256: str


class StoredInput(BaseModel):
    digest: str
    location: str


class Manifest(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings")  # JSON has no NaN

    format: int = FORMAT
    stage: str
    uses: str
    fingerprint: str
    digest: str
    finished: str
    seconds: float
    counts: dict[str, int]
    metrics: dict[str, float]
    intervals: dict[str, tuple[float, float]]
    headline: list[str]
    notes: list[str]
    resolved: dict[str, Any] = {}
    """See `Result.resolved`."""
    seed: int
    config: dict[str, Any]
    """The options as written; `recipe` has the defaults too."""
    recipe: Recipe
    inputs: dict[str, StoredInput]
    files: dict[str, StoredFile]
    libraries: dict[str, str]
    tracking_key: str

    @property
    def result(self) -> Result:
        return Result(self.counts, self.metrics, self.intervals, self.headline, self.notes, self.resolved)


def compute_digest(files: Mapping[str, StoredFile]) -> str:
    return hash_data({name: file.sha256 for name, file in files.items()})


def check_result(result: Result) -> None:
    """A failure here is a fault in the stage, and its output is not kept."""
    if not isinstance(result, Result):
        raise TypeError(f"`run` must return a Result, not {result!r}")
    if "rows_in" in result.counts:
        parts = {key: count for key, count in result.counts.items() if key == "rows_out" or key.startswith("dropped_")}
        if sum(parts.values()) != result.counts["rows_in"]:
            raise ValueError(f"counts do not balance: rows_in is {result.counts['rows_in']}, against {parts}")


@cache
def library_versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: metadata.version(name) for name in LIBRARIES}
