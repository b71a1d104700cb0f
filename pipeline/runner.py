"""Runs the stale stages, each in a thread, as their inputs and resources become free."""

import queue
import signal
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from pydantic_core import to_jsonable_python

from pipeline import cluster, news, preflight
from pipeline.display import LINK, Display
from pipeline.errors import Saved, UserError, WorkerError
from pipeline.imports import take_turns_importing
from pipeline.journal import Journal
from pipeline.lease import Lease
from pipeline.manifest import Manifest, StoredInput, check_result, compute_digest, library_versions
from pipeline.mlflow_home import is_server, public_address
from pipeline.news import Listening, Metrics, News, Notice, Progress
from pipeline.options import SLACK, Allocation, DeviceResources
from pipeline.parameters import collect_parameters
from pipeline.plan import Planner, Step
from pipeline.recipe import Recipe
from pipeline.redact import redact
from pipeline.spec import Node, about
from pipeline.stage import Context
from pipeline.store import Attempt
from pipeline.terminal import Stopped, signals_noted
from pipeline.tracking import Tracker

POLL_SECONDS, IDLE_SECONDS = 0.2, 1.0
SAVE_SECONDS = 120


@dataclass(frozen=True)
class _Running:
    step: Step
    attempt: Attempt
    allocation: Allocation


@dataclass(frozen=True)
class _Ended:
    stage: str
    error: BaseException | None


@dataclass(frozen=True)
class _OptionsResolved:
    stage: str
    parameters: dict[str, Any]


type _Event = News | _OptionsResolved | _Ended


class Runner:
    def __init__(self, planner: Planner, steps: Sequence[Step], display: Display, job_id: str | None = None) -> None:
        self._planner = planner
        self._spec = planner.spec
        self._store = planner.store
        self._steps = steps
        self._display = display
        # The user's files are read first, so that a fault in one shows before anything has trained.
        self._waiting = sorted((step.node for step in steps), key=lambda node: bool(node.inputs))
        self._running: dict[str, _Running] = {}
        self._listening: set[str] = set()
        self._has_failed = False
        self._examples: dict[str, dict[str, str]] = {}
        self._optional_columns: dict[str, list[str]] = {}
        self._events: queue.SimpleQueue[_Event] = queue.SimpleQueue()
        self._lease = Lease(self._store.leases, job_id)
        self.tracker = Tracker(self._spec, self._store, self._lease.id)
        self.done: dict[str, Attempt] = {}
        self.ran: set[str] = set()

    def run(self, address: str | None) -> None:
        stale = [step for step in self._steps if not step.fresh]
        preflight.check_stages(self._planner, stale)
        # Unwound in reverse: the workers die first, then MLflow hears of it, and only then is the work up for grabs.
        with ExitStack() as stack:
            stack.enter_context(self._lease)
            self._lease.hold(*(step.fingerprint for step in self._steps if step.fingerprint))
            stack.enter_context(self.tracker)
            stack.push(self._log_report)
            self._cluster = stack.enter_context(cluster.connect(address))
            self._shares = {step.node.name: self._allocate(step.node) for step in stale}
            self.tracker.wait_for_import()
            if address:
                preflight.check_nodes(self._planner, stale, self._cluster)
                preflight.check_tracking(self._planner)
            preflight.check_cuda_if_used(self._shares.values(), self._cluster)
            self.tracker.begin_run([step.node.name for step in self._steps])
            if address and is_server(self._spec):
                self._display.once(f"{LINK}{public_address(self._spec)}/{self.tracker.outbox.page(self._lease.id)}")
            stack.callback(self._take_last_news)
            self._drive(stack.enter_context(signals_noted()))

    def _allocate(self, node: Node) -> Allocation:
        return preflight.allocate(node.name, node.stage.resources, self._cluster.capacity)

    def _log_report(self, _: object, error: BaseException | None, __: object) -> None:
        """Unless the run was stopped, and the user is waiting for it to end."""
        if not (self.ran or self._has_failed) or not isinstance(error, Exception | None):
            return
        take_turns_importing()
        try:
            from pipeline.report.page import render
            from pipeline.report.survey import survey

            nodes = [step.node for step in self._steps]
            self.tracker.report(render(self._spec.name, survey(self._planner, nodes, self.done, self._lease.id)))
        except Exception as fault:
            if error is None:  # else it is most likely the same one
                self._display.once(f"The report could not be made ({fault}); `clozeline report` tries again.")

    def _drive(self, signals: list[int]) -> None:
        news.alarm.clear()
        try:
            self._admit()
            while self._waiting or self._running:
                errors = self._listen()
                if signals:
                    raise Stopped(signals[0])
                if errors is not None:
                    for error in errors:
                        raise error
                    self._admit()
        finally:
            news.alarm.set()
            if self._running and signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # as after a second Ctrl-C
                with suppress(Exception):
                    self._let_save()

    def _let_save(self) -> None:
        """Whatever ends the run, the stages that can save their work get a while to do so."""
        self._cluster.ask_to_save()
        deadline = time.monotonic() + SAVE_SECONDS
        for stage in self._listening & self._running.keys():
            self._display.notice(Notice(stage, "saving before it stops"))
        while self._listening & self._running.keys() and time.monotonic() < deadline:
            self._listen()

    def _admit(self) -> None:
        """Reuse or start every stage that can be."""
        for node in list(self._waiting):
            if not all(name in self.done for name in node.inputs):
                continue
            recipe = self._planner.step(node, self.done).recipe
            if recipe.fingerprint not in self._lease:
                self._lease.hold(recipe.fingerprint)
            is_taken = self._store.is_being_made(recipe.kind, recipe.fingerprint)
            step = self._planner.step(node, self.done)  # meanwhile `gc` may have removed it, or its maker finished
            if step.fresh:
                self._settle(node, step.fresh)
                self.tracker.reuse_stage(node.name, step.fresh)
            elif is_taken:
                if all(other.attempt.fingerprint != step.fingerprint for other in self._running.values()):
                    self._display.once(f"{node.name}: waiting for another run, which is making the same thing")
                continue
            elif self._fits(share := self._shares.get(node.name) or self._allocate(node)):
                self._start(step, share)
            else:
                continue
            self._waiting.remove(node)

    def _fits(self, wanted: Allocation) -> bool:
        shares = [wanted, *(running.allocation for running in self._running.values())]
        capacity = self._cluster.capacity
        return not self._running or (
            sum(share.workers * share.cpus for share in shares) <= capacity.cpus + SLACK
            and sum(share.workers * share.gpus for share in shares) <= capacity.gpus + SLACK
        )

    def _start(self, step: Step, allocation: Allocation) -> None:
        node, fingerprint = step.node, step.recipe.fingerprint
        forced = node.name in self._planner.forced
        attempt, earlier = self._store.begin(step.recipe.kind, fingerprint, self._lease.id, forced)
        attempt.claim(self._spec, node.name)
        inputs = {name: self.done[name] for name in node.inputs}
        reporter = self._cluster.reporter(node.name, self._events.put)
        journal = Journal(attempt, earlier, [self._planner.sources.stamp(option) for option in node.files.values()])
        runs_network = isinstance(node.stage.resources, DeviceResources)
        context = Context(
            seed=self._spec.seed,
            inputs={name: source.artifact for name, source in inputs.items()},
            files=self._planner.sources.files,
            output=attempt.output,
            work=attempt.work,
            earlier_work=[other.work for other in earlier],
            attachments=attempt.attachments,
            workers=self._cluster.workers(allocation, reporter, journal, runs_network),
            reporter=reporter,
        )
        self._running[node.name] = _Running(step, attempt, allocation)
        self.tracker.begin_stage(step, attempt, inputs)
        self._display.started(node.name, step.why)

        def work() -> None:
            take_turns_importing()
            try:
                with about(node.name):
                    self._make(step, attempt, context)
            except BaseException as error:
                self._events.put(_Ended(node.name, error))
            else:
                self._events.put(_Ended(node.name, None))

        threading.Thread(target=work, name=node.name, daemon=True).start()

    def _make(self, step: Step, attempt: Attempt, context: Context) -> None:
        node, sources = step.node, self._planner.sources
        started = time.monotonic()
        self._check_sources(node, attempt)
        resolved_options = node.stage.resolve_options(context)
        self._events.put(_OptionsResolved(node.name, collect_parameters(step.recipe, resolved_options)))
        result = node.stage.run(context)
        self._check_sources(node, attempt)
        check_result(result)
        files = attempt.hash_output()
        manifest = Manifest(
            stage=node.name,
            uses=node.uses,
            fingerprint=attempt.fingerprint,
            digest=compute_digest(files),
            finished=datetime.now(UTC).isoformat(timespec="seconds"),
            seconds=round(time.monotonic() - started, 2),
            counts={key: int(count) for key, count in result.counts.items()},
            metrics={key: float(value) for key, value in result.metrics.items()},
            intervals={key: (float(low), float(high)) for key, (low, high) in result.intervals.items()},
            headline=list(result.headline),
            notes=redact(list(result.notes)),
            resolved=redact(collect_parameters(step.recipe, {**resolved_options, **result.resolved})),
            seed=context.seed,
            config=redact(to_jsonable_python(node.written)),
            recipe=Recipe(**redact(step.recipe.model_dump())),
            inputs={
                name: StoredInput(digest=self.done[name].manifest.digest, location=self.done[name].location)
                for name in node.inputs
            },
            files=files,
            libraries=library_versions(),
            tracking_key=attempt.start["tracking_key"],
        )
        self._store.commit(attempt, manifest, {key: sources.hashes(option) for key, option in node.files.items()})
        self._examples[node.name] = dict(node.stage.input_example(attempt.artifact))
        # MLflow drops a column that the signature lacks, so the model could not reject it.
        self._optional_columns[node.name] = [
            *node.stage.get_optional_columns(attempt.artifact, {}),
            *node.stage.get_rejected_columns(attempt.artifact, {}),
        ]

    def _check_sources(self, node: Node, attempt: Attempt) -> None:
        """What is made from files that have since changed does not belong under this fingerprint."""
        try:
            for option in node.files.values():
                self._planner.sources.check_unchanged(option)
        except UserError:
            attempt.remove()
            raise

    def _listen(self) -> list[BaseException] | None:
        """Pass on a moment's news. Gives the errors of the stages that ended, or None if nothing new can start."""
        events: list[_Event] = []
        with suppress(queue.Empty):
            events.append(self._events.get(timeout=POLL_SECONDS if self._running else IDLE_SECONDS))
            while True:
                events.append(self._events.get_nowait())
        # A stage's workers have posted all their news by the time it ends.
        for event in [*self._cluster.news(), *events]:
            self._pass_on(event)
        ended = [event for event in events if isinstance(event, _Ended)]
        for event in ended:
            self._finish(event)
        return [event.error for event in ended if event.error] if ended or not self._running else None

    def _pass_on(self, event: _Event) -> None:
        if event.stage not in self._running:
            return
        if isinstance(event, Metrics):
            self.tracker.metrics(event)
            self._display.metrics(event)
        elif isinstance(event, _OptionsResolved):
            self.tracker.log_initial_parameters(event.stage, event.parameters)
        elif isinstance(event, Progress):
            self._display.progress(event)
        elif isinstance(event, Notice):
            self._display.notice(event)
        elif isinstance(event, Listening):
            (self._listening.add if event.listening else self._listening.discard)(event.stage)

    def _take_last_news(self) -> None:
        while not self._events.empty():
            self._pass_on(self._events.get())

    def _finish(self, ended: _Ended) -> None:
        running = self._running.pop(ended.stage)
        if isinstance(ended.error, Saved):
            return
        if ended.error:
            self._has_failed = True
            running.attempt.note_failure(_last_words(ended.error))
            self.tracker.fail_stage(ended.stage, ended.error)
            ended.error.add_note(f"in the stage '{ended.stage}'")
            return
        self.ran.add(ended.stage)
        self._settle(running.step.node, running.attempt)
        if example := self._examples.pop(ended.stage):
            self.tracker.model(running.step.node, running.attempt, example, self._optional_columns[ended.stage])
        self.tracker.finish_stage(ended.stage, running.attempt)
        self._display.finished(ended.stage, running.attempt.manifest.seconds)

    def _settle(self, node: Node, attempt: Attempt) -> None:
        self.done[node.name] = attempt
        self._store.remember(self._spec, node.name, attempt)


def _last_words(error: BaseException) -> str:
    if isinstance(error, WorkerError):  # a traceback
        return str(error).strip().splitlines()[-1]
    return str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
