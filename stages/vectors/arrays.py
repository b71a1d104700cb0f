"""Matrices in a folder, and small operations on them."""

import numpy as np

from pipeline.folder import Folder

ROWS_AT_ONCE = 4096


def write_array(folder: Folder, name: str, array: np.ndarray) -> None:
    with folder.create(name) as stream:
        np.lib.format.write_array(stream, array, allow_pickle=False)


def read_array(folder: Folder, name: str) -> np.ndarray:
    with folder.open(name) as stream:
        return np.lib.format.read_array(stream)


def unit_rows(matrix: np.ndarray) -> np.ndarray:
    """A row of zeros stays as it is."""
    norms = np.sqrt(np.einsum("ij,ij->i", matrix, matrix))
    return matrix / np.where(norms > 0, norms, 1)[:, None]


def stand_in_for_unk(words: np.ndarray) -> np.ndarray:
    """The mean of the last tenth: the rarest words are the most like unknown ones."""
    return words[-1 - len(words) // 10 :].mean(0, np.float64)


def fill_uniform(matrix: np.ndarray, limit: float, seed: int) -> None:
    """Between -limit and limit, with no second matrix of that size."""
    chance = np.random.default_rng(seed)
    for first in range(0, len(matrix), ROWS_AT_ONCE):
        rows = matrix[first : first + ROWS_AT_ONCE]
        rows[:] = (chance.random(rows.shape, np.float32) - 0.5) * (2 * limit)


def segment_sums(matrix: np.ndarray, rows: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Sum i is over the rows `rows[offsets[i] : offsets[i + 1]]`."""
    sums = np.zeros((len(offsets) - 1, matrix.shape[1]), matrix.dtype)
    sizes = np.diff(offsets)
    for size in np.unique(sizes[sizes > 0]).tolist():
        alike, at_once = np.flatnonzero(sizes == size), 1 + ROWS_AT_ONCE // size
        for chosen in np.split(alike, range(at_once, len(alike), at_once)):
            sums[chosen] = matrix[rows[offsets[chosen] + np.arange(size)[:, None]]].sum(0)
    return sums
