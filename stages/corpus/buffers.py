"""Between Arrow and NumPy by their buffers. `pa.array` and `to_numpy` would import pandas into every worker."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

SPACE, NEWLINE = b" \n"


def unpack(texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The bytes of all the strings, and the offsets (from 0) between them."""
    if not len(texts):
        return np.zeros(0, np.uint8), np.zeros(1, np.int32)
    _, offsets, data = texts.buffers()
    offsets = np.frombuffer(offsets, np.int32, len(texts) + 1, 4 * texts.offset)
    return np.frombuffer(data, np.uint8)[offsets[0] : offsets[-1]], offsets - offsets[0]


def pack(data: np.ndarray | bytes, offsets: np.ndarray) -> pa.Array:
    buffers = [None, pa.py_buffer(offsets.astype(np.int32)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.string(), len(offsets) - 1, buffers)


def strings(texts: Sequence[bytes]) -> pa.Array:
    return pack(b"".join(texts), offsets_of(np.fromiter(map(len, texts), np.int64, len(texts))))


def encoded(texts: Sequence[str]) -> pa.Array:
    return strings([text.encode() for text in texts])


def join_texts(columns: Sequence[pa.Array]) -> pa.Array:
    """Join the strings of each row with a space."""
    return pc.binary_join_element_wise(*columns, strings([b" "])[0]) if len(columns) > 1 else columns[0]


def lists(values: pa.Array, lengths: Sequence[int] | np.ndarray) -> pa.Array:
    return pa.ListArray.from_arrays(to_arrow(offsets_of(np.array(lengths, np.int64)).astype(np.int32)), values)


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths)])


def lengths_of(texts: pa.Array) -> np.ndarray:
    return np.diff(unpack(texts)[1])


def to_arrow(values: np.ndarray) -> pa.Array:
    if values.dtype == bool:
        return to_arrow(values.view(np.uint8)).cast(pa.bool_())
    buffer = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, buffer])


def to_numpy(values: pa.Array) -> np.ndarray:
    if values.type == pa.bool_():
        return to_numpy(values.cast(pa.uint8())).view(bool)
    return np.from_dlpack(values)
