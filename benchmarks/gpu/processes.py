"""Runs each contender in a process of its own. All compile at once, and then each has the GPU to itself in turn."""

import gc
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection

import torch

from pipeline.errors import UserError

Metrics = dict[str, float]


class GpuLock:
    """Exclusive use of the GPU, which the parent process grants."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def acquire(self) -> None:
        """Free the cached GPU memory, and block until the GPU is this process's."""
        torch.cuda.empty_cache()
        self._connection.send({})
        self._connection.recv()


def retry_until_memory_is_free(function: Callable[[], object]) -> None:
    """Call `function`. While all processes warm up at once, the GPU's memory can run out."""
    while True:
        try:
            function()
            return
        except (torch.OutOfMemoryError, UserError) as error:
            if "out of memory" not in str(error):
                raise
        gc.collect()
        torch.cuda.empty_cache()
        time.sleep(2)


def _run_process(function: Callable[[GpuLock], Metrics], connection: Connection) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # standard output is for the table
    try:
        connection.send(function(GpuLock(connection)))
    except Exception:
        traceback.print_exc()
    os._exit(0)  # releases the GPU without waiting for the compiler's worker processes


class BenchmarkProcess:
    """Starts `function`, which prepares, calls `GpuLock.acquire`, measures, and returns its metrics."""

    def __init__(self, name: str, function: Callable[[GpuLock], Metrics]) -> None:
        self.name = name
        self.has_failed = False
        context = multiprocessing.get_context("spawn")
        self._connection, child_connection = context.Pipe()
        self._process = context.Process(target=_run_process, args=(function, child_connection))
        self._process.start()
        child_connection.close()

    def wait_until_ready(self, timeout: float) -> None:
        """Block until the contender has prepared. One that fails or times out gets no turn."""
        self._receive(timeout)

    def measure(self, timeout: float) -> Metrics:
        """Give the contender its lock, and return its metrics, or none if it failed."""
        if self.has_failed:
            return {}
        self._connection.send(None)
        return self._receive(timeout)

    def stop(self) -> None:
        """End the process, if it is still running."""
        self._process.kill()
        self._process.join()

    def _receive(self, timeout: float) -> Metrics:
        try:
            if self._connection.poll(max(0, timeout)):
                return self._connection.recv()
            print(f"{self.name} timed out", file=sys.stderr)
        except EOFError:
            print(f"{self.name} failed", file=sys.stderr)
        self.has_failed = True
        self.stop()
        return {}
