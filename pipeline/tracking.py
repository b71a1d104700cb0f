"""What a run tells MLflow. Each call only queues a message; `Outbox` sends them."""

import json
import time
from collections.abc import Mapping, Sequence
from typing import Any, Self

from pipeline.news import Metrics
from pipeline.outbox import Outbox
from pipeline.plan import Step
from pipeline.portable import PortableStage
from pipeline.redact import redact
from pipeline.spec import Node, Spec
from pipeline.store import Attempt, Store


class Tracker:
    """MLflow chooses run ids and may be out of reach, so messages name runs by keys of our own."""

    def __init__(self, spec: Spec, store: Store, lease: str) -> None:
        self._spec = spec
        self._store = store
        self._key = lease
        self._stages: dict[str, str] = {}
        self._curves: set[tuple[str, str]] = set()
        self.outbox = Outbox(spec, store, lease)

    def __enter__(self) -> Self:
        self.outbox.open()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        for key in self._stages.values():
            self._post("end", key, status="KILLED")
        status = "FINISHED" if error is None else "FAILED" if isinstance(error, Exception) else "KILLED"
        self._post("end", self._key, status=status)
        self.outbox.close(hurry=status == "KILLED")

    def wait_for_import(self) -> None:
        """Two threads that import one package at once can each see it half made."""
        self.outbox.imported.wait()

    def begin_run(self, stages: Sequence[str]) -> None:
        params = {"seed": self._spec.seed, "stages": ", ".join(stages), "store": str(self._spec.store)}
        self._post("begin", self._key, name=self._spec.name, parent=None, params=_texts(params), tags={}, inputs=[])

    def begin_stage(self, step: Step, attempt: Attempt, inputs: Mapping[str, Attempt]) -> None:
        node, recipe = step.node, step.recipe
        key = self._stages[node.name] = attempt.start["tracking_key"]
        params: dict[str, Any] = {name: reference.name for name, reference in node.references.items()}
        params |= {f"{name}.path": option.path for name, option in node.files.items()}
        params |= {"uses": node.uses} | ({} if recipe.seed is None else {"seed": recipe.seed})
        datasets = [[name, source.manifest.digest, str(source.output)] for name, source in inputs.items()]
        datasets += [[name, recipe.files[name], option.path] for name, option in node.files.items()]
        tags = {"fingerprint": attempt.fingerprint, "why": step.why, "resources": node.stage.resources.model_dump()}
        self._post(
            "begin", key, name=node.name, parent=self._key, params=_texts(params), tags=_texts(tags), inputs=datasets
        )
        self._post("link", self._key, stage=node.name, child=key, reused=False)

    def log_initial_parameters(self, stage: str, parameters: Mapping[str, Any]) -> None:
        """Log what is known before the stage runs. An `auto` waits for the result: parameters are immutable."""
        known = {name: value for name, value in parameters.items() if value != "auto"}
        self._post("parameters", self._stages[stage], params=redact(_texts(known)))

    def reuse_stage(self, stage: str, attempt: Attempt) -> None:
        self._post("link", self._key, stage=stage, child=attempt.manifest.tracking_key, reused=True)
        self._summarise(stage, attempt)

    def metrics(self, news: Metrics) -> None:
        self._curves.update((news.stage, name) for name in news.values)
        self._points(self._stages[news.stage], news.values, news.step, news.time)

    def finish_stage(self, stage: str, attempt: Attempt) -> None:
        key, manifest = self._stages.pop(stage), attempt.manifest
        # A result must not pass for a point on the curve of the same name.
        values = {
            f"final/{name}" if (stage, name) in self._curves else name: value
            for name, value in manifest.metrics.items()
        }
        for name, (low, high) in manifest.intervals.items():
            values |= {f"{name}_low": low, f"{name}_high": high}
        values |= {f"counts/{name}": count for name, count in manifest.counts.items()}
        self._points(key, values, 0, time.time())
        self._post("parameters", key, params=_texts(manifest.resolved))
        self._post("attach", key, location=attempt.location, tags={"digest": manifest.digest})
        self._post("end", key, status="FINISHED")
        self._summarise(stage, attempt)

    def model(self, node: Node, attempt: Attempt, example: Mapping[str, str], optional_columns: Sequence[str]) -> None:
        stage = PortableStage.of(node.kind, node.stage).model_dump()
        key = self._stages[node.name]
        columns = {"example": example, "optional_columns": optional_columns}
        self._post("model", key, name=node.name, location=attempt.location, stage=stage, **columns)

    def report(self, page: bytes) -> None:
        """It waits in the store, since the outbox saves all its messages again and again."""
        self._store.reports.write(self._key, page)
        self._post("report", self._key, file=self._key)

    def fail_stage(self, stage: str, error: BaseException) -> None:
        self._post("end", self._stages.pop(stage), status="FAILED", error=str(error))

    def _summarise(self, stage: str, attempt: Attempt) -> None:
        """Headline figures go on the parent too, so that whole runs can be compared."""
        figures = attempt.manifest.counts | attempt.manifest.metrics
        values = {f"{stage}/{name}": figures[name] for name in attempt.manifest.headline if name in figures}
        self._points(self._key, values, 0, time.time())

    def _points(self, key: str, values: Mapping[str, float], step: int, when: float) -> None:
        points = [[name, value, int(when * 1000), step] for name, value in values.items()]
        self.outbox.post({"do": "metrics", "key": key, "points": points})

    def _post(self, action: str, key: str, **details: Any) -> None:
        message = {"do": action, "key": key, "time": int(time.time() * 1000), **details}
        self.outbox.post(redact(message | {"experiment": self._spec.name} if action == "begin" else message))


def _texts(values: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in values.items()
    }
