"""An artifact's output directory, which verifies each byte as it is read.

The manifest has the SHA-256 of each file. `BLOCK_CHECKSUMS` beside it has a CRC-32 for each block, so that a reader
that seeks, as in Parquet, verifies only what it reads. Without it, a file is hashed whole when it is first opened.
"""

import gzip
import hashlib
import io
import json
import posixpath
import uuid
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import NoReturn, Self

import pyarrow as pa

from pipeline.errors import CorruptArtifactError
from pipeline.folder import Folder
from pipeline.hashing import CRC_BLOCK_BYTES, CRC_BYTES, FileChecksums, compute_block_crcs, hash_files
from pipeline.manifest import MANIFEST, StoredFile

OUTPUT = "output"
BLOCK_CHECKSUMS = "checksums.json.gz"
CORRUPTION_MARKER = "corruption.txt"


def write_block_checksums(attempt_directory: Folder, checksums: Iterable[FileChecksums]) -> None:
    crcs_by_hash = {checksum.sha256: checksum.block_crcs.hex() for checksum in checksums}
    attempt_directory.write(BLOCK_CHECKSUMS, gzip.compress(json.dumps(crcs_by_hash).encode(), compresslevel=1, mtime=0))


def read_block_checksums(attempt_directory: Folder) -> dict[str, bytes]:
    """Return each file's block CRCs by its SHA-256. Empty if they were never written, or fail gzip's own CRC."""
    try:
        crcs_by_hash = json.loads(gzip.decompress(attempt_directory.read(BLOCK_CHECKSUMS)))
    except FileNotFoundError, gzip.BadGzipFile, EOFError, zlib.error, ValueError:
        return {}
    return {sha256: bytes.fromhex(crcs) for sha256, crcs in crcs_by_hash.items()}


def describe_corrupt_file(name: str) -> str:
    return f"its stored file {name} does not match its checksum"


@dataclass(frozen=True)
class _ArtifactReference:
    """What a worker needs to load the checksums. They are not pickled, since each item of a `map` may hold a folder."""

    directory: Folder = field(compare=False)
    is_in_store: bool
    cache_key: str = field(default_factory=lambda: uuid.uuid4().hex)


@dataclass(frozen=True)
class _ChecksumIndex:
    files: dict[str, StoredFile]
    block_crcs: dict[str, bytes]
    hashed_names: set[str] = field(default_factory=set)


@lru_cache(maxsize=64)
def _load_index(artifact: _ArtifactReference) -> _ChecksumIndex:
    records = artifact.directory.read_json(MANIFEST)["files"]
    files = {name: StoredFile(**record) for name, record in records.items()}
    return _ChecksumIndex(files, read_block_checksums(artifact.directory))


@dataclass(frozen=True)
class VerifiedFolder(Folder):
    """Raises `CorruptArtifactError` in place of returning bytes that differ from those that the stage wrote."""

    artifact: _ArtifactReference = field(compare=False, repr=False)

    @classmethod
    def for_attempt(cls, attempt_directory: Folder, is_in_store: bool = True) -> Self:
        """Return the output under `attempt_directory`. With `is_in_store`, corruption also marks it as stale."""
        output = attempt_directory / OUTPUT
        return cls(output.filesystem, output.path, _ArtifactReference(attempt_directory, is_in_store))

    def __truediv__(self, name: str) -> Folder:
        return VerifiedFolder(self.filesystem, f"{self.path}/{name}", self.artifact)

    def open(self, name: str) -> pa.NativeFile:
        index = _load_index(self.artifact)
        stored_name = self._get_stored_name(name)
        file = super().open(name)
        if (expected := index.files.get(stored_name)) is None:
            return file
        if file.size() != expected.size:
            self._raise_corruption(stored_name)
        if (block_crcs := index.block_crcs.get(expected.sha256)) is not None:
            reader = _BlockVerifyingReader(file, block_crcs, partial(self._raise_corruption, stored_name))
            return pa.PythonFile(reader, mode="r")
        if stored_name not in index.hashed_names:
            if hash_files(self.filesystem, [(f"{self.path}/{name}", expected.size)]) != [expected.sha256]:
                self._raise_corruption(stored_name)
            index.hashed_names.add(stored_name)
        return file

    def read(self, name: str) -> bytes:
        """Read the file once and verify it in place: going through `open` would copy large weights."""
        index = _load_index(self.artifact)
        stored_name = self._get_stored_name(name)
        with super().open(name) as file:
            content = file.read()
        if (expected := index.files.get(stored_name)) is None:
            return content
        if (block_crcs := index.block_crcs.get(expected.sha256)) is not None:
            is_intact = compute_block_crcs(content) == block_crcs
        else:
            is_intact = hashlib.sha256(content).hexdigest() == expected.sha256
        if not is_intact:
            self._raise_corruption(stored_name)
        return content

    def _get_stored_name(self, name: str) -> str:
        return posixpath.relpath(f"/{self.path}/{name}", f"/{self.artifact.directory.path}/{OUTPUT}")

    def _raise_corruption(self, stored_name: str) -> NoReturn:
        directory = self.artifact.directory
        problem = (
            f"{directory}/{OUTPUT}/{stored_name} is corrupt: it does not match the checksum that it was stored with"
        )
        if not self.artifact.is_in_store:
            raise CorruptArtifactError(problem)
        with suppress(OSError):  # the store may be read-only
            directory.write(CORRUPTION_MARKER, describe_corrupt_file(stored_name).encode())
        raise CorruptArtifactError(
            f"{problem}. `clozeline run` makes the artifact again; or restore the file and run `clozeline verify`"
        )


class _BlockVerifyingReader(io.IOBase):
    """A seekable file that reads whole blocks and checks their CRCs. Small reads are served from the last ones."""

    def __init__(self, file: pa.NativeFile, block_crcs: bytes, raise_corruption: Callable[[], NoReturn]) -> None:
        self._file = file
        self._size = file.size()
        self._block_crcs = block_crcs
        self._raise_corruption = raise_corruption
        self._position = 0
        self._buffer_offset = 0
        self._buffer = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        start = self._position
        stop = self._size if size < 0 else min(start + size, self._size)
        if stop <= start:
            return b""
        if start < self._buffer_offset or stop > self._buffer_offset + len(self._buffer):
            self._fill_buffer(start // CRC_BLOCK_BYTES, -(-stop // CRC_BLOCK_BYTES))
        self._position = stop
        return self._buffer[start - self._buffer_offset : stop - self._buffer_offset]

    def _fill_buffer(self, first_block: int, stop_block: int) -> None:
        offset = first_block * CRC_BLOCK_BYTES
        content = self._file.read_at(min(stop_block * CRC_BLOCK_BYTES, self._size) - offset, offset)
        if compute_block_crcs(content) != self._block_crcs[first_block * CRC_BYTES : stop_block * CRC_BYTES]:
            self._raise_corruption()
        self._buffer_offset = offset
        self._buffer = content

    def close(self) -> None:
        self._file.close()
        super().close()
