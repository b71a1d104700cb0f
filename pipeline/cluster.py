"""Ray: a private one for the length of a run, or the cluster that the user names.

Nothing here imports Ray at the top, because Ray reads its environment when it is imported.
"""

import ctypes
import logging
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol
from unittest import mock

import psutil

from pipeline.errors import UserError
from pipeline.journal import Journal
from pipeline.news import STOP, Mailbox, News, StageReporter
from pipeline.options import Allocation, Capacity
from pipeline.redact import redact
from pipeline.stage import Workers

OBJECT_STORE_BYTES_PER_CORE = 200 << 20
NODE_ANSWER_SECONDS = 180
PR_SET_CHILD_SUBREAPER = 36
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",
    "RAY_ENABLE_AUTO_CONNECT": "0",
    "RAY_IGNORE_UNHANDLED_ERRORS": "1",  # those of the items after the one that stopped a `map`
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",
    "RAY_TRAIN_ENABLE_CONTROLLER_STRUCTURED_LOGGING": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # the driver watches, which spares a process
}
EMBEDDED_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, what keeps every Ray port on loopback
    "GLOO_SOCKET_IFNAME": LOOPBACK,
    "NCCL_SOCKET_IFNAME": LOOPBACK,
    "RAY_AUTH_MODE": "token",
}
EMBEDDED_SETTINGS = {
    "idle_worker_killing_time_threshold_ms": 60_000,  # the next stage finds its imports done
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
    "worker_niceness": 0,
}
UNUSED_SERVICES = ("start_api_server", "start_monitor", "start_log_monitor")
"""The first runs even with no dashboard, and asks the cloud metadata addresses where it is."""


class Cluster(Protocol):
    capacity: Capacity

    def reporter(self, stage: str, deliver: Callable[[News], None]) -> StageReporter: ...

    def workers(
        self, allocation: Allocation, reporter: StageReporter, journal: Journal, runs_network: bool
    ) -> Workers: ...

    def news(self) -> list[News]:
        """What workers have reported since the last call."""

    def ask_to_save(self) -> None: ...

    def on_every_node[Outcome](self, function: Callable[[], Outcome]) -> dict[str, Outcome]:
        """By the node's address."""


class RayCluster:
    def __init__(self, inherited: dict[str, str], scratch: str | None) -> None:
        import ray

        from pipeline import nodes

        self.capacity = nodes.capacity()
        self._shared = (inherited, scratch)
        self._mailbox: Any = _on_node(Mailbox, ray.get_runtime_context().get_node_id()).remote()

    def reporter(self, stage: str, deliver: Callable[[News], None]) -> StageReporter:
        return StageReporter(stage, self._mailbox, deliver)

    def workers(self, allocation: Allocation, reporter: StageReporter, journal: Journal, runs_network: bool) -> Workers:
        from pipeline.workers import RayWorkers

        return RayWorkers(allocation, reporter, journal, runs_network, *self._shared)

    def news(self) -> list[News]:
        import ray

        return ray.get(self._mailbox.collect.remote())

    def ask_to_save(self) -> None:
        self._mailbox.sound.remote([STOP])

    def on_every_node[Outcome](self, function: Callable[[], Outcome]) -> dict[str, Outcome]:
        import ray

        from pipeline import nodes, parcel

        packed, outcomes = parcel.pack(function), {}

        def work() -> Outcome:
            return parcel.call(lambda: parcel.unpack(packed)())

        started = [(node, _on_node(work, node["NodeID"]).remote()) for node in nodes.staying()]
        for node, reference in started:
            address = node["NodeManagerAddress"]
            try:
                outcomes[address] = ray.get(reference, timeout=NODE_ANSWER_SECONDS)
            except ray.exceptions.RayError as error:
                if any(other["NodeID"] == node["NodeID"] for other in nodes.staying()):  # else it has just gone
                    cause = getattr(error, "cause", error)
                    raise UserError(f"the node {address}: {str(cause).strip().splitlines()[-1]}") from None
        return outcomes


def _on_node(work: Any, node: str) -> Any:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return ray.remote(work).options(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False))


@contextmanager
def connect(address: str | None) -> Iterator[Cluster]:
    """Call it from the main thread, once, and end the process afterwards.

    `ray.shutdown` can abort a process whose other threads are still inside Ray, so it is never called. An embedded
    Ray is killed, and a cluster frees all that a driver had when the driver exits.
    """
    os.environ.update(ENVIRONMENT)
    # Ray's sockets live in here, and a socket's path holds about 100 bytes.
    scratch = Path(tempfile.mkdtemp(prefix="clozeline-", dir=None if len(tempfile.gettempdir()) < 16 else "/tmp"))
    try:
        # Ray puts the driver's folder first on its workers' import path, where a `stages/` would hide ours.
        with chdir(scratch):
            cluster = _join(address) if address else _embed(scratch)
        yield cluster
    finally:
        if not address:
            _kill_descendants()
            _print_worker_output(scratch)
        shutil.rmtree(scratch, ignore_errors=True)


def _init(address: str, **options: Any) -> None:
    import ray

    with mock.patch("ray._private.utils.set_sigterm_handler"):  # the run's own handler stays
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **options)


def _join(address: str) -> Cluster:
    if not re.fullmatch(r"auto|[^/]+:\d+", address):
        raise UserError(
            f"cannot run through {address}; use `clozeline submit`, or run on a node and give HOST:PORT or auto"
        )
    try:
        if address != "auto":  # Ray itself would go on trying for minutes, deaf to signals
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        _init(address)
    except (OSError, OverflowError) as error:
        advice = "correct --address or RAY_ADDRESS, or leave both out to run on this machine"
        raise UserError(f"cannot join the Ray cluster at {address} ({error}); {advice}") from error
    return RayCluster({}, None)


def _embed(scratch: Path) -> Cluster:
    (scratch / "token").write_text(secrets.token_hex(32))  # else Ray writes one into the user's home
    os.environ.pop("RAY_AUTH_TOKEN", None)
    os.environ.update(EMBEDDED_ENVIRONMENT, RAY_AUTH_TOKEN_PATH=str(scratch / "token"))
    from ray._private.node import Node
    from ray._private.utils import get_num_cpus

    from pipeline.workers import thread_environment

    _adopt_orphans()
    inherited = thread_environment(1)
    store_bytes = min(OBJECT_STORE_BYTES_PER_CORE * get_num_cpus(), psutil.virtual_memory().total // 10)
    with ExitStack() as patches:
        patches.enter_context(mock.patch.dict(os.environ, inherited))
        # As if the dashboard's libraries were missing, which spares their import and the node agent's HTTP server.
        patches.enter_context(mock.patch("ray._private.utils.get_dashboard_dependency_error", ImportError))
        # Out of our process group, so that a signal to all of it leaves the workers time to save.
        launch = partial(subprocess.Popen, process_group=_start_undertaker(scratch))
        patches.enter_context(mock.patch("ray._private.services.ConsolePopen", launch))
        for service in UNUSED_SERVICES:
            patches.enter_context(mock.patch.object(Node, service))
        _init(
            "local",
            include_dashboard=False,
            object_store_memory=int(store_bytes),
            _temp_dir=str(scratch),
            _system_config=dict(EMBEDDED_SETTINGS),
        )
    return RayCluster(inherited, str(scratch))


def _start_undertaker(scratch: Path) -> int:
    """Leads a new process group. If this process is killed outright, it deletes `scratch` and ends that group."""
    ours, _ = os.pipe()  # nothing writes to the other end, which closes when this process ends
    # The pause is for workers that are still starting, which would make the folder again.
    script = 'trap "" HUP TERM; read _; kill -TERM 0; sleep 5; rm -rf "$0"; kill -KILL 0'
    quiet = subprocess.DEVNULL
    return subprocess.Popen(["sh", "-c", script, scratch], stdin=ours, stdout=quiet, stderr=quiet, process_group=0).pid


def _adopt_orphans() -> None:
    """A worker whose parent has died stays a descendant of this process, and so can still be found."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _kill_descendants() -> None:
    deadline = time.monotonic() + 10
    while (processes := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=1)


def _print_worker_output(scratch: Path) -> None:
    """Into the run's log, where standard error leads by now."""
    for path in sorted(scratch.glob("session_latest/logs/worker-*"), key=os.path.getmtime):
        with path.open(errors="replace") as lines:
            sys.stderr.writelines(redact(line) for line in lines if not line.startswith(":"))  # Ray's own markers
