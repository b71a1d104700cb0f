"""The members of zip archives, as files that are read where they lie."""

import struct
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

import pyarrow as pa

from pipeline.errors import UserError
from pipeline.stage import SourceFile
from stages.corpus.sources import Source, folded, listed

LITTER = ("__macosx", "thumbs.db", "desktop.ini")
PAPERS = ("readme", "license", "licence", "copying")
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800


@dataclass(frozen=True)
class Member(SourceFile):
    """`path` is the archive's, and `size` is the member's own once unpacked."""

    inner: PurePosixPath
    entry: zipfile.ZipInfo

    def opened(self, archive: pa.NativeFile) -> pa.NativeFile:
        """`ZipFile.open` would first read the list of all the members, once for each of them."""
        header = archive.read_at(30, self.entry.header_offset)
        if not header.startswith(b"PK\3\4"):
            raise zipfile.BadZipFile("its header is damaged")
        archive.seek(self.entry.header_offset + 30 + sum(struct.unpack("<HH", header[26:])))
        return pa.PythonFile(zipfile.ZipExtFile(archive, "r", self.entry), "r")


def unpacked(source: Source, files: Sequence[SourceFile]) -> list[SourceFile]:
    """`files`, with each archive replaced by its chosen members in order of name."""
    archives = {file.path: _members(file, source.encoding) for file in files if file.path.lower().endswith(".zip")}
    if source.members and not archives:
        raise UserError(f"`members` chooses inside zip archives, but {source.path} is not one. Remove it.")
    found: list[SourceFile] = []
    for file in files:
        found += _chosen(source, archives[file.path]) if file.path in archives else [file]
    inside = [str(member.inner) for members in archives.values() for member in members]
    for pattern in source.members or ():
        if not any(_matches(name, pattern) for name in inside):
            raise UserError(
                f"{pattern!r} matches nothing in {source.path}: it holds {listed(inside, 8)}. Correct `members`."
            )
    if not found:
        raise UserError(f"{source.path} holds no files of data. Check `path`, or choose some with `members`.")
    return found


def _members(file: SourceFile, encoding: str) -> list[Member]:
    try:
        with file.filesystem.open_input_file(file.path) as raw, zipfile.ZipFile(raw) as archive:
            entries = archive.infolist()
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile) as error:
        raise UserError(f"{file.name} cannot be read as a zip archive ({error}). Replace it.") from None
    members = []
    for entry in entries:
        name = _name(entry, encoding).replace("\\", "/")
        inner = PurePosixPath(name)
        if not name.endswith("/") and not any(part[0] == "." or part.lower() in LITTER for part in inner.parts):
            members.append(Member(f"{file.name}/{inner}", file.filesystem, file.path, entry.file_size, inner, entry))
    return sorted(members, key=lambda member: member.name)


def _name(entry: zipfile.ZipInfo, encoding: str) -> str:
    """Without saying so, macOS and Linux write UTF-8, and Windows its own code page."""
    if entry.flag_bits & _UTF8_NAME:
        return entry.filename
    spelt = entry.filename.encode("cp437", "backslashreplace")
    for attempt in ("utf-8", encoding) if "/".encode(encoding) == b"/" else ("utf-8",):
        with suppress(UnicodeDecodeError):
            return spelt.decode(attempt)
    return entry.filename


def _chosen(source: Source, members: list[Member]) -> list[Member]:
    if source.members:
        members = [each for each in members if any(_matches(str(each.inner), pattern) for pattern in source.members)]
    else:
        members = [each for each in members if each.inner.stem.lower() not in PAPERS]
    for member in members:
        entry = member.entry
        if entry.flag_bits & _ENCRYPTED or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise UserError(f"{member.name} is encrypted, or not compressed with Deflate. Unpack the archive first.")
    return members


def _matches(name: str, pattern: str) -> bool:
    """As the name of a file or of a folder, at any depth."""
    return any(fnmatchcase(f"/{folded(name)}", f"*/{folded(pattern).strip('/')}{rest}") for rest in ("", "/*"))
