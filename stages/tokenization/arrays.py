"""Small operations on flat arrays that tokenization needs all over."""

from collections.abc import Sequence, Sized

import numpy as np
import pyarrow as pa

from stages.corpus.buffers import offsets_of, strings, to_arrow, to_numpy


def texts_of(texts: Sequence[str]) -> pa.Array:
    return strings(list(map(str.encode, texts)))


def code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), np.int32)


def sizes_of(items: Sequence[Sized]) -> np.ndarray:
    return np.fromiter(map(len, items), np.int64, len(items))


def ranges(starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Runs of consecutive numbers laid end to end, and the offsets between the runs."""
    offsets = offsets_of(lengths)
    numbers = np.repeat(starts - offsets[:-1], lengths)
    numbers += np.arange(len(numbers))
    return numbers, offsets


def number(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct keys in order of appearance, and each key's place among them. Hashing beats `np.unique`'s sort."""
    encoded = to_arrow(keys).dictionary_encode()
    return to_numpy(encoded.dictionary), to_numpy(encoded.indices)


def chopped(offsets: np.ndarray, counts: np.ndarray, longest: int) -> tuple[np.ndarray, np.ndarray]:
    """The offsets and counts of words once the long ones are cut into parts of at most `longest`."""
    parts = -(-np.diff(offsets) // longest)
    places, _ = ranges(np.zeros_like(parts), parts)
    return np.append(np.repeat(offsets[:-1], parts) + places * longest, offsets[-1]), np.repeat(counts, parts)
