"""The stored dataset: a Parquet file for each split that has rows, and a description."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.folder import Folder
from stages.corpus.buffers import to_numpy
from stages.corpus.documents import SPLITS
from stages.corpus.splits import keys_of

DESCRIPTION = "dataset.json"


@dataclass(frozen=True)
class Examples:
    folder: Folder

    @cached_property
    def description(self) -> dict[str, Any]:
        return self.folder.read_json(DESCRIPTION)

    @property
    def task(self) -> str:
        return self.description["task"]

    @property
    def labels(self) -> list[str]:
        """Those of every split, sorted."""
        return self.description["labels"]

    @property
    def pair(self) -> bool:
        return self.description["pair"]

    @property
    def strip_markup(self) -> bool:
        return self.description["strip_markup"]

    @property
    def splits(self) -> list[str]:
        return [split for split in SPLITS if self.folder.has(f"{split}.parquet")]

    def read(self, split: str) -> pa.Table:
        """In the order of the user's files. The columns are `key` and those of the task: see docs/data.md."""
        with self.folder.open(f"{split}.parquet") as stream:
            return pq.ParquetFile(stream).read(use_threads=False).combine_chunks()

    def held_out_keys(self) -> np.ndarray:
        """The keys of the validation and test rows, and of each half of their pairs."""
        keys = [np.zeros(0, np.uint64)]
        halves = ("text", "text_pair") if self.pair else ("label",) if self.task == "translation" else ()
        for split in self.splits:
            for rows in self.read(split).to_batches() if split != "train" else ():
                keys.append(to_numpy(rows["key"]))
                keys += [keys_of(rows[half], self.strip_markup) for half in halves]
        return np.concatenate(keys)

    def read_held_out_texts(self) -> list[pa.Array]:
        """Return the distinct values of each text column of the validation and test rows."""
        columns = ("text", "label") if self.task == "translation" else ("text", "text_pair")
        tables = [self.read(split) for split in self.splits if split != "train"]
        return [table[column].unique() for table in tables for column in columns if column in table.column_names]
