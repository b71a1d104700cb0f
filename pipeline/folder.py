"""A folder on any `pyarrow.fs` file system, so that a disk and S3 are one code path."""

import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
from pyarrow import fs

from pipeline.filesystems import open_uri

_listeners: list[list[str]] = []


@contextmanager
def files_created() -> Iterator[list[str]]:
    """Gathers the path of each file that this process creates through a `Folder`."""
    paths: list[str] = []
    _listeners.append(paths)
    try:
        yield paths
    finally:
        _listeners.pop()


@dataclass(frozen=True)
class Folder:
    """A place for files. It can be sent to a worker, and comes to exist with its first file."""

    filesystem: fs.FileSystem
    path: str

    @classmethod
    def at(cls, location: str | Path) -> Self:
        """The folder at a local path or a URI."""
        if "://" in str(location):
            return cls(*open_uri(str(location)))
        return cls(fs.LocalFileSystem(), str(Path(location).absolute()))

    def __truediv__(self, name: str) -> Folder:
        return Folder(self.filesystem, f"{self.path}/{name}")

    def __str__(self) -> str:
        return self.path if self.is_local else f"{self.filesystem.type_name}://{self.path}"

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, fs.LocalFileSystem)

    def has(self, name: str) -> bool:
        return self.filesystem.get_file_info(f"{self.path}/{name}").type != fs.FileType.NotFound

    def names(self) -> list[str]:
        """The files and folders directly inside, sorted."""
        return sorted(info.base_name for info in self._list(recursive=False))

    def folders(self) -> list[str]:
        return sorted(info.base_name for info in self._list(recursive=False) if info.type == fs.FileType.Directory)

    def sizes(self) -> dict[str, int]:
        """The size of every file at any depth, by its sorted relative name."""
        files = (info for info in self._list(recursive=True) if info.is_file)
        return dict(sorted((info.path[len(self.path) + 1 :], info.size) for info in files))

    def _list(self, recursive: bool) -> list[fs.FileInfo]:
        found = self.filesystem.get_file_info(fs.FileSelector(self.path, allow_not_found=True, recursive=recursive))
        return [info for info in found if not info.base_name.endswith(".partial")]

    def open(self, name: str) -> pa.NativeFile:
        return self.filesystem.open_input_file(f"{self.path}/{name}")

    @contextmanager
    def create(self, name: str) -> Iterator[pa.NativeFile]:
        """Write a file that appears whole or not at all."""
        target = f"{self.path}/{name}"
        # An object store shows a file only once it is closed; a disk needs a rename for that.
        draft = f"{target}.{uuid.uuid4().hex}.partial" if self.is_local else target
        if self.is_local:
            self.filesystem.create_dir(target.rpartition("/")[0])
        cut_short = False
        try:
            with self.filesystem.open_output_stream(draft, compression=None) as stream:
                cut_short = True
                yield stream
                cut_short = False
        except BaseException:
            if self.is_local or cut_short:  # an upload that failed leaves the earlier object, which is still good
                with suppress(OSError):
                    self.filesystem.delete_file(draft)
            raise
        if self.is_local:
            self.filesystem.move(draft, target)
        for paths in _listeners:
            paths.append(target)

    def read(self, name: str) -> bytes:
        with self.open(name) as stream:
            return stream.read()

    def write(self, name: str, content: bytes) -> None:
        with self.create(name) as stream:
            stream.write(content)

    def read_json(self, name: str) -> Any:
        return json.loads(self.read(name))

    def write_json(self, name: str, value: Any, compact: bool = False) -> None:
        self.write(name, (json.dumps(value, indent=None if compact else 2, ensure_ascii=False) + "\n").encode())

    def copy(self, name: str, destination: Folder) -> None:
        with self.open(name) as source, destination.create(name) as target:
            while block := source.read(1 << 20):
                target.write(block)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.filesystem.delete_file(f"{self.path}/{name}")

    def delete_drafts(self) -> None:
        """Delete what killed writers left half done."""
        for info in self.filesystem.get_file_info(fs.FileSelector(self.path, allow_not_found=True, recursive=True)):
            if info.base_name.endswith(".partial"):
                self.filesystem.delete_file(info.path)

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            self.filesystem.delete_dir(self.path)
