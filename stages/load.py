"""The `load` stage: someone else's pretrained model or word vectors, which serve as a vocabulary too."""

import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from pydantic import PositiveInt, field_validator

from pipeline.errors import UserError
from pipeline.folder import Folder
from pipeline.options import Files
from pipeline.stage import Artifact, Context, Inspection, Prediction, Result, SourceFile, Stage
from stages.model_io.side_files import LICENSE_PATTERNS, MODULE_PATTERNS, MODULES_FILE, matches_any
from stages.models.registry import get_task
from stages.vectors.stored import Vectors

if TYPE_CHECKING:
    from rich.console import RenderableType

DESCRIPTIONS = (".json", ".txt", ".model")
ORIGIN = "origin.json"


class Load(Stage):
    version = 4
    gives = ("model", "language model", "task model", "baseline", "vectors", "vocab")
    """What it really holds is known only once it has run."""

    source: Files | str
    """A model's folder or its name on the Hugging Face Hub, or a file of word vectors."""
    revision: str | None = None
    words: PositiveInt | None = None
    """Keep only the first so many vectors of a file."""
    pair: bool = False
    """Whether its classifier requires two texts. By default it takes one text or two."""
    abstains: bool | None = None
    """False for a question-answering checkpoint that must always give an answer."""

    @field_validator("source", mode="before")
    @classmethod
    def _folder_or_name(cls, source: Any) -> Any:
        is_folder = isinstance(source, str) and (source.startswith((".", "/")) or "://" in source)
        return {"path": source} if is_folder else source

    def preflight(self, files: Callable[[Files], Sequence[SourceFile]]) -> None:
        found = files(self.source) if isinstance(self.source, Files) else ()
        if self.revision and found:
            raise UserError("`revision` is for a name on the Hub, and `source` is a path; remove it")
        if self.words and not _are_vectors(found):
            raise UserError("`words` is for a file of word vectors, and `source` is not one; remove it")
        if found and not _are_vectors(found):
            _checkpoint_files(found)

    def resolve_options(self, context: Context) -> Mapping[str, Any]:
        return {"pair": self.pair or None}  # False does not mean single texts: it leaves the choice to each input

    def run(self, context: Context) -> Result:
        found = context.files(self.source) if isinstance(self.source, Files) else ()
        if _are_vectors(found):
            from stages.vectors.files import read_vectors

            (result,) = context.workers.map(
                partial(read_vectors, output=context.output, limit=self.words), found, "loading"
            )
            return result
        files = _checkpoint_files(found) if found else None
        (result,) = context.workers.map(partial(self._convert, context.output, context.seed), [files], "loading")
        return result

    def _convert(self, output: Folder, seed: int, files: Mapping[str, SourceFile] | None) -> Result:
        import torch

        from stages.model_io.hf_import import convert_checkpoint

        torch.manual_seed(seed)
        with tempfile.TemporaryDirectory() as scratch:
            checkpoint = self._download() if files is None else _copy(files, Path(scratch))
            parameters, notes = convert_checkpoint(checkpoint, output)
        self._write_task_settings(output)
        if files is None:
            output.write_json(ORIGIN, {"source": self.source, "commit": checkpoint.name})
            notes.append(f"Loaded commit {checkpoint.name}; set `revision` to that to get it anywhere.")
        return Result({"parameters": parameters}, headline=("parameters",), notes=notes)

    def _write_task_settings(self, output: Folder) -> None:
        """Add `pair` and `abstains` to the converted config, if they are set."""
        config = output.read_json("config.json")
        if self.pair and get_task(config) not in ("classification", "regression"):
            raise UserError("`pair` is for a classifier, and this checkpoint has none; remove it")
        if self.abstains is not None and get_task(config) != "qa":
            raise UserError("`abstains` is for a question-answering head, and this checkpoint has none; remove it")
        if settings := self.model_dump(include={"pair", "abstains"}, exclude_defaults=True):
            output.write_json("config.json", config | {"clozeline": config["clozeline"] | settings})

    def _download(self) -> Path:
        """The folder of one commit, which it is named after."""
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import disable_progress_bars

        disable_progress_bars()
        name, revision = str(self.source), self.revision
        try:
            for weights in ("model*.safetensors", "pytorch_model*.bin"):
                wanted = [weights, *LICENSE_PATTERNS, *(f"*{ending}" for ending in DESCRIPTIONS)]
                folder = Path(snapshot_download(name, revision=revision, allow_patterns=wanted, ignore_patterns="*/*"))
                if any(folder.glob(weights)):
                    break
                revision = folder.name
            if (folder / MODULES_FILE).exists():
                snapshot_download(name, revision=folder.name, allow_patterns=list(MODULE_PATTERNS))
        except (OSError, ValueError) as error:
            cause = str(error).strip().splitlines()[0]
            raise UserError(
                f"cannot get {name} from the Hub ({cause}). For a folder or a file, write ./{name}"
            ) from error
        return folder

    def input_example(self, artifact: Artifact) -> Mapping[str, str]:
        from stages.tasks.kinds import input_example

        return {} if Vectors.are_in(artifact.folder) else input_example(artifact.folder)

    def get_optional_columns(self, artifact: Artifact, options: Mapping[str, Any]) -> tuple[str, ...]:
        from stages.tasks.kinds import get_optional_columns

        return () if Vectors.are_in(artifact.folder) else get_optional_columns(artifact.folder, options)

    def get_rejected_columns(self, artifact: Artifact, options: Mapping[str, Any]) -> tuple[str, ...]:
        from stages.tasks.kinds import get_rejected_columns

        return () if Vectors.are_in(artifact.folder) else get_rejected_columns(artifact.folder, options)

    def predict(self, artifact: Artifact, texts: Iterable[Any], options: Mapping[str, Any]) -> Iterator[Prediction]:
        if Vectors.are_in(artifact.folder):
            from stages.vectors.neighbours import find_neighbours

            return find_neighbours(artifact.folder, texts, options)
        from stages.tasks.answering import answer

        return answer(artifact.folder, texts, options)

    def inspect(self, request: Inspection) -> Iterable[RenderableType]:
        from stages.vectors.neighbours import show_neighbours

        return show_neighbours(request) if Vectors.are_in(request.artifact.folder) else super().inspect(request)

    def export(self, artifact: Artifact, destination: Folder, options: Mapping[str, Any]) -> None:
        from stages.vectors.exporting import export_vectors

        if Vectors.are_in(artifact.folder):
            export_vectors(artifact.folder, destination, options)
        else:
            super().export(artifact, destination, options)


def _are_vectors(files: Sequence[SourceFile]) -> bool:
    """A model is several files."""
    return len(files) == 1 and not files[0].name.endswith((".json", ".safetensors", "pytorch_model.bin"))


def _checkpoint_files(files: Sequence[SourceFile]) -> dict[str, SourceFile]:
    """Return the files of the model with the outermost config.json, by their path relative to it."""
    names = [PurePosixPath(file.name) for file in files]
    homes = [name.parent for name in names if name.name == "config.json"]
    if not homes:
        raise UserError("`source` has no config.json; name the folder that `save_pretrained` or `export` wrote")
    home = min(homes, key=lambda folder: len(folder.parts))
    if not all(folder.is_relative_to(home) for folder in homes):
        raise UserError("`source` holds several models; name the folder of one")
    endings = (*DESCRIPTIONS, ".safetensors", ".bin")
    files_by_path = {
        str(name.relative_to(home)): file for name, file in zip(names, files, strict=True) if name.is_relative_to(home)
    }
    side_patterns = (*LICENSE_PATTERNS, *(MODULE_PATTERNS if MODULES_FILE in files_by_path else ()))
    return {
        path: file
        for path, file in files_by_path.items()
        if ("/" not in path and path.endswith(endings)) or matches_any(path, side_patterns)
    }


def _copy(files: Mapping[str, SourceFile], folder: Path) -> Path:
    for path, file in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        with (
            file.filesystem.open_input_file(file.path) as source,
            (folder / path).open("wb") as copy,
        ):
            shutil.copyfileobj(source, copy)
    return folder
