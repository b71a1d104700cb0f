"""Where MLflow is: the server that the user names, or SQLite beside the spec."""

import os
import sqlite3
import threading
import uuid
from contextlib import closing, suppress
from pathlib import Path

from pipeline.redact import redact
from pipeline.spec import Spec

ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",  # it would print the password too
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    # Either would put the addresses of the user's package indexes into a logged model.
    "MLFLOW_UV_AUTO_DETECT": "false",
    "MLFLOW_LOCK_MODEL_DEPENDENCIES": "false",
}
DEFAULTS = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "30"}
"""The outbox does the retrying."""
PLACES = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
    "model_versions": "storage_location",
}
_creation_lock = threading.Lock()
"""Alembic keeps a migration's state in module globals, so two threads must not create a database at once."""


def configure() -> None:
    """MLflow reads these when it is imported."""
    os.environ.update(DEFAULTS | dict(os.environ) | ENVIRONMENT)


def is_server(spec: Spec) -> bool:
    return bool(spec.tracking and spec.tracking.startswith(("http:", "https:", "databricks")))


def public_address(spec: Spec) -> str:
    return without_credentials(spec.tracking or "")


def without_credentials(uri: str) -> str:
    return redact(uri).replace("://***@", "://").partition("?")[0].rstrip("/")


def artifact_root(spec: Spec) -> str:
    return (spec.state / "artifacts").as_uri()


def tracking_uri(spec: Spec) -> str:
    """The database is made if it is missing, and mended if the project has moved."""
    if spec.tracking and not spec.tracking.startswith("sqlite:///"):
        return spec.tracking
    database = spec.folder / spec.tracking.removeprefix("sqlite:///") if spec.tracking else spec.state / "mlflow.db"
    with _creation_lock:
        if not database.exists():
            _create(database)
    if not spec.tracking:
        _relocate(database, artifact_root(spec))
    return _uri(database)


def _uri(database: Path) -> str:
    return "sqlite:///" + str(database).replace("%", "%25").replace("?", "%3F")


def _create(database: Path) -> None:
    """Aside, then into place: MLflow leaves a broken file if it is interrupted, or if two processes make one."""
    from mlflow.store.db.utils import _initialize_tables
    from sqlalchemy import create_engine

    database.parent.mkdir(parents=True, exist_ok=True)
    draft = database.with_name(f"{uuid.uuid4().hex}.partial")
    try:
        engine = create_engine(_uri(draft))
        _initialize_tables(engine)
        engine.dispose()
        with suppress(FileExistsError):
            os.link(draft, database)
    finally:
        draft.unlink(missing_ok=True)


def _relocate(database: Path, root: str) -> None:
    """MLflow stores the absolute place of every run's and model's files."""
    marker = "/.clozeline/artifacts"
    with closing(sqlite3.connect(database, timeout=30)) as connection, connection:
        for table, column in PLACES.items():
            connection.execute(
                f"UPDATE {table} SET {column} = :root || substr({column}, instr({column}, :marker) + length(:marker)) "
                f"WHERE instr({column}, :marker) > 0 AND instr({column}, :root) != 1",
                {"root": root, "marker": marker},
            )
