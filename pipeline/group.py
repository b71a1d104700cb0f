"""One function on several workers at once, through Ray Train, and again after one of them is lost."""

import asyncio
import logging
import pickle
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import ray.train
from ray import cloudpickle
from ray.runtime_context import RuntimeContext
from ray.train.v2._internal.callbacks import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.execution.controller import TrainController
from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from pipeline import news, nodes, parcel
from pipeline.errors import Saved, StoreUnreachableError, UserError, WorkerError
from pipeline.folder import Folder
from pipeline.news import StageReporter
from pipeline.options import Allocation
from pipeline.rendezvous import GroupConfig, NoAutoscaler, join_group
from pipeline.store import Attempt

FRUITLESS_RESTARTS = 3
GROW_SECONDS = 15
"""How long there must be room for more workers before it is worth a restart."""
LOST_PEER = re.compile(
    r"^(torch\.distributed\.Dist\w*Error|RuntimeError: .*(gloo.transport|NCCL error|Connection (closed|reset)))", re.M
)
"""How the survivors fail. Ray may see that before it sees the death."""


class _Trainer(DataParallelTrainer):
    """`TorchTrainer` adds nothing but the import of torch, which the driver has no use for."""

    def _create_default_callbacks(self) -> list:
        """Each of these starts a process: one serves Ray Data, and one frees what the driver's exit frees anyway."""
        unused = (DatasetsCallback, PlacementGroupCleanerCallback)
        return [callback for callback in super()._create_default_callbacks() if not isinstance(callback, unused)]

    def _initialize_and_run_controller(self, **arguments: Any) -> Any:
        """In this thread. As an actor it would take seconds to start, and it ends with the driver either way."""
        RuntimeContext.current_actor = None  # type: ignore[assignment]  # workers would ask it for checkpoints
        logging.getLogger("ray.train").setLevel(logging.ERROR)
        arguments["scaling_policy"] = NoAutoscaler(self.scaling_config)  # type: ignore[arg-type]
        controller = TrainController(**arguments)
        asyncio.run(controller.run())
        return controller.get_result()


@dataclass(frozen=True)
class Group:
    allocation: Allocation
    environment: dict[str, str]
    reporter: StageReporter
    attempt: Attempt
    scratch: str | None
    """A local folder, if all the workers are on this machine."""

    def run(self, function: Callable[[], Any]) -> Any:
        """Ray Train's own restarts cannot tell a lost worker from a fault, and wait for ever for a lost node."""
        packed, fruitless, saved = parcel.pack(function), 0, self.attempt.work.sizes()
        restarted = False
        while not news.alarm.is_set():
            workers = nodes.muster(self.allocation, self.reporter)
            if restarted or workers < self.allocation.workers:
                self.reporter.notice(f"starting on {self.allocation.describe(workers)}")
            outcome, failure = self._try(packed, workers)
            if outcome is not None:
                return pickle.loads(outcome)
            self.reporter.stop_listening()
            before, saved, restarted = saved, self.attempt.work.sizes(), True
            fruitless = fruitless + 1 if saved == before else 0
            if fruitless > FRUITLESS_RESTARTS:
                raise UserError(
                    f"its workers were lost {fruitless} times in a row with nothing new saved. If they run out of "
                    f"memory, give each less to hold; if nodes go that often, save more often. The last time: {failure}"
                )
            if not news.alarm.is_set():
                gist = failure and failure.partition(":")[0]
                self.reporter.notice(f"interrupted, as {gist}" if gist else "saved, to go on with other workers")
        raise Saved

    def _try(self, packed: bytes, workers: int) -> tuple[bytes | None, str | None]:
        """The outcome, or what went wrong if another try may help, or neither if the workers saved and left."""
        name, resources = f"group-{uuid.uuid4().hex}", nodes.bundle(self.allocation)
        config = GroupConfig("nccl" if resources["GPU"] else "gloo", self.scratch and f"{self.scratch}/{name}.meeting")

        def work() -> bytes | None:
            news.concerns += [name, ray.get_runtime_context().get_node_id()]
            join_group(config)
            try:
                outcome = parcel.unpack(packed)()
            except Saved:
                return None
            return cloudpickle.dumps(outcome if ray.train.get_context().get_world_rank() == 0 else None)

        storage = Folder.at(self.scratch) if self.scratch else self.attempt.scratch  # every worker must see it
        try:
            with self._watched(name, workers):
                result = _Trainer(
                    lambda: parcel.call(work),
                    backend_config=config,
                    scaling_config=ScalingConfig(
                        num_workers=workers, use_gpu=bool(resources["GPU"]), resources_per_worker=resources
                    ),
                    run_config=RunConfig(  # type: ignore[arg-type]
                        name=name,
                        storage_path=storage.path,
                        storage_filesystem=storage.filesystem,
                        failure_config=FailureConfig(controller_failure_limit=0, max_preemption_failures=0),
                        worker_runtime_env={"env_vars": self.environment},
                    ),
                ).fit()
        except ray.train.WorkerGroupError as error:
            return None, _loss(list(error.worker_failures.values()))
        except ray.train.ControllerError as error:
            return None, f"the workers did not start: {_last_line(error.controller_failure)}"
        return result.return_value, None  # type: ignore[attr-defined]

    @contextmanager
    def _watched(self, name: str, workers: int) -> Iterator[None]:
        ended = threading.Event()
        if not self.scratch:
            threading.Thread(target=self._watch, args=(name, workers, ended), daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    def _watch(self, name: str, workers: int, ended: threading.Event) -> None:
        """Asks the workers to save when a node is going away, or when there is room for more of them."""
        mailbox, here = self.reporter.mailbox, ray.get_runtime_context().get_node_id()
        missing, spare, full_at = self.allocation.workers - workers, None, time.monotonic()
        with ExitStack() as stack:
            while not ended.wait(1):
                if leaving := nodes.leaving():
                    mailbox.sound.remote([name] if here in leaving else leaving)
                if missing and not spare and ray.get(mailbox.has_listener.remote(name)):
                    spare = stack.enter_context(nodes.reservation(self.allocation, missing))
                if not spare or not (spare.wait(0.1) or nodes.free_room(self.allocation)):
                    full_at = time.monotonic()
                elif time.monotonic() - full_at > GROW_SECONDS:
                    mailbox.sound.remote([name])


def _loss(failures: list[Exception]) -> str:
    """Raises the function's own error, if it had one."""
    for kind in (UserError, WorkerError):
        for failure in failures:
            passing = isinstance(failure, StoreUnreachableError) or LOST_PEER.search(str(failure))
            if isinstance(failure, kind) and not passing:
                raise failure from None
    if any(isinstance(failure, StoreUnreachableError) for failure in failures):
        return "the store did not answer"
    return f"a worker was lost: {_last_line(failures[0])}"


def _last_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[-1][:300]
