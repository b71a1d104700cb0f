"""A live run's claim on parts of the store. An object store has no locks, so it is a file that is renewed."""

import os
import socket
import sys
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from pipeline.folder import Folder

RENEW_SECONDS = 15
EXPIRE_SECONDS = 120


class Lease:
    def __init__(self, folder: Folder, name: str | None = None) -> None:
        self.id = name or uuid.uuid4().hex
        self._folder = folder
        self._held: set[str] = set()
        self._lock = threading.Lock()
        self._released = threading.Event()

    def __enter__(self) -> Self:
        self.hold()
        threading.Thread(target=self._renew, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock, suppress(OSError):
            self._released.set()
            self._folder.delete(f"{self.id}.json")

    def __contains__(self, fingerprint: str) -> bool:
        return fingerprint in self._held

    def hold(self, *fingerprints: str) -> None:
        with self._lock:
            if not self._released.is_set():
                self._held.update(fingerprints)
                record = {"host": _host(), "pid": os.getpid(), "renewed": time.time(), "holds": sorted(self._held)}
                self._folder.write_json(f"{self.id}.json", record | {"born": _born(os.getpid())})

    def _renew(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            with suppress(OSError):  # the next renewal may get through
                self.hold()


def live_leases(folder: Folder) -> dict[str, list[str]]:
    """The fingerprints that each live run holds, by its id."""
    live = {}
    for name in folder.names():
        with suppress(FileNotFoundError):  # released since the listing
            record = _read(folder, name)
            # On this machine the process itself can be asked, so a killed run is resumed at once.
            if record["host"] == _host():
                alive = _born(record["pid"]) == record["born"]
            else:
                alive = time.time() - record["renewed"] < EXPIRE_SECONDS
            if alive:
                live[name.removesuffix(".json")] = record["holds"]
    return live


def _read(folder: Folder, name: str) -> dict:
    try:
        return folder.read_json(name)
    except OSError, ValueError:  # S3 is asked for the size and then the bytes, and a renewal can come between
        return folder.read_json(name)


def _host() -> str:
    """Names the space in which a process id means something; containers may share a host name."""
    if sys.platform != "linux":
        return socket.gethostname()
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"


def _born(pid: int) -> float | None:
    """Tells a process from a later one with its id. Counted from boot, which a change of the clock moves too."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return round(process.create_time() - psutil.boot_time(), 2)
    return None
