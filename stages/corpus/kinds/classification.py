"""A class for each text or pair of texts."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from pipeline.errors import UserError
from pipeline.stage import SourceFile
from stages.corpus import stray_rows
from stages.corpus.archives import Member
from stages.corpus.buffers import lengths_of, to_numpy
from stages.corpus.cleaning import normalize_text
from stages.corpus.kinds.kind import TABLES, Kind, tallied
from stages.corpus.labels import NUMBER, check_labels, rename
from stages.corpus.pieces import Tally, Task, glance, plan
from stages.corpus.sources import LabelledSource


class Classification(Kind):
    """All its columns are text, so they are read as a corpus's are."""

    formats = (*TABLES, "folders")
    options = ("text", "label", "rename_labels", "strip_markup")
    text_columns = (1, 2)

    def plan(self, source: LabelledSource, files: Sequence[SourceFile]) -> list[Task]:
        return plan(source, files)

    def glance(self, source: LabelledSource, files: Sequence[SourceFile]) -> None:
        if source.format == "folders":
            _require_folders(files)
        try:
            glance(source, files)
        except UserError as error:
            if source.format or len({file.inner.parent for file in files if isinstance(file, Member)}) < 2:
                raise
            raise UserError(
                f"{error} If each file is one text, labelled by its folder, set `format: folders`."
            ) from None

    def read(self, task: Task, tally: Tally) -> Iterator[pa.RecordBatch]:
        for *texts, labels in task.batches(tally):
            yield self.with_texts(texts, rename(normalize_text(labels), self.rename_labels))

    def labelled(self, rows: pa.RecordBatch) -> np.ndarray:
        return lengths_of(rows["label"]) > 0

    def find_summary_rows(self, rows: pa.RecordBatch) -> np.ndarray:
        classes = rows["label"].dictionary_encode()
        names = [name.replace(",", "") for name in classes.dictionary.to_pylist()]
        values = [float(name) if NUMBER.fullmatch(name) else np.nan for name in names]
        return stray_rows.find_summary_rows(rows, np.array(values)[to_numpy(classes.indices)])

    def find_placeholder_rows(self, splits: Mapping[str, pa.RecordBatch]) -> dict[str, np.ndarray]:
        labels = {split: rows["label"] for split, rows in splits.items()}
        return stray_rows.find_placeholder_rows(labels, self.rename_labels.values())

    def labels(self, splits: Mapping[str, pa.RecordBatch]) -> tuple[list[str], list[str]]:
        return check_labels({split: rows["label"] for split, rows in splits.items()})

    def summary(self, rows: pa.Table, labels: Sequence[str]) -> str:
        return tallied(rows["label"], labels)


def _require_folders(files: Sequence[SourceFile]) -> None:
    """Only in an archive are the folders' names part of the content, so that renaming one makes the stage stale."""
    depth = max(len(file.inner.parts) if isinstance(file, Member) else 0 for file in files)
    for file in files:
        if not isinstance(file, Member):
            raise UserError(f"`format: folders` reads zip archives, and {file.name} is not one. Zip the folders.")
        if len(file.inner.parts) < max(2, depth):
            raise UserError(f"{file.name} is not in the folder of a class. Leave it out with `members`.")
