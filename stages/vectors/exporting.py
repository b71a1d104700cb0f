"""Vectors in the formats that other programs read."""

import re
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.folder import Folder
from pipeline.options import Options
from pipeline.validation import validate
from stages.corpus.buffers import to_arrow
from stages.vectors.arrays import ROWS_AT_ONCE
from stages.vectors.stored import FIRST_WORD, Vectors

_SEPARATORS = re.compile(r"\s", re.ASCII)


class ExportRequest(Options):
    format: Literal["word2vec", "word2vec-binary", "glove"] = "word2vec"


def export_vectors(folder: Folder, destination: Folder, options: Mapping[str, Any]) -> None:
    """The words, commonest first, and then UNK. A space in a loaded word becomes a no-break space."""
    form, vectors = validate(ExportRequest, dict(options)).format, Vectors(folder)
    ids = [*range(FIRST_WORD, len(vectors.words)), vectors.vocabulary.unk]
    is_binary = form == "word2vec-binary"
    with destination.create("vectors.bin" if is_binary else "vectors.txt") as file:
        if form != "glove":
            file.write(f"{len(ids)} {vectors.width}\n".encode())
        for first in range(0, len(ids), ROWS_AT_ONCE):
            chosen = ids[first : first + ROWS_AT_ONCE]
            words = (_SEPARATORS.sub("\xa0", vectors.words[index]).encode() for index in chosen)
            rows = map(bytes, vectors.matrix[chosen]) if is_binary else _spelt(vectors.matrix[chosen])
            file.write(b"".join(b"%b %b\n" % record for record in zip(words, rows, strict=True)))


def _spelt(matrix: np.ndarray) -> list[bytes]:
    """Each number in the fewest digits that read back as the same float32."""
    offsets = to_arrow(np.arange(0, matrix.size + 1, matrix.shape[1], dtype=np.int32))
    numbers = pa.ListArray.from_arrays(offsets, to_arrow(matrix.ravel()).cast(pa.string()))
    return pc.binary_join(numbers, " ").cast(pa.binary()).to_pylist()
