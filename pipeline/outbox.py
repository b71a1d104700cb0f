"""The one thread that writes to MLflow. What it cannot send is kept in the store, for a later run to send."""

import threading
import time
from collections import deque
from contextlib import suppress
from itertools import islice, takewhile
from typing import TYPE_CHECKING, Any

from pipeline.errors import TrackingMessageError, UserError
from pipeline.imports import take_turns_importing
from pipeline.lease import live_leases
from pipeline.mlflow_home import is_server, public_address
from pipeline.project import is_related_project
from pipeline.redact import redact
from pipeline.spec import Spec
from pipeline.store import Store

if TYPE_CHECKING:
    from pipeline.mlflow_writer import Writer

Message = dict[str, Any]

GATHER_SECONDS = 1.0
LONGEST_RETRY_SECONDS = 8.0
SERVER_PATIENCE_SECONDS = (3.0, 15.0)
"""How long a finished run waits for one answer, and for all of them."""
LOCAL_PATIENCE_SECONDS = (60.0, 120.0)
BULKY = ("report", "model")
"""These go after all the others, so that one that is slow or refused holds up no curve."""


def has_unsent(spec: Spec, store: Store) -> bool:
    return bool(_read_orphans(spec, store))


def _read_orphans(spec: Spec, store: Store) -> dict[str, dict[str, Any]]:
    """Return, by file name, the journals that ended runs left and that belong in this spec's MLflow."""
    directory = store.tracking / "unsent"
    names = directory.names()
    live = live_leases(store.leases) if names else {}
    journals = {}
    for name in names:
        if name.removesuffix(".json") in live:
            continue
        try:
            journal = directory.read_json(name)
        except FileNotFoundError:  # another run took it
            continue
        except ValueError:
            raise UserError(f"{directory}/{name} is corrupt; delete it to give up its MLflow records") from None
        is_same_project = is_related_project(spec.project_id, journal.get("project_id", spec.project_id))
        if is_same_project or (is_server(spec) and journal["tracking"] == public_address(spec)):
            journals[name] = journal
    return journals


class Outbox:
    """Sending a message twice does no harm, so one is dropped only after it has been sent."""

    def __init__(self, spec: Spec, store: Store, lease: str) -> None:
        self._spec = spec
        self._store = store
        self._folder = store.tracking / "unsent"
        self._name = f"{lease}.json"
        self._pending: deque[Message] = deque()
        self._bulky: deque[Message] = deque()
        self._deferred: list[Message] = []
        """Those that failed in this pass while MLflow was reachable, and those that must follow them."""
        self._origin = {"project_id": spec.project_id, "tracking": public_address(spec)}
        self._unended: set[str] = set()
        self._lock = threading.Lock()
        self._saving = threading.Lock()
        self._closing = threading.Event()
        self._closed = False
        self._asked: float | None = None
        self._saved: tuple[bool, set[str]] | None = None
        self._thread = threading.Thread(target=self._work, name="mlflow", daemon=True)
        self._writer: Writer | None = None
        self.imported = threading.Event()
        self.problem: str | None = None
        """Why the last try failed."""
        self._refusals: list[str] = []

    @property
    def notices(self) -> list[str]:
        """Redirections and refusals, for the user."""
        return [*(self._writer.notices if self._writer else []), *self._refusals]

    @property
    def unsent(self) -> int:
        return len(self._deferred) + len(self._pending) + len(self._bulky)

    def open(self) -> None:
        journals = _read_orphans(self._spec, self._store)
        for journal in sorted(journals.values(), key=lambda journal: journal["saved"]):
            for message in journal["messages"]:
                self._queue_of(message).append(message)
        self._save()
        for name in journals:
            self._folder.delete(name)
        self._thread.start()

    def _queue_of(self, message: Message) -> deque[Message]:
        return self._bulky if message["do"] in BULKY else self._pending

    def post(self, message: Message) -> None:
        with self._lock:
            self._queue_of(message).append(message)
            if message["do"] == "begin":
                self._unended.add(message["key"])
            elif message["do"] == "end":
                self._unended.discard(message["key"])
        if message.get("status") == "FINISHED":  # a stage that has finished will not say so again
            self._save()

    def page(self, key: str) -> str:
        """Of the run, or else the front page."""
        deadline = time.monotonic() + SERVER_PATIENCE_SECONDS[1]
        while not (page := self._writer and self._writer.page(key)) and time.monotonic() < deadline:
            time.sleep(0.05)
        return page or ""

    def close(self, hurry: bool = False) -> None:
        """Wait for as long as MLflow keeps answering, but never long for a server, unless it is taking a large file."""
        self._closing.set()
        remote = self._spec.tracking and not self._spec.tracking.startswith("sqlite:")
        for_one, for_all = SERVER_PATIENCE_SECONDS if remote else LOCAL_PATIENCE_SECONDS
        try:
            self.imported.wait()
            started = time.monotonic()
            while self._thread.is_alive():
                now = time.monotonic()
                if not hurry and self._writer and self._writer.is_uploading:  # MLflow's own timeout ends a stall
                    started = now
                elif now - max(self._asked or now, started) >= for_one or now - started >= for_all:
                    break
                self._thread.join(0.05)
        finally:
            self._save(last=True)

    def _save(self, last: bool = False) -> None:
        """With an end for each open run, which a later run sends if this one is killed outright."""
        with self._saving, suppress(OSError):
            if self._closed:
                return
            self._closed = last
            now = time.time()
            with self._lock:
                ends = [{"do": "end", "key": key, "time": int(now * 1000), "status": "KILLED"} for key in self._unended]
                messages = [*self._deferred, *self._pending, *ends, *self._bulky]
                self._saved = (bool(self.unsent), set(self._unended))
            if messages:
                self._folder.write_json(self._name, {"saved": now, "messages": messages, **self._origin}, compact=True)
            else:
                self._folder.delete(self._name)

    def _work(self) -> None:
        try:
            from pipeline.mlflow_writer import Writer
        finally:
            self.imported.set()
        take_turns_importing()  # a model needs more of MLflow, by which time stages are importing too
        writer = self._writer = Writer(self._spec, self._store)
        if not is_server(self._spec):
            with suppress(Exception):  # making the database takes seconds, which Ray's start hides
                writer.ping()
        pause = GATHER_SECONDS
        while True:
            closing = self._closing.is_set()
            self._send_all(writer)
            if closing:
                return
            if self.problem or self._saved != (False, self._unended):
                self._save()
            pause = min(2 * pause, LONGEST_RETRY_SECONDS) if self.problem else GATHER_SECONDS
            self._closing.wait(pause)

    def _send_all(self, writer: Writer) -> None:
        """Try each message once. Only an outage ends the pass, so a message that keeps failing blocks no other."""
        with self._lock:
            while self._deferred:
                message = self._deferred.pop()
                self._queue_of(message).appendleft(message)
        blocked_keys: set[str] = set()
        self.problem = None
        while (self._pending or self._bulky) and not self._closed:
            message, count = self._next()
            is_deferred = not blocked_keys.isdisjoint(message.get(field) for field in ("key", "parent", "child"))
            self._asked = time.monotonic()
            try:
                if not is_deferred and (refusal := writer.send(message)):
                    self._refusals.append(f"MLflow refused a record: {redact(refusal)}")
            except Exception as error:
                self.problem = redact(str(error).strip() or type(error).__name__).splitlines()[0]
                if not isinstance(error, TrackingMessageError):
                    return
                is_deferred = True
            finally:
                self._asked = None
            if is_deferred and message["do"] in ("begin", "end"):  # a run's later messages depend on its status
                blocked_keys.add(message["key"])
            with self._lock:
                dequeued = [self._queue_of(message).popleft() for _ in range(count)]
                self._deferred += dequeued if is_deferred else []

    def _next(self) -> tuple[Message, int]:
        """The next message and how many it stands for: one run's neighbouring metrics travel together."""
        with self._lock:
            first = (self._pending or self._bulky)[0]
            if first["do"] != "metrics":
                return first, 1
            alike = takewhile(lambda other: (other["do"], other["key"]) == ("metrics", first["key"]), self._pending)
            batch = list(islice(alike, 200))
        return first | {"points": [point for message in batch for point in message["points"]]}, len(batch)
