"""Hashes of data and of files."""

import hashlib
import json
import zlib
from collections.abc import Buffer, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from pyarrow import fs

BLOCK_BYTES = 1 << 20
CRC_BLOCK_BYTES = 1 << 16
"""The unit in which a file is verified as it is read. It divides `BLOCK_BYTES`, and stored checksums depend on it."""
CRC_BYTES = 4
LENGTH = 32
"""Hex digits kept of SHA-256. MLflow takes 36 at most as a dataset's digest."""


class FileChecksums(NamedTuple):
    sha256: str
    block_crcs: bytes


def hash_data(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:LENGTH]


def compute_block_crcs(content: Buffer) -> bytes:
    """Return the CRC-32 of each `CRC_BLOCK_BYTES` of `content`, concatenated."""
    view = memoryview(content)
    blocks = (view[offset : offset + CRC_BLOCK_BYTES] for offset in range(0, len(view), CRC_BLOCK_BYTES))
    return b"".join(zlib.crc32(block).to_bytes(CRC_BYTES) for block in blocks)


def prepend_crc(payload: bytes) -> bytes:
    return zlib.crc32(payload).to_bytes(CRC_BYTES) + payload


def strip_crc(content: bytes) -> bytes | None:
    """Return the payload that `prepend_crc` was given, or None if `content` is corrupt."""
    payload = content[CRC_BYTES:]
    return payload if content[:CRC_BYTES] == zlib.crc32(payload).to_bytes(CRC_BYTES) else None


def hash_files(filesystem: fs.FileSystem, files: Sequence[tuple[str, int]]) -> list[str]:
    """The SHA-256 of each (path, size)."""

    def hash_blocks(blocks: Iterator[bytes]) -> str:
        digest = hashlib.sha256()
        for block in blocks:
            digest.update(block)
        return digest.hexdigest()

    return _map_files(hash_blocks, filesystem, files)


def compute_checksums(filesystem: fs.FileSystem, files: Sequence[tuple[str, int]]) -> list[FileChecksums]:
    """Return the SHA-256 and the block CRCs of each (path, size), reading each file once."""

    def checksum_blocks(blocks: Iterator[bytes]) -> FileChecksums:
        digest = hashlib.sha256()
        block_crcs = bytearray()
        for block in blocks:
            digest.update(block)
            block_crcs += compute_block_crcs(block)
        return FileChecksums(digest.hexdigest(), bytes(block_crcs))

    return _map_files(checksum_blocks, filesystem, files)


def _map_files[Value](
    function: Callable[[Iterator[bytes]], Value], filesystem: fs.FileSystem, files: Sequence[tuple[str, int]]
) -> list[Value]:
    def process_file(path: str, size: int) -> Value:
        with filesystem.open_input_stream(path, compression=None) as stream:
            return function(iter(lambda: stream.read(min(size + 1, BLOCK_BYTES)), b""))

    # Threads pay where there is waiting or long hashing; on small local files they only fight for the interpreter.
    remote = not isinstance(filesystem, fs.LocalFileSystem)
    pool = ThreadPoolExecutor(16 if remote else 4)
    try:
        started = {path: pool.submit(process_file, path, size) for path, size in files if remote or size > BLOCK_BYTES}
        return [started[path].result() if path in started else process_file(path, size) for path, size in files]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
