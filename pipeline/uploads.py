"""The copies of a client's files that `submit` keeps in the store.

Many small files go end to end in bundles, since an object store takes far longer over a request than over its bytes.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import pyarrow as pa
from pyarrow import fs

from pipeline.errors import UserError
from pipeline.folder import Folder
from pipeline.hashing import BLOCK_BYTES, hash_data, hash_files
from pipeline.stage import SourceFile

UPLOADS = "_sources"
SMALL_BYTES, MANY_FILES, BUNDLE_BYTES = 256 << 10, 100, 8 << 20
ENDS_BUNDLE = "000"
"""So does a file whose hash starts with this. A new file then changes few bundles but its own."""

_EXTENSION = re.compile(r"(\.[^./]+)?(\.(gz|gzip|zst|zstd|bz2|xz|lz4|zip))?$", re.IGNORECASE)


class Upload(NamedTuple):
    name: str
    size: int
    sha256: str
    bundle: str = ""
    start: int = 0
    """In its bundle."""

    @property
    def stored_as(self) -> str:
        return self.bundle or self.sha256 + extension(self.name)


Uploads = Mapping[tuple[str, str | None], Sequence[Upload]]


def extension(name: str) -> str:
    found = _EXTENSION.search(name, name.rfind("/") + 1)
    return found[0].lower() if found else ""


def bundled(uploads: Sequence[Upload]) -> list[Upload]:
    small = [number for number, upload in enumerate(uploads) if upload.size <= SMALL_BYTES]
    placed, starts, size = list(uploads), dict[int, int](), 0
    for number in small if len(small) >= MANY_FILES else ():
        starts[number], size = size, size + uploads[number].size
        if size >= BUNDLE_BYTES or uploads[number].sha256.startswith(ENDS_BUNDLE) or number == small[-1]:
            name = hash_data([uploads[member].sha256 for member in starts]) + ".bundle"
            for member, start in starts.items():
                placed[member] = uploads[member]._replace(bundle=name, start=start)
            starts, size = {}, 0
    return placed


def send(originals: Iterable[tuple[Upload, str]], folder: Folder) -> None:
    """Copies the files at these paths that `folder` lacks."""
    contents: dict[str, dict[tuple[int, int], tuple[Upload, str]]] = defaultdict(dict)
    for upload, path in originals:
        contents[upload.stored_as][upload.start, upload.size] = upload, path  # equal files share a copy
    present = folder.sizes()

    def copy(name: str) -> None:
        with folder.create(name) as target:
            for upload, path in contents[name].values():
                digest = hashlib.sha256()
                with open(path, "rb") as source:
                    while block := source.read(BLOCK_BYTES):
                        digest.update(block)
                        target.write(block)
                    size = source.tell()  # it was listed before it was hashed, and may have changed in between
                if size != upload.size or not digest.hexdigest().startswith(upload.sha256):
                    raise UserError(f"{path} changed while it was read; submit again once nothing writes to it")

    pool = ThreadPoolExecutor(8)
    try:
        list(pool.map(copy, [name for name, parts in contents.items() if present.get(name) != sum(max(parts))]))
    finally:
        pool.shutdown(cancel_futures=True)


def find_corrupt_uploads(folder: Folder) -> list[str]:
    """Return the copies that do not match the hash in their name. Bundles are verified as they are read."""
    sizes = {name: size for name, size in folder.sizes().items() if re.match(r"[0-9a-f]{64}", name)}
    hashes = hash_files(folder.filesystem, [(f"{folder.path}/{name}", size) for name, size in sizes.items()])
    return [name for name, sha256 in zip(sizes, hashes, strict=True) if not name.startswith(sha256)]


def copies(uploads: Sequence[Upload], folder: Folder) -> list[SourceFile]:
    inside = fs.PyFileSystem(_Bundles(folder))
    return [
        SourceFile(
            one.name, inside, f"{one.bundle}/{one.start}/{one.size}/{one.sha256}/file{extension(one.name)}", one.size
        )
        if one.bundle
        else SourceFile(one.name, folder.filesystem, f"{folder.path}/{one.stored_as}", one.size)
        for one in uploads
    ]


@fs.FileSystemHandler.register
@dataclass(frozen=True)
class _Bundles:
    """As much of a file system as reading takes."""

    folder: Folder = field(compare=False)  # a bundle's name tells its content, wherever it is

    def get_type_name(self) -> str:
        return "bundles"

    def get_file_info(self, paths: Sequence[str]) -> list[fs.FileInfo]:
        return [fs.FileInfo(path, fs.FileType.File, size=int(path.split("/")[2])) for path in paths]

    def open_input_file(self, path: str) -> pa.NativeFile:
        bundle, start, size, sha256, _ = path.split("/")
        content = _content(self, bundle).slice(int(start), int(size))
        if hashlib.sha256(content).hexdigest() != sha256:
            raise UserError(f"{self.folder}/{bundle} is corrupt; delete it, and `clozeline submit` uploads it again")
        return pa.BufferReader(content)

    open_input_stream = open_input_file


@lru_cache(maxsize=2)
def _content(bundles: _Bundles, name: str) -> pa.Buffer:
    return pa.py_buffer(bundles.folder.read(name))
