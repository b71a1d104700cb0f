"""Finds the files that an option names, and hashes their content."""

import importlib.util
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from pipeline.errors import UserError
from pipeline.filesystems import open_uri
from pipeline.folder import Folder
from pipeline.hashing import hash_data, hash_files
from pipeline.options import Files
from pipeline.redact import redact
from pipeline.stage import SourceFile
from pipeline.uploads import UPLOADS, Uploads, copies, extension

CACHE = "hashes.json"
SETTLED_NS = 2_000_000_000
"""A file can change twice within one tick of its clock, so the hash of one this new is not kept."""
CTIME_TICK_NS = 20_000_000
"""An upper bound on that tick, for a local file system whose times have fractions of a second."""


class FileVersion(NamedTuple):
    """Changes whenever the file does. A program can restore `mtime_ns`, as `cp -p` does, but not `ctime_ns`."""

    size: int
    mtime_ns: int = 0
    ctime_ns: int = 0
    inode: int = 0


@dataclass(frozen=True)
class Match:
    files: list[SourceFile]
    versions: list[FileVersion]


def is_local(option: Files) -> bool:
    return "://" not in option.path or option.path.startswith("file://")


class Sources:
    """Each option is looked up once, so a command sees one state of the files throughout."""

    def __init__(self, folder: Path, state: Path, store: Folder, uploads: Uploads | None = None) -> None:
        self._folder = folder
        self._state = Folder.at(state)
        self._store = store
        self._uploads = uploads or {}
        self._caches: dict[bool, dict[str, list]] = {}
        self._matches: dict[tuple[str, str | None], Match] = {}
        self._hashes: dict[tuple[str, str | None], dict[str, str]] = {}

    def files(self, option: Files) -> Sequence[SourceFile]:
        return self._match(option).files

    def hashes(self, option: Files) -> dict[str, str]:
        """The hash of each file's content, by name, in order."""
        key = (option.path, option.package)
        if key not in self._hashes:
            self._hashes[key] = self._hash(option)
        return self._hashes[key]

    def digest(self, option: Files) -> str:
        """Content, order and extension count, as they decide what is read. Names and places do not."""
        return hash_data([[extension(name), digest] for name, digest in self.hashes(option).items()])

    def stamp(self, option: Files) -> str:
        return hash_data(self._match(option).versions)

    def check_unchanged(self, option: Files) -> None:
        before, after = self._match(option), self._find(option)
        current_versions = {file.path: version for file, version in zip(after.files, after.versions, strict=True)}
        for file, version in zip(before.files, before.versions, strict=True):
            current = current_versions.get(file.path)
            if current == version:
                continue
            # `chmod` or a new hard link changes `ctime_ns` too, so only the content can tell.
            has_same_metadata = current and (current.size, current.mtime_ns) == (version.size, version.mtime_ns)
            expected_hashes = [self.hashes(option)[file.name]]
            if not has_same_metadata or hash_files(file.filesystem, [(file.path, file.size)]) != expected_hashes:
                raise UserError(f"{file.name} changed during the run; run again once nothing is writing to it")

    def _match(self, option: Files) -> Match:
        key = (option.path, option.package)
        if key not in self._matches:
            self._matches[key] = self._find(option)
        return self._matches[key]

    def _cache(self, local: bool) -> tuple[Folder, dict[str, list]]:
        """The hashes of remote files are kept in the store, where the client and every job find them."""
        folder = self._state if local else self._store / "_cache"
        if local not in self._caches:
            self._caches[local] = {}
            with suppress(OSError, ValueError):
                self._caches[local] = folder.read_json(CACHE)
        return folder, self._caches[local]

    def _hash(self, option: Files) -> dict[str, str]:
        if uploads := self._uploads.get((option.path, option.package)):
            return {upload.name: upload.sha256 for upload in uploads}
        match = self._match(option)
        folder, cache = self._cache(is_local(option))
        inside = f"{self._folder}/"  # left off, so that a moved project is not hashed again
        stamps = [list(version) for version in match.versions]
        keys = [file.path.removeprefix(inside) for file in match.files]
        entries = [cache.get(key, []) for key in keys]
        unknown = [index for index, entry in enumerate(entries) if entry[:-1] != stamps[index]]
        _wait_for_ctime_tick([match.versions[index] for index in unknown])
        settled = time.time_ns() - SETTLED_NS
        try:
            wanted = [(match.files[index].path, match.files[index].size) for index in unknown]
            for index, digest in zip(unknown, hash_files(match.files[0].filesystem, wanted), strict=True):
                entries[index] = [*stamps[index], digest]
        except OSError as error:
            raise UserError(f"cannot read {option.path}: {error}") from error
        if kept := {keys[index]: entries[index] for index in unknown if _is_settled(match.versions[index], settled)}:
            cache.update(kept)
            with suppress(OSError):  # a read-only project merely hashes again
                folder.write_json(CACHE, cache, compact=True)
        return {file.name: entry[-1] for file, entry in zip(match.files, entries, strict=True)}

    def _find(self, option: Files) -> Match:
        if uploads := self._uploads.get((option.path, option.package)):
            return Match(copies(uploads, self._store / UPLOADS), [FileVersion(upload.size) for upload in uploads])
        try:
            filesystem, root, pattern, label = self._locate(option)
            start = f"{root}/{pattern}".rstrip("/") or "/"
            literal = filesystem.get_file_info(start)
            if literal.type == fs.FileType.NotFound:
                found = self._glob(filesystem, root, [part for part in pattern.split("/") if part])
            else:
                found = self._everything(filesystem, literal)
            infos = sorted({info.path: info for info in found}.items())
            versions = [_read_version(filesystem, info) for _, info in infos]
        except (pa.ArrowException, OSError) as error:
            raise UserError(f"cannot read {option.path}: {error}") from error
        if not infos:
            where = f" (looked in {root})" if root and "://" not in option.path else ""
            problem = "is a folder with no file in it" if literal.type == fs.FileType.Directory else "matches no file"
            raise UserError(f"{option.path} {problem}{where}; correct the path")
        files = [SourceFile(label + path[len(root) + 1 :], filesystem, path, info.size) for path, info in infos]
        return Match(files, versions)

    def _locate(self, option: Files) -> tuple[fs.FileSystem, str, str, str]:
        """The file system, a root that is taken literally, the pattern below it, and what to call the root."""
        if uri := re.fullmatch(r"(\w+://(?:[^?]*:[^?]*@)?[^/?]*)/?([^?]*)(\?.*)?", option.path):
            filesystem, root = open_uri(f"{uri[1]}/{uri[3] or ''}")
            return filesystem, root.rstrip("/"), unquote(uri[2]), redact(f"{uri[1]}/")
        path = re.sub(r"/+(\./+)*", "/", os.path.expanduser(option.path)).removeprefix("./")
        if path.startswith("/"):
            return fs.LocalFileSystem(), "", path[1:], "/"
        if option.package:
            return fs.LocalFileSystem(), _package_folder(option.package), path, f"{option.package}/"
        return fs.LocalFileSystem(), str(self._folder).rstrip("/"), "" if path == "." else path, ""

    def _glob(self, filesystem: fs.FileSystem, folder: str, parts: list[str]) -> Iterator[fs.FileInfo]:
        if not parts:
            return
        part, rest = parts[0], parts[1:]
        if part == "**":
            yield from self._glob(filesystem, folder, rest or ["*"])
            for info in self._children(filesystem, folder) if rest else ():
                if info.type == fs.FileType.Directory:
                    yield from self._glob(filesystem, info.path, parts)
            return
        matched = [filesystem.get_file_info(f"{folder}/{part}")]
        if matched[0].type == fs.FileType.NotFound and re.search(r"[*?[]", part):
            children = self._children(filesystem, folder, hidden=part.startswith("."))
            matched = [info for info in children if fnmatchcase(info.base_name, part)]
        for info in matched:
            if not rest:
                yield from self._everything(filesystem, info)
            elif info.type == fs.FileType.Directory:
                yield from self._glob(filesystem, info.path, rest)

    def _everything(self, filesystem: fs.FileSystem, info: fs.FileInfo) -> Iterator[fs.FileInfo]:
        if info.type == fs.FileType.Directory:
            for child in self._children(filesystem, info.path):
                yield from self._everything(filesystem, child)
        elif info.is_file:
            yield info
        elif isinstance(filesystem, fs.LocalFileSystem) and os.path.islink(info.path):
            raise UserError(f"{info.path} is a link to nothing; mend it or remove it")

    def _children(self, filesystem: fs.FileSystem, folder: str, hidden: bool = False) -> list[fs.FileInfo]:
        """Never the store: a pattern such as `**/*.json` would feed each run to the next."""
        listed = filesystem.get_file_info(fs.FileSelector(folder or "/", allow_not_found=True))
        if isinstance(filesystem, fs.LocalFileSystem) and os.path.isdir(folder):  # pyarrow passes over broken links
            missing = set(os.listdir(folder)) - {info.base_name for info in listed}
            listed += [fs.FileInfo(f"{folder}/{name}", fs.FileType.NotFound) for name in missing]
        return [info for info in listed if (hidden or info.base_name[0] != ".") and info.path != self._store.path]


def _read_version(filesystem: fs.FileSystem, info: fs.FileInfo) -> FileVersion:
    if not isinstance(filesystem, fs.LocalFileSystem):  # an object store sets the modification time itself
        return FileVersion(info.size, info.mtime_ns)
    status = os.stat(info.path)
    return FileVersion(info.size, info.mtime_ns, status.st_ctime_ns, status.st_ino)


def _wait_for_ctime_tick(versions: Sequence[FileVersion]) -> None:
    """Wait until any further write would give these files another `ctime_ns`, so that their hashes can be cached."""
    remaining_ns = max((version.ctime_ns for version in versions), default=0) + CTIME_TICK_NS - time.time_ns()
    if remaining_ns > 0:
        time.sleep(min(remaining_ns, CTIME_TICK_NS) / 1e9)


def _is_settled(version: FileVersion, settled_before_ns: int) -> bool:
    has_fine_ctime = version.ctime_ns % 1_000_000_000 != 0
    return version.mtime_ns < settled_before_ns and (has_fine_ctime or version.ctime_ns < settled_before_ns)


def _package_folder(package: str) -> str:
    top, *below = package.split(".")  # `find_spec` would import the parents of a dotted name
    found = importlib.util.find_spec(top.replace("-", "_")) if top else None
    if found is None or not found.submodule_search_locations:
        raise UserError(f"the package '{package}' is not installed; install it, as with `pip install {top}`")
    return "/".join([next(iter(found.submodule_search_locations)), *below])
