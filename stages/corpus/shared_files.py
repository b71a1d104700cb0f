"""Detects a corpus that reads the files on which a dataset is scored."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath
from posixpath import normpath

from pipeline.errors import UserError
from pipeline.hashing import hash_files
from pipeline.options import Files
from pipeline.stage import SourceFile, Stage

FileResolver = Callable[[Files], Sequence[SourceFile]]


@dataclass(frozen=True)
class UnexcludedDataset:
    """A dataset with held-out files, and a corpus of the same spec that does not exclude it."""

    corpus: str
    sources: Sequence[Files]
    exclude: Sequence[str]
    dataset: str
    held_out_files: Sequence[Files]

    def check_paths(self) -> None:
        """Raise `UserError` if the paths alone show a shared file, which needs no file system."""
        for held_out in self.held_out_files:
            if any(_covers(source, held_out) or _covers(held_out, source) for source in self.sources):
                raise self._build_error(held_out.path)

    def check_files(self, resolve: FileResolver) -> None:
        """Raise `UserError` if a source resolves to a held-out file, or to a link to one or a copy of one."""
        source_files = _resolve_existing(self.sources, resolve)
        held_out_files = _resolve_existing(self.held_out_files, resolve)
        source_paths = {file.path for file in source_files}
        for file in held_out_files:
            if file.path in source_paths:
                raise self._build_error(file.name)
        sizes = {file.size for file in source_files} & {file.size for file in held_out_files if file.size}
        digests = {_hash_file(file) for file in source_files if file.size in sizes}
        for file in held_out_files:
            if file.size in sizes and _hash_file(file) in digests:
                raise self._build_error(file.name)

    def _build_error(self, file_name: str) -> UserError:
        exclude = ", ".join([*self.exclude, self.dataset])
        return UserError(
            f"{file_name} also holds the texts that `{self.dataset}` is scored on. Set `exclude: [{exclude}]` on "
            f"`{self.corpus}` to keep them out of the corpus, or `allow_overlap: [{self.dataset}]` to keep them in"
        )


def find_unexcluded_datasets(stages: Mapping[str, Stage], stage: Stage) -> list[UnexcludedDataset]:
    """Return the unprotected (corpus, dataset) pairs of which `stage` is a member."""
    return [
        UnexcludedDataset(corpus_name, corpus.sources, corpus.exclude, dataset_name, dataset.held_out_files)  # type: ignore[attr-defined]
        for corpus_name, corpus in stages.items()
        for dataset_name, dataset in stages.items()
        if (stage is corpus or stage is dataset)
        and hasattr(dataset, "held_out_files")
        and hasattr(corpus, "has_policy_for")
        and not corpus.has_policy_for(dataset_name)
    ]


def _covers(pattern: Files, other: Files) -> bool:
    """Return whether `pattern` names the path of `other`, or a directory above it."""
    path = PurePosixPath(normpath(other.path))
    prefixes = (path, *path.parents[:-1])
    return pattern.package == other.package and any(prefix.full_match(normpath(pattern.path)) for prefix in prefixes)


def _resolve_existing(options: Sequence[Files], resolve: FileResolver) -> list[SourceFile]:
    files: list[SourceFile] = []
    for option in options:
        with suppress(UserError):  # missing files are an error only for a run that needs their stage
            files += resolve(option)
    return files


def _hash_file(file: SourceFile) -> str:
    return hash_files(file.filesystem, [(file.path, file.size)])[0]
