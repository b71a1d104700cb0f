"""Turns the tracker's messages into MLflow calls. Every one of them can be repeated."""

import json
import logging
import re
import tempfile
from collections.abc import Sequence
from functools import cached_property
from itertools import count
from typing import Any

from pipeline import mlflow_home
from pipeline.errors import CorruptArtifactError, TrackingMessageError
from pipeline.folder import Folder
from pipeline.hashing import hash_data
from pipeline.manifest import MANIFEST
from pipeline.portable import PortableStage
from pipeline.registry import installed_kind
from pipeline.spec import Spec
from pipeline.store import Attempt, Store

mlflow_home.configure()

from mlflow import MlflowClient  # noqa: E402
from mlflow.entities import (  # noqa: E402
    Dataset,
    DatasetInput,
    InputTag,
    LoggedModelOutput,
    LoggedModelStatus,
    Metric,
    Param,
    Run,
    RunTag,
)
from mlflow.exceptions import MlflowException  # noqa: E402

KEY_TAG = "clozeline.key"
REPORT = "report.html"
LONGEST_NAME, LONGEST_VALUE = 250, 6000
PERMANENT_ERROR_CODES = ("INVALID_PARAMETER_VALUE", "INVALID_STATE", "RESOURCE_DOES_NOT_EXIST")

for _library in ("mlflow", "urllib3", "alembic"):
    logging.getLogger(_library).setLevel(logging.CRITICAL)  # their warnings quote URIs, credentials and all


class Writer:
    def __init__(self, spec: Spec, store: Store) -> None:
        self._spec = spec
        self._store = store
        self.notices: list[str] = []
        self._runs: dict[str, Run] = {}
        self._steps: dict[tuple[str, str], set[int]] = {}
        self.is_uploading = False
        """From the server's answer about a model until all its files are there, which may take minutes."""

    @cached_property
    def _client(self) -> MlflowClient:
        return MlflowClient(mlflow_home.tracking_uri(self._spec))

    def ping(self) -> None:
        self._client.search_experiments(max_results=1)

    def page(self, key: str) -> str | None:
        """Where the run is in MLflow's pages, once it has begun."""
        return _page(self._runs[key]) if key in self._runs else None

    def send(self, message: dict[str, Any]) -> str | None:
        """Return the reason if MLflow will never accept the message.

        Raises `TrackingMessageError` if this message alone is worth another try, and any other error in an outage.
        """
        details = dict(message)
        action, key = details.pop("do"), details.pop("key")
        try:
            if action == "begin":
                self._begin(key, **details)
            elif run := self._find(key):  # else the user has deleted it
                getattr(self, f"_{action}")(run, **details)
        except Exception as error:
            self.ping()  # raises during an outage, which says nothing about this message
            if isinstance(error, CorruptArtifactError):
                return str(error)
            if isinstance(error, MlflowException) and error.error_code in PERMANENT_ERROR_CODES:
                return error.message
            raise TrackingMessageError(str(error).strip() or type(error).__name__) from error
        return None

    def _get_or_create_experiment(self, requested_name: str) -> str:
        """Return the id of `NAME`, or else `NAME (2)` and so on: a deleted experiment keeps its name."""
        name = requested_name
        suffixes = count(2)
        while (experiment := self._client.get_experiment_by_name(name)) and experiment.lifecycle_stage != "active":
            name = f"{requested_name} ({next(suffixes)})"
        if name != requested_name:
            self.notices.append(f"The MLflow experiment '{requested_name}' was deleted, so its runs go to '{name}'.")
        if experiment:
            return experiment.experiment_id
        local_location = f"{mlflow_home.artifact_root(self._spec)}/{hash_data(name)[:8]}"
        return self._client.create_experiment(name, None if mlflow_home.is_server(self._spec) else local_location)

    def _find(self, key: str) -> Run | None:
        if key not in self._runs and (run_id := self._store.mlflow_run_id(key)):
            try:
                run = self._client.get_run(run_id)
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":  # as when the tracking URI has changed
                    raise
            else:
                if run.info.lifecycle_stage == "active":
                    self._runs[key] = run
        return self._runs.get(key)

    def _create(self, key: str, time: int, experiment: str, name: str) -> Run:
        """An earlier try may have made the run, and lost only the answer."""
        place = self._get_or_create_experiment(experiment)
        found = self._client.search_runs([place], f"tags.`{KEY_TAG}` = '{key}'", max_results=1)
        run = found[0] if found else self._client.create_run(place, time, {KEY_TAG: key}, name)
        self._store.note_mlflow_run_id(key, run.info.run_id)
        return run

    def _begin(
        self,
        key: str,
        time: int,
        experiment: str,
        name: str,
        parent: str | None,
        params: dict,
        tags: dict,
        inputs: list,
    ) -> None:
        tags = {f"clozeline.{tag}": value[:LONGEST_VALUE] for tag, value in tags.items()}
        if parent and (above := self._find(parent)):
            tags["mlflow.parentRunId"] = above.info.run_id
        if run := self._find(key):
            self._client.update_run(run.info.run_id, "RUNNING")
        else:
            run = self._runs[key] = self._create(key, time, experiment, name)
        run_id = run.info.run_id
        self._client.log_batch(
            run_id,
            # A parameter cannot change, and those of a resumed stage differ in names and paths at most.
            params=[Param(_name(k), v[:LONGEST_VALUE]) for k, v in params.items() if _name(k) not in run.data.params],
            tags=[RunTag(tag, value) for tag, value in tags.items()],
            synchronous=True,
        )
        if inputs:
            datasets = [Dataset(name, digest, "local", json.dumps({"uri": uri})) for name, digest, uri in inputs]
            context = [InputTag("mlflow.data.context", "input")]
            self._client.log_inputs(run_id, [DatasetInput(dataset, context) for dataset in datasets])

    def _parameters(self, run: Run, time: int, params: dict) -> None:
        """Log the new parameters. MLflow cannot change one, so a value that differs is logged as `final/NAME`."""
        logged = self._client.get_run(run.info.run_id).data.params
        new_params = []
        for name, full_value in params.items():
            value = full_value[:LONGEST_VALUE]
            has_changed = logged.get(_name(name), value) != value
            key = _name(f"final/{name}" if has_changed else name)
            if key not in logged:
                new_params.append(Param(key, value))
        if new_params:
            self._client.log_batch(run.info.run_id, params=new_params, synchronous=True)

    def _metrics(self, run: Run, points: list) -> None:
        """A resumed stage repeats the steps since its checkpoint, and MLflow would keep both."""
        new: dict[tuple[str, int], Metric] = {}
        for name, value, time, step in points:
            if step not in self._logged(run, _name(name)):
                new[_name(name), step] = Metric(_name(name), value, time, step)
        if new:
            self._client.log_batch(run.info.run_id, metrics=list(new.values()), synchronous=True)
        for name, step in new:
            self._logged(run, name).add(step)

    def _logged(self, run: Run, name: str) -> set[int]:
        run_id = run.info.run_id
        if (run_id, name) not in self._steps:
            history = self._client.get_metric_history(run_id, name) if name in run.data.metrics else []
            self._steps[run_id, name] = {metric.step for metric in history}
        return self._steps[run_id, name]

    def _link(self, run: Run, time: int, stage: str, child: str, reused: bool) -> None:
        if not (target := self._find(child)):
            return
        tags = run.data.tags  # our copy, which gathers the description line by line
        line = f"- [{stage}]({_page(target)}) {'reused' if reused else 'ran'}\n"
        note = tags["mlflow.note.content"] = tags.get("mlflow.note.content", "").replace(line, "") + line
        link = RunTag(_name(f"clozeline.{'reused' if reused else 'ran'}.{stage}"), target.info.run_id)
        description = RunTag("mlflow.note.content", note[:LONGEST_VALUE])
        self._client.log_batch(run.info.run_id, tags=[link, description], synchronous=True)

    def _attach(self, run: Run, time: int, location: str, tags: dict) -> None:
        attempt = Attempt(self._store.root, location)
        if not attempt.is_finished:  # removed since
            return
        with tempfile.TemporaryDirectory() as copy:
            attempt.folder.copy(MANIFEST, Folder.at(copy))
            for name in attempt.attachments.sizes():
                attempt.attachments.copy(name, Folder.at(copy))
            self._client.log_artifacts(run.info.run_id, copy)
        for tag, value in tags.items():
            self._client.set_tag(run.info.run_id, f"clozeline.{tag}", value, synchronous=True)

    def _report(self, run: Run, time: int, file: str) -> None:
        if self._store.reports.has(file):  # else it has been sent
            with tempfile.TemporaryDirectory() as copy:
                Folder.at(copy).write(REPORT, self._store.reports.read(file))
                self._client.log_artifacts(run.info.run_id, copy)
            self._store.reports.delete(file)

    def _model(
        self,
        run: Run,
        time: int,
        name: str,
        location: str,
        stage: dict,
        example: dict,
        optional_columns: Sequence[str] = (),
    ) -> None:
        attempt = Attempt(self._store.root, location)
        if not attempt.is_finished:  # removed since
            return
        client, info, key = self._client, run.info, attempt.manifest.tracking_key
        tags = {KEY_TAG: key, "clozeline.digest": attempt.manifest.digest}
        found = client.search_logged_models([info.experiment_id], f"tags.`{KEY_TAG}` = '{key}'", max_results=1)
        model = found[0] if found else client.create_logged_model(info.experiment_id, name, info.run_id, tags)
        if model.status != LoggedModelStatus.READY:
            outputs = client.get_run(info.run_id).outputs
            if not (outputs and outputs.model_outputs):
                client.log_outputs(info.run_id, [LoggedModelOutput(model.model_id, step=0)])
            self.is_uploading = True
            try:
                from pipeline.mlflow_model import model_files

                portable_stage = PortableStage(**stage)
                if portable_stage.source is None:  # the model gets today's code, even if an earlier release queued it
                    portable_stage.version = installed_kind(portable_stage.kind).stage_class.version
                with model_files(model, attempt, portable_stage, example, optional_columns) as folders:
                    for place, folder in folders.items():
                        client.log_model_artifacts(model.model_id, folder, place)
            finally:
                self.is_uploading = False
            client.finalize_logged_model(model.model_id, "READY")
        self._store.note_mlflow_model(key, model.model_uri)

    def _end(self, run: Run, time: int, status: str, error: str | None = None) -> None:
        if error:
            self._client.set_tag(run.info.run_id, "clozeline.error", error[-LONGEST_VALUE:], synchronous=True)
        self._client.set_terminated(run.info.run_id, status, time)


def _page(run: Run) -> str:
    return f"#/experiments/{run.info.experiment_id}/runs/{run.info.run_id}"


def _name(name: str) -> str:
    """As MLflow allows: few punctuation marks, and nothing that reads as an odd path."""
    return re.sub(r"[^\w/.\- :]|^[/.]|/$|/(?=[/.])", "_", name)[:LONGEST_NAME]
