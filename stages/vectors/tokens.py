"""A corpus's training split as shards of word ids, in which an end-of-document token follows each document."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import pyarrow.compute as pc

from pipeline.folder import Folder
from pipeline.stage import Workers
from stages.corpus.buffers import to_numpy
from stages.corpus.documents import Chunk, Corpus
from stages.tokenization.encoding import encode
from stages.tokenization.vocabulary import Vocabulary
from stages.vectors.arrays import read_array, write_array


@dataclass(frozen=True)
class TokenShards:
    folder: Folder
    sizes: list[int]
    counts: np.ndarray
    """Of each id; zero for `end`."""
    end: int

    @classmethod
    def write(cls, corpus: Corpus, vocabulary: Vocabulary, folder: Folder, workers: Workers) -> Self:
        counts, sizes = np.zeros(vocabulary.size, np.int64), []
        for seen, part in workers.map(partial(_write_shard, vocabulary, folder), corpus.chunks("train"), "tokenising"):
            counts[seen] += part
            sizes.append(int(part.sum()))
        counts[vocabulary.eod] = 0
        return cls(folder, sizes, counts, vocabulary.eod)

    def read(self, shard: int) -> np.ndarray:
        return read_array(self.folder, f"{shard}.npy")


def document_ids(vocabulary: Vocabulary, chunk: Chunk) -> np.ndarray:
    documents = chunk.read()["sentences"].combine_chunks()
    tokens = encode(vocabulary, pc.list_flatten(documents))
    ends = tokens.offsets[np.cumsum(to_numpy(pc.list_value_length(documents)))]
    return np.insert(tokens.ids, ends, vocabulary.eod)


def _write_shard(vocabulary: Vocabulary, folder: Folder, chunk: Chunk) -> tuple[np.ndarray, np.ndarray]:
    """Gives the ids that it holds and their counts: a count for every id could outweigh the shard."""
    ids = document_ids(vocabulary, chunk)
    write_array(folder, f"{chunk.index}.npy", ids)
    return np.unique(ids, return_counts=True)
