"""Commits each finished item of a `map`, so that a later attempt takes its outcome and files over."""

import hashlib
import os
import pickle
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from types import SimpleNamespace
from typing import Any

from pyarrow import fs

from pipeline import filesystems
from pipeline.folder import Folder, files_created
from pipeline.hashing import BLOCK_BYTES, prepend_crc, strip_crc
from pipeline.news import StageReporter
from pipeline.options import Resources
from pipeline.stage import SourceFile
from pipeline.store import Attempt


@dataclass(frozen=True)
class Entry:
    """One item's marker. Its methods run in the worker."""

    attempt: Attempt
    name: str
    earlier: Attempt | None
    """An attempt that has this marker."""
    may_write: bool

    def adopt(self) -> bytes | None:
        """The earlier outcome, if the files that came with it are still as they were."""
        if self.earlier is None:
            return None
        source = self.earlier.folder
        with suppress(FileNotFoundError):
            payload = strip_crc(self.earlier.items.read(self.name))
            if payload is None:
                return None
            stamps, outcome = pickle.loads(payload)
            if stamps == _stamps(source, list(stamps)):
                for name in stamps:
                    _duplicate(source, name, self.attempt.folder)
                return outcome
        return None

    def record(self, work: Callable[[], bytes]) -> bytes:
        folder = self.attempt.folder
        with files_created() as paths:
            outcome = work()
        names = [path.removeprefix(f"{folder.path}/") for path in paths if path.startswith(f"{folder.path}/")]
        # An item that had a folder and created nothing through it may have written there by other means. An outcome
        # that holds a place would mislead the next attempt, or store a credential.
        holds_place = any(mark.encode() in outcome for mark in (self.attempt.location, filesystems.__name__))
        if (names or not self.may_write) and not holds_place:
            payload = pickle.dumps((_stamps(folder, names), outcome))
            self.attempt.items.write(self.name, prepend_crc(payload))
        return outcome


def _compute_file_crc(folder: Folder, name: str) -> int | None:
    """None in an object store, which verifies its own objects, and where reading them back would be slow."""
    if not folder.is_local:
        return None
    crc = 0
    with folder.open(name) as file:
        while block := file.read(BLOCK_BYTES):
            crc = zlib.crc32(block, crc)
    return crc


def _stamps(folder: Folder, names: list[str]) -> dict[str, tuple[int, int, int | None]]:
    infos = folder.filesystem.get_file_info([f"{folder.path}/{name}" for name in names])
    return {
        name: (info.size, info.mtime_ns, _compute_file_crc(folder, name))
        for name, info in zip(names, infos, strict=True)
        if info.is_file
    }


def _duplicate(source: Folder, name: str, destination: Folder) -> None:
    """Without moving the bytes through this process, where the store allows."""
    old, new = f"{source.path}/{name}", f"{destination.path}/{name}"
    try:
        if source.is_local:
            os.makedirs(os.path.dirname(new), exist_ok=True)
            os.link(old, new)
        else:
            source.filesystem.copy_file(old, new)
    except OSError:
        source.copy(name, destination)


@dataclass(frozen=True)
class Journal:
    attempt: Attempt
    earlier: Sequence[Attempt]
    sources: Any
    """The state of the source files: an attempt cut short never checked that they stayed as they were."""
    _calls: Iterator[int] = field(default_factory=count)

    def entries(self, function: Callable, items: Sequence) -> Iterator[Entry]:
        """An item is the same as an earlier one if its place in the run, the function and the item all are."""
        call = next(self._calls)
        known = {name: other for other in reversed(self.earlier) for name in (other.items / str(call)).names()}
        shared, has_folder = self._digest((self.sources, function))

        def entry(index: int, item: Any) -> Entry:
            digest, item_has_folder = self._digest((shared, item))
            name = f"{index}-{digest}"
            return Entry(self.attempt, f"{call}/{name}", known.get(name), has_folder or item_has_folder)

        return map(entry, count(), items)

    def _digest(self, value: Any) -> tuple[str, bool]:
        """A hash that ignores what differs between attempts, and whether `value` holds a folder of this one."""
        from ray import cloudpickle

        digest, own, folders = hashlib.sha256(), f"{self.attempt.folder.path}/", []

        class Pickler(cloudpickle.CloudPickler):
            def persistent_id(self, part: Any) -> str | None:
                if not isinstance(part, _VARIABLE):
                    return None
                if isinstance(part, Folder):
                    folders.append(part.path)
                    return part.path.removeprefix(own)
                if isinstance(part, SourceFile):
                    return f"{part.name} {part.size}"
                if isinstance(part, set | frozenset):  # their order changes from process to process
                    return repr(sorted(part)) if all(type(member) is str for member in part) else None
                return type(part).__name__

        Pickler(SimpleNamespace(write=digest.update)).dump(value)
        return digest.hexdigest()[:32], any(path.startswith(own) for path in folders)


_VARIABLE = (Folder, SourceFile, set, frozenset, fs.FileSystem, Resources, StageReporter)
