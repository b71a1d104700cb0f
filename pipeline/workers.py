"""A stage's workers, on Ray."""

import pickle
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import RayTaskError

from pipeline import parcel
from pipeline.errors import Saved, UserError
from pipeline.journal import Journal
from pipeline.news import StageReporter
from pipeline.nodes import Patience, ray_quantity
from pipeline.options import Allocation
from pipeline.worker_pools import MAX_RETRIES, WORKER_LOST_ERRORS, ActorPool, TaskPool

THREAD_VARIABLES = [f"{library}_NUM_THREADS" for library in ("OMP", "MKL", "OPENBLAS", "RAYON", "NUMBA")]
KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 34),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
"""Torch frees and allocates the same large tensors every step, and glibc would have the kernel zero them each time.
Huge pages make them cheaper to reach."""


def thread_environment(threads: int) -> dict[str, str]:
    return dict.fromkeys(THREAD_VARIABLES, str(threads))


@lru_cache(maxsize=2)
def _function(stored: ray.ObjectRef) -> Callable:
    return parcel.unpack(ray.get(stored))


def _apply(stored: list[ray.ObjectRef], item: bytes) -> tuple[bytes | None, bool]:
    """The outcome, unless the item was saved and left, and whether an earlier attempt made it.

    The function comes inside a list so that Ray leaves it in its store, and each worker unpacks it once. The outcome
    is pickled here, because Ray would hand back arrays that are read-only.
    """

    def work() -> tuple[bytes | None, bool]:
        function = _function(stored[0])
        entry, argument = pickle.loads(item)
        if (outcome := entry.adopt()) is not None:
            return outcome, True
        try:
            return entry.record(lambda: cloudpickle.dumps(function(argument))), False
        except Saved:
            return None, False

    return parcel.call(work)


class _DeviceWorker:
    """A process cannot move to another GPU or wholly let go of one, so it lives as long as one `map`."""

    def ping(self) -> None:
        """Return as soon as the actor has started."""

    def apply(self, stored: list[ray.ObjectRef], item: bytes) -> tuple[bytes | None, bool]:
        return _apply(stored, item)


_task = ray.remote(_apply)
_actor: Any = ray.remote(_DeviceWorker)


@dataclass(frozen=True)
class RayWorkers:
    allocation: Allocation
    reporter: StageReporter
    journal: Journal
    runs_network: bool
    inherited: dict[str, str]
    """What every worker's environment has already. Asking for nothing more gets the ones that Ray started early."""
    scratch: str | None
    """A local folder, if all the workers are on this machine."""

    def map[Item, Outcome](
        self, function: Callable[[Item], Outcome], items: Sequence[Item], label: str
    ) -> Iterator[Outcome]:
        if not len(items):
            return
        finished: queue.Queue = queue.Queue(self.allocation.workers)
        abandoned = threading.Event()
        tasks = zip(self.journal.entries(function, items), items, strict=True)
        arguments = ([ray.put(parcel.pack(function))], tasks, len(items), label, finished, abandoned)
        adopted = 0
        # A thread of its own keeps the workers fed while the caller is busy with an outcome.
        threading.Thread(target=self._feed, args=arguments, daemon=True).start()
        try:
            for delivered in range(1, len(items) + 1):
                if isinstance(outcome := finished.get(), BaseException):
                    raise outcome
                pickled, was_adopted = outcome
                if pickled is None:
                    raise Saved
                adopted += was_adopted
                if adopted and delivered == len(items):
                    self.reporter.notice(f"{label}: {adopted:,} of {len(items):,} were done by an earlier attempt")
                yield pickle.loads(pickled)
        finally:
            abandoned.set()
            while not finished.empty():
                finished.get()

    def _feed(
        self, stored: list, tasks: Iterator, total: int, label: str, finished: queue.Queue, abandoned: threading.Event
    ) -> None:
        early: dict[int, ray.ObjectRef] = {}
        submitted = delivered = 0
        patience = Patience(self.allocation, 1, self.reporter)
        try:
            with closing(self._create_pool(min(self.allocation.workers, total))) as pool:
                self.reporter.progress(label, 0, total)
                while delivered < total and not abandoned.is_set():
                    while pool.has_idle_worker and submitted < total:
                        pool.submit(submitted, stored, cloudpickle.dumps(next(tasks)))
                        submitted += 1
                    if delivered in early:
                        finished.put(ray.get(early.pop(delivered)))
                        delivered += 1
                        timeout = 0.0
                    else:
                        timeout = 0.5
                    if results := pool.wait_for_results(timeout):
                        early |= results
                        self.reporter.progress(label, delivered + len(early), total)
                    elif timeout and not self.scratch:
                        patience.check()
        except WORKER_LOST_ERRORS as error:
            finished.put(
                UserError(
                    f"{label}: a task exhausted its retries with {type(error).__name__}. If the worker ran out of "
                    f"memory, lower `resources.workers` (currently {self.allocation.workers}). The next run reuses "
                    "the completed tasks"
                )
            )
        except BaseException as error:
            finished.put(error.cause if isinstance(error, RayTaskError) else error)

    def _create_pool(self, size: int) -> TaskPool | ActorPool:
        environment = thread_environment(self.allocation.threads) | (KEEP_FREED_MEMORY if self.runs_network else {})
        options: dict[str, Any] = {"num_cpus": ray_quantity(self.allocation.cpus)}
        if not environment.items() <= self.inherited.items():
            options["runtime_env"] = {"env_vars": environment}
        if not self.allocation.gpus:
            return TaskPool(_task.options(max_retries=MAX_RETRIES, **options), size)
        return ActorPool(_actor.options(num_gpus=ray_quantity(self.allocation.gpus), **options), size)

    def together[Outcome](self, function: Callable[[], Outcome]) -> Outcome:
        from pipeline.group import Group

        environment = thread_environment(self.allocation.threads) | KEEP_FREED_MEMORY
        if not self.allocation.gpus:  # Ray would leave them all in sight, and DeepSpeed would take one
            environment["CUDA_VISIBLE_DEVICES"] = ""
        return Group(self.allocation, environment, self.reporter, self.journal.attempt, self.scratch).run(function)
