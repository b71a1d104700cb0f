"""The commands that read a stage's artifact: `show`, `inspect` and `export`."""

import json
import os
import shutil
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.display import duration, figure, make_console, say, size
from pipeline.errors import UserError
from pipeline.folder import Folder
from pipeline.found import Found
from pipeline.spec import about
from pipeline.store import Store
from pipeline.validation import read_assignment


def show(found: Found, as_json: bool) -> None:
    manifest = found.attempt.manifest
    store = Store(found.attempt.root)
    run_id, model = store.mlflow_run_id(manifest.tracking_key), store.mlflow_model(manifest.tracking_key)
    place = {"path": str(found.attempt.output), "mlflow_run_id": run_id, "mlflow_model": model}
    if as_json:
        record = json.loads(manifest.model_dump_json()) | {"stage": found.name} | place
        print(json.dumps(record, indent=2, ensure_ascii=False))
        return
    facts: dict[str, list[str]] = {
        "stage": [f"{found.name} (uses {manifest.uses})"],
        "finished": [f"{manifest.finished}, in {duration(manifest.seconds)}"],
        "path": [str(found.attempt.output)],
        "files": [f"{len(manifest.files):,}, of {size(sum(file.size for file in manifest.files.values()))}"],
        "fingerprint": [manifest.fingerprint],
        "digest": [manifest.digest],
        "MLflow run": [run_id or "not sent yet"],
        "MLflow model": [model] if model else [],
        "options": _format_options(manifest.config),
        "resolved": _format_options(manifest.resolved),
        "results": [figure(manifest, key) for key in manifest.counts | manifest.metrics],
        "notes": manifest.notes,
    }
    console = make_console()
    for title, lines in facts.items():
        for index, line in enumerate(lines):
            say(console, f"{'' if index else title:<13}{line}")


def _format_options(options: Mapping[str, Any]) -> list[str]:
    return [f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in options.items()]


def inspect(found: Found, rows: int, split: str | None, step: int | None) -> None:
    request = found.inspection(rows, split, step)
    console = make_console(stderr=False)
    with about(found.name):
        for part in found.stage.inspect(request):
            console.print(part)


def export(found: Found, destination: Path, options: Sequence[str]) -> None:
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise UserError(f"{destination} exists and is not an empty folder; name a new one")
    chosen = dict(read_assignment(option, "--with") for option in options)
    # Written aside first, so that an export cut short cannot be taken for a whole one.
    draft = destination / f".{uuid.uuid4().hex}"
    draft.mkdir(parents=True)
    try:
        with about(found.name):
            found.stage.export(found.attempt.artifact, Folder.at(draft), chosen)
        written = sum(Folder.at(draft).sizes().values())
        for path in list(draft.iterdir()):
            os.rename(path, destination / path.name)
    finally:
        shutil.rmtree(draft)
    say(make_console(), f"Exported {found.name} to {destination} ({size(written)})")
