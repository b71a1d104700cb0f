"""Pools that run the items of a `map` on Ray: tasks for CPU work, and actors for GPU work."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray import ObjectRef
from ray.exceptions import (
    NodeDiedError,
    ObjectLostError,
    OutOfMemoryError,
    RayActorError,
    RayTaskError,
    WorkerCrashedError,
)

MAX_RETRIES = 3
WORKER_LOST_ERRORS = (WorkerCrashedError, RayActorError, NodeDiedError, OutOfMemoryError, ObjectLostError)


class TaskPool:
    """Runs up to `size` tasks at once. Ray schedules each on any free core, and retries it if its worker is lost."""

    def __init__(self, remote_function: Any, size: int) -> None:
        self._remote_function = remote_function
        self._size = size
        self._running: dict[ObjectRef, int] = {}

    @property
    def has_idle_worker(self) -> bool:
        return len(self._running) < self._size

    def submit(self, index: int, *arguments: Any) -> None:
        self._running[self._remote_function.remote(*arguments)] = index

    def wait_for_results(self, timeout: float) -> dict[int, ObjectRef]:
        """Return the results that become ready within `timeout` seconds, by item index."""
        ready, _ = ray.wait(list(self._running), timeout=timeout, fetch_local=False)
        return {self._running.pop(reference): reference for reference in ready}

    def close(self) -> None:
        for reference in self._running:
            ray.cancel(reference)


@dataclass
class _Item:
    index: int
    arguments: tuple[Any, ...]
    failure_count: int = 0


class ActorPool:
    """Requests `size` actors with the methods `ping` and `apply`, and gives items only to those that have started.

    An actor stays pending while its GPU is in use or its node is missing, and so would an item that was queued on it.
    Ray's `max_restarts` queues items on a pending actor too, so the pool replaces lost actors and retries items itself.
    """

    def __init__(self, actor_class: Any, size: int) -> None:
        self._actor_class = actor_class
        self._starting: dict[ObjectRef, Any] = {}
        self._idle: list[Any] = []
        self._running: dict[ObjectRef, tuple[Any, _Item]] = {}
        self._retry_queue: list[_Item] = []
        self._remaining_start_retries = MAX_RETRIES * size
        for _ in range(size):
            self._start_actor()

    @property
    def has_idle_worker(self) -> bool:
        return bool(self._idle)

    def submit(self, index: int, *arguments: Any) -> None:
        self._dispatch_item(_Item(index, arguments))

    def wait_for_results(self, timeout: float) -> dict[int, ObjectRef]:
        """Return the results that become ready within `timeout` seconds, by item index."""
        ready, _ = ray.wait([*self._running, *self._starting], timeout=timeout, fetch_local=False)
        results: dict[int, ObjectRef] = {}
        for reference in ready:
            if reference in self._starting:
                self._finish_start(reference)
            else:
                results |= self._finish_item(reference)
        while self._idle and self._retry_queue:
            self._dispatch_item(self._retry_queue.pop(0))
        return results

    def close(self) -> None:
        """Kill the pending actors too: they would take the next GPU that becomes free."""
        for actor in [*self._starting.values(), *self._idle, *(actor for actor, _ in self._running.values())]:
            ray.kill(actor)

    def _start_actor(self) -> None:
        actor = self._actor_class.remote()
        self._starting[actor.ping.remote()] = actor

    def _replace_actor(self, actor: Any) -> None:
        ray.kill(actor)  # one that is only unreachable still holds its GPU
        self._start_actor()

    def _dispatch_item(self, item: _Item) -> None:
        actor = self._idle.pop()
        self._running[actor.apply.remote(*item.arguments)] = (actor, item)

    def _finish_start(self, reference: ObjectRef) -> None:
        actor = self._starting.pop(reference)
        try:
            ray.get(reference)
        except WORKER_LOST_ERRORS:
            if not self._remaining_start_retries:
                raise
            self._remaining_start_retries -= 1
            self._replace_actor(actor)
        else:
            self._idle.append(actor)

    def _finish_item(self, reference: ObjectRef) -> dict[int, ObjectRef]:
        actor, item = self._running.pop(reference)
        try:
            with suppress(RayTaskError):  # the caller gets it from `reference`, in item order
                # Copied to the driver's node, because Ray cannot recompute the result of a lost actor.
                reference = ray.put(ray.get(reference))
        except WORKER_LOST_ERRORS:
            item.failure_count += 1
            if item.failure_count > MAX_RETRIES:
                raise
            self._retry_queue.append(item)
            self._replace_actor(actor)
            return {}
        self._idle.append(actor)
        return {item.index: reference}
