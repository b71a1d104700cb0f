"""Stored shards: Parquet files of rows with their draws, and an index of them."""

from collections import Counter
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.errors import UserError
from pipeline.folder import Folder
from pipeline.hashing import hash_data
from stages.corpus.buffers import to_arrow, to_numpy
from stages.corpus.documents import SPLITS, Chunk
from stages.corpus.randomness import bits
from stages.models.packing import Batch
from stages.objectives.causal import NextToken
from stages.objectives.mlm import MaskedTokens
from stages.objectives.objective import Objective, Text
from stages.objectives.parallel import Parallel
from stages.objectives.plm import Permutation
from stages.tokenization.vocabulary import Vocabulary

OBJECTIVES: dict[str, type[Objective]] = {
    "mlm": MaskedTokens,
    "plm": Permutation,
    "causal": NextToken,
    "parallel": Parallel,
}

INDEX, FREQUENCIES = "shards.json", "frequencies.parquet"
BLOCK_TOKENS = 1 << 17


def own_options(objective: type[Objective]) -> list[str]:
    return [option.name for option in fields(objective)[len(fields(Objective)) :]]


class Written(NamedTuple):
    """What one chunk became."""

    files: dict[str, dict[str, Any]]  # the index's entry, by stream
    counts: Counter[str]
    frequencies: np.ndarray


def write_chunk(objective: Objective, draws: int, folder: Folder, chunk: Chunk) -> Written:
    vocabulary = objective.vocabulary
    text = Text.encode(vocabulary, chunk.read()["sentences"].combine_chunks(), objective.needs_word_starts)
    frequencies = np.bincount(text.tokens.ids, minlength=vocabulary.size)
    if not len(text):
        return Written({}, Counter(), frequencies)
    if "eod" in objective.marker_roles:
        frequencies[vocabulary.eod] += len(text.documents) - 1
    split = SPLITS.index(chunk.split)
    built = objective.build(text, bits(objective.seed, split, chunk.index), training=chunk.split == "train")
    files = {}
    for stream, rows in built.streams.items():
        first_row = split << 60 | objective.streams.index(stream) << 56 | chunk.index << 32
        rows = rows.add_column(0, "row", to_arrow(np.arange(len(rows), dtype=np.uint64) + np.uint64(first_row)))
        size = max(1, BLOCK_TOKENS // objective.length)
        blocks = [
            _with_draws(objective, rows.slice(start, size), draws if chunk.split == "train" else 1)
            for start in range(0, len(rows), size)
        ]
        for block in blocks:
            built.counts.update(objective.tally(block))
        if blocks:
            name = f"{chunk.split}/{stream}-{chunk.index:05}.parquet"
            _write_blocks(folder, name, blocks)
            files[stream] = {"file": name, "blocks": [len(block) for block in blocks]}
    built.counts.update(tokens=len(text), rows=sum(map(len, built.streams.values())))
    return Written(files, built.counts, frequencies)


def _with_draws(objective: Objective, rows: pa.Table, draws: int) -> pa.Table:
    for number in range(draws):
        for name, column in objective.draw(rows, number).items():
            rows = rows.append_column(f"{name}_{number}", column)
    return rows


def _write_blocks(folder: Folder, name: str, blocks: list[pa.Table]) -> None:
    options = {"compression": "zstd", "compression_level": 1, "write_statistics": False, "write_page_checksum": True}
    options |= {"use_dictionary": False, "write_batch_size": BLOCK_TOKENS}  # quicker, and tokens take less room
    with folder.create(name) as stream, pq.ParquetWriter(stream, blocks[0].schema, **options) as writer:
        for block in blocks:
            writer.write_table(block)


class Block(NamedTuple):
    """A Parquet row group: the unit that the loader reads and shuffles."""

    file: str
    group: int
    rows: int


@dataclass(frozen=True)
class Shards:
    folder: Folder

    @cached_property
    def index(self) -> dict[str, Any]:
        return self.folder.read_json(INDEX)

    @cached_property
    def digest(self) -> str:
        """Identifies the rows, wherever the artifact is stored."""
        return hash_data([self.index, self.objective.vocabulary.digest])[:16]

    @cached_property
    def objective(self) -> Objective:
        return OBJECTIVES[self.index["objective"]](Vocabulary.load(self.folder), **self.index["options"])

    @cached_property
    def log_frequencies(self) -> np.ndarray:
        """The unigram model of the training split, with one added to every count."""
        counts = to_numpy(pq.ParquetFile(self.folder.open(FREQUENCIES)).read()["count"].combine_chunks()) + 1
        return np.log(counts / counts.sum())

    @property
    def backward(self) -> bool:
        """Whether all the rows read right to left."""
        return self.objective.streams == ("backward",)

    def has(self, split: str) -> bool:
        return split in self.index["splits"]

    def split(self, name: str, nsp: bool = True) -> ShardSplit:
        if not self.has(name):
            raise UserError(f"the shards have no {name} split; give the corpus one with `split: {{{name}: 0.02}}`")
        return ShardSplit(self, name, nsp)


@dataclass(frozen=True)
class ShardSplit:
    shards: Shards
    name: str
    nsp: bool
    """Whether the labels of pairs count, where the rows have them."""

    @cached_property
    def streams(self) -> list[list[Block]]:
        return [
            [Block(entry["file"], group, rows) for entry in files for group, rows in enumerate(entry["blocks"])]
            for files in self.shards.index["splits"][self.name].values()
        ]

    def read(self, block: Block, epoch: int) -> pa.Table:
        """The rows with the draw of `epoch`: the stored one, or past those a new one from the same function."""
        objective = self.shards.objective
        number = epoch if self.name == "train" else 0
        stored = {f"{name}_{number}": name for name in objective.draw_columns}
        try:
            file = pq.ParquetFile(self.shards.folder.open(block.file), page_checksum_verification=True)
            names = file.schema_arrow.names
            wanted = [name for name in names if name in stored or not name.startswith(objective.draw_columns)]
            rows = file.read_row_group(block.group, wanted, use_threads=False)
        except (pa.ArrowInvalid, OSError) as error:
            raise UserError(
                f"cannot read {self.shards.folder}/{block.file} ({error}); rerun the stage that made it with --force"
            ) from error
        if number < self.shards.index["draws"]:
            return rows.rename_columns(stored)
        for name, column in objective.draw(rows, number).items():
            rows = rows.append_column(name, column)
        return rows

    def batch(self, rows: pa.Table) -> Batch:
        batch = self.shards.objective.batch(rows)
        counts = {name: count for name, count in batch.counts.items() if self.nsp or not name.startswith("nsp_")}
        return batch._replace(counts=counts)
